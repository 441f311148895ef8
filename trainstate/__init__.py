"""Training state, optimizers, partitioning and checkpoints for Flax."""

import importlib
import sys
import types
import typing

from trainstate import optimizers
from trainstate import partitioning
from trainstate._compat import _left_out
from trainstate._flax import _containers
from trainstate._tree._serialization import UNUSED
from trainstate.train_state import FlaxOptimTrainState
from trainstate.train_state import InferenceState
from trainstate.train_state import TrainState

if typing.TYPE_CHECKING:
  from trainstate import checkpoints
  from trainstate import extras

__all__ = [
  'UNUSED',
  'FlaxOptimTrainState',
  'InferenceState',
  'TrainState',
  'checkpoints',
  'extras',
  'optimizers',
  'partitioning',
]


def __getattr__(name: str) -> types.ModuleType:
  if name in ('checkpoints', 'extras'):
    return importlib.import_module(f'trainstate.{name}')
  raise AttributeError(f"module 'trainstate' has no attribute {name!r}")


_left_out.explain(__name__)
_containers.register()

# Pickles of released states name these modules, which are in folders now.
sys.modules.update(
  {
    'trainstate._axes': sys.modules['trainstate._flax._axes'],
    'trainstate._module': sys.modules['trainstate._flax._module'],
    'trainstate._serialization': sys.modules['trainstate._tree._serialization'],
    'trainstate._state_node': sys.modules['trainstate._state._node'],
  }
)
