"""A training step that also updates a state's extras."""

from collections.abc import Callable
import inspect
from typing import Any, TypedDict, TypeVar, Unpack
import warnings

from flax.training import dynamic_scale
import jax
import jax.numpy as jnp

from trainstate import train_state
from trainstate._flax import _variables
from trainstate._tree import _static
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.extras import _ema
from trainstate.extras import _guard
from trainstate.extras import _parts
from trainstate.extras import _statistics
from trainstate.optimizers import _leaf_kinds
from trainstate.optimizers import _multi
from trainstate.optimizers import _slots
from trainstate.optimizers import _updates

State = TypeVar('State', bound=train_state.TrainState)

_FOLLOWERS = (_ema.Ema, _statistics.Statistics)


class _ScaleOptions(TypedDict, total=False):
  growth_factor: float
  backoff_factor: float
  growth_interval: int
  minimum_scale: float | None


def loss_scale(
  scale: float = 65536.0, **options: Unpack[_ScaleOptions]
) -> dynamic_scale.DynamicScale:
  """Creates a dynamic loss scale, for training in float16.

  Args:
    scale: The scale to start with.
    **options: Other fields of Flax's `DynamicScale`, such as `growth_interval`.

  Returns:
    A `DynamicScale` that holds arrays where Flax's would start with numbers, so
    that the first step and the later ones share one compilation.
  """
  return dynamic_scale.DynamicScale(
    fin_steps=jnp.zeros((), jnp.int32),  # type: ignore[arg-type]
    scale=jnp.full((), scale, jnp.float32),  # type: ignore[arg-type]
    **options,
  )


def step_rng(
  state: train_state.TrainState,
  name: str = 'rng',
) -> jax.Array:
  """Derives this step's random key, which is the same in a resumed run.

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
  """Calls `state.apply_gradient`, and updates the extras.

  Each `Ema` and `Statistics` follows the optimizer's real updates, and so stays
  as it is on a step that is held back, as by `optax.MultiSteps` while it
  accumulates. `Statistics` describes the accumulated gradient. If a `Guard`
  skips the step, the step count advances and all else stays as it is in
  `state`. These may be at any depth of `state.extras`, or in a subclass's
  fields. Another state inside this one is left alone.

  If an optimizer accumulates gradients with code of your own, a step counts as
  an update of that optimizer only if it changes one of its parameters.

  Args:
    state: The state.
    grads: The gradients.
    *args: Passed on.
    finite: The flag from `DynamicScale.value_and_grad`. Where it is false, the
      step count advances and all else stays as it is in `state`.
    value: The loss, for a `Guard` and for the optimizers that use it. Under
      `shard_map` or `pmap`, pass its mean over the devices.
    **kwargs: Passed on.

  Returns:
    The state after the step.

  Raises:
    ValueError: If the state has a `Guard`, and `value` is not a scalar.
  """
  if value is not None and _takes_value(state):
    kwargs['value'] = value

  def step() -> State:
    new = state.apply_gradient(grads, *args, **kwargs)
    return _parts.replace(new, _updated_followers(state, new, grads, kwargs))

  applied, guards = _check_step(state, grads, value, finite)
  if guards and isinstance(applied, jax.core.Tracer):
    new = _step_if(applied, step, state)
  else:
    new = _new_state_if(applied, step(), state)
  new = _parts.replace(new, guards)
  for names, part in _parts.find(new, *_FOLLOWERS).items():
    if _is_nested(names) and _follows(part, new.params):
      _parts.mark_updated(part, new.params)
  return new


def _step_if(flag: jax.Array, step: Callable[[], State], old: State) -> State:
  """Returns `step()` if `flag` is true, and else `old` with its step advanced.

  It uses `lax.cond`, in which XLA updates a donated state in place. To select
  between two values of each slot, XLA would copy the old ones.
  """
  try:
    return jax.lax.cond(flag, step, lambda: old.replace_step(old.step + 1))
  except TypeError:  # The step changes the state's structure or its types.
    return _new_state_if(flag, step(), old)


def _new_state_if(flag: bool | jax.Array, new: State, old: State) -> State:
  """Returns `new` if `flag` is true, and otherwise `old` with the new step."""
  return new if flag is True else _select(flag, new, old.replace_step(new.step))


def _check_step(
  state: State,
  grads: PyTree,
  value: jax.typing.ArrayLike | None,
  finite: bool | jax.Array | None,
) -> tuple[bool | jax.Array, dict[_trees.Names, _guard.Guard]]:
  """Decides whether to apply a step, from `finite` and the state's guards.

  Returns that decision, and the updated guards by their paths in the state.
  """
  finite = True if finite is None else finite
  guards = _parts.find(state, _guard.Guard)
  if not guards:
    return finite, {}
  if value is not None and jnp.shape(value):
    raise ValueError(
      f'`value` has shape {jnp.shape(value)}. Pass the loss as a scalar, such '
      'as its mean over the batch.'
    )
  norm, routine = _gradient_norm(state, grads), jnp.logical_not(finite)
  for scale in _parts.find(state, dynamic_scale.DynamicScale).values():
    routine &= scale.scale > 1
  applied: bool | jax.Array = True
  for names, guard in guards.items():
    passed, guards[names] = _guard.judge(guard, value, norm, finite, routine)
    applied &= passed
  return applied, guards


def _gradient_norm(state: State, grads: PyTree) -> jax.Array:
  """Returns the global norm of the gradients that the optimizer will use."""
  # Reading those of frozen parameters would make the compiler compute them.
  frozen = _multi.frozen_paths(_optimizer_def(state), state.params)
  total = jnp.zeros((), jnp.float32)
  for names, x in _trees.flatten(_variables.plain_params(grads)).items():
    if names not in frozen and not _leaf_kinds.is_integer(x):
      total += jnp.sum(jnp.abs(x).astype(jnp.float32) ** 2)
  return jnp.sqrt(total)


def _optimizer_def(state: State) -> Any:
  """Returns the state's optimizer def, or `None` if it has none."""
  return getattr(getattr(state, '_optimizer', None), 'optimizer_def', None)


