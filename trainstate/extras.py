"""What long runs carry beside the parameters: EMA, loss scale, rng, statistics.

Put them in `TrainState.create(..., extras={...})` and step with
`extras.apply_gradient`. They are sharded, saved and donated with the state.
"""

from typing import Any, TypeVar

from flax import struct
from flax.training import dynamic_scale
import jax
import jax.numpy as jnp

from trainstate import _trees
from trainstate import _variables
from trainstate import train_state

__all__ = ['Ema', 'Statistics', 'apply_gradient', 'loss_scale', 'step_rng']

State = TypeVar('State', bound=train_state.FlaxOptimTrainState)


def _check_decay(decay: float) -> None:
  if not 0 <= decay < 1:
    raise ValueError(f'`decay` must be in [0, 1), such as 0.999; got {decay}.')


class Ema(struct.PyTreeNode):
  """An exponential moving average of the parameters, in float32.

  If a restore is allowed to miss it, it starts from the restored parameters.
  """

  params: Any
  decay: float = struct.field(pytree_node=False)

  @classmethod
  def create(cls, params: Any, decay: float = 0.999) -> 'Ema':
    """Starts at a copy of `params`, so that both can be donated."""
    _check_decay(decay)
    return cls(
      jax.tree.map(
        lambda x: jnp.array(x, jnp.float32, copy=True),
        _variables.plain_params(params),
      ),
      decay,
    )

  def update(self, params: Any) -> 'Ema':
    """Moves the average towards `params`."""
    # In this form the average of a frozen parameter stays exactly equal to it.
    average = jax.tree.map(
      lambda mean, x: mean + (1 - self.decay) * (x.astype(mean.dtype) - mean),
      self.params,
      _trees.conform(params, self.params),
    )
    return self.replace(params=average)

  def for_inference(self, state: Any) -> train_state.InferenceState:
    """`state.for_inference()` with the averaged parameters."""
    params = _trees.conform(self.params, state.params)
    return state.for_inference().replace_params(params)


class Statistics(struct.PyTreeNode):
  """Scalars that describe each parameter's training.

  Attributes:
    count: The number of updates seen.
    values: For each parameter, the latest `param_norm`, `grad_norm`,
      `update_norm` and `update_ratio` (the update's norm over the parameter's),
      and the running `grad_mean`, `grad_variance`, `update_mean` and
      `update_variance` of its elements.
    decay: The weight of the past in the running values.
  """

  count: Any
  values: Any
  decay: float = struct.field(pytree_node=False)

  @classmethod
  def create(cls, params: Any, decay: float = 0.99) -> 'Statistics':
    """All zeros."""
    _check_decay(decay)
    names = ['param_norm', 'update_ratio'] + [
      f'{what}_{measure}'
      for what in ('grad', 'update')
      for measure in ('norm', 'mean', 'variance')
    ]
    values = jax.tree.map(
      lambda _: {name: jnp.zeros((), jnp.float32) for name in names},
      _variables.plain_params(params),
    )
    return cls(jnp.zeros((), jnp.int32), values, decay)

  def update(self, params: Any, new_params: Any, grads: Any) -> 'Statistics':
    """Takes in one step."""
    count = self.count + 1
    # The newest step's share of a decayed average without start-up bias.
    weight = (1 - self.decay) / (1 - self.decay ** count.astype(jnp.float32))
    old_values = _trees.flatten(self.values)

    def describe(names: _trees.Names, *arrays: Any) -> dict[str, Any]:
      old, new, grad = (jnp.asarray(x, jnp.float32) for x in arrays)
      result = {'param_norm': jnp.linalg.vector_norm(old)}
      for what, x in (('grad', grad), ('update', new - old)):
        mean = old_values[(*names, f'{what}_mean')]
        variance = old_values[(*names, f'{what}_variance')]
        shift = x.mean() - mean
        result[f'{what}_norm'] = jnp.linalg.vector_norm(x)
        result[f'{what}_mean'] = mean + weight * shift
        result[f'{what}_variance'] = (1 - weight) * (
          variance + weight * shift**2
        ) + weight * x.var()
      norm = result['param_norm']
      ratio = jnp.where(norm > 0, result['update_norm'] / norm, 0.0)
      return {**result, 'update_ratio': ratio}

    values = jax.tree.map_with_path(
      lambda path, *arrays: describe(_trees.names_of(path), *arrays),
      params,
      new_params,
      _trees.conform(_variables.plain_params(grads), params),
    )
    return self.replace(count=count, values=_trees.conform(values, self.values))


def loss_scale(
  scale: float = 65536.0, **options: Any
) -> dynamic_scale.DynamicScale:
  """Flax's `DynamicScale`, with arrays where it would start with numbers.

  A fresh state then shares its dtypes and its compilation with a stepped one.
  """
  return dynamic_scale.DynamicScale(
    fin_steps=jnp.zeros((), jnp.int32),  # type: ignore[arg-type]
    scale=jnp.full((), scale, jnp.float32),  # type: ignore[arg-type]
    **options,
  )


def step_rng(state: Any, name: str = 'rng') -> jax.Array:
  """A key that depends only on the base key `extras[name]` and on the step."""
  if name not in state.extras:
    raise ValueError(
      f'The state has no extra named {name!r}. Create it with '
      f'extras={{{name!r}: jax.random.key(seed)}}.'
    )
  return jax.random.fold_in(state.extras[name], state.step)


def apply_gradient(
  state: State, grads: Any, *args: Any, finite: Any = None, **kwargs: Any
) -> State:
  """`state.apply_gradient`, which also updates each `Ema` and `Statistics`.

  Args:
    state: The state.
    grads: The gradients.
    *args: Passed on.
    finite: The flag from `DynamicScale.value_and_grad`. Where it is false, the
      step count advances and all else stays as it is in `state`.
    **kwargs: Passed on.
  """
  new = state.apply_gradient(grads, *args, **kwargs)
  updated: dict[str, Any] = {}
  for name, extra in state.extras.items():
    if isinstance(extra, Ema):
      updated[name] = extra.update(new.params)
    elif isinstance(extra, Statistics):
      updated[name] = extra.update(state.params, new.params, grads)
  new = new.replace_extras(**updated)
  if finite is None:
    return new
  return jax.tree.map(
    lambda a, b: a if a is b else jnp.where(finite, a, b),
    new,
    state.replace_step(new.step),
  )
