"""Plain files, on a disk or in a bucket, for the modules above checkpoints."""

from etils import epath

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _json
from trainstate.checkpoints._storage import _files

is_local = _files.is_local
absolute = _files.absolute
parse_json = _json.loads


def is_file(path: epath.PathLike) -> bool:
  return _files.is_file(absolute(path))


def read(path: epath.PathLike) -> bytes | None:
  """Returns a file's content, or `None` if there is no such file."""
  return _storage.of(file := absolute(path)).read(file)


def size(path: epath.PathLike) -> int:
  """Returns a file's length in bytes, or 0 if there is no such file."""
  entry = _files.stat(absolute(path))
  return entry.size if entry else 0


def write(path: epath.PathLike, content: bytes) -> None:
  """Writes or replaces a file atomically, and makes its folder if need be."""
  storage = _storage.of(file := absolute(path))
  storage.make_folder(file.parent)
  storage.write(file, [content])
