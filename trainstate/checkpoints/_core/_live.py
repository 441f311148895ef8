"""Describes a tree in memory, for saving it or for restoring into it."""

import collections
from collections.abc import Iterable, Mapping
import dataclasses
from typing import Any

import jax
import numpy as np

from trainstate._tree import _serialization
from trainstate.checkpoints._core import _declared
from trainstate.checkpoints._core import _leaves

_ARRAY_TYPES = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)
# Caches the last few descriptions. A run saves the same structure again and
# again, and training is blocked while it is being described.
_recent = collections.deque[tuple[object, dict[str, _leaves.Leaf]]](maxlen=4)


def optimizer_name(states: Mapping[Any, Any]) -> str | None:
  """Returns the names of the states' optimizers, joined by commas, if any."""
  names = []
  for state in states.values():
    optimizer = getattr(state, '_optimizer', state)
    if name := getattr(getattr(optimizer, 'optimizer_def', None), 'name', None):
      names.append(str(name))
  return ', '.join(names) or None


def states(flat: _serialization.FlatTree) -> dict[_leaves.Keys, Any]:
  """Returns the training states in a tree, by the keys that lead to each."""
  return {k: x for k, x in flat.nodes.items() if _serialization.is_state(x)}


def leaves(
  flat: _serialization.FlatTree, paths: Iterable[str], *, axes: bool = True
) -> dict[str, _leaves.Leaf]:
  """Describes entries of a tree, as a checkpoint records them.

  Args:
    flat: The tree.
    paths: The entries to describe.
    axes: Whether to find logical axis names, which is most of the cost.
  """
  paths = list(paths)
  found = states(flat)
  form = paths, axes, _form(flat), [*map(jax.tree.structure, found.values())]
  known = next((x for seen, x in tuple(_recent) if _equal(seen, form)), None)
  if known is None:
    known = _described(flat, paths, _logical_axes(found) if axes else {})
    _recent.append((form, known))
  result = dict(known)
  for path, leaf in known.items():
    if leaf.kind == 'python':
      result[path] = dataclasses.replace(leaf, value=flat.entries[path].value)
  return result


def _equal(a: object, b: object) -> bool:
  """Returns `a == b`, or false if the two cannot be compared."""
  try:
    return a == b
  except (TypeError, ValueError):  # A state's static field holds an array.
    return False


def _form(flat: _serialization.FlatTree) -> list[object]:
  """Lists the type of each node and leaf, and each array's shape and dtype."""
  form: list[object] = [type(node) for node in flat.nodes.values()]
  for keys, _, x, _ in flat.entries.values():
    if isinstance(x, _ARRAY_TYPES):
      weak = getattr(x, 'weak_type', False)
      form.append((keys, type(x), x.shape, x.dtype, weak))
    else:
      form.append((keys, type(x)))
  return form


def _described(
  flat: _serialization.FlatTree,
  paths: Iterable[str],
  axes: Mapping[str, tuple[Any, ...]],
) -> dict[str, _leaves.Leaf]:
  """Returns a `Leaf` for each path, with its axis names, role and owner."""
  plain = {path: _leaves.describe(path, flat.entries[path]) for path in paths}
  # Entries that are not selected may have any type. They get placeholders,
  # since their paths help to find the roles of the others.
  everything = {
    path: plain.get(path) or _leaves.Leaf(entry.keys, entry.containers, 'empty')
    for path, entry in flat.entries.items()
  }
  roles, owners = _declared.declare(flat, everything)
  return {
    path: dataclasses.replace(
      leaf,
      axes=axes.get(path) if leaf.is_array else None,
      role=roles.get(path),
      owner=owners.get(path),
    )
    for path, leaf in plain.items()
  }


def _logical_axes(states: Mapping[Any, Any]) -> dict[str, tuple[Any, ...]]:
  """Returns the logical axis names of the states' arrays, by path."""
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
    prefix = _leaves.prefix_of(keys)
    for path, entry in _serialization.FlatTree(specs).entries.items():
      if isinstance(entry.value, jax.sharding.PartitionSpec):
        axes[prefix + path] = tuple(entry.value)
  return axes
