"""Zarr arrays, in which T5X, Orbax and format 1 all keep their data."""

from collections.abc import Iterator, Sequence
import contextlib
import json
import math
import re
from typing import Any

from etils import epath
import numpy as np
import tensorstore as ts

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._storage import _files

MAX_CHUNK_BYTES = 32 << 30

_DAMAGE = (
  'DATA_LOSS',
  'FAILED_PRECONDITION',
  'INVALID_ARGUMENT',
  'NOT_FOUND',
  'OUT_OF_RANGE',
)
_OUTSIDE_ERROR = re.compile(
  r'OS error|os_error_code|CURL error|curl_code|HTTP response code: (?!404|416)'
)


@contextlib.contextmanager
def damage_told_apart(subject: object) -> Iterator[None]:
  """Raises `DamagedError` where TensorStore found bad bytes, not a bad disk.

  It raises ValueError for everything, and starts the text with a status. The
  same status may stand for either, but it quotes the system's or the server's
  error if there was one.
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
  spec: Any = _storage.of(folder).tensorstore_spec(folder)
  if ocdbt:
    spec = {'driver': 'ocdbt', 'base': spec, 'cache_pool': 'cache_pool#index'}
  # The cache holds the database's index, which every read goes through.
  context = ts.Context({'cache_pool#index': {'total_bytes_limit': 1 << 28}})
  return ts.KvStore.open(spec, context=context).result()


def chunk_key(name: str, cell: Sequence[int], separator: str = '.') -> str:
  return f'{name}/{separator.join(map(str, cell)) or 0}'


class Arrays:
  """The zarr arrays in a folder that another library wrote."""

  def __init__(
    self, folder: epath.Path, *, zarr3: bool = False, sparse: bool = False
  ):
    """Opens the folder.

    Args:
      folder: Holds a subfolder for each array, or one OCDBT database.
      zarr3: Whether the arrays are of version 3.
      sparse: Whether the writer left out chunks that hold only zeros.
    """
    self._folder = folder
    self._zarr3, self._sparse = zarr3, sparse
    self._ocdbt = _files.is_file(folder / 'manifest.ocdbt')
    if self._ocdbt:
      _files.check_links(folder, folder)
    self._store = open_store(folder, ocdbt=self._ocdbt)

  def _checked(self, name: str) -> str:
    if not self._ocdbt:  # In a database, a name is only a key.
      name = _files.check_name(name, self._folder)
      _files.check_links(self._folder / name, self._folder)
    return name

  def _header(self, name: str) -> tuple[str, Any]:
    key = f'{name}/{"zarr.json" if self._zarr3 else ".zarray"}'
    return key, self._store.read(key)

  def _parse(self, key: str, future: Any) -> dict[str, Any]:
    found = future.result()
    if found.state == 'missing':
      raise _errors.DamagedError(
        f'{self._folder / key} is missing. Copy the checkpoint again, with its '
        'hidden files.'
      )
    with _errors.parsing(self._folder / key):
      header = json.loads(found.value)
      header['dtype'] = np.dtype(
        header['data_type' if self._zarr3 else 'dtype']
      )
      if self._zarr3:
        header['chunks'] = header['chunk_grid']['configuration']['chunk_shape']
      size = math.prod(map(int, header['chunks'])) * header['dtype'].itemsize
      if not 0 < size <= MAX_CHUNK_BYTES:
        raise ValueError(f'it claims chunks of {size:,} bytes')
      return {**header, 'shape': tuple(header['shape'])}

  def describe(self, names: Sequence[str]) -> list[tuple[Any, np.dtype]]:
    """The shape and the dtype of each array."""
    with damage_told_apart(self._folder):
      pending = [self._header(self._checked(name)) for name in names]
      headers = [self._parse(*each) for each in pending]
    return [(header['shape'], header['dtype']) for header in headers]

  def read(
    self, name: str, leaf: _leaves.Leaf, region: _regions.Region
  ) -> np.ndarray:
    """A region of an array that has to agree with `leaf`."""
    with damage_told_apart(self._folder):
      return self._read(name, leaf, region)

  def _read(
    self, name: str, leaf: _leaves.Leaf, region: _regions.Region
  ) -> np.ndarray:
    name = self._checked(name)
    key, future = self._header(name)
    header = self._parse(key, future)
    dtype = header['dtype'].newbyteorder('=')
    # Version 2 of T5X's format declared bfloat16 as uint16.
    relabelled = (dtype.name, leaf.dtype.name) == ('uint16', 'bfloat16')
    if header['shape'] != leaf.shape or not (dtype == leaf.dtype or relabelled):
      raise _errors.DamagedError(
        f'{self._folder / key} says {dtype} {header["shape"]}, but the index '
        f'says {leaf.dtype} {leaf.shape}. The checkpoint is damaged.'
      )
    if not self._sparse:
      self._check_chunks(name, header, region)
    spec = {
      'driver': 'zarr3' if self._zarr3 else 'zarr',
      'fill_missing_data_reads': self._sparse,
    }
    array = ts.open(spec, kvstore=self._store / f'{name}/', read=True).result()
    return np.asarray(array[region].read().result()).view(leaf.dtype)

  def _check_chunks(
    self, name: str, header: dict[str, Any], region: _regions.Region
  ) -> None:
    """Finds a missing chunk before memory is set aside for the array."""
    listing = (self._store / f'{name}/').list().result()
    present = {f'{name}/{key.decode()}' for key in listing}
    for cell, _ in _regions.chunks_in(region, header['chunks']):
      if self._zarr3:
        key = '/'.join([name, 'c', *map(str, cell)])
      else:
        key = chunk_key(name, cell, header.get('dimension_separator', '.'))
      if key not in present:
        raise _errors.DamagedError(
          f'The chunk {self._folder / key} is missing. Copy the checkpoint '
          'again.'
        )
