"""A rollback as an operation of the failure sweeps, with a run of its own."""

import warnings

import numpy as np

from trainstate import checkpoints
from trainstate import extras

_GUARD = extras.Guard.create(window=2)


def _tree(step):
  """Returns the tree at a step of a run whose streak begins after step 3."""
  guard = _GUARD.replace(streak=np.int32(max(step - 3, 0)))
  return {'w': np.full(70_000, step, np.float32), 'guard': guard}


def _summary(restored):
  guard = restored.state['guard']
  assert (restored.state['w'] == restored.step).all(), 'It has other values.'
  return restored.step, int(guard.offset), int(guard.rollbacks)


def first_steps():
  return {step: _tree(step) for step in (2, 3, 4)}


def roll_back(run, promise):
  with checkpoints.CheckpointManager(run) as manager:
    manager.roll_back(_tree(4), margin=1)
    promise.allowed.clear()


def check(run, promise):
  """Checks that a resume finds the run before the rollback, or after it."""
  with warnings.catch_warnings(), checkpoints.CheckpointManager(run) as manager:
    warnings.filterwarnings('ignore', '.*checkpoint_4 is unhealthy')
    resumed = manager.restore(_tree(0))
    if promise.allowed and _summary(resumed) == (4, 0, 0):
      manager.roll_back(resumed.state, margin=1)
      resumed = manager.restore(_tree(0))
    assert _summary(resumed) == (2, 2, 1), f'Resumed {_summary(resumed)}.'
    manager.save(3, _tree(3))
  assert checkpoints.all_steps(run) == [2, 3], 'The run could not go on.'
