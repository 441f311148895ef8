"""Copies a checkpoint into another format, one leaf at a time."""

from collections.abc import Callable
import dataclasses
import json
import os
from typing import IO, Any

from etils import epath
from flax import serialization
import msgpack
import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _store
from trainstate.checkpoints._formats import safetensors
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._save import _snapshot
from trainstate.checkpoints._save import _write
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts

_PENDING_BYTES = 32 << 20


class View(_source.Source):
  """A checkpoint with only the model's leaves, or with its parameters cast."""

  def __init__(
    self,
    source: _source.Source,
    *,
    params_only: bool = False,
    dtype: Any = None,
  ):
    super().__init__(source.path)
    self._source = source
    #: Called with the size of each leaf that has been read.
    self.advance: Callable[[int], None] = lambda _: None
    self.step, self.metadata = source.step, source.metadata
    self.metrics = source.metrics
    if not params_only:
      self.optimizer, self.iterators = source.optimizer, source.iterators
    roles = _roles.Roles(source.entries)
    for path, leaf in source.entries.items():
      if params_only and not roles.is_model(path):
        continue
      is_param = roles.role(path) in (_roles.PARAM, _roles.PLAIN)
      if dtype and is_param and leaf.is_array and _leaves.is_float(leaf.dtype):
        leaf = dataclasses.replace(leaf, dtype=np.dtype(dtype), weak=False)
      self.entries[path] = leaf

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    data = self._source.read(path, region)
    data = _leaves.cast(path, data, self.entries[path].data_dtype)
    self.advance(data.nbytes)
    return data


def convert(
  source: _source.Source, path: epath.PathLike, to: str, *, overwrite: bool
) -> None:
  """Writes `source` at `path`, where it appears whole or not at all."""
  destination = _files.absolute(path)
  with _errors.translated('write', destination):
    old, new = (f'{os.path.realpath(x)}/' for x in (source.path, destination))
    if old.startswith(new) or new.startswith(old):
      raise _errors.CheckpointError(
        f'{destination} is, holds or lies inside the source. Write elsewhere.'
      )
    if _is_taken(destination) and not overwrite:
      raise _errors.CheckpointError(
        f'{destination} already exists. Choose another path, or pass '
        '--overwrite.'
      )
    WRITERS[to](source, destination)


def _is_taken(path: epath.Path) -> bool:
  return any(path.iterdir()) if path.is_dir() else path.exists()


def _write_native(source: _source.Source, folder: epath.Path) -> None:
  def pieces(path: str) -> _snapshot.Pieces:
    data = source.read(path)
    return [(_regions.entire(data.shape), data)]

  header = {
    'step': source.step,
    'optimizer': source.optimizer,
    'metadata': source.metadata,
    'metrics': _snapshot.encode_metrics(source.metrics),
    'iterators': source.iterators,
  }
  _write.commit(
    folder,
    _snapshot.Snapshot(source.entries, pieces, {}, header),
    _hosts.Group(collective=False),
    overwrite=True,
    max_pending_bytes=_PENDING_BYTES,
  )


def _arrays(
  source: _source.Source, to: str, holds: Callable[[_leaves.Leaf], bool]
) -> dict[str, _leaves.Leaf]:
  """The values, for a format in which each of them has to be an array."""
  leaves = source.info().leaves
  for path, leaf in leaves.items():
    huge = type(leaf.value) is int and not -(2**63) <= leaf.value < 2**63
    if huge or not (_leaves.is_number(leaf.data_dtype) and holds(leaf)):
      raise _errors.CheckpointError(
        f'`{path}`, of type {leaf.type_name} and shape {leaf.shape}, has no '
        f'place in {to}. Pass --params_only, or choose another format.'
      )
  return leaves


def _write_orbax(source: _source.Source, folder: epath.Path) -> None:
  names: dict[str, tuple[str, ...]] = {}

  def holds(leaf: _leaves.Leaf) -> bool:
    keys = tuple(map(str, leaf.keys))
    unique = names.setdefault('.'.join(keys), keys) is keys
    fits = _store.has_dtype(leaf.data_dtype) and 0 not in leaf.shape
    return bool(keys) and unique and fits

  leaves = _arrays(source, 'plain Orbax', holds)
  if _is_taken(folder) and not (folder / '_METADATA').exists():
    raise _errors.CheckpointError(
      f'{folder} is not an Orbax checkpoint, so it is not replaced. Choose '
      'another path.'
    )
  partial = _files.partial_name(folder)
  partial.rmtree(missing_ok=True)
  _files.make_folder(partial)
  try:
    _store.describe(partial, list(names.values()), 0)
    with _store.Writer(partial, 0, _PENDING_BYTES) as writer:
      for path, name in zip(leaves, names):
        data = source.read(path)
        chunks = _store.chunk_shape(data.shape, data.itemsize)
        writer.put(name, data.shape, chunks, _regions.entire(data.shape), data)
    _store.merge(partial)
  except BaseException:
    partial.rmtree()
    raise
  folder.rmtree(missing_ok=True)
  partial.rename(folder)
  _files.sync(folder.parent)


def _new_file(file: epath.Path) -> Any:
  if file.is_dir():
    raise _errors.CheckpointError(
      f'{file} is a folder, and this format is one file. Give a file name.'
    )
  _files.make_folder(file.parent)
  return _files.replacing(file)


def _write_safetensors(source: _source.Source, file: epath.Path) -> None:
  codes = {dtype: code for code, dtype in safetensors.DTYPES.items()}
  leaves = _arrays(source, 'safetensors', lambda x: x.data_dtype in codes)
  header: dict[str, Any] = {
    '__metadata__': {
      key: value if isinstance(value, str) else json.dumps(value)
      for key, value in source.metadata.items()
    }
  }
  # Widest first, so that every array is aligned.
  paths = sorted(leaves, key=lambda path: -leaves[path].data_dtype.itemsize)
  end = 0
  for path in paths:
    leaf = leaves[path]
    start, end = (
      end,
      end + (leaf.nbytes if leaf.is_array else leaf.dtype.itemsize),
    )
    header[path] = {
      'dtype': codes[leaf.data_dtype],
      'shape': leaf.data_shape,
      'data_offsets': [start, end],
    }
  text = json.dumps(header, separators=(',', ':')).encode()
  text += b' ' * (-len(text) % 8)
  with _new_file(file) as stream:
    stream.write(len(text).to_bytes(8, 'little') + text)
    for path in paths:
      stream.write(_leaves.as_bytes(source.read(path)).data)


def _write_msgpack(source: _source.Source, file: epath.Path) -> None:
  packer = msgpack.Packer()

  def write(stream: IO[bytes], node: Any) -> None:
    if isinstance(node, dict):
      stream.write(packer.pack_map_header(len(node)))
      for key, child in node.items():
        stream.write(packer.pack(key))
        write(stream, child)
      return
    leaf = source.entries[node]
    value = {} if leaf.kind.startswith('empty') else leaf.value
    if leaf.is_array:
      value = source.read(node)
    stream.write(serialization.msgpack_serialize(value, in_place=True))

  paths = _leaves.nest([(leaf, path) for path, leaf in source.entries.items()])
  with _new_file(file) as stream:
    write(stream, paths)


WRITERS = {
  'trainstate': _write_native,
  'orbax': _write_orbax,
  'safetensors': _write_safetensors,
  'msgpack': _write_msgpack,
}