def _takes_value(state: State) -> bool:
  """Returns False if a subclass's `apply_gradient` has no `value` argument."""
  return any(
    parameter.name == 'value' or parameter.kind is parameter.VAR_KEYWORD
    for parameter in inspect.signature(state.apply_gradient).parameters.values()
  )


def _is_nested(names: _trees.Names) -> bool:
  """Returns whether a path is anything but a direct entry of `state.extras`."""
  return names[0] != 'extras' or len(names) > 2


def _updated_followers(
  old: State, new: State, grads: PyTree, options: dict[str, Any]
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
        stacklevel=4,
      )
      continue
    follower = follower.replace()  # Drops the mark of the step before.
    if isinstance(follower, _ema.Ema):
      moved = follower.update(new.params)
    else:
      used = _applied_gradients(old, grads, options)
      moved = follower.update(old.params, new.params, used)
    updated[names] = _select(applied, moved, follower)
  return updated


def _follows(
  follower: _ema.Ema | _statistics.Statistics, params: PyTree
) -> bool:
  """Returns whether an `Ema` or a `Statistics` was made for such parameters.

  It compares the paths, and for an `Ema` the shapes too.
  """

  def shapes(tree: PyTree) -> dict[_trees.Names, tuple[int, ...]]:
    return {n: _trees.shape_of(x) for n, x in _trees.flatten(tree).items()}

  params = _static.arrays(params)
  if isinstance(follower, _ema.Ema):
    return shapes(follower.params) == shapes(params)
  return {n[:-1] for n in shapes(follower.values)} == shapes(params).keys()


def _update_applied(old: State, new: State) -> bool | jax.Array:
  """Returns whether the optimizer made an update between `old` and `new`.

  It did not if it only accumulated the gradient, or skipped the step.
  """
  if _optimizer_def(old) is None:
    return True
  return _updates.was_applied(old._optimizer, new._optimizer)


def _applied_gradients(
  state: State, grads: PyTree, options: dict[str, Any]
) -> PyTree:
  """Returns the gradients that the optimizer applies in a step on `grads`.

  If it accumulates microbatches, they include the earlier microbatches.
  """
  if _optimizer_def(state) is None or not _slots.accumulators(state._optimizer):
    return grads
  options = {k: x for k, x in options.items() if k != 'flax_mutables'}
  grads, _ = state._plain_gradients(grads)
  return _slots.accumulated_gradients(state._optimizer, grads, options)


def _select(flag: bool | jax.Array, new: PyTree, old: PyTree) -> PyTree:
  """Returns the tree `new` if `flag` is true, and else the values of `old`.

  `flag` may be traced. A leaf that only `new` has is kept in both cases.
  """
  if flag is True:
    return new
  before = _trees.flatten(old)

  def select(names: _trees.Names, x: Any) -> Any:
    # A step may add a mutable collection, which has no old value.
    y = before.get(names, x)
    return x if x is y else jnp.where(flag, x, y)

  return _trees.map_with_names(select, new)
