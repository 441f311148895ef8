"""Carries out the saves of a manager, one at a time and in the background."""

from collections.abc import Iterator
import contextlib
import operator
import os
import threading
import time
from typing import Any
import weakref

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._run import _background
from trainstate.checkpoints._run import _retention
from trainstate.checkpoints._run import _run_folder
from trainstate.checkpoints._run import _same_step
from trainstate.checkpoints._save import _snapshot
from trainstate.checkpoints._save import _write
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts
from trainstate.partitioning import _replicas

_savers: weakref.WeakSet['Saver'] = weakref.WeakSet()


class Saver:
  """Writes the steps of a run, and keeps track of the save that is pending.

  Attributes:
    lock: Held during each call of the manager, which any thread may make.
    iterator: The last data iterator that the manager was given, whose position
      a rollback has to store.
  """

  def __init__(
    self,
    run: _run_folder.RunFolder,
    max_host_bytes: int | None,
    check_replicas: bool,
  ):
    _retention.check_count('max_host_bytes', max_host_bytes)
    self._run, self._max_host_bytes = run, max_host_bytes
    self._check_replicas = check_replicas
    self.iterator: Any = None
    self._task: _background.Task | None = None
    self.lock = threading.RLock()
    self._inherited = False
    _savers.add(self)

  def _disown(self) -> None:
    """Drops the claim, lock and pending save that a forked child inherited.

    They belong to the parent, whose threads do not exist in the child.
    """
    self.lock, self._task, self._inherited = threading.RLock(), None, True
    self._run.release()  # In a child this only forgets the claim.

  def check_process(self) -> None:
    """Raises in a forked child, which must not write beside its parent."""
    if self._inherited:
      raise _errors.CheckpointError(
        'This process was forked from the one that made the manager of '
        f'{self._run.path}, and only that one can write with it. Make another '
        'manager in this process.'
      )

  @contextlib.contextmanager
  def jointly(self, action: str, operation: str) -> Iterator[_hosts.Group]:
    """Begins an operation on the folder that all hosts carry out together."""
    self.check_process()
    with (
      self.lock,
      _errors.translated(action, self._run.path),
      _hosts.Group(operation) as group,
    ):
      yield group

  def note_iterator(self, iterator: Any) -> None:
    """Remembers the data iterator, if one is given, for a later rollback."""
    if iterator is not None:
      self.iterator = iterator

  def save(
    self,
    step: int,
    tree: Any,
    policy: _retention.Policy,
    options: dict[str, Any],
  ) -> bool:
    """Starts a save, and returns once `tree` may be donated or changed.

    Args:
      step: The step.
      tree: What to save.
      policy: Which steps to keep afterwards.
      options: Those of `CheckpointManager.save`. If it saves, the functions
        among them are called, and replaced by their results.

    Returns:
      False if the step holds this tree already, so that nothing is written.
    """
    began = time.monotonic()
    self.note_iterator(options.get('iterator'))
    with self.jointly('save to', '`manager.save`') as group:
      self.wait()
      step = as_step(step)
      group.operation = f'`manager.save` of step {step}'
      fixed = self._snapshot_options(step)
      admitted: list[Any] = []  # Filled on the first host only.

      def admit(difference: str | None = None) -> str | None:
        admitted[:] = [found := self._run.admit(step, difference)]
        if isinstance(found, epath.Path):  # Hosts may mount the run elsewhere.
          return found.relative_to(self._run.path).as_posix()
        return None

      lazy = [x for x in ('metadata', 'metrics') if callable(options.get(x))]
      if name := group.lead(admit):
        given = {k: v for k, v in options.items() if k not in lazy}
        difference = _same_step.difference(
          self._run.path / name, tree, given | fixed, group
        )
        if difference is None:
          return False
        group.lead(lambda: admit(difference))
      options.update({name: options[name]() for name in lazy})
      snapshot = _snapshot.LiveSnapshot(tree, group, **options, **fixed)
      if self._check_replicas:
        group.each(lambda: None)  # No host may be missing from a collective.
        _replicas.check_replicas(tree)
    self._start(
      step,
      snapshot,
      group,
      lambda _: self._run.draft(admitted[0]),
      policy,
      began,
    )
    return True

  def replace(self, step: int, tree: Any, **options: Any) -> None:
    """Saves a step again, and waits. Its old content stays until the commit."""
    began, admitted = time.monotonic(), []
    with self.jointly('save to', f'saving step {step} again') as group:
      group.lead(lambda: admitted.append(self._run.admit_again(step)))
      options |= self._snapshot_options(step)
      snapshot = _snapshot.LiveSnapshot(tree, group, **options)
    self._start(
      step, snapshot, group, lambda _: self._run.draft(admitted[0]), None, began
    )
    self.wait()

  def _snapshot_options(self, step: int) -> dict[str, Any]:
    """Returns the arguments of `LiveSnapshot` that the manager itself sets."""
    return {
      'step': step,
      'max_host_bytes': self._max_host_bytes,
      'remote': not _files.is_local(self._run.path),
    }

  def _start(
    self,
    step: int,
    snapshot: _snapshot.LiveSnapshot,
    group: _hosts.Group,
    prepare: _write.Prepare,
    policy: _retention.Policy | None,
    began: float,
  ) -> None:
    """Starts the thread that commits a snapshot and then prunes the run."""
    directory = self._run.path
    folder, started = directory / _steps.folder_name(step), time.monotonic()

    def work() -> None:
      with group:
        with _errors.translated('save', folder), contextlib.closing(snapshot):
          _write.commit(folder, snapshot, group, prepare)
        self._run.committed()
        _write.log(
          folder, snapshot, began, max(started, snapshot.freed_at) - began
        )
        if policy is not None and not policy.keeps_all:
          with _errors.translated(
            f'prune, after saving step {step},', directory
          ):
            group.lead(lambda: self._run.prune(policy, step))

    with snapshot.borrowing_tree():
      try:
        self._task = _background.Task(work)
      except BaseException as error:  # Ctrl-C. The others must not wait for us.
        group.abandon(error)
        raise

  def check_is_last(self, step: int) -> None:
    """Raises if a resume would take a later step in place of this one."""
    with self.jointly('save to', f'the preemption at step {step}') as group:
      if not group.lead(lambda: self._run.holds(step, as_last=True)):
        raise _errors.CheckpointError(
          f'Step {step} is saved, but {self._run.path} has later steps, from '
          'which the run would resume. To go back, call '
          '`manager.rewind(step)`, which deletes them.'
        )

  def wait(self) -> None:
    """Waits for the pending save, and raises its failure once."""
    with self.lock:
      if self._task is not None:
        self._task.report()

  def settle(self) -> None:
    """Waits for the pending save, and leaves its failure for `wait`."""
    with self.lock:
      if self._task is not None:
        self._task.join()

  def release(self) -> None:
    """Lets another writer have the folder, once the pending save has ended."""
    last = self._task

    def release_later() -> None:
      try:
        if last is not None:
          last.report()
      finally:
        self._run.release()

    try:
      self.settle()
      self._run.release()
    except BaseException:  # Ctrl-C. The claim lasts as long as the save does.
      self._task = _background.Task(release_later)
      raise


def _in_child() -> None:
  """Stops every inherited manager from writing in a forked child."""
  for saver in list(_savers):
    saver._disown()


os.register_at_fork(after_in_child=_in_child)


def as_step(step: Any) -> int:
  """Returns `step` as an `int`; raises if it is negative or not an integer."""
  try:
    if (number := operator.index(step)) >= 0:
      return number
  except TypeError:
    pass
  raise _errors.CheckpointError(
    f'A step is an integer from 0 up, and {step!r:.80} is not. The call is '
    '`manager.save(int(state.step), state)`.'
  )
