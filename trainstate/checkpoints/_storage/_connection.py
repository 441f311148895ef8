"""The connection to a bucket: its credentials, its retries and its errors."""

import abc
from collections.abc import Callable, Iterator
import contextlib
import os
import threading
from typing import Any, Generic, TypeVar
import weakref

from etils import epath

from trainstate.checkpoints._storage import _requests

_T = TypeVar('_T')
_Client = TypeVar('_Client')


class Connection(abc.ABC, Generic[_Client]):
  """Holds a client, repeats its requests, and tells absence from failure."""

  scheme: str
  #: What to do if access is denied.
  access_advice: str
  _connection: _Client | None

  def __init__(self, bucket: str):
    self.bucket = bucket
    self._exists = self._has_answered = self._anonymous = False
    self._disconnect()
    _ALL.add(self)

  @abc.abstractmethod
  def _connect(self) -> tuple[_Client, bool]:
    """Returns a new client, and whether it has credentials."""

  @abc.abstractmethod
  def _pages(self, prefix: str, deep: bool, limit: int) -> Iterator[Any]:
    """Yields the non-empty pages of the listing of a key prefix."""

  @property
  def _client(self) -> _Client:
    """The service's client, which is made at its first use."""
    with self._connecting:
      if (client := self._connection) is None:
        client, signed = self._connect()
        self._connection, self._anonymous = client, not signed
      return client

  def _disconnect(self) -> None:
    """Drops the client and makes new locks, as a forked child has to."""
    self._connecting = threading.Lock()
    self._connection = None

  def _reconnect(self, refused: _Client) -> bool:
    """Looks for credentials again, and returns whether there are any."""
    with self._connecting:
      if self._connection is refused:  # Else another thread has done it.
        self._connection = None
    return self._client is not None and not self._anonymous

  @contextlib.contextmanager
  def _key_of(self, path: epath.Path) -> Iterator[str]:
    """Yields a path's object key, and explains requests that fail inside.

    A `Failure` in the `with` block becomes an `OSError` that names the path and
    says what to check.
    """
    root = f'{self.scheme}://{self.bucket}'
    try:
      yield os.fspath(path).removeprefix(root).lstrip('/')
    except _requests.Failure as failure:
      if failure.status in (401, 403):
        self._connection = None  # The next call looks for credentials again.
        raise PermissionError(
          f'Access to {path} was denied ({failure}). '
          + ('No credentials were found. ' if self._anonymous else '')
          + self.access_advice
        ) from failure
      advice = (
        'Check the network and the endpoint, or try again later.'
        if failure.is_transient
        else 'Check the path, the endpoint and the credentials.'
      )
      raise OSError(
        f'A request for {path} failed ({failure}). {advice}'
      ) from failure

  def _retry(self, request: Callable[[], _T]) -> _T:
    """Makes a request, and repeats it while its failure may be temporary."""
    may_reconnect = True

    def attempt() -> _T:
      nonlocal may_reconnect
      # A function that called itself would be in a reference cycle, and would
      # keep the request's content in memory until the garbage collector runs.
      while True:
        client, anonymous = self._client, self._anonymous
        try:
          return request()
        except _requests.Failure as failure:
          self._has_answered |= failure.is_reply
          # A token may have been revoked. And if the credential service fails
          # at first, its library concludes that there are no credentials.
          unknown = failure.status in ((401, 403) if anonymous else (401,))
          if not unknown or not may_reconnect or failure.is_transient:
            raise
          may_reconnect = False
          if not self._reconnect(client):
            raise

    result = _requests.retry(attempt, self._patience)
    self._exists = self._has_answered = True
    return result

  def _found(self, key: str, request: Callable[[], _T]) -> _T | None:
    """Makes a request with retries, and returns `None` if `key` is absent.

    A missing bucket gives a 404 too, but is raised as an error.
    """
    try:
      return self._retry(request)
    except _requests.Failure as failure:
      if failure.status != 404:
        raise
    if not self._exists:
      self._check_bucket(key)
    return None

  def _fetch(self, key: str, request: Callable[[], _T]) -> _T | None:
    """Makes a read request with retries, and returns `None` if `key` is absent.

    Unlike `_found`, it takes a 403 for absence if a listing confirms that.
    """
    try:
      return self._found(key, request)
    except _requests.Failure as failure:
      # With rights that are limited to a prefix, a missing object may be a 403.
      if failure.status != 403:
        raise
    return self._found(key, request) if self._is_listed(key) else None

  def _is_listed(self, key: str) -> bool:
    """Asks a listing whether an object exists, if a read of it was denied."""
    # If only `key/` may be listed, `key` is the folder that the policy names.
    # Asking twice tells that from a denial of everything that has just ended.
    for _ in range(2):
      try:
        return key in next(self._pages(key, deep=True, limit=1), {})
      except _requests.Failure as failure:
        if failure.status != 403:
          raise
      self._check_bucket(key)
    return False

  def _check_bucket(self, key: str) -> None:
    """Raises if there is no such bucket."""
    # Credentials may be limited to a prefix, so this lists only below `key`.
    next(self._pages(f'{key}/', deep=True, limit=1), None)

  def _patience(self) -> float:
    """Returns for how many seconds a failing request is retried."""
    if self._has_answered:
      return _requests.PATIENCE_SECONDS
    return _requests.FIRST_PATIENCE_SECONDS


def _disconnect_all() -> None:
  """Drops the client of every bucket, so that each connects anew."""
  for connection in _ALL:
    connection._disconnect()


_ALL: weakref.WeakSet[Connection] = weakref.WeakSet()
# A forked child would otherwise talk on its parent's connections.
os.register_at_fork(after_in_child=_disconnect_all)
