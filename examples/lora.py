"""Trains a low-rank adapter on a frozen base, and saves only what changes.

python examples/lora.py runs/lora
"""

import sys

from flax import linen as nn
import jax
import jax.numpy as jnp

from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers


class Model(nn.Module):
  rank: int = 0

  @nn.compact
  def __call__(self, x):
    y = nn.Dense(16, name='base')(x)
    if self.rank:
      a = self.param('lora_a', nn.initializers.lecun_normal(), (16, self.rank))
      y += x @ a @ self.param('lora_b', nn.initializers.zeros, (self.rank, 16))
    return y


def main(directory):
  x, model = jax.random.normal(jax.random.key(0), (64, 16)), Model(rank=2)
  base = Model().init(jax.random.key(1), x)
  checkpoints.save(
    f'{directory}/base', TrainState.create(None, base), overwrite=True
  )
  wanted = Model().apply(base, x) + x[:, :1]

  def make_state():
    variables = model.init(jax.random.key(2), x)
    return TrainState.create(optimizers.adam(0.05), variables, wrt='lora_.*')

  def loss(params):
    return jnp.mean((model.apply({'params': params}, x) - wanted) ** 2)

  train_step = jax.jit(
    lambda state: state.apply_gradient(jax.grad(loss)(state.params))
  )
  state = checkpoints.restore_or_init(
    f'{directory}/base',
    make_state,
    required=True,
    params_only=True,
    allow_missing='target/lora_.*',
  ).state
  with checkpoints.CheckpointManager(
    f'{directory}/run', every_steps=50
  ) as manager:
    if manager.latest_step() is not None:
      state = manager.restore(state, allow_missing='target/base/.*').state
    while state.step < 100 and not manager.preempted:
      state = train_step(state)
      manager.maybe_save(
        state.step, state, select=['target/lora_.*', 'state/.*']
      )
  print(f'loss {loss(state.params):.4f}')


if __name__ == '__main__':
  main(sys.argv[1])
