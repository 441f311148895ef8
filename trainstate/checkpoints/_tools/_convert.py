"""Copies a checkpoint into another format, one leaf at a time."""

from collections.abc import Callable, Iterator
import dataclasses
import os
from typing import Any

from etils import epath
from flax import serialization
import msgpack
import numpy as np

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _store
from trainstate.checkpoints._formats import flat_file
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
  snapshot = _snapshot.SourceSnapshot(source)
  group = _hosts.Group('', joint=False)
  _write.commit(folder, snapshot, group, _write.alone(folder, overwrite=True))


def _write_orbax(source: _source.Source, folder: epath.Path) -> None:
  names: dict[str, tuple[str, ...]] = {}

  def holds(leaf: _leaves.Leaf) -> bool:
    keys = tuple(map(str, leaf.keys))
    unique = names.setdefault('.'.join(keys), keys) is keys
    fits = _store.has_dtype(leaf.data_dtype) and 0 not in leaf.shape
    return bool(keys) and unique and fits

  leaves = flat_file.arrays(source, 'plain Orbax', holds)
  if _is_taken(folder) and not (folder / '_METADATA').exists():
    raise _errors.CheckpointError(
      f'{folder} is not an Orbax checkpoint, so it is not replaced. Choose '
      'another path.'
    )
  partial = folder.with_name(f'.{folder.name}.partial')
  partial.rmtree(missing_ok=True)
  _storage.of(partial).make_folder(partial)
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


def _write_msgpack(source: _source.Source, file: epath.Path) -> None:
  packer = msgpack.Packer()

  def parts(node: Any) -> Iterator[bytes]:
    if isinstance(node, dict):
      yield packer.pack_map_header(len(node))
      for key, child in node.items():
        yield packer.pack(key)
        yield from parts(child)
      return
    leaf = source.entries[node]
    value = {} if leaf.kind.startswith('empty') else leaf.value
    if leaf.is_array:
      value = source.read(node)
    yield serialization.msgpack_serialize(value, in_place=True)

  paths = _leaves.nest([(leaf, path) for path, leaf in source.entries.items()])
  flat_file.write(file, parts(paths))


WRITERS = {
  'trainstate': _write_native,
  'orbax': _write_orbax,
  'safetensors': safetensors.write,
  'msgpack': _write_msgpack,
}
