"""Reads and sets the shardings of arrays, on mesh axes of any type.

On an Explicit axis the sharding is part of an array's type, so a tracer has it
too. On an Auto axis only a concrete array has one.
"""

from collections.abc import Container, Iterable, Iterator
import contextlib
import contextvars
from typing import Any, TypeAlias, TypeVar

import jax
from jax.sharding import AbstractMesh
from jax.sharding import Mesh
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec
import numpy as np

from trainstate._tree import _trees
from trainstate._tree._types import PyTree

AnyMesh: TypeAlias = Mesh | AbstractMesh
T = TypeVar('T')
M = TypeVar('M', bound=AnyMesh)

_partitioned = contextvars.ContextVar('partitioned', default=False)


@contextlib.contextmanager
def partitioner_in_charge() -> Iterator[None]:
  """Tells new states that a partitioner will place them, so they need not."""
  token = _partitioned.set(True)
  try:
    yield
  finally:
    _partitioned.reset(token)


def is_partitioner_in_charge() -> bool:
  """Returns whether a partitioner will shard the states that are made now."""
  return _partitioned.get()


def current_mesh() -> AnyMesh | None:
  """Returns the mesh set by `jax.set_mesh`, or `None` if there is none.

  Inside a trace the result is an abstract mesh.
  """
  abstract = jax.sharding.get_abstract_mesh()
  if abstract.empty:
    return None
  with contextlib.suppress(ValueError):  # Raised inside a trace.
    concrete = jax.sharding.get_mesh()
    if concrete.abstract_mesh == abstract:
      return concrete
  return abstract


def enter(mesh: AnyMesh | None) -> contextlib.AbstractContextManager[Any]:
  """Returns a context that makes `mesh` the current mesh, even in a trace.

  With `None`, there is no current mesh in the context.
  """
  if mesh is None:  # JAX 0.8's `set_mesh` does not take `None`.
    mesh = Mesh(np.empty((), object), ())
  try:
    return jax.set_mesh(mesh)  # type: ignore[arg-type]
  except ValueError:  # Inside another jit, or with no devices at all.
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def with_axis_type(mesh: M, axis_type: jax.sharding.AxisType) -> M:
  """Returns a copy of a mesh in which every axis has the given type."""
  return mesh.update(axis_types=(axis_type,) * len(mesh.axis_names))


def as_tuple(entry: Any) -> tuple[str, ...]:
  """Returns the mesh axes in one entry of a `PartitionSpec`, as a tuple."""
  if isinstance(entry, str):
    return (entry,)
  axes = entry if isinstance(entry, Iterable) else ()  # Or `UNCONSTRAINED`.
  return tuple(axis for axis in axes if axis is not None)


def entries(spec: PartitionSpec | None, rank: int) -> list[tuple[str, ...]]:
  """Returns a tuple of mesh axes for each dimension, padded to `rank`."""
  given = [as_tuple(entry) for entry in spec or ()]
  return given + [()] * (rank - len(given))


def is_sharded(spec: PartitionSpec | None) -> bool:
  """Returns whether a spec shards any dimension over a mesh axis."""
  return any(entries(spec, 0))


def of(leaf: Any) -> NamedSharding | None:
  """Returns a leaf's `NamedSharding`, or `None` if it has none.

  That of a tracer shows only the Explicit axes.
  """
  source = jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
  sharding = getattr(source, 'sharding', None)
  named = isinstance(sharding, NamedSharding) and not sharding.mesh.empty
  return sharding if named else None


def unless_replicated(leaf: Any) -> NamedSharding | None:
  """Returns a leaf's `NamedSharding`, or `None` if the leaf is replicated."""
  sharding = of(leaf)
  return sharding if sharding and is_sharded(sharding.spec) else None


