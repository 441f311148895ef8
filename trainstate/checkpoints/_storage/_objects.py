"""Implements `Storage` for object stores, on top of a few basic requests."""

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
import contextlib
import functools
import math
import threading
from typing import Any, TypeVar

from etils import epath
import numpy as np
import xxhash

from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _blocks
from trainstate.checkpoints._storage import _bulk
from trainstate.checkpoints._storage import _connection
from trainstate.checkpoints._storage import _requests

_Client = TypeVar('_Client')

#: Content that is in memory is sent in one request, up to this size.
BLOCK_BYTES = 32 << 20
#: Other content is sent in parts of at least this size, the least for S3.
PART_BYTES = 5 << 20
#: How many parts of one object are on their way at once.
PARTS_AT_ONCE = 32
#: A large range is read in several requests of about this size.
READ_BYTES = 8 << 20
#: The sizes of the transfers that are handed to TensorStore.
BULK_BYTES = range(256 << 10, 512 << 20)

# The stores take 10,000 parts, and the size of a stream is only an estimate.
_MAX_PARTS = 8000
# How often an upload is made, if the store asks for a new one each time.
_MAX_UPLOADS = 4
_FOLDER = _base.Entry(is_folder=True)
# Hadoop leaves an empty object with this suffix beside each folder.
_MARK = '_$folder$'

#: A page of a listing: entries by key, and the token for the next page.
Page = tuple[dict[str, _base.Entry], str | None]


class Upload(abc.ABC):
  """The upload of one object in blocks. Each method is safe to retry."""

  #: Whether a block may be sent only after the one before it has arrived.
  in_order = False

  @abc.abstractmethod
  def send(self, number: int, block: bytes) -> None:
    """Sends a block, numbered from 0. If `in_order`, it is not the last."""

  @abc.abstractmethod
  def finish(self, number: int, block: bytes) -> None:
    """Completes the upload, given the last block and its number.

    That block is sent now if `in_order`, and has been sent already otherwise.
    """

  @abc.abstractmethod
  def abort(self) -> None:
    """Discards what was sent."""


