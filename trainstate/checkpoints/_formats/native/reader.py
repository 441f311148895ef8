"""Reads trainstate's formats, and verifies every byte that it reads."""

from collections.abc import Callable
import functools
import itertools
import math
import threading
from typing import Any

from etils import epath
import numpy as np

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _reading
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats.native import chunks
from trainstate.checkpoints._formats.native import manifest as manifest_lib
from trainstate.checkpoints._storage import _files

_CACHED_FILES = 16
# A table file up to this size is read once, and not an entry at a time.
_SMALL_TABLE_BYTES = 64 << 10
_TABLE_BLOCK_BYTES = 256


class ManifestSource(_source.Source):
  """The base class for an open step folder of format 1 or 2."""

  format = 'trainstate'
  reads_parts = True

  def __init__(self, folder: epath.Path, manifest: dict[str, Any]):
    super().__init__(folder)
    file = folder / manifest_lib.FILE
    self._storage = _storage.of(folder)
    self.concurrency = self._storage.concurrency
    self._records = {}
    with manifest_lib.interpreting(file):
      self._data = folder / _files.check_name(manifest['data'], file)
      self.identity = manifest['checksum']
      self.step = manifest['step']
      self.metadata = manifest['metadata']
      self.metrics = manifest_lib.metrics(manifest)
      self.optimizer = manifest['optimizer']
      self.left_out = {**manifest.get('left_out', {})}
      self.healthy = manifest.get('healthy')
      self.iterators, self.iterator_folder = manifest['iterators'], self._data
      for record in manifest['leaves']:
        self._records[self.add(manifest_lib.decode_leaf(record, file))] = record
    self._cache: dict[str, tuple[threading.Lock, list[bytes]]] = {}
    self._cache_lock = threading.Lock()

  @functools.cached_property
  def _folder(self) -> epath.Path:
    """The data folder, after a check that no link in it leads outside."""
    _files.check_links(self._data, self._data.parent)
    return self._data

  def _cached(self, name: str, read: Callable[[], bytes]) -> bytes:
    """Returns a small file from a cache, which one thread fills by `read`."""
    with self._cache_lock:
      slot = self._cache.pop(name, None) or (threading.Lock(), [])
      self._cache[name] = lock, content = slot
      if len(self._cache) > _CACHED_FILES:
        del self._cache[next(iter(self._cache))]
    with lock:
      if not content:
        content.append(read())
      return content[0]

  def _damaged(self, path: str, fault: str) -> _errors.DamagedError:
    """Returns the error for a leaf whose stored data is damaged."""
    return _errors.DamagedError(
      f'`{path}` in {self.path} is damaged: its data in {self._data.name} '
      f'{fault}. Use another step, or another copy.'
    )


