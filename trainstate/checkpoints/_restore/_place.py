"""Reads planned arrays, each process its own part, and puts them on devices."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
import concurrent.futures
import functools
import math
from typing import Any

import jax
import numpy as np

from trainstate import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._restore import _targets

_AHEAD_BYTES = 128 << 20
_THREAD_BYTES = 1 << 20
_THREADS = 8


class Job:
  """One value to read, and the form that it should take."""

  def __init__(self, feed: _feeds.Feed, leaf: _leaves.Leaf, like: Any):
    self.feed, self._leaf, self._like = feed, leaf, like
    self._sharding = (
      _targets.sharding_of(like) if leaf.kind in ('array', 'key') else None
    )
    self._shape = feed.leaf.data_shape
    self._boxes: dict[Any, _regions.Region] = {}
    self._regions = [_regions.entire(self._shape)]
    if self._sharding is not None:
      self._boxes, self._regions = _local_parts(
        self._sharding, leaf.shape, self._shape
      )
    count = sum(math.prod(_regions.extent(box)) for box in self._regions)
    self.nbytes = count * feed.leaf.data_dtype.itemsize

  def read(self, source: _source.Source) -> list[np.ndarray]:
    return [self.feed.read(source, box, self._initial) for box in self._regions]

  def _initial(self, region: _regions.Region) -> np.ndarray:
    like = self._like
    if not isinstance(like, jax.Array):
      return like[region]
    result = np.empty(_regions.extent(region), like.dtype)
    for shard in like.addressable_shards:
      box = _regions.bounded(shard.index, like.shape)
      if 0 not in _regions.extent(common := _regions.overlap(box, region)):
        part = np.asarray(shard.data)[_regions.within(common, box)]
        result[_regions.within(common, region)] = part
    return result

  def finish(self, arrays: list[np.ndarray]) -> Any:
    kind, stored = self._leaf.kind, self.feed.leaf
    if kind == 'python':
      return stored.value if stored.kind == 'python' else arrays[0].item()
    if kind == 'numpy_scalar':
      return arrays[0][()]
    # Without x64, JAX would narrow 64-bit numbers in silence.
    dtype = stored.data_dtype
    if kind == 'numpy' or jax.dtypes.canonicalize_dtype(dtype) != dtype:
      if self._sharding is not None:
        raise _errors.CheckpointError(
          f'`{self.feed.paths[0]}` is {dtype}, which JAX holds only with '
          '`jax_enable_x64`. Turn that on, or give the target a NumPy array.'
        )
      return owned(arrays[0])
    if self._sharding is None:
      result = _put(arrays[0], None)
    else:
      result = self._assemble(arrays)
    if kind == 'key':
      return jax.random.wrap_key_data(result, dtype=self._leaf.dtype)
    return _weakly_typed(result) if stored.weak else result

  def _assemble(self, arrays: list[np.ndarray]) -> jax.Array:
    sharding: Any = self._sharding
    shards = []
    if len(sharding.device_set) == 1 and self._boxes:
      return _put(arrays[0], sharding)
    for device, box in self._boxes.items():
      i = self._regions.index(box) if len(arrays) > 1 else 0
      part = arrays[i][_regions.within(box, self._regions[i])]
      where = _on_device(device, sharding.memory_kind)
      shards.append(_put(part, where))
    return jax.make_array_from_single_device_arrays(
      self._shape, sharding, shards, dtype=self.feed.leaf.data_dtype
    )


@functools.cache
def _on_device(device: Any, memory_kind: str | None) -> Any:
  mesh = jax.sharding.Mesh([device], ('device',))
  whole = jax.sharding.PartitionSpec()
  return jax.sharding.NamedSharding(mesh, whole, memory_kind=memory_kind)


@functools.lru_cache(1024)
def _local_parts(
  sharding: Any, shape: tuple[int, ...], data_shape: tuple[int, ...]
) -> tuple[dict[Any, _regions.Region], list[_regions.Region]]:
  """Each local device's box, and the boxes to read: one, if they form one."""
  indices = sharding.addressable_devices_indices_map(shape)
  boxes = {
    d: _regions.bounded(index, data_shape) for d, index in indices.items()
  }
  distinct = list({repr(box): box for box in boxes.values()}.values())
  hull = tuple(
    slice(min(s.start for s in sides), max(s.stop for s in sides))
    for sides in zip(*distinct)
  )
  volumes = [math.prod(_regions.extent(box)) for box in (hull, *distinct)]
  solid = distinct and volumes[0] == sum(volumes[1:])
  return boxes, [hull] if solid else distinct


def _weakly_typed(array: Any) -> jax.Array:
  """The same buffers, promoting as they did when they were saved.

  A weak float32 times a bfloat16 is a bfloat16, so the flag changes a run's
  numbers. No public function of JAX sets it on existing data.
  """
  return type(array)(
    jax.typeof(array).update(weak_type=True),
    array.sharding,
    [shard.data for shard in array.addressable_shards],
    committed=array.committed,
  )


def _put(data: np.ndarray, sharding: Any) -> jax.Array:
  result = jax.device_put(data, sharding)
  # On CPU, JAX may take over the host's buffer, and then cannot donate it.
  aligned = data.size and data.ctypes.data % 16 == 0 and _on_cpu(result)
  if aligned and result.unsafe_buffer_pointer() == data.ctypes.data:
    return jax.device_put(result, may_alias=False)
  return result


def _on_cpu(array: Any) -> bool:
  return next(iter(array.sharding.device_set)).platform == 'cpu'


def owned(array: np.ndarray) -> np.ndarray:
  """An array that the caller may change."""
  return array if array.flags.writeable else array.copy()


def read_ahead(
  reads: Sequence[tuple[int, Callable[[], Any]]],
) -> Iterator[Any]:
  """Yields the results of `(bytes, read)` pairs, reading a little ahead."""
  pending: collections.deque[tuple[int, Any]] = collections.deque()
  held = 0
  with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
    for size, read in reads:
      while pending and held + size > _AHEAD_BYTES:
        held -= pending[0][0]
        yield pending.popleft()[1]()
      # A thread costs more than a small read does.
      pending.append(
        (size, pool.submit(read).result if size >= _THREAD_BYTES else read)
      )
      held += size
    while pending:
      yield pending.popleft()[1]()


def run(source: _source.Source, jobs: Mapping[str, Job]) -> dict[str, Any]:
  """The values, by path."""
  # Large ones first, while there is room for their host copies. Small ones stay
  # in the order in which they were packed.
  position = {path: i for i, path in enumerate(source.entries)}

  def order(path: str) -> tuple[int, int]:
    job = jobs[path]
    return -(job.nbytes // _THREAD_BYTES), position[job.feed.paths[0]]

  paths = sorted(jobs, key=order)
  reads = [
    (jobs[p].nbytes, functools.partial(jobs[p].read, source)) for p in paths
  ]
  results, values, moving = read_ahead(reads), {}, None
  for path in paths:
    values[path] = value = jobs[path].finish(next(results))
    if jobs[path].nbytes >= _THREAD_BYTES and not _trees.is_key(value):
      # A transfer holds on to its host copy, so only two run at a time.
      jax.block_until_ready(moving)
      moving = value
  return values
