"""What a state costs on each device, for every way to lay it out."""

from collections.abc import Sequence
import dataclasses
import itertools
import math
from typing import Any

import jax

from trainstate import _trees
from trainstate import partitioning

__all__ = ['Layout', 'plan']

_LARGE_BYTES = 16 << 20
_MAX_DEVICES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Layout:
  """One layout, and its bytes on each device. Activations are not counted.

  Attributes:
    data: The size of the mesh's `data` axis.
    model: The size of its `model` axis, which is `num_partitions`.
    parameter_partitioning_dims: As for `standard_logical_axis_rules`.
    shard_optimizer_state: As for `PjitPartitioner`: ZeRO-1.
    params: The parameters and the mutable collections.
    slots: The optimizer's state.
    gradients: One gradient for each parameter, sharded as that is.
    extras: All else, such as an EMA and the step.
    replicated: The size of each leaf over 16 MiB that every device holds whole.
    problem: Why the state cannot be laid out so. Then the sizes are 0.
  """

  data: int
  model: int
  parameter_partitioning_dims: int
  shard_optimizer_state: bool
  params: int = 0
  slots: int = 0
  gradients: int = 0
  extras: int = 0
  replicated: dict[str, int] = dataclasses.field(default_factory=dict)
  problem: str | None = None

  @property
  def total(self) -> int:
    return self.params + self.slots + self.gradients + self.extras

  def fits(self, hbm_gb: float) -> bool:
    """Whether the total is within so many GiB."""
    return self.problem is None and self.total <= hbm_gb * 2**30


def plan(
  state: Any,
  devices: int,
  *,
  additional_rules: Sequence[tuple[str, Any]] | None = None,
) -> list[Layout]:
  """Every data by model split, 1D and 2D, without and with ZeRO-1.

  It needs no devices and allocates nothing.

  Args:
    state: A state, such as `jax.eval_shape(make_state, rng)`.
    devices: The number of devices.
    additional_rules: Rules for logical axes that the standard ones lack.
  """
  if not isinstance(devices, int) or not 0 < devices <= _MAX_DEVICES:
    raise ValueError(
      f'The device count is {devices!r}. Give one from 1 to {_MAX_DEVICES:,}.'
    )
  state.as_logical_axes()  # A fault here is the state's, and not one layout's.
  splits = [n for n in range(1, devices + 1) if devices % n == 0]
  return [
    _measure(Layout(devices // n, n, dims, zero), state, additional_rules)
    for n, dims, zero in itertools.product(splits, (1, 2), (False, True))
  ]


def _measure(layout: Layout, state: Any, additional_rules: Any) -> Layout:
  partitioner = partitioning.PjitPartitioner(
    mesh=jax.sharding.AbstractMesh(
      (layout.data, layout.model),
      ('data', 'model'),
      axis_types=(jax.sharding.AxisType.Auto,) * 2,
    ),
    logical_axis_rules=partitioning.standard_logical_axis_rules(
      1, layout.parameter_partitioning_dims, additional_rules
    ),
    shard_optimizer_state=layout.shard_optimizer_state,
  )
  try:
    shardings = partitioner.get_shardings(state)
  except ValueError as error:
    return dataclasses.replace(layout, problem=str(error))
  sizes = jax.tree.map(_shard_bytes, state, shardings)

  def total(*trees: Any) -> int:
    return sum(jax.tree.leaves(trees))

  trains = hasattr(state, '_optimizer')
  params = total(sizes.params, sizes.flax_mutables)
  slots = total(sizes.param_states) if trains else 0
  replicated = {
    '/'.join(names).removeprefix('_optimizer/'): size
    for (names, size), sharding in zip(
      _trees.flatten(sizes).items(), jax.tree.leaves(shardings)
    )
    if size > _LARGE_BYTES and sharding.is_fully_replicated
  }
  return dataclasses.replace(
    layout,
    params=params,
    slots=slots,
    gradients=total(sizes.params) if trains else 0,
    extras=total(sizes) - params - slots,
    replicated=replicated if layout.data * layout.model > 1 else {},
  )


def _shard_bytes(leaf: Any, sharding: Any) -> int:
  leaf = leaf if _trees.is_array(leaf) else jax.typeof(leaf)
  return math.prod(sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
