"""The optimizer interface: a static definition and a pytree of arrays."""

from collections.abc import Mapping
import dataclasses
from typing import Any

from flax import struct
import jax
import numpy as np
import optax

from trainstate import _serialization
from trainstate import _trees

NO_RATE = (
  '{name} has no learning rate. Give one when you build it, or at each step: '
  '`apply_gradient(grads, learning_rate=...)`.'
)


class OptimizerState(struct.PyTreeNode):
  """The step count, and the slots that the optimizer keeps."""

  step: Any
  param_states: Any


class OptimizerDef:
  """An update rule with its hyperparameters.

  Subclasses write `init_state` and `apply_gradient`. To be partitioned they add
  `derive_logical_axes(optimizer, param_logical_axes)`. If they have
  `set_param_axes(param_logical_axes)`, a state calls it before `create`.

  Defs compare by value, because jit compares them on every call.
  """

  def __init__(self, hyper_params: Any):
    self.hyper_params = hyper_params

  @property
  def name(self) -> str:
    """What summaries and checkpoints call this optimizer."""
    return type(self).__name__

  def init_state(self, params: Any) -> OptimizerState:
    """The state before the first step."""
    raise NotImplementedError

  def apply_gradient(
    self, hyper_params: Any, params: Any, state: OptimizerState, grads: Any
  ) -> tuple[Any, OptimizerState]:
    """The parameters and the state after one step."""
    raise NotImplementedError

  def update_hyper_params(self, **hyper_param_overrides: Any) -> Any:
    """Hyperparameters for one step. The key `hyper_params` swaps them all."""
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

  def create(self, target: Any) -> 'Optimizer':
    """An optimizer for the parameters `target`, at step 0."""
    return Optimizer(self, self.init_state(target), target)

  def state_dict(self, target: Any, state: OptimizerState) -> dict[str, Any]:
    """Plain nested dicts, under `target` and `state`."""
    return _serialization.to_state_dict({'target': target, 'state': state})

  def restore_state(
    self,
    opt_target: Any,
    opt_state: OptimizerState,
    state_dict: Mapping[str, Any],
  ) -> tuple[Any, OptimizerState]:
    """The leaves of `state_dict` in the structure of the first two."""
    _serialization.check_keys('', ('target', 'state'), state_dict)
    restore = _serialization.from_state_dict
    return (
      restore(opt_target, state_dict['target'], 'target'),
      restore(opt_state, state_dict['state'], 'state'),
    )

  def _applied_rate(self, rate: Any, step: Any) -> Any:
    """The rate of a step that is given `rate`, or `None` if unknown."""
    own = getattr(self.hyper_params, 'learning_rate', None)
    return own if rate is None else rate

  def _identity(self) -> Any:
    return vars(self)

  def __eq__(self, other: object) -> bool:
    return self is other or (
      isinstance(other, OptimizerDef)
      and type(self) is type(other)
      and _same(self._identity(), other._identity())
    )

  def __hash__(self) -> int:
    # `set_param_axes` changes a def, so only its type can go into the hash.
    return hash(type(self))


def axes_method(optimizer_def: Any) -> Any:
  """The def's `derive_logical_axes`, which is optional until it is needed."""
  if not hasattr(optimizer_def, 'derive_logical_axes'):
    raise ValueError(
      f"Optimizer '{type(optimizer_def).__name__}' requires a "
      '`derive_logical_axes` method to be used with named axis partitioning.'
    )
  return optimizer_def.derive_logical_axes


def _same(a: Any, b: Any) -> bool:
  """`==` for settings that may hold arrays."""
  leaves_a, structure_a = jax.tree.flatten(_comparable(a))
  leaves_b, structure_b = jax.tree.flatten(_comparable(b))
  return structure_a == structure_b and all(map(_same_leaf, leaves_a, leaves_b))


def _comparable(x: Any) -> Any:
  # JAX sorts a dict's keys, and those of a rule table may mix None and str.
  if isinstance(x, Mapping):
    return {repr(key): _comparable(value) for key, value in x.items()}
  return x


def _same_leaf(a: Any, b: Any) -> bool:
  if a is b:
    return True
  if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
    return False
  if _trees.is_key(a) and _trees.is_key(b):
    a, b = jax.random.key_data(a), jax.random.key_data(b)
  if isinstance(a, np.ndarray | jax.Array):
    return isinstance(b, np.ndarray | jax.Array) and np.array_equal(a, b)
  return not isinstance(b, np.ndarray | jax.Array) and bool(a == b)


class Optimizer(struct.PyTreeNode):
  """Parameters and their optimizer state, as one pytree."""

  optimizer_def: OptimizerDef = struct.field(pytree_node=False)
  state: Any
  target: Any

  def apply_gradient(
    self, grads: Any, **hyper_param_overrides: Any
  ) -> 'Optimizer':
    """Takes one step, with hyperparameters changed for this step only."""
    target, state = self.optimizer_def.apply_gradient(
      self.optimizer_def.update_hyper_params(**hyper_param_overrides),
      self.target,
      self.state,
      _trees.conform(grads, differentiated(self.target)),
    )
    return self.replace(target=target, state=state)

  def state_dict(self) -> dict[str, Any]:
    return self.optimizer_def.state_dict(self.target, self.state)

  def restore_state(self, state: Mapping[str, Any]) -> 'Optimizer':
    target, restored = self.optimizer_def.restore_state(
      self.target, self.state, state
    )
    return self.replace(target=target, state=restored)


def differentiated(params: Any) -> Any:
  """The part of `params` that has gradients."""
  return params.fast if isinstance(params, optax.LookaheadParams) else params
