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
  """Returns a leaf's path for a message, without the `_optimizer/` prefix."""
  return '/'.join(names).removeprefix('_optimizer/')


def named_leaves(tree: PyTree) -> list[tuple[Any, _axes.Axes]]:
  """Returns `(leaf, axes)` for each leaf of `tree` that has axis names.

  The names come from Flax's metadata boxes, or from a state's `params_axes` and
  `flax_mutables_axes`.
  """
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
  """Returns the axis names of each leaf of `tree` that has any."""
  return [axes for _, axes in named_leaves(tree)]


def context_rules(
  declared: Iterable[_axes.Axes], mesh_axes: Collection[str]
) -> _rules.LogicalAxisRules:
  """Returns Flax's current axis rules, then those recorded in `declared`.

  A leaf's axes record the rules that were current when its state was created.
  Rules that name an axis outside `mesh_axes` are dropped.
  """
  contexts = {repr(axes.context): axes.context for axes in declared}
  made_under = [rule for context in contexts.values() for rule in context]
  return _rules.fitting([*nn.get_logical_axis_rules(), *made_under], mesh_axes)


class Resolver:
  """Works out the `PartitionSpec` of each leaf of one tree.

  A leaf's axis names and the rules decide. If a leaf has no names, or a name
  without a rule, and is already sharded over the mesh, it keeps its sharding.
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
      keep_placed: Whether an array's existing sharding overrides its names.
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
    """Returns each leaf's spec by path, or `None` if nothing shards it.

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
      specs[names] = None if is_slot(names) else self._spec_to_keep(leaf, axes)
      if specs[names] is None and axes is not None:
        specs[names] = self._by_rules(display(names), leaf, axes)
    return specs

  def report(self, *, strict: bool = False) -> None:
    """Warns of each axis name without a rule, or raises if `strict`."""
    for name, paths in self._unknown.items():
      message = _rules.unknown_axis_message(name, paths, self._rules)
      if strict:
        raise ValueError(message)
      warnings.warn(message, stacklevel=4)

  def _existing_spec(self, leaf: Any) -> PartitionSpec | None:
    """Returns a leaf's spec if it is sharded over a mesh of this shape."""
    sharding = _shardings.unless_replicated(leaf)
    if sharding is None or dict(sharding.mesh.shape) != self._sizes:
      return None
    return sharding.spec

  def _spec_to_keep(self, leaf: Any, axes: PartitionSpec | None) -> Any:
    """Returns a leaf's existing spec, or `None` if its names should decide."""
    placed = self._existing_spec(leaf)
    if placed is None or self._keep_placed or axes is None or not any(axes):
      return placed
    uncovered = _rules.unknown_axes(axes, self._rules, self._sizes)
    return placed if uncovered else None

  def _with_placed_params(self) -> Any:
    """Returns the state, with each kept sharding recorded as axis names.

    The optimizer derives its slots' axes from those names, so the slots are
    then sharded like their parameters.
    """
    state = self._tree
    if 'params_axes' not in getattr(state, '__dataclass_fields__', ()):
      return state
    leaves = _trees.flatten(state.params)
    if not any(map(self._existing_spec, leaves.values())):
      return state
    table = _axes.in_collection(state.params, state.params_axes)
    for names, leaf in leaves.items():
      axes = table.get(names)
      if kept := self._spec_to_keep(leaf, axes.spec if axes else None):
        dims = tuple(PartitionSpec(*_shardings.entries(kept, leaf.ndim)))
        table[names] = _axes.Axes(dims, slots=axes.slots if axes else None)
    return dataclasses.replace(state, params_axes=_axes.to_collection(table))

  def _by_rules(self, path: str, leaf: Any, axes: PartitionSpec) -> Any:
    """Maps a leaf's logical axes to a spec, and records names with no rule."""
    shape = _trees.shape_of(leaf)
    for name in _rules.unknown_axes(axes, self._rules, self._sizes):
      self._unknown[name].append(path)
    if (shape, axes) not in self._resolved:
      spec = _rules.apply(path, axes, self._rules, self._sizes)
      if axes and len(axes) != len(shape):
        self._check_rank_mismatch(path, leaf, axes, spec)
      self._resolved[shape, axes] = _rules.divisible(
        path, shape, axes, spec, self._sizes, required=axes not in self._coarse
      )
    return self._resolved[shape, axes]

  def _check_rank_mismatch(
    self, path: str, leaf: Any, axes: PartitionSpec, spec: PartitionSpec
  ) -> None:
    """Raises for a leaf with more or fewer names than axes, unless safe.

    Too few names could refer to the first dimensions or to the last. They are
    accepted if they shard nothing, or if Flax has already sharded the array as
    though they refer to the first.
    """
    shape, placed = _trees.shape_of(leaf), self._existing_spec(leaf)
    wanted, found = (_shardings.entries(x, len(shape)) for x in (spec, placed))
    if len(axes) > len(shape) or wanted != found:
      raise ValueError(
        f'`{path}` has shape {shape}, of rank {len(shape)}, but the axis names '
        f'{tuple(axes)}. Give one name, or None, for each dimension. Layers '
        'stacked by `nnx.vmap` or `nnx.scan` get one for the new dimension '
        'from `transform_metadata={nnx.PARTITION_NAME: None}`.'
      )


def as_tree(specs: Mapping[_trees.Names, Any], tree: PyTree) -> PyTree:
  """Returns `tree` with `specs` as its leaves, and no axes collections."""
  result = _trees.map_with_names(lambda names, _: specs[names], tree)
  fields = getattr(result, '__dataclass_fields__', ())
  named = [f for f in ('params_axes', 'flax_mutables_axes') if f in fields]
  return (
    dataclasses.replace(result, **dict.fromkeys(named)) if named else result
  )
