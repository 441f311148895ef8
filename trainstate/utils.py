"""What T5X keeps in `utils`, under that module name."""

from trainstate._summary import log_model_info
from trainstate._variables import override_params_axes_names
from trainstate.checkpoints._t5x._configs import CheckpointConfig
from trainstate.checkpoints._t5x._configs import RestoreCheckpointConfig
from trainstate.checkpoints._t5x._configs import SaveCheckpointConfig
from trainstate.checkpoints._t5x._configs import TrainStateInitializer
from trainstate.optimizers._schedules import create_learning_rate_scheduler
from trainstate.state_utils import flatten_dict_string_keys

__all__ = [
  'CheckpointConfig',
  'RestoreCheckpointConfig',
  'SaveCheckpointConfig',
  'TrainStateInitializer',
  'create_learning_rate_scheduler',
  'flatten_dict_string_keys',
  'log_model_info',
  'override_params_axes_names',
]
