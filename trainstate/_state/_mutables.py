"""Updates a state's mutable collections at the end of a step."""

from collections.abc import Mapping
from typing import TypeVar
import warnings

from trainstate._flax import _variables
from trainstate._flax import _writes
from trainstate._state import _base
from trainstate._state import _steady
from trainstate._tree import _serialization
from trainstate._tree._types import PyTree

State = TypeVar('State', bound=_base.StateBase)


def after_step(before: State, given: PyTree, overwritten: PyTree) -> State:
  """Returns the state with the mutable collections that a step has changed.

  `given` is the `flax_mutables` argument of `apply_gradient`, and `overwritten`
  has the next values of fp8 scales. Collections that neither has are kept.
  """
  state = before
  if given is not None:
    _writes.hand_out(getattr(before, 'params', None))
    state = before.replace_flax_mutables(given)
    _warn_of_new_parameters(before, state)
  old = before.flax_mutables or {}
  new = {} if given is None else state.flax_mutables
  if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
    return state
  new = dict(new)
  if overwritten is not None:
    new[_variables.OVERWRITTEN] = overwritten
  elif _variables.OVERWRITTEN in old.keys() - new.keys():
    warnings.warn(
      f"The fp8 scales in '{_variables.OVERWRITTEN}' do not change. "
      'Differentiate with respect to `state.variables()`, and pass that as '
      'the gradient; or pass their new values in `flax_mutables`.',
      stacklevel=3,
    )
  if not new:
    return before
  merged = _variables.plain_mutables({**old, **new}, before.flax_mutables)
  merged = _steady.mutables(merged, old, state.flax_mutables_axes)
  return state.replace(flax_mutables=merged)


def _warn_of_new_parameters(before: State, after: State) -> None:
  """Warns if a call has added a parameter to the state's NNX module."""
  old, new = before._graph, after._graph
  if old is None or new is None or new is old:
    return
  for path, collection in new.collections.items():
    if collection == 'params' and path not in old.collections:
      warnings.warn(
        f'The model has gained the parameter `{_serialization.path_of(path)}`, '
        'which the state does not keep or train. Call the model once before '
        '`TrainState.create`, so that it has all of its parameters.',
        stacklevel=4,
      )
