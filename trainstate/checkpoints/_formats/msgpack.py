"""Reads and writes Flax's msgpack files, and reads T5X's checkpoints."""

from collections.abc import Iterator
import math
import struct
from typing import Any

from etils import epath
from flax import serialization
import msgpack
import numpy as np

from trainstate._tree import _serialization
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _reading
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import flat_file
from trainstate.checkpoints._formats import msgpack_scanner
from trainstate.checkpoints._formats import zarr
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _files

NEWEST_T5X = 3

# Keys and strings that have a special meaning in a stored tree.
_T5X_KEYS = {'version', 'optimizer'}
_REFERENCE_KEYS = {'driver', 'kvstore', 'metadata'}
_CHUNKED_KEY = '__msgpack_chunked_array__'
_PLACEHOLDERS = ('PLACEHOLDER://', 'AGGREGATED://')

_Containers = tuple[str, ...]


class MsgpackSource(_source.Source):
  """An open msgpack file, whose arrays are inline or in zarr folders beside it.

  Attributes:
    placeholders: The keys, the containers and the name of each value that an
      early Orbax kept elsewhere. They are not among the `entries`.
  """

  format = 'msgpack'
  reads_parts = True

  def __init__(self, file: flat_file.File):
    super().__init__(file.path)
    self._file, self._version = file, 0
    self._inline: dict[str, flat_file.Array] = {}
    self._names: dict[str, str] = {}
    self.placeholders: list[tuple[_leaves.Keys, _Containers, str]] = []
    with _errors.parsing(file.path):
      tree = msgpack_scanner.scan(file)
      if _is_t5x(tree):
        self.format, self._version = 't5x', tree['version']
        tree = tree['optimizer']
      if self._version > NEWEST_T5X:
        raise _errors.CheckpointError(
          f"{file.path} has version {self._version} of T5X's format, and the "
          f'newest that this release reads is {NEWEST_T5X}. Upgrade trainstate.'
        )
      self._visit(tree, (), ())
    self._arrays = zarr.Arrays(file.path.parent, list(self._names.values()))
    if file.path.name == 'checkpoint' and 'state/step' in self.entries:
      self.format = 't5x'
    for path in ('state/step', 'step'):
      leaf = self.entries.get(path)
      if leaf and leaf.is_value and path not in self._names and not leaf.shape:
        self.step = int(self.read(path)) if leaf.dtype.kind in 'iu' else None

  def _visit(
    self, node: Any, keys: _leaves.Keys, containers: _Containers
  ) -> None:
    """Adds an entry for each leaf at or below a node of the parsed tree."""
    if isinstance(node, dict) and _CHUNKED_KEY in node:
      parts = [node['chunks'][str(i)] for i in range(len(node['chunks']))]
      shape = [node['shape'][str(i)] for i in range(len(node['shape']))]
      spans = [part.spans[0] for part in parts]
      node = msgpack_scanner.Inline(shape, parts[0].dtype, spans)
    if isinstance(node, msgpack_scanner.Inline):
      leaf = _leaves.array_leaf(
        keys, containers, node.shape, node.dtype, self.path
      )
      if leaf.nbytes != sum(length for _, length in node.spans):
        raise ValueError(f'the size of {keys} does not fit its shape')
      self._inline[self.add(leaf)] = flat_file.Array(
        self._file, node.spans, leaf.shape, leaf.dtype
      )
    elif isinstance(node, dict) and node.keys() >= _REFERENCE_KEYS:
      self._add_reference(node, keys, containers)
    elif _is_placeholder(node):
      self.placeholders.append((keys, containers, node.partition('://')[2]))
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

  def _add_reference(
    self, spec: dict[str, Any], keys: _leaves.Keys, containers: _Containers
  ) -> None:
    """Adds an array that T5X stored as zarr, given its TensorStore spec."""
    # The driver and the bucket only say where the checkpoint was first written.
    name = _files.check_name(
      spec.get('path') or spec['kvstore']['path'], self.path
    )
    dtype = _leaves.named_dtype(spec.get('dtype') or spec['metadata']['dtype'])
    if dtype == np.uint16 and self._version in (1, 2):
      dtype = np.dtype('bfloat16')
    shape = spec['metadata']['shape']
    leaf = _leaves.array_leaf(keys, containers, shape, dtype, self.path)
    self._names[self.add(leaf)] = name
    self.format = 't5x'

  def cost(self, path: str, region: _regions.Region) -> int:
    if path in self._names:
      return self._arrays.cost(self._names[path], region)
    return self._inline[path].cost(region) if path in self._inline else 0

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    if path in self._names:
      return self._arrays.read(self._names[path], self.entries[path], region)
    return self._inline[path].read(region)


