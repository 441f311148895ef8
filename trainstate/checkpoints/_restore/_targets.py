"""Finds the sharding that a leaf of a restore's target asks for."""

from typing import Any

import jax

from trainstate._tree import _shardings
from trainstate.checkpoints._core import _errors


def is_abstract(x: Any) -> bool:
  """Returns whether a leaf has no data: it is only a shape, or was donated."""
  if isinstance(x, jax.core.Tracer):
    return False
  return isinstance(x, jax.ShapeDtypeStruct) or (
    isinstance(x, jax.Array) and x.is_deleted()
  )


def sharding_of(x: Any) -> Any:
  """Returns a leaf's sharding, or `None` if it is not committed to devices."""
  if isinstance(x, jax.core.Tracer):
    return None
  sharding: Any = getattr(x, 'sharding', None)
  if isinstance(x, jax.Array) and not x.is_deleted():
    free = len(sharding.device_set) == 1 and not x.committed
    return None if free else sharding
  if isinstance(getattr(sharding, 'mesh', None), jax.sharding.AbstractMesh):
    return _bound(sharding)
  return sharding


def _bound(sharding: jax.sharding.NamedSharding) -> Any:
  """Binds a sharding over an abstract mesh to the current mesh's devices."""
  if sharding.mesh.empty:
    return None
  if (bound := _shardings.on_current_mesh(sharding)) is not None:
    return bound
  mesh, shape = _shardings.current_mesh(), dict(sharding.mesh.shape)
  now = 'not set' if mesh is None else dict(mesh.shape)
  raise _errors.CheckpointError(
    f'The target is sharded over an abstract mesh {shape}, which has no '
    f'devices, and the current mesh is {now}. Restore under `jax.set_mesh` '
    "with a mesh of that shape, or use a partitioner's `abstract_init`, or "
    '`checkpoints.load`.'
  )
