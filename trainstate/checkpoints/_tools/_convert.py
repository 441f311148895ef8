"""Copies a checkpoint into another format, one leaf at a time."""

from collections.abc import Sequence
import dataclasses
from typing import Literal, cast

from etils import epath
import jax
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
from trainstate.checkpoints._mapping import _evaluation
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._mapping import _scales
from trainstate.checkpoints._mapping import _table
from trainstate.checkpoints._mapping import _weight_map
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._save import _snapshot
from trainstate.checkpoints._save import _write
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts
from trainstate.checkpoints._tools import _average
from trainstate.checkpoints._tools import _progress

# The roles to which `dtype` applies.
_CAST = (_roles.PARAM, _roles.PLAIN)


def convert(
  source: epath.PathLike | Sequence[epath.PathLike],
  dest: epath.PathLike,
  *,
  to: Literal['trainstate', 'orbax', 'safetensors', 'msgpack'] = 'trainstate',
  step: int | None = None,
  params_only: bool = False,
  dtype: jax.typing.DTypeLike | None = None,
  weight_map: _table.WeightMap | None = None,
  overwrite: bool = False,
  progress: _progress.Progress | None = None,
) -> None:
  """Copies a checkpoint into another format, a leaf at a time.

  The result appears complete or not at all. Call it from one process.

  Args:
    source: A run folder, a step folder or a file, in any format that we read.
      A list of them stands for their mean, as `average` defines it.
    dest: The folder to write, or for safetensors and msgpack the file.
    to: The format to write.
    step: The step of a run; by default the latest.
    params_only: Keep only the parameters and the mutable collections. With a
      schedule-free optimizer, they are those that `for_inference()` gives.
    dtype: The float type to cast the parameters to.
    weight_map: Turns the source's tensors into our names and shapes.
    overwrite: Replace a checkpoint at `dest`, which stays readable until the
      new one is complete.
    progress: Is called with the bytes done and the bytes in all.

  Raises:
    CheckpointError: The source cannot be read or was replaced meanwhile, the
      format cannot hold one of its leaves, or `dest` is taken.

  Examples:
    >>> import numpy as np
    >>> from trainstate import checkpoints
    >>> checkpoints.save('step', {'w': np.ones(2)})
    >>> checkpoints.convert('step', 'w.safetensors', to='safetensors')
    >>> checkpoints.inspect('w.safetensors').format
    'safetensors'
  """
  if to not in WRITERS:
    raise _errors.CheckpointError(
      f'Cannot write {to!r}. Choose one of {", ".join(WRITERS)}.'
    )
  destination, floats = _files.absolute(dest), _leaves.float_type(dtype)
  if not isinstance(source, list | tuple):
    sources = [_read.open_source(cast(epath.PathLike, source), step)]
  elif step is None:
    sources = _average.open_all(source)
  else:
    raise _errors.CheckpointError(
      '`step` picks a checkpoint of one run. Leave it out, and list the steps.'
    )
  if params_only:  # Without the slots, nobody could compute these later.
    sources = [_evaluation.of_source(each) for each in sources]
  opened = sources[0]
  if isinstance(source, list | tuple):
    opened = _average.Mean(sources, unrounded=_CAST if floats else ())
  meter = _progress.Meter(progress)
  view = _View(opened, weight_map, params_only, floats, meter)
  with _errors.translated('write', destination):
    _check_destination(destination, sources, to, overwrite)
    meter.expect(view.nbytes)
    with _versions.damage_confirmed(view.path, view.watched):
      WRITERS[to](view, destination)


class _View(_source.Source):
  """A checkpoint with `convert`'s weight map, filter and cast applied."""

  def __init__(
    self,
    source: _source.Source,
    weight_map: _table.WeightMap | None,
    params_only: bool,
    dtype: np.dtype | None,
    meter: _progress.Meter,
  ):
    super().__init__(source.path)
    self.step = source.step if isinstance(source.step, int) else None
    self.metadata, self.metrics = source.metadata, source.metrics
    self.healthy = source.healthy
    self.watched, self.identity = source.watched, source.identity
    self.concurrency = source.concurrency
    self.left_out = source.left_out if weight_map is None else {}
    if weight_map is not None:
      source = _weight_map.view(source, _table.checked(weight_map), dtype)
    elif not params_only:
      self.optimizer, self.iterators = source.optimizer, source.iterators
      self.iterator_folder = source.iterator_folder
    self._source, self._meter = source, meter
    self.reads_parts = source.reads_parts
    roles = _roles.Roles(source.entries)
    for path, leaf in source.entries.items():
      if params_only and not roles.is_model(path):
        continue
      is_param = roles.role(path) in _CAST
      if dtype and is_param and leaf.is_array and _leaves.is_float(leaf.dtype):
        leaf = dataclasses.replace(leaf, dtype=dtype, weak=False)
      self.entries[path] = leaf
    if weight_map is None:
      reads = [((path,), leaf.dtype) for path, leaf in self.entries.items()]
      _scales.check_copy(source, reads)

  def cost(self, path: str, region: _regions.Region) -> int:
    return self._source.cost(path, region)

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    data = self._source.read(path, region)
    data = _leaves.cast(path, data, self.entries[path].data_dtype)
    self._meter.advance(data.nbytes)
    return data


def _check_destination(
  path: epath.Path, sources: list[_source.Source], to: str, overwrite: bool
) -> None:
  """Raises if the destination overlaps a source, or may not be overwritten."""

  def real(path: epath.Path) -> str:
    return f'{_storage.of(path).resolve(path)}/'

  new = real(path)
  for old in (real(x) for each in sources for x in (each.path, *each.watched)):
    if old.startswith(new) or new.startswith(old):
      raise _errors.CheckpointError(
        f'{path} is, contains or is inside the source. Write elsewhere.'
      )
  _check_name(path, to)
  if _is_taken(path) and not overwrite:
    raise _errors.CheckpointError(
      f'{path} already exists. Choose another path, or pass --overwrite '
      '(in Python, overwrite=True).'
    )


def _check_name(file: epath.Path, to: str) -> None:
  """Raises if readers would take a file of this name for another format."""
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
  """Returns whether `path` holds more than a killed conversion's leftovers."""
  entry = _files.stat(path)
  if entry is None or not entry.is_folder:
    return entry is not None
  names = _files.children(path).keys()
  marks = [x for x in names if x.endswith(step_folder.UNFINISHED)]
  drafts = tuple(x.removesuffix(step_folder.UNFINISHED) for x in marks)
  return not orbax.has_only_leftovers(
    {x for x in names if not x.startswith(drafts)}
  )


def _write_native(source: _source.Source, folder: epath.Path) -> None:
  snapshot = _snapshot.SourceSnapshot(
    source,
    lambda: _versions.confirm_reads(source),
    remote=not _files.is_local(folder),
  )
  group = _hosts.Group('', joint=False)
  _write.commit(folder, snapshot, group, _write.alone(folder, overwrite=True))


WRITERS = {
  'trainstate': _write_native,
  'orbax': orbax.write,
  'safetensors': safetensors.write,
  'msgpack': msgpack.write,
}
