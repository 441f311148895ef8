"""Parses a msgpack file, but skips the arrays' data and records its offsets.

The library's own unpacker would read them, and so the whole file, at once.
"""

import dataclasses
from typing import Any

import msgpack
import numpy as np

from trainstate._tree import _serialization
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._formats import flat_file

#: The most entries that the maps and lists of one file may have together.
MAX_ENTRIES = 2_000_000
#: The most memory that their paths may take. A file has each key once, but the
#: key is repeated in the path of every entry below it.
MAX_PATH_BYTES = 512 << 20

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
# For each tag, the size of the length that follows it.
_MAPS = {0xDE: 2, 0xDF: 4}
_LISTS = {0xDC: 2, 0xDD: 4}
_BINARIES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_STRINGS = {0xD9: 1, 0xDA: 2, 0xDB: 4}
_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}
# For each tag, the size of the data that follows it.
_FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}
_NUMBERS = dict(zip(range(0xCA, 0xD4), (4, 8, 1, 2, 4, 8, 1, 2, 4, 8)))


@dataclasses.dataclass
class Inline:
  """An array whose data is in the msgpack file, at the ranges `spans`."""

  shape: Any
  dtype: np.dtype
  spans: list[flat_file.Span]


def scan(file: flat_file.File) -> Any:
  """Returns the file's tree, with an `Inline` in place of each array."""
  tag = file.head[0]
  if not (0x80 <= tag < 0xA0 or tag in _MAPS | _LISTS):
    raise _errors.DamagedError(
      f'{file.path} is neither msgpack nor safetensors. It is damaged, or is '
      'not a checkpoint.'
    )
  scanner = _Scanner(file)
  tree = scanner.value(0)
  if scanner.position != file.entry.size:
    raise ValueError('it goes on after its end, or is not msgpack')
  return tree


class _Scanner:
  """Parses msgpack values one after another, through a small buffer."""

  def __init__(self, file: flat_file.File):
    self._file, self.position = file, 0
    self._buffer, self._start = file.head, 0
    self._entries = self._path_bytes = self._prefix_bytes = 0

  def _take(self, count: int) -> bytes:
    """Returns the next `count` bytes, and refills the buffer if needed."""
    if self.position + count > self._file.entry.size:
      raise ValueError('it is cut short, or is not msgpack')
    skip = self.position - self._start
    if skip + count > len(self._buffer):
      # Read more and more at once, until a large array has to be skipped.
      gap = self._file.gap_bytes
      dense = skip < len(self._buffer) + gap // 4
      ahead = min(2 * len(self._buffer), 16 * gap) if dense else gap // 8
      self._buffer = self._file.read(self.position, max(count, ahead))
      self._start, skip = self.position, 0
    self.position += count
    return self._buffer[skip : skip + count]

  def _number(self, size: int) -> int:
    """Reads a big-endian unsigned integer of `size` bytes."""
    return int.from_bytes(self._take(size), 'big')

  def _count(self, count: int, depth: int) -> range:
    """Checks the length that a map or a list claims, before it is parsed."""
    if count > self._file.entry.size - self.position:
      raise ValueError('it is cut short, or is not msgpack')
    self._entries += count
    # For each level, a leaf points to a key and to the name of a container.
    self._path_bytes += count * (self._prefix_bytes + 16 * depth)
    if self._entries > MAX_ENTRIES or self._path_bytes > MAX_PATH_BYTES:
      raise _errors.CheckpointError(
        f'{self._file.path} is over the limits for msgpack: {MAX_ENTRIES:,} '
        f'entries, whose paths take {MAX_PATH_BYTES >> 20} MiB together. Store '
        'long lists of numbers as arrays.'
      )
    return range(count)

  def _map(self, count: int, depth: int) -> dict[Any, Any]:
    """Parses the entries of a map, and refuses a repeated key."""
    result, above = {}, self._prefix_bytes
    for _ in self._count(count, depth):
      if (key := self.value(depth)) in result:
        raise ValueError(f'the key {key!r:.200} occurs twice')
      self._prefix_bytes = above + len(str(key))
      result[key] = self.value(depth)
    self._prefix_bytes = above
    return result

  def value(self, depth: int) -> Any:
    """Parses the next value, which is nested `depth` containers deep."""
    if depth > _serialization.MAX_DEPTH:
      raise ValueError(f'it is nested over {_serialization.MAX_DEPTH} deep')
    tag, depth = self._number(1), depth + 1
    if 0x80 <= tag < 0x90 or tag in _MAPS:
      count = self._number(_MAPS[tag]) if tag in _MAPS else tag - 0x80
      return self._map(count, depth)
    if 0x90 <= tag < 0xA0 or tag in _LISTS:
      count = self._number(_LISTS[tag]) if tag in _LISTS else tag - 0x90
      return [self.value(depth) for _ in self._count(count, depth)]
    if 0xA0 <= tag < 0xC0 or tag in _STRINGS:
      count = self._number(_STRINGS[tag]) if tag in _STRINGS else tag - 0xA0
      return self._take(count).decode()
    if tag in _BINARIES:
      return self._take(self._number(_BINARIES[tag]))
    if tag in _EXTENSIONS or tag in _FIXED_EXTENSIONS:
      length = _FIXED_EXTENSIONS.get(tag) or self._number(_EXTENSIONS[tag])
      return self._extension(self._number(1), length, depth)
    return msgpack.unpackb(bytes([tag]) + self._take(_NUMBERS.get(tag, 0)))

  def _extension(self, code: int, length: int, depth: int) -> Any:
    """Parses an extension type: an array, a complex number or a tuple."""
    end = self.position + length
    if end > self._file.entry.size:
      raise ValueError('it is cut short, or claims a wrong size')
    if code in (_COMPLEX, _TUPLE):
      parts = self.value(depth)
      if self.position != end or not isinstance(parts, list):
        raise ValueError('a tuple or a complex number has the wrong length')
      return complex(*parts) if code == _COMPLEX else tuple(parts)
    if code not in (_ARRAY, _SCALAR):
      raise self._unknown(f'the msgpack extension type {code}')
    if self._number(1) != 0x93:
      raise ValueError('an array is not a shape, a dtype and data')
    shape, name = self.value(depth), self.value(depth)
    size = self._number(_BINARIES[self._number(1)])
    if self.position + size != end:
      raise ValueError('an array has the wrong length')
    self.position = end
    try:
      return Inline(shape, _leaves.named_dtype(name), [(end - size, size)])
    except TypeError:
      raise self._unknown(f'an array of the dtype {name!r:.40}') from None

  def _unknown(self, what: str) -> _errors.CheckpointError:
    """Returns the error for a type that this reader does not support."""
    return _errors.CheckpointError(
      f'{self._file.path} holds {what}, which this process does not know. '
      'Read it with the library that wrote it, and save plain arrays.'
    )