def on_current_mesh(sharding: NamedSharding) -> NamedSharding | None:
  """Returns the same sharding on the current mesh.

  The result is `None` unless that mesh has devices, and the same shape as the
  sharding's own.
  """
  mesh = current_mesh()
  fits = isinstance(mesh, Mesh) and dict(mesh.shape) == dict(
    sharding.mesh.shape
  )
  return sharding.update(mesh=mesh) if fits else None


def on_devices(tree: T) -> T:
  """Moves abstract arrays from an abstract mesh to the current mesh."""

  def bind(x: Any) -> Any:
    sharding = of(x) if isinstance(x, jax.ShapeDtypeStruct) else None
    if sharding is None or isinstance(sharding.mesh, Mesh):
      return x
    return x.update(sharding=on_current_mesh(sharding) or sharding)

  return tree if current_mesh() is None else jax.tree.map(bind, tree)


def put(leaf: Any, mesh: AnyMesh, spec: PartitionSpec) -> Any:
  """Shards a concrete, traced or abstract array over `mesh` as `spec` says."""
  sharding = NamedSharding(mesh, spec)
  if isinstance(leaf, jax.ShapeDtypeStruct):
    return leaf.update(sharding=sharding)
  if isinstance(mesh, Mesh) and not isinstance(leaf, jax.core.Tracer):
    return jax.device_put(leaf, sharding)
  return constrain(leaf, mesh, spec)


def move(x: Any, sharding: jax.sharding.Sharding) -> jax.Array:
  """Calls `jax.device_put` on a concrete array, which may be offloaded."""
  try:
    return jax.device_put(x, sharding)
  except jax.errors.JaxRuntimeError:
    if not isinstance(x, jax.Array) or x.sharding.memory_kind != 'pinned_host':
      raise
  # On a CPU, JAX 0.12's `device_put` refuses a step's offloaded results. This
  # form works there, but JAX 0.8 cannot compile it.
  return jax.jit(_to_device, out_shardings=sharding)(x)


def _to_device(x: jax.Array) -> jax.Array:
  return jax.device_put(x, jax.memory.Space.Device)


def constrain(x: jax.Array, mesh: AnyMesh, spec: PartitionSpec) -> jax.Array:
  """Applies a spec to `x`, on a mesh with Explicit axes, Auto axes or both."""
  NamedSharding(mesh, spec)  # Raises at an axis that the mesh lacks.
  if mesh.explicit_axes:
    x = reshard_explicit(x, mesh, spec)
  return constrain_auto(x, mesh, spec) if mesh.auto_axes else x


def reshard_explicit(
  x: jax.Array, mesh: AnyMesh, spec: PartitionSpec
) -> jax.Array:
  """Reshards `x` along those mesh axes in `spec` that are Explicit."""
  return jax.sharding.reshard(x, along(mesh.explicit_axes, mesh, spec))


def constrain_auto(
  x: jax.Array, mesh: AnyMesh, spec: PartitionSpec
) -> jax.Array:
  """Constrains `x` along those mesh axes in `spec` that are Auto."""
  return jax.lax.with_sharding_constraint(x, along(mesh.auto_axes, mesh, spec))


def along(
  axes: Container[str], mesh: AnyMesh, spec: PartitionSpec
) -> NamedSharding:
  """Returns the sharding for `spec`, without the mesh axes not in `axes`."""
  kept = [tuple(a for a in e if a in axes) or None for e in entries(spec, 0)]
  return NamedSharding(mesh, PartitionSpec(*kept))


def typed_like(tree: T, like: PyTree) -> T:
  """Gives each array the Explicit sharding of the one at its path in `like`."""
  if not jax.sharding.get_abstract_mesh().explicit_axes:
    return tree
  old = _trees.flatten(like)

  def retyped(names: _trees.Names, x: Any) -> Any:
    other = old.get(names)
    if not (isinstance(x, jax.Array) and isinstance(other, jax.Array)):
      return x
    have, want = (jax.typeof(each).sharding.spec for each in (x, other))
    same = have == want or x.shape != other.shape
    return x if same else jax.sharding.reshard(x, want)

  return _trees.map_with_names(retyped, tree)
