"""Storage on a local or a mounted file system."""

from collections.abc import Iterable, Iterator, Sequence
import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
import stat
from typing import Any
import weakref

from etils import epath
import numpy as np

from trainstate.checkpoints._storage import _base

LOCK_FILE = '.lock'
#: The name of a file that is being written, or whose writer was killed.
PARTIAL = re.compile(r'\.[0-9a-f]{12}\.partial|\.manifest\.json\.partial')

_NOT_THERE = (FileNotFoundError, NotADirectoryError)
_DEAD_END = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)
# 524 is the kernel's own ENOTSUPP, which Cray's DVS lets out.
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, 524)


class LocalStorage(_base.Storage):
  """Files that are synced before they get their names."""

  def stat(self, path: epath.PathLike) -> _base.Entry | None:
    try:
      status = os.lstat(path)
    except _NOT_THERE:
      return None
    is_link = stat.S_ISLNK(status.st_mode)
    if is_link:
      try:
        status = os.stat(path)
      except OSError as error:
        # A link that leads nowhere is still there, and opening it will fail.
        if error.errno not in _DEAD_END:
          raise
    if stat.S_ISDIR(status.st_mode):
      return _base.Entry(True, is_link=is_link)
    version = f'{status.st_ino}-{status.st_size}-{status.st_mtime_ns}'
    return _base.Entry(False, status.st_size, version, status.st_mtime, is_link)

  def list(self, folder: epath.Path) -> dict[str, _base.Entry] | None:
    root = os.fspath(folder)
    try:
      names = sorted(os.listdir(root))
    except _NOT_THERE:
      return None
    entries = {name: self.stat(f'{root}/{name}') for name in names}
    return {name: entry for name, entry in entries.items() if entry}

  def read_into(
    self, file: epath.Path, start: int, buffers: Sequence[np.ndarray]
  ) -> bool | None:
    with _opened(file) as stream:
      if stream is None:
        return None
      stream.seek(start)
      for buffer in buffers:
        filled = 0
        while filled < buffer.size:
          if not (count := stream.readinto(buffer[filled:])):
            return False
          filled += count
      return True

  def read(self, file: epath.Path) -> bytes | None:
    with _opened(file) as stream:
      return None if stream is None else stream.read()

  def write(
    self,
    file: epath.Path,
    parts: Iterable[_base.Data],
    version: str | None = None,
  ) -> bool:
    folder = os.path.dirname(file)
    partial = f'{folder}/.{secrets.token_hex(6)}.partial'
    try:
      with open(partial, 'xb') as stream:
        for part in parts:
          stream.write(part if isinstance(part, bytes) else part.data)
        stream.flush()
        os.fsync(stream.fileno())
      written = self._publish(partial, file, version)
    finally:
      with contextlib.suppress(OSError):
        os.unlink(partial)
    _sync_folder(folder)
    return written

  def _publish(
    self, partial: str, file: epath.Path, version: str | None
  ) -> bool:
    if version == _base.ABSENT:
      try:
        os.link(partial, file)  # Unlike a rename, it replaces nothing.
        return True
      except FileExistsError:
        # NFS says this too if it repeated the request after a lost reply.
        return os.path.samestat(os.lstat(partial), os.lstat(file))
      except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EPERM, errno.EXDEV):
          raise
    if version is not None and self._version(file) != version:
      return False
    os.replace(partial, file)
    return True

  def _version(self, file: epath.Path) -> str:
    entry = self.stat(file)
    return _base.ABSENT if entry is None else entry.version

  def delete(self, file: epath.Path, version: str | None = None) -> bool:
    if version is not None and self._version(file) not in (
      version,
      _base.ABSENT,
    ):
      return False
    with contextlib.suppress(*_NOT_THERE):
      os.unlink(file)
      if version is not None:
        _sync_folder(os.path.dirname(file))
    return True

  def delete_folder(self, folder: epath.Path) -> None:
    while (entry := self.stat(folder)) is not None:
      with contextlib.suppress(FileNotFoundError):  # Another writer helps.
        os.unlink(folder) if entry.is_link else shutil.rmtree(folder)

  def tensorstore_spec(self, folder: epath.Path) -> dict[str, Any]:
    return {'driver': 'file', 'path': f'{os.fspath(folder)}/'}

  def make_folder(self, folder: epath.Path) -> None:
    entry = self.stat(folder)
    if entry is None:
      self.make_folder(folder.parent)
      with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
    elif not entry.is_folder:
      raise NotADirectoryError(errno.ENOTDIR, 'Not a folder', os.fspath(folder))
    # Whoever made it may have died before this, so one that exists is synced
    # too. A parent that cannot be opened was not written by us.
    with contextlib.suppress(*([PermissionError] if entry else [])):
      _sync_folder(os.path.dirname(folder))

  def delete_if_empty(self, folder: epath.Path) -> None:
    with contextlib.suppress(OSError):
      os.rmdir(folder)

  def resolve(self, path: epath.Path) -> epath.Path:
    try:
      return epath.Path(os.path.realpath(path, strict=True))
    except _NOT_THERE:  # The lax form would also hide a failure of the disk.
      return epath.Path(os.path.realpath(path))

  def lock(self, folder: epath.Path) -> _base.Lock | None:
    lock = _FileLock(os.fspath(folder / LOCK_FILE))
    try:
      while not lock.acquire():
        lock.close()
    except BaseException as error:
      if getattr(error, 'errno', None) in (*_UNSUPPORTED, errno.ENOLCK):
        lock.release()
        return None
      lock.close()
      raise
    return lock


@contextlib.contextmanager
def _opened(file: epath.Path) -> Iterator[Any]:
  """An unbuffered stream, or `None` if there is no such file."""
  try:
    # A named pipe would otherwise block for ever.
    descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
  except _NOT_THERE:
    yield None
    return
  try:
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
      raise OSError(errno.EINVAL, 'Not a regular file', os.fspath(file))
    with open(descriptor, 'rb', buffering=0, closefd=False) as stream:
      yield stream
  finally:
    os.close(descriptor)


def _sync_folder(folder: str) -> None:
  descriptor = os.open(folder, os.O_RDONLY)
  try:
    os.fsync(descriptor)
  except OSError as error:
    if error.errno not in _UNSUPPORTED:  # As on many cluster file systems.
      raise
  finally:
    os.close(descriptor)


class _FileLock:
  """An `flock` on a file that exists only while it is held."""

  def __init__(self, path: str):
    self._path = path
    self._descriptors: list[int] = []
    weakref.finalize(self, _close, self._descriptors).atexit = False
    _LOCKS.add(self)

  def acquire(self) -> bool:
    """False if the last holder removed the file after we had opened it."""
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    self._descriptors.append(descriptor := os.open(self._path, flags, 0o666))
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    try:
      return os.path.samestat(os.fstat(descriptor), os.stat(self._path))
    except FileNotFoundError:
      return False

  def close(self) -> None:
    _close(self._descriptors)

  def release(self) -> None:
    try:
      if self._descriptors:
        with contextlib.suppress(OSError):
          os.unlink(self._path)
    finally:
      self.close()


def _close(descriptors: list[int]) -> None:
  while descriptors:
    os.close(descriptors.pop())


def _forget_locks() -> None:
  for lock in _LOCKS:
    lock.close()


_LOCKS: weakref.WeakSet[_FileLock] = weakref.WeakSet()
# A forked data loader would otherwise hold the lock after the trainer is dead.
os.register_at_fork(after_in_child=_forget_locks)