class NativeSource(ManifestSource):
  """A step folder of format 2."""

  def __init__(self, folder: epath.Path, manifest: dict[str, Any]):
    super().__init__(folder, manifest)
    self._table_bytes: dict[int, int] = {}
    with manifest_lib.interpreting(folder / manifest_lib.FILE):
      self._seed = int(manifest['seed'], 16)
      for path, record in self._records.items():
        _check_place(self.entries[path], record)
        if 'table' in record:
          host, offset = record['table']
          grid = chunks.grid(self.entries[path].data_shape, record['chunks'])
          end = offset + math.prod(grid) * chunks.PLACE.itemsize
          self._table_bytes[host] = max(end, self._table_bytes.get(host, 0))

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    leaf = self.entries[path]
    if 'pack' in self._records[path]:
      return _regions.view(self._read_packed(path), region)
    fill = functools.partial(self._read_chunk, path, self._table(path, region))
    pieces = _regions.chunks_in(region, self._records[path]['chunks'])
    return _reading.assemble(
      region, leaf.data_dtype, pieces, fill, self.concurrency
    )

  def cost(self, path: str, region: _regions.Region) -> int:
    record = self._records[path]
    itemsize = self.entries[path].data_dtype.itemsize
    if 'table' not in record:
      return super().cost(path, region)
    # Along each axis, only the first and the last chunk can be cut.
    sides = []
    for side, n in zip(region, record['chunks']):
      first, last = side.start // n, (side.stop - 1) // n
      head = slice(side.start - first * n, min(side.stop - first * n, n))
      tail = slice(0, side.stop - last * n)
      rest = (
        [(slice(0, n), last - first - 1), (tail, 1)] if last > first else []
      )
      sides.append([(head, 1), *rest])
    total = 0
    for choice in itertools.product(*sides):
      part = tuple(side for side, _ in choice)
      spans = _regions.spans(record['chunks'], part, itemsize, record['block'])
      total += math.prod(n for _, n in choice) * sum(b - a for a, b in spans)
    return total

  def _small_file(self, path: str, name: str) -> np.ndarray:
    """Returns the cached bytes of a pack or table that a leaf needs."""

    def read() -> bytes:
      if (content := self._storage.read(self._folder / name)) is None:
        raise self._damaged(path, f'lacks the file {name}')
      return content

    return np.frombuffer(self._cached(name, read), np.uint8)

  def _read_spans(
    self, path: str, name: str, spans: list[tuple[int, np.ndarray]]
  ) -> None:
    """Fills buffers from a data file, and names the leaf if that is damaged."""
    try:
      _files.read_spans(self._folder / name, spans)
    except _errors.DamagedError as error:
      raise self._damaged(
        path, f'lacks all or part of the file {name}'
      ) from error

  def _verify(
    self, path: str, data: np.ndarray, block: int, seed: int, stored: np.ndarray
  ) -> None:
    """Raises `DamagedError` unless each block of `data` has its checksum."""
    if chunks.checksums(data, block, seed).tobytes() != stored.tobytes():
      raise self._damaged(path, 'does not match its checksum')

  def _read_packed(self, path: str) -> np.ndarray:
    """Reads and verifies a small array that shares a pack file with others."""
    leaf, (number, offset) = self.entries[path], self._records[path]['pack']
    size, start = leaf.nbytes, offset + chunks.CHECKSUM.itemsize
    pack = self._small_file(path, chunks.pack_file(int(number)))
    data = pack[start : start + size]
    if data.size != size:
      raise self._damaged(path, 'is cut short')
    self._verify(
      path, data, size, chunks.seed(self._seed, path, 0), pack[offset:start]
    )
    return data.copy().view(leaf.data_dtype).reshape(leaf.data_shape)

  def _table(self, path: str, region: _regions.Region) -> np.ndarray:
    """Reads the table that gives the file and offset of an array's chunks.

    Of a large table, only the entries for `region` are filled in.
    """
    record = self._records[path]
    host, offset = record['table']
    name = chunks.table_file(int(host))
    grid = chunks.grid(self.entries[path].data_shape, record['chunks'])
    size = math.prod(grid) * chunks.PLACE.itemsize
    if self._table_bytes[host] <= _SMALL_TABLE_BYTES:
      table = self._small_file(path, name)[offset : offset + size]
      if table.size != size:
        raise self._damaged(path, f'lacks part of the file {name}')
    else:
      table = np.empty(size, np.uint8)
      cells = _regions.cells(region, record['chunks'])
      spans = _regions.spans(
        grid, cells, chunks.PLACE.itemsize, _TABLE_BLOCK_BYTES
      )
      self._read_spans(path, name, [(offset + a, table[a:b]) for a, b in spans])
    # A wrong entry needs no checksum: it leads to data that fails its own.
    return table.view(chunks.PLACE)

  def _read_chunk(
    self,
    path: str,
    table: np.ndarray,
    cell: tuple[int, ...],
    chunk: _regions.Region,
    needed: _regions.Region,
    out: np.ndarray,
  ) -> None:
    """Reads and verifies the blocks of a chunk that overlap `needed`."""
    record, leaf = self._records[path], self.entries[path]
    grid = chunks.grid(leaf.data_shape, record['chunks'])
    number, dtype = _regions.position(cell, grid), leaf.data_dtype
    # The last chunk may reach past the end of the array.
    shape = _regions.extent(
      _regions.overlap(chunk, _regions.entire(leaf.data_shape))
    )
    part, block = _regions.within(needed, chunk)[:-1], record['block']
    direct = out.shape == shape and out.flags.c_contiguous
    array = out if direct else _reading.scratch(shape, dtype)
    data = _leaves.as_bytes(array)
    room = math.prod(record['chunks']) * dtype.itemsize
    header = np.empty(chunks.header_bytes(room, block), np.uint8)
    spans = _regions.spans(shape, part, dtype.itemsize, block)
    host, file, offset = table[number].item()
    if offset > _leaves.MAX_LEAF_BYTES:
      raise self._damaged(path, 'has a wrong entry in its table')
    self._read_spans(
      path,
      chunks.chunk_file(host, file),
      [
        (offset, header),
        *[(offset + header.size + a, data[a:b]) for a, b in spans],
      ],
    )
    seed = chunks.seed(self._seed, path, number)
    stored = header.view(chunks.CHECKSUM)
    for start, stop in spans:
      first, end = start // block, -(-stop // block)
      self._verify(
        path, data[start:stop], block, seed + first, stored[first:end]
      )
    if not direct:
      out[...] = array[part]


def _check_place(leaf: _leaves.Leaf, record: dict[str, Any]) -> None:
  """Raises a `ValueError` if a record's chunks or offsets are invalid."""
  if 'pack' in record or not leaf.nbytes:
    numbers = record.get('pack', (0, 0))
    fits = 'table' not in record and len(numbers) == 2
  else:
    shape, chunk = leaf.data_shape, record['chunks']
    numbers = *record['table'], *chunk, record['block']
    fits = (
      len(chunk) == len(shape)
      and all(0 < n <= length for n, length in zip(chunk, shape))
      and record['block'] >= chunks.MIN_BLOCK_BYTES
    )
  if not fits or not all(type(n) is int and 0 <= n < 2**62 for n in numbers):
    raise ValueError(f'the place of {leaf.keys!r:.200} does not fit its shape')
