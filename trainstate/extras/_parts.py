"""Finds and replaces extras, at any depth of a state's extras and fields."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax

from trainstate._state import _base
from trainstate._tree import _trees
from trainstate._tree._types import PyTree

State = TypeVar('State', bound=_base.StateBase)


def _searched(state: _base.StateBase) -> dict[str, Any]:
  """Returns the fields that may hold extras: `extras`, and a subclass's own."""
  return {'extras': state.extras, **state._own_fields()}


def find(state: _base.StateBase, *kinds: type) -> dict[_trees.Names, Any]:
  """Finds the objects of the given types in a state's extras and own fields.

  The result maps each object's path to the object. Another state inside this
  one is not searched.
  """
  nodes = _trees.flatten(
    _searched(state), lambda x: isinstance(x, (*kinds, _base.StateBase))
  )
  return {names: x for names, x in nodes.items() if isinstance(x, kinds)}


def replace(state: State, new: Mapping[_trees.Names, Any]) -> State:
  """Returns a copy of `state` with the objects at some paths replaced.

  The keys of `new` are paths that `find` returned.
  """
  kinds = (*map(type, new.values()), _base.StateBase)
  changed = {names[0] for names in new}
  fields = jax.tree.map_with_path(
    lambda path, x: new.get(_trees.names_of(path), x),
    {name: x for name, x in _searched(state).items() if name in changed},
    is_leaf=lambda x: isinstance(x, kinds),
  )
  return state.replace(**fields)


def mark_updated(follower: Any, params: PyTree) -> None:
  """Records that an `Ema` or a `Statistics` has been updated with `params`.

  A program may update a nested one by hand after `apply_gradient`, and the step
  must still count only once. The mark is not a field, so copies do not have it.
  """
  vars(follower)['_updated_with'] = jax.tree.leaves(params)


def is_updated(follower: Any, params: PyTree) -> bool:
  """Returns whether an `Ema` or a `Statistics` has already seen `params`.

  That is the case if `mark_updated` was called on it with the same array
  objects.
  """
  seen = vars(follower).get('_updated_with')
  if seen is None:
    return False
  return list(map(id, seen)) == list(map(id, jax.tree.leaves(params)))
