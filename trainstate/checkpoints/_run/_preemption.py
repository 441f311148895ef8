"""Turns SIGTERM and Ctrl-C into a step at which all processes stop."""

import contextlib
import os
import signal
import threading
from typing import Any

import jax
from jax.experimental import multihost_utils


class Watcher:
  """Catches the two signals until it is closed. A second Ctrl-C interrupts."""

  def __init__(self) -> None:
    self._signalled = False
    self._previous: dict[int, Any] = {}
    # With several processes SIGTERM is `jax.distributed`'s, which tells all.
    self._shared = jax.process_count() > 1
    caught = (
      [signal.SIGINT] if self._shared else [signal.SIGINT, signal.SIGTERM]
    )
    if threading.current_thread() is threading.main_thread():
      for number in caught:
        self._previous[number] = signal.signal(number, self._handle)

  def _handle(self, number: int, _: Any) -> None:
    self._signalled = True
    if number == signal.SIGINT:
      signal.signal(number, signal.default_int_handler)
    if self._shared:
      os.kill(os.getpid(), signal.SIGTERM)

  def reached(self, step: int) -> bool:
    if self._shared:
      return multihost_utils.reached_preemption_sync_point(step)
    return self._signalled

  def close(self) -> None:
    with contextlib.suppress(ValueError):  # Only the main thread may.
      for number, handler in self._previous.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
