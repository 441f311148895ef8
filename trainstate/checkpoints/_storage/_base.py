"""The interface through which checkpoints do all of their I/O.

Every method answers with the data, with "absent", or by raising an `OSError`.
A failure is never reported as absence, so no caller can mistake one for the
other.
"""

import abc
from collections.abc import Iterable, Iterator, Sequence
import dataclasses
from typing import Any, Final, Protocol

from etils import epath
import numpy as np

#: Bytes to write: `bytes`, or a contiguous one-dimensional array of `uint8`.
Data = bytes | np.ndarray

#: The version of a file that does not exist.
ABSENT: Final = ''


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
  """The size, version and other metadata of a file or a folder.

  Attributes:
    is_folder: Whether it is a folder, or a link to one.
    size: A file's length in bytes.
    version: Changes whenever a file is written again. It is never empty.
    modified: When a file was written, in seconds since the epoch.
    is_link: Whether it is a symbolic link.
  """

  is_folder: bool
  size: int = 0
  version: str = 'folder'
  modified: float = 0.0
  is_link: bool = False


@dataclasses.dataclass(frozen=True)
class Stream:
  """Content that is produced while it is written, and its rough size.

  A bucket needs the size to choose the parts in which it uploads a large file.
  """

  parts: Iterable[Data]
  nbytes: int

  def __iter__(self) -> Iterator[Data]:
    return iter(self.parts)


class Lock(Protocol):
  """Excludes other writers from a folder until it is released.

  Attributes:
    identity: Empty if the folder is on this machine's own disk. Otherwise other
      machines may hold a lock on the folder too, and this tells ours from
      theirs: of two locks with one identity, only one is held at a time.
  """

  identity: bytes

  def release(self) -> None:
    """Lets another writer take the lock."""


class Storage(abc.ABC):
  """A file system or an object store. Its methods are safe from any thread."""

  #: How many requests are worth making at once.
  concurrency = 1
  #: Whether a cache may answer a read, so that it misses what another machine
  #: has changed. `refresh` gets past that cache.
  may_be_stale = False

  @abc.abstractmethod
  def stat(self, path: epath.Path) -> Entry | None:
    """Returns the metadata of a file or a folder, or `None` if it is absent."""

  @abc.abstractmethod
  def list(self, folder: epath.Path) -> dict[str, Entry] | None:
    """Returns a folder's children by name, or `None` if it does not exist.

    In an object store a folder exists if an object's name starts with it.
    """

  def refresh(self, folder: epath.Path) -> set[str]:
    """Returns the names that a folder holds now, bypassing any cache.

    Until they next change, reads of those files are up to date too. It may
    briefly create a temporary file in the folder, where that is allowed.
    """
    return set(self.list(folder) or ())

  def is_file(self, path: epath.Path) -> bool:
    """Returns whether a file exists, which may be cheaper than `stat`."""
    entry = self.stat(path)
    return entry is not None and not entry.is_folder

  @abc.abstractmethod
  def read_into(
    self, file: epath.Path, start: int, buffers: Sequence[np.ndarray]
  ) -> bool | None:
    """Fills `uint8` buffers, in turn, with a file's bytes from `start` on.

    Returns:
      True if they were filled, false if the file ends too early, and `None` if
      there is no such file.
    """

  @abc.abstractmethod
  def read(self, file: epath.Path) -> bytes | None:
    """Returns the whole content of a small file, or `None` if it is absent."""

  @abc.abstractmethod
  def write(
    self, file: epath.Path, parts: Iterable[Data], version: str | None = None
  ) -> bool:
    """Writes a file that appears complete and durable, or not at all.

    Args:
      file: The file, whose folder has to exist.
      parts: The content. A list or a tuple is in memory already. Anything else
        may be larger than memory, and is written as it is produced. Content
        that may exceed 40 GiB has to be a `Stream`.
      version: If given, write only if the file has this version now, which may
        be `ABSENT`.

    Returns:
      False if the file had another version, and so was left as it was.
    """

  @abc.abstractmethod
  def delete(self, file: epath.Path, version: str | None = None) -> bool:
    """Deletes a file or a link, durably if `version` is given.

    Returns:
      False if the file has another version than the given one, and so was left.
      True if it is gone, even if it was gone before.
    """

  @abc.abstractmethod
  def delete_folder(self, folder: epath.Path) -> None:
    """Deletes a folder and its content, if it exists, following no links."""

  @abc.abstractmethod
  def tensorstore_spec(self, folder: epath.Path) -> dict[str, Any]:
    """Returns the spec of a TensorStore `KvStore` that reads this folder."""

  # The defaults below suit an object store, which has no folders or links.

  def make_folder(self, folder: epath.Path) -> None:  # noqa: B027
    """Makes a folder and its parents, durably, unless they exist."""

  def assume_folder(self, folder: epath.Path) -> None:  # noqa: B027
    """Keeps `make_folder` from writing placeholders at or above `folder`."""

  def delete_if_empty(self, folder: epath.Path) -> None:  # noqa: B027
    """Deletes a folder if it is empty, and ignores any failure."""

  def resolve(self, path: epath.Path) -> epath.Path:
    """Returns the path with all of its symbolic links resolved."""
    return path

  def lock(self, folder: epath.Path) -> Lock | None:
    """Locks a folder against other writers, at most until this process ends.

    Returns:
      The lock, or `None` if this storage has no locks.

    Raises:
      BlockingIOError: Another writer holds it.
    """
    return None
