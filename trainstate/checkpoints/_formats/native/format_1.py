"""Reads format 1, whose chunks are stored in an OCDBT database."""

import collections
import functools
import math
from typing import Any

import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _reading
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import zarr
from trainstate.checkpoints._formats.native import chunks
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import reader
from trainstate.checkpoints._storage import _files

# Values up to this size are stored inside the index, which is compressed.
_INLINE_BYTES = 1024


class Format1Source(reader.ManifestSource):
  """A step folder whose manifest lists the checksum of every chunk."""

  @functools.cached_property
  def _store(self) -> Any:
    return zarr.open_store(self._folder, ocdbt=True)

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    leaf, record = self.entries[path], self._records[path]
    pieces = _regions.chunks_in(region, record.get('chunks', leaf.data_shape))
    fill = functools.partial(self._read_chunk, path)
    with zarr.errors_classified(f'`{path}` in {self.path}'):
      return _reading.assemble(
        region, leaf.data_dtype, pieces, fill, self.concurrency
      )

  def cost(self, path: str, region: _regions.Region) -> int:
    leaf = self.entries[path]
    chunk = self._records[path].get('chunks')
    if chunk is None:
      return super().cost(path, region)
    count = _regions.size(_regions.cells(region, chunk))
    return count * math.prod(chunk) * leaf.data_dtype.itemsize

  def is_incomplete(self) -> bool:
    """Returns whether the index is damaged or the data files are too small."""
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
      with zarr.errors_classified(self.path):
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

  def _read_chunk(
    self,
    path: str,
    cell: tuple[int, ...],
    chunk: _regions.Region,
    needed: _regions.Region,
    out: np.ndarray,
  ) -> None:
    """Reads and verifies a whole chunk, and keeps the `needed` region."""
    record, shape = self._records[path], _regions.extent(chunk)
    name, size = record['name'], math.prod(shape) * out.itemsize

    def read(cell: tuple[int, ...]) -> bytes:
      return zarr.read_value(self._store, zarr.chunk_key(name, cell)) or b''

    if 'offset' in record:  # It is one of many small arrays in a pack.
      pack = self._cached(name, lambda: read((0,)))
      data = pack[record['offset'] : record['offset'] + size]
    else:
      data = read(cell)
    grid = chunks.grid(self.entries[path].data_shape, shape)
    expected = record['checksums'][_regions.position(cell, grid)]
    if len(data) != size or manifest.checksum(data) != expected:
      raise self._damaged(
        path, 'does not match its checksum' if data else 'is missing'
      )
    array = np.frombuffer(data, out.dtype).reshape(shape)
    out[...] = array[_regions.within(needed, chunk)]
