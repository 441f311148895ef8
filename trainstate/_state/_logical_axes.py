"""The logical axes of a state's parts, and where a new state lies."""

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


def given_to(optimizer_def: Any, read: _variables.Variables) -> Any:
  """Tells an optimizer that asks for them the parameters' axis names."""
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
  """The optimizer and its parameters, with a logical spec for each leaf."""
  derive = optimizer_base.axes_method(optimizer.optimizer_def)
  params = optimizer.target
  table = _axes.in_collection(params, params_axes)
  own = _axes.specs(params, table)
  if all(axes.slots is None for axes in table.values()):
    return derive(optimizer, own), own
  for_slots = _axes.specs(params, table, 'slot_spec')
  return derive(optimizer, for_slots).replace(target=own), own


def of_params(state: Any) -> PyTree:
  table = _axes.in_collection(state.params, state.params_axes)
  return _axes.specs(state.params, table)


def of_side_parts(state: State, param_axes: PyTree, **fields: PyTree) -> State:
  """Replaces the mutables, the extras and `fields` by their logical axes."""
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

  Variables with names go where those say, on the mesh in force. Slots, and the
  extras that mirror a parameter, follow that parameter.
  """
  # A state has no `params` if a test gave it a stand-in for its optimizer.
  if _shardings.is_partitioner_in_charge() or not hasattr(state, 'params'):
    return state
  in_force = _shardings.mesh_in_force()
  mesh = _mesh_of(state, in_force)
  if mesh is None:
    return state
  resolver = _specs.Resolver(state, mesh, keep_placed=True)
  specs = resolver.resolve(_logical_axes)
  if in_force is not None:
    resolver.report()

  def place(names: _trees.Names, leaf: Any) -> Any:
    spec, now = specs[names], _shardings.of(leaf)
    if _shardings.split_of(leaf) and not (spec and _jit.is_slot(names)):
      return leaf
    have, want = (
      _shardings.entries(x, len(_trees.shape_of(leaf)))
      for x in (now.spec if now else None, spec)
    )
    if have != want or (now is None and _should_join(leaf, mesh)):
      return _shardings.put(leaf, mesh, spec or PartitionSpec())
    return leaf

  return _trees.map_with_names(place, state)


def _mesh_of(
  state: Any, in_force: _shardings.AnyMesh | None
) -> _shardings.AnyMesh | None:
  """The one mesh on which a state belongs, if anything in it is to be split."""
  split = map(_shardings.split_of, jax.tree.leaves(state.params))
  meshes: set[Any] = {sharding.mesh for sharding in split if sharding}
  if not meshes:
    named = _specs.axes_in(state)
    if not any(any(x.names) or any(x.slot_spec) for x in named):
      return None
    meshes = {x.mesh for x in named if x.mesh is not None} or {in_force}
  mesh = meshes.pop()
  if meshes or mesh is None or mesh.manual_axes:
    return None
  alike = in_force and in_force.abstract_mesh == mesh.abstract_mesh
  return in_force if alike and not isinstance(mesh, jax.sharding.Mesh) else mesh


def _logical_axes(state: Any) -> Any:
  """`as_logical_axes`, with none for slots if the optimizer derives none."""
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


def _should_join(leaf: Any, mesh: _shardings.AnyMesh) -> bool:
  """Whether a step would move the leaf to the mesh, and then compile again."""
  if isinstance(leaf, jax.ShapeDtypeStruct):
    return leaf.sharding is None
  real = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
  # On several hosts, each might hold another value.
  local = isinstance(mesh, jax.sharding.Mesh) and not mesh.is_multi_process
  return real and local and not leaf.committed


def bound(state: State) -> State:
  """An abstract state with the shardings that it would have if it were real."""
  mesh = _shardings.mesh_in_force()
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
