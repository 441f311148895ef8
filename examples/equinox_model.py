"""An Equinox model, trained on one mesh and resumed on another.

python examples/equinox_model.py runs/equinox
"""

import functools
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import AxisType

from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers


def shard(x):
  """Shards the rows of the hidden layers. Slots follow their parameters."""
  is_hidden = eqx.is_array(x) and x.ndim == 2 and len(x) > 1
  return jax.device_put(x, jax.P('tensor')) if is_hidden else x


def make_state():
  model = eqx.nn.MLP(8, 1, 32, 2, activation=jnp.tanh, key=jax.random.key(0))
  return TrainState.create(optimizers.adam(1e-2), jax.tree.map(shard, model))


def loss(model, x):
  return jnp.mean((jax.vmap(model)(x) - x[:, :1]) ** 2)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, x):
  return state.apply_gradient(eqx.filter_grad(loss)(state.params, x))


def train(directory, mesh_shape, steps):
  """Continues the run up to `steps`, on a mesh of this shape."""
  mesh = jax.make_mesh(mesh_shape, ('data', 'tensor'), (AxisType.Auto,) * 2)
  with jax.set_mesh(mesh):
    x = jax.random.normal(jax.random.key(1), (64, 8))
    x = jax.device_put(x, jax.P('data'))
    state = checkpoints.restore_or_init(directory, make_state).state
    first = int(state.step)
    while state.step < steps:
      state = train_step(state, x)
    with checkpoints.CheckpointManager(directory) as manager:
      manager.save(steps, state)
    print(
      f'steps {first} to {steps} on {mesh_shape}: '
      f'loss {loss(state.params, x):.4f}'
    )
  return state


def main(directory):
  devices = jax.device_count()
  train(directory, (devices // 2, 2), steps=25)
  train(directory, (1, devices), steps=50)


if __name__ == '__main__':
  jax.config.update('jax_num_cpu_devices', 8)  # Unused with an accelerator.
  main(sys.argv[1])
