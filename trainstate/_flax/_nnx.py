"""Recognises and takes apart NNX's objects, without importing NNX.

A program that has such an object has imported NNX already. Other programs
should not have to wait for that import.
"""

from collections.abc import Callable, Sequence
import contextlib
import sys
from typing import Any

import jax

from trainstate._tree._types import PyTree

Path = tuple[str | int, ...]


def imported() -> Any:
  """Returns the module `flax.nnx` if it has been imported, or else `None`."""
  return sys.modules.get('flax.nnx')


def _is_a(x: object, name: str) -> bool:
  """Returns whether `x` is an instance of the NNX class with this name."""
  return isinstance(x, getattr(imported(), name, ()))


def is_state(x: object) -> bool:
  return _is_a(x, 'State')


def is_module(x: object) -> bool:
  """Returns whether `x` is an NNX module, or a node such as `nnx.Optimizer`."""
  return _is_a(x, 'Pytree')


def is_variable(x: object) -> bool:
  return _is_a(x, 'Variable')


def is_ref(x: object) -> bool:
  return isinstance(x, jax.Ref)


def variables(tree: Any) -> list[tuple[Path, Any]]:
  """Lists the variables and arrays of a module or `nnx.State`, with paths."""
  nnx = imported()
  if is_module(tree):
    _declare_tracers(tree)
  return list(nnx.to_flat_state(tree if is_state(tree) else nnx.state(tree)))


def _declare_tracers(module: Any) -> None:
  """Marks the attributes of a module that are tracers as data, in place.

  Flax treats a plain attribute as data if it is a concrete array, but as static
  if it is a tracer. It would then leave the tracer out of the module's state,
  and let it escape from its trace.
  """
  nnx = imported()
  for _, node in list(nnx.iter_graph(module)):
    for name, value in list(vars(node).items()) if is_module(node) else ():
      if isinstance(value, jax.core.Tracer) and _is_static(node, value):
        setattr(node, name, nnx.data(value))


def _is_static(module: Any, value: Any) -> bool:
  """Returns whether a module treats the attribute `value` as static data."""
  children = jax.tree.leaves(module, is_leaf=lambda x: x is not module)
  return not any(x is value or x is module for x in children)


def raw(variable: Any) -> PyTree:
  """Returns what an NNX variable holds, or any other argument as it is."""
  return variable.get_raw_value() if is_variable(variable) else variable


def value_of(variable: Any) -> PyTree:
  """Returns the value of an NNX variable, and reads it if it is a `jax.Ref`."""
  value = raw(variable)
  return value[...] if is_ref(value) else value


def collection_of(variable: Any) -> str:
  """Returns the name of the state's collection that holds an NNX variable."""
  if _is_a(variable, 'Param'):
    return 'params'
  if _is_a(variable, 'BatchStat'):
    return 'batch_stats'
  return variable.var_type.__name__ if is_variable(variable) else 'arrays'


def without_eager_sharding() -> contextlib.AbstractContextManager[Any]:
  """Returns a context in which NNX does not shard the variables it creates."""
  nnx = imported()
  return nnx.use_eager_sharding(False) if nnx else contextlib.nullcontext()


def flatten(
  tree: PyTree,
) -> tuple[list[Any], Callable[[Sequence[Any]], PyTree]]:
  """Flattens a tree so that rebuilding it keeps tied variables and refs.

  Returns:
    The leaves, with arrays in place of refs, and a function that builds the
    tree from such leaves. An abstract leaf takes the place of its ref.
  """
  for module in filter(is_module, jax.tree.leaves(tree, is_leaf=is_module)):
    _declare_tracers(module)
  leaves, structure = jax.tree.flatten(tree)
  refs = [is_ref(x) for x in leaves]
  first: dict[int, int] = {}
  origins = [
    first.setdefault(id(x), i) if is_variable(x) else i
    for i, x in enumerate(jax.tree.leaves(tree, is_leaf=is_variable))
  ]

  def unflatten(new: Sequence[Any]) -> PyTree:
    result = structure.unflatten(
      jax.new_ref(x) if ref and isinstance(x, jax.Array) else x
      for x, ref in zip(new, refs)
    )
    if len(set(origins)) == len(origins):
      return result
    nodes, outer = jax.tree.flatten(result, is_leaf=is_variable)
    return outer.unflatten(nodes[i] for i in origins)

  return [x[...] if ref else x for x, ref in zip(leaves, refs)], unflatten
