"""Retries a request to an object store, and explains why it failed."""

from collections.abc import Callable
import random
import time
from typing import TypeVar

_T = TypeVar('_T')

#: Seconds to wait for a connection, or for the next bytes on one.
TIMEOUT_SECONDS = 25
#: How long to keep trying a store that has answered before.
PATIENCE_SECONDS = 120.0
#: The same for one that never has, whose address may simply be wrong.
FIRST_PATIENCE_SECONDS = 15.0

_PASSING = frozenset({408, 429, 500, 502, 503, 504})


class Failure(Exception):
  """A request did not succeed.

  Attributes:
    status: The HTTP status, or `None` if no complete reply arrived.
    passing: Whether the same request may succeed later.
  """

  def __init__(self, status: int | None, text: str, passing: bool = False):
    text = ' '.join(text.split())[:400].rstrip('.')
    super().__init__(f'HTTP {status}: {text}' if status else text)
    self.status = status
    self.passing = passing or status is None or status in _PASSING


def retry(request: Callable[[], _T], patience: float) -> _T:
  """Repeats `request` while its failure may pass, for `patience` seconds."""
  deadline, delay = None, 0.05
  while True:
    try:
      return request()
    except Failure as failure:
      deadline = deadline or time.monotonic() + patience
      left = deadline - time.monotonic()
      if not failure.passing or left <= 0:
        raise
    # Hosts that seeded `random` alike must not all come back at once.
    time.sleep(min(left, delay * random.SystemRandom().uniform(0.5, 1.5)))
    delay = min(2 * delay, 8.0)
