"""The training state: parameters, optimizer slots, mutables and extras."""

import abc
from collections.abc import Mapping
import dataclasses
import inspect
import typing
from typing import Any, NoReturn, Self, TypeAlias

from flax import core
import jax
import jax.numpy as jnp

from trainstate import optimizers
from trainstate._flax import _module
from trainstate._flax import _variables
from trainstate._state import _base
from trainstate._state import _gradients
from trainstate._state import _interface
from trainstate._state import _logical_axes
from trainstate._state import _mutables
from trainstate._state import _restoring
from trainstate._state import _steady
from trainstate._state import _subclasses
from trainstate._state._base import EMPTY_DICT
from trainstate._tree import _shardings
from trainstate._tree import _state_dicts
from trainstate._tree import _static
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate._tree._types import Step
from trainstate.optimizers import _multi
from trainstate.optimizers import _nnx_masks

__all__ = ['EMPTY_DICT', 'FlaxOptimTrainState', 'InferenceState', 'TrainState']

# The names that T5X has here for Flax's types.
FrozenDict = FrozenVariableDict = core.FrozenDict
MutableVariableDict = dict[str, Any]
VariableDict = Mapping[str, Any]

if typing.TYPE_CHECKING:  # A subclass has the members of the built-in states.
  _Members: TypeAlias = _base.StateBase
else:
  _Members = _interface.Interface


def _typed_by_class(
  create: Any,
) -> '_subclasses.Create[TrainState, FlaxOptimTrainState, InferenceState]':
  """Gives `TrainState.create` its type, and changes nothing at run time."""
  return create


class TrainState(_Members, abc.ABC):
  """What trainers, partitioners and checkpoints expect of a state.

  A subclass extends `FlaxOptimTrainState`: its annotations become fields, which
  its `create` takes by name. A subclass that is abstract, or has its own
  `params`, `step`, `__init__` or dataclass base, inherits only the interface.

  `isinstance` accepts any class that has these methods, whether or not it
  derives from this one.

  Examples:
    >>> import jax.numpy as jnp
    >>> from trainstate import TrainState, optimizers
    >>> class Agent(TrainState):
    ...   epsilon: float = 0.1
    >>> variables = {'params': jnp.ones(2)}
    >>> Agent.create(optimizers.sgd(0.1), variables, epsilon=0.5).epsilon
    0.5
  """

  @classmethod
  def __subclasshook__(cls, other: type) -> bool:
    methods = _interface.METHODS
    if cls is TrainState and all(hasattr(other, m) for m in methods):
      return True
    return NotImplemented

  def __init_subclass__(cls, **kwargs: Any):
    has_storage = issubclass(cls, _base.StateBase)
    if not (has_storage or _subclasses.implements_interface(cls, TrainState)):
      cls.__bases__ = tuple(
        FlaxOptimTrainState if base is TrainState else base
        for base in cls.__bases__
      )
    super().__init_subclass__(**kwargs)

  if typing.TYPE_CHECKING:

    def _accepts(self, other: Self, /) -> None: ...

    def for_inference(self) -> 'InferenceState':
      """Returns the state without its optimizer and extras."""

  @_typed_by_class
  @staticmethod
  def create(
    optimizer_def: optimizers.OptimizerDef | None,
    model_variables: _subclasses.Model,
    *,
    extras: Mapping[str, PyTree] | None = None,
    wrt: _gradients.Filter | None = None,
  ) -> 'TrainState':
    """Makes a state at step 0.

    Under `jax.set_mesh`, variables with axis names are sharded as those say,
    and slots follow their parameters.

    Args:
      optimizer_def: The optimizer, or `None` for an `InferenceState`.
      model_variables: The result of `model.init`, an `nnx.Module` or an
        `nnx.State`; or any pytree as `{'params': model}`. Its functions and
        strings, and all but the arrays of an Equinox module, are static.
      extras: Named pytrees to carry along; see `trainstate.extras`.
      wrt: The parameters to train, by default all: an NNX filter, or a regex
        for a whole path, in which a '/' inside a key may be spelt '%2F' as in a
        checkpoint. The rest have no slots and need no gradient.

    Returns:
      A `FlaxOptimTrainState`, or an `InferenceState`.

    Raises:
      TypeError: If the optimizer or the variables are of the wrong kind.
      ValueError: If there are no parameters, `wrt` matches none, or axis names
        are missing or do not fit the current mesh.

    Examples:
      >>> from flax import nnx
      >>> from trainstate import TrainState, optimizers
      >>> model = nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0))
      >>> adam = optimizers.adam(0.1)
      >>> state = TrainState.create(adam, model, wrt=nnx.LoRAParam)
      >>> sorted(state.params), sorted(state.param_states[0].mu)
      (['bias', 'kernel', 'lora'], ['lora'])
    """
    if optimizer_def is None:
      return InferenceState.create(model_variables, extras=extras)
    return FlaxOptimTrainState.create(
      optimizer_def, model_variables, extras=extras, wrt=wrt
    )


