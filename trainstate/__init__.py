"""Training state, optimizers, partitioning and checkpoints for Flax."""

import importlib
import types
import typing

from trainstate import _left_out
from trainstate import optimizers
from trainstate import partitioning
from trainstate._serialization import UNUSED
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
