"""From a leaf's logical axes to its mesh axes."""

from collections.abc import Mapping, Sequence
import difflib
import math
from typing import Any

from flax import linen as nn
import jax

PartitionSpec = jax.sharding.PartitionSpec
Rules = Sequence[tuple[str, Any]]


class AxisNames(tuple):
  """A tuple of axis names that pytree functions treat as one leaf."""

  def __new__(cls, *names: Any) -> 'AxisNames':
    return super().__new__(cls, names)

  def __getnewargs__(self) -> tuple[Any, ...]:
    return tuple(self)

  def __repr__(self) -> str:
    return f'AxisNames{tuple(self)!r}'


def standard_logical_axis_rules(
  activation_partitioning_dims: int = 1,
  parameter_partitioning_dims: int = 1,
  additional_rules: Rules | None = None,
) -> list[tuple[str, Any]]:
  """Ordered `(logical axis, mesh axis)` pairs for T5-like models.

  Args:
    activation_partitioning_dims: 2 also splits `embed` over `model`.
    parameter_partitioning_dims: 2 also splits `embed` over `data`.
    additional_rules: Pairs to put last.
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
  whole = 'relpos_buckets abspos_buckets length layers stack mlp_activations'
  rules += [(name, None) for name in whole.split()]
  return rules + list(additional_rules or ())


def as_tuple(entry: Any) -> tuple[str, ...]:
  """The mesh axes in one entry of a spec."""
  if isinstance(entry, str):
    return (entry,)
  return tuple(axis for axis in entry or () if axis is not None)


def unknown_axes(
  logical: Any, rules: Rules, sizes: Mapping[str, int]
) -> list[str]:
  """The names in `logical` that are neither in a rule nor a mesh axis."""
  known = {name for name, _ in rules} | set(sizes)
  return [x for x in logical if isinstance(x, str) and x not in known]


def unknown_axis_message(name: str, paths: list[str], rules: Rules) -> str:
  names = [logical for logical, _ in rules]
  nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)
  where = ', '.join(f'`{path}`' for path in paths[:5])
  more = f' and {len(paths) - 5} more' if len(paths) > 5 else ''
  hint = f" The nearest rule is for '{nearest[0]}'." if nearest else ''
  return (
    f"No rule covers the axis '{name}' of {where}{more}, so it is not split."
    f"{hint} If that is intended, add ('{name}', None) to `logical_axis_rules`."
  )


def mesh_spec(
  path: str,
  shape: tuple[int, ...],
  logical: Any,
  rules: Rules,
  sizes: Mapping[str, int],
) -> PartitionSpec:
  """Applies the rules to one leaf, and checks that the result can hold it."""
  logical = tuple(logical)
  if logical and len(logical) != len(shape):
    raise ValueError(
      f'`{path}` has shape {shape}, of rank {len(shape)}, but the axis names '
      f'{logical}. Give one name, or None, for each dimension.'
    )
  try:
    # Models written for `nn.with_partitioning` name the mesh's own axes.
    spec = nn.logical_to_mesh_axes(logical, [*rules, *zip(sizes, sizes)])
  except ValueError as error:
    raise ValueError(f'`{path}` has the axes {logical}. {error}') from None
  assert spec is not None
  for name, size, entry in zip(logical, shape, spec):
    axes = as_tuple(entry)
    if absent := [axis for axis in axes if axis not in sizes]:
      raise ValueError(
        f"The axis '{name}' of `{path}` maps to '{absent[0]}', but the mesh "
        f'has only {tuple(sizes)}. Correct `logical_axis_rules`.'
      )
    parts = math.prod(sizes[axis] for axis in axes)
    if size % parts:
      raise ValueError(
        f"The axis '{name}' of `{path}` has size {size}, which the mesh axis "
        f'{entry!r} of size {parts} does not divide. Pad it to '
        f'{size + -size % parts}, choose another mesh, or map it to None in '
        '`logical_axis_rules`.'
      )
  return spec


def split_over_data(
  spec: PartitionSpec | None,
  shape: tuple[int, ...],
  data_axes: Sequence[str],
  sizes: Mapping[str, int],
) -> PartitionSpec | None:
  """Also splits a slot over the data axes, if any dimension can be divided."""
  entries = [as_tuple(entry) for entry in spec or ()]
  entries += [()] * (len(shape) - len(entries))
  free = tuple(a for a in data_axes if not any(a in e for e in entries))
  if math.prod(sizes[axis] for axis in free) == 1:
    return spec
  # A dimension that is whole so far needs no exchange between `model` shards.
  for dim in sorted(range(len(shape)), key=lambda d: len(entries[d])):
    if shape[dim] % math.prod(sizes[a] for a in entries[dim] + free) == 0:
      entries[dim] += free
      return PartitionSpec(
        *(e[0] if len(e) == 1 else e or None for e in entries)
      )
  return spec