class FlaxOptimTrainState(TrainState, _base.StateBase):
  """A state that trains: an `Optimizer` and the model's other collections.

  Attributes:
    params_axes: The parameters' axis names, or `None`.
    flax_mutables: The collections other than the parameters.
    flax_mutables_axes: Their axis names, or `None`.
    extras: Named pytrees that are sharded and saved with the state.
  """

  _optimizer: Any
  params_axes: PyTree = None
  flax_mutables: PyTree = EMPTY_DICT
  flax_mutables_axes: PyTree = None
  extras: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)
  _graph: _module.Graph | None = _base.static_field()
  _static_leaves: _static.Leaves | None = _base.static_field()

  @classmethod
  def create(  # type: ignore[override]
    cls,
    optimizer_def: optimizers.OptimizerDef,
    model_variables: _subclasses.Model,
    *,
    extras: Mapping[str, PyTree] | None = None,
    wrt: _gradients.Filter | None = None,
    **fields: Any,
  ) -> Self:
    """Makes a state of this class at step 0.

    Args:
      optimizer_def: The optimizer.
      model_variables: As for `TrainState.create`.
      extras: As for `TrainState.create`.
      wrt: As for `TrainState.create`, unless a subclass has such a field.
      **fields: The fields that a subclass adds.

    Returns:
      The state.

    Raises:
      TypeError: As for `TrainState.create`.
      ValueError: As for `TrainState.create`.
    """
    if not hasattr(optimizer_def, 'create'):
      raise TypeError(
        f'Expected an optimizer def, got a {type(optimizer_def).__name__}. '
        'Wrap an optax transformation in `optimizers.OptaxWrapper`.'
      )
    read = _variables.read(model_variables)
    if wrt is not None and 'wrt' in cls.__dataclass_fields__:
      fields['wrt'] = wrt
    elif wrt is not None:
      optimizer_def = _gradients.restricted(
        optimizer_def, wrt, read.params, model_variables
      )
    optimizer_def = _logical_axes.pass_to_optimizer(optimizer_def, read)
    params = _shardings.on_devices(read.params)
    return cls._of_model(
      _nnx_masks.create(optimizer_def, params, model_variables),
      model=model_variables,
      read=read,
      extras=extras,
      fields=fields,
    )

  @property
  def step(self) -> jax.Array:
    """The number of steps taken."""
    return self._optimizer.state.step

  @property
  def params(self) -> PyTree:
    """The parameters, as plain arrays."""
    return _static.inserted(self._optimizer.target, self._static_params)

  @property
  def param_states(self) -> PyTree:
    """The optimizer's slots."""
    return self._optimizer.state.param_states

  def for_inference(self) -> 'InferenceState':
    """Drops the optimizer and the extras.

    Returns:
      A state with the weights to evaluate. Those are `params`, except with a
      schedule-free optimizer, which evaluates an average.
    """
    params = self._optimizer.target
    parts = map(jax.tree.leaves, (params, self._optimizer.state))
    # An abstract or a donated state has no values to compute the average from.
    if all(part and all(map(_trees.has_value, part)) for part in parts):
      params = _multi.evaluation_params(
        self._optimizer.optimizer_def, params, self._optimizer.state
      )
    return _for_inference(self, params)

  def state_dict(self) -> dict[str, Any]:
    side = _state_dicts.to_state_dict(self._side_parts())
    if self._static_params:
      side['target'] = _state_dicts.to_state_dict(self.params)
    return {**self._optimizer.state_dict(), **side}

  def restore_state(self, state_dict: Mapping[str, Any]) -> Self:
    return _restoring.training_state(self, state_dict)

  def replace_params(self, params: PyTree) -> Self:
    params = self._plain_params(params)
    leaves = _static.updated(self._static_leaves, {'params': params})
    target = _static.removed(params, _static.table_of(leaves, 'params'))
    optimizer = self._optimizer.replace(target=target)
    return self.replace(_optimizer=optimizer, _static_leaves=leaves)

  def replace_step(self, step: jax.typing.ArrayLike) -> Self:
    state = self._optimizer.state.replace(step=step)
    return self.replace(_optimizer=self._optimizer.replace(state=state))

  def apply_gradient(
    self,
    grads: PyTree,
    learning_rate: jax.typing.ArrayLike | None = None,
    flax_mutables: PyTree = None,
    **extra: Any,
  ) -> Self:
    if inspect.isfunction(learning_rate):
      raise TypeError(
        '`learning_rate` is a schedule. Pass its value, `schedule(state.step)`.'
      )
    grads, overwritten = self._plain_gradients(grads)
    if 'grad' in extra:
      extra['grad'] = self._plain_gradients(extra['grad'])[0]
    optimizer = _steady.step(
      self._optimizer,
      grads,
      self.params_axes,
      learning_rate=learning_rate,
      **extra,
    )
    state = _mutables.after_step(self, flax_mutables, overwritten)
    return state.replace(_optimizer=optimizer)

  @_trees.collector_paused()
  def as_logical_axes(self) -> Self:
    optimizer, axes = _logical_axes.of_optimizer(
      self._optimizer, self.params_axes
    )
    side = _logical_axes.of_side_parts(self, axes, **self._own_fields())
    return side.replace(_optimizer=optimizer)


