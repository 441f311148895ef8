"""The optimizer interface: a static definition and a pytree of arrays."""

from collections.abc import Callable, Mapping
import contextlib
import dataclasses
from typing import Any, TypeAlias
import warnings

from flax import struct
import jax
import jax.numpy as jnp
import optax

from trainstate._tree import _equality
from trainstate._tree import _state_dicts
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate._tree._types import Step
from trainstate.optimizers import _explicit
from trainstate.optimizers import _gradient_shapes
from trainstate.optimizers import _leaf_kinds

#: An optimizer's settings: a dataclass, or any object that it understands.
HyperParams: TypeAlias = Any

NO_RATE = (
  '{name} has no learning rate. Give one when you build it, or at each step: '
  '`apply_gradient(grads, learning_rate=...)`.'
)


class OptimizerState(struct.PyTreeNode):
  """The arrays that an optimizer keeps between steps.

  Attributes:
    step: The number of steps taken, as an int32 scalar.
    param_states: The slots, such as Adam's two moments.
  """

  step: Step
  param_states: PyTree


class OptimizerDef(_equality.ByValue):
  """An update rule with its hyperparameters.

  Subclasses write `init_state` and `apply_gradient`. To be partitioned they add
  `derive_logical_axes(optimizer, param_logical_axes)`. If they have
  `set_param_axes(param_logical_axes)`, a state calls it before `create`.

  Defs with the same settings are equal, and so share a compilation. A function
  among them, such as a schedule, equals another with the same code and the same
  captured numbers. One that reads a global variable, a mutable object or an
  array equals only itself, and only for as long as what it reads is unchanged.

  Args:
    hyper_params: The settings that `apply_gradient` is given. The fields of a
      dataclass can be overridden at each step.

  Examples:
    >>> import jax.numpy as jnp
    >>> from trainstate import optimizers
    >>> optimizer = optimizers.sgd(0.5).create({'w': jnp.ones(2)})
    >>> optimizer.apply_gradient({'w': jnp.ones(2)}).target['w'].tolist()
    [0.5, 0.5]
  """

  _warned: frozenset[str] = frozenset()

  def __init__(self, hyper_params: HyperParams):
    self.hyper_params = hyper_params

  @property
  def name(self) -> str:
    """The optimizer's name in summaries and checkpoints."""
    return type(self).__name__

  def init_state(self, params: PyTree) -> OptimizerState:
    """Creates the state before the first step.

    Args:
      params: The parameters to train.

    Returns:
      The slots for `params`, at step 0.
    """
    raise NotImplementedError

  def apply_gradient(
    self,
    hyper_params: HyperParams,
    params: PyTree,
    state: OptimizerState,
    grads: PyTree,
  ) -> tuple[PyTree, OptimizerState]:
    """Takes one step.

    Args:
      hyper_params: The result of `update_hyper_params`.
      params: The parameters.
      state: The state before the step.
      grads: A gradient for each parameter.

    Returns:
      The parameters and the state after the step.
    """
    raise NotImplementedError

  def update_hyper_params(self, **hyper_param_overrides: Any) -> HyperParams:
    """Returns the hyperparameters for one step.

    Args:
      **hyper_param_overrides: New values, by name. `hyper_params` replaces them
        all, and a `learning_rate` of `None` changes nothing.

    Returns:
      The first argument for `apply_gradient`.

    Raises:
      ValueError: If the optimizer has no hyperparameter of a given name.
    """
    overrides = hyper_param_overrides
    hyper_params = overrides.pop('hyper_params', self.hyper_params)
    if overrides.get('learning_rate') is None:
      overrides.pop('learning_rate', None)
    if not overrides:
      return hyper_params
    if not dataclasses.is_dataclass(hyper_params):
      replace = getattr(
        hyper_params, 'replace', getattr(hyper_params, '_replace', None)
      )
      if replace is None:
        raise ValueError(
          f'{self.name} cannot take {", ".join(overrides)} at a step. Make its '
          '`hyper_params` a dataclass, or write `update_hyper_params`.'
        )
      return replace(**overrides)
    known = {field.name for field in dataclasses.fields(hyper_params)}
    if unknown := sorted(overrides.keys() - known):
      raise ValueError(
        f'{self.name} has no hyperparameter {", ".join(unknown)}. It has '
        f'{", ".join(sorted(known))}.'
      )
    return dataclasses.replace(hyper_params, **overrides)  # type: ignore[type-var]

  def create(self, target: PyTree) -> 'Optimizer':
    """Creates an optimizer at step 0.

    Args:
      target: The parameters to train.

    Returns:
      The parameters with their slots. On a mesh with Explicit axes, each slot
      is sharded like its parameter.
    """
    self._remember_settings()
    return Optimizer(self, _explicit.init(self.init_state, target), target)

  def state_dict(self, target: PyTree, state: OptimizerState) -> dict[str, Any]:
    """Converts parameters and state to plain nested dicts.

    Args:
      target: The parameters.
      state: Their optimizer state.

    Returns:
      The same arrays, under the keys `target` and `state`.
    """
    return _state_dicts.to_state_dict({'target': target, 'state': state})

  def restore_state(
    self,
    opt_target: PyTree,
    opt_state: OptimizerState,
    state_dict: Mapping[str, Any],
  ) -> tuple[PyTree, OptimizerState]:
    """Rebuilds the parameters and the state from the result of `state_dict`.

    Args:
      opt_target: Parameters with the structure to restore.
      opt_state: A state with the structure to restore.
      state_dict: The values.

    Returns:
      The parameters and the state, with the leaves of `state_dict`.

    Raises:
      ValueError: If the keys or the shapes differ.
    """
    _state_dicts.check_keys('', ('target', 'state'), state_dict)
    restore = _state_dicts.from_state_dict
    return (
      restore(opt_target, state_dict['target'], 'target'),
      restore(opt_state, state_dict['state'], 'state'),
    )

  def _applied_rate(self, rate: Any, step: Any) -> Any:
    """Returns the learning rate that a step really uses, or `None` if unknown.

    `rate` is the rate passed to that step, which may be `None`.
    """
    own = getattr(self.hyper_params, 'learning_rate', None)
    return own if rate is None else rate

  def _evaluation_params(self, params: PyTree, state: OptimizerState) -> PyTree:
    """Returns the weights to evaluate and serve, in the dtypes of `params`."""
    return params

  def _update_applied(
    self, old_state: OptimizerState, new_state: OptimizerState
  ) -> bool | jax.Array:
    """Returns whether the step between two states updated the parameters.

    It did not if it only accumulated a gradient, or was skipped.
    """
    return True

  def _warn_once(self, message: str) -> None:
    """Issues a warning, unless this optimizer has issued it before."""
    if message not in self._warned:
      self._warned |= {message}
      warnings.warn(message, stacklevel=3)

  def _warn_if_low_precision(self, params: PyTree) -> None:
    """Warns once if a parameter is a float of fewer than 32 bits."""
    for x in filter(_leaf_kinds.is_low_precision, jax.tree.leaves(params)):
      return self._warn_once(
        f'Training {jnp.result_type(x)} parameters as they are rounds most '
        'small updates away. Wrap the optimizer in `optimizers.low_precision`, '
        'or keep the parameters in float32.'
      )

  def _identity(self) -> Any:
    """Returns the settings that decide whether two optimizer defs are equal."""
    bookkeeping = ('_warned', '_last_record')
    return {k: v for k, v in vars(self).items() if k not in bookkeeping}


