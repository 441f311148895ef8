"""Classifies subclasses of `TrainState`, and declares the type of `create`."""

import abc
from collections.abc import Mapping
import dataclasses
import typing
from typing import Any, Protocol, TypeAlias, TypeVar

from trainstate import optimizers
from trainstate._state import _gradients
from trainstate._tree._types import PyTree

if typing.TYPE_CHECKING:
  from flax import nnx

#: The result of `model.init`, an NNX module or state, or any other pytree.
Model: TypeAlias = 'Mapping[str, PyTree] | nnx.Module | nnx.State | PyTree'


def implements_interface(cls: type, interface: type) -> bool:
  """Returns whether a subclass of `interface` stores its values by itself.

  Such a class only declares that it has the methods. Any other subclass is
  meant to extend the library's state.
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
  """Returns whether `method` is a function that does not call `super()`."""
  return hasattr(method, '__code__') and 'super' not in method.__code__.co_names


Class = TypeVar('Class', contravariant=True)
Root = TypeVar('Root', covariant=True)
Training = TypeVar('Training', covariant=True)
Inference = TypeVar('Inference', covariant=True)
State = TypeVar('State', covariant=True)


class _Exactly(Protocol[Class]):
  """Matches `Class` itself, and none of its subclasses."""

  def _accepts(self, other: Class, /) -> None: ...


class _CreateBuiltIn(Protocol[Training, Inference]):
  """The signature of `create` when it is called on `TrainState` itself."""

  @typing.overload
  def __call__(
    self,
    optimizer_def: optimizers.OptimizerDef,
    model_variables: Model,
    *,
    extras: Mapping[str, PyTree] | None = None,
    wrt: _gradients.Filter | None = None,
  ) -> Training: ...

  @typing.overload
  def __call__(
    self,
    optimizer_def: None,
    model_variables: Model,
    *,
    extras: Mapping[str, PyTree] | None = None,
    wrt: _gradients.Filter | None = None,
  ) -> Inference: ...


class _CreateSubclass(Protocol[State]):
  """The signature of `create` when it is called on a subclass."""

  def __call__(
    self,
    optimizer_def: optimizers.OptimizerDef,
    model_variables: Model,
    *,
    extras: Mapping[str, PyTree] | None = None,
    wrt: _gradients.Filter | None = None,
    **fields: Any,
  ) -> State: ...


class Create(Protocol[Root, Training, Inference]):
  """The type of `create`, which depends on the class that it is called on."""

  @typing.overload
  def __get__(
    self, state: Any, cls: type[_Exactly[Root]]
  ) -> _CreateBuiltIn[Training, Inference]: ...
  @typing.overload
  def __get__(self, state: Any, cls: type[State]) -> _CreateSubclass[State]: ...
