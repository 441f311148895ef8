"""Derives the logical axes of a state's parts, and shards new states."""

import copy
from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec

from trainstate._flax import _axes
from trainstate._flax import _variables
from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _base as optimizer_base
from trainstate.optimizers import _multi
from trainstate.partitioning import _jit
from trainstate.partitioning import _specs

State = TypeVar('State')


def pass_to_optimizer(optimizer_def: Any, read: _variables.Variables) -> Any:
  """Returns the optimizer def after passing it the parameters' axis names."""
  table = _axes.in_collection(read.params, read.params_axes)
  axes = {names: table.get(names) for names in _trees.flatten(read.params)}
  optimizer_def = _multi.for_model(optimizer_def, axes)
  if not hasattr(optimizer_def, 'set_param_axes'):
    return optimizer_def
  if read.params_axes is None:
    raise ValueError(
      'The optimizer supports params_axes for model-based partitioning, '
      'but the model is not emitting them.'
    )
  optimizer_def.set_param_axes(_axes.specs(read.params, table, 'names'))
  # The caller's def changes again when it meets another model.
  ours = isinstance(optimizer_def, optimizer_base.OptimizerDef)
  return copy.copy(optimizer_def) if ours else optimizer_def


def of_optimizer(optimizer: Any, params_axes: PyTree) -> tuple[Any, PyTree]:
  """Returns the optimizer and the parameters with logical specs as leaves."""
  derive = optimizer_base.axes_method(optimizer.optimizer_def)
  params = optimizer.target
  table = _axes.in_collection(params, params_axes)
  own = _axes.specs(params, table)
  if all(axes.slots is None for axes in table.values()):
    return derive(optimizer, own), own
  for_slots = _axes.specs(params, table, 'slot_spec')
  return derive(optimizer, for_slots).replace(target=own), own


def of_params(state: Any) -> PyTree:
  """Returns a state's parameters with logical specs or `None` as leaves."""
  table = _axes.in_collection(state.params, state.params_axes)
  return _axes.specs(state.params, table)


def of_side_parts(state: State, param_axes: PyTree, **fields: PyTree) -> State:
  """Replaces the arrays in the mutables, extras and `fields` by logical specs.

  A leaf with the path and the shape of a parameter, as in a moving average,
  gets that parameter's spec.
  """
  own: Any = state
  params = _trees.flatten(own.params)
  axes = _trees.flatten_specs(param_axes)

  def mirror(names: _trees.Names, leaf: Any) -> PartitionSpec | None:
    for where in _trees.mirrored(names, params):
      if _trees.shape_of(leaf) == _trees.shape_of(params[names[where]]):
        return axes[names[where]]
    return None

  def of(tree: PyTree) -> PyTree:
    return jax.tree.map(
      lambda x, spec: x.as_logical_axes() if _jit.has_logical_axes(x) else spec,
      tree,
      _trees.map_with_names(mirror, tree),
      is_leaf=_jit.has_logical_axes,
    )

  named = own.flax_mutables_axes or {}
  mutables = {
    name: _axes.specs(tree, _axes.in_collection(tree, named[name]))
    for name, tree in (own.flax_mutables or {}).items()
    if name in named
  }
  return own.replace(
    params_axes=None,
    flax_mutables=_variables.plain_mutables(mutables, own.flax_mutables),
    flax_mutables_axes=None,
    extras=of(own.extras),
    **of(fields),
  )


def placed(state: State) -> State:
  """Shards a new state as its model asks, unless a partitioner is going to.

  Variables with axis names are sharded over the current mesh as those say.
  Slots, and the extras that mirror a parameter, are sharded like that
  parameter.
  """
  # A state has no `params` if a test gave it a stand-in for its optimizer.
  if _shardings.is_partitioner_in_charge() or not hasattr(state, 'params'):
    return state
  current = _shardings.current_mesh()
  mesh = _mesh_of(state, current)
  if mesh is None:
    return state
  resolver = _specs.Resolver(state, mesh, keep_placed=True)
  specs = resolver.resolve(_logical_axes)
  if current is not None:
    resolver.report()

  def place(names: _trees.Names, leaf: Any) -> Any:
    spec, now = specs[names], _shardings.of(leaf)
    if _shardings.unless_replicated(leaf) and not (
      spec and _jit.is_slot(names)
    ):
      return leaf
    have, want = (
      _shardings.entries(x, len(_trees.shape_of(leaf)))
      for x in (now.spec if now else None, spec)
    )
    if have != want or (now is None and _should_replicate(leaf, mesh)):
      return _shardings.put(leaf, mesh, spec or PartitionSpec())
    return leaf

  return _trees.map_with_names(place, state)


def _mesh_of(
  state: Any, current: _shardings.AnyMesh | None
) -> _shardings.AnyMesh | None:
  """Returns the mesh over which to shard a new state.

  That is the mesh of its sharded parameters, the one that its variables name,
  or the current one. The result is `None` if nothing is to be sharded, or if
  there are several meshes.
  """
  sharded = map(_shardings.unless_replicated, jax.tree.leaves(state.params))
  meshes: set[Any] = {sharding.mesh for sharding in sharded if sharding}
  if not meshes:
    named = _specs.axes_in(state)
    if not any(any(x.names) or any(x.slot_spec) for x in named):
      return None
    meshes = {x.mesh for x in named if x.mesh is not None} or {current}
  mesh = meshes.pop()
  if meshes or mesh is None or mesh.manual_axes:
    return None
  alike = current and current.abstract_mesh == mesh.abstract_mesh
  return current if alike and not isinstance(mesh, jax.sharding.Mesh) else mesh


def _logical_axes(state: Any) -> Any:
  """Returns the state's logical axes, even if the optimizer cannot derive any.

  The slots then have no axes.
  """
  try:
    return state.as_logical_axes()
  except ValueError:
    if any(axes.slots is not None for axes in _specs.axes_in(state)):
      raise
  axes = of_params(state)
  optimizer = state._optimizer.replace(target=axes, state=None)
  return of_side_parts(state, axes, **state._own_fields()).replace(
    _optimizer=optimizer
  )


def _should_replicate(leaf: Any, mesh: _shardings.AnyMesh) -> bool:
  """Returns whether a leaf that is on no mesh should be replicated on `mesh`.

  Otherwise the first step would move it there, and the second would compile
  again.
  """
  if isinstance(leaf, jax.ShapeDtypeStruct):
    return leaf.sharding is None
  real = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
  # On several hosts, each might hold another value.
  local = isinstance(mesh, jax.sharding.Mesh) and not mesh.is_multi_process
  return real and local and not leaf.committed


def with_shardings(state: State) -> State:
  """Gives an abstract state the shardings that a concrete one would get.

  Any other state, or one that already has devices, is returned as it is.
  """
  mesh = _shardings.current_mesh()
  if mesh is None or not all(
    isinstance(x, jax.ShapeDtypeStruct)
    and not isinstance(getattr(x.sharding, 'mesh', None), jax.sharding.Mesh)
    for x in jax.tree.leaves(state)
  ):
    return state
  return jax.tree.map(
    lambda x: x if x.sharding else _shardings.put(x, mesh, PartitionSpec()),
    placed(state),
  )
