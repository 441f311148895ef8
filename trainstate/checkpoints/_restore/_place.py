"""Reads planned arrays, each process its own part, and puts them on devices."""

import collections
from collections.abc import Callable, Generator, Mapping, Sequence
import contextlib
import functools
from typing import Any

import jax
import numpy as np
import xxhash

from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._restore import _exchange
from trainstate.checkpoints._restore import _shared_reads
from trainstate.checkpoints._restore import _targets
from trainstate.checkpoints._storage import _hosts

_AHEAD_BYTES = 128 << 20
_THREAD_BYTES = 1 << 20
_THREADS = 8


class Job:
  """One value to read, and the form that it should take.

  Attributes:
    feed: Gives the value's data.
    regions: The regions of it that this process reads.
    exchange: How the devices trade what their hosts have read, if they do.
  """

  def __init__(self, feed: _feeds.Feed, leaf: _leaves.Leaf, like: Any):
    self.feed, self._leaf, self._like = feed, leaf, like
    self._sharding = (
      _targets.sharding_of(like) if leaf.kind in ('array', 'key') else None
    )
    self._shape = feed.leaf.data_shape
    self._by_device: dict[Any, _regions.Region] = {}
    self.regions = [_regions.entire(self._shape)]
    self.exchange: _exchange.Exchange | None = None
    if self._sharding is not None:
      self._by_device, self.regions = _local_parts(
        self._sharding, leaf.shape, self._shape
      )

  @property
  def nbytes(self) -> int:
    count = sum(map(_regions.size, self.regions))
    return count * self.feed.leaf.data_dtype.itemsize

  def share_reading(self, source: _source.Source) -> None:
    """Reads only this host's share, if the hosts then read less together."""
    if self._leaf.kind == 'array' and not self.feed.needs_initial:
      self.exchange = _exchange.choose(self.feed, self._sharding, source)
    if self.exchange is not None:
      self._by_device = self.exchange.local_regions()
      self.regions = _exchange.joined(self._by_device.values())

  def read(self, source: _source.Source) -> list[np.ndarray]:
    return [self.feed.read(source, x, self._initial) for x in self.regions]

  def _initial(self, region: _regions.Region) -> np.ndarray:
    like = self._like
    if not isinstance(like, jax.Array):
      return like[region]
    result = np.empty(_regions.extent(region), like.dtype)
    for shard in like.addressable_shards:
      held = _regions.bounded(shard.index, like.shape)
      if 0 not in _regions.extent(common := _regions.overlap(held, region)):
        part = np.asarray(shard.data)[_regions.within(common, held)]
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
    if self.exchange is not None:
      return self._assemble(arrays, self.exchange.padded)
    if self._sharding is None:
      result = _put(arrays[0], None)
    else:
      result = self._assemble(arrays, lambda part: part)
    if kind == 'key':
      return jax.random.wrap_key_data(result, dtype=self._leaf.dtype)
    return _weakly_typed(result) if stored.weak else result

  def after_exchange(self, shares: jax.Array) -> jax.Array:
    """The value, from what `finish` gave on every process."""
    assert self.exchange is not None
    sharding: Any = self._sharding
    shards = [
      jax.device_put(x.data, _on_device(x.device, sharding.memory_kind))
      for x in self.exchange.run(shares).addressable_shards
    ]
    result = jax.make_array_from_single_device_arrays(
      self._shape, sharding, shards
    )
    return _weakly_typed(result) if self.feed.leaf.weak else result

  def _assemble(
    self, arrays: list[np.ndarray], as_shard: Callable[[np.ndarray], np.ndarray]
  ) -> jax.Array:
    sharding: Any = self.exchange.sharding if self.exchange else self._sharding
    if len(sharding.device_set) == 1 and self._by_device:
      return _put(arrays[0], sharding)
    shards = []
    for device, region in self._by_device.items():
      if 0 in _regions.extent(region):
        part = np.empty(_regions.extent(region), self.feed.leaf.data_dtype)
      else:
        i = self.regions.index(region) if len(arrays) > 1 else 0
        part = arrays[i][_regions.within(region, self.regions[i])]
      shards.append(
        _put(as_shard(part), _on_device(device, sharding.memory_kind))
      )
    return jax.make_array_from_single_device_arrays(
      self.exchange.shape if self.exchange else self._shape,
      sharding,
      shards,
      dtype=shards[0].dtype if shards else self.feed.leaf.data_dtype,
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
  """Each local device's region, and the regions to read."""
  indices = sharding.addressable_devices_indices_map(shape)
  regions = {d: _regions.bounded(x, data_shape) for d, x in indices.items()}
  return regions, _exchange.joined(regions.values())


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
  source: _source.Source, reads: Sequence[tuple[int, Callable[[], Any]]]
) -> Generator[Any, None, None]:
  """Yields the results of `(bytes, read)` pairs, reading a little ahead."""
  remote = source.concurrency > 1
  return _threads.ahead(
    reads,
    workers=max(_THREADS, source.concurrency),
    max_bytes=_AHEAD_BYTES * (8 if remote else 1),
    # On a disk, a thread costs more than a small read does.
    min_bytes=0 if remote else _THREAD_BYTES,
  )


def run(
  source: _source.Source, jobs: Mapping[str, Job], group: _hosts.Group
) -> dict[str, Any]:
  """The values, by path. Every process of the group has to call this."""

  values: dict[str, Any] = {}
  exchanges: dict[str, _exchange.Exchange] = {}

  def read_all() -> str:
    for path in sorted(jobs) if group.size > 1 else ():
      jobs[path].share_reading(source)
      if exchange := jobs[path].exchange:
        exchanges[path] = exchange
    values.update(_read_all(source, jobs))
    plans = [(path, x.shape, x.sharding.spec) for path, x in exchanges.items()]
    return xxhash.xxh3_64_hexdigest(ascii(plans).encode())

  # All hosts know that all have read before any enters a collective.
  if other := group.first_other(read_all):
    raise _errors.CheckpointError(
      f'Processes 0 and {other} are restoring {source.path} into different '
      'targets. Give all the same target and the same arguments.'
    )
  for path in exchanges:
    values[path] = jax.block_until_ready(
      jobs[path].after_exchange(values[path])
    )
  return values


def _read_all(
  source: _source.Source, jobs: Mapping[str, Job]
) -> dict[str, Any]:
  # Large ones first, while there is room for their host copies. Those from one
  # stored array stay together, and small ones in the order of their packs.
  position = {path: i for i, path in enumerate(source.entries)}
  sizes = {path: job.nbytes for path, job in jobs.items()}
  totals = collections.Counter[str]()
  for path, job in jobs.items():
    totals[job.feed.paths[0]] += sizes[path]

  def order(path: str) -> tuple[int, int]:
    first = jobs[path].feed.paths[0]
    return -(totals[first] // _THREAD_BYTES), position[first]

  paths = sorted(jobs, key=order)
  shared = _shared_reads.SharedReads(
    source,
    [(job.feed, region) for job in jobs.values() for region in job.regions],
  )
  reads = [(sizes[p], functools.partial(jobs[p].read, shared)) for p in paths]
  values, moving = {}, None
  with contextlib.closing(read_ahead(source, reads)) as results:
    for path in paths:
      values[path] = value = jobs[path].finish(next(results))
      if sizes[path] >= _THREAD_BYTES and not _trees.is_key(value):
        # A transfer holds on to its host copy, so only two run at a time.
        jax.block_until_ready(moving)
        moving = value
  return values
