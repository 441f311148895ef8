"""Copies a checkpoint into another format, one leaf at a time."""

from collections.abc import Callable
import dataclasses
from typing import Any

from etils import epath
import numpy as np

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _versions
from trainstate.checkpoints._formats import msgpack
from trainstate.checkpoints._formats import safetensors
from trainstate.checkpoints._formats import unsupported
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._formats.orbax import writer as orbax
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._save import _snapshot
from trainstate.checkpoints._save import _write
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts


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
    self.watched, self.identity = source.watched, source.identity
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
  """Writes `source` at `path`, where it appears complete or not at all."""
  destination = _files.absolute(path)
  with _errors.translated('write', destination):
    old, new = (
      f'{_storage.of(x).resolve(x)}/' for x in (source.path, destination)
    )
    is_shard = destination in source.watched
    if old.startswith(new) or new.startswith(old) or is_shard:
      raise _errors.CheckpointError(
        f'{destination} is, holds or lies inside the source. Write elsewhere.'
      )
    _check_name(destination, to)
    if _is_taken(destination) and not overwrite:
      raise _errors.CheckpointError(
        f'{destination} already exists. Choose another path, or pass '
        '--overwrite.'
      )
    with _versions.damage_confirmed(source.path, source.watched):
      WRITERS[to](source, destination)


def _check_name(file: epath.Path, to: str) -> None:
  """Refuses a name under which readers would expect another format."""
  name = file.name
  other = (
    name == manifest.FILE
    or name.lower().endswith(safetensors.INDEX_SUFFIX)
    or unsupported.TENSORFLOW_FILE.fullmatch(name)
    or (to == 'msgpack' and safetensors.has_its_name(name))
  )
  if other and to in ('msgpack', 'safetensors'):
    raise _errors.CheckpointError(
      f'A file named {name} would not be read as {to}. End its name in .{to}.'
    )


def _is_taken(path: epath.Path) -> bool:
  """Whether anything is there, beside what a killed conversion has left."""
  entry = _files.stat(path)
  if entry is None or not entry.is_folder:
    return entry is not None
  names = _files.children(path).keys()
  marks = [x for x in names if x.endswith(step_folder.UNFINISHED)]
  drafts = tuple(x.removesuffix(step_folder.UNFINISHED) for x in marks)
  return not orbax.is_litter({x for x in names if not x.startswith(drafts)})


def _write_native(source: _source.Source, folder: epath.Path) -> None:
  snapshot = _snapshot.SourceSnapshot(
    source, lambda: _versions.confirm_reads(source)
  )
  group = _hosts.Group('', joint=False)
  _write.commit(folder, snapshot, group, _write.alone(folder, overwrite=True))


WRITERS = {
  'trainstate': _write_native,
  'orbax': orbax.write,
  'safetensors': safetensors.write,
  'msgpack': msgpack.write,
}
