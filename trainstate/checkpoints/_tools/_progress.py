"""Reports how many bytes a tool has processed."""

from collections.abc import Callable
import threading

#: Is called with the bytes done so far and the bytes in all.
Progress = Callable[[int, int], None]


class Meter:
  """Counts bytes, and calls `progress` from one thread at a time."""

  def __init__(self, progress: Progress | None):
    self._progress, self._lock = progress, threading.Lock()
    self._done = self._total = 0

  def expect(self, remaining: int) -> None:
    """Sets the total to the bytes done so far plus `remaining`."""
    self._total = self._done + remaining
    self.advance(0)

  def advance(self, size: int) -> None:
    with self._lock:
      self._done = min(self._done + size, self._total)
      if self._progress is not None:
        self._progress(self._done, self._total)
