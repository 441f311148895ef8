"""Reads NumPy's `.npz` files: zip archives with one `.npy` file for each array.

`numpy.load` needs a local file, and reads whole arrays. Here `zipfile` and
NumPy only parse the headers, and the data is read a region at a time.
"""

import functools
import io
import itertools
import struct
import threading
import tokenize
from typing import Any, NamedTuple
import zipfile
import zlib

import numpy as np

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import flat_file
from trainstate.checkpoints._formats import safetensors
from trainstate.checkpoints._formats import unsupported

MAX_ARRAYS = 100_000
MAX_DIRECTORY_BYTES = 16 << 20
# A file may unpack to this many bytes, or to `MAX_RATIO` times its own size.
MAX_UNPACKED_BYTES, MAX_RATIO = 2 << 30, 100

# Compressed data is inflated in blocks of this size.
_BLOCK_BYTES = 4 << 20
# NumPy refuses an array's header that is longer than 10,000 bytes.
_HEADER_BYTES = 12 << 10
# A member's signature, and the lengths of its name and of its extra fields.
_LOCAL_HEADER = struct.Struct('<4s22xHH')
_MEMBER, _DIRECTORY_ENTRY, _EMPTY_ARCHIVE = b'PK\3\4', b'PK\1\2', b'PK\5\6'


def looks_like(file: flat_file.File) -> bool:
  is_zip = file.head.startswith((_MEMBER, _EMPTY_ARCHIVE))
  return is_zip and not safetensors.has_its_start(file.head)


class _Stream(io.RawIOBase):
  """Presents a stored file as a Python file object, as `zipfile` needs."""

  def __init__(self, file: flat_file.File, position: int = 0):
    self._file, self._position = file, position

  def readable(self) -> bool:
    return True

  def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
    origin = (0, self._position, self._file.entry.size)[whence]
    if origin + offset < 0:
      raise OSError('Cannot seek to before the start of the file.')
    self._position = origin + offset
    return self._position

  def read(self, size: int = -1) -> bytes:
    size = self._file.entry.size - self._position if size < 0 else size
    if size > MAX_DIRECTORY_BYTES:
      limit = f'{MAX_DIRECTORY_BYTES >> 20} MiB'
      raise _too_large(self._file, f'its list of arrays takes over {limit}')
    # `zipfile` would report the `OSError` of a failing disk as a damaged file.
    with _errors.translated('read', self._file.path):
      data = self._file.read(self._position, size)
    self._position += len(data)
    return data

  def readinto(self, buffer: Any) -> int:
    data = self.read(len(buffer))
    buffer[: len(data)] = data
    return len(data)


class _Inflater:
  """Reads any range of a compressed member, in bounded memory.

  A compressed stream can only be read from its start. So the decompressor's
  state is kept at the start of each block, and a later read resumes from there.
  """

  def __init__(self, file: flat_file.File, info: zipfile.ZipInfo, start: int):
    self._file, self._info = file, info
    self._end = start + info.compress_size
    self._last = (info.file_size - 1) // _BLOCK_BYTES
    # For each block: the offset in the file, the state, and the CRC so far.
    self._marks: list[tuple[int, Any, int]] = [(start, None, 0)]
    self._lock = threading.Lock()

  def read(self, start: int, stop: int) -> np.ndarray:
    """Returns a range of the member's decompressed bytes."""
    result = np.empty(stop - start, np.uint8)
    wanted = (slice(start, stop),)
    for (number,), held in _regions.chunks_in(wanted, [_BLOCK_BYTES]):
      common = _regions.overlap(held, wanted)
      data = np.frombuffer(self._block(number), np.uint8)
      part = data[_regions.within(common, held)]
      result[_regions.within(common, wanted)] = part
    return result

  def check(self) -> None:
    """Decompresses the rest of the member, to verify its CRC."""
    if len(self._marks) <= self._last + 1:
      self._block(self._last)

  def _block(self, number: int) -> bytes:
    """Returns one decompressed block, after any earlier ones not yet seen."""
    with self._lock:
      while len(self._marks) <= number:
        self._inflate(len(self._marks) - 1)
      return self._inflate(number)

  def _inflate(self, number: int) -> bytes:
    """Decompresses one block, starting from the state saved for it."""
    offset, state, crc = self._marks[number]
    state = state.copy() if state else zlib.decompressobj(-zlib.MAX_WBITS)
    size = min(_BLOCK_BYTES, self._info.file_size - number * _BLOCK_BYTES)
    ahead = max(1, min(self._end - offset, _BLOCK_BYTES))
    stream = io.BufferedReader(_Stream(self._file, offset), ahead)
    data = bytearray()
    while len(data) < size:
      # The state keeps the input that it has not used, so it is fed little.
      piece = stream.read(min(16 << 10, self._end - offset))
      more = _decompress(state, piece, size - len(data))
      if not more and (state.eof or not piece):
        raise ValueError(f'the data of {self._info.filename!r:.200} ends early')
      data += more
      offset += len(piece) - len(state.unconsumed_tail)
    crc = zlib.crc32(data, crc)
    if number == self._last:
      _check_crc(self._info, crc)
    if len(self._marks) == number + 1:
      self._marks.append((offset, state if number < self._last else None, crc))
    return bytes(data)


