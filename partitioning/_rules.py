"""Logical axis rules, and how they map a leaf's axis names to mesh axes."""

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
  """Returns ordered `(logical axis, mesh axis)` pairs for T5-like models.

  Args:
    activation_partitioning_dims: 2 also shards `embed` over `model`.
    parameter_partitioning_dims: 2 also shards `embed` over `data`.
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
    # These come last, so that `embed` takes only a mesh axis that is unused.
    rules += embed
  else:
    rules.insert(2, ('embed', None))
  replicated = (
    'relpos_buckets abspos_buckets length layers stack mlp_activations'
  )
  rules += [(name, None) for name in replicated.split()]
  return rules + list(additional_rules or ())


def adapted(
  rules: LogicalAxisRules, mesh_axes: Collection[str]
) -> LogicalAxisRules:
  """Adapts the standard rules to a mesh that may lack `data` or `model`.

  On a mesh for data parallelism alone, names that map to `model` become
  replicated. On any other mesh a rule for a missing mesh axis is dropped, so
  that its name is reported as having no rule. A name that is itself a mesh axis
  loses its rule too, and so maps to that axis.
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
  """Returns the rules whose mesh axes are all in `mesh_axes`."""
  return tuple(
    (name, axes)
    for name, axes in rules
    if all(axis in mesh_axes for axis in _shardings.as_tuple(axes))
  )


def batch_axes(
  rules: LogicalAxisRules, mesh_axes: Collection[str]
) -> tuple[str, ...]:
  """Returns the mesh axes over which a batch is sharded."""
  usual = tuple(axis for axis in DATA_AXES if axis in mesh_axes)
  found = [_shardings.as_tuple(axes) for name, axes in rules if name == 'batch']
  if not found:
    return usual or (('batch',) if 'batch' in mesh_axes else ())
  # T5X uses the same `batch` rule whether or not the mesh has a `replica` axis.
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
  """Returns the names in `logical` that have no rule and are no mesh axis."""
  known = {name for name, _ in rules} | set(sizes)
  return [x for x in logical if isinstance(x, str) and x not in known]


def unknown_axis_message(
  name: str, paths: list[str], rules: LogicalAxisRules
) -> str:
  """Returns the message for an axis `name` that no rule covers."""
  names = [logical for logical, _ in rules]
  nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)
  where = _trees.listing((f'`{path}`' for path in paths), limit=5)
  hint = f" The nearest rule is for '{nearest[0]}'." if nearest else ''
  return (
    f"No rule covers the axis '{name}' of {where}, so it is not sharded."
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
  """Returns `spec`, with dimensions that cannot be sharded evenly replicated.

  If `required`, such a dimension raises `ValueError` instead.
  """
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


def shard_over_data(
  spec: PartitionSpec | None,
  shape: tuple[int, ...],
  data_axes: Sequence[str],
  sizes: Mapping[str, int],
) -> PartitionSpec | None:
  """Adds the unused data axes to one dimension of `spec`, as ZeRO-1 does.

  If they divide no dimension, `spec` is returned unchanged.
  """
  entries = _shardings.entries(spec, len(shape))
  free = tuple(a for a in data_axes if not any(a in e for e in entries))
  # JAX's operations return an empty array replicated, however it was sharded.
  if math.prod(sizes[axis] for axis in free) == 1 or 0 in shape:
    return spec
  # Prefer a dimension that is not sharded yet, since that needs no
  # communication between `model` shards.
  for dim in sorted(range(len(shape)), key=lambda d: len(entries[d])):
    if shape[dim] % math.prod(sizes[a] for a in entries[dim] + free) == 0:
      entries[dim] += free
      return PartitionSpec(
        *(e[0] if len(e) == 1 else e or None for e in entries)
      )
  return spec
