"""A training step that also updates a state's extras."""

import inspect
from typing import Any, TypeVar
import warnings

from flax.training import dynamic_scale
import jax
import jax.numpy as jnp

from trainstate import optimizers
from trainstate import train_state
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.extras import _ema
from trainstate.extras import _parts
from trainstate.extras import _statistics

State = TypeVar('State', bound=train_state.FlaxOptimTrainState)

_FOLLOWERS = (_ema.Ema, _statistics.Statistics)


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
  value: jax.typing.ArrayLike | None = None,
  **kwargs: Any,
) -> State:
  """Calls `state.apply_gradient`, and updates each `Ema` and `Statistics`.

  They may be at any depth of `state.extras`, or in a subclass's fields. They
  follow the optimizer's real updates, and so stay as they are on a step that it
  holds back, as `optax.MultiSteps` does while it accumulates. Another state
  inside this one is left alone, with its extras.

  Args:
    state: The state.
    grads: The gradients.
    *args: Passed on.
    finite: The flag from `DynamicScale.value_and_grad`. Where it is false, the
      step count advances and all else stays as it is in `state`.
    value: The loss, for the optimizers that use it.
    **kwargs: Passed on.

  Returns:
    The state after the step.
  """
  if value is not None and _takes_value(state):
    kwargs['value'] = value
  new = state.apply_gradient(grads, *args, **kwargs)
  followers = _updated_followers(state, new, grads)
  new = _parts.replace(new, followers)
  if finite is not None:
    new = _select(finite, new, state.replace_step(new.step))
  for names, part in _parts.find(new, *_FOLLOWERS).items():
    if names in followers and _is_nested(names):
      _parts.mark_updated(part, new.params)
  return new


def _takes_value(state: State) -> bool:
  """Returns False if a subclass's `apply_gradient` has no `value` argument."""
  return any(
    parameter.name == 'value' or parameter.kind is parameter.VAR_KEYWORD
    for parameter in inspect.signature(state.apply_gradient).parameters.values()
  )


def _is_nested(names: _trees.Names) -> bool:
  return names[0] != 'extras' or len(names) > 2


def _updated_followers(
  old: State, new: State, grads: PyTree
) -> dict[_trees.Names, Any]:
  """Returns each `Ema` and `Statistics` after the step from `old` to `new`."""
  followers = _parts.find(old, *_FOLLOWERS)
  if not followers:
    return {}
  applied, updated = _update_applied(old, new), {}
  for names, follower in followers.items():
    if _is_nested(names) and not _follows(follower, old.params):
      warnings.warn(
        f'`{"/".join(names)}` is not updated, because it was not created from '
        "this state's parameters. Create it from `state.params`, or hold it "
        'outside the state and call its `update` yourself.',
        stacklevel=3,
      )
      continue
    follower = follower.replace()  # Drops the mark of the step before.
    if isinstance(follower, _ema.Ema):
      moved = follower.update(new.params)
    else:
      moved = follower.update(old.params, new.params, grads)
    updated[names] = _select(applied, moved, follower)
  return updated


def _follows(
  follower: _ema.Ema | _statistics.Statistics, params: PyTree
) -> bool:
  """Returns whether `follower` was created from a tree like `params`."""

  def shapes(tree: PyTree) -> dict[_trees.Names, tuple[int, ...]]:
    return {n: _trees.shape_of(x) for n, x in _trees.flatten(tree).items()}

  if isinstance(follower, _ema.Ema):
    return shapes(follower.params) == shapes(params)
  return {n[:-1] for n in shapes(follower.values)} == shapes(params).keys()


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