def hyper_params_for(
  optimizer_def: OptimizerDef, overrides: Mapping[str, Any]
) -> HyperParams:
  """Returns an optimizer's hyperparameters for a step with these overrides.

  If the optimizer does not accept the loss as `value`, that is left out.
  """
  if 'value' in overrides:
    # A user's def may refuse a name with any error. An error that has another
    # cause is raised again by the second call.
    with contextlib.suppress(Exception):
      return optimizer_def.update_hyper_params(**overrides)
  others = {name: x for name, x in overrides.items() if name != 'value'}
  return optimizer_def.update_hyper_params(**others)


def axes_method(optimizer_def: Any) -> Callable[..., 'Optimizer']:
  """Returns a def's `derive_logical_axes` method, or raises if it has none."""
  if not hasattr(optimizer_def, 'derive_logical_axes'):
    raise ValueError(
      f"Optimizer '{type(optimizer_def).__name__}' requires a "
      '`derive_logical_axes` method to be used with named axis partitioning.'
    )
  return optimizer_def.derive_logical_axes


class Optimizer(struct.PyTreeNode):
  """Parameters and their optimizer state, as one pytree.

  Attributes:
    optimizer_def: The update rule, which is static.
    state: Its `OptimizerState`.
    target: The parameters.
  """

  optimizer_def: OptimizerDef = struct.field(pytree_node=False)
  state: OptimizerState
  target: PyTree

  def apply_gradient(
    self, grads: PyTree, **hyper_param_overrides: Any
  ) -> 'Optimizer':
    """Takes one step.

    Args:
      grads: Gradients with the same paths as `target`.
      **hyper_param_overrides: Hyperparameters for this step only, such as
        `learning_rate`. Every optimizer accepts the loss as `value`, and most
        ignore it.

    Returns:
      The optimizer after the step.

    Raises:
      ValueError: If the gradients do not match the parameters, or there is no
        learning rate.
    """
    rule = self.optimizer_def

    def step(
      target: PyTree, state: Any, grads: PyTree, **overrides: Any
    ) -> Any:
      hyper_params = hyper_params_for(rule, overrides)
      return rule.apply_gradient(hyper_params, target, state, grads)

    if isinstance(rule, OptimizerDef):
      rule._remember_settings()
    trained = differentiated(self.target)
    grads = _trees.conform(grads, trained)
    _gradient_shapes.check(trained, grads)
    try:
      target, state = _explicit.update(
        step, self.target, self.state, grads, hyper_param_overrides
      )
    except TypeError:  # A `lax.cond`, as in MultiSteps, may have noticed first.
      _gradient_shapes.check(trained, grads, new_params=grads)
      raise
    _gradient_shapes.check(trained, grads, differentiated(target))
    return self.replace(target=target, state=state)

  def state_dict(self) -> dict[str, Any]:
    """Returns the arrays in plain nested dicts, under `target` and `state`."""
    return self.optimizer_def.state_dict(self.target, self.state)

  def restore_state(self, state: Mapping[str, Any]) -> 'Optimizer':
    """Returns this optimizer with the values of a state dict.

    Args:
      state: A state dict with the keys and shapes of this optimizer's.

    Returns:
      An optimizer like this one, with the leaves of `state`.

    Raises:
      ValueError: If the keys or the shapes differ.
    """
    target, restored = self.optimizer_def.restore_state(
      self.target, self.state, state
    )
    return self.replace(target=target, state=restored)


def differentiated(params: PyTree) -> PyTree:
  """Returns the part of `params` that has gradients.

  That is the fast half of `optax.LookaheadParams`, and otherwise all of them.
  """
  return params.fast if isinstance(params, optax.LookaheadParams) else params
