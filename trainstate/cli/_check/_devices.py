"""Checks that sharded training and its checkpoints are right on the devices."""

import math
from typing import Any

from flax import linen as nn
import jax
from jax.experimental import multihost_utils
import jax.numpy as jnp
import numpy as np

from trainstate import checkpoints
from trainstate import optimizers
from trainstate import partitioning
from trainstate.cli._check import _job
from trainstate.partitioning import _jit
from trainstate.train_state import TrainState

# At the highest matmul precision, the order of a sum changes about 1e-6 of it.
_TOLERANCE = 1e-4


def _side() -> int:
  """Returns a matrix size of about 1,024 that the number of devices divides."""
  return math.ceil(1024 / jax.device_count()) * jax.device_count()


def _random(seed: int) -> np.ndarray:
  """Returns a square matrix of normal values, the same on all hosts."""
  rng = np.random.default_rng(seed)
  return rng.standard_normal((_side(), _side()), np.float32)


def _partitioner(offload: bool = False) -> partitioning.PjitPartitioner:
  """Returns a partitioner with ZeRO-1, whose `model` axis shards the kernel."""
  count = jax.device_count()
  return partitioning.PjitPartitioner(
    count if count % 2 else 2,
    shard_optimizer_state=True,
    offload_optimizer_state=offload,
  )


def _require_several_devices() -> None:
  if jax.device_count() == 1:
    raise _job.Skipped('There is only one device.')


def _create(optimizer: optimizers.OptimizerDef, kernel: Any) -> TrainState:
  """Returns a train state whose only parameter is `kernel`, with named axes."""
  boxed: nn.Partitioned[Any] = nn.Partitioned(kernel, ('embed', 'mlp'))
  return TrainState.create(optimizer, {'params': {'kernel': boxed}})


def _make_state(kernel: Any) -> TrainState:
  """Returns the Adam state on which the device checks train."""
  # With a tiny `eps`, Adam would magnify the rounding of small gradients.
  return _create(optimizers.adam(0.01, eps=0.1), kernel / math.sqrt(_side()))


def _train_step(state: TrainState, batch: Any = None) -> TrainState:
  """Takes an optimizer step on a batch, or with the parameters as gradients."""
  if batch is None:  # Without sums, a step repeats bit for bit even on a GPU.
    return state.apply_gradient(state.params)

  def loss(params: Any) -> jax.Array:
    hidden = jnp.tanh(jnp.dot(batch, params['kernel'], precision='highest'))
    output = jnp.dot(hidden, params['kernel'].T, precision='highest')
    return jnp.square(output - batch).sum(1).mean()

  return state.apply_gradient(jax.grad(loss)(state.params))


def _start(
  job: _job.Job, partitioner: partitioning.PjitPartitioner, *batch: jax.Array
) -> tuple[jax.stages.Compiled, TrainState]:
  """Returns a compiled train step that donates its state, and a new state."""
  job.sync()  # On GPUs, the hosts also compile together.
  state = partitioner.init(_make_state, _random(0))
  axes = partitioner.get_mesh_axes(state)
  in_axes = axes, *[partitioner.data_partition_spec for _ in batch]
  step = partitioner.partition(_train_step, in_axes, axes, donate_argnums=0)
  job.sync()
  compiled = partitioner.compile(step, state, *batch)
  job.sync()
  return compiled, state


def _difference(tree: Any, expected: Any) -> float:
  """Returns the largest relative error between a tree and its expected values.

  It looks at this host's shards. Each error is relative to the largest expected
  value of its leaf.
  """
  errors = []
  for x, y in zip(*map(jax.tree.leaves, (tree, expected)), strict=True):
    y = np.asarray(y).astype(np.float64)
    scale = abs(y).max() or 1.0
    for shard in x.addressable_shards:
      values = np.asarray(shard.data).astype(np.float64)
      errors.append(abs(values - y[shard.index]).max() / scale)
  return float(np.max(errors))


def _bits(state: TrainState) -> list[bytes]:
  """Returns the raw bytes of each shard of a state that is on this host."""
  shards = (s for x in jax.tree.leaves(state) for s in x.addressable_shards)
  return [np.asarray(shard.data).tobytes() for shard in shards]


def _mesh(partitioner: partitioning.PjitPartitioner) -> str:
  """Returns the shape of a partitioner's mesh as text, such as '4x2'."""
  return 'x'.join(map(str, partitioner.mesh.axis_sizes))


def sharded_step(job: _job.Job) -> str:
  """Checks that a sharded train step equals the same step on one device."""
  _require_several_devices()
  kernel, batch, partitioner = _random(0), _random(1), _partitioner()
  expected = jax.jit(lambda k, x: _train_step(_make_state(k), x))(kernel, batch)
  layout = partitioner.get_data_layout(len(batch))
  own = np.split(batch, layout.num_shards)[layout.shard_id]
  sharded_batch = partitioner.make_global_batch(own)
  step, state = _start(job, partitioner, sharded_batch)
  error = _difference(step(state, sharded_batch), expected)
  found = (
    f'A step on a {_mesh(partitioner)} mesh differs from one on a single '
    f'device by {error:.1e}; the limit is {_TOLERANCE:.0e}.'
  )
  _job.require(error <= _TOLERANCE, f'{found} {_job.REPORT}')
  return found


