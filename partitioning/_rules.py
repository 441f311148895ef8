"""From a leaf's logical axes to its mesh axes."""

from collections.abc import Collection, Mapping, Sequence
import difflib
import math
from typing import Any, TypeAlias

from flax import linen as nn
from jax.sharding import PartitionSpec

from trainstate._flax import _axes
from trainstate._tree import _shardings
from trainstate._tree import _trees

#: Ordered `(logical axis, mesh axes)` pairs. Earlier ones take precedence.
LogicalAxisRules: TypeAlias = _axes.Rules
DATA_AXES = ('replica', 'data')


class AxisNames(tuple):
  """A tuple of axis names that pytree functions treat as one leaf.

  Args:
    *names: A name, or `None`, for each dimension.
  """

  def __new__(cls, *names: str | None) -> 'AxisNames':
    return super().__new__(cls, names)

  def __getnewargs__(self) -> tuple[Any, ...]:
    return tuple(self)

  def __repr__(self) -> str:
    return f'AxisNames{tuple(self)!r}'


def standard_logical_axis_rules(
  activation_partitioning_dims: int = 1,
  parameter_partitioning_dims: int = 1,
  additional_rules: LogicalAxisRules | None = None,
) -> list[tuple[str, Any]]:
  """Ordered `(logical axis, mesh axis)` pairs for T5-like models.

  Args:
    activation_partitioning_dims: 2 also splits `embed` over `model`.
    parameter_partitioning_dims: 2 also splits `embed` over `data`.
    additional_rules: Pairs to put last.

  Returns:
    The rules, for `PjitPartitioner(logical_axis_rules=...)`.

  Raises:
    ValueError: If a number of dimensions is neither 1 nor 2.

  Examples:
    >>> from trainstate import partitioning
    >>> rules = partitioning.standard_logical_axis_rules(1, 2)
    >>> dict(rules)['mlp'], dict(rules)['embed']
    ('model', 'data')
  """
  dims = (activation_partitioning_dims, parameter_partitioning_dims)
  if not set(dims) <= {1, 2}:
    raise ValueError(
      '`activation_partitioning_dims` and `parameter_partitioning_dims` must '
      f'each be 1 or 2, got {dims}.'
    )
  rules: list[tuple[str, Any]] = [('batch', 'data')]
  for name in ('vocab', 'mlp', 'heads', 'kv', 'joined_kv'):
    rules.append((name, None if name == 'kv' else 'model'))
  embed = [('embed', axis) for axis, n in zip(('model', 'data'), dims) if n > 1]
  if embed:
    rules += embed  # Last, so that it takes only a mesh axis that is left.
  else:
    rules.insert(2, ('embed', None))
  unsplit = 'relpos_buckets abspos_buckets length layers stack mlp_activations'
  rules += [(name, None) for name in unsplit.split()]
  return rules + list(additional_rules or ())


def adapted(
  rules: LogicalAxisRules, mesh_axes: Collection[str]
) -> LogicalAxisRules:
  """The standard rules, for a mesh that may have other axes than they name.

  On a mesh for data parallelism alone, nothing is split over `model`. On any
  other mesh such a rule is left out, so that its name is reported as uncovered.
  """
  data_only = set(mesh_axes) <= set(DATA_AXES)
  return tuple(
    (name, axis if axis in mesh_axes else None)
    for name, axis in rules
    if name not in mesh_axes and (data_only or axis in (None, *mesh_axes))
  )


def fitting(
  rules: LogicalAxisRules, mesh_axes: Collection[str]
) -> LogicalAxisRules:
  """The rules that name only axes of this mesh."""
  return tuple(
    (name, axes)
    for name, axes in rules
    if all(axis in mesh_axes for axis in _shardings.as_tuple(axes))
  )


