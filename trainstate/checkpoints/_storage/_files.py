"""Durable writes, locks and containment, on local and remote paths."""

from collections.abc import Iterator
import contextlib
import fcntl
import json
import os
from typing import IO, Any
import weakref

from etils import epath

from trainstate.checkpoints._core import _errors

LOCK_FILE = '.lock'
MAX_JSON_BYTES = 2**29


def is_local(path: epath.PathLike) -> bool:
  return '://' not in os.fspath(path)


def absolute(path: epath.PathLike) -> epath.Path:
  if not isinstance(path, str | os.PathLike) or not os.fspath(path):
    raise _errors.CheckpointError(f'Expected a path, got {path!r:.80}.')
  if is_local(path):
    path = os.path.abspath(os.path.expanduser(path))
  return epath.Path(path)


def is_file(path: epath.Path) -> bool:
  return path.exists() and not path.is_dir()


def read_json(file: epath.Path) -> Any:
  if file.stat().length > MAX_JSON_BYTES:
    raise _errors.CheckpointError(
      f'{file} is larger than the {MAX_JSON_BYTES >> 20} MiB allowed for an '
      'index. Is it the right file?'
    )
  with _errors.parsing(file):
    return json.loads(file.read_bytes())


def sync(path: epath.PathLike) -> None:
  """Waits until a file, or a folder's list of files, is on the disk."""
  if is_local(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
      os.fsync(descriptor)
    finally:
      os.close(descriptor)


def make_folder(path: epath.Path) -> None:
  """Makes a folder and its parents, so that they survive a power cut."""
  if not is_local(path):
    path.mkdir(parents=True, exist_ok=True)
  elif not path.is_dir():
    make_folder(path.parent)
    path.mkdir(exist_ok=True)
    sync(path.parent)


def partial_name(file: epath.Path) -> epath.Path:
  return file.with_name(f'.{file.name}.partial')


@contextlib.contextmanager
def replacing(file: epath.Path) -> Iterator[IO[bytes]]:
  """Writes a file that appears whole, and durably, or not at all."""
  partial = partial_name(file)
  try:
    with partial.open('wb') as stream:
      yield stream  # type: ignore[misc]
    sync(partial)
    partial.replace(file)
  finally:
    partial.unlink(missing_ok=True)
  sync(file.parent)


def check_name(name: Any, index: epath.Path) -> str:
  """A relative path that `index` stores, if it stays inside its folder."""
  parts = name.rstrip('/').split('/') if isinstance(name, str) else ['']
  if {'', '.', '..'} & set(parts) or '\0' in name:
    raise _errors.CheckpointError(
      f'{index} refers to {name!r}, which is not inside its folder. A '
      'checkpoint may only use its own files.'
    )
  return '/'.join(parts)


def check_link(path: epath.PathLike, folder: epath.PathLike) -> None:
  """Refuses a symbolic link that leads out of `folder`."""
  if not is_local(path):
    return
  real, home = os.path.realpath(path), os.path.realpath(folder)
  allowed = [home]
  if '/snapshots/' in home:  # The Hugging Face cache links to its own blobs.
    allowed.append(home.rpartition('/snapshots/')[0] + '/blobs')
  if not any(os.path.commonpath([real, root]) == root for root in allowed):
    raise _errors.CheckpointError(
      f'{path} is a link to {real}, outside the checkpoint. If you trust it, '
      'copy the folder with `cp -rL` and open the copy.'
    )


def check_links(tree: epath.Path, folder: epath.Path) -> None:
  """`check_link` for `tree` and for everything below it."""
  check_link(tree, folder)
  pending = [os.fspath(tree)] if is_local(tree) and tree.is_dir() else []
  seen = set()
  while pending:
    for entry in list(os.scandir(pending.pop())):
      if entry.is_symlink():
        check_link(entry.path, folder)
      if entry.is_dir() and entry.stat().st_ino not in seen:
        seen.add(entry.stat().st_ino)
        pending.append(entry.path)


class Lock:
  """Makes this process a folder's only writer, until it lets go or dies.

  Object stores have no such lock, so on those it does nothing.
  """

  def __init__(self, folder: epath.Path):
    self._path = os.fspath(folder / LOCK_FILE)
    self._descriptors: list[int] = []
    weakref.finalize(self, _close, self._descriptors).atexit = False
    _LOCKS.add(self)
    while is_local(folder) and not self._acquire():
      _close(self._descriptors)

  def _acquire(self) -> bool:
    descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
    self._descriptors.append(descriptor)
    try:
      fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
      # The last holder may have removed the file after we opened it.
      return os.path.samestat(os.fstat(descriptor), os.stat(self._path))
    except FileNotFoundError:
      return False
    except BlockingIOError:
      _close(self._descriptors)
      raise _errors.CheckpointError(
        f'Another writer holds the lock on {os.path.dirname(self._path)}. Stop '
        'that job or close that manager, or save to another folder.'
      ) from None

  def release(self) -> None:
    if self._descriptors:
      with contextlib.suppress(OSError):
        os.unlink(self._path)
      _close(self._descriptors)

  def __enter__(self) -> 'Lock':
    return self

  def __exit__(self, *exc_info: object) -> None:
    self.release()


def _close(descriptors: list[int]) -> None:
  while descriptors:
    os.close(descriptors.pop())


def _forget_locks() -> None:
  for lock in _LOCKS:
    _close(lock._descriptors)


_LOCKS: weakref.WeakSet[Lock] = weakref.WeakSet()
# A forked data loader would otherwise hold the lock after the trainer is dead.
os.register_at_fork(after_in_child=_forget_locks)
