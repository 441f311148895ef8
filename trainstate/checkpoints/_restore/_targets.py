"""What a leaf of a target says about where its value should lie."""

from typing import Any

import jax

from trainstate.checkpoints._core import _errors


def is_abstract(x: Any) -> bool:
  return isinstance(x, jax.ShapeDtypeStruct) or (
    isinstance(x, jax.Array) and x.is_deleted()
  )


def sharding_of(x: Any) -> Any:
  """Where a leaf lies, or `None` if JAX is free to move it."""
  sharding = getattr(x, 'sharding', None)
  if isinstance(x, jax.Array) and not x.is_deleted():
    free = len(sharding.device_set) == 1 and not x.committed  # type: ignore[union-attr]
    return None if free else sharding
  if isinstance(getattr(sharding, 'mesh', None), jax.sharding.AbstractMesh):
    raise _errors.CheckpointError(
      'The target is sharded over an abstract mesh, which has no devices. Use '
      "a partitioner's `abstract_init`, or `checkpoints.load`."
    )
  return sharding
