"""Lists the steps of a run."""

from collections.abc import Callable, Iterator
import functools
import math
import re
from typing import TypeVar, cast
import warnings

from etils import epath

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats import _names
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._storage import _files

T = TypeVar('T')

#: How often a reader starts again if a writer prunes or replaces its step.
MAX_ATTEMPTS = 10

_PREFIX = 'checkpoint_'
_OURS = re.compile(rf'{_PREFIX}[0-9]+')
# To tell whether a prefix names steps, we open its first child and this many of
# its last ones.
_SAMPLES = 3

_Steps = list[tuple[int, epath.Path]]


def folder_name(step: int) -> str:
  return f'{_PREFIX}{step}'


class Run:
  """A listing of a run folder, which finds the steps in it.

  Whether a step is finished is asked only when needed, since in a bucket
  each answer costs a request.

  Attributes:
    path: The folder.
    entries: Its children.
  """

  def __init__(self, path: epath.Path):
    self.path, self._storage = path, _storage.of(path)
    with _errors.translated('list', path):
      self.entries = _files.children(path)
    self._finished: dict[epath.Path, bool] = {}

  @functools.cached_property
  def numbered(self) -> _Steps:
    """The children that are named like steps, in the order of the steps.

    A step is an `int`, unless Flax was given a float that is no whole number.

    Raises:
      CheckpointError: The folder holds several runs, with different prefixes.
    """
    usual: _Steps = []
    others: dict[str, _Steps] = {}
    for name in self.entries:
      if (step := _detect.step_number(name)) is not None:
        usual.append((step, self.path / name))
      elif found := _names.numbered(name):
        pair = cast(int, found.step), self.path / name
        others.setdefault(found.prefix, []).append(pair)
    if others and not _detect.has_own_index(self.entries):
      with _errors.translated('list', self.path):
        usual += self._chosen(usual, self._foreign_runs(others))
    # Of two names for one step, the later one counts: ours.
    return sorted(
      usual, key=lambda x: (x[0], x[1].name == folder_name(x[0]), x[1].name)
    )

  def _foreign_runs(self, named: dict[str, _Steps]) -> dict[str, _Steps]:
    """Keeps the prefixes whose children are Orbax or Flax steps, not logs."""
    samples = [
      (prefix, child)
      for prefix, steps in named.items()
      for _, child in {min(steps), *sorted(steps)[-_SAMPLES:]}
    ]
    answers = _threads.map(
      lambda x: _detect.is_foreign_step(x[1], self.entries[x[1].name]),
      samples,
      self._storage.concurrency,
    )
    return {x: sorted(named[x]) for (x, _), yes in zip(samples, answers) if yes}

  def _chosen(self, usual: _Steps, runs: dict[str, _Steps]) -> _Steps:
    """Returns the steps with another prefix that count as part of this run.

    `usual` has the steps that are named as ours or by a bare number, and `runs`
    has the others by prefix. It raises if several prefixes could be the run.
    """
    if not runs:
      return []
    finished = (
      x for x in sorted(usual, reverse=True) if self.is_finished(x[1])
    )
    latest = next(finished, None)
    names = ', '.join(steps[-1][1].name for steps in runs.values())
    if latest is None:
      if len(runs) > 1:
        raise _errors.CheckpointError(
          f'{self.path} holds steps with several prefixes ({names}), so it is '
          'not clear which is the run. Give the path of one step, or keep each '
          'run in a folder of its own.'
        )
      return next(iter(runs.values()))
    if not step_folder.StepFolder(latest[1]).is_ours:
      chosen = runs.pop(_PREFIX, [])  # Flax's float steps, among whole ones.
    elif len(runs) == 1:  # Ours continue it.
      chosen = [x for steps in runs.values() for x in steps if x[0] < latest[0]]
    else:
      chosen = []
    last = max([latest, *chosen])[0]
    if later := [x[-1][1].name for x in runs.values() if x[-1][0] > last]:
      warnings.warn(
        f'{", ".join(later)} in {self.path} is not taken for a step, since the '
        f'run has another prefix, as in {latest[1].name}. To read it, give its '
        'own path.',
        stacklevel=2,
      )
    return chosen

  @functools.cached_property
  def is_checkpoint(self) -> bool:
    """Whether the folder is itself a trainstate checkpoint, and not a run."""
    with _errors.translated('list', self.path):
      return step_folder.StepFolder(self.path, self.entries).is_ours

  def is_finished(self, child: epath.Path) -> bool:
    """Returns whether a numbered child holds a checkpoint, even if damaged."""
    if child not in self._finished:
      entry = self.entries[child.name]
      with _errors.translated('list', child):
        if not entry.is_folder:
          found = entry.is_link or not child.name.isdigit()
        elif _OURS.fullmatch(child.name) and self._storage.is_file(
          child / manifest.FILE
        ):
          found = True
        else:
          found = _detect.is_checkpoint(child, entry)
      self._finished[child] = found
    return self._finished[child]

  def steps(self, start: float = -math.inf) -> dict[int, epath.Path]:
    """Returns the path of each finished step from `start` on, in order."""
    pairs = [(step, child) for step, child in self.numbered if step >= start]
    children = [child for _, child in pairs]
    finished = _threads.map(
      self.is_finished, children, self._storage.concurrency
    )
    return dict(pair for pair, found in zip(pairs, finished) if found)

  def newest_first(self) -> Iterator[tuple[int, epath.Path]]:
    """Yields the finished steps, newest first, and checks each one lazily."""
    seen = set()
    for step, child in reversed(self.numbered):
      if step not in seen and self.is_finished(child):
        seen.add(step)
        yield step, child

  def own_folders(self) -> dict[int, epath.Path]:
    """Returns the `checkpoint_N` folders, finished or not, without links."""
    return {
      step: child
      for step, child in self.numbered
      if _OURS.fullmatch(child.name)
      and self.entries[child.name].is_folder
      and not self.entries[child.name].is_link
    }

  def unfinished(self, start: int = 0) -> dict[int, epath.Path]:
    """Returns the step folders from `start` on that hold no checkpoint."""
    finished = self.steps(start)
    return {
      step: child
      for step, child in self.numbered
      if step >= start and step not in finished and _OURS.fullmatch(child.name)
    }


