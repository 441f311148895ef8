"""Reads msgpack trees: Flax's files, and the indexes of T5X and early Orbax."""

import dataclasses
import functools
import os
import struct
from typing import Any

from etils import epath
import msgpack
import numpy as np

from trainstate import _serialization
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import flat_file
from trainstate.checkpoints._formats import zarr
from trainstate.checkpoints._storage import _files

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_EXTENSIONS = {0xC7: '>B', 0xC8: '>H', 0xC9: '>I'}
_FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}
_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_LISTS = {*range(0x90, 0xA0), 0xDC, 0xDD}
_BINARIES = {0xC4: '>B', 0xC5: '>H', 0xC6: '>I'}
_PLACEHOLDERS = ('PLACEHOLDER://', 'AGGREGATED://')
NEWEST_T5X = 3


@dataclasses.dataclass
class _Inline:
  shape: Any
  dtype: np.dtype
  spans: list[flat_file.Span]


class _Scanner:
  """Parses a msgpack file, but notes where arrays lie and seeks past them.

  The library's own unpacker would read them, and so the whole file, at once.
  """

  def __init__(self, stream: Any):
    self._stream = stream
    self.size = stream.seek(0, os.SEEK_END)
    stream.seek(0)

  def _number(self, layout: str) -> int:
    data = self._stream.read(struct.calcsize(layout))
    if len(data) < struct.calcsize(layout):
      raise ValueError('it is cut short')
    return struct.unpack(layout, data)[0]

  def _unpack(self, method: str) -> Any:
    start = self._stream.tell()
    unpacker = msgpack.Unpacker(self._stream, read_size=256)
    try:
      result = getattr(unpacker, method)()
    except msgpack.UnpackException as error:
      raise ValueError('it is cut short, or is not msgpack') from error
    self._stream.seek(start + unpacker.tell())
    return result

  def value(self, depth: int = 0) -> Any:
    if depth > _serialization.MAX_DEPTH:
      raise ValueError(f'it is nested over {_serialization.MAX_DEPTH} deep')
    tag = self._number('>B')
    if tag in _EXTENSIONS or tag in _FIXED_EXTENSIONS:
      length = _FIXED_EXTENSIONS.get(tag) or self._number(_EXTENSIONS[tag])
      return self._extension(self._number('>b'), length, depth + 1)
    self._stream.seek(-1, os.SEEK_CUR)
    if tag in _LISTS:
      count = self._unpack('read_array_header')
      return [self.value(depth + 1) for _ in range(count)]
    if tag in _MAPS:
      count = self._unpack('read_map_header')
      return {
        self.value(depth + 1): self.value(depth + 1) for _ in range(count)
      }
    return self._unpack('unpack')

  def _extension(self, code: int, length: int, depth: int) -> Any:
    end = self._stream.tell() + length
    if end > self.size:
      raise ValueError('it is cut short, or claims a size that it has not')
    if code == _COMPLEX:
      return complex(*self.value(depth))
    if code == _TUPLE:
      return tuple(self.value(depth))
    if code not in (_ARRAY, _SCALAR) or self._unpack('read_array_header') != 3:
      raise ValueError(f'it has an unknown extension type, {code}')
    shape, dtype = self.value(depth), np.dtype(self.value(depth))
    size = self._number(_BINARIES[self._number('>B')])
    if self._stream.tell() + size != end:
      raise ValueError('an array has the wrong length')
    self._stream.seek(end)
    return _Inline(shape, dtype, [(end - size, size)])


