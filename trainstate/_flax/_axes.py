"""The axis names of variables, in each of the forms that Flax has for them.

A *box* is a Linen `AxisMetadata` or an NNX variable: a value with its names. An
*axes collection* is a tree such as `params_axes`, with names and no values.
"""

from collections.abc import Mapping, Sequence
import dataclasses
import math
from typing import Any, TypeAlias
import warnings

from flax import core
from flax import linen as nn
from flax import struct
from flax import traverse_util
from flax.linen import partitioning as flax_partitioning
import jax
from jax.sharding import PartitionSpec

from trainstate._flax import _nnx
from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate._tree._types import PyTree

SUFFIX = '_axes'

#: For each dimension a logical name, one or more mesh axes, or `None`.
DimNames: TypeAlias = tuple[str | tuple[str, ...] | None, ...]
Rules: TypeAlias = Sequence[tuple[str, str | Sequence[str] | None]]


def _static(default: Any = None) -> Any:
  return struct.field(pytree_node=False, default=default)


@struct.dataclass(eq=False)
class Axes(flax_partitioning.AxisMetadata):
  """A variable's axis names, and what else it says about its sharding.

  Attributes:
    ruled: `names` after the variable's own rules, if it has any.
    slots: The names of its optimizer slots, if they differ.
    context: The rules that were current when the state was made.
    mesh: The mesh that the variable names, if any.
    coarse: Whether this is a part with fewer elements than the names were meant
      for, such as the scales of a quantised kernel. A mesh need not divide it.
  """

  ruled: DimNames | None = _static()
  slots: DimNames | None = _static()
  context: Rules = _static(())
  mesh: _shardings.AnyMesh | None = _static()
  coarse: bool = _static(False)

  @property
  def spec(self) -> PartitionSpec:
    """Returns the names as a spec, after applying the variable's own rules."""
    return PartitionSpec(*(self.names if self.ruled is None else self.ruled))

  @property
  def slot_spec(self) -> PartitionSpec:
    """Returns the logical spec of the variable's optimizer slots."""
    return self.spec if self.slots is None else PartitionSpec(*self.slots)

  def on_mesh(
    self, mesh: _shardings.AnyMesh, rank: int
  ) -> PartitionSpec | None:
    """Translates the names to mesh axes with Flax's logical axis rules.

    Returns `None` if a name has no rule, or the names do not fit the array's
    rank or the mesh.
    """
    own = zip(mesh.axis_names, mesh.axis_names)
    rules: Any = [*nn.get_logical_axis_rules(), *self.context, *own]
    names: Any = tuple(self.spec)
    covered = {x for x in names if isinstance(x, str)} <= dict(rules).keys()
    if not covered or len(names) != rank:
      return None
    spec = nn.logical_to_mesh_axes(names, rules)
    used = {axis for entry in _shardings.entries(spec, 0) for axis in entry}
    return spec if used <= set(mesh.axis_names) else None

  def __eq__(self, other: object) -> bool:
    # `context` is left out, so that jit does not compile again if it differs.
    if not isinstance(other, flax_partitioning.AxisMetadata):
      return NotImplemented
    return all(
      getattr(self, name) == getattr(other, name, None)
      for name in ('names', 'ruled', 'slots')
    )

  def __hash__(self) -> int:
    return hash((self.names,))


class Box(struct.PyTreeNode, core.meta.AxisMetadata):
  """A Linen box that holds the value and the axes of an NNX variable."""

  value: PyTree
  axes: Axes = _static()

  def unbox(self) -> PyTree:
    return self.value

  def replace_boxed(self, val: PyTree) -> 'Box':
    return self.replace(value=val)

  def add_axis(self, index: int, params: Mapping[Any, Any]) -> 'Box':
    raise NotImplementedError('A state has no boxes to transform.')

  remove_axis = add_axis


def is_linen_box(x: object) -> bool:
  return isinstance(x, core.meta.AxisMetadata)


def is_box(x: object) -> bool:
  return is_linen_box(x) or _nnx.is_variable(x)


