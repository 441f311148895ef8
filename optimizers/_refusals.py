"""The optax optimizers that low precision does not support, and why.

They are recognised by their state types, so wrappers cannot hide them.
"""

from collections.abc import Callable, Mapping

import optax

from trainstate._tree import _trees
from trainstate.optimizers import _base
from trainstate.optimizers import _optax_states
from trainstate.optimizers import _slots

_NEVER = {
  optax.ScaleByLBFGSState: (
    'lbfgs: it estimates curvature from the differences of successive '
    'parameters and gradients, which rounding swamps'
  ),
  optax.ScaleByRpropState: (
    'rprop: it sizes each step by the signs of successive gradients, which '
    'rounding flips'
  ),
}
_NEED_MASTER = {
  optax.contrib.DoGState: 'dog',
  optax.contrib.DoWGState: 'dowg',
  optax.contrib.MechanicState: 'mechanize',
  optax.contrib.ProdigyState: 'prodigy',
}
_ADEMAMIX = (
  optax.contrib.ScaleByAdemamixState,
  optax.contrib.ScaleBySimplifiedAdEMAMixState,
)


def check(
  state: _base.OptimizerState,
  declare: Callable[[], Mapping[_trees.Names, _slots.Slot]],
  *,
  low_precision_params: bool,
  slot_format: str | None,
  master_weights: bool,
) -> None:
  """Raises `ValueError` if low precision would make an optimizer train badly.

  `state` is the optimizer's initial state, and `declare` returns the
  declaration of its slots. The other arguments say what is stored in low
  precision.
  """
  prefix = '`low_precision` does not support'
  if low_precision_params or slot_format:
    for found in _optax_states.find(state, *_NEVER):
      raise ValueError(
        f'{prefix} {_NEVER[type(found)]}. Train it with float32 parameters and '
        'slots, or choose another optimizer.'
      )
  if low_precision_params and not master_weights:
    for found in _optax_states.find(state, *_NEED_MASTER):
      raise ValueError(
        f'{prefix} {_NEED_MASTER[type(found)]} with stochastic rounding: it '
        'sets its rate by how far the parameters have moved, and would take '
        'the noise for progress. Pass master_weights=True.'
      )
  if slot_format != 'int8':
    return
  if _optax_states.find(state, *_ADEMAMIX):
    reason = (
      'ademamix and simplified_ademamix: their slow momentum sums the rounding '
      'noise of hundreds of steps'
    )
  elif _has_acprop(state, declare()):
    reason = (
      'acprop: it divides by the stored second moment, without the new '
      'gradient in it to bound the step'
    )
  else:
    return
  raise ValueError(f"{prefix} int8 slots for {reason}. Pass slots='bfloat16'.")


def _has_acprop(
  state: _base.OptimizerState, slots: Mapping[_trees.Names, _slots.Slot]
) -> bool:
  """Returns whether an optimizer's state contains that of acprop.

  acprop has the same state type as AdaBelief. It differs in that its updates
  never use the momentum.
  """
  nodes = _trees.flatten(
    state, is_leaf=lambda x: isinstance(x, optax.ScaleByBeliefState)
  )
  return any(
    not slots[(*names, 'mu', *inside)].is_applied
    for names, node in nodes.items()
    if isinstance(node, optax.ScaleByBeliefState)
    for inside in _trees.flatten(node.mu)
  )
