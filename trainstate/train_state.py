"""The training state: parameters, optimizer slots and all that goes along."""

import abc
from collections.abc import Mapping
import copy
import dataclasses
import inspect
import typing
from typing import Any, Self

from flax import core
from flax import serialization as flax_serialization
from flax import struct
import jax
import jax.numpy as jnp

from trainstate import _serialization
from trainstate import _state_node
from trainstate import _summary
from trainstate import _trees
from trainstate import _variables
from trainstate import optimizers
from trainstate.optimizers import _base as optimizer_base

__all__ = ['EMPTY_DICT', 'FlaxOptimTrainState', 'InferenceState', 'TrainState']

EMPTY_DICT: core.FrozenDict = core.freeze({})

_INTERFACE = (
  'apply_gradient',
  'as_logical_axes',
  'replace_flax_mutables',
  'replace_params',
  'replace_step',
  'restore_state',
  'state_dict',
)


class TrainState(abc.ABC):  # noqa: B024 - the interface is structural.
  """What trainers, partitioners and checkpoints expect of a state.

  `isinstance` accepts any class that has the methods below, whether or not it
  derives from this one.
  """

  if typing.TYPE_CHECKING:
    # Declared for type checkers only: a real property here would become the
    # default of a subclass's dataclass field.
    @property
    def step(self) -> Any: ...
    @property
    def params(self) -> Any: ...
    @property
    def param_states(self) -> Any: ...
    @property
    def flax_mutables(self) -> Any: ...

  @classmethod
  def __subclasshook__(cls, other: type) -> bool:
    if cls is TrainState and all(hasattr(other, m) for m in _INTERFACE):
      return True
    return NotImplemented

  @typing.overload
  @staticmethod
  def create(
    optimizer_def: None,
    model_variables: Any,
    *,
    extras: Mapping[str, Any] | None = None,
  ) -> 'InferenceState': ...

  @typing.overload
  @staticmethod
  def create(
    optimizer_def: optimizers.OptimizerDef,
    model_variables: Any,
    *,
    extras: Mapping[str, Any] | None = None,
  ) -> 'FlaxOptimTrainState': ...

  @staticmethod
  def create(
    optimizer_def: Any,
    model_variables: Any,
    *,
    extras: Mapping[str, Any] | None = None,
  ) -> 'TrainState':
    """Makes a state at step 0.

    Args:
      optimizer_def: The optimizer, or `None` for an `InferenceState`.
      model_variables: The result of `model.init`, or an `nnx.State`.
      extras: Named pytrees to carry along; see `trainstate.extras`.
    """
    if optimizer_def is None:
      return InferenceState.create(model_variables, extras=extras)
    return FlaxOptimTrainState.create(
      optimizer_def, model_variables, extras=extras
    )

  def state_dict(self) -> dict[str, Any]:
    """Plain nested dicts that hold the state's own arrays."""
    raise NotImplementedError

  def restore_state(self, state_dict: Mapping[str, Any]) -> Self:
    """A state like this one, with the leaves of `state_dict`."""
    raise NotImplementedError

  def replace_params(self, params: Any) -> Self:
    """Swaps the parameters."""
    raise NotImplementedError

  def replace_flax_mutables(self, flax_mutables: Any) -> Self:
    """Swaps the collections other than the parameters."""
    raise NotImplementedError

  def replace_step(self, step: Any) -> Self:
    """Swaps the step. An optax optimizer's own counters stay as they are."""
    raise NotImplementedError

  def apply_gradient(
    self,
    grads: Any,
    learning_rate: Any = None,
    flax_mutables: Any = None,
    **extra: Any,
  ) -> Self:
    """Takes one optimizer step.

    Args:
      grads: Gradients with the same paths as `params`.
      learning_rate: This step's rate, unless the optimizer was built with one.
      flax_mutables: The new mutable collections. By default they are kept.
      **extra: Such as `value=`, for the optax transformations that take it.
    """
    raise NotImplementedError

  def as_logical_axes(self) -> Self:
    """The state with a logical `PartitionSpec` or `None` for each leaf."""
    raise NotImplementedError


