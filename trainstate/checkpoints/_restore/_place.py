"""Reads each process's part of the planned arrays, and puts it on devices."""

import collections
from collections.abc import Mapping, Sequence
import contextlib
import functools
from typing import Any

import jax
import numpy as np
import xxhash

from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _reading
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._restore import _exchange
from trainstate.checkpoints._restore import _shared_reads
from trainstate.checkpoints._restore import _targets
from trainstate.checkpoints._storage import _hosts

# Small values are read and put on the devices in batches of about this size,
# since a call of `jax.device_put` costs more than the transfer of one does.
_BATCH_BYTES = 8 << 20

# Host data, and the sharding to give it.
_Transfer = tuple[np.ndarray, Any]


class Job:
  """The work of reading one leaf, and giving it the target's type and sharding.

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
    self._whole = _regions.entire(self._shape)
    self.regions = [self._whole]
    self.exchange: _exchange.Exchange | None = None
    if self._sharding is not None:
      self._by_device, self.regions = _local_parts(
        self._sharding, leaf.shape, self._shape
      )

  @property
  def nbytes(self) -> int:
    count = sum(map(_regions.size, self.regions))
    return count * self.feed.leaf.data_dtype.itemsize

  @property
  def is_plain(self) -> bool:
    """Returns whether the job reads one whole stored value, unchanged."""
    return type(self.feed) is _feeds.Feed and self.regions == [self._whole]

  def share_reading(self, source: _source.Source) -> None:
    """Switches to reading a share of the array, if hosts then read less."""
    if self._leaf.kind == 'array' and not self.feed.needs_initial:
      self.exchange = _exchange.choose(self.feed, self._sharding, source)
    if self.exchange is not None:
      self._by_device = self.exchange.local_regions()
      self.regions = _exchange.joined(self._by_device.values())

  def read(self, source: _source.Source) -> list[np.ndarray]:
    return [self.feed.read(source, x, self._initial) for x in self.regions]

  def _initial(self, region: _regions.Region) -> np.ndarray:
    if isinstance(self._like, jax.Array):
      return _reading.from_shards(self._like, region)
    return self._like[region]

  def transfers(self, arrays: list[np.ndarray]) -> list[_Transfer] | None:
    """Returns what to put on the devices; `None` if it stays on the host."""
    kind, dtype = self._leaf.kind, self.feed.leaf.data_dtype
    if kind not in ('array', 'key'):
      return None
    # Without x64, JAX would cast 64-bit numbers down in silence.
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
      if self._sharding is not None:
        raise _errors.CheckpointError(
          f'`{self.feed.paths[0]}` is {dtype}, which JAX holds only with '
          '`jax_enable_x64`. Turn that on, or give the target a NumPy array.'
        )
      return None
    if self._is_one_shard:
      return [(arrays[0], self._sharding)]
    sharding: Any = self.exchange.sharding if self.exchange else self._sharding
    result = []
    for device, region in self._by_device.items():
      if 0 in _regions.extent(region):
        part = np.empty(_regions.extent(region), dtype)
      else:
        i = self.regions.index(region) if len(arrays) > 1 else 0
        part = arrays[i][_regions.within(region, self.regions[i])]
      part = self.exchange.padded(part) if self.exchange else part
      result.append((part, _on_device(device, sharding.memory_kind)))
    return result

  @property
  def _is_one_shard(self) -> bool:
    sharding = self._sharding
    return sharding is None or len(sharding.device_set) == 1 == len(
      self._by_device
    )

  def on_host(self, arrays: list[np.ndarray]) -> Any:
    """Builds the restored value of a leaf that stays on the host."""
    kind, stored = self._leaf.kind, self.feed.leaf
    if kind == 'python':
      return stored.value if stored.kind == 'python' else arrays[0].item()
    return arrays[0][()] if kind == 'numpy_scalar' else owned(arrays[0])

  def on_devices(self, shards: list[jax.Array]) -> jax.Array:
    """Builds the restored array from the shards that were put on devices."""
    joined = functools.partial(
      jax.make_array_from_single_device_arrays,
      arrays=shards,
      dtype=shards[0].dtype if shards else self.feed.leaf.data_dtype,
    )
    if self.exchange is not None:
      return joined(self.exchange.shape, self.exchange.sharding)
    if self._sharding is None or self._is_one_shard:
      result = shards[0]
    else:
      result = joined(self._shape, self._sharding)
    if self._leaf.kind == 'key':
      return _trees.wrap_key_data(result, self._leaf.dtype)
    return _weakly_typed(result) if self.feed.leaf.weak else result

  def after_exchange(self, shares: jax.Array) -> jax.Array:
    """Exchanges the shares that the hosts read, and returns the final array."""
    assert self.exchange is not None
    read_as = self.exchange.sharding
    shares = _moved(shares, jax.NamedSharding(read_as.mesh, read_as.spec))
    result = _moved(self.exchange.run(shares), self._sharding)
    return _weakly_typed(result) if self.feed.leaf.weak else result


def _moved(array: jax.Array, sharding: Any) -> jax.Array:
  """Gives `array` a sharding that may differ in its mesh and memory kind.

  Each shard stays on its device, so the hosts do not have to communicate.
  """
  shards = [
    jax.device_put(x.data, _on_device(x.device, sharding.memory_kind))
    for x in array.addressable_shards
  ]
  return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


@functools.cache
def _on_device(device: Any, memory_kind: str | None) -> Any:
  mesh = jax.sharding.Mesh([device], ('device',))
  whole = jax.sharding.PartitionSpec()
  return jax.sharding.NamedSharding(mesh, whole, memory_kind=memory_kind)


@functools.lru_cache(1024)
def _local_parts(
  sharding: Any, shape: tuple[int, ...], data_shape: tuple[int, ...]
) -> tuple[dict[Any, _regions.Region], list[_regions.Region]]:
  """Returns each local device's region, and the merged regions to read."""
  indices = sharding.addressable_devices_indices_map(shape)
  regions = {d: _regions.bounded(x, data_shape) for d, x in indices.items()}
  return regions, _exchange.joined(regions.values())


