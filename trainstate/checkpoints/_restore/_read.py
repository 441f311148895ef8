"""Chooses and opens the checkpoint at a path; defines `load` and `inspect`."""

from collections.abc import Callable, Container
import functools
import operator
from typing import Any, TypeVar
import warnings

from etils import epath
import xxhash

from trainstate._tree import _types
from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._restore import _place
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts

T = TypeVar('T')

# The checkpoints that this process has found damaged, by path and identity.
_found_damaged: set[tuple[epath.Path, str]] = set()

_SAMPLE = 256


def _key(path: epath.Path, identity: str) -> tuple[epath.Path, str]:
  with _errors.translated('read', path):
    return _storage.of(path).resolve(path), identity


def note_damaged(source: _source.Source) -> None:
  """Records that a checkpoint is damaged, so retention does not rely on it."""
  if source.identity is not None:
    _found_damaged.add(_key(source.path, source.identity))


def was_found_damaged(path: epath.Path, identity: str) -> bool:
  """Returns whether this process has found this checkpoint to be damaged."""
  return bool(_found_damaged) and _key(path, identity) in _found_damaged


def _pick(
  root: epath.Path, step: float | None, failed: Container[str]
) -> tuple[str, int] | tuple[None, None]:
  """Returns the folder name and number of the next step of a run to try.

  That is `step`, or else the newest finished step that is not in `failed`. Both
  are `None` if there is no such step.
  """

  def newest(run: _steps.Run) -> tuple[str, int] | None:
    for number, folder in run.newest_first():
      name = folder.relative_to(root).as_posix()
      if step in (None, number) and name not in failed:
        for later in run.unfinished(number).values() if step is None else ():
          warnings.warn(
            f'Passing over {later}, which is unfinished: it is being written, '
            'or a save or a copy was cut off.',
            stacklevel=2,
          )
        return name, number
    return None

  found = _steps.settled(root, newest)
  if found is None and step is not None and (steps := _steps.finished(root)):
    raise _errors.CheckpointError(
      f'{root} has no finished step {step}. It has {list(steps)}.'
    )
  return found or (None, None)


def with_checkpoint(
  path: epath.PathLike,
  step: int | None,
  use: Callable[[_source.Source], T],
  group: _hosts.Group | None = None,
) -> T:
  """Calls `use` on the checkpoint at `path`, or on a run's newest intact step.

  If a writer prunes or replaces it meanwhile, the result is dropped, and `use`
  is called again on what is there then.
  """
  with group or _hosts.Group('', joint=False) as hosts:
    root = _files.absolute(path)
    if not isinstance(step, float | None):  # Flax's steps may be floats.
      step = operator.index(step)
    hosts.operation = (
      f'a restore of step {step}' if step is not None else 'a restore'
    )
    failed: dict[str, str] = {}
    changes: list[Exception] = []
    while len(changes) < _steps.MAX_ATTEMPTS:
      name, number = hosts.lead(lambda: _pick(root, step, failed))
      if name is None and failed:
        raise _errors.DamagedError(
          f'Every step in {root} is damaged. Restore the folder from a copy '
          'or, to start from scratch, move it away.\n  '
          + '\n  '.join(failed.values())
        )
      folder = root if name is None else root / name
      try:
        return _attempt(folder, step, number, use, hosts)
      except _errors.DamagedError as error:
        if name is None or step is not None:
          raise
        failed[name] = str(error)
        warnings.warn(
          f'Passing over the DAMAGED checkpoint {folder} for an earlier step. '
          f'{error}',
          stacklevel=3,
        )
      except (_errors.ChangedError, _errors.NothingThereError) as error:
        gone = isinstance(error, _errors.NothingThereError)
        if gone and name is None and not changes:
          hosts.each(lambda: _check_no_run(root, hosts))
          raise
        # A step that vanished just now must not look like an empty run, from
        # which the caller would start afresh.
        if step is not None or (gone and name is None):
          raise _errors.ChangedError(
            f'{folder} was pruned or replaced while it was being read. Use '
            'another step.'
          ) from error
        changes.append(error)
    raise _steps.overtaken(root) from changes[-1]


def _check_no_run(root: epath.Path, hosts: _hosts.Group) -> None:
  """Raises if this process sees a run in a folder where process 0 saw none."""
  if hosts.index and _steps.latest(root) is not None:
    raise _errors.CheckpointError(
      f'{root} holds a run, where process 0 finds nothing. All processes need '
      'the same folder, on a shared disk or in a bucket.'
    )


