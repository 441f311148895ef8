"""Times one save and one restore, until the slowest host has finished."""

import time

import jax
import numpy as np

from trainstate import checkpoints
from trainstate.cli._check import _job


def _target(job: _job.Job) -> jax.ShapeDtypeStruct:
  """Returns the shape and sharding of an array with `size_mib` on each host."""
  mesh = jax.sharding.Mesh(jax.devices(), ('data',))
  rows = max(job.size_mib * 256 * job.hosts // mesh.size, 1) * mesh.size
  sharding = jax.NamedSharding(mesh, jax.P('data'))
  return jax.ShapeDtypeStruct((rows, 1024), np.uint32, sharding=sharding)


def _shard(
  target: jax.ShapeDtypeStruct, index: tuple[slice, ...] | None
) -> np.ndarray:
  """Returns a shard's values. They are random, so no disk can compress them."""
  rng = np.random.default_rng((index[0].start or 0) if index else 0)
  shape = target.sharding.shard_shape(target.shape)
  return rng.integers(2**32, size=shape, dtype=np.uint32)


def _rate(job: _job.Job, began: float) -> str:
  """Waits for all hosts, and describes the transfer rate since `began`."""
  job.sync()
  seconds, mib = time.monotonic() - began, _target(job).size / 2**18
  return f'{mib / seconds:,.1f} MiB/s: {mib:,.0f} MiB in {seconds:.2f} s'


def blocking_time(job: _job.Job) -> str:
  """Starts a large save, and reports for how long it blocks the caller."""
  target = _target(job)
  array = jax.make_array_from_callback(
    target.shape, target.sharding, lambda index: _shard(target, index)
  ).block_until_ready()
  job.manager = checkpoints.CheckpointManager(job.folder / 'speed')
  job.sync()
  job.manager.claim()  # A run pays for this only once.
  job.save_began = time.monotonic()
  job.manager.save(1, {'values': array})
  job.sync()
  return (
    f'A save blocks training for {time.monotonic() - job.save_began:.3f} s.'
  )


def write_rate(job: _job.Job) -> str:
  """Waits for the save that `blocking_time` started, and reports its rate."""
  assert job.manager is not None
  job.manager.wait()
  return f'{_rate(job, job.save_began)}.'


def read_rate(job: _job.Job) -> str:
  """Restores the large save, checks its values, and reports the rate."""
  target, began = _target(job), time.monotonic()
  restored = checkpoints.restore(job.folder / 'speed', {'values': target})
  array = jax.block_until_ready(restored.state['values'])
  rate = _rate(job, began)
  for shard in array.addressable_shards:
    _job.require(
      np.array_equal(shard.data, _shard(target, shard.index)),
      'The restored values are not the saved ones. Report this as a bug.',
    )
  return (
    f"{rate}, perhaps from this host's cache." if job.is_local else f'{rate}.'
  )
