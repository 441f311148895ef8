"""A thread whose failure cannot go unnoticed, even when the program ends."""

import atexit
from collections.abc import Callable
import concurrent.futures.thread  # noqa: F401 - see `_finish_all`.
import os
import sys
import threading

_unreported: set['Task'] = set()

#: These releases refuse to start a thread once the main thread has ended.
NO_THREADS_AT_EXIT = (3, 12) <= sys.version_info < (3, 12, 3)


class Task:
  """Runs `work` on a thread of its own."""

  def __init__(self, work: Callable[[], None]):
    self._work: Callable[[], None] | None = work
    self._done = threading.Event()
    self.error: BaseException | None = None
    threading.Thread(target=self._run, name='trainstate-save').start()
    _unreported.add(self)

  def _run(self) -> None:
    try:
      assert self._work is not None
      self._work()
    except BaseException as error:
      self.error = error
    finally:
      self._work = None  # It holds a copy of the state.
      self._done.set()

  def join(self) -> None:
    # If Ctrl-C cut off a `Thread.join`, the thread would count as ended.
    self._done.wait()

  def report(self) -> None:
    """Waits, and raises the failure if this is the first time."""
    self.join()
    _unreported.discard(self)
    error, self.error = self.error, None
    if error is not None:
      raise error


def _finish_all() -> None:
  # Orbax needs `concurrent.futures`, which closes in a hook of this same kind,
  # before `atexit` runs. Those hooks run last to first, so ours is ahead of it.
  for task in list(_unreported):
    task.join()


def _fail_if_any_did() -> None:
  if errors := [task.error for task in _unreported if task.error]:
    sys.stdout.flush()
    for error in errors:
      print(f'A background save failed. {error}', file=sys.stderr, flush=True)
    os._exit(1)  # Nothing else changes the status from inside `atexit`.


threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
atexit.register(_fail_if_any_did)
os.register_at_fork(after_in_child=_unreported.clear)
