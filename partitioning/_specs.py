"""Decides the mesh axes of each leaf of a tree."""

import collections
from collections.abc import Callable, Collection, Iterable, Mapping
import dataclasses
from typing import Any
import warnings

from flax import linen as nn
from jax.sharding import PartitionSpec

from trainstate._flax import _axes
from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.partitioning import _jit
from trainstate.partitioning import _rules

Specs = dict[_trees.Names, PartitionSpec | None]


def display(names: _trees.Names) -> str:
  """A leaf's path as messages give it."""
  return '/'.join(names).removeprefix('_optimizer/')


def named_leaves(tree: PyTree) -> list[tuple[Any, _axes.Axes]]:
  """The leaves that a box, or a state's axes collection, gives names to."""
  tables = [(tree, _axes.in_boxes(tree))]
  for field in ('params', 'flax_mutables'):
    if named := getattr(tree, f'{field}_axes', None):
      part = getattr(tree, field)
      tables.append((part, _axes.in_collection(part, named)))
  return [
    (leaf, table[names])
    for part, table in tables
    if table
    for names, leaf in _trees.flatten(part).items()
    if names in table
  ]


def axes_in(tree: PyTree) -> list[_axes.Axes]:
  return [axes for _, axes in named_leaves(tree)]


def context_rules(
  declared: Iterable[_axes.Axes], mesh_axes: Collection[str]
) -> _rules.LogicalAxisRules:
  """Flax's rules in force now, and then those under which a state was made."""
  contexts = {repr(axes.context): axes.context for axes in declared}
  made_under = [rule for context in contexts.values() for rule in context]
  return _rules.fitting([*nn.get_logical_axis_rules(), *made_under], mesh_axes)


