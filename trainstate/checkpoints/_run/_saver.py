"""Carries out the saves of a manager, one at a time and in the background."""

from collections.abc import Iterator, Mapping
import contextlib
import operator
import threading
import time
from typing import Any

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._run import _background
from trainstate.checkpoints._run import _retention
from trainstate.checkpoints._run import _run_folder
from trainstate.checkpoints._save import _snapshot
from trainstate.checkpoints._save import _write
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts
from trainstate.partitioning import _replicas


class Saver:
  """Writes the steps of a run, and keeps track of the save that is pending.

  Attributes:
    lock: Held during each call of the manager, which any thread may make.
  """

  def __init__(
    self,
    run: _run_folder.RunFolder,
    max_host_bytes: int | None,
    check_replicas: bool,
  ):
    _retention.check_count('max_host_bytes', max_host_bytes)
    if max_host_bytes is not None and not _files.is_local(run.path):
      # A bucket's client needs part of the memory, to copy what it sends.
      max_host_bytes -= max_host_bytes // 3
    self._run, self._max_host_bytes = run, max_host_bytes
    self._check_replicas = check_replicas
    self._task: _background.Task | None = None
    self.lock = threading.RLock()

  @contextlib.contextmanager
  def jointly(self, action: str, operation: str) -> Iterator[_hosts.Group]:
    """Begins an operation on the folder that all hosts carry out together."""
    with (
      self.lock,
      _errors.translated(action, self._run.path),
      _hosts.Group(operation) as group,
    ):
      yield group

  def save(
    self,
    step: int,
    tree: Any,
    policy: _retention.Policy,
    options: Mapping[str, Any],
    began: float,
  ) -> None:
    """Starts a save, and returns once `tree` may be donated or changed."""
    with self.jointly('save to', '`manager.save`') as group:
      self.wait()
      step = as_step(step)
      group.operation = f'`manager.save` of step {step}'
      admitted = []
      group.lead(lambda: admitted.append(self._run.admit(step)))
      snapshot = _snapshot.LiveSnapshot(
        tree, step=step, max_host_bytes=self._max_host_bytes, **options
      )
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

  def _start(
    self,
    step: int,
    snapshot: _snapshot.LiveSnapshot,
    group: _hosts.Group,
    prepare: _write.Prepare,
    policy: _retention.Policy,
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
        if not policy.keeps_all:
          with _errors.translated(
            f'prune, after saving step {step},', directory
          ):
            group.lead(lambda: self._run.prune(policy, step))

    with snapshot.lent():
      try:
        self._task = _background.Task(work)
      except BaseException as error:  # Ctrl-C. The others must not wait for us.
        group.abandon(error)
        raise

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


def as_step(step: Any) -> int:
  """Returns `step` as an `int`, and raises if it cannot number a step."""
  try:
    if (number := operator.index(step)) >= 0:
      return number
  except TypeError:
    pass
  raise _errors.CheckpointError(
    f'A step is an integer from 0 up, and {step!r:.80} is not. The call is '
    '`manager.save(int(state.step), state)`.'
  )