def _attempt(
  folder: epath.Path,
  step: float | None,
  listed_as: int | None,
  use: Callable[[_source.Source], T],
  hosts: _hosts.Group,
) -> T:
  """Opens one checkpoint, calls `use` on it, and checks it was not replaced."""
  source = hosts.each(functools.partial(_detect.open_one, folder))
  if listed_as is not None and (
    source.step is None or not folder.name.isdigit()
  ):
    source.step = listed_as
  confirm = functools.partial(_detect.confirm, source)
  try:
    _check_same(source, hosts)
    if step is not None and source.step != step:
      raise _errors.CheckpointError(
        f'{folder} is one checkpoint, of step {source.step}, and not step '
        f'{step}. Leave out `step`, or give the run folder.'
      )
    result = use(source)
  except _errors.DamagedError:
    hosts.each(confirm)
    note_damaged(source)
    raise
  # With an identity, checksums verified every read.
  if source.identity is None:
    hosts.each(confirm)
  return result


def _check_same(source: _source.Source, hosts: _hosts.Group) -> None:
  """Raises unless all processes have opened the same checkpoint."""
  if hosts.size == 1:
    return
  other = hosts.first_other(lambda: source.identity or str(source.watched))
  if other:  # Each host may have its own copy, so compare contents too.
    other = hosts.first_other(lambda: source.identity or _sample(source))
  if other:
    raise _errors.CheckpointError(
      f'Processes 0 and {other} have opened different checkpoints; this one '
      f'has {source.path}. All have to restore the same checkpoints, in the '
      'same order, from a folder that they share.'
    )


def _sample(source: _source.Source) -> str:
  """Hashes a checkpoint's description and the first values of each array."""
  digest = xxhash.xxh3_64(repr((source.step, source.entries)).encode())
  for path, leaf in source.entries.items():
    if leaf.nbytes:
      *outer, last = leaf.data_shape or (1,)
      corner = _regions.entire([*[1] * len(outer), min(last, _SAMPLE)])
      digest.update(source.read(path, corner[: len(leaf.data_shape)]).tobytes())
  return digest.hexdigest()


def open_source(
  path: epath.PathLike, step: int | None = None
) -> _source.Source:
  """Opens the checkpoint at `path`; in a run, `step` or the latest."""
  return with_checkpoint(path, step, lambda source: source)


def inspect(
  path: epath.PathLike, *, step: int | None = None
) -> _source.CheckpointInfo:
  """Describes a checkpoint, without reading its arrays.

  Args:
    path: A run folder, a step folder or a file, in any format that we read.
    step: The step of a run; by default the latest.

  Returns:
    Its format, step and metadata, and the shape and dtype of each leaf.

  Raises:
    CheckpointError: There is no such checkpoint, or it cannot be read.
  """
  return open_source(path, step).info()


def load(
  path: epath.PathLike,
  *,
  step: int | None = None,
  select: _patterns.Patterns | None = None,
) -> _types.PyTree:
  """Reads a checkpoint as nested dicts of NumPy arrays, with string keys.

  A PRNG key comes back as its integers.

  Args:
    path: A run folder, a step folder or a file, in any format that we read.
    step: The step of a run; by default the latest that is intact.
    select: Regexes for the paths to read; by default all.

  Returns:
    The stored tree, on the host.

  Raises:
    CheckpointError: There is no such checkpoint, it is damaged or cannot be
      read, or a pattern matches nothing.

  Examples:
    >>> import numpy as np
    >>> from trainstate import checkpoints
    >>> checkpoints.save('step', {'target': {'w': np.ones(2)}, 'count': 3})
    >>> checkpoints.load('step', select='target/.*')
    {'target': {'w': array([1., 1.])}}
  """
  return with_checkpoint(path, step, lambda source: state_dict(source, select))


def state_dict(source: _source.Source, select: Any = None) -> Any:
  """Reads the selected leaves into nested dicts of NumPy arrays."""
  leaves = {
    p: source.entries[p] for p in _patterns.select(source.entries, select)
  }
  arrays = source.read_many([p for p, leaf in leaves.items() if leaf.is_array])

  def value(leaf: _leaves.Leaf) -> Any:
    if leaf.is_array:
      array = _place.owned(next(arrays))
      return array[()] if leaf.kind == 'numpy_scalar' else array
    if leaf.kind.startswith('empty'):
      return {}
    return leaf.value if leaf.is_value else _leaves.empty_value(leaf)

  return _leaves.nest([(leaf, value(leaf)) for leaf in leaves.values()])
