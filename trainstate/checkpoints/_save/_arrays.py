"""Copies parts of live arrays from the devices to the host."""

from collections.abc import Callable
import functools
from typing import Any

import jax
import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._formats.native import layout


class LiveArray:
  """The shards that this host has of an array which training still uses.

  Attributes:
    shards: How it is sharded over the hosts; `None` if each has all of it.
    is_global: Whether JAX holds it as one array across the hosts. Of any other,
      each host has a copy of its own, and those may differ.
    nbytes: The size of a copy of this host's shards.
  """

  def __init__(self, path: str, value: Any, leaf: _leaves.Leaf, hosts: int):
    value = _concrete(path, value, leaf)
    self._dtype, self._shape = leaf.data_dtype, leaf.data_shape
    self._parts: dict[tuple[int, ...], Any] = {(0,) * value.ndim: value}
    self._is_copy = False
    self.shards: layout.Shards | None = None
    self.is_global, self.nbytes = False, leaf.nbytes
    if not isinstance(value, jax.Array) or not leaf.nbytes:
      return
    self.is_global = not value.is_fully_addressable
    if not self.is_global and (hosts > 1 or layout.is_small(leaf, hosts)):
      return
    self._shape = value.sharding.shard_shape(value.shape)
    grid = tuple([n // m for n, m in zip(value.shape, self._shape)])
    holders = _holders(value.sharding, grid)
    if holders.size != hosts or holders.shape[-1] != hosts:
      self.shards = layout.Shards(self._shape, holders)
    self._parts = {
      self._cell(_regions.bounded(shard.index, value.shape)): shard.data
      for shard in reversed(value.addressable_shards)
    }
    self.nbytes = sum(part.nbytes for part in self._parts.values())

  def _cell(self, region: _regions.Region) -> tuple[int, ...]:
    """Returns the grid position of the shard that contains `region`."""
    return tuple([s.start // max(n, 1) for s, n in zip(region, self._shape)])

  @property
  def is_shared(self) -> bool:
    """Whether it is on accelerators and replicated across hosts.

    Each host then writes only a part of its shards, and need not copy the rest.
    """
    replicated = self.shards is None or self.shards.holders.shape[-1] > 1
    return (
      self.is_global
      and replicated
      and not all(map(_on_host, self._parts.values()))
    )

  def start_copy(self) -> None:
    """Starts the transfers that `finish_copy` waits for."""
    for part in self._parts.values():
      if isinstance(part, jax.Array):
        part.copy_to_host_async()

  def finish_copy(self) -> None:
    """Copies this host's shards to host memory, so the array can be donated."""
    for cell, part in self._parts.items():
      # On CPU this is a view, and XLA never reuses a buffer that has one. A
      # view of pinned memory would make it refuse the next donation.
      kind = (
        part.sharding.memory_kind if isinstance(part, jax.Array) else 'numpy'
      )
      copy = kind in ('pinned_host', 'numpy') or None
      self._parts[cell] = np.array(part, self._dtype, order='C', copy=copy)
    self._is_copy = True

  def read(self, region: _regions.Region) -> Callable[[], np.ndarray]:
    """Starts to copy a region of one shard to the host.

    Returns a function that waits for the copy and returns it.
    """
    cell = self._cell(region)
    shard = tuple([slice(i * n, i * n + n) for i, n in zip(cell, self._shape)])
    part, index = self._parts[cell], _regions.within(region, shard)
    if self._is_copy:
      return lambda: part[index]
    if _on_host(part):
      return lambda: np.array(np.asarray(part)[index], self._dtype, order='C')
    return sliced_on_device(part, index[:-1])


def sliced_on_device(
  array: jax.Array, region: _regions.Region
) -> Callable[[], np.ndarray]:
  """Slices a region out of an array on its device, and copies it to the host.

  Returns a function that waits for the copy. Unlike `np.asarray(array)`, this
  leaves no copy of the whole array cached on the host.
  """
  sharding: Any = array.sharding
  mesh = getattr(sharding, 'mesh', None) or jax.sharding.Mesh(
    list(sharding.device_set), ('x',)
  )
  with jax.set_mesh(mesh):  # The caller's may have other devices.
    part = _slice(array, [s.start for s in region], _regions.extent(region))
  part.copy_to_host_async()
  return lambda: np.asarray(part)


_slice = jax.jit(jax.lax.dynamic_slice, static_argnums=2)


def _on_host(part: Any) -> bool:
  """Returns whether an array is in host memory, and so needs no transfer."""
  if not isinstance(part, jax.Array):
    return True
  device: Any = next(iter(part.sharding.device_set))
  return device.platform == 'cpu' or 'host' in (part.sharding.memory_kind or '')


@functools.lru_cache(256)
def _holders(
  sharding: jax.sharding.Sharding, grid: tuple[int, ...]
) -> np.ndarray:
  """Returns the indices of the hosts that have each shard of an array.

  The result has the shape `grid`, and one more axis for the replicas.
  """
  hosts: dict[tuple[int, ...], set[int]] = {}
  indices: Any = sharding.devices_indices_map(grid)
  for device, index in indices.items():
    cell = tuple([side.start or 0 for side in index])
    hosts.setdefault(cell, set()).add(device.process_index)
  most = max(map(len, hosts.values()))
  rows = [np.resize(sorted(hosts[cell]), most) for cell in sorted(hosts)]
  return np.reshape(rows, (*grid, most))


def _concrete(path: str, value: Any, leaf: _leaves.Leaf) -> Any:
  """Returns a leaf's data as an array; raises if it is abstract or deleted."""
  if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
    raise _errors.CheckpointError(
      f'`{path}` is abstract and has no data. Save a real state, outside jit.'
    )
  if not isinstance(value, jax.Array):
    return np.asarray(value)
  if value.is_deleted():
    raise _errors.CheckpointError(
      f'`{path}` was donated or deleted. Save the state that the step '
      'returned, not the one that it was given.'
    )
  return jax.random.key_data(value) if leaf.kind == 'key' else value
