"""The right to write to a folder, which one writer has at a time."""

import contextlib
import errno
import os
import secrets
from typing import Self

from etils import epath

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._storage import _base

FILE = '.writer'

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Claim:
  """A writer's hold on a folder: a random token in a file, and any lock.

  The lock refuses a second writer, but perhaps only one on the same machine.
  Otherwise the newest writer wins: it replaces the token, and the older one's
  next `check` fails. So a writer first lists what it wants to change, then
  calls `check`, and then changes only what it listed. All of that was there
  before any newer writer came.
  """

  def __init__(self, folder: epath.Path):
    self._folder, self._storage = folder, _storage.of(folder)
    self._token: bytes | None = None
    self._process = os.getpid()
    self._lock: _base.Lock | None = None
    self._storage.make_folder(folder)
    try:
      self._lock = self._storage.lock(folder)
      self._write_token()
    except BlockingIOError:
      raise _errors.CheckpointError(
        f'Another writer holds the lock on {folder}. Stop that job or close '
        'that manager, or save to another folder.'
      ) from None
    except BaseException:
      self._unlock()
      raise

  def _write_token(self) -> None:
    """Writes a new token to `.writer`, which stops any earlier writer."""
    token = secrets.token_hex(16).encode()
    try:
      self._storage.write(self._folder / FILE, [token])
      self._token = token
    except OSError as error:
      # On a full disk the lock alone must suffice, so that `rewind` can still
      # free some space.
      if self._lock is None or error.errno not in _NO_ROOM:
        raise
      self._storage.delete(self._folder / FILE)

  @property
  def is_exclusive(self) -> bool:
    """Whether it holds the lock of a folder on this machine's own disk."""
    return self._lock is not None and not self._lock.identity

  @property
  def may_read_stale(self) -> bool:
    """Whether this writer's reads may miss what another writer has done."""
    return self._storage.may_be_stale and not self.is_exclusive

  @property
  def signature(self) -> bytes:
    """The bytes that identify this writer in its `.unfinished` marker files.

    It is empty if this writer's reads are never stale.

    Any other writer with the same non-empty signature held the same lock, so it
    has stopped, and this machine's cache knows all that it did.
    """
    if not self.may_read_stale:
      return b''
    return self._lock.identity if self._lock else self._token or b''

  def sign(self, file: epath.Path) -> None:
    """Writes a marker file that contains this writer's `signature`."""
    try:
      self._storage.write(file, [self.signature])
    except OSError as error:
      if not self.signature or error.errno not in _NO_ROOM:
        raise
      self._storage.write(file, [])  # Pruning has to work on a full disk.

  def check(self) -> None:
    """Raises if another writer has claimed the folder since."""
    if self.may_read_stale and FILE not in self._storage.refresh(self._folder):
      token = None  # The cache may still hold the deleted file.
    else:
      token = self._storage.read(self._folder / FILE)
    if token != self._token:
      raise _errors.CheckpointError(
        f'Another writer has taken over {self._folder}, or the folder was '
        'removed, so this one changes nothing more there. Stop one of the two '
        'jobs, or give each a folder of its own.'
      )

  def release(self) -> None:
    """Deletes the token if it is still ours, and releases the lock."""
    if os.getpid() != self._process:  # A forked child leaves it to its parent.
      return
    try:
      # A token that stays behind does no harm: the next writer replaces it.
      with contextlib.suppress(OSError, _errors.CheckpointError):
        if entry := self._storage.stat(self._folder / FILE):
          self.check()
          self._storage.delete(self._folder / FILE, entry.version)
    finally:
      self._unlock()

  def _unlock(self) -> None:
    if self._lock is not None:
      self._lock.release()

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *exc_info: object) -> None:
    self.release()