def find(path: epath.Path) -> Run:
  """Lists the run at `path`, or the one in its subfolder `checkpoints`.

  If `path` is itself a trainstate checkpoint, the result has no steps.
  """
  run = Run(path)
  if run.is_checkpoint:
    run.numbered = []
  elif not run.numbered and 'checkpoints' in run.entries:
    inner = Run(path / 'checkpoints')
    return inner if inner.numbered else run
  return run


def finished(path: epath.Path) -> dict[int, epath.Path]:
  """Returns the path of each finished step of the run at `path`, in order."""
  return settled(path, Run.steps)


def latest(
  path: epath.Path, look: Callable[[epath.Path], Run] = find
) -> int | None:
  """Returns the last finished step of the run at `path`, or `None`."""
  found = settled(path, lambda run: next(run.newest_first(), None), look)
  return None if found is None else found[0]


def settled(
  path: epath.Path,
  ask: Callable[[Run], T],
  look: Callable[[epath.Path], Run] = find,
) -> T:
  """Returns `ask(run)`, and lists the run again if the answer is empty.

  A writer may add a step and prune the previous one after we have listed the
  folder and before we look into a step. The run would then seem to be empty.
  """
  run, before = look(path), None
  for _ in range(MAX_ATTEMPTS):
    if (answer := ask(run)) or not run.numbered or run.numbered == before:
      return answer
    run, before = look(path), run.numbered
  raise overtaken(path)


def overtaken(path: epath.Path) -> _errors.ChangedError:
  """Returns the error for a checkpoint that changed each time it was read."""
  return _errors.ChangedError(
    f'Gave up on {path}: {MAX_ATTEMPTS} times, a writer pruned or replaced the '
    'checkpoint before it was read. Keep more steps, pin one, or read with '
    '`checkpoints.follow`, which holds a step while it reads.'
  )