def of_box(box: Any) -> Axes | None:
  """Returns the axis names in a box, or `None` if it has none or is no box."""
  if isinstance(box, Box):
    return box.axes
  if _nnx.is_variable(box):
    return _of_variable(box)
  if not is_linen_box(box) or getattr(box, 'names', None) is None:
    return None
  names, ruled = tuple(box.names), None
  if rules := getattr(box, 'rules', None):
    mapped = nn.logical_to_mesh_axes(names, rules) or ()
    ruled = tuple(b if a in dict(rules) else a for a, b in zip(names, mapped))
  context = tuple(nn.get_logical_axis_rules())
  mesh = getattr(box, 'mesh', None)
  return Axes(names, ruled, context=context, mesh=mesh)


def _of_variable(variable: Any) -> Axes | None:
  """Returns the axis names in an NNX variable's metadata, or `None`."""
  metadata = variable.get_metadata()
  # Flax 0.12.3 has the second name for it.
  names = metadata.get('out_sharding', metadata.get('sharding_names'))
  if names is None and 'optimizer_sharding' not in metadata:
    return None
  rank = rank_of(variable.get_raw_value())
  # As in Flax, a later rule for a name replaces an earlier one.
  own = dict(metadata.get('sharding_rules') or ())
  context = tuple(dict(nn.get_logical_axis_rules()).items())

  def read(sharding: Any) -> DimNames:
    sharding = getattr(sharding, 'sharding', sharding)  # Out of a `Format`.
    given = tuple(getattr(sharding, 'spec', sharding) or ())
    return given if any(given) else (None,) * rank

  def ruled(names: DimNames) -> DimNames:
    return tuple(own.get(x, x) if isinstance(x, str) else x for x in names)

  names, slots = read(names), None
  if 'optimizer_sharding' in metadata:
    slots = ruled(read(metadata['optimizer_sharding']))
  return Axes(
    names, ruled(names) if own else None, slots, context, metadata.get('mesh')
  )


def with_sharding(box: Any) -> Any:
  """Gives the abstract array in a box the sharding that its names ask for.

  The box is returned as it is if there is no current mesh, or if its array is
  concrete or already has a sharding.
  """
  mesh = _shardings.current_mesh()
  if mesh is None:
    return box
  leaves, structure = jax.tree.flatten(box)
  axes = of_box(box)
  if axes is None or len(leaves) != 1:
    return box
  [leaf] = leaves
  if not isinstance(leaf, jax.ShapeDtypeStruct) or leaf.sharding is not None:
    return box
  spec = axes.on_mesh(mesh, leaf.ndim)
  if spec is None:
    warnings.warn(
      f'An abstract array of shape {leaf.shape} is not sharded, as its names '
      f'{axes.names} do not fit the mesh axes {mesh.axis_names}. Give it a '
      'sharding, or a name with a rule for each dimension.',
      stacklevel=2,
    )
    return box
  return structure.unflatten([_shardings.put(leaf, mesh, spec)])


def rank_of(value: PyTree) -> int:
  """Returns the rank of an array, or of the largest part of a quantised one."""
  shapes = map(_trees.shape_of, jax.tree.leaves(value))
  return len(max(shapes, key=math.prod, default=()))


def in_boxes(tree: PyTree) -> dict[_trees.Names, Axes]:
  """Returns the axis names of each leaf that is inside a box, by path."""
  found: dict[_trees.Names, Axes] = {}
  # Most trees have no boxes. Testing each type only once shows that quickly.
  kinds: dict[type, bool] = {}

  def stops(x: Any) -> bool:
    if type(x) not in kinds:
      kinds[type(x)] = is_box(x)
    return kinds[type(x)]

  jax.tree.leaves(tree, is_leaf=stops)
  if not any(kinds.values()):
    return found
  for path, box in _trees.flatten(tree, is_leaf=is_box).items():
    if (axes := of_box(box)) is not None:
      found.update(_of_parts(axes, _trees.flatten(box), path))
  return found


