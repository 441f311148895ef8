"""An append-only log of pytrees."""

from collections.abc import Iterator
import contextlib
import functools
import io
import operator
import os
import re
import struct
from typing import IO

from etils import epath
import xxhash

from trainstate._tree import _types
from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats.native import records
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _files

_MAGIC = b'trainstate log 1\n'
# The step, the body's length and checksum, and a checksum of those three.
_HEADER = struct.Struct('<qQQQ')
_hash = xxhash.xxh3_64_intdigest
_PART = re.compile(r'([0-9]{12})(\.cut)?')


class PytreeLog:
  """A log to which one process appends a pytree at a time.

  On a disk it is one file. A record that a crash left half written is ignored,
  and replaced by the next; damage anywhere before it is an error. In a bucket,
  where nothing can be appended to, it is a folder with a file for each record.
  Either form may be copied to the other place.

  Examples:
    >>> from trainstate import checkpoints
    >>> log = checkpoints.PytreeLog('losses.log')
    >>> for step in (1, 2, 3):
    ...   log.append(step, {'loss': 1 / step})
    >>> log.truncate(2)
    >>> log.read()
    [(1, {'loss': 1.0}), (2, {'loss': 0.5})]
  """

  def __init__(self, path: epath.PathLike):
    """Names the log, which the first `append` creates.

    Args:
      path: A local path, or one in a `gs://` or `s3://` bucket.

    Raises:
      CheckpointError: It is no such path.
    """
    self._path = _files.absolute(path)
    self._appending: _File | _Folder | None = None

  def _find(self) -> '_File | _Folder':
    """Returns the file or folder implementation that fits the log's path."""
    entry = _files.stat(self._path)
    is_folder = entry.is_folder if entry else not _files.is_local(self._path)
    return (_Folder if is_folder else _File)(self._path)

  def append(self, step: int, tree: _types.PyTree) -> None:
    """Adds a record, at a cost that does not grow with the log.

    Args:
      step: The step that it belongs to.
      tree: Anything that a checkpoint can hold.

    Raises:
      CheckpointError: The tree cannot be stored, the storage fails, or the path
        holds something else.
    """
    with _errors.translated('append to', self._path):
      body = records.encode(tree)
      fields = (operator.index(step), len(body), _hash(body))
      header = _HEADER.pack(*fields, _hash(_HEADER.pack(*fields, 0)))
      self._appending = self._appending or self._find()
      self._appending.append(header + body)

  def read(self) -> list[tuple[int, _types.PyTree]]:
    """Reads every record.

    Returns:
      Each `(step, tree)` in the order of appending, with NumPy arrays. The list
      is empty if there is no log yet.

    Raises:
      CheckpointError: The log is damaged, the storage fails, or the path holds
        something else.
    """
    with _errors.translated('read', self._path):
      return [
        (step, records.decode(body, self._path))
        for step, body in self._find().records()
      ]

  def truncate(self, step: int) -> None:
    """Cuts the log before its first record of a later step.

    Args:
      step: The last step to keep, usually the one that a run resumes from.

    Raises:
      CheckpointError: As for `read`.
    """
    with _errors.translated('cut', self._path):
      self._appending = self._find()
      self._appending.truncate(step)


class _File:
  """A `PytreeLog` that is stored as one file."""

  def __init__(self, path: epath.Path):
    self._path, self._storage = path, _storage.of(path)
    self._end = 0

  @contextlib.contextmanager
  def _open(self, mode: str) -> Iterator[IO[bytes]]:
    """Opens the file. In a bucket it edits a copy, and uploads any change."""
    if _files.is_local(self._path):
      with open(self._path, mode) as file:
        yield file
      return
    # A local log that was copied to a bucket can only be replaced.
    before = self._storage.read(self._path) or b''
    yield (copy := io.BytesIO(before))
    if copy.getvalue() != before:
      self._storage.write(self._path, [copy.getvalue()])

  def append(self, record: bytes) -> None:
    if not self._end:
      self._storage.make_folder(self._path.parent)
    with self._open('a+b') as file:
      if file.seek(0, os.SEEK_END) != self._end:
        ends = (end for _, _, end in _scan(file, self._path))
        self._end = file.seek(file.truncate(max(ends, default=0)))
      record = (b'' if self._end else _MAGIC) + record
      file.write(record)
    self._end += len(record)

  def records(self) -> Iterator[tuple[int, bytes]]:
    if self._storage.is_file(self._path):
      with self._open('rb') as file:
        yield from ((step, body) for step, body, _ in _scan(file, self._path))

  def truncate(self, step: int) -> None:
    if self._storage.is_file(self._path):
      with self._open('r+b') as file:
        keep = 0
        for logged, _, end in _scan(file, self._path):
          if logged > step:
            break
          keep = end
        self._end = file.truncate(keep)


