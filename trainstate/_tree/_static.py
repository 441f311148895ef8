"""Separates a model's static leaves, such as functions, from its arrays.

jit and optimizers take only arrays. They are given the tree with `None` in
place of each static leaf, which is also the form of Equinox's gradients.
"""

from collections.abc import Mapping
import functools
import sys
import types
from typing import Any

import jax
import numpy as np

from trainstate._tree import _equality
from trainstate._tree import _trees
from trainstate._tree._types import PyTree

#: Static leaves, by path.
Table = Mapping[_trees.Names, Any]

_FUNCTIONS = (
  types.FunctionType,
  types.BuiltinFunctionType,
  types.MethodType,
  functools.partial,
  np.ufunc,
  jax.numpy.ufunc,
  type(jax.jit(abs)),
  type,
)
_SPECS = (jax.sharding.PartitionSpec, jax.sharding.Sharding)


def is_function(x: Any) -> bool:
  """Returns whether `x` is a function, a method or a class.

  Other callable objects do not count, since they may hold data.
  """
  return isinstance(x, _FUNCTIONS) or (
    callable(x) and hasattr(x, '__wrapped__')  # As `jax.custom_jvp` makes.
  )


def _is_equinox_module(x: Any) -> bool:
  return isinstance(x, getattr(sys.modules.get('equinox'), 'Module', ()))


def find(tree: PyTree, strings: bool = True) -> dict[_trees.Names, Any]:
  """Returns the leaves of a tree that JAX cannot trace, by path.

  Those are functions, strings (unless `strings` is false), and every leaf of an
  Equinox module that is not an array.
  """
  one_of_each_type = {type(x): x for x in jax.tree.leaves(tree)}.values()
  if all(_trees.is_array(x) and not is_function(x) for x in one_of_each_type):
    return {}
  table = {}
  for names, node in _trees.flatten(tree, _is_equinox_module).items():
    for below, x in _trees.flatten(node).items():
      is_data = _trees.is_array(x) or isinstance(x, _SPECS)
      is_static = is_function(x) or (strings and isinstance(x, str))
      if is_static or (_is_equinox_module(node) and not is_data):
        table[names + below] = x
  return table


def removed(tree: PyTree, table: Table) -> PyTree:
  """Returns `tree` with `None` at the paths in `table`."""
  if not table:
    return tree
  return _trees.map_with_names(lambda n, x: None if n in table else x, tree)


def arrays(tree: PyTree) -> PyTree:
  """Returns `tree` with `None` in place of each static leaf."""
  return removed(tree, find(tree))


def inserted(tree: PyTree, table: Table) -> PyTree:
  """Returns `tree` with the static leaves of `table` in place of `None`s."""
  if not table:
    return tree
  structure = jax.tree.structure(tree, is_leaf=lambda x: x is None)
  leaves = _trees.flatten_specs(tree).items()
  return structure.unflatten(
    table.get(n) if x is None else x for n, x in leaves
  )


class Leaves(_equality.Frozen):
  """The static leaves of a state, as static data of its pytree.

  Attributes:
    tables: The leaves in each of the state's fields that has any.
  """

  def __init__(self, tables: Mapping[str, Table]):
    self.tables = tables
    self._remember_settings()

  def _identity(self) -> Any:
    return self.tables

  def __repr__(self) -> str:
    return f'<{sum(map(len, self.tables.values()))} static leaves>'


def table_of(leaves: Leaves | None, field: str) -> Table:
  """Returns the static leaves in one field of a state, by path."""
  return {} if leaves is None else leaves.tables.get(field, {})


def updated(
  leaves: Leaves | None, fields: Mapping[str, PyTree]
) -> Leaves | None:
  """Returns a state's static leaves after these fields are replaced.

  Where a new value has `None` in place of a static leaf, that leaf is kept.
  """
  changes = {}
  for field, tree in fields.items():
    old = table_of(leaves, field)
    # Programs also fill states with names, such as axis names, as their leaves.
    new = find(tree, strings=any(isinstance(x, str) for x in old.values()))
    if old:
      holes = {n for n, x in _trees.flatten_specs(tree).items() if x is None}
      new = {n: x for n, x in old.items() if n in holes} | new
    if old.keys() != new.keys() or any(old[n] is not new[n] for n in old):
      changes[field] = new
  if not changes:
    return leaves
  tables = {**(leaves.tables if leaves else {}), **changes}
  tables = {field: table for field, table in tables.items() if table}
  return Leaves(tables) if tables else None
