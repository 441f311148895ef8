"""Partitioners on `jax.jit`, which shard a state by its logical axes."""

import collections
from collections.abc import Callable, Sequence
import dataclasses
import functools
from typing import Any
import warnings

from trainstate import _trees
from trainstate.partitioning import _base
from trainstate.partitioning import _jit
from trainstate.partitioning import _rules


class BasePjitPartitioner(_base.BasePartitioner):
  """A partitioner on `jax.jit`. Subclasses add `get_mesh_axes`."""

  @property
  def _active_rules(self) -> _rules.Rules:
    return ()

  def partition(
    self,
    fn: Callable[..., Any],
    in_axis_resources: Any,
    out_axis_resources: Any,
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
  ) -> _jit.PartitionedFunction:
    return _jit.PartitionedFunction(
      fn,
      in_axis_resources,
      out_axis_resources,
      mesh=self.mesh,
      rules=self._active_rules,
      offload=self._offload,
      static_argnums=static_argnums,
      donate_argnums=donate_argnums,
    )


class PjitPartitioner(BasePjitPartitioner):
  """Shards a state by rules that map its logical axes to mesh axes."""

  def __init__(
    self,
    num_partitions: int | None = None,
    model_parallel_submesh: Sequence[int] | None = None,
    params_on_devices: bool = True,
    backend: str | None = None,
    ici_mesh_shape: Sequence[int] | None = None,
    dcn_mesh_shape: Sequence[int] | None = None,
    logical_axis_rules: _rules.Rules | None = None,
    *,
    mesh: Any = None,
    shard_optimizer_state: bool = False,
    offload_optimizer_state: bool = False,
    strict_axes: bool = False,
  ):
    """Sets the layout. `default_mesh` describes the arguments that it shares.

    Args:
      num_partitions: The size of the `model` axis.
      model_parallel_submesh: The physical tile of that axis.
      params_on_devices: Whether `Checkpointer` restores to devices or to NumPy.
      backend: The JAX backend.
      ici_mesh_shape: The mesh within a slice.
      dcn_mesh_shape: The mesh across slices.
      logical_axis_rules: By default `standard_logical_axis_rules()`.
      mesh: A mesh of your own, in place of the arguments above.
      shard_optimizer_state: ZeRO-1: also split the slots over `data`.
      offload_optimizer_state: Keep the slots in pinned host memory.
      strict_axes: Raise, and not just warn, at an axis that has no rule.
    """
    super().__init__(
      num_partitions,
      model_parallel_submesh,
      params_on_devices,
      backend,
      ici_mesh_shape,
      dcn_mesh_shape,
      mesh=mesh,
    )
    if logical_axis_rules is None:
      logical_axis_rules = _rules.standard_logical_axis_rules()
      if mesh is not None:  # A mesh for data parallelism may lack `model`.
        logical_axis_rules = [
          (name, axis if axis in mesh.axis_names else None)
          for name, axis in logical_axis_rules
        ]
    self._logical_axis_rules = tuple(logical_axis_rules)
    self._zero = shard_optimizer_state
    self._offload = offload_optimizer_state
    self._strict = strict_axes

  @property
  def logical_axis_rules(self) -> _rules.Rules:
    return self._logical_axis_rules

  @property
  def _data_axes(self) -> tuple[str, ...]:
    batch = (axes for name, axes in self._logical_axis_rules if name == 'batch')
    return super()._data_axes or _rules.as_tuple(next(batch, None))

  @functools.cached_property
  def _active_rules(self) -> _rules.Rules:
    # Where there are replicas, a batch is split over them as well.
    batch = self.data_partition_spec[0]
    return tuple(
      (name, batch if (name, axes) == ('batch', 'data') and batch else axes)
      for name, axes in self._logical_axis_rules
    )

  @_trees.collector_paused()
  def get_mesh_axes(self, train_state: Any) -> Any:
    logical = _trees.flatten_specs(self.get_logical_axes(train_state))
    rules, sizes = self._active_rules, dict(self.mesh.shape)
    unknown = collections.defaultdict(list)
    resolved: dict[Any, Any] = {}

    def spec(names: _trees.Names, leaf: Any) -> Any:
      found = _trees.find_prefix(logical, names)
      axes = None if found is None else logical[found]
      shape, result = _trees.shape_of(leaf), None
      if axes is not None:
        path = '/'.join(names).removeprefix('_optimizer/')
        if (shape, axes) not in resolved:
          resolved[shape, axes] = (
            _rules.mesh_spec(path, shape, axes, rules, sizes),
            _rules.unknown_axes(axes, rules, sizes),
          )
        result, names_without_rule = resolved[shape, axes]
        for name in names_without_rule:
          unknown[name].append(path)
      if self._zero and _jit.is_slot(names):
        return _rules.split_over_data(result, shape, self._data_axes, sizes)
      return result

    # Slots go last, so that a mistake is reported for the parameter itself.
    leaves = _trees.flatten(train_state)
    table = {n: spec(n, leaves[n]) for n in sorted(leaves, key=_jit.is_slot)}
    specs = _trees.map_with_names(lambda names, _: table[names], train_state)
    for name, paths in unknown.items():
      message = _rules.unknown_axis_message(name, paths, rules)
      if self._strict:
        raise ValueError(message)
      warnings.warn(message, stacklevel=3)
    fields = getattr(specs, '__dataclass_fields__', ())
    named = [f for f in ('params_axes', 'flax_mutables_axes') if f in fields]
    return (
      dataclasses.replace(specs, **dict.fromkeys(named)) if named else specs
    )
