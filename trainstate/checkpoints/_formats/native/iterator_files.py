"""Stores the files that a data iterator writes, as CLU's do, with a step.

The iterator only ever sees a temporary folder on this host. Its files are
copied to and from the step's data folder, and the manifest lists each with the
`name` that the iterator gave it, its `file` there, its `size` and `checksum`.
"""

from collections.abc import Iterable, Iterator
import pathlib
import tempfile
from typing import Any

from etils import epath
import numpy as np

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _files

Record = dict[str, Any]

#: Stored names start with this, so it can never change.
FILENAME = 'train_ds'


def capture(iterator: Any) -> dict[str, bytes]:
  """Calls an iterator's `save`, and returns the files it wrote, by name."""
  with tempfile.TemporaryDirectory() as name:
    iterator.save(epath.Path(name) / FILENAME)
    folder = pathlib.Path(name)
    files = sorted(path for path in folder.rglob('*') if path.is_file())
    return {x.relative_to(folder).as_posix(): x.read_bytes() for x in files}


def replay(iterator: Any, contents: dict[str, np.ndarray]) -> None:
  """Writes files to a temporary folder, and calls an iterator's `restore`."""
  with tempfile.TemporaryDirectory() as folder:
    for name, content in contents.items():
      file = pathlib.Path(folder, name)
      file.parent.mkdir(parents=True, exist_ok=True)
      file.write_bytes(content.data)
    iterator.restore(epath.Path(folder) / FILENAME)


def record(name: str, file: str, content: bytes) -> Record:
  """Returns the manifest's description of one file."""
  checksum = manifest.checksum(content)
  return dict(name=name, file=file, size=len(content), checksum=checksum)


def listed(entries: Iterable[Any]) -> Iterator[Record]:
  """Yields the record of every file in the manifest's `iterators`."""
  for entry in entries:
    for position in manifest.positions_by_name(entry).values():
      if isinstance(position, list):
        yield from position


def add_totals(totals: dict[str, int], entries: list[Any]) -> dict[str, int]:
  """Adds the files in `entries` to the `count` and `bytes` of the others."""
  sizes = [each['size'] for each in listed(entries)]
  return {
    'count': totals['count'] + len(sizes),
    'bytes': totals['bytes'] + sum(sizes),
  }


def write(folder: epath.Path, files: Iterable[tuple[str, _base.Data]]) -> None:
  """Writes files into a data folder, holding one at a time."""
  for name, content in files:
    _storage.of(folder).write(folder / name, [content])


def read(source: _source.Source, each: Record) -> np.ndarray:
  """Returns the bytes of one listed file, once they match its checksum."""
  with manifest.interpreting(source.path):
    _files.check_name(each['name'], source.path)
    file = source.iterator_folder / _files.check_name(each['file'], source.path)
    size, checksum = each['size'], each['checksum']
  with _errors.translated('read', file):
    _files.check_link(file, source.path)
    entry = _files.stat(file)
    if entry is not None and not entry.is_folder and entry.size == size:
      content = np.empty(size, np.uint8)
      _files.read_spans(file, [(0, content)] if size else [])
      if manifest.checksum(content) == checksum:
        return content
  raise _errors.DamagedError(
    f'The data position in {source.path} is damaged: {file} is missing, or '
    'does not match its checksum. Use another step, or another copy.'
  )


def read_all(source: _source.Source) -> Iterator[tuple[str, np.ndarray]]:
  """Yields the name in the data folder and the verified bytes of each file."""
  for each in listed(source.iterators):
    content = read(source, each)
    yield each['file'], content


def check(source: _source.Source) -> None:
  """Reads the files of all processes' positions, and raises at any damage."""
  for each in listed(source.iterators):
    read(source, each)