@typing.dataclass_transform(
  frozen_default=True, field_specifiers=(dataclasses.field, struct.field)
)
class _State(TrainState):
  """What the two state classes share. Subclasses become dataclass pytrees."""

  def __init_subclass__(cls, kw_only: bool = False, **kwargs: Any):
    super().__init_subclass__(**kwargs)
    _state_node.register(cls, kw_only)
    flax_serialization.register_serialization_state(
      cls, lambda x: x.state_dict(), lambda x, state: x.restore_state(state)
    )

  if typing.TYPE_CHECKING:
    __dataclass_fields__: typing.ClassVar[dict[str, Any]]

    @property
    def params_axes(self) -> Any: ...
    @property
    def flax_mutables_axes(self) -> Any: ...
    @property
    def extras(self) -> Mapping[str, Any]: ...

  def replace(self, **changes: Any) -> Self:
    """Swaps fields, as `dataclasses.replace` does."""
    return dataclasses.replace(self, **changes)

  def replace_flax_mutables(self, flax_mutables: Any) -> Self:
    new = _variables.plain_mutables(flax_mutables, self.flax_mutables)
    return self.replace(flax_mutables=new)

  def replace_extras(self, **values: Any) -> Self:
    """Adds or swaps the named extras."""
    extras = {**self.extras, **values}
    frozen = isinstance(self.extras, core.FrozenDict)
    return self.replace(extras=core.freeze(extras) if frozen else extras)

  def for_inference(self) -> 'InferenceState':
    """The state without its optimizer and its extras."""
    return InferenceState(
      self.step,
      self.params,
      self.params_axes,
      self.flax_mutables,
      self.flax_mutables_axes,
    )

  def variables(self, params: Any = None) -> dict[str, Any]:
    """Variables for `model.apply`, with `params` for the state's if given."""
    params = self.params if params is None else params
    return {'params': params, **self.flax_mutables}

  def to_nnx(self, like: Any, params: Any = None) -> Any:
    """An `nnx.State` for `nnx.merge`.

    Args:
      like: The model's NNX state, abstract or not. It supplies the types and
        the metadata of the variables.
      params: Parameters to use in place of the state's.
    """
    return _variables.fill_nnx(like, self.variables(params))

  def _own_fields(self) -> dict[str, Any]:
    """The pytree fields that a subclass added."""
    return {
      field.name: getattr(self, field.name)
      for field in dataclasses.fields(self)
      if field.name not in _BUILT_IN_FIELDS
      and not _serialization.is_static_field(field)
    }

  def _side_parts(self) -> dict[str, Any]:
    """The state dict's entries beside `target` and `state`, unconverted."""
    fields = {
      name: value
      for name, value in self._own_fields().items()
      if _serialization.is_stored_field(self.__dataclass_fields__[name])
    }
    parts = dict(
      flax_mutables=self.flax_mutables, extras=self.extras, fields=fields
    )
    return {name: part for name, part in parts.items() if part}

  def _restore_side_parts(self, state_dict: Mapping[str, Any]) -> Self:
    own = self._side_parts()

    def restore(name: str) -> Any:
      like, given = own.get(name, {}), state_dict.get(name, {})
      if like is _serialization.UNUSED:
        return like
      _serialization.check_keys(name, like, given)
      return {
        key: _serialization.from_state_dict(
          value, given[key], f'{name}/{key}', adopt=not jax.tree.leaves(value)
        )
        for key, value in like.items()
      }

    mutables = state_dict.get('flax_mutables') or EMPTY_DICT
    return self.replace(
      flax_mutables=_adopt(self.flax_mutables, mutables, 'flax_mutables'),
      extras=restore('extras'),
      **restore('fields'),
    )

  def _split_for_checkpoint(self) -> _serialization.Node:
    """Like `state_dict` and `restore_state`, but keeping every container."""
    side = self._side_parts()

    def rebuild(new: dict[str, Any]) -> Any:
      state = self.restore_state({**new, **_serialization.to_state_dict(side)})
      if isinstance(self, InferenceState):  # It has frozen them.
        params = _serialization.from_state_dict(
          self.params, state.params, 'target'
        )
        state = state.replace_params(params)
      return state.replace(
        flax_mutables=new.get('flax_mutables', self.flax_mutables),
        extras=new.get('extras', self.extras),
        **new.get('fields', {}),
      )

    return _serialization.Node({**self.state_dict(), **side}, rebuild)

  def _side_axes(self, param_axes: Any) -> Self:
    """Replaces all but the optimizer's part by logical axes."""
    params = _trees.flatten(self.params)
    axes = _trees.flatten_specs(param_axes)

    def mirror(names: _trees.Names, leaf: Any) -> Any:
      for where in _trees.mirrored(names, params):
        if _trees.shape_of(leaf) == _trees.shape_of(params[names[where]]):
          return axes[names[where]]
      return None

    def of(tree: Any) -> Any:
      return jax.tree.map(
        lambda x, spec: x.as_logical_axes() if isinstance(x, _State) else spec,
        tree,
        _trees.map_with_names(mirror, tree),
        is_leaf=lambda x: isinstance(x, _State),
      )

    named = self.flax_mutables_axes or {}
    mutables = {
      name: _variables.specs(collection, named[name])
      for name, collection in (self.flax_mutables or {}).items()
      if name in named
    }
    return self.replace(
      params_axes=None,
      flax_mutables=_variables.plain_mutables(mutables, self.flax_mutables),
      flax_mutables_axes=None,
      extras=of(self.extras),
      **of(self._own_fields()),
    )

  def __repr__(self) -> str:
    try:
      parts = [f'step={_summary.describe_step(self.step)}']
      trees = {'params': self.params}
      if isinstance(self, FlaxOptimTrainState):
        parts.append(f'optimizer={self._optimizer.optimizer_def.name}')
        trees['param_states'] = self.param_states
      trees.update(self._side_parts())
    except AttributeError:  # Constructors accept stand-ins for the optimizer.
      return f'{type(self).__name__}(...)'
    parts += [f'{k}={_summary.describe_tree(v)}' for k, v in trees.items()]
    return f'{type(self).__name__}({", ".join(parts)})'


