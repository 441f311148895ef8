"""An NNX model with BatchNorm, trained sharded and restored for inference.

python examples/nnx_model.py runs/nnx
"""

import sys

from flax import nnx
import jax
import jax.numpy as jnp

from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import partitioning


def make_model():
  rngs = nnx.Rngs(0)
  init = nnx.with_partitioning(
    nnx.initializers.lecun_normal(), ('embed', 'mlp')
  )
  return nnx.Sequential(
    nnx.Linear(8, 32, kernel_init=init, rngs=rngs),
    nnx.BatchNorm(32, momentum=0.5, rngs=rngs),
    nnx.Linear(32, 1, rngs=rngs),
  )


def main(directory):
  with nnx.use_eager_sharding(False):  # The names are logical, not the mesh's.
    graph, like = nnx.split(nnx.eval_shape(make_model))

  def loss(model, x):
    return jnp.mean((model(x) - x[:, :1]) ** 2)

  def train_step(state, x):
    model = nnx.merge(graph, state.to_nnx(like))
    grads = nnx.grad(loss)(model, x)
    return state.apply_gradient(grads, flax_mutables=nnx.state(model))

  partitioner = partitioning.PjitPartitioner(num_partitions=2)
  state = partitioner.init(
    lambda: TrainState.create(optimizers.adam(1e-2), nnx.state(make_model()))
  )
  axes = partitioner.get_mesh_axes(state)
  step = partitioner.partition(
    train_step, (axes, partitioner.data_partition_spec), axes
  )
  x = jax.random.normal(jax.random.key(0), (64, 8))
  for _ in range(50):
    state = jax.block_until_ready(step(state, x))
  checkpoints.save(directory, state, overwrite=True)

  restored = checkpoints.restore(directory, state.for_inference()).state
  model = nnx.merge(graph, restored.to_nnx(like))
  model.eval()
  print(f'loss {loss(model, x):.4f}')


if __name__ == '__main__':
  jax.config.update('jax_num_cpu_devices', 8)  # Unused with an accelerator.
  main(sys.argv[1])
