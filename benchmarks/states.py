"""The states that the benchmarks work on."""

from typing import Any

from flax import linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import trainstate
from trainstate import adafactor
from trainstate.experiment import data
from trainstate.experiment import t5

T5_SMALL = t5.T5Config(
  emb_dim=512,
  num_heads=8,
  num_encoder_layers=6,
  num_decoder_layers=6,
  mlp_activations=('relu',),
  logits_via_embedding=True,
)


def random_like(tree: Any) -> Any:
  rng = np.random.default_rng(0)
  return jax.tree.map(
    lambda x: jnp.array(rng.random(x.shape, np.float32), x.dtype), tree
  )


def t5_small() -> Any:
  """Returns an abstract state of t5-small with Adafactor's slots."""
  rules = adafactor.standard_logical_factor_rules()
  optimizer = adafactor.Adafactor(0.01, logical_factor_rules=rules)
  batch = data.Task().pack([((), ())])
  return jax.eval_shape(
    lambda: trainstate.TrainState.create(
      optimizer, t5.T5(T5_SMALL).init(jax.random.key(0), batch)
    )
  )


def layers(count: int, value: Any) -> dict[str, Any]:
  """Returns variables with `count` partitioned parameters, five per layer."""
  params: dict[str, Any] = {}
  for i in range(count):
    boxed = nn.Partitioned(value(i), ('embed', 'mlp'))
    params.setdefault(f'layers_{i // 5}', {})[f'w{i % 5}'] = boxed
  return {'params': params}