def _adopt(like: Any, given: Any, path: str) -> Any:
  tree = _serialization.from_state_dict(like, given, path, adopt=True)
  return core.freeze(tree) if isinstance(tree, dict) else tree


class FlaxOptimTrainState(_State):
  """A state that trains: an `Optimizer` and the model's other collections."""

  _optimizer: Any
  params_axes: Any = None
  flax_mutables: Any = EMPTY_DICT
  flax_mutables_axes: Any = None
  extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  @classmethod
  def create(  # type: ignore[override]
    cls,
    optimizer_def: Any,
    model_variables: Any,
    *,
    extras: Mapping[str, Any] | None = None,
    **fields: Any,
  ) -> Self:
    """As `TrainState.create`; `fields` are those that a subclass adds."""
    if not hasattr(optimizer_def, 'create'):
      raise TypeError(
        f'Expected an optimizer def, got a {type(optimizer_def).__name__}. '
        'Wrap an optax transformation in `optimizers.OptaxWrapper`.'
      )
    params, params_axes, *mutables = _variables.read(model_variables)
    if hasattr(optimizer_def, 'set_param_axes'):
      if params_axes is None:
        raise ValueError(
          'The optimizer supports params_axes for model-based partitioning, '
          'but the model is not emitting them.'
        )
      optimizer_def.set_param_axes(_variables.specs(params, params_axes))
      if isinstance(optimizer_def, optimizers.OptimizerDef):
        # The caller's def changes again when it meets another model.
        optimizer_def = copy.copy(optimizer_def)
    return cls(
      optimizer_def.create(params),
      params_axes,
      mutables[0] or EMPTY_DICT,
      mutables[1],
      dict(extras or {}),
      **fields,
    )

  @property
  def step(self) -> Any:
    return self._optimizer.state.step

  @property
  def params(self) -> Any:
    return self._optimizer.target

  @property
  def param_states(self) -> Any:
    return self._optimizer.state.param_states

  def state_dict(self) -> dict[str, Any]:
    side = _serialization.to_state_dict(self._side_parts())
    return {**self._optimizer.state_dict(), **side}

  def restore_state(self, state_dict: Mapping[str, Any]) -> Self:
    side = ('flax_mutables', 'extras', 'fields')
    main = {k: v for k, v in state_dict.items() if k not in side}
    if jax.tree.leaves(self.flax_mutables):
      known = _trees.flatten_specs(self.state_dict()['flax_mutables'])
      given = _trees.flatten(state_dict.get('flax_mutables'))
      unknown = [n for n in given if _trees.find_prefix(known, n) is None]
      _serialization.check_keys(
        'flax_mutables', (), ['/'.join(n) for n in unknown]
      )
    state = self.replace(_optimizer=self._optimizer.restore_state(main))
    return state._restore_side_parts(state_dict)

  def replace_params(self, params: Any) -> Self:
    target = _variables.unbox(params)
    return self.replace(_optimizer=self._optimizer.replace(target=target))

  def replace_step(self, step: Any) -> Self:
    state = self._optimizer.state.replace(step=step)
    return self.replace(_optimizer=self._optimizer.replace(state=state))

  def apply_gradient(
    self,
    grads: Any,
    learning_rate: Any = None,
    flax_mutables: Any = None,
    **extra: Any,
  ) -> Self:
    if inspect.isfunction(learning_rate):
      raise TypeError(
        '`learning_rate` is a schedule. Pass its value, `schedule(state.step)`.'
      )
    optimizer = self._optimizer.apply_gradient(
      _variables.plain_params(grads), learning_rate=learning_rate, **extra
    )
    state = self.replace(_optimizer=optimizer)
    if flax_mutables is None:
      return state
    return state.replace_flax_mutables(flax_mutables)

  @_trees.collector_paused()
  def as_logical_axes(self) -> Self:
    derive = optimizer_base.axes_method(self._optimizer.optimizer_def)
    axes = _variables.specs(self.params, self.params_axes)
    optimizer = derive(self._optimizer, axes)
    return self._side_axes(axes).replace(_optimizer=optimizer)