class _Member(NamedTuple):
  """One array of the archive.

  Attributes:
    info: Its entry in the archive's directory.
    start: The offset in the archive of its `.npy` file.
    skip: The length of that file's header.
    shape: The array's shape.
    is_fortran: Whether its axes are stored in reverse order.
    dtype: Its dtype, in the stored byte order.
  """

  info: zipfile.ZipInfo
  start: int
  skip: int
  shape: tuple[int, ...]
  is_fortran: bool
  dtype: np.dtype

  def stored(self, sides: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns a shape or a region with its axes in the file's order."""
    return sides[::-1] if self.is_fortran else sides


class NpzSource(_source.Source):
  """An open `.npz` file. A `/` in an array's name nests it."""

  format = 'npz'

  def __init__(self, file: flat_file.File):
    super().__init__(file.path)
    self._file = file
    self._members: dict[str, _Member] = {}
    self._inflaters: dict[str, _Inflater] = {}
    with _errors.parsing(file.path):
      infos = _directory(file)
      members = _threads.map(
        functools.partial(_member, file),
        infos.values(),
        _storage.of(file.path).concurrency,
      )
      for member, keys in zip(members, safetensors.keys_of(infos).values()):
        path = self.add(self._leaf(keys, member))
        self._members[path] = member
        if member.info.compress_type == zipfile.ZIP_DEFLATED:
          self._inflaters[path] = _Inflater(file, member.info, member.start)

  def _leaf(self, keys: tuple[str, ...], member: _Member) -> _leaves.Leaf:
    """Returns a member's `Leaf`, after checking its dtype and its size."""
    name, dtype = member.info.filename, member.dtype
    if dtype.hasobject:
      raise _errors.CheckpointError(
        f'{name!r:.200} in {self.path} is an array of Python objects: a '
        'pickle, which is never loaded because it can run code. If you trust '
        'the file, open it with `numpy.load(file, allow_pickle=True)`, and '
        'give its arrays of numbers to `checkpoints.save`.'
      )
    # An array of text is listed, so that a restore can leave it out.
    containers = ('dict',) * len(keys)
    listed = dtype if _is_readable(dtype) else np.dtype(np.uint8)
    leaf = _leaves.array_leaf(keys, containers, member.shape, listed, self.path)
    if not _is_readable(dtype):
      leaf = _leaves.Leaf(keys, containers, 'array', leaf.shape, dtype)
    if member.skip + leaf.nbytes != member.info.file_size:
      raise ValueError(f'the size of {name!r:.200} does not fit its shape')
    return leaf

  def _array(self, member: _Member) -> flat_file.Array:
    """Returns a reader for the data of an uncompressed member."""
    span = member.start + member.skip, member.info.file_size - member.skip
    shape = member.stored(member.shape)
    return flat_file.Array(self._file, [span], shape, member.dtype)

  def cost(self, path: str, region: _regions.Region) -> int:
    member = self._members[path]
    if path in self._inflaters:
      return member.info.compress_size
    return self._array(member).cost(member.stored(region))

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    member = self._members[path]
    if not _is_readable(member.dtype):
      raise _errors.CheckpointError(
        f'`{path}` in {self.path} has the dtype {member.dtype}, which is not '
        'a type of numbers. Leave it out, with `select` or `allow_unused`. If '
        'it held 8-bit floats, whose type NumPy does not record, save it again '
        'with `checkpoints.save`.'
      )
    with _errors.parsing(self.path):
      if path in self._inflaters:
        data = self._inflated(path, member.stored(region))
      else:
        data = self._array(member).read(member.stored(region))
        if data.size == np.prod(member.shape):
          header = zlib.crc32(self._file.read(member.start, member.skip))
          crc = zlib.crc32(_leaves.as_bytes(data).data, header)
          _check_crc(member.info, crc)
    data = data.astype(self.entries[path].dtype, copy=False)
    return data.T if member.is_fortran else data

  def _inflated(self, path: str, region: _regions.Region) -> np.ndarray:
    """Reads a region of a compressed array, a few rows at a time."""
    member, inflater = self._members[path], self._inflaters[path]
    result = np.empty(_regions.extent(region), member.dtype)
    length, *inner = member.stored(member.shape) or (1,)
    rows, *rest = region or (slice(0, 1),)
    row_bytes = (member.info.file_size - member.skip) // length
    step = max(1, 8 * _BLOCK_BYTES // row_bytes)
    for first in range(rows.start, rows.stop, step):
      ends = first, min(first + step, rows.stop)
      data = inflater.read(*[member.skip + n * row_bytes for n in ends])
      part = data.view(member.dtype).reshape(-1, *inner)[:, *rest]
      np.atleast_1d(result)[first - rows.start :][: len(part)] = part
    inflater.check()
    return result


def _directory(file: flat_file.File) -> dict[str, zipfile.ZipInfo]:
  """Reads and checks the zip directory, and returns its members by name."""
  try:
    with zipfile.ZipFile(_Stream(file)) as archive:
      # macOS adds a folder of file attributes to the archives that it makes.
      infos = [
        info
        for info in archive.infolist()
        if not info.filename.endswith('/') and '__MACOSX/' not in info.filename
      ]
  except (zipfile.BadZipFile, NotImplementedError, OSError) as error:
    raise ValueError(f'its zip directory cannot be read: {error}') from None
  # `zipfile` does not notice if a wrong length swallows the next entry.
  if any(_DIRECTORY_ENTRY in info.comment for info in infos):
    raise ValueError('its zip directory has lost an entry')
  unsupported.check_archive(file.path, [info.filename for info in infos])
  if len(infos) > MAX_ARRAYS:
    raise _too_large(file, f'it has over {MAX_ARRAYS:,} arrays')
  total = sum(info.file_size for info in infos)
  if total > max(MAX_UNPACKED_BYTES, MAX_RATIO * file.entry.size):
    raise _too_large(
      file,
      f'it unpacks to {total:,} bytes, which is over '
      f'{MAX_UNPACKED_BYTES >> 30} GiB and {MAX_RATIO} times its own size',
    )
  ordered = sorted(infos, key=lambda info: info.header_offset)
  for info, following in itertools.pairwise(ordered):
    if info.header_offset + info.compress_size >= following.header_offset:
      raise ValueError(f'{info.filename!r:.200} overlaps the next array')
  by_name: dict[str, zipfile.ZipInfo] = {}
  for info in infos:
    name = info.filename.removesuffix('.npy')
    if by_name.setdefault(name, info) is not info:
      raise ValueError(f'the name {name!r:.200} occurs twice')
  return by_name


def _member(file: flat_file.File, info: zipfile.ZipInfo) -> _Member:
  """Reads and checks the zip header and the `.npy` header of one array."""
  name = f'{info.filename!r:.200}'
  is_plain = info.compress_type == zipfile.ZIP_STORED
  is_encrypted = info.flag_bits & 1
  if is_encrypted or not (
    is_plain or info.compress_type == zipfile.ZIP_DEFLATED
  ):
    raise _errors.CheckpointError(
      f'{name} in {file.path} is encrypted, or compressed in a way that NumPy '
      'does not use. Unpack the archive, and save it again with `numpy.savez`.'
    )
  if not 0 <= info.header_offset <= file.entry.size - _LOCAL_HEADER.size:
    raise ValueError(f'{name} is outside the file')
  stream = io.BufferedReader(_Stream(file, info.header_offset), 16 << 10)
  signature, *lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
  own_name = stream.read(sum(lengths))[: lengths[0]]
  start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
  encoding = 'utf-8' if info.flag_bits & 0x800 else 'cp437'
  if (
    (signature, own_name.decode(encoding)) != (_MEMBER, info.orig_filename)
    or start + info.compress_size > file.entry.size
    or (is_plain and info.compress_size != info.file_size)
  ):
    raise ValueError(f'{name} is not as the zip directory describes it')
  head = stream.read(min(_HEADER_BYTES, info.compress_size))
  if not is_plain:
    state = zlib.decompressobj(-zlib.MAX_WBITS)
    head = _decompress(state, head, _HEADER_BYTES)
  return _Member(info, start, *_npy_header(head))


def _npy_header(head: bytes) -> tuple[int, tuple[int, ...], bool, np.dtype]:
  """Parses a `.npy` header into its length, shape, Fortran flag and dtype."""
  stream, npy = io.BytesIO(head), np.lib.format
  is_old = npy.read_magic(stream) == (1, 0)
  parse = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
  try:
    shape, is_fortran, dtype = parse(stream)
  except (SyntaxError, tokenize.TokenError, MemoryError) as error:
    raise ValueError(f'the header of an array is malformed: {error}') from None
  # NumPy writes bfloat16, which it does not know, as two untyped bytes.
  if dtype == np.dtype('V2'):
    dtype = np.dtype('bfloat16')
  return stream.tell(), shape, is_fortran, dtype


def _is_readable(dtype: np.dtype) -> bool:
  return dtype.kind in 'biufc' or dtype == np.dtype('bfloat16')


def _decompress(state: Any, data: bytes, limit: int) -> bytes:
  """Decompresses up to `limit` bytes, and raises `ValueError` for bad data."""
  try:
    return state.decompress(data, limit)
  except zlib.error as error:
    raise ValueError(str(error)) from None


def _check_crc(info: zipfile.ZipInfo, crc: int) -> None:
  if crc != info.CRC:
    raise ValueError(f'the CRC of {info.filename!r:.200} does not match')


def _too_large(file: flat_file.File, why: str) -> _errors.CheckpointError:
  """Returns the error for an archive that exceeds one of the limits."""
  return _errors.CheckpointError(
    f'{file.path} is over the limits for an .npz file: {why}. If you trust it, '
    'read it with `numpy.load`, and give its arrays to `checkpoints.save`.'
  )