def batch_axes(
  rules: LogicalAxisRules, mesh_axes: Collection[str]
) -> tuple[str, ...]:
  """The mesh axes over which a batch is split."""
  usual = tuple(axis for axis in DATA_AXES if axis in mesh_axes)
  found = [_shardings.as_tuple(axes) for name, axes in rules if name == 'batch']
  if not found:
    return usual or (('batch',) if 'batch' in mesh_axes else ())
  # T5X's rules are written for meshes with a `replica` axis and without.
  if usual and found[0] in (('data',), DATA_AXES):
    return usual
  if absent := [axis for axis in found[0] if axis not in mesh_axes]:
    raise ValueError(
      f"The axis 'batch' maps to '{absent[0]}', but the mesh has only "
      f'{tuple(mesh_axes)}. Correct `logical_axis_rules`.'
    )
  return found[0]


def unknown_axes(
  logical: PartitionSpec, rules: LogicalAxisRules, sizes: Mapping[str, int]
) -> list[str]:
  """The names in `logical` that are neither in a rule nor a mesh axis."""
  known = {name for name, _ in rules} | set(sizes)
  return [x for x in logical if isinstance(x, str) and x not in known]


def unknown_axis_message(
  name: str, paths: list[str], rules: LogicalAxisRules
) -> str:
  names = [logical for logical, _ in rules]
  nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)
  where = _trees.listing((f'`{path}`' for path in paths), limit=5)
  hint = f" The nearest rule is for '{nearest[0]}'." if nearest else ''
  return (
    f"No rule covers the axis '{name}' of {where}, so it is not split."
    f"{hint} If that is intended, add ('{name}', None) to `logical_axis_rules`."
  )


def apply(
  path: str,
  logical: PartitionSpec,
  rules: LogicalAxisRules,
  sizes: Mapping[str, int],
) -> PartitionSpec:
  """Maps one leaf's logical axes to axes of the mesh."""
  names = tuple(logical)
  try:
    # Models written for `nn.with_partitioning` name the mesh's own axes.
    spec = nn.logical_to_mesh_axes(names, [*rules, *zip(sizes, sizes)])  # type: ignore[list-item]
  except ValueError as error:
    raise ValueError(f'`{path}` has the axes {names}. {error}') from None
  assert spec is not None
  for name, axes in zip(names, _shardings.entries(spec, 0)):
    if absent := [axis for axis in axes if axis not in sizes]:
      raise ValueError(
        f"The axis {name!r} of `{path}` maps to '{absent[0]}', but the mesh "
        f'has only {tuple(sizes)}. Correct `logical_axis_rules`.'
      )
  return spec


def divisible(
  path: str,
  shape: tuple[int, ...],
  logical: PartitionSpec,
  spec: PartitionSpec,
  sizes: Mapping[str, int],
  *,
  required: bool,
) -> PartitionSpec:
  """`spec`, less the splits that do not divide `shape` unless `required`."""
  result = []
  for name, size, entry in zip(logical, shape, spec):
    parts = math.prod(sizes[axis] for axis in _shardings.as_tuple(entry))
    if size % parts and required:
      raise ValueError(
        f'The axis {name!r} of `{path}` has size {size}, which the mesh axis '
        f'{entry!r} of size {parts} does not divide. Pad it to '
        f'{size + -size % parts}, choose another mesh, or map it to None in '
        '`logical_axis_rules`.'
      )
    result.append(None if size % parts else entry)
  return PartitionSpec(*result)


def split_over_data(
  spec: PartitionSpec | None,
  shape: tuple[int, ...],
  data_axes: Sequence[str],
  sizes: Mapping[str, int],
) -> PartitionSpec | None:
  """Also splits a slot over the data axes, if any dimension can be divided."""
  entries = _shardings.entries(spec, len(shape))
  free = tuple(a for a in data_axes if not any(a in e for e in entries))
  if math.prod(sizes[axis] for axis in free) == 1:
    return spec
  # A dimension that is unsplit so far needs no exchange between `model` shards.
  for dim in sorted(range(len(shape)), key=lambda d: len(entries[d])):
    if shape[dim] % math.prod(sizes[a] for a in entries[dim] + free) == 0:
      entries[dim] += free
      return PartitionSpec(
        *(e[0] if len(e) == 1 else e or None for e in entries)
      )
  return spec
