"""What long runs carry beside the parameters: EMA, loss scale, rng, statistics.

Put them in `TrainState.create(..., extras={...})` and step with
`extras.apply_gradient`. They are sharded, saved and donated with the state.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from flax import struct
from flax.training import dynamic_scale
import jax
import jax.numpy as jnp
import optax

from trainstate import optimizers
from trainstate import train_state
from trainstate._flax import _variables
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _leaf_kinds

__all__ = ['Ema', 'Statistics', 'apply_gradient', 'loss_scale', 'step_rng']

State = TypeVar('State', bound=train_state.FlaxOptimTrainState)


def _check_decay(decay: float) -> None:
  if not 0 <= decay < 1:
    raise ValueError(f'`decay` must be in [0, 1), such as 0.999; got {decay}.')


def _wide(x: jax.Array) -> jax.Array:
  """A copy of `x`: in float32 or complex64, unless it holds integers."""
  if _leaf_kinds.is_integer(x):
    return jnp.copy(x)
  return jnp.array(x, jnp.complex64 if jnp.iscomplexobj(x) else jnp.float32)


class Ema(struct.PyTreeNode):
  """An exponential moving average of the parameters, in float32.

  Integer parameters are copied, not averaged. If a restore is allowed to miss
  the average, it starts from the restored parameters.

  Attributes:
    params: The average.
    decay: The weight of the past at each update.

  Examples:
    >>> import jax.numpy as jnp
    >>> from trainstate import TrainState, extras, optimizers
    >>> params = {'w': jnp.zeros(())}
    >>> state = TrainState.create(
    ...   optimizers.sgd(1.0),
    ...   {'params': params},
    ...   extras={'ema': extras.Ema.create(params, decay=0.75)},
    ... )
    >>> state = extras.apply_gradient(state, {'w': -jnp.ones(())})
    >>> float(state.extras['ema'].for_inference(state).params['w'])
    0.25
  """

  params: PyTree
  decay: float = struct.field(pytree_node=False)

  @classmethod
  def create(cls, params: PyTree, decay: float = 0.999) -> 'Ema':
    """Creates an average that starts at `params`.

    Args:
      params: The parameters. They are copied, so that both can be donated.
      decay: The weight of the past at each update.

    Returns:
      The average.

    Raises:
      ValueError: If `decay` is not in [0, 1).
    """
    _check_decay(decay)
    return cls(jax.tree.map(_wide, _variables.plain_params(params)), decay)

  def update(self, params: PyTree) -> 'Ema':
    """Moves the average towards `params`.

    Args:
      params: The parameters after an update.

    Returns:
      The new average.
    """

    def moved(mean: jax.Array, x: jax.Array) -> jax.Array:
      if _leaf_kinds.is_integer(x):
        return jnp.copy(x)
      # In this form the average of a frozen parameter stays equal to it.
      return mean + (1 - self.decay) * (x.astype(mean.dtype) - mean)

    params = _trees.conform(params, self.params)
    return self.replace(params=jax.tree.map(moved, self.params, params))

  def for_inference(
    self, state: train_state.FlaxOptimTrainState | train_state.InferenceState
  ) -> train_state.InferenceState:
    """Makes an inference state with the averaged parameters.

    Args:
      state: The state that this average follows.

    Returns:
      `state.for_inference()`, with the average in place of its parameters.
    """
    params = _trees.conform(self.params, state.params)
    return state.for_inference().replace_params(params)


class Statistics(struct.PyTreeNode):
  """Scalars that describe each parameter's training.

  A parameter without a gradient counts as having a gradient of zero. The real
  and imaginary parts of a complex one count as separate elements.

  Attributes:
    count: The number of updates seen.
    values: For each parameter, the latest `param_norm`, `grad_norm`,
      `update_norm` and `update_ratio` (the update's norm over the parameter's),
      and the running `grad_mean`, `grad_variance`, `update_mean` and
      `update_variance` of its elements.
    decay: The weight of the past in the running values.
  """

  count: jax.Array
  values: PyTree
  decay: float = struct.field(pytree_node=False)

  @classmethod
  def create(cls, params: PyTree, decay: float = 0.99) -> 'Statistics':
    """Creates statistics for `params`, with every value at zero.

    Args:
      params: The parameters.
      decay: The weight of the past in the running values.

    Returns:
      The statistics.

    Raises:
      ValueError: If `decay` is not in [0, 1).
    """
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

  def update(
    self, params: PyTree, new_params: PyTree, grads: PyTree
  ) -> 'Statistics':
    """Takes in one update.

    Args:
      params: The parameters before it.
      new_params: The parameters after it.
      grads: The gradients, in any form that `apply_gradient` takes.

    Returns:
      The new statistics.

    Raises:
      ValueError: If a gradient belongs to no parameter.
    """
    count = self.count + 1
    # The newest step's share of a decayed average without start-up bias.
    weight = (1 - self.decay) / (1 - self.decay ** count.astype(jnp.float32))
    old_values = _trees.flatten(self.values)
    new_leaves, gradients = _trees.flatten(new_params), _by_path(grads, params)

    def describe(names: _trees.Names, param: jax.Array) -> dict[str, jax.Array]:
      old, new = _real(param), _real(new_leaves[names])
      grad = _real(gradients.get(names, 0.0))
      result = {'param_norm': _norm(old)}
      for what, x in (('grad', grad), ('update', new - old)):
        mean = old_values[(*names, f'{what}_mean')]
        variance = old_values[(*names, f'{what}_variance')]
        shift = x.mean() - mean
        result[f'{what}_norm'] = _norm(x)
        result[f'{what}_mean'] = mean + weight * shift
        result[f'{what}_variance'] = (1 - weight) * (
          variance + weight * shift**2
        ) + weight * x.var()
      norm = result['param_norm']
      ratio = jnp.where(norm > 0, result['update_norm'] / norm, 0.0)
      return {**result, 'update_ratio': ratio}

    values = _trees.map_with_names(describe, params)
    return self.replace(count=count, values=_trees.conform(values, self.values))


def _norm(x: jax.Array) -> jax.Array:
  return jnp.sqrt(jnp.sum(x * x))


def _real(x: jax.typing.ArrayLike) -> jax.Array:
  """The numbers in `x` as float32. Keys and `float0` gradients hold none."""
  if _trees.is_key(x) or jnp.result_type(x) == jax.dtypes.float0:
    return jnp.zeros(())
  if jnp.iscomplexobj(x):
    x = jnp.stack([jnp.real(x), jnp.imag(x)])
  return jnp.asarray(x, jnp.float32)


def _by_path(grads: PyTree, params: PyTree) -> dict[_trees.Names, jax.Array]:
  """The gradients that there are, by the path of their parameter."""
  if isinstance(grads, Mapping) and '_overwrite_with_gradient' in grads:
    grads = grads['params']  # Flax's form for fp8.
  grads = _variables.plain_params(grads)
  if isinstance(params, optax.LookaheadParams):
    grads = optax.LookaheadParams(getattr(grads, 'fast', grads), None)
  found, known = _trees.flatten(grads), _trees.flatten(params)
  if unknown := ['/'.join(names) for names in found if names not in known]:
    raise ValueError(
      f'These gradients belong to no parameter: {_trees.listing(unknown)}. '
      'Differentiate with respect to `state.params`.'
    )
  return found


def loss_scale(
  scale: float = 65536.0, **options: float | None
) -> dynamic_scale.DynamicScale:
  """Creates a dynamic loss scale, for training in float16.

  Args:
    scale: The scale to start with.
    **options: Other fields of Flax's `DynamicScale`, such as `growth_interval`.

  Returns:
    A `DynamicScale` that holds arrays where Flax's would start with numbers. A
    fresh state so shares its dtypes and its compilation with a stepped one.
  """
  return dynamic_scale.DynamicScale(
    fin_steps=jnp.zeros((), jnp.int32),  # type: ignore[arg-type]
    scale=jnp.full((), scale, jnp.float32),  # type: ignore[arg-type]
    **options,  # type: ignore[arg-type]
  )


def step_rng(
  state: train_state.FlaxOptimTrainState | train_state.InferenceState,
  name: str = 'rng',
) -> jax.Array:
  """Derives this step's random key, which a resumed run derives alike.

  Args:
    state: The state.
    name: The extra that holds the base key.

  Returns:
    A key that depends only on the base key and on the step.

  Raises:
    ValueError: If the state has no such extra.
  """
  if name not in state.extras:
    raise ValueError(
      f'The state has no extra named {name!r}. Create it with '
      f'extras={{{name!r}: jax.random.key(seed)}}.'
    )
  return jax.random.fold_in(state.extras[name], state.step)


def apply_gradient(
  state: State,
  grads: PyTree,
  *args: Any,
  finite: bool | jax.Array | None = None,
  **kwargs: Any,
) -> State:
  """Calls `state.apply_gradient`, and updates each `Ema` and `Statistics`.

  They follow the optimizer's real updates, and so stay as they are on a step
  that it holds back, as `optax.MultiSteps` does while it accumulates.

  Args:
    state: The state.
    grads: The gradients.
    *args: Passed on.
    finite: The flag from `DynamicScale.value_and_grad`. Where it is false, the
      step count advances and all else stays as it is in `state`.
    **kwargs: Passed on.

  Returns:
    The state after the step.
  """
  new = state.apply_gradient(grads, *args, **kwargs)
  updated: dict[str, Any] = {}
  for name, extra in state.extras.items():
    if isinstance(extra, Ema):
      updated[name] = extra.update(new.params)
    elif isinstance(extra, Statistics):
      updated[name] = extra.update(state.params, new.params, grads)
  if updated:
    old = {name: state.extras[name] for name in updated}
    updated = _select(_update_applied(state, new), updated, old)
  new = new.replace_extras(**updated)
  if finite is None:
    return new
  return _select(finite, new, state.replace_step(new.step))


def _update_applied(old: State, new: State) -> bool | jax.Array:
  rule = getattr(getattr(old, '_optimizer', None), 'optimizer_def', None)
  if not isinstance(rule, optimizers.OptimizerDef):
    return True
  return rule._update_applied(old._optimizer.state, new._optimizer.state)


def _select(flag: bool | jax.Array, new: PyTree, old: PyTree) -> PyTree:
  if flag is True:
    return new
  return jax.tree.map(
    lambda a, b: a if a is b else jnp.where(flag, a, b), new, old
  )
