"""Which part of a global array, or of a batch, is this host's."""

from collections.abc import Sequence
import dataclasses
import math
from typing import Any

import numpy as np

from trainstate.partitioning import _rules


@dataclasses.dataclass
class DataLayout:
  """This host reads shard `shard_id` of `num_shards` of each global batch."""

  batch_size: int
  shard_id: int
  num_shards: int
  is_first_host_in_replica_set: bool


@dataclasses.dataclass
class LocalChunkInfo:
  """This host's slice of an array, and its rank among those that share it."""

  slice: tuple[slice, ...]
  replica_id: int


class LocalChunker:
  """Sees a mesh as a grid of hosts.

  Attributes:
    num_chunks: For each mesh axis, the number of hosts along it.
    chunk_ids: For each mesh axis, this host's position among them.
  """

  def __init__(self, global_mesh: Any):
    self.global_mesh = global_mesh
    local = global_mesh.local_mesh
    corner = np.argwhere(global_mesh.devices == local.devices.flat[0])[0]
    self.mesh_axes = list(global_mesh.axis_names)
    self.num_chunks: dict[str, int] = {}
    self.chunk_ids: dict[str, int] = {}
    for axis, start in zip(self.mesh_axes, corner):
      self.num_chunks[axis] = global_mesh.shape[axis] // local.shape[axis]
      self.chunk_ids[axis] = int(start) // local.shape[axis]

  def get_local_chunk_info(
    self, global_shape: Sequence[int], mesh_axes: Sequence[Any]
  ) -> LocalChunkInfo:
    """This host's part of an array with the given shape and spec."""
    slices = [slice(None)] * len(global_shape)
    used: list[str] = []
    for dim, entry in enumerate(mesh_axes):
      if axes := _rules.as_tuple(entry):
        size = global_shape[dim] // math.prod(self.num_chunks[a] for a in axes)
        start = self.get_shard_id(axes) * size
        slices[dim] = slice(start, start + size)
        used += axes
    return LocalChunkInfo(tuple(slices), self.get_replica_id(used))

  def get_shard_id(self, sharded_mesh_axes: str | Sequence[Any]) -> int:
    """This host's position among the distinct parts along these axes."""
    shard_id = 0
    for axis in _rules.as_tuple(sharded_mesh_axes):
      shard_id = shard_id * self.num_chunks[axis] + self.chunk_ids[axis]
    return shard_id

  def get_replica_id(self, sharded_mesh_axes: str | Sequence[Any]) -> int:
    """This host's position among the hosts that hold the same part."""
    sharded = _rules.as_tuple(sharded_mesh_axes)
    return self.get_shard_id([a for a in self.mesh_axes if a not in sharded])
