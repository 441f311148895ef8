"""The methods that every state has, whoever wrote its class."""

from collections.abc import Mapping
import typing
from typing import Any, Self

import jax

from trainstate._tree._types import PyTree

METHODS = (
  'apply_gradient',
  'as_logical_axes',
  'replace_flax_mutables',
  'replace_params',
  'replace_step',
  'restore_state',
  'state_dict',
)


class _Attribute:
  """A descriptor that makes an attribute visible on the class `TrainState`.

  T5X's protocol has these attributes. They are hidden from subclasses, where a
  dataclass would take them for the defaults of its fields.
  """

  def __set_name__(self, owner: type, name: str) -> None:
    self._name = name

  def __get__(self, state: Any, owner: Any) -> Any:
    is_root = owner.__name__ == 'TrainState' and Interface in owner.__bases__
    if state is None and is_root:
      return self
    return getattr(
      super(Interface, owner if state is None else state), self._name
    )


class Interface:
  """The members of `TrainState`."""

  if typing.TYPE_CHECKING:

    @property
    def step(self) -> jax.Array: ...
    @property
    def params(self) -> PyTree: ...
    @property
    def param_states(self) -> PyTree: ...
    @property
    def flax_mutables(self) -> PyTree: ...

  else:
    step, params = _Attribute(), _Attribute()
    param_states, flax_mutables = _Attribute(), _Attribute()

  def state_dict(self) -> dict[str, Any]:
    """Returns plain nested dicts that hold the state's own arrays."""
    raise NotImplementedError

  def restore_state(self, state_dict: Mapping[str, Any]) -> Self:
    """Undoes `state_dict`.

    Args:
      state_dict: The values.

    Returns:
      A state like this one, with the leaves of `state_dict`.

    Raises:
      ValueError: If the keys or the shapes do not fit.
    """
    raise NotImplementedError

  def replace_params(self, params: PyTree) -> Self:
    """Swaps the parameters.

    Args:
      params: The new ones: plain or boxed, a state dict's `target`, or an NNX
        module or its state.

    Returns:
      A changed copy of the state.
    """
    raise NotImplementedError

  def replace_flax_mutables(self, flax_mutables: PyTree) -> Self:
    """Swaps all the collections other than the parameters.

    Args:
      flax_mutables: The new collections, or an NNX module or its state.

    Returns:
      A changed copy of the state.
    """
    raise NotImplementedError

  def replace_step(self, step: jax.typing.ArrayLike) -> Self:
    """Swaps the step. An optax optimizer's own counters stay as they are.

    Args:
      step: The new step.

    Returns:
      A changed copy of the state.
    """
    raise NotImplementedError

  def apply_gradient(
    self,
    grads: PyTree,
    learning_rate: jax.typing.ArrayLike | None = None,
    flax_mutables: PyTree = None,
    **extra: Any,
  ) -> Self:
    """Takes one optimizer step.

    Args:
      grads: Gradients with the paths of `params`; frozen parameters need none.
        For Flax's fp8 layers, the gradient of `variables()`.
      learning_rate: This step's rate, unless the optimizer was built with one.
      flax_mutables: New values for some or all of the mutable collections, or
        an NNX module after its call. The other collections are kept.
      **extra: Arguments for the optax transformations that take them. Every
        optimizer accepts the loss as `value`.

    Returns:
      The state after the step.

    Raises:
      ValueError: If the gradients do not match the parameters, or there is no
        learning rate.
      TypeError: If `learning_rate` is a schedule and not its value.
    """
    raise NotImplementedError

  def as_logical_axes(self) -> Self:
    """Returns the state with a logical spec or `None` for each leaf."""
    raise NotImplementedError