def resume(job: _job.Job) -> str:
  """Checks that a state saved on one mesh is restored exactly on another."""
  _require_several_devices()
  first = _partitioner()
  rules = partitioning.standard_logical_axis_rules(
    parameter_partitioning_dims=2
  )
  second = partitioning.PjitPartitioner(1, logical_axis_rules=rules)
  target = second.abstract_init(_make_state, _random(0))
  step, state = _start(job, first)
  state = step(state)
  expected = multihost_utils.process_allgather(state, tiled=True)
  job.sync()
  checkpoints.save(job.folder / 'resume', state)
  restored = checkpoints.restore(job.folder / 'resume', target).state
  found = (
    f'A state saved on a {_mesh(first)} mesh and restored on {_mesh(second)}'
  )
  _job.require(
    _difference(restored, expected) == 0, f'{found} has changed. {_job.REPORT}'
  )
  return f'{found} is exact.'


def donation(job: _job.Job, offloaded: bool = False) -> str:
  """Checks that a background save is exact while steps donate the state."""
  partitioner = _partitioner(offload=offloaded)
  step, twin = _start(job, partitioner)
  # Reading the state that is saved would leave JAX a copy of it on the host,
  # which could hide a fault. So the expected values come from an equal state.
  twin, state = step(twin), step(partitioner.init(_make_state, _random(0)))
  run = job.folder / ('offload' if offloaded else 'donation')
  job.sync()
  with checkpoints.CheckpointManager(run) as manager:
    manager.save(1, state)
    job.sync()
    for _ in range(3):
      state = step(state)
    jax.block_until_ready(state)
  job.sync()
  _job.require(
    _bits(checkpoints.restore(run, state).state) == _bits(twin),
    'Steps that ran during a save changed what it stored. Call '
    '`manager.wait()` after each save, and report this as a bug.',
  )
  return 'A save is exact while three steps donate the state.'


def offload(job: _job.Job) -> str:
  """Checks that a background save is exact with slots in pinned host memory."""
  memories = jax.local_devices()[0].addressable_memories()
  if 'pinned_host' not in {memory.kind for memory in memories}:
    raise _job.Skipped('This platform has no pinned host memory.')
  if problem := _jit.why_no_offload(_partitioner().mesh):
    raise _job.Skipped(problem)
  return donation(job, offloaded=True)


def replicas(job: _job.Job) -> str:
  """Checks that `check_replicas` passes equal replicas, and no others."""
  _require_several_devices()
  sharding = jax.NamedSharding(_partitioner().mesh, jax.P())
  values = np.ones(1024, np.float32)
  flipped, last = values.copy(), jax.devices()[-1]
  flipped.view(np.uint32)[100] ^= 1

  def tree(on_last: np.ndarray) -> dict[str, jax.Array]:
    copies = [
      jax.device_put(on_last if device == last else values, device)
      for device in jax.local_devices()
    ]
    shape = values.shape
    return {
      'x': jax.make_array_from_single_device_arrays(shape, sharding, copies)
    }

  equal, unequal = tree(values), tree(flipped)
  job.sync()
  partitioning.check_replicas(equal)
  job.sync()
  try:
    partitioning.check_replicas(unequal)
  except ValueError as error:
    if f'device {last.id} of' not in str(error):
      raise
    return 'Equal replicas pass, and one wrong bit is traced to its device.'
  raise ValueError(f'Replicas that differ in one bit passed. {_job.REPORT}')


def rounding(job: _job.Job) -> str:
  """Checks that stochastic rounding is unbiased and the same if sharded."""
  # Each update goes a quarter of the way from 1 to the next lower bfloat16.
  optimizer = optimizers.low_precision(optimizers.sgd(2.0**-10))
  ones = np.ones((_side(), _side()), jnp.bfloat16)

  def stepped(kernel: Any) -> TrainState:
    return _train_step(_create(optimizer, kernel))

  expected = jax.jit(stepped)(ones)
  values = np.asarray(expected.params['kernel']).astype(np.float32)
  down, up = np.mean(values == 1 - 2.0**-8), np.mean(values == 1)
  found = f'{down:.2%} of the weights round down, where 25% should.'
  _job.require(
    abs(down - 0.25) < 0.005 and down + up > 1 - 1e-9, f'{found} {_job.REPORT}'
  )
  job.sync()
  _job.require(
    _difference(_partitioner().init(stepped, ones), expected) == 0,
    f'A sharded state rounds differently from one on a device. {_job.REPORT}',
  )
  return found