class _Folder:
  """A `PytreeLog` that is stored as one file for each record, numbered from 0.

  An empty file `<number>.cut` marks a truncation in progress: the records from
  that number on are being deleted, and no longer count.
  """

  def __init__(self, path: epath.Path):
    self._path, self._storage = path, _storage.of(path)
    self._next = 0

  def _part(self, number: int, suffix: str = '') -> epath.Path:
    return self._path / f'{number:012}{suffix}'

  def _list(self) -> tuple[int, list[int], list[int]]:
    """Returns the record count, truncated record numbers, and cut markers."""
    parts: list[int] = []
    cuts: list[int] = []
    for name in _files.children(self._path):
      if match := _PART.fullmatch(name):
        (cuts if match[2] else parts).append(int(match[1]))
      elif not name.startswith('.'):
        raise _not_a_log(self._path)
    count = min(cuts, default=max(parts, default=-1) + 1)
    return count, [number for number in parts if number >= count], cuts

  def _settle(self) -> int:
    """Finishes any pending truncation, and returns the number of records."""
    count, beyond, cuts = self._list()
    marks = [self._part(number, '.cut') for number in cuts]
    for files in (list(map(self._part, beyond)), marks):
      _threads.map(self._storage.delete, files, self._storage.concurrency)
    return count

  def append(self, record: bytes) -> None:
    # Another `PytreeLog` of this path may have cut it, or appended to it.
    number, self._next = self._next, 0
    if not (number and self._storage.is_file(self._part(number - 1))):
      number = self._settle()
    if not number:
      self._storage.make_folder(self._path)
    content = [_MAGIC, record]
    while not self._storage.write(self._part(number), content, _base.ABSENT):
      number = max(number + 1, self._settle())
    self._next = number + 1

  def _record(self, number: int) -> tuple[int, bytes]:
    file = self._part(number)
    found = list(_scan(io.BytesIO(self._storage.read(file) or b''), file))
    if len(found) != 1:
      raise _errors.DamagedError(
        f'{file} is missing or damaged. To keep the records before it, delete '
        'it and those with higher numbers.'
      )
    return found[0][:2]

  def records(self) -> Iterator[tuple[int, bytes]]:
    return _threads.ahead(
      ((0, functools.partial(self._record, n)) for n in range(self._list()[0])),
      workers=self._storage.concurrency,
    )

  def truncate(self, step: int) -> None:
    later = (n for n, x in enumerate(self.records()) if x[0] > step)
    if (number := next(later, None)) is not None:
      self._storage.write(self._part(number, '.cut'), [])
    self._next = self._settle()


def _not_a_log(path: epath.Path) -> _errors.CheckpointError:
  return _errors.CheckpointError(
    f'{path} is not a PytreeLog, or is one of a newer version. Use another '
    'file, or upgrade trainstate.'
  )


def _scan(
  file: IO[bytes], path: epath.Path
) -> Iterator[tuple[int, bytes, int]]:
  """Yields the step, body and end offset of each complete record in a file."""
  size = file.seek(0, os.SEEK_END)
  file.seek(0)
  if not _MAGIC.startswith(file.read(len(_MAGIC))):
    raise _not_a_log(path)
  while (start := file.tell()) + _HEADER.size <= size:
    *fields, own = _HEADER.unpack(header := file.read(_HEADER.size))
    step, length, expected = fields
    if own == _hash(_HEADER.pack(*fields, 0)):
      body = file.read(min(length, size))
      if len(body) == length and _hash(body) == expected:
        yield step, body, file.tell()
        continue
      torn = file.tell() == size
    else:  # A power cut can leave a file longer than its data, and zeroed.
      torn = not (header[-1:] + file.read()).strip(b'\0')
    if torn:
      return
    raise _errors.DamagedError(
      f'{path} is damaged in the record at byte {start}. Cut the file there to '
      'keep the records before it.'
    )
