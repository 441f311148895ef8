"""Converts trees to state dicts, which are plain nested dicts, and back."""

from typing import Any

import jax
import numpy as np

from trainstate._tree import _serialization
from trainstate._tree import _static
from trainstate._tree import _trees
from trainstate._tree._serialization import INSIDE


def to_state_dict(tree: Any, *, keep_empty: bool = True) -> Any:
  """Converts a tree to nested dicts with string keys. Leaves are not copied."""
  node = _serialization.split(tree)
  if node is None:
    return tree
  if INSIDE in node.children:
    return to_state_dict(node.children[INSIDE], keep_empty=keep_empty)
  result = {}
  for key, child in node.children.items():
    value = to_state_dict(child, keep_empty=keep_empty)
    if keep_empty or type(value) is not dict or value:
      result[str(key)] = value
  return result


def shape_message(path: str, stored: Any, expected: Any) -> str:
  """Returns the error message for a stored array of an unexpected shape."""
  return (
    f'Shape of `{path}` in checkpoint {tuple(stored)} does not match expected '
    f'{tuple(expected)}.'
  )


def from_state_dict(
  like: Any, state: Any, path: str, *, adopt: bool = False
) -> Any:
  """Returns the leaves of `state`, arranged in the containers of `like`.

  Args:
    like: The tree whose structure the result has.
    state: A state dict, or any tree with the same keys.
    path: The path of `like`, for error messages.
    adopt: Where the keys differ, take those of `state` and do not raise.
  """
  node = _serialization.split(like)
  if node is not None and INSIDE in node.children:
    inside = from_state_dict(node.children[INSIDE], state, path, adopt=adopt)
    return node.rebuild({INSIDE: inside})
  given = _serialization.split(state)
  while given is not None and INSIDE in given.children:
    state = given.children[INSIDE]
    given = _serialization.split(state)
  if node is None and given is None:
    return _checked_leaf(like, state, path)
  if node is None or given is None:
    if adopt:
      return state
    if _holds_no_data(like) and _holds_no_data(state):
      return like
    raise ValueError(
      f'`{path}` is a leaf on one side and a subtree on the other: expected '
      f'{type(like).__name__}, got {type(state).__name__}.'
    )

  have = {str(key): child for key, child in given.children.items()}
  new = {
    key: from_state_dict(
      child, have[str(key)], f'{path}/{_serialization.escape(key)}', adopt=adopt
    )
    for key, child in node.children.items()
    if str(key) in have
  }
  known = {str(key): key for key in node.children}
  if known.keys() != have.keys():
    if adopt:
      return {
        known.get(k, k): new.get(known.get(k), v) for k, v in have.items()
      }
    check_keys(
      path,
      [
        k
        for k in known
        if k in have or not _holds_no_data(node.children[known[k]])
      ],
      [k for k in have if k in known or not _holds_no_data(have[k])],
    )
  return node.rebuild({**node.children, **new})


def check_keys(path: str, expected: Any, given: Any) -> None:
  """Raises a `ValueError` that lists the missing and unknown keys, if any."""
  prefix = f'{path}/' if path else ''
  missing = sorted(prefix + key for key in set(expected) - set(given))
  unknown = sorted(prefix + key for key in set(given) - set(expected))
  if missing or unknown:
    raise ValueError(
      f'The state dict does not fit. Missing: {_trees.listing(missing)}. '
      f'Unknown: {_trees.listing(unknown)}. `state_utils.merge_state` fills '
      'gaps and `state_utils.intersect_state` drops surplus keys.'
    )


def _holds_no_data(tree: Any) -> bool:
  """Returns whether a tree has no leaves, or only functions."""
  return all(map(_static.is_function, jax.tree.leaves(tree)))


def _checked_leaf(like: Any, leaf: Any, path: str) -> Any:
  """Returns `leaf` after checking that it has the shape of `like`.

  If `like` is a PRNG key, raw key data is converted to a key first.
  """
  if not (_trees.is_array(like) and _trees.is_array(leaf)):
    return leaf
  raw = isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype == np.uint32
  if raw and _trees.is_key(like) and leaf.ndim > like.ndim:
    leaf = _trees.wrap_key_data(leaf, like.dtype)
  if tuple(leaf.shape) != tuple(like.shape):
    raise ValueError(shape_message(path, leaf.shape, like.shape))
  return leaf
