"""A thread whose failure cannot go unnoticed, even when the program ends."""

import atexit
from collections.abc import Callable
import ctypes
import os
import sys

from trainstate.checkpoints._core import _threads

_unreported: set['Task'] = set()


class Task(_threads.Future[None]):
  """Runs `work` on a thread that Python waits for before it exits."""

  def __init__(self, work: Callable[[], None]):
    super().__init__(work, daemon=False)
    _unreported.add(self)

  def report(self) -> None:
    """Waits, and raises the failure if this is the first time."""
    self.join()
    _unreported.discard(self)
    error, self.error = self.error, None
    if error is not None:
      raise error


def _fail_if_any_did() -> None:
  tasks = list(_unreported)
  for task in tasks:
    task.join()
    if task.error is not None:
      print(
        f'A background save failed. {task.error}', file=sys.stderr, flush=True
      )
  if any(task.error for task in tasks):
    # An exit handler cannot change the status, and `os._exit` would skip the
    # other handlers. So the C library is told to end with `_exit(1)`.
    libc = ctypes.CDLL(None)
    libc['__cxa_atexit'](libc['_exit'], ctypes.c_void_p(1), None)


atexit.register(_fail_if_any_did)
os.register_at_fork(after_in_child=_unreported.clear)
