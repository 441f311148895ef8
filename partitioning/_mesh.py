"""Arranges devices into a `data` by `model` mesh."""

from collections.abc import Sequence
import itertools
import math
from typing import Any, TypeAlias

import jax
from jax.experimental import mesh_utils
import numpy as np

Mesh = jax.sharding.Mesh
Extent = tuple[int, ...]

#: The size of a tile of TPU devices along `x`, `y`, `z` and `core`.
HardwareMesh: TypeAlias = tuple[int, int, int, int]

_AXES = ('data', 'model')

# These are the (x, y, z, core) tiles that T5X picks, best first, so that a run
# moved from T5X keeps its layout. If none fits, `_compact_tile` picks one.
_TWO_CORE_TILES = {
  2: [(1, 1, 1, 2)],
  4: [(2, 1, 1, 2)],
  8: [(2, 2, 1, 2)],
  16: [(4, 2, 1, 2)],
}
_T5X_TILES = {
  'TPU v2': _TWO_CORE_TILES,
  'TPU v3': _TWO_CORE_TILES,
  'TPU v4': {
    2: [(1, 2, 1, 1)],
    4: [(4, 1, 1, 1), (2, 2, 1, 1)],
    8: [(1, 1, 8, 1), (4, 2, 1, 1)],
    16: [(1, 1, 16, 1), (8, 2, 1, 1), (4, 4, 1, 1), (2, 2, 4, 1)],
  },
}


def _has_coords(device: Any) -> bool:
  return hasattr(device, 'coords') and hasattr(device, 'core_on_chip')


def bounds_from_last_device(last_device: jax.Device) -> Extent:
  """Gives the size of the physical topology.

  Args:
    last_device: The device with the highest coordinates.

  Returns:
    The size along each of the coordinates of `get_coords`.
  """
  if _has_coords(last_device):
    return tuple(x + 1 for x in get_coords(last_device))
  return jax.process_count(), jax.local_device_count()


def get_coords(device: jax.Device) -> Extent:
  """Gives a device's place in the physical topology.

  Args:
    device: The device.

  Returns:
    `(x, y, z, core)` on a TPU, and otherwise `(process, local index)`.
  """
  if _has_coords(device):
    return (*device.coords, device.core_on_chip)
  return device.process_index, device.id % jax.local_device_count()


def _grouped(devices: Sequence[jax.Device], attribute: str) -> list[list[Any]]:
  """Groups devices by the value of an attribute, each group sorted by id."""

  def key(device: Any) -> int:
    return getattr(device, attribute, None) or 0

  ordered = sorted(devices, key=lambda device: (key(device), device.id))
  return [list(group) for _, group in itertools.groupby(ordered, key)]


def _grids(devices: Sequence[jax.Device]) -> list[np.ndarray]:
  """Returns an array of devices for each slice, in the physical topology.

  TPUs are indexed by `(x, y, z, core)`. Other devices form a single array, with
  a row for each host.
  """
  if not _has_coords(devices[0]):
    hosts = _grouped(devices, 'process_index')
    if len({len(host) for host in hosts}) > 1:
      raise ValueError(
        f'The hosts have different numbers of devices: {list(map(len, hosts))}'
        '. Build the mesh yourself and pass it as `mesh=`.'
      )
    return [np.array(hosts, object)]
  grids = []
  for members in _grouped(devices, 'slice_index'):
    coords = np.array([get_coords(device) for device in members])
    coords -= coords.min(axis=0)
    grid = np.empty(coords.max(axis=0) + 1, object)
    if grid.size != len(members):
      raise ValueError(
        f'The {len(members)} devices do not fill their grid of {grid.shape}. '
        'Build the mesh yourself and pass it as `mesh=`.'
      )
    grid[tuple(coords.T)] = members
    grids.append(grid)
  return grids


