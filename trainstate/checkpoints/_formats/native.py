"""Reads format 1, and verifies every chunk that it reads."""

import collections
from collections.abc import Iterator
import functools
import math
import threading
from typing import Any

from etils import epath
import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _manifest
from trainstate.checkpoints._formats import zarr
from trainstate.checkpoints._storage import _files

_READ_AHEAD = 4


class NativeSource(_source.Source):
  """A step folder with a manifest."""

  format = 'trainstate'

  def __init__(self, folder: epath.Path):
    super().__init__(folder)
    file = folder / _manifest.FILE
    manifest = _manifest.read(folder)
    self._records = {}
    with _errors.parsing(file):
      self._data = folder / _files.check_name(manifest['data'], file)
      self.step = manifest['step']
      self.metadata = manifest['metadata']
      self.metrics = {k: float(v) for k, v in manifest['metrics'].items()}
      self.optimizer = manifest['optimizer']
      self.iterators = manifest['iterators']
      for record in manifest['leaves']:
        self._records[self.add(_manifest.decode_leaf(record, file))] = record
    self._packs: dict[str, bytes] = {}
    self._pack_lock = threading.Lock()

  @functools.cached_property
  def _store(self) -> Any:
    _files.check_links(self._data, self._data.parent)
    return zarr.open_store(self._data, ocdbt=True)

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    result = None
    for box, chunk in self._chunks(path, region):
      common = _regions.overlap(box, region)
      part = chunk[_regions.within(common, box)]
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

  def _chunks(
    self, path: str, region: _regions.Region
  ) -> Iterator[tuple[_regions.Region, np.ndarray]]:
    """The verified chunks that `region` touches, each with its box."""
    leaf, record = self.entries[path], self._records[path]
    shape, name = leaf.data_shape, record['name']
    chunks = record.get('chunks', shape)
    size = math.prod(chunks) * leaf.data_dtype.itemsize

    def verified(cell: Any, data: Any) -> np.ndarray:
      expected = record['checksums'][zarr.chunk_number(cell, shape, chunks)]
      if len(data) != size or _manifest.checksum(data) != expected:
        fault = 'does not match its checksum' if len(data) else 'is missing'
        raise _errors.DamagedError(
          f'`{path}` in {self.path} is damaged: its data in {self._data.name} '
          f'{fault}. Use another step, or another copy.'
        )
      return np.frombuffer(data, leaf.data_dtype).reshape(chunks)

    if 'offset' in record:
      data = memoryview(self._pack(name))[record['offset'] :][:size]
      yield _regions.entire(shape), verified((), data)
      return
    pending: collections.deque[Any] = collections.deque()
    cells = zarr.chunks_in(region, chunks)
    while True:
      for cell, box in cells:
        pending.append(
          (cell, box, self._store.read(zarr.chunk_key(name, cell)))
        )
        if len(pending) == _READ_AHEAD:
          break
      if not pending:
        return
      cell, box, future = pending.popleft()
      yield box, verified(cell, future.result().value)

  def _pack(self, name: str) -> bytes:
    with self._pack_lock:
      if name not in self._packs:
        if len(self._packs) == 4:
          del self._packs[next(iter(self._packs))]
        key = zarr.chunk_key(name, (0,))
        self._packs[name] = self._store.read(key).result().value
      return self._packs[name]
