"""Checkpoints that are verified on every read, and restore onto any mesh."""

import jax

from trainstate._compat import _left_out
from trainstate._tree import _types
from trainstate.checkpoints._core._errors import CheckpointError
from trainstate.checkpoints._core._source import CheckpointInfo
from trainstate.checkpoints._mapping._report import Report
from trainstate.checkpoints._mapping._table import Rule
from trainstate.checkpoints._mapping._table import WeightMap
from trainstate.checkpoints._mapping._transforms import resize
from trainstate.checkpoints._mapping._transforms import stack
from trainstate.checkpoints._mapping._transforms import unstack
from trainstate.checkpoints._restore._read import inspect
from trainstate.checkpoints._restore._read import load
from trainstate.checkpoints._restore._restore import Restored
from trainstate.checkpoints._restore._restore import restore
from trainstate.checkpoints._restore._resume import restore_or_init
from trainstate.checkpoints._run._follow import follow
from trainstate.checkpoints._run._manager import CheckpointManager
from trainstate.checkpoints._save._write import save
from trainstate.checkpoints._t5x import _configs
from trainstate.checkpoints._t5x._checkpointers import Checkpointer
from trainstate.checkpoints._t5x._checkpointers import SaveBestCheckpointer
from trainstate.checkpoints._t5x._events import populate_metrics_for_steps
from trainstate.checkpoints._t5x._functions import VERSION
from trainstate.checkpoints._t5x._functions import all_steps
from trainstate.checkpoints._t5x._functions import find_checkpoint
from trainstate.checkpoints._t5x._functions import get_checkpoint_dir
from trainstate.checkpoints._t5x._functions import get_step_from_checkpoint_dir
from trainstate.checkpoints._t5x._functions import latest_step
from trainstate.checkpoints._t5x._functions import load_t5x_checkpoint
from trainstate.checkpoints._t5x._helpers import PyTreeDef
from trainstate.checkpoints._t5x._helpers import get_local_data
from trainstate.checkpoints._t5x._interface import (
  OrbaxCheckpointManagerInterface,
)
from trainstate.checkpoints._t5x._lazy import LazyArray
from trainstate.checkpoints._t5x._low_level import fake_param_info
from trainstate.checkpoints._t5x._low_level import (
  register_ts_spec_for_serialization,
)
from trainstate.checkpoints._t5x._positions import DatasetArgs
from trainstate.checkpoints._t5x._positions import DatasetCheckpointHandler
from trainstate.checkpoints._t5x._transformations import (
  RestoreStateTransformationFn,
)
from trainstate.checkpoints._t5x._transformations import (
  SaveStateTransformationFn,
)
from trainstate.checkpoints._tools._average import average
from trainstate.checkpoints._tools._compare import diff
from trainstate.checkpoints._tools._convert import convert
from trainstate.checkpoints._tools._export import export
from trainstate.checkpoints._tools._log import PytreeLog
from trainstate.checkpoints._tools._verify import Verdict
from trainstate.checkpoints._tools._verify import verify

__all__ = [
  'VERSION',
  'CheckpointError',
  'CheckpointInfo',
  'CheckpointManager',
  'Checkpointer',
  'DatasetArgs',
  'DatasetCheckpointHandler',
  'LazyArray',
  'OrbaxCheckpointManagerInterface',
  'PyTreeDef',
  'PytreeLog',
  'Report',
  'RestoreStateTransformationFn',
  'Restored',
  'Rule',
  'SaveBestCheckpointer',
  'SaveStateTransformationFn',
  'Verdict',
  'WeightMap',
  'all_steps',
  'average',
  'convert',
  'diff',
  'export',
  'fake_param_info',
  'find_checkpoint',
  'follow',
  'get_checkpoint_dir',
  'get_local_data',
  'get_step_from_checkpoint_dir',
  'inspect',
  'latest_step',
  'load',
  'load_t5x_checkpoint',
  'populate_metrics_for_steps',
  'register_ts_spec_for_serialization',
  'resize',
  'restore',
  'restore_or_init',
  'save',
  'stack',
  'unstack',
  'verify',
]

# The names of types that T5X has here.
CheckpointerConstructor = _configs.CheckpointerFactory
CheckpointManagerConstructor = _configs.ManagerFactory
LazyAwaitableArray = LazyThreadPoolArray = LazyArray
PartitionSpec = jax.sharding.PartitionSpec
PyTree = _types.PyTree

_left_out.explain(__name__)
