"""T5X's `utils` functions that create, save and restore a training state."""

from collections.abc import Callable, Sequence

from absl import flags
import jax
import numpy as np

from trainstate._compat import _left_out
from trainstate._flax._variables import override_params_axes_names
from trainstate._tree import _types
from trainstate.checkpoints._t5x._configs import CheckpointConfig
from trainstate.checkpoints._t5x._configs import RestoreCheckpointConfig
from trainstate.checkpoints._t5x._configs import SaveCheckpointConfig
from trainstate.checkpoints._t5x._data import ShardedDatasetIterator
from trainstate.checkpoints._t5x._data import get_zeros_batch_like_spec
from trainstate.checkpoints._t5x._data import prepare_train_iter
from trainstate.checkpoints._t5x._helpers import get_local_data
from trainstate.checkpoints._t5x._helpers import log_model_info
from trainstate.checkpoints._t5x._helpers import multihost_assert_equal
from trainstate.checkpoints._t5x._helpers import sync_global_devices
from trainstate.checkpoints._t5x._initializer import TrainStateInitializer
from trainstate.checkpoints._t5x._legacy import LegacyCheckpointer
from trainstate.checkpoints._t5x._legacy import LegacyCheckpointManager
from trainstate.checkpoints._t5x._loop import find_first_checkpoint_step
from trainstate.checkpoints._t5x._loop import find_next_checkpoint_step
from trainstate.checkpoints._t5x._loop import import_module
from trainstate.checkpoints._t5x._loop import run_main
from trainstate.checkpoints._t5x._loop import set_hardware_rng_ops
from trainstate.checkpoints._t5x._restoring import get_fallback_state
from trainstate.checkpoints._t5x._trainer import (
  create_checkpoint_manager_and_restore,
)
from trainstate.checkpoints._t5x._trainer import create_orbax_checkpoint_manager
from trainstate.checkpoints._t5x._trainer import (
  get_first_valid_restore_config_and_paths,
)
from trainstate.checkpoints._t5x._trainer import restore
from trainstate.optimizers._schedules import create_learning_rate_scheduler
from trainstate.state_utils import flatten_dict_string_keys

__all__ = [
  'CheckpointConfig',
  'LegacyCheckpointManager',
  'LegacyCheckpointer',
  'RestoreCheckpointConfig',
  'SaveCheckpointConfig',
  'ShardedDatasetIterator',
  'TrainStateInitializer',
  'create_checkpoint_manager_and_restore',
  'create_learning_rate_scheduler',
  'create_orbax_checkpoint_manager',
  'find_first_checkpoint_step',
  'find_next_checkpoint_step',
  'flatten_dict_string_keys',
  'get_fallback_state',
  'get_first_valid_restore_config_and_paths',
  'get_local_data',
  'get_zeros_batch_like_spec',
  'import_module',
  'log_model_info',
  'multihost_assert_equal',
  'override_params_axes_names',
  'prepare_train_iter',
  'restore',
  'run_main',
  'set_hardware_rng_ops',
  'sync_global_devices',
]

# T5X's type aliases, and its aliases for names from other libraries.
Array = np.ndarray | jax.Array
DType = jax.typing.DTypeLike
FLAGS = flags.FLAGS
InitFnCallable = Callable[..., _types.PyTree]
LearningRateCallable = Callable[[jax.Array], jax.Array]
PartitionSpec = jax.sharding.PartitionSpec
PyTree = _types.PyTree
Shape = Sequence[int]

_left_out.explain(__name__)
