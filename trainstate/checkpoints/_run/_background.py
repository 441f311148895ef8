"""A thread whose failure cannot go unnoticed, even when the program ends."""

import atexit
from collections.abc import Callable
import ctypes
import functools
import multiprocessing
import multiprocessing.util
import os
import sys

from trainstate.checkpoints._core import _threads

_unreported: set['Task'] = set()


class Task(_threads.Future[None]):
  """Runs `work` on a thread that Python waits for before it exits."""

  def __init__(self, work: Callable[[], None]):
    super().__init__(work, daemon=False)
    _unreported.add(self)
    _check_at_end_of_worker(os.getpid())

  def report(self) -> None:
    """Waits for the task, and raises its error unless that was done before."""
    self.join()
    _unreported.discard(self)
    error, self.error = self.error, None
    if error is not None:
      raise error


def _report_failures() -> bool:
  """Waits for all tasks, and prints any unseen errors. Returns true if any."""
  tasks = list(_unreported)
  for task in tasks:
    task.join()
    if task.error is not None:
      print(
        f'A background save failed. {task.error}', file=sys.stderr, flush=True
      )
  return any(task.error for task in tasks)


def _fail_if_any_did() -> None:
  """Makes the process exit with status 1 if a background save has failed."""
  if _report_failures():
    # An exit handler cannot change the status, and `os._exit` would skip the
    # other handlers. So the C library is told to end with `_exit(1)`.
    libc = ctypes.CDLL(None)
    libc['__cxa_atexit'](libc['_exit'], ctypes.c_void_p(1), None)


@functools.cache
def _check_at_end_of_worker(process: int) -> None:
  """Makes a forked worker of `multiprocessing` fail if one of its tasks has.

  Such a worker ends with `os._exit`, so only the finalizers of that library
  still run. Ours has the lowest priority, and runs last.

  Args:
    process: The id of this process, so that each one registers once.
  """

  def check() -> None:
    if _report_failures():
      try:
        sys.stdout.flush()
      finally:
        os._exit(1)

  is_worker = multiprocessing.parent_process() is not None
  if is_worker and multiprocessing.get_start_method(allow_none=True) != 'spawn':
    multiprocessing.util.Finalize(None, check, exitpriority=-sys.maxsize)


atexit.register(_fail_if_any_did)
os.register_at_fork(after_in_child=_unreported.clear)
