"""Saves the steps of a run in the background, and keeps the chosen ones."""

from collections.abc import Callable, Mapping, Sequence
import operator
import signal
import threading
from typing import Any, Self, TypedDict, TypeVar, Unpack
import warnings

from etils import epath

from trainstate._tree import _types
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._restore import _restore
from trainstate.checkpoints._run import _retention
from trainstate.checkpoints._run import _rollback
from trainstate.checkpoints._run import _run_folder
from trainstate.checkpoints._run import _saver
from trainstate.checkpoints._run import _schedule
from trainstate.checkpoints._run import _signals
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts

T = TypeVar('T')
_Json = Mapping[str, Any]


class _SaveOptions(TypedDict, total=False):
  """The keyword arguments of `save`, as `maybe_save` takes them."""

  metadata: _Json | Callable[[], _Json] | None
  metrics: _Json | Callable[[], _Json] | None
  iterator: iterators.Iterators | None
  select: _patterns.Patterns | None


class CheckpointManager:
  """The steps of one run, each in `directory/checkpoint_<step>`.

  From its first save until it is closed, a manager is the folder's only writer.
  Any number may read. In a job with several processes, all of them make the
  same calls. Its methods may be called from any thread. A forked child may
  read with it, and gets an error if it tries to write.

  With no rule for keeping steps, all are kept. Otherwise those stay that any
  rule names, the latest, the last healthy one, those with a `PINNED` file,
  links, and those that another library wrote.

  Examples:
    >>> from trainstate import checkpoints
    >>> with checkpoints.CheckpointManager('run', keep=2, every_steps=10) as m:
    ...   for step in range(1, 41):
    ...     saved = m.maybe_save(step, {'count': step})
    ...     if m.preempted:
    ...       break
    >>> m.all_steps()
    [30, 40]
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
    every_steps: int | None = None,
    every_seconds: float | None = None,
    signals: Sequence[int] = (),
    max_host_bytes: int | None = None,
    check_replicas: bool = False,
  ):
    """Sets when to save, and which steps to keep.

    Args:
      directory: The run's folder, on a disk or in a bucket. It is made at the
        first save.
      keep: Keep this many of the highest steps.
      keep_every: Keep the steps that are multiples of this.
      keep_best: Keep this many of the best steps. NaN is never best.
      best_metric: The key in `save`'s `metrics` by which steps are ranked.
      best_mode: Whether the `min` or the `max` is best.
      every_steps: `maybe_save` saves on each multiple of this or, if the steps
        jump over one, on the first step after it.
      every_seconds: `maybe_save` saves this long after the last save.
      signals: Signals that mean a preemption, beside SIGTERM and Ctrl-C.
      max_host_bytes: Bounds a save's copy of the state in each host's memory.
        `save` then blocks while the rest is written.
      check_replicas: Refuse to save a state whose replicas differ.

    Raises:
      CheckpointError: An argument is out of its range.
    """
    self._policy = _retention.Policy(
      keep, keep_every, keep_best, best_metric, best_mode
    )
    _retention.check_count('every_steps', every_steps)
    self._run = _run_folder.RunFolder(_files.absolute(directory))
    self._saver = _saver.Saver(self._run, max_host_bytes, check_replicas)
    self._checked_metrics = self._preempted = self._wrote = False
    self._schedule = _schedule.Schedule(every_steps, every_seconds, signals)

  @property
  def directory(self) -> epath.Path:
    """The run's folder."""
    return self._run.path

  @property
  def preempted(self) -> bool:
    """Whether the last `maybe_save` met a preemption: the loop should end."""
    return self._preempted

  def claim(self) -> None:
    """Becomes the writer now, so that a refusal need not wait for a save.

    Raises:
      CheckpointError: Another writer holds the lock, or the folder is unusable.
    """
    with self._saver.jointly('write to', '`claim`') as group:
      self._saver.settle()
      group.lead(lambda: bool(self._run.claim()))

  def save(
    self,
    step: int,
    tree: _types.PyTree,
    *,
    metadata: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
    iterator: iterators.Iterators | None = None,
    select: _patterns.Patterns | None = None,
  ) -> None:
    """Starts a save, and returns once `tree` may be donated or changed.

    If the step is in the folder already, it is read and compared with `tree`.
    The same values are not saved again, and other values are an error. The step
    stays as it is, and a warning names any new metadata, metric or position.

    Args:
      step: Higher than every intact step so far, or a step that holds `tree`.
      tree: A state, a pytree, or anything registered with `flax.serialization`.
      metadata: JSON to keep beside the arrays.
      metrics: Numbers by which `keep_best` and `best_step` rank steps.
      iterator: A data iterator, or a dict of them, whose position at this call
        is saved in the same commit. It needs Grain's `get_state` and
        `set_state`, or CLU's `save(filename)` and `restore(filename)`. Those
        get a name in a local folder that lasts as long as their call, and the
        files are held in memory until they are written.
      select: Regexes for the paths to save; by default all.

    Raises:
      CheckpointError: The last save failed, which this first waits for; the
        step holds other values, or a later one exists; or the tree cannot be
        stored. Nothing is saved then.
    """
    with self._saver.lock:
      options: dict[str, Any] = dict(
        metadata=metadata, metrics=metrics, iterator=iterator, select=select
      )
      self._wrote = self._saver.save(step, tree, self._policy, options)
      if self._wrote:
        self._check_metrics(options['metrics'])
      self._schedule.saved()
      # If the program is already exiting, there may be no later call to wait.
      if not threading.main_thread().is_alive():
        self.wait()

  def _check_metrics(self, metrics: Mapping[str, Any] | None) -> None:
    """Warns if the first save with metrics lacks the `best_metric`."""
    name = self._policy.best_metric
    if metrics and name is not None and not self._checked_metrics:
      self._checked_metrics = True
      if name not in metrics:
        warnings.warn(
          f'`best_metric` is {name!r}, but this step has only {list(metrics)}. '
          'A step without it is never among the best.',
          stacklevel=3,
        )

  def maybe_save(
    self, step: int, tree: _types.PyTree, **options: Unpack[_SaveOptions]
  ) -> bool:
    """Saves if a save is due by steps, by time, or for a preemption.

    Call it after every step, and leave the loop once `preempted` is true. All
    hosts pick the same step. SIGTERM, Ctrl-C and `signals` do not end the
    process until the manager is closed; a second Ctrl-C does.

    Signals are caught from the first call on, or from the manager's creation if
    it has `every_steps`, `every_seconds` or `signals`. Python catches them only
    if that happens on the main thread. On several hosts, SIGTERM counts from
    `jax.distributed.initialize()` on. A signal that comes after the last call
    takes its usual effect at `close` or, on several hosts, waits for the next
    manager. Forked data workers get the usual handlers back.

    Args:
      step: The step, which may rise by any amount from call to call.
      tree: As for `save`.
      **options: As for `save`. `metadata` and `metrics` may also be functions
        without arguments, which are called only if it saves.

    Returns:
      Whether it saved. A step that holds `tree` already is not saved again.

    Raises:
      CheckpointError: As for `save`.
    """
    return self._save_if(self._schedule.is_due, step, tree, options)

  def save_if_preempted(
    self, step: int, tree: _types.PyTree, **options: Unpack[_SaveOptions]
  ) -> bool:
    """Like `maybe_save`, but only for a preemption.

    Args:
      step: The step, which may rise by any amount from call to call.
      tree: As for `save`.
      **options: As for `save`.

    Returns:
      `preempted`: whether the step is durably saved, and the loop should end.

    Raises:
      CheckpointError: As for `save`.
    """
    self._save_if(lambda _: False, step, tree, options)
    return self._preempted

  def _save_if(
    self,
    is_due: Callable[[int], bool],
    step: int,
    tree: Any,
    options: Mapping[str, Any],
  ) -> bool:
    """Saves if `is_due(step)` or after a preemption; returns whether it wrote.

    After a preemption it also waits until the step is durable.
    """
    # Otherwise a misspelt option might only be found at a preemption.
    if unknown := options.keys() - _SAVE_OPTIONS:
      raise TypeError(
        f'`save` has no option {min(unknown)!r}, only {sorted(_SAVE_OPTIONS)}.'
      )
    step = _saver.as_step(step)
    self._saver.check_process()
    with self._saver.lock:
      self._saver.note_iterator(options.get('iterator'))
      self._schedule.tick(step)
      self._preempted = self._schedule.preempted
      if not (is_due(step) or self._preempted):
        return False
      if self._preempted:
        _signals.answered()  # The save or its error ends the loop.
      self.save(step, tree, **options)
      if self._preempted:
        self.wait()
        if not self._wrote:
          self._saver.check_is_last(step)
        _signals.answered()
      return self._wrote

  def wait(self) -> None:
    """Waits until the last save is durable.

    Raises:
      CheckpointError: It failed. Each failure is raised once.
    """
    self._saver.wait()

  def restore(
    self, target: T, **options: Unpack[_restore.Options]
  ) -> _restore.Restored[T]:
    """Restores a step of this run, once the last save has ended.

    All processes have to call it, and all get the same step.

    Args:
      target: As for `checkpoints.restore`.
      **options: As for `checkpoints.restore`.

    Returns:
      The state, with its step, metadata and report.

    Raises:
      CheckpointError: As for `checkpoints.restore`.
    """
    with self._saver.lock, _hosts.Group('a restore') as group:
      self._saver.settle()
      rules: dict[str, Any] = dict(options)
      step, iterator = rules.pop('step', None), rules.pop('iterator', None)
      self._saver.note_iterator(iterator)
      restorer = _restore.Restorer(
        target, _rules.Rules(**rules), iterator, group=group
      )
      restored = restorer.from_path(self.directory, step)
      self._schedule.resumed(restored.step)
      return restored

  def all_steps(self) -> list[int]:
    """Returns the finished steps, in order, once the last save has ended."""
    self._saver.settle()
    return list(_steps.settled(self.directory, _steps.Run.steps, _steps.Run))

  def latest_step(self) -> int | None:
    """Returns the last of `all_steps`, or `None`."""
    self._saver.settle()
    return _steps.latest(self.directory, _steps.Run)

  def best_step(self) -> int | None:
    """Returns the step with the best `best_metric`, if any step has one."""
    with self._saver.lock, _errors.translated('list', self.directory):
      self._saver.settle()
      return self._run.best(self._policy)

  def last_healthy_step(self) -> int | None:
    """Returns the newest step that is marked as healthy, or `None`."""
    with self._saver.lock, _errors.translated('list', self.directory):
      self._saver.settle()
      return self._run.last_healthy()

  def roll_back(
    self,
    state: T,
    margin: int = 0,
    *,
    iterator: iterators.Iterators | None = None,
    **options: Unpack[_rules.Options],
  ) -> _restore.Restored[T]:
    """Restores a healthy step of a diverged run, and deletes the later ones.

    Each `extras.Guard` counts the rollback, and adds the steps that were undone
    to its `offset`. The step is saved again with those two numbers, so that a
    resumed run also goes on after the bad batches. If the job is killed during
    the call, it resumes either from its newest step or from the finished
    rollback. All processes have to call this.

    Args:
      state: The state that the run has reached.
      margin: Go back at least this many steps before the guard's streak began.
        These are the state's steps, however the checkpoints are numbered.
      iterator: The data iterator; by default the last that this manager was
        given. It is not rewound, and its position is stored with the step.
      **options: Rules for the restore, such as `allow_missing` or `cast`.

    Returns:
      The state to go on from, with its step, metadata and report.

    Raises:
      CheckpointError: There is no such step, it does not fit `state`, or a
        later step cannot be deleted, as for `rewind`. Nothing is deleted then.
    """
    with self._saver.lock:
      self._saver.note_iterator(iterator)
      restored = _rollback.roll_back(
        self._run, self._saver, state, margin, options
      )
      self._schedule.resumed(restored.step)
      return restored

  def rewind(self, step: int) -> None:
    """Deletes every later step, so that the run can go on from `step`.

    Args:
      step: The last step to keep.

    Raises:
      CheckpointError: A later step is pinned, a link, or another library's.
        Then none is deleted.
    """
    with self._saver.jointly('rewind', '`rewind`') as group:
      self.wait()
      step = operator.index(step)
      group.operation = f'`rewind` to step {step}'
      group.lead(lambda: self._run.rewind(step))

  def close(self) -> None:
    """Waits for the last save, and lets another writer have the folder.

    A signal that no save has answered then takes its usual effect.

    Raises:
      CheckpointError: The last save failed.
    """
    with self._saver.lock:
      try:
        self._saver.release()
      finally:
        missed = self._schedule.close()
      self.wait()
    for number in missed:
      signal.raise_signal(number)

  def __enter__(self) -> Self:
    return self

  def __exit__(self, kind: object, *_: object) -> None:
    if kind is not None:  # Ending by a signal would hide the exception.
      _signals.answered()
    self.close()


_SAVE_OPTIONS = frozenset(CheckpointManager.save.__kwdefaults__ or ())
