"""Reads zarr arrays, in which T5X, Orbax and format 1 keep their data."""

from collections.abc import Iterator, Sequence
import contextlib
import dataclasses
import functools
import json
import math
import re
import threading
from typing import Any

from etils import epath
import numpy as np
import tensorstore as ts

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _json
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _reading
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._formats import ocdbt
from trainstate.checkpoints._storage import _files

MAX_CHUNK_BYTES = 32 << 30
#: The most chunks in a sparse array. Its chunks need not exist, so a missing
#: one cannot reveal a false shape.
MAX_SPARSE_CHUNKS = 1 << 20

_LARGE_CHUNK_BYTES = 64 << 20
# No codec does better: zstd keeps 128 KiB of one value in 4 bytes.
_BEST_COMPRESSION = 1 << 16

_DAMAGE = (
  'DATA_LOSS',
  'FAILED_PRECONDITION',
  'INVALID_ARGUMENT',
  'NOT_FOUND',
  'OUT_OF_RANGE',
)
_OUTSIDE_ERROR = re.compile(
  r'OS error|os_error_code|CURL error|curl_code|'
  r"(HTTP response code: |http_response_code=')(?!404|416)"
)


@contextlib.contextmanager
def errors_classified(subject: object) -> Iterator[None]:
  """Turns TensorStore's errors into `DamagedError` or `OSError`, by cause.

  TensorStore raises `ValueError` for everything, and starts the text with a
  status. The same status may mean bad data or failing storage, but in the
  second case the text quotes the system's or the server's error.
  """
  try:
    yield
  except _errors.CheckpointError:
    raise
  except ValueError as error:
    text = str(error)
    if not text.startswith(_DAMAGE) or _OUTSIDE_ERROR.search(text):
      raise OSError(_errors.reason(error)) from error
    raise _errors.DamagedError(
      f'{subject} is damaged ({_errors.reason(error)}). Use another step, or '
      'copy the checkpoint again.'
    ) from error


def open_store(folder: epath.Path, *, ocdbt: bool) -> Any:
  """Opens a folder, or the OCDBT database in it, as a key-value store."""
  spec: Any = _storage.of(folder).tensorstore_spec(folder)
  if ocdbt:
    spec = {'driver': 'ocdbt', 'base': spec, 'cache_pool': 'cache_pool#index'}
  # The cache holds the database's index, which every read goes through.
  context = ts.Context({'cache_pool#index': {'total_bytes_limit': 1 << 28}})
  return ts.KvStore.open(spec, context=context).result()


def read_value(store: ts.KvStore, key: str, **options: Any) -> bytes | None:
  """Returns what is stored under a key, or `None` if nothing is.

  TensorStore takes a reply of 304 or 412 to mean "unchanged" and reports no
  error. If that reply was for a database's manifest, every key seems missing.
  """
  found = [store.read(key, **options).result()]
  if found[0].state == 'missing':
    if store.base is not None:
      found.append(store.base.read(ocdbt.MANIFEST).result())
    found.append(store.read(key, **options).result())
  if any(result.state == 'unspecified' for result in found):
    raise OSError(
      f'The server did not send {key}, and gave no reason. Check the endpoint '
      'and any proxy, or try again later.'
    )
  return found[-1].value if found[-1].state == 'value' else None


def chunk_key(name: str, cell: Sequence[int], separator: str = '.') -> str:
  """Returns the key under which zarr 2 stores the chunk at a grid index."""
  return f'{name}/{separator.join(map(str, cell)) or 0}'


@functools.lru_cache(1024)
def header(
  shape: tuple[int, ...], chunk: tuple[int, ...], dtype: np.dtype
) -> bytes:
  """Returns the `.zarray` file for an array with uncompressed chunks."""
  size = dtype.itemsize
  document = {
    'zarr_format': 2,
    'shape': shape,
    'chunks': chunk,
    # A type that zarr lacks is declared as its raw bits.
    'dtype': dtype_code(dtype) or (f'<u{size}' if size <= 8 else f'|V{size}'),
    'compressor': None,
    'fill_value': None,
    'filters': None,
    'order': 'C',
    'dimension_separator': '.',
  }
  return json.dumps(document).encode()


@functools.cache
def dtype_code(dtype: np.dtype) -> str | None:
  """Returns zarr's name for a dtype, or `None` if zarr does not support it."""
  try:
    spec = {'driver': 'zarr', 'kvstore': 'memory://'}
    probe = ts.open(spec, dtype=dtype, shape=[1], create=True).result()
    return probe.spec().to_json()['metadata']['dtype']
  except (TypeError, ValueError):
    return None


