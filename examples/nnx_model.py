"""An NNX model with BatchNorm, trained sharded and restored for inference.

python examples/nnx_model.py runs/nnx
"""

import functools
import sys

from flax import nnx
import jax
import jax.numpy as jnp

from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers


class Model(nnx.Module):
  def __init__(self, rngs):
    def linear(inputs, outputs, *axes):
      init = nnx.with_partitioning(nnx.initializers.lecun_normal(), axes)
      return nnx.Linear(inputs, outputs, kernel_init=init, rngs=rngs)

    self.up = linear(8, 32, None, 'tensor')
    self.norm = nnx.BatchNorm(32, momentum=0.5, rngs=rngs)
    self.down = linear(32, 1, 'tensor', None)

  def __call__(self, x):
    return self.down(self.norm(self.up(x)), out_sharding=jax.P('data'))


def make_state():
  return TrainState.create(optimizers.adam(1e-2), Model(nnx.Rngs(0)))


def loss(model, x):
  return jnp.mean((model(x) - x[:, :1]) ** 2)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, x):
  model = state.to_module()
  grads = nnx.grad(loss)(model, x)
  return state.apply_gradient(grads, flax_mutables=model)


def main(directory):
  explicit = (jax.sharding.AxisType.Explicit,) * 2
  mesh = jax.make_mesh(
    (jax.device_count() // 2, 2), ('data', 'tensor'), explicit
  )
  with jax.set_mesh(mesh):
    x = jax.random.normal(
      jax.random.key(0), (64, 8), out_sharding=jax.P('data')
    )
    state = checkpoints.restore_or_init(directory, make_state).state
    for _ in range(50):
      state = jax.block_until_ready(train_step(state, x))
    with checkpoints.CheckpointManager(directory) as manager:
      manager.save(int(state.step), state)

    target = jax.eval_shape(make_state).for_inference()
    model = checkpoints.restore(directory, target).state.to_module()
    model.eval()
    print(f'loss {loss(model, x):.4f}')


if __name__ == '__main__':
  jax.config.update('jax_num_cpu_devices', 8)  # Unused with an accelerator.
  main(sys.argv[1])
