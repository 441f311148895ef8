"""Keeps a training step from changing a state's shardings.

This is needed only when no partitioner fixes the shardings of the results.
Along an Explicit axis, a result is simply resharded like the old value. Along
an Auto axis, the compiler shards a result wherever any of its operands is
sharded, so the next call would compile again. A tracer does not show the old
value's sharding there. The new operand is therefore constrained by its axis
names, and the result inherits any further sharding from the old value.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from trainstate._flax import _axes
from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate._tree._types import PyTree

# An array without axis names may still be sharded. It is replicated only up to
# this many elements, as a bias, a norm's scale or an adapter has.
_SMALL = 1 << 18


def step(
  optimizer: Any, grads: PyTree, params_axes: PyTree, /, **options: Any
) -> Any:
  """Calls `optimizer.apply_gradient` so that each array keeps its sharding."""
  if not _compiler_decides():
    return optimizer.apply_gradient(grads, **options)
  old = optimizer.target

  def unlike_slots(
    x: jax.Array, _: jax.Array, axes: _axes.Axes | None
  ) -> jax.Array:
    """Keeps a parameter from taking on its slots' `optimizer_sharding`."""
    return x if axes is None or axes.slots is None else _constrained(x, axes)

  grads = _map(
    lambda x, _, axes: _constrained(x, axes), grads, old, params_axes
  )
  new = optimizer.apply_gradient(grads, **options)
  return new.replace(target=_map(unlike_slots, new.target, old, params_axes))


def mutables(new: PyTree, old: PyTree, mutables_axes: PyTree) -> PyTree:
  """Returns the new mutable collections, sharded like the old ones."""

  def like_old(
    x: jax.Array, old: jax.Array, axes: _axes.Axes | None
  ) -> jax.Array:
    if x.dtype != old.dtype:
      return x
    # This always picks `x`, but makes `old` an operand.
    return jnp.where(True, _constrained(x, axes), old)

  new = _shardings.typed_like(new, old)
  return _map(like_old, new, old, mutables_axes) if _compiler_decides() else new


def _compiler_decides() -> bool:
  """Returns whether the compiler is free to choose the results' shardings."""
  mesh = jax.sharding.get_abstract_mesh()
  free = bool(mesh.auto_axes) and not mesh.manual_axes and mesh.size > 1
  return free and not _shardings.is_partitioner_in_charge()


def _constrained(x: jax.Array, axes: _axes.Axes | None) -> jax.Array:
  """Constrains `x` as its axis names say, or replicates it if it is small."""
  mesh = jax.sharding.get_abstract_mesh()
  spec = PartitionSpec() if x.size <= _SMALL else None
  if axes is not None and any(axes.names):
    spec = axes.on_mesh(mesh, x.ndim)
  return x if spec is None else _shardings.constrain_auto(x, mesh, spec)


def _map(
  fn: Callable[[jax.Array, jax.Array, _axes.Axes | None], jax.Array],
  new: PyTree,
  old: PyTree,
  collection: PyTree,
) -> PyTree:
  """Replaces each traced array that has changed by `fn(new, old, axes)`."""
  olds, table = _trees.flatten(old), _axes.in_collection(old, collection)

  def apply(names: _trees.Names, x: Any) -> Any:
    before: Any = olds.get(names)
    traced = all(isinstance(each, jax.core.Tracer) for each in (x, before))
    if not traced or x is before or not x.ndim or x.shape != before.shape:
      return x
    return fn(x, before, table.get(names))

  return _trees.map_with_names(apply, new)
