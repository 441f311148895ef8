"""Catches the signals that ask a job to stop, and loses none of them."""

from collections.abc import Iterable
import contextlib
import os
import signal
import sys
import threading
from typing import Any
import warnings
import weakref

import jax

from trainstate.checkpoints._core import _errors

_catchers: weakref.WeakSet['Catcher'] = weakref.WeakSet()
# For each signal that we handle, the handler that we replaced.
_previous: dict[int, Any] = {}
# The signals that have arrived, and have not led to a save yet.
_unanswered: set[int] = set()


def with_defaults(signals: Iterable[int]) -> frozenset[int]:
  """Checks the user's signals, and returns them with SIGTERM and SIGINT."""
  allowed = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
  given = list(signals) if isinstance(signals, Iterable) else [signals]
  if not all(isinstance(x, int) and x in allowed for x in given):
    raise _errors.CheckpointError(
      f'`signals` is {signals!r}. Give signals that can be caught, such as '
      '[signal.SIGUSR1].'
    )
  return frozenset({signal.SIGINT, signal.SIGTERM, *given})


class Catcher:
  """Catches and records signals until it is closed. A second Ctrl-C raises.

  Attributes:
    numbers: The signals.
    signalled: Whether one has come.
  """

  def __init__(self, numbers: frozenset[int]):
    self.numbers = numbers
    self.signalled = bool(_unanswered)
    _catchers.add(self)
    if not _on_main_thread():
      if not numbers <= _previous.keys() and jax.process_count() == 1:
        warnings.warn(
          'Only the main thread can catch signals, so this run will not be '
          'saved at a preemption. Make the manager on the main thread, with '
          '`every_steps`, `every_seconds` or `signals`.',
          stacklevel=4,
        )
      return
    for number in numbers:
      handler = signal.signal(number, _handle)
      if handler is not _handle:
        _previous.setdefault(
          number, signal.SIG_DFL if handler is None else handler
        )

  def close(self) -> list[int]:
    """Restores the old signal handlers; returns the signals to raise again.

    Those are the ones that arrived, and did not lead to a save.

    With several hosts, one must not exit alone. So SIGTERM stays caught, as it
    is under `jax.distributed`, and a signal is kept for the next manager.
    """
    _catchers.discard(self)
    if not _on_main_thread():
      return []
    free = [n for n in self.numbers if n in _previous and not _is_wanted(n)]
    for number in free:
      signal.signal(number, _previous.pop(number))
    missed = (
      [] if jax.process_count() > 1 else sorted(_unanswered.intersection(free))
    )
    _unanswered.difference_update(missed)
    return missed


def note(number: int) -> None:
  """Records a signal, which may also have come to another process."""
  _unanswered.add(number)
  for catcher in list(_catchers):
    catcher.signalled |= number in catcher.numbers


def answered() -> None:
  """Forgets the signals so far, because a save has dealt with them."""
  _unanswered.clear()


def _is_wanted(number: int) -> bool:
  """Returns whether a signal still has to be caught by our handler."""
  return any(number in catcher.numbers for catcher in list(_catchers)) or (
    number == signal.SIGTERM
    and _previous.get(number) == signal.SIG_DFL
    and jax.process_count() > 1
  )


def _handle(number: int, _: object) -> None:
  """Records a signal, or passes it to the old handler if no manager is open."""
  if not _is_wanted(number):  # Its manager was dropped, or closed by a thread.
    signal.signal(number, _previous.pop(number))
    signal.raise_signal(number)
    return
  note(number)
  if number == signal.SIGINT:
    signal.signal(number, signal.default_int_handler)
    # The stream may be closed, or the signal may have interrupted a write.
    with contextlib.suppress(OSError, RuntimeError, ValueError):
      print(
        '\nInterrupted. Waiting for the current step to end, and for its '
        'checkpoint to be saved. Press Ctrl-C again to stop without it.',
        file=sys.stderr,
        flush=True,
      )


def _on_main_thread() -> bool:
  return threading.current_thread() is threading.main_thread()


# A forked data worker has to end when it is told to. Its signals are held back
# until it has the old handlers again.
_forking = threading.local()


def _before_fork() -> None:
  """Blocks the signals that we catch, for the duration of a fork."""
  _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_previous))


def _after_fork() -> None:
  """Unblocks the signals that were blocked for a fork."""
  signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
  """Restores the original signal handlers in a forked child."""
  while _previous:
    signal.signal(*_previous.popitem())
  _catchers.clear()
  _unanswered.clear()
  _after_fork()


os.register_at_fork(
  before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child
)