class BucketStorage(_base.Storage, _connection.Connection[_Client]):
  """One bucket. A subclass makes the requests, and raises `Failure`."""

  # One connection carries about 90 MB/s, so these fill 100 Gbit/s.
  concurrency = 128
  #: False if a request's condition on a version may be ignored.
  checks_versions = True

  def __init__(self, bucket: str):
    super().__init__(bucket)
    self._bulk = _bulk.Bulk(lambda: self._spec(''))

  @abc.abstractmethod
  def _spec(self, prefix: str) -> dict[str, Any]:
    """Returns the spec of a TensorStore `KvStore` for a key prefix."""

  @abc.abstractmethod
  def _head(self, key: str) -> _base.Entry:
    """Requests the size, version and time of an object."""

  @abc.abstractmethod
  def _get(self, key: str, span: range | None) -> bytes:
    """Downloads a byte range of an object, or all of it if `span` is `None`."""

  @abc.abstractmethod
  def _page(
    self, prefix: str, deep: bool, limit: int, token: str | None
  ) -> Page:
    """Requests one page of the objects whose keys begin with `prefix`.

    Unless `deep`, each subfolder is a single entry.
    """

  @abc.abstractmethod
  def _put(self, key: str, content: bytes, version: str | None) -> None:
    """Uploads an object in one request, on condition of any given `version`."""

  @abc.abstractmethod
  def _begin(self, key: str, version: str | None) -> Upload:
    """Starts to upload an object in blocks, with the condition of `_put`."""

  @abc.abstractmethod
  def _delete(self, key: str, version: str | None) -> None:
    """Deletes an object, on condition that it has any given `version`."""

  def _bulk_read(self, key: str, span: range) -> bytes | None:
    """Reads a byte range through TensorStore; returns `None` if that fails."""
    return self._bulk.read(key, span.start, span.stop)

  def _bulk_write(self, key: str, parts: Iterable[_base.Data]) -> bool:
    """Writes an object through TensorStore, and returns whether that worked."""
    return self._bulk.write(key, lambda: _blocks.join(parts), _size(parts))

  def _delete_all(self, keys: Sequence[str]) -> None:
    """Deletes many objects in parallel, and ignores those that are absent."""

    def delete(key: str) -> None:
      self._found(key, lambda: self._delete(key, None))

    _threads.map(delete, keys, self.concurrency)

  def stat(self, path: epath.Path) -> _base.Entry | None:
    with self._key_of(path) as key:
      if key and (entry := self._entry(key)):
        return entry
      inside = next(self._pages(_prefix(key), deep=True, limit=1), None)
      return _FOLDER if inside or not key else None

  def is_file(self, path: epath.Path) -> bool:
    with self._key_of(path) as key:
      return bool(key and self._entry(key))

  def list(self, folder: epath.Path) -> dict[str, _base.Entry] | None:
    with self._key_of(folder) as key:
      prefix, found = _prefix(key), False
      children: dict[str, _base.Entry] = {}
      for page in self._pages(prefix, deep=False):
        found = True
        for child, entry in page.items():
          name = child[len(prefix) :]
          if name.endswith('/'):  # As in `stat`, a file of that name wins.
            children.setdefault(name[:-1], _FOLDER)
          elif entry.size or not name.endswith(_MARK):
            children[name] = entry
      for name in ('', '.', '..'):  # No path could name these.
        children.pop(name, None)
      return children if found or not key else None

  def read(self, file: epath.Path) -> bytes | None:
    with self._key_of(file) as key:
      return self._fetch(key, lambda: self._get(key, None)) if key else None

  def read_into(
    self, file: epath.Path, start: int, buffers: Sequence[np.ndarray]
  ) -> bool | None:
    with self._key_of(file) as key:
      if not key:
        return None
      total = _size(buffers)
      step = -(-total // max(round(total / READ_BYTES), 1))
      blocks = tuple(_blocks.split(buffers, max(step, 1)))
      if not blocks:
        entry = self._entry(key)
        return None if entry is None else entry.size >= start

      def fill(number: int) -> bool | None:
        first, size = start + number * step, _size(blocks[number])
        content = self._range(key, range(first, first + size))
        if content is None or len(content) != size:
          return None if content is None else False
        rest = np.frombuffer(content, np.uint8)
        for piece in blocks[number]:
          piece[:], rest = rest[: len(piece)], rest[len(piece) :]
        return True

      def fill_when_allowed(number: int) -> bool | None:
        with self._reading:
          return fill(number)

      filled = _threads.map(
        fill_when_allowed, range(len(blocks)), self.concurrency
      )
      return None if None in filled else all(filled)

  def write(
    self,
    file: epath.Path,
    parts: Iterable[_base.Data],
    version: str | None = None,
  ) -> bool:
    with self._key_of(file) as key:
      if not key:
        raise IsADirectoryError(f'{file} is a bucket. Add a file name to it.')
      in_memory = isinstance(parts, list | tuple)
      size = _size(parts) if in_memory else getattr(parts, 'nbytes', 0)
      bulk = in_memory and version is None and size in BULK_BYTES
      if bulk and self._bulk_write(key, parts):
        return True
      # All parts are equal, as R2 demands, and whole MiB, which suits GCS.
      block = max(PART_BYTES, math.ceil(size / _MAX_PARTS / 2**20) * 2**20)
      if in_memory and size <= BLOCK_BYTES:
        block = BLOCK_BYTES
      written = self._write(key, parts, block, version)
      if bulk:
        self._bulk.pause()
      return written

  def delete(self, file: epath.Path, version: str | None = None) -> bool:
    with self._key_of(file) as key:
      if version == _base.ABSENT or not key:
        return not self.is_file(file)
      try:
        self._check_version(key, version)
        self._found(key, lambda: self._delete(key, version))
      except _requests.Failure as failure:
        if failure.status != 412:
          raise
        return not self.is_file(file)
      return True

  def delete_folder(self, folder: epath.Path) -> None:
    with self._key_of(folder) as key:
      for page in self._pages(_prefix(key), deep=True):
        self._delete_all(tuple(page))

  def tensorstore_spec(self, folder: epath.Path) -> dict[str, Any]:
    with self._key_of(folder) as key:
      return self._spec(_prefix(key))

  def _disconnect(self) -> None:
    super()._disconnect()
    # Each read holds a copy of its bytes, so this also bounds their memory.
    self._reading = threading.Semaphore(self.concurrency)

  def _entry(self, key: str) -> _base.Entry | None:
    """Returns an object's metadata, or `None` if there is no such object."""
    return self._fetch(key, lambda: self._head(key))

  def _pages(
    self, prefix: str, deep: bool, limit: int = 1000
  ) -> Iterator[dict[str, _base.Entry]]:
    """Yields a listing's non-empty pages. Raises if the bucket is missing."""
    token = None
    while True:
      request = functools.partial(self._page, prefix, deep, limit, token)
      try:
        page, token = self._retry(request)
      except _requests.Failure as failure:
        if failure.status != 404:
          raise
        raise OSError(
          f'The bucket {self.scheme}://{self.bucket} does not exist. Check its '
          'name and the endpoint, or create it.'
        ) from failure
      if page:
        yield page
      if not token:
        return

  def _check_version(self, key: str, version: str | None) -> None:
    """Raises a 412 if an object does not have the expected version.

    This makes up for stores that may ignore the condition of a request.
    """
    if version and not self.checks_versions:
      entry = self._entry(key)
      if entry is None or entry.version != version:
        raise _requests.Failure(412, 'The object has another version')

  def _range(self, key: str, span: range) -> bytes | None:
    """Downloads a byte range of an object, or returns `None` if it is absent.

    The result is shorter than `span` if the object ends earlier.
    """
    bulk = len(span) in BULK_BYTES
    if bulk and (content := self._bulk_read(key, span)):
      return content
    try:
      content = self._fetch(key, lambda: self._get(key, span))
    except _requests.Failure as failure:
      if failure.status != 416:
        raise
      if span.start:  # A compressed object is short too, and raises here.
        self._range(key, range(1))
      return b''
    if bulk and content and len(content) == len(span):
      self._bulk.pause()
    return content

  def _write(
    self,
    key: str,
    parts: Iterable[_base.Data],
    block_bytes: int,
    version: str | None,
  ) -> bool:
    """Uploads an object with the Python client, in one request or in blocks.

    Returns false if `version` is given and the object has another one.
    """
    attempts = 0

    def commit(request: Callable[[], None]) -> None:
      def counted() -> None:
        nonlocal attempts
        attempts += 1
        request()

      self._check_version(key, version)
      self._retry(counted)

    for _ in range(_MAX_UPLOADS):
      content = _blocks.Content(parts, block_bytes)
      try:
        block = content.take()
        if content.ended:
          commit(functools.partial(self._put, key, block, version))
        else:
          self._upload(key, block, content, version, commit)
        return True
      except _requests.Failure as error:
        failure = error
      if failure.status != 409 or failure.is_transient or not content.in_memory:
        break
    if failure.status in (404, 410, 412):
      # An earlier attempt may have succeeded, with only its reply being lost.
      if attempts > 1 and self._has_content(key, content):
        return True
      if failure.status == 412 and version is not None:
        return False
      self._check_bucket(key)
      if version and not self._entry(key):
        return False  # Amazon says 404 if the object was deleted meanwhile.
    raise failure

  def _upload(
    self,
    key: str,
    first: bytes,
    content: _blocks.Content,
    version: str | None,
    commit: Callable[[Callable[[], None]], None],
  ) -> None:
    """Uploads an object in blocks, and aborts the upload if anything fails.

    `first` is the block that was already taken from `content`. `commit` makes
    the request that completes the upload.
    """
    upload = self._retry(lambda: self._begin(key, version))

    number, block = 0, first

    def sends() -> Iterator[tuple[int, Callable[[], None]]]:
      nonlocal number, block
      while not (content.ended and upload.in_order):
        send = functools.partial(upload.send, number, block)
        yield len(block), functools.partial(self._retry, send)
        if content.ended:
          return
        number, block = number + 1, content.take()

    def finish() -> None:
      try:
        upload.finish(number, block)
      except _requests.Failure as failure:
        # S3 asks for a new upload with a 409. A stream cannot be produced
        # again, so for a stream we can only repeat this request.
        if failure.status == 409:
          failure.is_transient = not content.in_memory
        raise

    try:
      workers = 1 if upload.in_order else PARTS_AT_ONCE
      room = workers * len(first)
      for _ in _threads.ahead(sends(), workers=workers, max_bytes=room):
        pass
      commit(finish)
    except BaseException:
      with contextlib.suppress(_requests.Failure):
        _requests.retry(upload.abort, lambda: 2)
      raise

  def _has_content(self, key: str, content: _blocks.Content) -> bool:
    """Downloads an object, and returns whether it equals what we uploaded."""
    entry = self._entry(key)
    if entry is None or entry.size != content.size:
      return False
    stored = xxhash.xxh3_128()
    for start in range(0, entry.size, BLOCK_BYTES):
      span = range(start, min(start + BLOCK_BYTES, entry.size))
      stored.update(self._range(key, span) or b'')
    return stored.digest() == content.hash.digest()


def _size(parts: Iterable[_base.Data]) -> int:
  return sum(map(len, parts))


def _prefix(key: str) -> str:
  """Returns the prefix of all keys in the folder `key`."""
  return key and key + '/'