class MsgpackSource(_source.Source):
  """A tree whose arrays are inline, or in zarr folders beside the file."""

  format = 'msgpack'

  def __init__(self, file: epath.Path):
    super().__init__(file)
    self._file = file
    self._places: dict[str, str | list[flat_file.Span]] = {}
    self._placeholders: list[tuple[Any, Any, str]] = []
    with file.open('rb') as stream, _errors.parsing(file):
      if stream.read(1)[0] not in _MAPS | _LISTS:  # type: ignore[operator]
        raise _errors.DamagedError(
          f'{file} is neither msgpack nor safetensors. It is damaged, or is '
          'not a checkpoint.'
        )
      scanner = _Scanner(stream)
      tree = scanner.value()
      if stream.tell() != scanner.size:
        raise ValueError('it goes on after its end, or is not msgpack')
      self._version = 0
      if isinstance(tree, dict) and set(tree) == {'version', 'optimizer'}:
        self.format, self._version = 't5x', tree['version']
        tree = tree['optimizer']
      if self._version > NEWEST_T5X:
        raise _errors.CheckpointError(
          f"{file} has version {self._version} of T5X's format, and the newest "
          f'that this release reads is {NEWEST_T5X}. Upgrade trainstate.'
        )
      self._visit(tree, (), ())
    if self._placeholders or (file.parent / '_METADATA').exists():
      self._add_placeholders()
    elif file.name == 'checkpoint' and 'state/step' in self.entries:
      self.format = 't5x'
    for path in ('state/step', 'step'):
      leaf = self.entries.get(path)
      inline = not isinstance(self._places.get(path), str)
      if leaf and leaf.is_value and inline and leaf.shape == ():
        self.step = int(self.read(path)) if leaf.dtype.kind in 'iu' else None

  @functools.cached_property
  def _arrays(self) -> zarr.Arrays:
    return zarr.Arrays(self._file.parent)

  def _add_placeholders(self) -> None:
    self.format = 'orbax'
    headers = self._arrays.describe([name for *_, name in self._placeholders])
    for (keys, containers, name), header in zip(self._placeholders, headers):
      leaf = _leaves.array_leaf(keys, containers, *header, self._file)
      self._places[self.add(leaf)] = name

  def _visit(self, node: Any, keys: Any, containers: Any) -> None:
    if isinstance(node, dict) and '__msgpack_chunked_array__' in node:
      parts = [node['chunks'][str(i)] for i in range(len(node['chunks']))]
      shape = [node['shape'][str(i)] for i in range(len(node['shape']))]
      node = _Inline(shape, parts[0].dtype, [x.spans[0] for x in parts])
    if isinstance(node, _Inline):
      leaf = _leaves.array_leaf(
        keys, containers, node.shape, node.dtype, self._file
      )
      if leaf.nbytes != sum(length for _, length in node.spans):
        raise ValueError(f'the size of {keys} does not fit its shape')
      self._places[self.add(leaf)] = node.spans
    elif isinstance(node, dict) and {'driver', 'kvstore', 'metadata'} <= set(
      node
    ):
      self._add_reference(node, keys, containers)
    elif isinstance(node, str) and node.startswith(_PLACEHOLDERS):
      self._placeholders.append((keys, containers, node.partition('://')[2]))
    elif isinstance(node, dict | list | tuple) and node:
      children = node.items() if isinstance(node, dict) else enumerate(node)
      for key, child in children:
        if type(key) not in (str, int):
          raise ValueError(f'it has a key of type {type(key).__name__}')
        self._visit(child, (*keys, key), (*containers, type(node).__name__))
    else:
      empty = isinstance(node, dict | list | tuple)
      entry = _serialization.Entry(keys, containers, node, empty)
      self.add(_leaves.describe(_serialization.path_of(keys), entry))

  def _add_reference(self, spec: Any, keys: Any, containers: Any) -> None:
    # The driver and the bucket only say where the checkpoint was first written.
    name = _files.check_name(
      spec.get('path') or spec['kvstore']['path'], self._file
    )
    dtype = np.dtype(spec.get('dtype') or spec['metadata']['dtype'])
    if dtype == np.uint16 and self._version in (1, 2):
      dtype = np.dtype('bfloat16')
    shape = spec['metadata']['shape']
    leaf = _leaves.array_leaf(keys, containers, shape, dtype, self._file)
    self._places[self.add(leaf)] = name
    self.format = 't5x'

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    place, leaf = self._places[path], self.entries[path]
    if isinstance(place, str):
      return self._arrays.read(place, leaf, region)
    return flat_file.read(self._file, place, leaf, region)
