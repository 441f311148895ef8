"""What a subclass of `TrainState` is, at run time and to a type checker."""

import abc
from collections.abc import Callable, Mapping
import dataclasses
import typing
from typing import Any, Protocol, TypeAlias, TypeVar

from trainstate import optimizers
from trainstate._state import _gradients
from trainstate._tree._types import PyTree

if typing.TYPE_CHECKING:
  from flax import nnx

  from trainstate import train_state

#: The result of `model.init`, an NNX module or state, or any other pytree.
Model: TypeAlias = 'Mapping[str, PyTree] | nnx.Module | nnx.State | PyTree'


def implements_interface(cls: type, interface: type) -> bool:
  """Whether a subclass of `interface` holds its values in its own way.

  Such a class only declares that it has the methods. Any other subclass wants
  to extend the library's state.
  """
  own = [base for base in cls.__mro__ if base not in interface.__mro__]
  members = {name: x for base in own for name, x in vars(base).items()}
  names = {*members}.union(*(getattr(c, '__annotations__', ()) for c in own))
  return (
    bool(names & {'__init__', 'params', 'step'})
    or all(_replaces(members.get(x)) for x in ('state_dict', 'restore_state'))
    or any(map(dataclasses.is_dataclass, own))
    or abc.ABC in cls.__bases__
    or any(getattr(x, '__isabstractmethod__', False) for x in members.values())
  )


def _replaces(method: Any) -> bool:
  """Whether a method exists, and does not build on `super()`."""
  return hasattr(method, '__code__') and 'super' not in method.__code__.co_names


if typing.TYPE_CHECKING:
  State = TypeVar('State', covariant=True)

  class _Base(Protocol):
    """Matches `TrainState` and none of its subclasses."""

    def _accepts(self, other: train_state.TrainState, /) -> None: ...

  class _CreateBuiltIn(Protocol):
    @typing.overload
    def __call__(
      self,
      optimizer_def: optimizers.OptimizerDef,
      model_variables: Model,
      *,
      extras: Mapping[str, PyTree] | None = None,
      wrt: _gradients.Filter | None = None,
    ) -> train_state.FlaxOptimTrainState: ...

    @typing.overload
    def __call__(
      self,
      optimizer_def: None,
      model_variables: Model,
      *,
      extras: Mapping[str, PyTree] | None = None,
      wrt: _gradients.Filter | None = None,
    ) -> train_state.InferenceState: ...

  class _CreateSubclass(Protocol[State]):
    def __call__(
      self,
      optimizer_def: optimizers.OptimizerDef,
      model_variables: Model,
      *,
      extras: Mapping[str, PyTree] | None = None,
      wrt: _gradients.Filter | None = None,
      **fields: Any,
    ) -> State: ...

  class Create(Protocol):
    """The type of `create`, which depends on the class that it is called on."""

    @typing.overload
    def __get__(self, state: Any, cls: type[_Base]) -> _CreateBuiltIn: ...  # type: ignore[overload-overlap]
    @typing.overload
    def __get__(
      self, state: Any, cls: type[State]
    ) -> _CreateSubclass[State]: ...


def typed_by_class(create: Callable[..., Any]) -> 'Create':
  """Gives `TrainState.create` its type, and changes nothing at run time."""
  return typing.cast('Create', create)
