"""File locks, and which writers they are known to exclude.

On a network or FUSE file system, `flock` may succeed on two machines at once,
and nothing tells a process whether it does. So a lock there is only trusted to
exclude the processes of its own machine.
"""

import contextlib
import errno
import fcntl
import os
import socket
import weakref

#: What a file system answers to a call that it does not implement. 524 is the
#: kernel's internal ENOTSUPP, which Cray's DVS passes on to programs.
UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, 524)

_LOCAL_TYPES = frozenset(
  {'btrfs', 'ext2', 'ext3', 'ext4', 'f2fs', 'overlay', 'tmpfs', 'xfs', 'zfs'}
)


def is_local_disk(folder: str) -> bool:
  """Returns whether a folder is known to be on a disk of this machine."""
  return file_system(folder) in _LOCAL_TYPES


def file_system(folder: str) -> str:
  """Returns the type of a folder's file system, or '' if that is not known."""
  device = os.stat(folder).st_dev
  number = f'{os.major(device)}:{os.minor(device)}'
  for mount in _kernel_file('/proc/self/mountinfo').splitlines():
    if mount.split()[2] == number:
      return mount.partition(' - ')[2].split()[0]
  return ''


def _kernel_file(path: str) -> str:
  """Returns the text of a file in /proc, or '' on a system that lacks it."""
  try:
    with open(path, errors='replace') as file:
      return file.read()
  except (FileNotFoundError, PermissionError):
    return ''


def take(path: str) -> 'FileLock | None':
  """Locks a file. Returns `None` if locks do not work on its file system.

  Raises:
    BlockingIOError: Another writer holds the lock.
  """
  lock = FileLock(path)
  try:
    while not lock.acquire():
      lock.close()
    if lock.excludes_others():
      return lock
  except BaseException as error:
    if getattr(error, 'errno', None) not in (*UNSUPPORTED, errno.ENOLCK):
      lock.close()
      raise
  lock.release()
  return None


class FileLock:
  """An `flock` on a file, which is deleted when the lock is released."""

  identity = b''

  def __init__(self, path: str):
    self._path = path
    self._descriptors: list[int] = []
    weakref.finalize(self, _close, self._descriptors).atexit = False
    _LOCKS.add(self)

  def acquire(self) -> bool:
    """Opens and locks the file, and returns whether it still has its name.

    The last holder may have deleted it after we opened it. The caller then has
    to try again.
    """
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    self._descriptors.append(descriptor := os.open(self._path, flags, 0o666))
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    status = os.fstat(descriptor)
    if not is_local_disk(os.path.dirname(self._path)):
      # Two mounts of one bucket do not share their locks, even on one machine.
      boot = _kernel_file('/proc/sys/kernel/random/boot_id').strip()
      machine = boot or socket.gethostname()
      self.identity = f'{machine} {status.st_dev} {status.st_ino}'.encode()
    try:
      return os.path.samestat(status, os.stat(self._path))
    except FileNotFoundError:
      return False

  def excludes_others(self) -> bool:
    """Returns whether a second `flock` on the file is refused, as it should be.

    Some file systems grant every lock.
    """
    try:
      with open(self._path, 'r+b') as file:
        fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
      return isinstance(error, BlockingIOError)
    return False

  def close(self) -> None:
    """Gives up the lock, and leaves its file in place."""
    _close(self._descriptors)

  def release(self) -> None:
    """Deletes the lock's file, and gives up the lock."""
    try:
      if self._descriptors:
        with contextlib.suppress(OSError):
          os.unlink(self._path)
    finally:
      self.close()


def _close(descriptors: list[int]) -> None:
  """Closes the file descriptors, and removes them from the list."""
  while descriptors:
    # gcsfuse reports here that another machine has replaced the empty file.
    with contextlib.suppress(OSError):
      os.close(descriptors.pop())


def _forget_locks() -> None:
  """Closes the lock files that a forked child has inherited from its parent."""
  for lock in _LOCKS:
    lock.close()


_LOCKS: weakref.WeakSet[FileLock] = weakref.WeakSet()
# A forked data loader would otherwise hold the lock after the trainer is dead.
os.register_at_fork(after_in_child=_forget_locks)