class Resolver:
  """Gives the leaves of one tree their specs.

  A leaf's names and the rules decide. Where it has no names, or one without a
  rule, an array that lies split over the mesh already keeps its sharding.
  """

  def __init__(
    self,
    tree: PyTree,
    mesh: _shardings.AnyMesh,
    rules: _rules.LogicalAxisRules = (),
    defaults: _rules.LogicalAxisRules = (),
    *,
    keep_placed: bool = False,
  ):
    """Collects the rules.

    Args:
      tree: A state, or any other tree.
      mesh: The mesh.
      rules: Rules that precede those of Flax's `logical_axis_rules` context.
      defaults: Rules that follow them.
      keep_placed: Whether an array's sharding precedes even its names.
    """
    self._tree, self._keep_placed = tree, keep_placed
    self._sizes = dict(mesh.shape)
    declared = axes_in(tree)
    fitting = context_rules(declared, self._sizes)
    unique = {repr(rule): rule for rule in (*rules, *fitting, *defaults)}
    self._rules = tuple(unique.values())
    self._coarse = {axes.spec for axes in declared if axes.coarse}
    self._resolved: dict[Any, PartitionSpec] = {}
    self._unknown: dict[str, list[str]] = collections.defaultdict(list)

  def resolve(
    self, logical_axes: Callable[[Any], PyTree] | None = None
  ) -> Specs:
    """The spec of each leaf, which is `None` where nothing asks for one.

    Args:
      logical_axes: Gives a state's logical axes. Other trees have only boxes.
    """
    leaves = _trees.flatten(self._tree)
    logical = {n: axes.spec for n, axes in _axes.in_boxes(self._tree).items()}
    if logical_axes is not None:
      given = _trees.flatten_specs(logical_axes(self._with_placed_params()))
      for names in leaves.keys() - logical.keys():
        found = _trees.find_prefix(given, names)
        logical[names] = None if found is None else given[found]  # type: ignore[assignment]

    def is_slot(names: _trees.Names) -> bool:
      return logical_axes is not None and _jit.is_slot(names)

    specs: Specs = {}
    # Slots go last, so that a mistake is reported for the parameter itself.
    for names in sorted(leaves, key=is_slot):
      leaf, axes = leaves[names], logical.get(names)
      specs[names] = None if is_slot(names) else self._kept(leaf, axes)
      if specs[names] is None and axes is not None:
        specs[names] = self._by_rules(display(names), leaf, axes)
    return specs

  def report(self, *, strict: bool = False) -> None:
    """Warns of each name without a rule, or raises if `strict`."""
    for name, paths in self._unknown.items():
      message = _rules.unknown_axis_message(name, paths, self._rules)
      if strict:
        raise ValueError(message)
      warnings.warn(message, stacklevel=4)

  def _placed(self, leaf: Any) -> PartitionSpec | None:
    """The spec of a leaf that lies split over a mesh of this shape."""
    sharding = _shardings.split_of(leaf)
    if sharding is None or dict(sharding.mesh.shape) != self._sizes:
      return None
    return sharding.spec

  def _kept(self, leaf: Any, axes: PartitionSpec | None) -> Any:
    """The leaf's own spec, if it has one and its names do not overrule it."""
    placed = self._placed(leaf)
    if placed is None or self._keep_placed or axes is None or not any(axes):
      return placed
    uncovered = _rules.unknown_axes(axes, self._rules, self._sizes)
    return placed if uncovered else None

  def _with_placed_params(self) -> Any:
    """The state, with kept shardings as names, so that slots follow them."""
    state = self._tree
    if 'params_axes' not in getattr(state, '__dataclass_fields__', ()):
      return state
    leaves = _trees.flatten(state.params)
    if not any(map(self._placed, leaves.values())):
      return state
    table = _axes.in_collection(state.params, state.params_axes)
    for names, leaf in leaves.items():
      axes = table.get(names)
      if kept := self._kept(leaf, axes.spec if axes else None):
        dims = tuple(PartitionSpec(*_shardings.entries(kept, leaf.ndim)))
        table[names] = _axes.Axes(dims, slots=axes.slots if axes else None)
    return dataclasses.replace(state, params_axes=_axes.to_collection(table))

  def _by_rules(self, path: str, leaf: Any, axes: PartitionSpec) -> Any:
    shape = _trees.shape_of(leaf)
    for name in _rules.unknown_axes(axes, self._rules, self._sizes):
      self._unknown[name].append(path)
    if (shape, axes) not in self._resolved:
      spec = _rules.apply(path, axes, self._rules, self._sizes)
      if axes and len(axes) != len(shape):
        self._check_leading(path, leaf, axes, spec)
      self._resolved[shape, axes] = _rules.divisible(
        path, shape, axes, spec, self._sizes, required=axes not in self._coarse
      )
    return self._resolved[shape, axes]

  def _check_leading(
    self, path: str, leaf: Any, axes: PartitionSpec, spec: PartitionSpec
  ) -> None:
    """Too few names may be for the first dimensions, or for the last.

    Unless they split nothing, Flax has to have placed the array by the first.
    """
    shape, placed = _trees.shape_of(leaf), self._placed(leaf)
    wanted, found = (_shardings.entries(x, len(shape)) for x in (spec, placed))
    if len(axes) > len(shape) or wanted != found:
      raise ValueError(
        f'`{path}` has shape {shape}, of rank {len(shape)}, but the axis names '
        f'{tuple(axes)}. Give one name, or None, for each dimension. Layers '
        'stacked by `nnx.vmap` or `nnx.scan` get one for the new dimension '
        'from `transform_metadata={nnx.PARTITION_NAME: None}`.'
      )


def as_tree(specs: Mapping[_trees.Names, Any], tree: PyTree) -> PyTree:
  """`tree` with these specs as its leaves, and without axes collections."""
  result = _trees.map_with_names(lambda names, _: specs[names], tree)
  fields = getattr(result, '__dataclass_fields__', ())
  named = [f for f in ('params_axes', 'flax_mutables_axes') if f in fields]
  return (
    dataclasses.replace(result, **dict.fromkeys(named)) if named else result
  )
