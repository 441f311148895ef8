"""Trains a low-rank adapter on a frozen base, and saves only the adapter.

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

  def warm_start():
    # What no pattern matches is frozen, and has no slots.
    optimizer = optimizers.MultiOptimizer([('lora_.*', optimizers.adam(0.05))])
    return checkpoints.restore_or_init(
      f'{directory}/base',
      lambda: TrainState.create(optimizer, model.init(jax.random.key(2), x)),
      required=True,
      params_only=True,
      allow_missing='target/lora_.*',
    ).state

  def loss(params):
    return jnp.mean((model.apply({'params': params}, x) - wanted) ** 2)

  step = jax.jit(
    lambda state: state.apply_gradient(jax.grad(loss)(state.params))
  )
  state = warm_start()
  for _ in range(100):
    state = step(state)
  checkpoints.save(
    f'{directory}/adapter', state, select='target/lora_.*', overwrite=True
  )

  result = checkpoints.restore(
    f'{directory}/adapter',
    warm_start(),
    params_only=True,
    allow_missing='target/base/.*',
  )
  print(result.report)
  print(f'loss {loss(result.state.params):.4f}')


if __name__ == '__main__':
  main(sys.argv[1])