def _weakly_typed(array: Any) -> jax.Array:
  """Marks an array as weakly typed, as it was when saved, without a copy.

  A weak float32 times a bfloat16 is a bfloat16, so the flag changes a run's
  numbers. No public function of JAX sets it on existing data.
  """
  return type(array)(
    jax.typeof(array).update(weak_type=True),
    array.sharding,
    [shard.data for shard in array.addressable_shards],
    committed=array.committed,
  )


def _put(transfers: Sequence[_Transfer]) -> list[jax.Array]:
  """Puts host arrays on devices, in buffers that can be donated."""
  # On CPU, JAX may take over an aligned host buffer, and cannot donate that.
  # For a small array, it is cheaper to prevent this than to copy afterwards.
  arrays = [_unaligned(x) if x.nbytes <= 64 << 10 else x for x, _ in transfers]
  shardings = [sharding for _, sharding in transfers]
  results = jax.device_put(arrays, shardings if any(shardings) else None)
  borrowed = [
    i
    for i, (array, result) in enumerate(zip(arrays, results))
    if array.size
    and (address := array.ctypes.data) % 16 == 0
    and _on_cpu(result)
    and result.unsafe_buffer_pointer() == address
  ]
  for i in borrowed:
    results[i] = jax.device_put(results[i], may_alias=False)
  return results


def _unaligned(array: np.ndarray) -> np.ndarray:
  """Copies an array to an unaligned address, so that JAX cannot alias it."""
  return np.ndarray(array.shape, array.dtype, bytes(8) + array.tobytes(), 8)


def _on_cpu(array: Any) -> bool:
  return next(iter(array.sharding.device_set)).platform == 'cpu'


def owned(array: np.ndarray) -> np.ndarray:
  """Returns the array if it is writable, and otherwise a writable copy."""
  return array if array.flags.writeable else array.copy()


def run(
  source: _source.Source, jobs: Mapping[str, Job], group: _hosts.Group
) -> dict[str, Any]:
  """Runs the jobs and returns the values by path. All hosts must call this."""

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

  # This also makes sure that every host has finished reading before any enters
  # a collective.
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
  """Reads all jobs in background threads, and moves the results to devices."""
  shared = _shared_reads.SharedReads(
    source, [(job.feed, x) for job in jobs.values() for x in job.regions]
  )

  def read(paths: list[str]) -> list[list[np.ndarray]]:
    if len(paths) == 1:
      return [jobs[paths[0]].read(shared)]
    stored = [jobs[path].feed.paths[0] for path in paths]
    return [[array] for array in source.read_many(stored)]

  batches = _batches(source, jobs)
  reads = [(size, functools.partial(read, paths)) for size, paths in batches]
  values: dict[str, Any] = {}
  moving: list[jax.Array] = []
  with contextlib.closing(_reading.ahead(reads, source.concurrency)) as results:
    for size, paths in batches:
      shards = _finish(
        {path: jobs[path] for path in paths}, next(results), values
      )
      if size >= _reading.THREAD_BYTES:
        # A transfer holds on to its host copy, so only two run at a time.
        jax.block_until_ready(moving)
        moving = shards
  return values


def _batches(
  source: _source.Source, jobs: Mapping[str, Job]
) -> list[tuple[int, list[str]]]:
  """Groups small jobs into batches, and returns each batch's size and paths."""
  # Large arrays go first, while there is room for their host copies. Jobs that
  # read the same stored array stay together, and small ones stay in file order.
  position = {path: i for i, path in enumerate(source.entries)}
  sizes = {path: job.nbytes for path, job in jobs.items()}
  totals = collections.Counter[str]()
  for path, job in jobs.items():
    totals[job.feed.paths[0]] += sizes[path]

  def order(path: str) -> tuple[int, int]:
    first = jobs[path].feed.paths[0]
    return -(totals[first] // _reading.THREAD_BYTES), position[first]

  small: list[tuple[int, list[str]]] = []
  others = []
  for path in sorted(jobs, key=order):
    job = jobs[path]
    if not job.is_plain or totals[job.feed.paths[0]] >= _reading.THREAD_BYTES:
      others.append((sizes[path], [path]))
      continue
    size, batch = (
      small.pop() if small and small[-1][0] < _BATCH_BYTES else (0, [])
    )
    batch.append(path)
    small.append((size + sizes[path], batch))
  # Placing a batch keeps the interpreter busy, so the first one is placed while
  # the largest arrays are being read.
  return small[:1] + others + small[1:]


@_trees.collector_paused()
def _finish(
  jobs: Mapping[str, Job], data: list[list[np.ndarray]], values: dict[str, Any]
) -> list[jax.Array]:
  """Puts a batch on devices, adds it to `values`, and returns its shards."""
  moves = {}
  for (path, job), arrays in zip(jobs.items(), data):
    if (transfers := job.transfers(arrays)) is None:
      values[path] = job.on_host(arrays)
    else:
      moves[path] = transfers
  shards = _put([each for transfers in moves.values() for each in transfers])
  rest = iter(shards)
  for path, transfers in moves.items():
    values[path] = jobs[path].on_devices([next(rest) for _ in transfers])
  return shards
