"""Checkpoints that are verified on every read, and restore onto any mesh."""

from trainstate.checkpoints._errors import CheckpointError
from trainstate.checkpoints._leaves import CheckpointInfo
from trainstate.checkpoints._log import PytreeLog
from trainstate.checkpoints._manager import CheckpointManager
from trainstate.checkpoints._read import inspect
from trainstate.checkpoints._read import load
from trainstate.checkpoints._report import Report
from trainstate.checkpoints._restore import Restored
from trainstate.checkpoints._restore import restore
from trainstate.checkpoints._resume import restore_or_init
from trainstate.checkpoints._t5x_checkpointers import Checkpointer
from trainstate.checkpoints._t5x_checkpointers import (
  OrbaxCheckpointManagerInterface,
)
from trainstate.checkpoints._t5x_checkpointers import SaveBestCheckpointer
from trainstate.checkpoints._t5x_functions import VERSION
from trainstate.checkpoints._t5x_functions import all_steps
from trainstate.checkpoints._t5x_functions import find_checkpoint
from trainstate.checkpoints._t5x_functions import get_checkpoint_dir
from trainstate.checkpoints._t5x_functions import get_step_from_checkpoint_dir
from trainstate.checkpoints._t5x_functions import latest_step
from trainstate.checkpoints._t5x_functions import load_t5x_checkpoint
from trainstate.checkpoints._t5x_states import RestoreStateTransformationFn
from trainstate.checkpoints._t5x_states import SaveStateTransformationFn
from trainstate.checkpoints._transforms import resize
from trainstate.checkpoints._transforms import stack
from trainstate.checkpoints._transforms import unstack
from trainstate.checkpoints._write import save

__all__ = [
  'VERSION',
  'CheckpointError',
  'CheckpointInfo',
  'CheckpointManager',
  'Checkpointer',
  'OrbaxCheckpointManagerInterface',
  'PytreeLog',
  'Report',
  'RestoreStateTransformationFn',
  'Restored',
  'SaveBestCheckpointer',
  'SaveStateTransformationFn',
  'all_steps',
  'find_checkpoint',
  'get_checkpoint_dir',
  'get_step_from_checkpoint_dir',
  'inspect',
  'latest_step',
  'load',
  'load_t5x_checkpoint',
  'resize',
  'restore',
  'restore_or_init',
  'save',
  'stack',
  'unstack',
]
