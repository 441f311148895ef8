"""Retries a request to an object store, and explains why it failed."""

import base64
from collections.abc import Callable
import random
import time
from typing import TypeVar

import google_crc32c

_T = TypeVar('_T')

#: Seconds to wait for a connection, or for the next bytes on one.
TIMEOUT_SECONDS = 25
#: How long to keep trying a store that has answered before.
PATIENCE_SECONDS = 120.0
#: How long to keep trying one that never has, whose address may be wrong.
FIRST_PATIENCE_SECONDS = 15.0

_TRANSIENT = frozenset({408, 429, 500, 502, 503, 504})


class Failure(Exception):
  """A request did not succeed.

  Attributes:
    status: The HTTP status, or `None` if no complete reply arrived.
    is_transient: Whether the same request may succeed later.
    is_reply: Whether the store itself answered, which shows that its address
      is right.
  """

  def __init__(self, status: int | None, text: str, is_transient: bool = False):
    text = ' '.join(text.split())[:400].rstrip('.')
    super().__init__(f'HTTP {status}: {text}' if status else text)
    self.status = status
    self.is_transient = is_transient or status is None or status in _TRANSIENT
    self.is_reply = status is not None


class CredentialsFailure(Failure):
  """A request was not sent, because getting the credentials for it failed."""

  def __init__(self, text: str, is_transient: bool = False):
    super().__init__(401, text, is_transient)
    self.is_reply = False


def crc32c(content: bytes, before: str = '') -> str:
  """Returns the CRC32C of `content` in base64, as the stores expect it.

  `before` is the checksum of any content that precedes it.
  """
  start = int.from_bytes(base64.b64decode(before))
  value = google_crc32c.extend(start, content)
  return base64.b64encode(value.to_bytes(4)).decode()


def compressed(url: str) -> OSError:
  """Returns the error for an object that was compressed by its upload."""
  return OSError(
    f'{url} is stored with `Content-Encoding: gzip`, so parts of it cannot be '
    'read. Download it, and upload it again without compression.'
  )


def retry(request: Callable[[], _T], patience: Callable[[], float]) -> _T:
  """Calls `request` until it succeeds, with growing pauses in between.

  It raises a failure that is not transient at once, and any other after
  `patience()` seconds.
  """
  first_failure, delay = None, 0.05
  while True:
    try:
      return request()
    except Failure as failure:
      first_failure = first_failure or time.monotonic()
      left = first_failure + patience() - time.monotonic()
      if not failure.is_transient or left <= 0:
        raise
    # Hosts that seeded `random` alike must not all come back at once.
    time.sleep(min(left, delay * random.SystemRandom().uniform(0.5, 1.5)))
    delay = min(2 * delay, 8.0)
