"""Reads and writes arrays that are stored as raw bytes inside one file."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
import dataclasses
import functools
import math
from typing import TypeVar

from etils import epath
import numpy as np

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _reading
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import _versions
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _files

T = TypeVar('T')

#: The offset and the length of a run of bytes.
Span = tuple[int, int]

# Reading this much takes about as long as making one more request does.
_LOCAL_GAP_BYTES, _REMOTE_GAP_BYTES = 32 << 10, 1 << 20
_SLAB_BYTES = 8 << 20


@dataclasses.dataclass(frozen=True)
class File:
  """A file's path, with the size and the version that it had when opened.

  Attributes:
    path: Its path.
    entry: Its size and its version.
    head: Its first bytes.
  """

  path: epath.Path
  entry: _base.Entry
  head: bytes = dataclasses.field(repr=False)

  @classmethod
  def open(cls, path: epath.Path, entry: _base.Entry) -> 'File':
    """Reads the first bytes, which often hold all of a header."""
    file = cls(path, entry, b'')
    return cls(path, entry, file.read(0, file.gap_bytes))

  @property
  def gap_bytes(self) -> int:
    """The size below which reading a gap is faster than a second request."""
    remote = _storage.of(self.path).concurrency > 1
    return _REMOTE_GAP_BYTES if remote else _LOCAL_GAP_BYTES

  def read(self, start: int, count: int) -> bytes:
    """Reads `count` bytes from `start`, or fewer if the file ends first."""
    stop = min(start + count, self.entry.size)
    if stop <= max(start, len(self.head)):
      return self.head[start:stop]
    buffer = np.empty(stop - start, np.uint8)
    _files.read_spans(self.path, [(start, buffer)])
    return buffer.tobytes()


class Array:
  """An array in C order, stored in one or more byte ranges of a file."""

  def __init__(
    self,
    file: File,
    spans: Sequence[Span],
    shape: tuple[int, ...],
    dtype: np.dtype,
  ):
    self._file, self._spans = file, spans
    self._shape, self._dtype = shape, dtype

  def cost(self, region: _regions.Region) -> int:
    """Returns how many bytes `read` fetches from the file for a region."""
    return _regions.size(self._extended(region)) * self._dtype.itemsize

  def read(self, region: _regions.Region) -> np.ndarray:
    """Reads a non-empty region of the array."""
    size = _SLAB_BYTES // self._dtype.itemsize
    return _reading.assemble(
      region,
      self._dtype,
      enumerate(_regions.slabs(self._extended(region), size)),
      self._read_slab,
      _storage.of(self._file.path).concurrency,
    )

  def _extended(self, region: _regions.Region) -> _regions.Region:
    """Extends a region to whole inner axes where that saves small reads."""
    sides, sizes = list(region), _regions.extent(region)
    stride = self._dtype.itemsize
    for axis in reversed(range(len(sides))):
      gap = (self._shape[axis] - sizes[axis]) * stride
      if math.prod(sizes[:axis]) == 1 or (gap and gap >= self._file.gap_bytes):
        break
      sides[axis] = slice(0, self._shape[axis])
      stride *= self._shape[axis]
    return tuple(sides)

  def _read_slab(
    self, _: int, slab: _regions.Region, part: _regions.Region, out: np.ndarray
  ) -> None:
    """Reads the region `slab`, and puts its sub-region `part` into `out`."""
    direct = slab == part and out.flags.c_contiguous
    array = out if direct else np.empty(_regions.extent(slab), out.dtype)
    itemsize = self._dtype.itemsize
    self._fill(array, _regions.spans(self._shape, slab, itemsize, itemsize))
    if not direct:
      out[...] = array[_regions.within(part, slab)]

  def _fill(self, array: np.ndarray, ranges: list[tuple[int, int]]) -> None:
    """Reads ranges of the array's bytes, one after another, into `array`."""
    data, filled, pieces = _leaves.as_bytes(array), 0, []
    for start, stop in ranges:
      for offset, length in self._in_file(start, stop):
        pieces.append((offset, data[filled : filled + length]))
        filled += length
    if len(head := self._file.head) == self._file.entry.size:
      for offset, buffer in pieces:
        buffer[:] = np.frombuffer(head, np.uint8, buffer.size, offset)
    else:
      _files.read_spans(self._file.path, pieces)

  def _in_file(self, start: int, stop: int) -> Iterator[Span]:
    """Yields the file's byte ranges that hold a range of the array's bytes."""
    for offset, length in self._spans:
      if max(start, 0) < min(stop, length):
        yield offset + max(start, 0), min(stop, length) - max(start, 0)
      start, stop = start - length, stop - length


def in_turn(
  source: _source.Source, paths: Iterable[str], work: Callable[[str], T]
) -> Generator[T, None, None]:
  """Yields `work(path)` for each path, running several at once in a bucket."""
  return _threads.ahead(
    ((source.entries[x].nbytes, functools.partial(work, x)) for x in paths),
    workers=source.concurrency,
    max_bytes=4 * _SLAB_BYTES,
  )


def refusal(
  path: str, leaf: _leaves.Leaf, to: str, why: str = ''
) -> _errors.CheckpointError:
  """Returns the error for a leaf that the format `to` cannot store."""
  why = why or f'of type {leaf.type_name} and shape {leaf.shape}'
  return _errors.CheckpointError(
    f'`{path}`, {why}, has no place in {to}. Pass --params_only, or choose '
    'another format.'
  )


def arrays(
  leaves: dict[str, _leaves.Leaf],
  to: str,
  holds: Callable[[_leaves.Leaf], bool],
) -> dict[str, _leaves.Leaf]:
  """Returns the leaves that have values, for a format that has only arrays.

  It raises for a value that is not numeric, or for which `holds` is false.
  """
  values = {path: leaf for path, leaf in leaves.items() if leaf.is_value}
  for path, leaf in values.items():
    huge = type(leaf.value) is int and not -(2**63) <= leaf.value < 2**63
    if huge or not (_leaves.is_number(leaf.data_dtype) and holds(leaf)):
      raise refusal(path, leaf, to)
  return values


def write(
  source: _source.Source, file: epath.Path, parts: Iterable[_base.Data]
) -> None:
  """Streams `parts` into a file, unless `source` changes while it is read."""
  storage = _storage.of(file)
  if (entry := storage.stat(file)) and entry.is_folder:
    raise _errors.CheckpointError(
      f'{file} is a folder, and this format is one file. Give a file name.'
    )

  def confirmed() -> Iterator[_base.Data]:
    yield from parts
    _versions.confirm_reads(source)

  storage.make_folder(file.parent)
  storage.write(file, _base.Stream(confirmed(), source.nbytes))
