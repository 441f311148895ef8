"""Keeps a step from changing a state's shardings, when no partitioner does.

Along an Explicit axis a result's type is restated. Along an Auto axis the
compiler splits a result wherever any of its operands is split, and the next
call would compile again. A trace does not show where the old value lies, so the
new operand is constrained, and the result takes further splits from the old.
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

# An array without names may be split all the same, so only a small one is
# gathered: a bias, a norm's scale, an adapter.
_SMALL = 1 << 18


def step(
  optimizer: Any, grads: PyTree, params_axes: PyTree, /, **options: Any
) -> Any:
  """`optimizer.apply_gradient`, which leaves each array where it lies."""
  if not _compiler_decides():
    return optimizer.apply_gradient(grads, **options)
  old = optimizer.target

  def apart(x: jax.Array, _: jax.Array, axes: _axes.Axes | None) -> jax.Array:
    """Keeps a parameter from taking on its slots' `optimizer_sharding`."""
    return x if axes is None or axes.slots is None else _held(x, axes)

  grads = _map(lambda x, _, axes: _held(x, axes), grads, old, params_axes)
  new = optimizer.apply_gradient(grads, **options)
  return new.replace(target=_map(apart, new.target, old, params_axes))


def mutables(new: PyTree, old: PyTree, mutables_axes: PyTree) -> PyTree:
  """New mutable collections, which lie as the old ones did."""

  def hold(x: jax.Array, old: jax.Array, axes: _axes.Axes | None) -> jax.Array:
    if x.dtype != old.dtype:
      return x
    return jnp.where(True, _held(x, axes), old)  # Makes `old` an operand.

  new = _shardings.typed_like(new, old)
  return _map(hold, new, old, mutables_axes) if _compiler_decides() else new


def _compiler_decides() -> bool:
  mesh = jax.sharding.get_abstract_mesh()
  free = bool(mesh.auto_axes) and not mesh.manual_axes and mesh.size > 1
  return free and not _shardings.is_partitioner_in_charge()


def _held(x: jax.Array, axes: _axes.Axes | None) -> jax.Array:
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
  """Applies `fn` to each traced array that differs from its old value."""
  olds, table = _trees.flatten(old), _axes.in_collection(old, collection)

  def apply(names: _trees.Names, x: Any) -> Any:
    before: Any = olds.get(names)
    traced = all(isinstance(each, jax.core.Tracer) for each in (x, before))
    if not traced or x is before or not x.ndim or x.shape != before.shape:
      return x
    return fn(x, before, table.get(names))

  return _trees.map_with_names(apply, new)
