"""Pinning and removing checkpoints, under T5X's module name."""

from trainstate._tree import _types
from trainstate.checkpoints._t5x._functions import CheckpointTypes
from trainstate.checkpoints._t5x._functions import detect_checkpoint_type
from trainstate.checkpoints._t5x._functions import is_pinned_checkpoint
from trainstate.checkpoints._t5x._functions import pin_checkpoint
from trainstate.checkpoints._t5x._functions import pinned_checkpoint_filepath
from trainstate.checkpoints._t5x._functions import remove_checkpoint_dir
from trainstate.checkpoints._t5x._functions import remove_dataset_checkpoint
from trainstate.checkpoints._t5x._functions import unpin_checkpoint
from trainstate.checkpoints._t5x._low_level import get_restore_parameters

__all__ = [
  'CheckpointTypes',
  'detect_checkpoint_type',
  'get_restore_parameters',
  'is_pinned_checkpoint',
  'pin_checkpoint',
  'pinned_checkpoint_filepath',
  'remove_checkpoint_dir',
  'remove_dataset_checkpoint',
  'unpin_checkpoint',
]

PyTree = _types.PyTree