class InferenceState(TrainState, _base.StateBase):
  """A state without an optimizer.

  Attributes:
    step: The number of steps taken.
    params: The parameters, as plain arrays.
    params_axes: The parameters' axis names, or `None`.
    flax_mutables: The collections other than the parameters.
    flax_mutables_axes: Their axis names, or `None`.
    extras: Named pytrees that are sharded and saved with the state.
  """

  step: Step
  params: PyTree
  params_axes: PyTree = None
  flax_mutables: PyTree = EMPTY_DICT
  flax_mutables_axes: PyTree = None
  extras: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)
  _graph: _module.Graph | None = _base.static_field()
  _static_leaves: _static.Leaves | None = _base.static_field()

  @classmethod
  def create(  # type: ignore[override]
    cls,
    model_variables: _subclasses.Model,
    *,
    extras: Mapping[str, PyTree] | None = None,
    **fields: Any,
  ) -> Self:
    """Makes a state of this class at step 0.

    Args:
      model_variables: As for `TrainState.create`.
      extras: As for `TrainState.create`.
      **fields: The fields that a subclass adds.

    Returns:
      The state.

    Raises:
      TypeError: As for `TrainState.create`.
      ValueError: As for `TrainState.create`.
    """
    read = _variables.read(model_variables)
    return cls._of_model(
      jnp.zeros((), jnp.int32),
      _static.inserted(read.params, read.static),
      model=model_variables,
      read=read,
      extras=extras,
      fields=fields,
    )

  @property
  def param_states(self) -> PyTree:
    """Raises `NotImplementedError`, as there is no optimizer."""
    raise NotImplementedError('InferenceState has no optimizer states.')

  def for_inference(self) -> 'InferenceState':
    """Returns the state without its extras."""
    return _for_inference(self, self.params)

  def apply_gradient(self, *args: Any, **kwargs: Any) -> NoReturn:
    """Is not supported, as there is no optimizer.

    Args:
      *args: Unused.
      **kwargs: Unused.

    Raises:
      NotImplementedError: Always.
    """
    raise NotImplementedError(
      'InferenceState does not support `apply_gradient`. Create the state '
      'with an optimizer.'
    )

  def state_dict(self) -> dict[str, Any]:
    main = {'target': self.params, 'state': {'step': self.step}}
    return _state_dicts.to_state_dict({**main, **self._side_parts()})

  def restore_state(self, state_dict: Mapping[str, Any]) -> Self:
    return _restoring.inference_state(self, state_dict)

  def _restore_containers(self, state_dict: Mapping[str, Any]) -> Self:
    state = self.restore_state(state_dict)  # It freezes the parameters.
    params = _state_dicts.from_state_dict(self.params, state.params, 'target')
    return state.replace_params(params)

  def replace_params(self, params: PyTree) -> Self:
    return self.replace(params=self._plain_params(params))

  def replace_step(self, step: jax.typing.ArrayLike) -> Self:
    return self.replace(step=step)

  def as_logical_axes(self) -> Self:
    axes = _logical_axes.of_params(self)
    side = _logical_axes.of_side_parts(self, axes, **self._own_fields())
    return side.replace(step=None, params=axes)


def _for_inference(state: _base.StateBase, params: PyTree) -> InferenceState:
  """Returns an `InferenceState` with `params` and the state's mutables."""
  params = _static.inserted(params, state._static_params)
  return InferenceState(
    state.step,
    params,
    state.params_axes,
    state.flax_mutables,
    state.flax_mutables_axes,
    _graph=state._graph,
  ).replace(params=params, flax_mutables=state.flax_mutables)
