"""Storage on a local or a mounted file system."""

from collections.abc import Iterable, Iterator, Sequence
import contextlib
import errno
import os
import re
import secrets
import shutil
import stat
from typing import Any
import zlib

from etils import epath
import numpy as np

from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _locks

LOCK_FILE = '.lock'
#: The name of a file that is being written, or whose writer was killed.
PARTIAL = re.compile(r'\.[0-9a-f]{12}\.partial|\.manifest\.json\.partial')

_NOT_THERE = (FileNotFoundError, NotADirectoryError)
_DEAD_END = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)


class LocalStorage(_base.Storage):
  """A file system. Each file is written and synced, and only then renamed."""

  may_be_stale = True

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
      names = sorted(self._names(root))
    except _NOT_THERE:
      return None
    entries = {name: self.stat(f'{root}/{name}') for name in names}
    return {name: entry for name, entry in entries.items() if entry}

  def _names(self, folder: str) -> Iterable[str]:
    """Lists a folder anew, even if the kernel has cached its listing.

    A mount such as gcsfuse may let the kernel keep a listing for ever, and a
    reader would then miss the steps that another machine has saved since.
    """
    if hasattr(os, 'posix_fadvise'):  # macOS lacks it.
      descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
      with contextlib.suppress(OSError):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
      os.close(descriptor)
    names = os.listdir(folder)
    if names or _locks.file_system(folder) != 'fuse.gcsfuse':
      return names
    # The kernel caches an empty listing without a page that could be dropped.
    return self.refresh(folder)

  def refresh(self, folder: epath.PathLike) -> set[str]:
    # The kernel drops its cached listing of a folder that it has changed, and a
    # new listing updates the mount's cache of the files in it.
    scratch = _scratch_file(folder)
    with contextlib.suppress(OSError), open(scratch, 'xb'):
      os.unlink(scratch)
    try:
      return set(os.listdir(folder))
    except _NOT_THERE:
      return set()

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
    partial = f'{folder}/{_partial_prefix(file)}{secrets.token_hex(3)}.partial'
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
    """Gives a finished temporary file its final name; returns whether it did.

    With a `version`, it does so only if `file` has that version now.
    """
    if version == _base.ABSENT:
      try:
        os.link(partial, file)  # Unlike a rename, it replaces nothing.
        return True
      except FileExistsError:
        # NFS says this too if it repeated the request after a lost reply.
        return os.path.samestat(os.lstat(partial), os.lstat(file))
      except OSError as error:
        if error.errno not in (*_locks.UNSUPPORTED, errno.EPERM, errno.EXDEV):
          raise
    if version is not None:
      self._cancel_other_writes(partial, file)
      if self._version(file) != version:
        return False
    try:
      os.replace(partial, file)
    except OSError as error:
      if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
        raise
      raise OSError(
        f'The file system of {file} cannot rename files. If it is a mounted '
        'bucket, as with Mountpoint for S3, use the s3:// or gs:// path.'
      ) from error
    return True

  def _cancel_other_writes(self, partial: str, file: epath.Path) -> None:
    """Deletes other writers' temporary files for `file`, so their renames fail.

    A rename cannot be made conditional. But each writer gets here after it has
    made its own temporary file, so of two writers at least one sees the other.
    The other has then either renamed its file already, or never will.
    """
    folder, own = os.path.split(partial)
    if not _locks.is_local_disk(folder):
      for name in self.refresh(folder) - {own}:
        if name.startswith(_partial_prefix(file)) and PARTIAL.fullmatch(name):
          self.delete(epath.Path(folder, name))

  def _version(self, file: epath.Path) -> str:
    """Returns the version that a file has now, bypassing any cache."""
    folder, name = os.path.split(file)
    with contextlib.suppress(*_NOT_THERE):
      if _locks.is_local_disk(folder):
        entry = self.stat(file)
        return _base.ABSENT if entry is None else entry.version
      if name in self.refresh(folder):
        entry = self.stat(file)  # The cache may still say that it is absent.
        return 'unknown' if entry is None else entry.version
    return _base.ABSENT

  def delete(self, file: epath.Path, version: str | None = None) -> bool:
    folder, doomed = os.path.dirname(file), os.fspath(file)
    if version is not None and (found := self._version(file)) != version:
      return found == _base.ABSENT
    with contextlib.suppress(*_NOT_THERE):
      if version and not _locks.is_local_disk(folder):
        # gcsfuse unlinks whatever has the name by now, but it renames only the
        # version that it last saw, and fails if that has been replaced.
        doomed = _scratch_file(folder)
        os.rename(file, doomed)
      if version != _base.ABSENT:
        os.unlink(doomed)
      if version is not None:
        _sync_folder(folder)
    return True

  def delete_folder(self, folder: epath.Path) -> None:
    while (entry := self.stat(folder)) is not None:
      with contextlib.suppress(FileNotFoundError):  # Another writer was faster.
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
    # An existing folder's name is synced too, as its maker may have died before
    # doing so. If we cannot open its parent, no writer of ours has made it.
    with contextlib.suppress(*([PermissionError] if entry else [])):
      _sync_folder(os.path.dirname(folder))

  def delete_if_empty(self, folder: epath.Path) -> None:
    with contextlib.suppress(OSError):
      os.rmdir(folder)

  def resolve(self, path: epath.Path) -> epath.Path:
    try:
      return epath.Path(os.path.realpath(path, strict=True))
    except _NOT_THERE:  # `strict=False` alone would hide a failing disk.
      return epath.Path(os.path.realpath(path))

  def lock(self, folder: epath.Path) -> _base.Lock | None:
    return _locks.take(os.fspath(folder / LOCK_FILE))


def _scratch_file(folder: epath.PathLike) -> str:
  """Returns a new path in `folder`, which a sweep takes for a leftover."""
  return f'{folder}/.{secrets.token_hex(6)}.partial'


def _partial_prefix(file: epath.Path) -> str:
  """Returns the prefix of the names of all temporary files for `file`."""
  return f'.{zlib.crc32(os.fsencode(os.path.basename(file))) >> 8:06x}'


@contextlib.contextmanager
def _opened(file: epath.Path) -> Iterator[Any]:
  """Opens a regular file for unbuffered reads, or yields `None` if absent."""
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
  """Flushes a folder's entries to the disk, if the file system supports it."""
  descriptor = os.open(folder, os.O_RDONLY)
  try:
    os.fsync(descriptor)
  except OSError as error:
    if error.errno not in _locks.UNSUPPORTED:  # As on many clusters.
      raise
  finally:
    os.close(descriptor)
