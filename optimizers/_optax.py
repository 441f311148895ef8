"""Wraps any optax transformation as an `OptimizerDef`."""

from collections.abc import Callable
import functools
from typing import Any
import warnings

from flax import core
import jax
import jax.numpy as jnp
import optax

from trainstate._tree import _state_dicts
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _base
from trainstate.optimizers import _leaf_kinds
from trainstate.optimizers import _nnx_masks
from trainstate.optimizers import _optax_axes
from trainstate.optimizers import _optax_states

RATE = 'learning_rate'


class OptaxWrapper(_base.OptimizerDef):
  """An optax transformation as an `OptimizerDef`.

  The transformation brings its own learning rate. It never sees integer
  parameters, which stay as they are and have no slots. For complex parameters
  it expects what optax does: the conjugate of `jax.grad`'s result.

  Args:
    optax_optimizer: Any transformation, such as `optax.adam(1e-3)`.

  Raises:
    TypeError: If `optax_optimizer` is not an optax transformation.

  Examples:
    >>> import jax.numpy as jnp
    >>> import optax
    >>> from trainstate import TrainState, optimizers
    >>> tx = optax.chain(optax.clip(1.0), optax.sgd(0.5))
    >>> variables = {'params': {'w': jnp.ones(2)}}
    >>> state = TrainState.create(optimizers.OptaxWrapper(tx), variables)
    >>> state.apply_gradient({'w': jnp.full(2, 9.0)}).params['w'].tolist()
    [0.5, 0.5]
  """

  _nnx_variables: _nnx_masks.Variables | None = None

  def __init__(self, optax_optimizer: optax.GradientTransformation):
    if not hasattr(optax_optimizer, 'update'):
      raise TypeError(
        'Expected an optax transformation such as `optax.adam(1e-3)`, got '
        f'{optax_optimizer!r}.'
      )
    super().__init__(hyper_params=None)
    self.optax_optimizer = optax_optimizer

  @property
  def name(self) -> str:
    """The optimizer's name in summaries and checkpoints."""
    return 'optax' if type(self) is OptaxWrapper else super().name

  def _origin(self) -> Any:
    return self.optax_optimizer

  def _applied_rate(self, rate: Any, step: Any) -> Any:
    return None

  def _evaluation_params(
    self, params: PyTree, state: _base.OptimizerState
  ) -> PyTree:
    return _optax_states.evaluation_params(params, state.param_states)

  def _update_applied(
    self, old_state: _base.OptimizerState, new_state: _base.OptimizerState
  ) -> bool | jax.Array:
    return _optax_states.update_applied(
      old_state.param_states, new_state.param_states
    )

  def init_state(self, params: PyTree) -> _base.OptimizerState:
    """Creates the state before the first step.

    Args:
      params: The parameters to train.

    Returns:
      The transformation's state as `param_states`, at step 0.

    Raises:
      ValueError: If `optax.lookahead` is not given `optax.LookaheadParams`.
    """
    slots = _unshared(_without_weak_types(self._init(params)), params)
    paired = isinstance(params, optax.LookaheadParams)
    if isinstance(slots, optax.LookaheadState) and not paired:
      raise ValueError(
        '`optax.lookahead` needs two copies of the parameters. Give '
        '`optax.LookaheadParams(fast, slow)` as the `params` collection.'
      )
    return _base.OptimizerState(jnp.zeros((), jnp.int32), slots)

  def _is_stock(self) -> bool:
    """Returns whether this is one of optax's optimizers, without user code."""
    return False

  def _init(self, params: Any, tx: Any = None) -> Any:
    """Calls optax's `init` on the parameters that are not integers."""
    tx = _nnx_masks.adapted(tx or self.optax_optimizer, self._nnx_variables)
    floats = _leaf_kinds.hide_integers(params, params)
    return _in_either_container(tx.init, floats)

  def update_hyper_params(
    self, **hyper_param_overrides: Any
  ) -> _base.HyperParams:
    """Collects the arguments of one step.

    Args:
      **hyper_param_overrides: `learning_rate`, and optax's extra arguments.

    Returns:
      The same, as a dict.
    """
    base = hyper_param_overrides.pop('hyper_params', None) or {}
    return {**base, **hyper_param_overrides}

  def _for_step(self, learning_rate: Any, params: Any) -> Any:
    """Returns the optax transformation for a step with this learning rate.

    A plain wrapper has its own rate, so it warns if the step gives one.
    """
    if learning_rate is not None:
      self._warn_once(
        f'The `learning_rate` of this step is ignored: {self.name} was built '
        'with its own. To set it at each step, build the optimizer without '
        'one, as in `optimizers.adamw()`.'
      )
    return self.optax_optimizer

  def _accepted(self, tx: Any, extra: dict[str, Any]) -> dict[str, Any]:
    """Returns the extra keyword arguments to pass to optax's `update`.

    It warns about those that are known to have no effect.
    """
    plain = type(tx) is optax.GradientTransformation
    # A line search hands any other arguments on to its function.
    closed = plain or (
      self._is_stock() and not {'value_fn', 'obj_fn'} & {*extra}
    )
    if closed and (unknown := sorted(extra.keys() - {'value', 'grad'})):
      warnings.warn(
        f'{self.name} ignores {", ".join(unknown)}. A step takes '
        '`learning_rate` and `flax_mutables`; the factory takes the rest.',
        stacklevel=4,
      )
    return {} if plain else extra

  def apply_gradient(
    self,
    hyper_params: _base.HyperParams,
    params: PyTree,
    state: _base.OptimizerState,
    grads: PyTree,
  ) -> tuple[PyTree, _base.OptimizerState]:
    """Takes one step.

    Args:
      hyper_params: The result of `update_hyper_params`.
      params: The parameters.
      state: The `OptimizerState` before the step.
      grads: A gradient for each parameter.

    Returns:
      The parameters and the state after the step.

    Raises:
      ValueError: If the optimizer has no learning rate.
    """
    extra = dict(hyper_params or {})
    tx = self._for_step(extra.pop(RATE, None), params)
    extra = self._accepted(tx, extra)
    tx = _nnx_masks.adapted(tx, self._nnx_variables)
    self._warn_if_low_precision(params)

    def update(own: PyTree) -> Any:
      trained = _base.differentiated(own)
      return _update(
        tx,
        _leaf_kinds.hide_integers(grads, trained),
        state.param_states,
        _leaf_kinds.hide_integers(own, own),
        **_without_integers(extra, trained),
      )

    updates, slots = _in_either_container(update, params)
    floats = _leaf_kinds.hide_integers(params, params)
    stepped = optax.apply_updates(floats, _trees.conform(updates, floats))
    new_state = state.replace(
      step=state.step + 1, param_states=_without_weak_types(slots)
    )
    return _leaf_kinds.show_integers(stepped, params), new_state

  def derive_logical_axes(
    self, optimizer: _base.Optimizer, param_logical_axes: PyTree
  ) -> _base.Optimizer:
    """Derives each slot's logical axes from those of its parameter.

    Args:
      optimizer: The optimizer, which may be abstract.
      param_logical_axes: A `PartitionSpec` or `None` for each parameter.

    Returns:
      The optimizer with a logical `PartitionSpec` or `None` for each leaf.
    """
    slots = _optax_axes.slot_axes(
      optimizer.state.param_states,
      optimizer.target,
      param_logical_axes,
      self._init,
    )
    return optimizer.replace(
      target=param_logical_axes, state=_base.OptimizerState(None, slots)
    )

  def state_dict(
    self, target: PyTree, state: _base.OptimizerState
  ) -> dict[str, Any]:
    """Converts parameters and state to plain nested dicts.

    Args:
      target: The parameters.
      state: Their optimizer state.

    Returns:
      The same arrays, under the keys `target` and `state`. The parts of the
      optax state that hold nothing are left out.
    """
    return {
      'target': _state_dicts.to_state_dict(target),
      'state': _state_dicts.to_state_dict(state, keep_empty=False),
    }


