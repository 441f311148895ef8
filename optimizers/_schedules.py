"""T5X's learning rate schedules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def create_learning_rate_scheduler(
  factors: str = 'constant * linear_warmup * rsqrt_decay',
  base_learning_rate: float = 0.5,
  warmup_steps: int = 1000,
  decay_factor: float = 0.5,
  steps_per_decay: int = 20000,
  steps_per_cycle: int = 100000,
  step_offset: int = 0,
  min_learning_rate: float = 1e-8,
) -> Callable[[jax.typing.ArrayLike], jax.Array]:
  """Creates a learning rate schedule as a product of named factors.

  Args:
    factors: Names joined by `*`, out of `constant`, `linear_warmup`,
      `linear_decay`, `rsqrt_decay`, `rsqrt_normalized_decay`, `decay_every` and
      `cosine_decay`.
    base_learning_rate: The value of `constant`, and the peak of `linear_decay`.
    warmup_steps: Where warm-up ends and the decays begin.
    decay_factor: The ratio of `decay_every`, and the slope of `linear_decay`.
    steps_per_decay: The period of `decay_every`.
    steps_per_cycle: The period of `cosine_decay`.
    step_offset: The step that counts as 0.
    min_learning_rate: The least value returned.

  Returns:
    A function from the step to the rate. It raises `ValueError` if a factor is
    unknown.

  Examples:
    >>> from trainstate import utils
    >>> schedule = utils.create_learning_rate_scheduler(
    ...   'constant * linear_warmup', base_learning_rate=0.5, warmup_steps=4
    ... )
    >>> float(schedule(2))
    0.25
  """
  warmup = warmup_steps

  def ramp(s: Any) -> Any:
    return s / warmup if warmup else 1.0

  def cosine(s: Any) -> Any:
    phase = jnp.maximum(s - warmup, 0) / steps_per_cycle % 1
    return (1 + jnp.cos(jnp.pi * phase)) / 2

  table: dict[str, Callable[[Any], Any]] = {
    'constant': lambda s: base_learning_rate,
    'linear_warmup': lambda s: jnp.minimum(1.0, ramp(s)),
    'linear_decay': lambda s: (
      base_learning_rate * jnp.minimum(ramp(s), 1 + decay_factor * (warmup - s))
    ),
    'rsqrt_decay': lambda s: 1 / jnp.sqrt(jnp.maximum(s, max(warmup, 1))),
    'rsqrt_normalized_decay': lambda s: jnp.sqrt(
      max(warmup, 1) / jnp.maximum(s, max(warmup, 1))
    ),
    'decay_every': lambda s: decay_factor ** (s // steps_per_decay),
    'cosine_decay': cosine,
  }
  names = [name.strip() for name in factors.split('*')]

  def schedule(step: Any) -> jax.Array:
    s = jnp.maximum(step - step_offset, 0)
    rate = jnp.ones((), jnp.float32)
    for name in names:
      if name not in table:
        raise ValueError(f'Unknown factor {name}. Use {", ".join(table)}.')
      rate *= table[name](s)
    return jnp.maximum(rate, min_learning_rate).astype(jnp.float32)

  return schedule