def _host_extent(
  grid: np.ndarray, local_devices: Sequence[jax.Device] = ()
) -> Extent:
  """Returns the shape of the box around one host's devices in `grid`.

  The host is that of `local_devices`, or else that of the grid's first device.
  """
  local = {d.id for d in local_devices} & {d.id for d in grid.flat}
  first = grid.flat[0].process_index
  here = np.vectorize(
    lambda d: d.id in local if local else d.process_index == first
  )(grid)
  return tuple(int(np.ptp(indices)) + 1 for indices in np.nonzero(here))


def _divides(tile: Sequence[int], bounds: Extent) -> bool:
  """Returns whether each side of `tile` divides the same side of `bounds`."""
  return len(tile) == len(bounds) and all(
    t > 0 and b % t == 0 for t, b in zip(tile, bounds)
  )


def _tile(grid: np.ndarray, tile: Sequence[int], host: Extent) -> np.ndarray:
  """Cuts `grid` into tiles, and returns a 2-D array with a row for each.

  The devices of each host, which span the shape `host`, stay in one block.
  """
  sizes = []
  for bound, side, local in zip(grid.shape, tile, host):
    if side % local == 0:
      sizes += [bound // side, 1, side // local, local]
    elif local % side == 0:
      sizes += [bound // local, local // side, 1, side]
    else:
      sizes += [bound // side, 1, side, 1]
  # Each physical axis becomes four: tiles across hosts, tiles within a host, a
  # tile's devices across hosts, and those within a host. The transpose groups
  # the axes of each kind.
  order = [4 * axis + part for part in range(4) for axis in range(grid.ndim)]
  return grid.reshape(sizes).transpose(order).reshape(-1, math.prod(tile))


def _tile_plainly(grid: np.ndarray, tile: Sequence[int]) -> np.ndarray:
  """Returns an array with a row for each tile of `grid`, ignoring hosts."""
  if grid.ndim == 4 and all(t in (1, b) for t, b in zip(tile, grid.shape)):
    # If the tile cuts no axis in parts, T5X makes z the slowest axis, because a
    # host's devices all have the same z.
    order = (2, 0, 1, 3)
    grid, tile = grid.transpose(order), [tile[axis] for axis in order]
  return _tile(grid, tile, (1,) * grid.ndim)


def _compact_tile(count: int, bounds: Extent, host: Extent) -> Extent:
  """Returns the tile of `count` devices with fewest hosts, then fewest hops."""
  sides = [[n for n in range(1, b + 1) if b % n == 0] for b in bounds]
  tiles = [t for t in itertools.product(*sides) if math.prod(t) == count]

  def cost(tile: Extent) -> tuple[int, int]:
    hosts = math.prod(math.ceil(t / h) for t, h in zip(tile, host))
    # The last axis counts the cores of one chip, which need no hop.
    return hosts, sum(tile[:-1])

  return min(tiles, key=cost)


def _check_count(num_partitions: int, total: int) -> None:
  """Raises unless `num_partitions` is a positive divisor of `total`."""
  valid = isinstance(num_partitions, int | np.integer) and num_partitions > 0
  if not valid or total % num_partitions:
    options = [n for n in range(1, total + 1) if total % n == 0]
    raise ValueError(
      f'num_partitions={num_partitions!r} does not divide the {total} devices. '
      f'Use one of {options}.'
    )


def mesh_of(devices: Sequence[jax.Device], num_partitions: int) -> Mesh:
  """Returns a `data` by `model` mesh, with `num_partitions` along `model`."""
  grids = _grids(devices)
  grid = grids[0]
  _check_count(num_partitions, grid.size)
  if not _has_coords(devices[0]):
    return Mesh(grid.reshape(-1, num_partitions), _AXES)
  known = _T5X_TILES.get(devices[0].device_kind, {}).get(num_partitions, [])
  if devices[0].device_kind == 'TPU v4' and grid.shape[-1] > 1:
    known = []
  tile = next((t for t in known if _divides(t, grid.shape)), None)
  compact = _compact_tile(num_partitions, grid.shape, _host_extent(grid))
  return get_mesh(tile or compact, devices)


def get_mesh(
  model_parallel_submesh: Sequence[int],
  input_devices: Sequence[jax.Device] = (),
  input_local_devices: Sequence[jax.Device] = (),
  tile_by_host_if_needed: bool = True,
  backend: str | None = None,
) -> Mesh:
  """Tiles the physical topology, one tile to each copy of the model.

  Args:
    model_parallel_submesh: The tile, in the coordinates of `get_coords`.
    input_devices: The devices; by default all of the backend's.
    input_local_devices: One host's devices; by default the first host's.
    tile_by_host_if_needed: Order the mesh so that each host's devices form one
      block in it, which per-host data loading needs.
    backend: The JAX backend.

  Returns:
    A mesh with the Auto axes `data` and `model`.

  Raises:
    ValueError: If the tile does not divide the topology.
  """
  rows = []
  for grid in _grids(list(input_devices) or jax.devices(backend)):
    if not _divides(model_parallel_submesh, grid.shape):
      raise ValueError(
        f'model_parallel_submesh={tuple(model_parallel_submesh)} does not tile '
        f'the devices, which form {grid.shape}. Give a divisor of each side.'
      )
    tiled = _tile_plainly(grid, model_parallel_submesh)
    host = _host_extent(grid, input_local_devices)
    scattered = math.prod(_host_extent(tiled, input_local_devices)) > math.prod(
      host
    )
    if tile_by_host_if_needed and scattered:
      tiled = _tile(grid, model_parallel_submesh, host)
    rows.append(tiled)
  return Mesh(np.concatenate(rows), _AXES)


def get_cpu_mesh() -> Mesh:
  """Returns a mesh with processes along `data` and their devices on `model`."""
  return Mesh(_grids(jax.devices())[0], _AXES)


def get_gpu_mesh(num_partitions: int) -> Mesh:
  """Builds a mesh whose `model` axis stays inside a host where it fits.

  Args:
    num_partitions: The size of `model`.

  Returns:
    A mesh with the Auto axes `data` and `model`.

  Raises:
    ValueError: If `num_partitions` does not divide the number of devices.
  """
  return mesh_of(jax.devices(), num_partitions)


def default_mesh(
  num_partitions: int | None,
  model_parallel_submesh: Sequence[int] | None = None,
  backend: str | None = None,
  ici_mesh_shape: Sequence[int] | None = None,
  dcn_mesh_shape: Sequence[int] | None = None,
) -> Mesh:
  """Builds a mesh with the axes `data` and `model`, for any backend.

  Args:
    num_partitions: The size of `model`.
    model_parallel_submesh: The physical tile of `model`; wins over the count.
    backend: The JAX backend.
    ici_mesh_shape: The sizes of `replica`, `data` and `model` within a slice.
    dcn_mesh_shape: Their sizes across slices. With both shapes the mesh has all
      three axes.

  Returns:
    The mesh, with Auto axes.

  Raises:
    ValueError: If the sizes are incomplete, or do not divide the devices.

  Examples:
    >>> from trainstate import partitioning
    >>> dict(partitioning.default_mesh(2).shape)
    {'data': 4, 'model': 2}
  """
  devices = jax.devices(backend)
  if ici_mesh_shape is not None and dcn_mesh_shape is not None:
    slices = _grouped(devices, 'slice_index')
    if math.prod(dcn_mesh_shape) == 1:
      grid = mesh_utils.create_device_mesh(ici_mesh_shape, devices)
    else:
      grid = mesh_utils.create_hybrid_device_mesh(
        ici_mesh_shape,
        dcn_mesh_shape,
        devices,
        process_is_granule=len(slices) == 1,
      )
    return Mesh(grid, ('replica', *_AXES))
  if ici_mesh_shape is not None or dcn_mesh_shape is not None:
    raise ValueError('Give both `ici_mesh_shape` and `dcn_mesh_shape`.')
  if model_parallel_submesh:
    return get_mesh(model_parallel_submesh, devices)
  if num_partitions is None:
    raise ValueError('Give `num_partitions` or `model_parallel_submesh`.')
  return mesh_of(devices, num_partitions)
