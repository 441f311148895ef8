"""Moves large blocks to and from a bucket through TensorStore.

Python's TLS takes the interpreter lock for every 16 KiB, so a transfer in
Python crawls beside a training loop. TensorStore needs no such lock. But it
reports some failures as absence, knows fewer kinds of credentials, and aborts a
forked process. So only its successes count: in every other case the caller
makes the request itself, and learns the reason.
"""

from collections.abc import Callable
import os
import threading
import time
from typing import Any

from absl import logging
import tensorstore as ts

#: For how long TensorStore is not tried again after it has failed.
PAUSE_SECONDS = 1800.0

_forked = False


def _note_fork() -> None:
  """Records that this is a forked child, where TensorStore must not be used."""
  global _forked
  _forked = True


os.register_at_fork(after_in_child=_note_fork)


def context(driver: str, concurrency: int) -> dict[str, Any]:
  """Returns the `context` of a TensorStore spec, with limits on requests.

  It sets how many run at once and how often each is retried. By default
  TensorStore would retry for many minutes.
  """
  return {
    f'{driver}_request_concurrency': {'limit': concurrency},
    f'{driver}_request_retries': {
      'max_retries': 7,
      'initial_delay': '0.1s',
      'max_delay': '8s',
    },
  }


class Bulk:
  """Tries large reads and writes through TensorStore, for one bucket.

  If one does not succeed, the caller repeats it with the Python client.
  """

  def __init__(self, spec: Callable[[], dict[str, Any]]):
    self._spec = spec
    self._store: ts.KvStore | None = None
    self._paused_until = 0.0
    self._starting = threading.Lock()

  def pause(self) -> None:
    """Stops using TensorStore for `PAUSE_SECONDS`.

    It is called when the Python client has completed a transfer at which
    TensorStore failed, which shows that the fault is TensorStore's.
    """
    if (now := time.monotonic()) >= self._paused_until:
      self._paused_until = now + PAUSE_SECONDS

  def read(self, key: str, start: int, stop: int) -> bytes | None:
    """Returns a byte range of an object, or `None` if that did not work."""
    span = slice(start, stop)
    result = self._run(lambda s: s.read(key, byte_range=span), stop - start)
    return result.value if result and result.state == 'value' else None

  def write(self, key: str, content: Callable[[], bytes], size: int) -> bool:
    """Writes an object, and returns whether that worked.

    `content` is a function, so that its result can be freed as soon as
    TensorStore has made its own copy.
    """
    stamp = self._run(lambda s: s.write(key, content()), size)
    # After a reply of 304 or 412 it reports success, but has no generation.
    return stamp is not None and bool(stamp.generation)

  def _run(self, start: Callable[[ts.KvStore], ts.Future], size: int) -> Any:
    """Runs one TensorStore transfer, and returns its result or else `None`.

    The timeout grows with `size`, the number of bytes that are transferred.
    """
    if _forked or time.monotonic() < self._paused_until:
      return None
    try:
      # A write's content exists twice until TensorStore has taken its copy, so
      # only one thread at a time may be at that point.
      with self._starting:
        if self._store is None:
          self._store = ts.KvStore.open(self._spec()).result()
        future = start(self._store)
      try:
        # TensorStore waits for ever on a connection that has gone silent.
        return future.result(timeout=30 + size / 2**19)
      finally:
        future.cancel()
    except (OSError, ValueError) as error:
      logging.info('TensorStore did not complete a transfer: %s', error)
      return None
