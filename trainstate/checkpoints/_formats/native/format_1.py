"""Reads format 1, whose chunks lie in an OCDBT database."""

import collections
from collections.abc import Iterator
import functools
import math
from typing import Any

import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import zarr
from trainstate.checkpoints._formats.native import chunks
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import reader
from trainstate.checkpoints._storage import _files

_READ_AHEAD = 4
# Values up to this size lie inside the index, which is compressed.
_INLINE_BYTES = 1024


class Format1Source(reader.ManifestSource):
  """A step folder whose manifest lists the checksum of every chunk."""

  @functools.cached_property
  def _store(self) -> Any:
    return zarr.open_store(self._folder, ocdbt=True)

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    result = None
    for where, chunk in self._chunks(path, region):
      common = _regions.overlap(where, region)
      part = chunk[_regions.within(common, where)]
      if common == region:
        return part
      if result is None:
        result = np.empty(_regions.extent(region), chunk.dtype)
      result[_regions.within(common, region)] = part
    assert result is not None
    return result

  def check(self, path: str) -> None:
    leaf = self.entries[path]
    with _errors.translated('read', f'`{path}` from {self.path}'):
      if leaf.nbytes:
        for _ in self._chunks(path, _regions.entire(leaf.data_shape)):
          pass

  def cost(self, path: str, region: _regions.Region) -> int:
    leaf = self.entries[path]
    chunk = self._records[path].get('chunks')
    if chunk is None:
      return super().cost(path, region)
    count = _regions.size(_regions.cells(region, chunk))
    return count * math.prod(chunk) * leaf.data_dtype.itemsize

  def is_hollow(self) -> bool:
    """Whether the index is unreadable, or the files are too small."""
    needed = collections.Counter[str]()
    for path, record in self._records.items():
      leaf = self.entries[path]
      if 'name' in record:
        size = math.prod(record.get('chunks', leaf.data_shape))
        if (
          'offset' in record or size * leaf.data_dtype.itemsize > _INLINE_BYTES
        ):
          needed[record['name']] += leaf.nbytes
    try:
      with zarr.damage_told_apart(self.path):
        keys = {key.rpartition(b'/')[0] for key in self._store.list().result()}
    except _errors.DamagedError:
      return True
    folders = [
      self._folder / name / 'd'
      for name in _files.children(self._folder)
      if name.startswith('ocdbt.process_')
    ]
    listings = _threads.map(_files.children, folders, self.concurrency)
    found = sum(entry.size for each in listings for entry in each.values())
    outside = sum(size for size in needed.values() if size > _INLINE_BYTES)
    return found < outside or not all(name.encode() in keys for name in needed)

  def _chunks(
    self, path: str, region: _regions.Region
  ) -> Iterator[tuple[_regions.Region, np.ndarray]]:
    """The verified chunks that `region` touches, each with its own region."""
    leaf, record = self.entries[path], self._records[path]
    shape, name = leaf.data_shape, record['name']
    chunk = record.get('chunks', shape)
    size = math.prod(chunk) * leaf.data_dtype.itemsize

    def verified(cell: tuple[int, ...], data: Any) -> np.ndarray:
      number = _regions.position(cell, chunks.grid(shape, chunk))
      if (
        len(data) != size
        or manifest.checksum(data) != record['checksums'][number]
      ):
        raise self._damaged(
          path, 'does not match its checksum' if len(data) else 'is missing'
        )
      return np.frombuffer(data, leaf.data_dtype).reshape(chunk)

    def start(cell: tuple[int, ...]) -> Any:
      return self._store.read(zarr.chunk_key(name, cell))

    with zarr.damage_told_apart(f'`{path}` in {self.path}'):
      if 'offset' in record:
        pack = self._cached(name, lambda: start((0,)).result().value)
        data = memoryview(pack)[record['offset'] :][:size]
        yield _regions.entire(shape), verified((), data)
        return
      pending: collections.deque[Any] = collections.deque()
      cells = _regions.chunks_in(region, chunk)
      while True:
        for cell, where in cells:
          pending.append((cell, where, start(cell)))
          if len(pending) == _READ_AHEAD:
            break
        if not pending:
          return
        cell, where, future = pending.popleft()
        yield where, verified(cell, future.result().value)
