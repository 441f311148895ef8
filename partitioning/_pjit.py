"""Partitioners on `jax.jit`, which shard a state by its logical axes."""

from collections.abc import Callable, Sequence
from typing import Any
import warnings

from flax import linen as nn

from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.partitioning import _base
from trainstate.partitioning import _jit
from trainstate.partitioning import _rules
from trainstate.partitioning import _specs


class BasePjitPartitioner(_base.BasePartitioner):
  """A partitioner on `jax.jit`. Subclasses add `get_mesh_axes`.

  It takes the arguments of `BasePartitioner`.
  """

  def partition(
    self,
    fn: Callable[..., Any],
    in_axis_resources: PyTree,
    out_axis_resources: PyTree,
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
  ) -> _jit.PjittedFnWithContext:
    return _jit.PjittedFnWithContext(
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
  """Shards a state by rules that map its logical axes to mesh axes.

  Args:
    num_partitions: The size of the `model` axis.
    model_parallel_submesh: The physical tile of that axis.
    params_on_devices: Whether `Checkpointer` restores to devices or to NumPy.
    backend: The JAX backend.
    ici_mesh_shape: The mesh within a slice, as for `default_mesh`.
    dcn_mesh_shape: The mesh across slices.
    logical_axis_rules: By default those of Flax's `logical_axis_rules` context,
      and then `standard_logical_axis_rules()`. The rule for `batch` says how a
      batch is sharded.
    mesh: A mesh of your own, with any axes, in place of the sizes above.
    explicit: Keep the axis types of `mesh`, which otherwise become Auto. A mesh
      that the partitioner builds becomes Explicit.
    shard_optimizer_state: ZeRO-1: also shard the slots over the batch's axes.
    offload_optimizer_state: Keep the slots in pinned host memory.
    strict_axes: Raise, and not just warn, at an axis that has no rule.

  Raises:
    ValueError: If nothing says which mesh to use, or this JAX is too old to
      offload on it.

  Examples:
    >>> from flax import linen as nn
    >>> import jax
    >>> from trainstate import TrainState, optimizers, partitioning
    >>> def make_state():
    ...   kernel = nn.Partitioned(jax.numpy.ones((8, 8)), ('embed', 'mlp'))
    ...   return TrainState.create(optimizers.adam(0.1), {'params': kernel})
    >>> partitioner = partitioning.PjitPartitioner(
    ...   mesh=jax.make_mesh((2, 4), ('fsdp', 'tensor')),
    ...   logical_axis_rules=[('embed', 'fsdp'), ('mlp', 'tensor')],
    ... )
    >>> partitioner.init(make_state).params.sharding.shard_shape((8, 8))
    (4, 2)
  """

  def __init__(
    self,
    num_partitions: int | None = None,
    model_parallel_submesh: Sequence[int] | None = None,
    params_on_devices: bool = True,
    backend: str | None = None,
    ici_mesh_shape: Sequence[int] | None = None,
    dcn_mesh_shape: Sequence[int] | None = None,
    logical_axis_rules: _rules.LogicalAxisRules | None = None,
    *,
    mesh: _shardings.AnyMesh | None = None,
    explicit: bool = False,
    shard_optimizer_state: bool = False,
    offload_optimizer_state: bool = False,
    strict_axes: bool = False,
  ):
    super().__init__(
      num_partitions,
      model_parallel_submesh,
      params_on_devices,
      backend,
      ici_mesh_shape,
      dcn_mesh_shape,
      mesh=mesh,
      explicit=explicit,
    )
    self._has_default_rules = logical_axis_rules is None
    if logical_axis_rules is None:
      logical_axis_rules = _rules.standard_logical_axis_rules()
      if mesh is not None:
        logical_axis_rules = _rules.adapted(logical_axis_rules, mesh.axis_names)
    self._logical_axis_rules = tuple(logical_axis_rules)
    self._zero = shard_optimizer_state
    self._offload = offload_optimizer_state
    if self._offload and (problem := _jit.why_no_offload(self.mesh)):
      raise ValueError(
        f'{problem} Upgrade JAX, or leave out `offload_optimizer_state`.'
      )
    self._strict = strict_axes

  @property
  def logical_axis_rules(self) -> _rules.LogicalAxisRules:
    """The rules that were given, or the standard ones."""
    return self._logical_axis_rules

  def _with_context_rules(
    self, rules: _rules.LogicalAxisRules
  ) -> _rules.LogicalAxisRules:
    """Puts Flax's context rules before `rules`, unless rules were given."""
    context = nn.get_logical_axis_rules() if self._has_default_rules else ()
    return (*_rules.fitting(context, self.mesh.axis_names), *rules)

  @property
  def _data_axes(self) -> tuple[str, ...]:
    rules = self._with_context_rules(self._logical_axis_rules)
    return _rules.batch_axes(rules, self.mesh.axis_names)

  @property
  def _own_rules(self) -> _rules.LogicalAxisRules:
    """The partitioner's rules, with `batch` also sharded over `replica`."""
    usual = tuple(a for a in _rules.DATA_AXES if a in self.mesh.axis_names)
    return tuple(
      ('batch', usual)
      if 'replica' in usual and tuple(rule) == ('batch', 'data')
      else rule
      for rule in self._logical_axis_rules
    )

  @property
  def _active_rules(self) -> _rules.LogicalAxisRules:
    return self._with_context_rules(self._own_rules)

  def _resolve(self, tree: PyTree) -> _specs.Specs:
    """Returns each leaf's spec by path, and reports axes without a rule."""
    state = _jit.has_logical_axes(tree)
    if self._has_default_rules:
      resolver = _specs.Resolver(
        tree, self.mesh, defaults=self._own_rules, keep_placed=not state
      )
    else:
      resolver = _specs.Resolver(tree, self.mesh, self._own_rules)
    specs = resolver.resolve(self.get_logical_axes if state else None)
    resolver.report(strict=self._strict)
    return specs

  @_trees.collector_paused()
  def get_mesh_axes(self, train_state: _base.State) -> _base.State:
    if not _jit.has_logical_axes(train_state):
      return self._specs_of_tree(train_state)
    specs = self._resolve(train_state)
    if self._zero:
      data_axes, sizes = self._data_axes, dict(self.mesh.shape)
      if not data_axes:
        warnings.warn(
          '`shard_optimizer_state` has no effect, as a batch is sharded over '
          f'none of the axes {self.mesh.axis_names}. Add a rule for `batch` '
          'to `logical_axis_rules`.',
          stacklevel=3,
        )
      for names, leaf in _trees.flatten(train_state).items():
        if _jit.is_slot(names):
          shape = _trees.shape_of(leaf)
          specs[names] = _rules.shard_over_data(
            specs[names], shape, data_axes, sizes
          )
    return _specs.as_tree(specs, train_state)

  def _specs_outside_states(self, tree: PyTree) -> _specs.Specs:
    flags = {
      'shard_optimizer_state': self._zero,
      'offload_optimizer_state': self._offload,
    }
    if any(flags.values()) and any(
      'opt_state' in n for n in _trees.flatten(tree)
    ):
      warnings.warn(
        f'`{"` and `".join(name for name in flags if flags[name])}` cannot '
        'reach the `opt_state` of this tree. Make it with '
        "`trainstate.TrainState.create`, or use NNX's `optimizer_sharding`.",
        stacklevel=4,
      )
    return self._resolve(tree)
