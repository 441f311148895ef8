"""Applies a function to whole matrices, and divides that work among devices.

Matrices of one shape and sharding form a group, whether they come from one
stacked parameter or from many. A group is processed in rounds. In each round
every device gets one matrix, and a device without one skips the last round.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
import functools
import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from trainstate._tree import _shardings
from trainstate.optimizers import _matrices

P = jax.sharding.PartitionSpec
Key = TypeVar('Key')
#: The mesh axes that shard each dimension of an array.
MeshAxes = tuple[tuple[str, ...], ...]
#: Takes a matrix and an array of settings, and returns a matrix.
MatrixFn = Callable[[jax.Array, jax.Array], jax.Array]


class _Group(NamedTuple):
  """The properties shared by matrices that are distributed together.

  Attributes:
    shape: The dimensions of a matrix, with those of its rows first.
    rows: The number of its rows.
    dtype: The type of its elements.
    sharding: The mesh axes that shard each of these dimensions.
    stack_axes: The mesh axes along which devices hold different matrices.
  """

  shape: tuple[int, ...]
  rows: int
  dtype: Any
  sharding: MeshAxes
  stack_axes: frozenset[str]


def map_matrices(
  fn: MatrixFn,
  settings: jax.Array,
  arrays: Mapping[Key, jax.Array],
  views: Mapping[Key, _matrices.View],
  specs: Mapping[Key, P | None],
  mesh: jax.sharding.AbstractMesh,
) -> dict[Key, jax.Array]:
  """Replaces each matrix in `arrays` by `fn(matrix, settings)`.

  Args:
    fn: A function that keeps the shape and the dtype of a matrix.
    settings: A small array that all devices have.
    arrays: The arrays.
    views: Where the matrices are in each array.
    specs: How each array is sharded, or `None` if that is unknown. A wrong spec
      costs communication, and does not change the result.
    mesh: The mesh. If it is empty or Manual, the work is not shared.

  Returns:
    Arrays of the same shapes.
  """
  shared = mesh.size > 1 and not mesh.manual_axes

  def run(arrays: Mapping[Key, jax.Array], settings: jax.Array) -> Any:
    groups = collections.defaultdict(dict)  # type: ignore[var-annotated]
    for key, x in arrays.items():
      view = views[key]
      sharding = _sharding(view, specs[key], mesh)
      group = _group(view, x.dtype, sharding)
      spec = P(*[sharding[axis] or None for axis in view.order])
      groups[group][key] = x.reshape(view.sizes).transpose(view.order), spec
    result = {}
    for group, members in groups.items():
      stacks, own_specs = zip(*members.values())
      if not shared:
        new = [_apply_to_each(fn, group, stack, settings) for stack in stacks]
      elif any(group.sharding) or group.stack_axes:
        new = _exchange(fn, group, stacks, settings, own_specs, mesh)
      else:
        new = _let_compiler_exchange(fn, group, stacks, settings, mesh)
      for key, y in zip(members, new):
        back = np.argsort(views[key].order).tolist()
        result[key] = y.transpose(back).reshape(arrays[key].shape)
    return result

  if not shared:
    return run(arrays, settings)
  if mesh.explicit_axes:
    types = {key: jax.typeof(x).sharding.spec for key, x in arrays.items()}
    explicit, axes = mesh, mesh.explicit_axes
    mesh = _shardings.with_axis_type(mesh, jax.sharding.AxisType.Auto)
    with jax.sharding.use_abstract_mesh(explicit):
      auto = jax.sharding.auto_axes(run, axes=axes, out_sharding=types)
      return jax.jit(auto)(arrays, settings)
  return jax.jit(run)(arrays, settings)


def _sharding(
  view: _matrices.View, spec: P | None, mesh: jax.sharding.AbstractMesh
) -> MeshAxes:
  """Returns the mesh axes that shard each axis of a view.

  If a dimension is split, its first part is sharded, provided that it divides.
  """
  result = []
  for part, axes in zip(view.parts, _shardings.entries(spec, len(view.parts))):
    axes = tuple(axis for axis in axes if mesh.shape.get(axis, 1) > 1)
    for index, size in enumerate(part):
      divides = index == 0 and size % _device_count(mesh, axes) == 0
      result.append(axes if divides else ())
  return tuple(result)


def _group(view: _matrices.View, dtype: Any, sharding: MeshAxes) -> _Group:
  """Returns the key that groups matrices of one shape, dtype and sharding."""
  matrix = view.inputs + view.outputs
  return _Group(
    shape=tuple(view.sizes[axis] for axis in matrix),
    rows=view.size_of(view.inputs),
    dtype=dtype,
    sharding=tuple(sharding[axis] for axis in matrix),
    stack_axes=frozenset(x for axis in view.stacked for x in sharding[axis]),
  )


def _device_count(mesh: jax.sharding.AbstractMesh, axes: Sequence[str]) -> int:
  """Returns the number of devices along the given mesh axes."""
  return math.prod(mesh.shape[axis] for axis in axes)


def _apply_to_each(
  fn: MatrixFn, group: _Group, stack: jax.Array, settings: jax.Array
) -> jax.Array:
  """Applies `fn` to each of the whole matrices in `stack`."""
  matrices = stack.reshape(-1, group.rows, math.prod(group.shape) // group.rows)
  return jax.vmap(fn, (0, None))(matrices, settings).reshape(stack.shape)


def _own_rounds(
  fn: MatrixFn,
  group: _Group,
  own: jax.Array,
  settings: jax.Array,
  *,
  count: int,
  axes: tuple[str, ...],
) -> jax.Array:
  """Applies `fn` to this device's share of `count` matrices, in `shard_map`.

  `own` has one matrix for each round, of which the last may be padding. `axes`
  are the mesh axes over which the matrices are distributed.
  """
  apply = functools.partial(_apply_to_each, fn, group, settings=settings)
  if not axes or not (in_last_round := count % jax.lax.axis_size(axes)):
    return apply(own)
  has_one = jax.lax.axis_index(axes) < in_last_round
  last = jax.lax.cond(has_one, apply, lambda padding: padding, own[-1:])
  return jnp.concatenate([apply(own[:-1]), last]) if len(own) > 1 else last


def _to_rounds(
  stacks: Sequence[jax.Array], rank: int, devices: int
) -> tuple[jax.Array, int]:
  """Concatenates stacks of matrices to the shape `(rounds, devices, ...)`.

  The last `rank` dimensions are a matrix, or a shard of one. The last round is
  padded with zeros. The second result is the number of real matrices.
  """
  shape = stacks[0].shape[-rank:]
  flat = [x.reshape(-1, *shape) for x in stacks]
  count = sum(map(len, flat))
  padding = jnp.zeros((-count % devices, *shape), stacks[0].dtype)
  return jnp.concatenate([*flat, padding]).reshape(-1, devices, *shape), count


def _from_rounds(
  rounds: jax.Array, stacks: Sequence[jax.Array], rank: int
) -> list[jax.Array]:
  """Splits an array of rounds by devices into arrays shaped like `stacks`.

  This is the inverse of `_to_rounds`, and drops its padding.
  """
  flat = rounds.reshape(-1, *rounds.shape[-rank:])
  ends = np.cumsum([math.prod(x.shape[:-rank]) for x in stacks]).tolist()
  return [
    flat[start:end].reshape(x.shape)
    for start, end, x in zip([0, *ends], ends, stacks)
  ]


def _exchange(
  fn: MatrixFn,
  group: _Group,
  stacks: Sequence[jax.Array],
  settings: jax.Array,
  specs: Sequence[P],
  mesh: jax.sharding.AbstractMesh,
) -> list[jax.Array]:
  """Applies `fn` to sharded matrices, with each computed on only one device.

  Devices that hold parts of the same matrices exchange them in an all-to-all,
  and return the results in another. Devices that are replicas of each other
  each take some of the matrices, and gather the results.
  """
  rank = len(group.shape)
  trading = tuple(axis for axes in group.sharding for axis in axes)
  replicas = tuple(
    axis
    for axis in mesh.axis_names
    if mesh.shape[axis] > 1 and axis not in {*trading, *group.stack_axes}
  )
  shards = [_device_count(mesh, axes) for axes in group.sharding]
  # Puts the axis that numbers a dimension's shards next to that dimension.
  joined = [0, *[i for dim in range(1, rank + 1) for i in (dim, dim + rank)]]

  def trade(x: jax.Array) -> jax.Array:
    return jax.lax.all_to_all(x, trading, 1, 1, tiled=True) if trading else x

  def on_device(stacks: Sequence[jax.Array], settings: jax.Array) -> Any:
    x, count = _to_rounds(stacks, rank, _device_count(mesh, replicas + trading))
    rounds, _, *shard = x.shape
    x = x.reshape(rounds, -1, math.prod(shards), *shard)
    x = trade(x[:, jax.lax.axis_index(replicas) if replicas else 0])
    whole = x.reshape(rounds, *shards, *shard).transpose(joined)
    whole = _own_rounds(
      fn, group, whole, settings, count=count, axes=replicas + trading
    )
    x = trade(whole.transpose(np.argsort(joined).tolist()).reshape(x.shape))
    if replicas:
      x = jax.lax.all_gather(x, replicas, axis=1)
    return tuple(_from_rounds(x, stacks, rank))

  return jax.shard_map(
    on_device,
    mesh=mesh,
    in_specs=(tuple(specs), P()),
    out_specs=tuple(specs),
    check_vma=False,
  )(tuple(stacks), settings)


def _let_compiler_exchange(
  fn: MatrixFn,
  group: _Group,
  stacks: Sequence[jax.Array],
  settings: jax.Array,
  mesh: jax.sharding.AbstractMesh,
) -> list[jax.Array]:
  """Applies `fn` to replicated matrices, or to ones of unknown sharding.

  Each matrix is computed on only one device.

  A trace does not show an array's sharding along Auto axes, nor ZeRO-1's. The
  compiler knows it, and picks a slice or an all-to-all.
  """
  rank, by_device = len(group.shape), P(None, mesh.axis_names)
  # Keeps the compiler from sharding the parameters and slots as the rounds are.
  as_given = jax.sharding.NamedSharding(
    mesh, P(None, None, *[P.UNCONSTRAINED] * rank)
  )
  x, count = _to_rounds(stacks, rank, mesh.size)
  x = jax.shard_map(
    functools.partial(
      _own_rounds, fn, group, count=count, axes=mesh.axis_names
    ),
    mesh=mesh,
    in_specs=(by_device, P()),
    out_specs=by_device,
    check_vma=False,
  )(jax.lax.with_sharding_constraint(x, as_given), settings)
  return _from_rounds(
    jax.lax.with_sharding_constraint(x, as_given), stacks, rank
  )