class InferenceState(_State):
  """A state without an optimizer."""

  step: Any
  params: Any
  params_axes: Any = None
  flax_mutables: Any = EMPTY_DICT
  flax_mutables_axes: Any = None
  extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  @classmethod
  def create(  # type: ignore[override]
    cls,
    model_variables: Any,
    *,
    extras: Mapping[str, Any] | None = None,
    **fields: Any,
  ) -> Self:
    """As `TrainState.create`; `fields` are those that a subclass adds."""
    params, params_axes, *mutables = _variables.read(model_variables)
    return cls(
      jnp.zeros((), jnp.int32),
      params,
      params_axes,
      mutables[0] or EMPTY_DICT,
      mutables[1],
      dict(extras or {}),
      **fields,
    )

  @property
  def param_states(self) -> Any:
    raise NotImplementedError('InferenceState has no optimizer states.')

  def apply_gradient(self, *args: Any, **kwargs: Any) -> Self:
    raise NotImplementedError(
      'InferenceState does not support `apply_gradient`. Create the state '
      'with an optimizer.'
    )

  def state_dict(self) -> dict[str, Any]:
    main = {'target': self.params, 'state': {'step': self.step}}
    return _serialization.to_state_dict({**main, **self._side_parts()})

  def restore_state(self, state_dict: Mapping[str, Any]) -> Self:
    if 'target' not in state_dict or 'step' not in state_dict.get('state', {}):
      raise ValueError(
        'A state dict needs `target` and `state/step`; this one has '
        f'{sorted(state_dict)}.'
      )
    # A training state's dict fits too: what only training needs is passed by.
    side = {'flax_mutables': state_dict.get('flax_mutables')}
    for name, own in self._side_parts().items():
      if name not in side:
        given = state_dict.get(name, {})
        side[name] = {key: given[key] for key in own if key in given}
    return self._restore_side_parts(side).replace(
      step=state_dict['state']['step'],
      params=_adopt(self.params, state_dict['target'], 'target'),
    )

  def replace_params(self, params: Any) -> Self:
    return self.replace(params=_variables.unbox(params))

  def replace_step(self, step: Any) -> Self:
    return self.replace(step=step)

  def as_logical_axes(self) -> Self:
    axes = _variables.specs(self.params, self.params_axes)
    return self._side_axes(axes).replace(step=None, params=axes)


_BUILT_IN_FIELDS = {
  field.name
  for cls in (FlaxOptimTrainState, InferenceState)
  for field in dataclasses.fields(cls)
}