@dataclasses.dataclass(frozen=True)
class _Array:
  """An open array.

  Attributes:
    store: Reads and decodes it.
    chunks: The shape of what is stored under one key.
    units: The shape of what is decoded at once, which may be less.
    separator: What joins the numbers in the key of a chunk.
    is_plain: Whether its chunks are stored without compression.
  """

  store: ts.TensorStore
  chunks: tuple[int, ...]
  units: tuple[int, ...]
  separator: str
  is_plain: bool

  @property
  def dtype(self) -> np.dtype:
    return self.store.dtype.numpy_dtype

  @property
  def unit_bytes(self) -> int:
    return math.prod(self.units) * self.dtype.itemsize


class Arrays:
  """The zarr arrays in a folder that another library wrote."""

  def __init__(
    self,
    folder: epath.Path,
    names: Sequence[str],
    *,
    ocdbt: bool = False,
    zarr3: bool = False,
    sparse: bool = False,
  ):
    """Records the arrays' names. Each header is read when it is first needed.

    Args:
      folder: Holds a subfolder for each array, or one OCDBT database.
      names: The arrays.
      ocdbt: Whether there is a database.
      zarr3: Whether the arrays are of version 3.
      sparse: Whether the writer left out chunks that hold only zeros.
    """
    self._folder, self._names = folder, names
    self._ocdbt, self._zarr3, self._sparse = ocdbt, zarr3, sparse
    self._header_file = 'zarr.json' if zarr3 else '.zarray'
    self._headers: dict[str, ts.Future] = {}
    self._arrays: dict[str, _Array] = {}
    self._lock = threading.Lock()

  @functools.cached_property
  def _store(self) -> ts.KvStore:
    if self._ocdbt:
      _files.check_links(self._folder, self._folder)
    return open_store(self._folder, ocdbt=self._ocdbt)

  def _request_headers(self, names: Sequence[str]) -> None:
    """Starts reading the headers of these arrays, unless it has already."""
    with self._lock:
      for name in names:
        if name not in self._headers:
          if not self._ocdbt:  # In a database, a name is only a key.
            _files.check_name(name, self._folder)
            _files.check_links(self._folder / name, self._folder)
            # This raises for a name that TensorStore cannot reach.
            _storage.of(self._folder).tensorstore_spec(self._folder / name)
          key = f'{name}/{self._header_file}'
          self._headers[name] = self._store.read(key)

  def _array(self, name: str) -> _Array:
    """Returns the named array, which is opened on first use."""
    if name not in self._arrays:
      if name not in self._headers:
        # In a bucket, all of them together take as long as one does.
        remote = _storage.of(self._folder).concurrency > 1
        self._request_headers(self._names if remote else [name])
      self._arrays[name] = self._open(name, self._headers[name].result())
    return self._arrays[name]

  def _open(self, name: str, found: ts.KvStore.ReadResult) -> _Array:
    """Checks an array's header, and opens the array with TensorStore."""
    file = self._folder / name / self._header_file
    content = found.value or read_value(self._store, f'{name}/{file.name}')
    if content is None:
      raise _errors.DamagedError(
        f'{file} is missing. Copy the checkpoint again, with its hidden files.'
      )
    with _errors.parsing(file):
      document = _json.loads(content)
      if self._zarr3:
        chunks = document['chunk_grid']['configuration']['chunk_shape']
        encoding = document['chunk_key_encoding'].get('configuration', {})
        separator, is_plain = encoding.get('separator', '/'), False
      else:
        chunks, is_plain = document['chunks'], not document['compressor']
        separator = document.get('dimension_separator', '.')
      if not 0 < math.prod(map(int, chunks)) <= MAX_CHUNK_BYTES:
        raise ValueError(f'it claims chunks of the shape {chunks!r:.80}')
    spec = {
      'driver': 'zarr3' if self._zarr3 else 'zarr',
      'metadata': document,
      'fill_missing_data_reads': self._sparse,
    }
    try:
      store = ts.open(
        spec,
        kvstore=self._store / f'{name}/',
        open=True,
        read=True,
        assume_metadata=True,
      ).result()
    except ValueError as error:  # It read nothing, so the header is the cause.
      raise _errors.CheckpointError(
        f'TensorStore cannot interpret {file} ({_errors.reason(error):.300}). '
        'Upgrade it, or write the checkpoint again with other codecs.'
      ) from error
    units = [n or 1 for n in store.chunk_layout.read_chunk.shape or ()]
    return _Array(store, tuple(chunks), tuple(units), separator, is_plain)

  def describe(self) -> list[tuple[tuple[int, ...], np.dtype]]:
    """Returns the shape and the dtype of each array."""
    with errors_classified(self._folder):
      self._request_headers(self._names)
      arrays = [self._array(name) for name in self._names]
    return [(array.store.shape, array.dtype) for array in arrays]

  def cost(self, name: str, region: _regions.Region) -> int:
    """Returns the decoded size of the chunks that `read` would fetch."""
    with (
      _errors.translated('read', self._folder / name),
      errors_classified(self._folder),
    ):
      array = self._array(name)
    return _regions.size(_regions.cells(region, array.units)) * array.unit_bytes

  def read(
    self, name: str, leaf: _leaves.Leaf, region: _regions.Region
  ) -> np.ndarray:
    """Reads a region, if the array has the shape and dtype of `leaf`."""
    with errors_classified(self._folder / name):
      array = self._array(name)
      shape, dtype = array.store.shape, array.dtype
      # Version 2 of T5X's format declared bfloat16 as uint16.
      relabelled = (dtype.name, leaf.dtype.name) == ('uint16', 'bfloat16')
      if shape != leaf.shape or not (dtype == leaf.dtype or relabelled):
        raise _errors.DamagedError(
          f'{self._folder / name / self._header_file} says {dtype} {shape}, '
          f'but the index says {leaf.dtype} {leaf.shape}. The checkpoint is '
          'damaged.'
        )
      self._check_claims(name, array, region)
      result = _reading.assemble(
        region,
        dtype,
        _regions.chunks_in(region, array.chunks),
        functools.partial(self._read_chunk, name, array),
        _storage.of(self._folder).concurrency,
      )
    return result.view(leaf.dtype)

  def _key(self, name: str, array: _Array, cell: Sequence[int]) -> str:
    """Returns the key under which one chunk of an array is stored."""
    if self._zarr3:
      return f'{name}/' + array.separator.join(['c', *map(str, cell)])
    return chunk_key(name, cell, array.separator)

  def _check_claims(
    self, name: str, array: _Array, region: _regions.Region
  ) -> None:
    """Raises if a header claims chunks that are too many or too large.

    TensorStore aborts the process if it runs out of memory. So this checks that
    a large chunk really exists, and that its memory can be allocated.
    """
    count = _regions.size(_regions.cells(region, array.units))
    if self._sparse and count > MAX_SPARSE_CHUNKS:
      raise _errors.CheckpointError(
        f'{self._folder / name} has over {MAX_SPARSE_CHUNKS:,} chunks, which '
        'is the limit. Write it again with larger chunks.'
      )
    if array.unit_bytes <= _LARGE_CHUNK_BYTES:
      return
    least = array.unit_bytes // (1 if array.is_plain else _BEST_COMPRESSION)
    cell, _ = next(_regions.chunks_in(region, array.chunks))
    key = self._key(name, array, cell)
    # This fails if the chunk is too short to hold what the header claims.
    last = read_value(self._store, key, byte_range=slice(least - 1, least))
    if last is None and not self._sparse:
      raise _files.missing(self._folder / key)
    np.empty(
      array.unit_bytes + _regions.size(region) * array.dtype.itemsize, 'B'
    )

  def _read_chunk(
    self,
    name: str,
    array: _Array,
    cell: tuple[int, ...],
    chunk: _regions.Region,
    needed: _regions.Region,
    out: np.ndarray,
  ) -> None:
    """Reads the `needed` part of one chunk into `out`."""
    target = ts.array(out, copy=False, write=True)
    error = str((copy := target.write(array.store[needed])).exception())
    absent = error.startswith('NOT_FOUND') and not _OUTSIDE_ERROR.search(error)
    if not absent:
      copy.result()
    # A chunk that the server did not send is reported as absent, or as zeros.
    if absent or (self._sparse and not out.any()):
      key = self._key(name, array, cell)
      if read_value(self._store, key, byte_range=slice(0, 1)) is not None:
        target.write(array.store[needed]).result()
      elif absent:
        raise _files.missing(self._folder / key)
