"""A sharded Linen trainer that resumes, and saves when it is preempted.

python examples/linen_trainer.py runs/linen
"""

import sys

from flax import linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import partitioning


class Mlp(nn.Module):
  @nn.compact
  def __call__(self, x):
    for size, axes in ((64, ('embed', 'mlp')), (8, ('mlp', 'embed'))):
      init = nn.with_logical_partitioning(nn.initializers.lecun_normal(), axes)
      x = nn.Dense(size, kernel_init=init)(nn.tanh(x))
    return x


def make_state(rng):
  return TrainState.create(
    optimizers.adamw(1e-2), Mlp().init(rng, jnp.ones((1, 8)))
  )


def train_step(state, x):
  def loss(params):
    return jnp.mean((Mlp().apply(state.variables(params), x) - jnp.sin(x)) ** 2)

  value, grads = jax.value_and_grad(loss)(state.params)
  return state.apply_gradient(grads), value


def main(directory):
  partitioner = partitioning.PjitPartitioner(num_partitions=2)
  state = checkpoints.restore_or_init(
    directory, make_state, jax.random.key(0), partitioner=partitioner
  ).state
  axes = partitioner.get_mesh_axes(state)
  step_fn = partitioner.partition(
    train_step,
    (axes, partitioner.data_partition_spec),
    (axes, None),
    donate_argnums=0,
  )
  with checkpoints.CheckpointManager(
    directory, keep=2, every_steps=25
  ) as manager:
    for step in range(int(state.step) + 1, 101):
      rng = np.random.default_rng([step, partitioner.data_shard_id])
      batch = partitioner.make_global_batch(rng.normal(size=(32, 8)))
      state, loss = jax.block_until_ready(step_fn(state, batch))
      if manager.maybe_save(step, state):
        print(f'step {step}: loss {loss:.4f}')
      if manager.preempted:
        break
  print(state)


if __name__ == '__main__':
  jax.config.update('jax_num_cpu_devices', 8)  # Unused with an accelerator.
  main(sys.argv[1])
