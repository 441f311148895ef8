"""Meshes, logical axis rules, and jit over sharded training states."""

import sys
import typing

import jax
from jax.sharding import PartitionSpec

from trainstate.partitioning._base import BasePartitioner
from trainstate.partitioning._hosts import DataLayout
from trainstate.partitioning._hosts import LocalChunker
from trainstate.partitioning._hosts import LocalChunkInfo
from trainstate.partitioning._hosts import host_local_array_to_global_array
from trainstate.partitioning._jit import PartitionedCallable
from trainstate.partitioning._jit import PjittedFnWithContext
from trainstate.partitioning._jit import global_mesh_defined
from trainstate.partitioning._jit import with_sharding_constraint
from trainstate.partitioning._mesh import HardwareMesh
from trainstate.partitioning._mesh import bounds_from_last_device
from trainstate.partitioning._mesh import default_mesh
from trainstate.partitioning._mesh import get_coords
from trainstate.partitioning._mesh import get_cpu_mesh
from trainstate.partitioning._mesh import get_gpu_mesh
from trainstate.partitioning._mesh import get_mesh
from trainstate.partitioning._pjit import BasePjitPartitioner
from trainstate.partitioning._pjit import PjitPartitioner
from trainstate.partitioning._replicas import check_replicas
from trainstate.partitioning._rules import AxisNames
from trainstate.partitioning._rules import LogicalAxisRules
from trainstate.partitioning._rules import standard_logical_axis_rules

__all__ = [
  'AxisNames',
  'BasePartitioner',
  'BasePjitPartitioner',
  'DataLayout',
  'HardwareMesh',
  'LocalChunkInfo',
  'LocalChunker',
  'LogicalAxisRules',
  'PartitionSpec',
  'PartitionedCallable',
  'PjitPartitioner',
  'PjittedFnWithContext',
  'bounds_from_last_device',
  'check_replicas',
  'default_mesh',
  'get_coords',
  'get_cpu_mesh',
  'get_gpu_mesh',
  'get_mesh',
  'global_mesh_defined',
  'host_local_array_to_global_array',
  'standard_logical_axis_rules',
  'with_sharding_constraint',
]

# T5X defines these type aliases in this module.
CompiledPartitionedCallable = PartitionedCallable
JaxDevice = jax.Device
OtherMesh = tuple[int, int]
TpuMesh = tuple[int, int, int, int]

if typing.TYPE_CHECKING:
  TrainState: typing.TypeAlias = typing.Any
else:

  def __getattr__(name: str) -> type:
    # Importing it would be circular, since the states import this package.
    if name == 'TrainState':
      return sys.modules['trainstate'].TrainState
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
