"""Computes a state's memory on each device, for every way to shard it."""

from collections.abc import Mapping
import dataclasses
import itertools
import math
from typing import Any

import jax

from trainstate import partitioning
from trainstate import train_state
from trainstate._tree import _static
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _multi
from trainstate.partitioning import _rules
from trainstate.partitioning import _specs

__all__ = ['Layout', 'per_device', 'plan']

_LARGE_BYTES = 16 << 20
_MAX_DEVICES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Layout:
  """One layout, and its bytes on each device. Activations are not counted.

  Attributes:
    data: The size of the mesh's `data` axis; on a mesh of your own, the number
      of shards of a batch.
    model: The number of devices for each shard, which is `num_partitions`.
    parameter_partitioning_dims: As for `standard_logical_axis_rules`.
    shard_optimizer_state: As for `PjitPartitioner`: ZeRO-1.
    params: The parameters and the mutable collections.
    slots: The optimizer's state.
    gradients: A gradient for each parameter that is not frozen, sharded alike.
    extras: All else, such as an EMA and the step.
    replicated: The size of each leaf over 16 MiB that is on every device.
    problem: Why this layout is impossible, if it is. Then the sizes are 0.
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
    """The sum of the four sizes."""
    return self.params + self.slots + self.gradients + self.extras

  def fits(self, hbm_gb: float) -> bool:
    """Tells whether the layout is possible, and its total within a limit.

    Args:
      hbm_gb: A device's memory, in GiB.

    Returns:
      Whether it fits.
    """
    return self.problem is None and self.total <= hbm_gb * 2**30


def per_device(state: train_state.TrainState) -> dict[str, int]:
  """Measures the bytes of a state on one device.

  It allocates nothing. Offloaded slots are counted, since a step brings them to
  the device.

  Args:
    state: A state of ours or a Flax `TrainState`. It may be abstract, with
      shardings over an `AbstractMesh`. A leaf with none counts in full.

  Returns:
    The bytes of `params`, `slots`, `mutables` and `extras`. The last is all the
    rest, the step included.

  Raises:
    TypeError: If `state` has no `params`.

  Examples:
    >>> import jax
    >>> from trainstate import TrainState, memory, optimizers
    >>> explicit = (jax.sharding.AxisType.Explicit,)
    >>> with jax.set_mesh(jax.make_mesh((8,), ('fsdp',), explicit)):
    ...   w = jax.numpy.ones((80, 10), out_sharding=jax.P('fsdp'))
    ...   state = TrainState.create(optimizers.adam(0.1), {'params': {'w': w}})
    >>> memory.per_device(state)
    {'params': 400, 'slots': 804, 'mutables': 0, 'extras': 4}
  """
  if not hasattr(state, 'params'):
    raise TypeError(
      f'Expected a state, got a {type(state).__name__}. Make one with '
      '`trainstate.TrainState.create`.'
    )
  return _by_part(jax.tree.map(_shard_bytes, state))


def _field(state: Any, name: str) -> PyTree:
  """Returns a part of a state, without the model's static leaves."""
  static = _static.table_of(getattr(state, '_static_leaves', None), name)
  return _static.removed(getattr(state, name), static)


def _by_part(sizes: Any) -> dict[str, int]:
  """Returns the total bytes of `params`, `slots`, `mutables` and `extras`.

  `sizes` is a state whose leaves are numbers of bytes.
  """

  def total(*names: str) -> int:
    """Sums the first of the named fields that the state has."""
    for name in names:
      try:
        return sum(jax.tree.leaves(_field(sizes, name)))
      except (AttributeError, NotImplementedError):
        continue
    return 0

  parts = {
    'params': total('params'),
    'slots': total('param_states', 'opt_state'),
    'mutables': total('flax_mutables', 'batch_stats'),
  }
  return {**parts, 'extras': sum(jax.tree.leaves(sizes)) - sum(parts.values())}


def _shard_bytes(leaf: Any, sharding: Any = None) -> int:
  """Returns the bytes of one shard, by `sharding` or else the leaf's own."""
  if isinstance(leaf, jax.core.Tracer) or not _trees.is_array(leaf):
    leaf = jax.typeof(leaf)
  sharding = sharding or getattr(leaf, 'sharding', None)
  shape = leaf.shape if sharding is None else sharding.shard_shape(leaf.shape)
  return math.prod(shape) * leaf.dtype.itemsize


