"""An append-only file of pytrees."""

from collections.abc import Iterator
import operator
import os
import struct
from typing import IO, Any

from etils import epath
import xxhash

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats.native import records
from trainstate.checkpoints._storage import _files

_MAGIC = b'trainstate log 1\n'
# The step, the body's length and checksum, and a checksum of those three.
_HEADER = struct.Struct('<qQQQ')
_hash = xxhash.xxh3_64_intdigest


class PytreeLog:
  """A local file to which one process appends a pytree at a time.

  A record that a crash left half written is ignored, and replaced by the next.
  Damage anywhere before it is an error.
  """

  def __init__(self, path: epath.PathLike):
    self._path = _files.absolute(path)
    self._end = 0
    if not _files.is_local(self._path):
      raise _errors.CheckpointError(
        f'Cannot append to {path}: object stores have no append. Use a local '
        'file.'
      )

  def append(self, step: int, tree: Any) -> None:
    """Adds a record, at a cost that does not grow with the log."""
    with _errors.translated('append to', self._path):
      body = records.encode(tree)
      fields = (operator.index(step), len(body), _hash(body))
      header = _HEADER.pack(*fields, _hash(_HEADER.pack(*fields, 0)))
      if not self._end:
        _storage.of(self._path).make_folder(self._path.parent)
      with open(self._path, 'a+b') as file:
        if file.seek(0, os.SEEK_END) != self._end:
          ends = (end for _, _, end in self._scan(file))
          self._end = file.truncate(max(ends, default=0))
        record = (b'' if self._end else _MAGIC) + header + body
        file.write(record)
      self._end += len(record)

  def read(self) -> list[tuple[int, Any]]:
    """Every `(step, tree)`, in the order of appending, with NumPy arrays."""
    if not self._path.exists():
      return []
    with _errors.translated('read', self._path), open(self._path, 'rb') as file:
      return [
        (step, records.decode(body, self._path))
        for step, body, _ in self._scan(file)
      ]

  def truncate(self, step: int) -> None:
    """Cuts the log before its first record of a later step than `step`."""
    if not self._path.exists():
      return
    with _errors.translated('cut', self._path), open(self._path, 'r+b') as file:
      keep = 0
      for logged, _, end in self._scan(file):
        if logged > step:
          break
        keep = end
      self._end = file.truncate(keep)

  def _scan(self, file: IO[bytes]) -> Iterator[tuple[int, bytes, int]]:
    """Yields each whole record's step, body and end."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if not _MAGIC.startswith(file.read(len(_MAGIC))):
      raise _errors.CheckpointError(
        f'{self._path} is not a PytreeLog, or is one of a newer version. Use '
        'another file, or upgrade trainstate.'
      )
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
        f'{self._path} is damaged in the record at byte {start}. Cut the file '
        'there to keep the records before it.'
      )