def _update(tx: Any, /, *args: PyTree, **extra: Any) -> tuple[PyTree, PyTree]:
  """Calls `tx.update`, without `value` if some part of `tx` refuses that."""
  try:
    return tx.update(*args, **extra)
  except TypeError as error:
    if "unexpected keyword argument 'value'" not in str(error):
      raise
  extra.pop('value', None)
  return tx.update(*args, **extra)


def _without_weak_types(slots: PyTree) -> PyTree:
  """Makes weakly typed slots strongly typed, with the same dtypes.

  Otherwise a fresh and a stepped state could differ, and jit would compile
  twice.
  """
  return jax.tree.map(
    lambda x: x.astype(x.dtype) if getattr(x, 'weak_type', False) else x, slots
  )


def _unshared(slots: PyTree, params: PyTree) -> PyTree:
  """Copies each slot that is the same array as a parameter or another slot.

  jit cannot donate one buffer twice.
  """
  seen = set(map(id, jax.tree.leaves(params)))

  def own(x: Any) -> Any:
    shared = isinstance(x, jax.Array) and id(x) in seen
    seen.add(id(x))
    return x.copy() if shared else x

  return jax.tree.map(own, slots)


def _without_integers(extra: dict[str, Any], params: PyTree) -> dict[str, Any]:
  """Adapts a line search's arguments to parameters with hidden integers.

  `grad` loses its integer leaves, and `value_fn` and `obj_fn` get the integer
  parameters put back before they are called.
  """
  if not _leaf_kinds.has_integers(params) and 'grad' not in extra:
    return extra

  def of_all(fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn)  # optax reads the signature.
    def call(floats: PyTree, *args: Any, **kwargs: Any) -> Any:
      return fn(_leaf_kinds.show_integers(floats, params), *args, **kwargs)

    return call

  result = dict(extra)
  for name in extra.keys() & {'value_fn', 'obj_fn'}:
    result[name] = of_all(extra[name])
  if 'grad' in extra:
    result['grad'] = _leaf_kinds.hide_integers(extra['grad'], params)
  return result


def _in_either_container(work: Callable[[Any], Any], params: Any) -> Any:
  """Calls `work(params)`, and on failure retries with dicts (un)frozen.

  optax needs a mask to be a `FrozenDict` exactly if the parameters are one, and
  users mix the two.
  """
  try:
    return work(params)
  except ValueError as error:
    if not isinstance(params, dict | core.FrozenDict):
      raise
    other = core.freeze if isinstance(params, dict) else core.unfreeze
    try:
      return work(other(params))
    except (ValueError, TypeError):
      raise error from None
