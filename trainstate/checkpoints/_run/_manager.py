"""Saves the steps of a run in the background, and keeps the chosen ones."""

from collections.abc import Mapping
import operator
import threading
from typing import Any, Self, TypeVar
import warnings

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats import _store
from trainstate.checkpoints._restore import _restore
from trainstate.checkpoints._run import _background
from trainstate.checkpoints._run import _preemption
from trainstate.checkpoints._run import _retention
from trainstate.checkpoints._run import _run_folder
from trainstate.checkpoints._save import _snapshot
from trainstate.checkpoints._save import _write
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts

T = TypeVar('T')


class CheckpointManager:
  """The steps of one run, each in `directory/checkpoint_<step>`.

  From its first save until it is closed, a manager is the folder's only writer.
  Any number may read. In a job with several processes, all of them make the
  same calls.
  """

  def __init__(
    self,
    directory: epath.PathLike,
    *,
    keep: int | None = None,
    keep_every: int | None = None,
    keep_best: int | None = None,
    best_metric: str | None = None,
    best_mode: str = 'min',
  ):
    """Sets which steps to keep: with no rule, all of them.

    Otherwise those that any rule names, the latest, those with a `PINNED` file,
    and those that another library wrote.

    Args:
      directory: The run's folder. It is made at the first save.
      keep: Keep this many of the highest steps.
      keep_every: Keep the steps that are multiples of this.
      keep_best: Keep this many of the best steps. NaN is never best.
      best_metric: The key in `save`'s `metrics` by which steps are ranked.
      best_mode: Whether the `min` or the `max` is best.
    """
    self._policy = _retention.Policy(
      keep, keep_every, keep_best, best_metric, best_mode
    )
    self._run = _run_folder.RunFolder(_files.absolute(directory))
    self._task: _background.Task | None = None
    self._watcher: _preemption.Watcher | None = None
    self._rated = False

  @property
  def directory(self) -> epath.Path:
    return self._run.path

  def claim(self) -> None:
    """Becomes the writer now, so that a refusal need not wait for a save."""
    self._settle()
    with _errors.translated('write to', self.directory):
      _hosts.Group().lead(self._run.claim)

  def save(
    self,
    step: int,
    tree: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
    iterator: Any = None,
  ) -> None:
    """Starts a save, and returns once `tree` may be donated or changed.

    It first waits for the last save. If that one failed, this raises its error
    and saves nothing.

    Args:
      step: Higher than every whole step so far.
      tree: A state, a pytree, or anything registered with `flax.serialization`.
      metadata: JSON to keep beside the arrays.
      metrics: Numbers by which `keep_best` and `best_step` rank steps.
      iterator: A data iterator with `get_state`, to save in the same commit.
    """
    self.wait()
    step = _as_step(step)
    folder = self.directory / f'checkpoint_{step}'
    group = _hosts.Group()
    with _errors.translated('save', folder):
      _store.orbax()  # Here, since nothing can be imported while Python exits.
      snapshot = group.each(
        lambda: _snapshot.take(
          tree, step=step, metadata=metadata, metrics=metrics, iterator=iterator
        )
      )
      group.lead(lambda: self._run.admit(step))
    self._check_metrics(metrics)
    # Orbax's part needs threads, so some Pythons must not exit before it ends.
    described = threading.Event()
    notify = described.set if _background.NO_THREADS_AT_EXIT else None

    def work() -> None:
      try:
        with _errors.translated('save', folder):
          _write.commit(
            folder, snapshot, group, overwrite=True, on_described=notify
          )
      finally:
        described.set()
      with _errors.translated(
        f'prune, after saving step {step},', self.directory
      ):
        group.lead(self._prune)

    self._task = _background.Task(work)
    if notify:
      described.wait()

  def _check_metrics(self, metrics: Mapping[str, Any] | None) -> None:
    name = self._policy.best_metric
    if metrics and name is not None and not self._rated:
      self._rated = True
      if name not in metrics:
        warnings.warn(
          f'`best_metric` is {name!r}, but this step has only {list(metrics)}. '
          'A step without it is never among the best.',
          stacklevel=3,
        )

  def _ratings(self) -> dict[int, dict[str, float]]:
    return self._run.own_steps()

  def _prune(self) -> None:
    if not self._policy.keeps_all:
      self._run.prune(self._policy.surplus(self._ratings()))

  def save_if_preempted(self, step: int, tree: Any, **options: Any) -> bool:
    """Call this after every step, and leave the loop when it returns true.

    From the first call until the manager is closed, SIGTERM and Ctrl-C do not
    end the process. Once any process has had either, all agree on a step, save
    it, and wait until it is on the disk.

    Args:
      step: The step, which has to rise by one from call to call.
      tree: As for `save`.
      **options: As for `save`.
    """
    step = _as_step(step)
    self._watcher = self._watcher or _preemption.Watcher()
    if not self._watcher.reached(step):
      return False
    self.wait()
    if not _hosts.Group().lead(lambda: self._run.holds(step)):
      self.save(step, tree, **options)
      self.wait()
    return True

  def wait(self) -> None:
    """Waits until the last save is on the disk, or raises its error."""
    if self._task is not None:
      self._task.report()

  def _settle(self) -> None:
    if self._task is not None:
      self._task.join()

  def restore(self, target: T, **options: Any) -> _restore.Restored[T]:
    """`checkpoints.restore` for this run, once the last save has ended."""
    self._settle()
    return _restore.restore(self.directory, target, **options)

  def all_steps(self) -> list[int]:
    """The finished steps, in order, once the last save has ended."""
    self._settle()
    with _errors.translated('list', self.directory):
      return list(_detect.list_steps(self.directory))

  def latest_step(self) -> int | None:
    """The last of `all_steps`, or `None`."""
    return max(self.all_steps(), default=None)

  def best_step(self) -> int | None:
    """The step with the best `best_metric`, or `None` if none has it."""
    self._settle()
    with _errors.translated('list', self.directory):
      return next(iter(self._policy.ranked(self._ratings())), None)

  def rewind(self, step: int) -> None:
    """Deletes every step after `step`, so that the run can go on from there."""
    self.wait()
    with _errors.translated('rewind', self.directory):
      _hosts.Group().lead(lambda: self._run.rewind(operator.index(step)))

  def close(self) -> None:
    """Waits for the last save, and lets another writer have the folder."""
    self._settle()
    self._run.release()
    if self._watcher is not None:
      self._watcher.close()
      self._watcher = None
    self.wait()

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *exc_info: object) -> None:
    self.close()


def _as_step(step: Any) -> int:
  try:
    if (number := operator.index(step)) >= 0:
      return number
  except TypeError:
    pass
  raise _errors.CheckpointError(
    f'A step is an integer from 0 up, and {step!r:.80} is not. The call is '
    '`manager.save(int(state.step), state)`.'
  )
