"""Zarr arrays, in which T5X, Orbax and format 1 all keep their data."""

from collections.abc import Iterator, Sequence
import json
import math
import os
from typing import Any

from etils import epath
import numpy as np
import tensorstore as ts

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._storage import _files

MAX_CHUNK_BYTES = 32 << 30


def kvstore_spec(folder: epath.Path) -> dict[str, str]:
  if _files.is_local(folder):
    return {'driver': 'file', 'path': f'{os.fspath(folder)}/'}
  scheme, _, rest = os.fspath(folder).partition('://')
  bucket, _, path = rest.partition('/')
  driver = 'gcs' if scheme == 'gs' else scheme
  return {'driver': driver, 'bucket': bucket, 'path': f'{path}/'}


def open_store(folder: epath.Path, *, ocdbt: bool) -> Any:
  spec: Any = kvstore_spec(folder)
  if ocdbt:
    spec = {'driver': 'ocdbt', 'base': spec, 'cache_pool': 'cache_pool#index'}
  # The cache holds the database's index, which every read goes through.
  context = ts.Context({'cache_pool#index': {'total_bytes_limit': 1 << 28}})
  return ts.KvStore.open(spec, context=context).result()


def chunk_key(name: str, cell: Sequence[int], separator: str = '.') -> str:
  return f'{name}/{separator.join(map(str, cell)) or 0}'


def chunks_in(
  region: _regions.Region, chunks: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], _regions.Region]]:
  """The grid position and the box of each chunk that `region` touches."""
  spans = [range(s.start // n, -(-s.stop // n)) for s, n in zip(region, chunks)]
  # Not `itertools.product`, which would first list the spans of a false header.
  for number in range(math.prod(map(len, spans))):
    backwards = []
    for span in reversed(spans):
      number, position = divmod(number, len(span))
      backwards.append(span[position])
    cell = tuple(reversed(backwards))
    yield cell, tuple([slice(i * n, (i + 1) * n) for i, n in zip(cell, chunks)])


def chunk_number(
  cell: Sequence[int], shape: Sequence[int], chunks: Sequence[int]
) -> int:
  number = 0
  for i, size, n in zip(cell, shape, chunks):
    number = number * (size // n) + i
  return number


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
    self._ocdbt = (folder / 'manifest.ocdbt').exists()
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
    pending = [self._header(self._checked(name)) for name in names]
    headers = [self._parse(*each) for each in pending]
    return [(header['shape'], header['dtype']) for header in headers]

  def read(
    self, name: str, leaf: _leaves.Leaf, region: _regions.Region
  ) -> np.ndarray:
    """A box of an array that has to agree with `leaf`."""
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
    for cell, _ in chunks_in(region, header['chunks']):
      if self._zarr3:
        key = '/'.join([name, 'c', *map(str, cell)])
      else:
        key = chunk_key(name, cell, header.get('dimension_separator', '.'))
      if key not in present:
        raise _errors.DamagedError(
          f'The chunk {self._folder / key} is missing. Copy the checkpoint '
          'again.'
        )
