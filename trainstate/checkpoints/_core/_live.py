"""What saves and restores both ask of live objects."""

from collections.abc import Iterable, Mapping
import dataclasses
from typing import Any

import jax

from trainstate import _serialization
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves


def check_iterator(iterator: Any) -> None:
  if not (hasattr(iterator, 'get_state') and hasattr(iterator, 'set_state')):
    raise _errors.CheckpointError(
      f'A {type(iterator).__name__} cannot be checkpointed: a data iterator '
      "needs `get_state` and `set_state`, as Grain's have. TensorFlow's "
      'iterators are not supported.'
    )


def optimizer_name(states: Mapping[Any, Any]) -> str | None:
  names = []
  for state in states.values():
    optimizer = getattr(state, '_optimizer', state)
    if name := getattr(getattr(optimizer, 'optimizer_def', None), 'name', None):
      names.append(str(name))
  return ', '.join(names) or None


def states(flat: _serialization.FlatTree) -> dict[_leaves.Keys, Any]:
  """The states in a tree, by the keys that lead to each."""
  return {k: x for k, x in flat.nodes.items() if _serialization.is_state(x)}


def leaves(
  flat: _serialization.FlatTree, paths: Iterable[str]
) -> dict[str, _leaves.Leaf]:
  """Describes these entries of a tree, as a checkpoint records them."""
  axes = _logical_axes(states(flat))
  result = {}
  for path in paths:
    leaf = _leaves.describe(path, flat.entries[path])
    if leaf.is_array and path in axes:
      leaf = dataclasses.replace(leaf, axes=axes[path])
    result[path] = leaf
  return result


def _logical_axes(states: Mapping[Any, Any]) -> dict[str, tuple[Any, ...]]:
  axes = {}
  for keys, state in states.items():
    if not (hasattr(state, 'params_axes') and hasattr(state, 'for_inference')):
      continue
    if state.params_axes is None and state.flax_mutables_axes is None:
      continue
    try:
      specs = state.as_logical_axes()
    except ValueError:  # The optimizer has no axes, but the parameters do.
      specs = state.for_inference().as_logical_axes()
    prefix = _serialization.path_of(keys) + '/' if keys else ''
    for path, entry in _serialization.FlatTree(specs).entries.items():
      if isinstance(entry.value, jax.sharding.PartitionSpec):
        axes[prefix + path] = tuple(entry.value)
  return axes