def plan(
  state: train_state.TrainState,
  devices: int | None = None,
  *,
  mesh: Mapping[str, int] | None = None,
  additional_rules: partitioning.LogicalAxisRules | None = None,
) -> list[Layout]:
  """Lists the ways to lay out a state, each with its bytes on a device.

  It needs no devices and allocates nothing.

  Args:
    state: A state, such as `jax.eval_shape(make_state, rng)`.
    devices: The number of devices, to try every `data` by `model` split.
    mesh: The size of each axis of one mesh, in place of `devices`.
    additional_rules: Rules for logical axes that the standard ones lack. With
      `mesh` they come first, and so may also replace standard ones.

  Returns:
    For each mesh, the 1D and the 2D layout, without and then with ZeRO-1. A
    mesh of your own has a 2D layout only if it has a `data` axis, and ZeRO-1
    only if a rule shards its batch.

  Raises:
    ValueError: Unless one of `devices` and `mesh` gives a number of devices
      from 1 to 1,048,576, or if the state's optimizer has no axes.

  Examples:
    >>> from flax import linen as nn
    >>> import jax
    >>> from trainstate import TrainState, memory
    >>> w = nn.Partitioned(jax.numpy.ones((64, 64)), ('fsdp', 'tensor'))
    >>> state = TrainState.create(None, {'params': {'w': w}})
    >>> memory.plan(state, mesh={'fsdp': 16, 'tensor': 4})[0].params
    256
  """
  devices = _device_count(devices, mesh)
  # This raises errors that no layout could avoid, which `_measure` would
  # otherwise record as each layout's problem.
  state.as_logical_axes()
  if mesh is not None:
    return _plan_mesh(state, dict(mesh), tuple(additional_rules or ()))
  splits = [n for n in range(1, devices + 1) if devices % n == 0]
  return [
    _measure(
      Layout(devices // n, n, dims, zero),
      state,
      {'data': devices // n, 'model': n},
      partitioning.standard_logical_axis_rules(1, dims, additional_rules),
    )
    for n, dims, zero in itertools.product(splits, (1, 2), (False, True))
  ]


def _device_count(devices: int | None, mesh: Mapping[str, int] | None) -> int:
  """Checks `plan`'s `devices` and `mesh`, and returns the device count."""
  if mesh is not None:
    if not (
      isinstance(mesh, Mapping)
      and mesh
      and all(isinstance(name, str) for name in mesh)
      and all(type(size) is int and size > 0 for size in mesh.values())
    ):
      raise ValueError(
        f'`mesh` is {mesh!r}. Give the size of each axis, such as '
        "{'fsdp': 16, 'tensor': 4}."
      )
    count = math.prod(mesh.values())
    if devices not in (None, count):
      raise ValueError(
        f'`mesh` has {count} devices, but `devices` is {devices}. Give only '
        'one of the two.'
      )
    devices = count
  if not isinstance(devices, int) or not 0 < devices <= _MAX_DEVICES:
    raise ValueError(
      f'The device count is {devices!r}. Give one from 1 to {_MAX_DEVICES:,}, '
      'as `devices` or by `mesh`.'
    )
  return devices


def _plan_mesh(
  state: PyTree, sizes: dict[str, int], given: partitioning.LogicalAxisRules
) -> list[Layout]:
  """Returns the layouts of a state on one mesh with the given axis sizes."""
  layouts = []
  context = _specs.context_rules(_specs.axes_in(state), sizes)
  for dims in (1, 2) if 'data' in sizes else (1,):
    standard = partitioning.standard_logical_axis_rules(1, dims)
    rules = (*given, *context, *_rules.adapted(standard, sizes))
    batch = _rules.batch_axes(rules, sizes)
    data = math.prod(sizes[axis] for axis in batch)
    for zero in (False, True) if batch else (False,):
      layout = Layout(data, math.prod(sizes.values()) // data, dims, zero)
      layouts.append(_measure(layout, state, sizes, rules))
  return layouts


def _measure(
  layout: Layout,
  state: PyTree,
  mesh: Mapping[str, int],
  rules: partitioning.LogicalAxisRules,
) -> Layout:
  """Returns `layout` with its sizes filled in, or else with its `problem`."""
  types = (jax.sharding.AxisType.Auto,) * len(mesh)
  partitioner = partitioning.PjitPartitioner(
    mesh=jax.sharding.AbstractMesh(tuple(mesh.values()), tuple(mesh), types),
    logical_axis_rules=rules,
    shard_optimizer_state=layout.shard_optimizer_state,
  )
  try:
    shardings = partitioner.get_shardings(state)
  except ValueError as error:
    return dataclasses.replace(layout, problem=str(error))
  sizes = jax.tree.map(_shard_bytes, state, shardings)
  parts = _by_part(sizes)
  replicated = {
    _specs.display(names): size
    for (names, size), sharding in zip(
      _trees.flatten(sizes).items(), jax.tree.leaves(shardings)
    )
    if size > _LARGE_BYTES and sharding.is_fully_replicated
  }
  return dataclasses.replace(
    layout,
    params=parts['params'] + parts['mutables'],
    slots=parts['slots'],
    gradients=_gradient_bytes(state, sizes),
    extras=parts['extras'],
    replicated=replicated if layout.data * layout.model > 1 else {},
  )


def _gradient_bytes(state: PyTree, sizes: PyTree) -> int:
  """Returns the bytes per device of the parameters that are not frozen."""
  if not hasattr(state, '_optimizer'):
    return 0
  frozen = _multi.frozen_paths(state._optimizer.optimizer_def, state.params)
  each = _trees.flatten(_field(sizes, 'params'))
  return sum(size for names, size in each.items() if names not in frozen)
