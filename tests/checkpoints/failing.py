"""A storage that fails on command, and a disk that forgets what is unsynced."""

import contextlib
import errno
import os
import pathlib
import shutil
import stat
import threading
from unittest import mock

from trainstate.checkpoints import _storage
from trainstate.checkpoints._storage import _base

CALLS = (
  'stat list is_file read read_into write delete delete_folder make_folder '
  'refresh resolve lock'
)


class Failing(_base.Storage):
  """Passes calls on to a real storage, until the one numbered `at`.

  Attributes:
    calls: How many it has had.
    on_failure: Called just before the first failure.
  """

  def __init__(self, inner, *, at=None, lasting=False, after=False, locks=True):
    """Wraps `inner`.

    With `lasting`, all later calls fail too. With `after`, a failing call takes
    effect before it raises.
    """
    self._inner, self._locks = inner, locks
    self._at, self._lasting, self._after = at, lasting, after
    self._mutex = threading.Lock()
    self.concurrency = inner.concurrency
    self.may_be_stale = inner.may_be_stale
    self.calls, self.on_failure = 0, lambda: None

  def call(self, work):
    with self._mutex:
      number, self.calls = self.calls, self.calls + 1
      if number == self._at:
        self.on_failure()
    if self._at is None or number < self._at:
      return work()
    if number > self._at and not self._lasting:
      return work()
    if self._after:
      work()
    raise OSError(errno.EIO, 'Failed on command')

  def tensorstore_spec(self, folder):
    return self._inner.tensorstore_spec(folder)

  def delete_if_empty(self, folder):
    with contextlib.suppress(OSError):
      self.call(lambda: self._inner.delete_if_empty(folder))


def _passing_on(name):
  def method(self, *args):
    if name == 'lock' and not self._locks:
      return None
    return self.call(lambda: getattr(self._inner, name)(*args))

  return method


for _name in CALLS.split():
  setattr(Failing, _name, _passing_on(_name))
Failing.__abstractmethods__ = frozenset()


@contextlib.contextmanager
def mounted(root, storage):
  with mock.patch.dict(_storage.mounts, {os.fspath(root): storage}):
    yield storage


class Disk:
  """Keeps, for each inode below a folder, what `os.fsync` last found in it."""

  def __init__(self, root):
    self._root, self._synced = pathlib.Path(root), {}
    self._held = []  # An open descriptor keeps its inode number from reuse.
    for path in [self._root, *self._root.rglob('*')]:
      self._note(path)

  def _inode(self, path):
    self._held.append(os.open(path, os.O_RDONLY))
    status = os.fstat(self._held[-1])
    return status.st_ino, stat.S_ISDIR(status.st_mode)

  def _children(self, folder):
    children = {}
    for child in folder.iterdir():
      with contextlib.suppress(FileNotFoundError):  # Another thread's.
        children[child.name] = self._inode(child), child
    return children

  def _note(self, path):
    inode = self._inode(path)
    self._synced[inode] = (
      self._children(path) if inode[1] else path.read_bytes()
    )

  def fsync(self, descriptor):
    path = pathlib.Path(os.readlink(f'/proc/self/fd/{descriptor}'))
    if path.is_relative_to(self._root):
      self._note(path)

  def after_power_cut(self, *, names_survive):
    """Returns the tree of files that a power cut would leave.

    With `names_survive`, a journal has saved the names but not the data.
    """

    def left(inode, path):
      if not inode[1]:
        return self._synced.get(inode, b'')
      children = self._synced.get(inode, {})
      if names_survive:
        with contextlib.suppress(FileNotFoundError):
          children = self._children(path)
      return {name: left(*child) for name, child in children.items()}

    return left(self._inode(self._root), self._root)

  def replace_by(self, tree):
    def write(path, content):
      if isinstance(content, bytes):
        return path.write_bytes(content)
      path.mkdir()
      for name, child in content.items():
        write(path / name, child)

    shutil.rmtree(self._root)
    write(self._root, tree)

  def close(self):
    while self._held:
      os.close(self._held.pop())
