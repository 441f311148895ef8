"""Picks the checkpoint that a path means, and reads it without a target."""

from collections.abc import Callable
import functools
import operator
from typing import Any, TypeVar
import warnings

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._restore import _place
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts

T = TypeVar('T')


def steps_of(path: epath.Path) -> dict[int, epath.Path]:
  """The steps of a run; none if `path` is itself one checkpoint."""
  with _errors.translated('list', path):
    if not path.is_dir() or _detect.is_ours(path):
      return {}
    return _detect.list_steps(_detect.run_folder(path))


def _pick(path: epath.Path, step: int | None, failed: list[str]) -> str | None:
  """The step to try next, or `None` if `path` is not a run."""
  steps = steps_of(path)
  if not steps:
    return None
  if step is not None:
    if step not in steps:
      raise _errors.CheckpointError(
        f'{path} has no finished step {step}. It has {list(steps)}.'
      )
    return str(steps[step])
  untried = [n for n, folder in steps.items() if str(folder) not in failed]
  if not untried:
    return ''
  unfinished = _detect.list_unfinished(steps[untried[-1]].parent)
  for newer, folder in unfinished.items():
    if newer > untried[-1] and not failed:
      warnings.warn(
        f'Passing over {folder}, which is unfinished: it is being written, or '
        'a save or a copy was cut off.',
        stacklevel=2,
      )
  return str(steps[untried[-1]])


def with_checkpoint(
  path: epath.PathLike,
  step: int | None,
  use: Callable[[_source.Source], T],
  group: _hosts.Group | None = None,
) -> T:
  """Calls `use` on the checkpoint; in a run, on the newest that is whole."""
  root, hosts = _files.absolute(path), group or _hosts.Group(collective=False)
  step = None if step is None else operator.index(step)
  failed: list[str] = []
  reasons: list[str] = []
  while True:
    chosen = hosts.lead(lambda: _pick(root, step, failed))
    if chosen == '':
      raise _errors.DamagedError(
        f'Every step in {root} is damaged. Restore the folder from a copy or, '
        'to start from scratch, move it away.\n  ' + '\n  '.join(reasons)
      )
    folder = epath.Path(chosen or root)
    try:
      source = hosts.each(functools.partial(_detect.open_one, folder))
      if step is not None and source.step != step:
        raise _errors.CheckpointError(
          f'{folder} is one checkpoint, of step {source.step}, and not step '
          f'{step}. Leave out `step`, or give the run folder.'
        )
      return use(source)
    except (_errors.DamagedError, _errors.NothingThereError) as error:
      if chosen is None:
        raise
      if step is not None:
        raise _errors.DamagedError(str(error)) from error
      failed.append(chosen)
      reasons.append(str(error))
      if folder.exists():  # Otherwise a writer has pruned it meanwhile.
        warnings.warn(
          f'Passing over the DAMAGED checkpoint {folder} for an earlier step. '
          f'{error}',
          stacklevel=3,
        )


def open_source(
  path: epath.PathLike, step: int | None = None
) -> _source.Source:
  return with_checkpoint(path, step, lambda source: source)


def inspect(
  path: epath.PathLike, *, step: int | None = None
) -> _source.CheckpointInfo:
  """Describes a checkpoint, without reading its arrays.

  Args:
    path: A run folder, a step folder or a file, in any format that we read.
    step: The step of a run; by default the latest.
  """
  return open_source(path, step).info()


def load(
  path: epath.PathLike,
  *,
  step: int | None = None,
  select: _patterns.Patterns | None = None,
) -> Any:
  """Reads a checkpoint as nested dicts of NumPy arrays, with string keys.

  A PRNG key comes back as its integers.

  Args:
    path: A run folder, a step folder or a file, in any format that we read.
    step: The step of a run; by default the latest that is whole.
    select: Regexes for the paths to read; by default all.
  """
  return with_checkpoint(path, step, lambda source: state_dict(source, select))


def state_dict(source: _source.Source, select: Any = None) -> Any:
  leaves = {
    p: source.entries[p] for p in _patterns.select(source.entries, select)
  }
  arrays = _place.read_ahead(
    [
      (leaf.nbytes, functools.partial(source.read, path))
      for path, leaf in leaves.items()
      if leaf.is_array
    ]
  )

  def value(leaf: _leaves.Leaf) -> Any:
    if leaf.is_array:
      array = _place.owned(next(arrays))
      return array[()] if leaf.kind == 'numpy_scalar' else array
    if leaf.kind.startswith('empty'):
      return {}
    return leaf.value if leaf.is_value else _leaves.void_value(leaf)

  return _leaves.nest([(leaf, value(leaf)) for leaf in leaves.values()])
