"""Writes arrays as an Orbax tree. No other module imports Orbax.

Each process puts its chunks into a database of its own, in Orbax's layout, and
Orbax describes the tree and merges the databases. Its own array handler would
give no say over the chunks, which is where the checksums go, and takes longer
for each leaf than the disk does.
"""

import asyncio
import collections
from collections.abc import Sequence
import functools
import json
import math
from typing import Any

from etils import epath
from flax import traverse_util
import jax
import numpy as np
import tensorstore as ts

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._formats import zarr

CHUNK_BYTES = 4 << 20
# Small enough that one file is being synced while the next is written.
_FILE_BYTES = 32 << 20


@functools.cache
def orbax() -> Any:
  """Imported at the first save: it takes most of a second."""
  import orbax.checkpoint

  return orbax.checkpoint


def chunk_shape(shard: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
  """A shape that tiles `shard`, within `CHUNK_BYTES` if its sizes allow."""
  chunk = list(shard)
  for axis in range(len(chunk)):
    for factor in range(2, 2048):
      while math.prod(chunk) * itemsize > CHUNK_BYTES:
        if chunk[axis] % factor:
          break
        chunk[axis] //= factor
      else:
        return tuple(chunk)
  return tuple(chunk)


@functools.cache
def _zarr_dtype(dtype: np.dtype) -> tuple[np.dtype, str]:
  """The type to store, which is the raw bits if zarr lacks it, and its code."""
  try:
    spec = {'driver': 'zarr', 'kvstore': 'memory://'}
    probe = ts.open(spec, dtype=dtype, shape=[1], create=True).result()
    return dtype, probe.spec().to_json()['metadata']['dtype']
  except (TypeError, ValueError):
    bits = np.dtype(f'u{dtype.itemsize}')
    return bits, bits.str


def has_dtype(dtype: np.dtype) -> bool:
  return _zarr_dtype(dtype)[0] == dtype


class Writer:
  """One process's database. Leaving the block waits for all of its writes."""

  def __init__(self, folder: epath.Path, process: int, max_pending_bytes: int):
    self._spec = {
      'driver': 'ocdbt',
      'base': _storage.of(folder).tensorstore_spec(
        folder / f'ocdbt.process_{process}'
      ),
      'config': {
        'max_inline_value_bytes': 1024,
        'max_decoded_node_bytes': 100_000_000,
        'manifest_kind': 'single',
      },
      'target_data_file_size': _FILE_BYTES,
      'assume_config': True,
    }
    self._pending: collections.deque[tuple[Any, int]] = collections.deque()
    self._room = max_pending_bytes

  @functools.cached_property
  def _store(self) -> Any:
    context = ts.Context({'cache_pool': {'total_bytes_limit': 100_000_000}})
    return ts.KvStore.open(self._spec, context=context).result()

  def put(
    self,
    name: str,
    shape: tuple[int, ...],
    chunks: tuple[int, ...],
    box: _regions.Region,
    data: np.ndarray,
  ) -> None:
    """Starts to write a box of an array, and gives its chunks' checksums."""
    dtype, code = _zarr_dtype(data.dtype)
    metadata = {
      'zarr_format': 2,
      'shape': shape,
      'chunks': chunks,
      'dtype': code,
      'compressor': None,
      'fill_value': None,
      'filters': None,
      'order': 'C',
      'dimension_separator': '.',
    }
    if not any(s.start for s in box):
      self._track(self._store.write(f'{name}/.zarray', json.dumps(metadata)), 0)
    array = None
    for cell, chunk in _regions.chunks_in(box, chunks):
      part = np.asarray(data[_regions.within(chunk, box)], order='C')
      raw = _leaves.as_bytes(part)
      if raw.size <= 1 << 16 or 'int' in code or code.startswith('float'):
        # Copied as it is. The zarr driver may normalise the padding bits of
        # types narrower than a byte, which would change the checksum.
        key = zarr.chunk_key(name, cell)
        self._track(self._store.write(key, raw.tobytes()), raw.size)
        continue
      if array is None:
        array = ts.open(
          {'driver': 'zarr', 'metadata': metadata},
          kvstore=self._store / f'{name}/',
          open=True,
          assume_metadata=True,
        ).result()
      write = array[chunk].write(
        part.view(dtype), can_reference_source_data_indefinitely=True
      )
      self._track(write.commit, raw.size)

  def _track(self, future: Any, size: int) -> None:
    future.force()
    self._pending.append((future, size))
    self._room -= size
    while self._room < 0:
      oldest, size = self._pending.popleft()
      oldest.result()
      self._room += size

  def __enter__(self) -> 'Writer':
    return self

  def __exit__(self, kind: Any, *_: object) -> None:
    # Wait for all even after a failure, or they would outlive the clean-up.
    errors = [future.exception() for future, _ in self._pending]
    self._pending.clear()
    if kind is None and any(errors):
      raise next(filter(None, errors))


class _Written:
  """Stands for an array whose chunks the `Writer`s supply."""


@functools.cache
def _handler(process: int) -> Any:
  ocp = orbax()

  class WrittenHandler(ocp.type_handlers.NumpyHandler):  # type: ignore[name-defined]
    """Records NumPy arrays, which Orbax restores on any devices or none."""

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> Any:
      return []

    def memory_size(self, values: Any) -> Any:
      return [(0, 0)] * len(values)

  return ocp.PyTreeCheckpointHandler(
    use_compression=False,
    type_handler_registry=ocp.type_handlers.create_type_handler_registry(
      (_Written, WrittenHandler()),
      # Never used, but Orbax warns if there is none.
      (jax.Array, ocp.type_handlers.ArrayHandler(array_metadata_store=None)),
    ),
    multiprocessing_options=ocp.options.MultiprocessingOptions(
      primary_host=process, active_processes={process}
    ),
  )


def describe(
  folder: epath.Path, arrays: Sequence[tuple[str, ...]], process: int
) -> None:
  """Writes Orbax's description of a tree with arrays at these keys."""
  tree = traverse_util.unflatten_dict({keys: _Written() for keys in arrays})
  _handler(process).save(folder, args=orbax().args.PyTreeSave(tree))


def merge(folder: epath.Path) -> None:
  """Joins the processes' databases into the one that readers open."""
  handlers = orbax().type_handlers
  asyncio.run(
    handlers.merge_ocdbt_per_process_files(
      folder,
      handlers.get_ts_context(use_ocdbt=True),
      use_zarr3=False,
      enable_validation=False,
    )
  )
