"""What long runs carry beside the parameters: an EMA, a guard, and more.

Put them in `TrainState.create(..., extras={...})` and step with
`extras.apply_gradient`. They are sharded, saved and donated with the state.
"""

from trainstate.extras._ema import Ema
from trainstate.extras._guard import Guard
from trainstate.extras._statistics import Statistics
from trainstate.extras._step import apply_gradient
from trainstate.extras._step import loss_scale
from trainstate.extras._step import step_rng

__all__ = [
  'Ema',
  'Guard',
  'Statistics',
  'apply_gradient',
  'loss_scale',
  'step_rng',
]
