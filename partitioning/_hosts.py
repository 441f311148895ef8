"""Works out which part of a global array or batch belongs to this host."""

from collections.abc import Sequence
import dataclasses
import math
from typing import TypeAlias

import jax
from jax.experimental import multihost_utils
import numpy as np

from trainstate._tree import _shardings
from trainstate._tree._types import PyTree

MeshAxes: TypeAlias = (
  jax.sharding.PartitionSpec | Sequence[str | Sequence[str] | None]
)


@dataclasses.dataclass
class DataLayout:
  """The part of each global batch that this host loads.

  Attributes:
    batch_size: The global batch size.
    shard_id: This host's shard.
    num_shards: The number of distinct shards among the hosts.
    is_first_host_in_replica_set: Whether this host is the first of those that
      load the same shard.
  """

  batch_size: int
  shard_id: int
  num_shards: int
  is_first_host_in_replica_set: bool


@dataclasses.dataclass
class LocalChunkInfo:
  """This host's part of an array.

  Attributes:
    slice: The region that it holds.
    replica_id: Its rank among the hosts that hold the same region.
  """

  slice: tuple[slice, ...]
  replica_id: int


class LocalChunker:
  """Treats a mesh as a grid of hosts, to find this host's part of arrays.

  Args:
    global_mesh: A mesh in which each host's devices form one block.

  Attributes:
    global_mesh: The mesh.
    mesh_axes: The names of its axes.
    num_chunks: For each mesh axis, the number of hosts along it.
    chunk_ids: For each mesh axis, this host's position among them.
  """

  def __init__(self, global_mesh: jax.sharding.Mesh):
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
    self, global_shape: Sequence[int], mesh_axes: MeshAxes
  ) -> LocalChunkInfo:
    """Finds this host's part of an array.

    Args:
      global_shape: The array's shape.
      mesh_axes: Its spec.

    Returns:
      The host's region, and its rank among the hosts that share it.
    """
    slices = [slice(None)] * len(global_shape)
    used: list[str] = []
    for dim, entry in enumerate(mesh_axes):
      if axes := _shardings.as_tuple(entry):
        size = global_shape[dim] // math.prod(self.num_chunks[a] for a in axes)
        start = self.get_shard_id(axes) * size
        slices[dim] = slice(start, start + size)
        used += axes
    return LocalChunkInfo(tuple(slices), self.get_replica_id(used))

  def get_shard_id(self, sharded_mesh_axes: str | Sequence[str | None]) -> int:
    """Returns the index of the part of an array that this host holds.

    Args:
      sharded_mesh_axes: The mesh axes over which the array is sharded.

    Returns:
      The index, counting the distinct parts that the hosts hold.
    """
    shard_id = 0
    for axis in _shardings.as_tuple(sharded_mesh_axes):
      shard_id = shard_id * self.num_chunks[axis] + self.chunk_ids[axis]
    return shard_id

  def get_replica_id(
    self, sharded_mesh_axes: str | Sequence[str | None]
  ) -> int:
    """Returns this host's rank among those that hold the same part.

    Args:
      sharded_mesh_axes: The mesh axes over which the array is sharded.

    Returns:
      The rank, which is 0 for the first such host.
    """
    sharded = _shardings.as_tuple(sharded_mesh_axes)
    return self.get_shard_id([a for a in self.mesh_axes if a not in sharded])


def host_local_array_to_global_array(
  arr_tree: PyTree, mesh: jax.sharding.Mesh, pspecs: PyTree
) -> PyTree:
  """Joins the arrays that the hosts hold, such as their parts of a batch.

  Args:
    arr_tree: This host's arrays.
    mesh: The mesh.
    pspecs: A `PartitionSpec`, or a tree of them that is a prefix of `arr_tree`.
      `None` means replicated.

  Returns:
    The global arrays.

  Examples:
    >>> import numpy as np
    >>> from trainstate import partitioning
    >>> partitioner = partitioning.PjitPartitioner(num_partitions=1)
    >>> partitioning.host_local_array_to_global_array(
    ...   np.ones((8, 2)), partitioner.mesh, partitioner.data_partition_spec
    ... ).shape
    (8, 2)
  """
  specs = jax.tree.map(
    lambda spec: jax.sharding.PartitionSpec() if spec is None else spec,
    pspecs,
    is_leaf=lambda spec: spec is None,
  )
  return multihost_utils.host_local_array_to_global_array(arr_tree, mesh, specs)