def _is_t5x(tree: object) -> bool:
  """Returns whether a tree has the two top-level keys of a T5X checkpoint."""
  return (
    isinstance(tree, dict)
    and tree.keys() == _T5X_KEYS
    and type(tree['version']) is int
  )


def _is_placeholder(value: object) -> bool:
  return isinstance(value, str) and value.startswith(_PLACEHOLDERS)


def write(source: _source.Source, file: epath.Path) -> None:
  """Writes a state dict as Flax does, holding little of it at a time."""
  paths = _leaves.nest([(leaf, path) for path, leaf in source.entries.items()])
  _check_writable(source, paths)
  packer = msgpack.Packer()

  def walk(node: Any) -> Iterator[bytes | str]:
    """Yields the bytes between the values, and the path of each value."""
    if isinstance(node, str):
      yield node
      return
    yield packer.pack_map_header(len(node))
    for key, child in node.items():
      yield packer.pack(key)
      yield from walk(child)

  outline = list(walk(paths))
  values = [x for x in outline if isinstance(x, str)]
  arrays = [path for path in values if source.entries[path].nbytes]
  data = _reading.Cursor(source.scan(arrays))

  def parts() -> Iterator[_base.Data]:
    for x in outline:
      yield from _value(source.entries[x], data) if isinstance(x, str) else [x]

  flat_file.write(source, file, parts())


def _value(leaf: _leaves.Leaf, data: _reading.Cursor) -> Iterator[_base.Data]:
  """Yields the msgpack bytes of one value, taking its data from `data`.

  Flax's own function would hold several copies of a large array.
  """
  shape, dtype = leaf.data_shape, leaf.data_dtype
  if leaf.nbytes <= _reading.SLAB_BYTES:
    value = {} if leaf.kind.startswith('empty') else leaf.value
    if leaf.is_array:
      value = data.take(leaf.nbytes).view(dtype).reshape(shape)
    yield serialization.msgpack_serialize(value, in_place=True)
  elif leaf.nbytes <= serialization.MAX_CHUNK_SIZE:
    yield from _array(shape, dtype, data)
  else:  # Msgpack limits a value's size, so Flax cuts such an array up.
    packer, size = msgpack.Packer(), math.prod(shape)
    starts = range(0, size, serialization.MAX_CHUNK_SIZE // dtype.itemsize)
    sides = {str(axis): length for axis, length in enumerate(shape)}
    yield packer.pack_map_header(3)
    yield from map(packer.pack, (_CHUNKED_KEY, True, 'shape', sides, 'chunks'))
    yield packer.pack_map_header(len(starts))
    for number, start in enumerate(starts):
      yield packer.pack(str(number))
      yield from _array((min(starts.step, size - start),), dtype, data)


def _array(
  shape: tuple[int, ...], dtype: np.dtype, data: _reading.Cursor
) -> Iterator[_base.Data]:
  """Yields one array in Flax's encoding: its shape, dtype name and data."""
  size = math.prod(shape) * dtype.itemsize
  head = b'\x93' + msgpack.packb(shape) + msgpack.packb(dtype.name)
  head += struct.pack('>BI', 0xC6, size)  # The tag of bytes, and their length.
  yield struct.pack('>BIB', 0xC9, len(head) + size, 1) + head
  yield from data.parts(size)


def _check_writable(source: _source.Source, paths: Any) -> None:
  """Raises if the file would be read back as another tree, or not at all."""

  def refuse(path: str, why: str = '') -> None:
    raise flat_file.refusal(path, source.entries[path], 'msgpack', why)

  if isinstance(paths, str):
    if not source.entries[paths].kind.startswith('empty'):
      refuse(paths, 'which is not in a container')
  elif paths.keys() == _T5X_KEYS:
    version = source.entries.get('version')
    if version and type(version.value) is int:
      refuse('version', "which beside `optimizer` is the mark of T5X's format")
  siblings: dict[_leaves.Keys, set[str | int]] = {}
  for path, leaf in source.entries.items():
    if type(leaf.value) is int and not -(2**63) <= leaf.value < 2**64:
      refuse(path)
    for depth, key in enumerate(leaf.keys):
      if key in _REFERENCE_KEYS:
        siblings.setdefault(leaf.keys[:depth], set()).add(key)
        if siblings[leaf.keys[:depth]] == _REFERENCE_KEYS:
          refuse(path, 'whose keys are those of a reference to an array')
    if _CHUNKED_KEY in leaf.keys or _is_placeholder(leaf.value):
      refuse(path, 'whose name or text is reserved')