def in_collection(tree: PyTree, collection: PyTree) -> dict[_trees.Names, Axes]:
  """Looks up each leaf of `tree` in an axes collection such as `params_axes`.

  Returns the axis names by path, for the leaves that have an entry.
  """

  def is_names(x: Any) -> bool:
    return isinstance(x, flax_partitioning.AxisMetadata | tuple)

  table = {
    '/'.join(path): entry
    for path, entry in _trees.flatten(collection, is_leaf=is_names).items()
  }
  groups: dict[_trees.Names, tuple[Any, dict[_trees.Names, Any]]] = {}
  for names, leaf in _trees.flatten(tree).items() if table else ():
    for end in range(len(names), -1, -1):
      key = '/'.join(names[:end])
      if (entry := table.get(key + SUFFIX, table.get(key))) is not None:
        groups.setdefault(names[:end], (entry, {}))[1][names[end:]] = leaf
        break
  found = {}
  for path, (entry, parts) in groups.items():
    if not isinstance(entry, Axes):
      entry = Axes(tuple(getattr(entry, 'names', entry)))
    found.update(_of_parts(entry, parts, path))
  return found


def to_collection(table: Mapping[_trees.Names, Axes]) -> PyTree:
  """Converts axis names by path to an axes collection such as `params_axes`.

  An entry is Flax's own `AxisMetadata` if it holds nothing but names.
  """
  flat = {}
  for path, axes in table.items():
    plain = flax_partitioning.AxisMetadata(axes.names)
    more = axes != plain or axes.context or axes.mesh is not None or axes.coarse
    if not path:
      return axes if more else plain
    flat[(*path[:-1], path[-1] + SUFFIX)] = axes if more else plain
  return traverse_util.unflatten_dict(flat)


def _of_parts(
  axes: Axes, parts: Mapping[_trees.Names, Any], at: _trees.Names
) -> dict[_trees.Names, Axes]:
  """Returns the axis names of each array that a variable consists of, by path.

  A quantised variable, for example, has codes and scales but only one set of
  names. Each part gets the names of the dimensions that it has.
  """
  if len(parts) < 2:
    return {at + path: axes for path in parts}
  shapes = {path: _trees.shape_of(x) for path, x in parts.items()}
  full = max(shapes.values(), key=lambda s: (math.prod(s), len(s)))
  if len(full) != len(axes.names):  # The user of the names reports this.
    return {at + path: axes for path in parts}

  def of_part(shape: tuple[int, ...]) -> Axes:
    if shape == full:
      return axes
    dims = _shared_dims(shape, full)
    changes: dict[str, Any] = {
      field: tuple(None if d is None else names[d] for d in dims)
      for field in ('names', 'ruled', 'slots')
      if (names := getattr(axes, field)) is not None and len(names) == len(full)
    }
    return dataclasses.replace(axes, coarse=True, **changes)

  return {at + path: of_part(shape) for path, shape in shapes.items()}


def _shared_dims(
  part: tuple[int, ...], full: tuple[int, ...]
) -> list[int | None]:
  """Returns the dimension of `full` that each one of `part` corresponds to.

  The result has `None` for a dimension of size 1, or without a match.
  """
  if len(part) == len(full):
    return [None if n == 1 else dim for dim, n in enumerate(part)]
  # Sizes are matched from the last dimension on, as in broadcasting.
  dims: list[int | None] = []
  end = len(full)
  for size in reversed(part):
    match = [dim for dim in range(end) if full[dim] == size > 1]
    dims.insert(0, match[-1] if match else None)
    end = match[-1] if match else end
  return dims


def specs(
  tree: PyTree, table: Mapping[_trees.Names, Axes], field: str = 'spec'
) -> PyTree:
  """Returns `tree` with a logical `PartitionSpec` or `None` for each leaf."""

  def spec(names: _trees.Names, _: Any) -> PartitionSpec | None:
    if names not in table:
      return None
    found = getattr(table[names], field)
    return found if isinstance(found, PartitionSpec) else PartitionSpec(*found)

  return _trees.map_with_names(spec, tree)
