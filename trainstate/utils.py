"""What T5X keeps in `utils` for making, saving and restoring a state."""

from trainstate._compat import _left_out
from trainstate._flax._variables import override_params_axes_names
from trainstate.checkpoints._t5x._configs import CheckpointConfig
from trainstate.checkpoints._t5x._configs import RestoreCheckpointConfig
from trainstate.checkpoints._t5x._configs import SaveCheckpointConfig
from trainstate.checkpoints._t5x._helpers import get_local_data
from trainstate.checkpoints._t5x._helpers import log_model_info
from trainstate.checkpoints._t5x._helpers import multihost_assert_equal
from trainstate.checkpoints._t5x._helpers import sync_global_devices
from trainstate.checkpoints._t5x._initializer import TrainStateInitializer
from trainstate.checkpoints._t5x._trainer import (
  create_checkpoint_manager_and_restore,
)
from trainstate.checkpoints._t5x._trainer import create_orbax_checkpoint_manager
from trainstate.checkpoints._t5x._trainer import get_fallback_state
from trainstate.checkpoints._t5x._trainer import (
  get_first_valid_restore_config_and_paths,
)
from trainstate.checkpoints._t5x._trainer import restore
from trainstate.optimizers._schedules import create_learning_rate_scheduler
from trainstate.state_utils import flatten_dict_string_keys

__all__ = [
  'CheckpointConfig',
  'RestoreCheckpointConfig',
  'SaveCheckpointConfig',
  'TrainStateInitializer',
  'create_checkpoint_manager_and_restore',
  'create_learning_rate_scheduler',
  'create_orbax_checkpoint_manager',
  'flatten_dict_string_keys',
  'get_fallback_state',
  'get_first_valid_restore_config_and_paths',
  'get_local_data',
  'log_model_info',
  'multihost_assert_equal',
  'override_params_axes_names',
  'restore',
  'sync_global_devices',
]

_left_out.explain(__name__)
