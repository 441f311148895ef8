"""The optax optimizers that low precision does not support, and why.

They are recognised by their states, and so however they are wrapped.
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
  narrow_params: bool,
  narrow_slots: str | None,
  master_weights: bool,
) -> None:
  """Raises if the optimizer that made `state` would train worse."""
  prefix = '`low_precision` does not support'
  if narrow_params or narrow_slots:
    for found in _optax_states.find(state, *_NEVER):
      raise ValueError(
        f'{prefix} {_NEVER[type(found)]}. Train it with float32 parameters and '
        'slots, or choose another optimizer.'
      )
  if narrow_params and not master_weights:
    for found in _optax_states.find(state, *_NEED_MASTER):
      raise ValueError(
        f'{prefix} {_NEED_MASTER[type(found)]} with stochastic rounding: it '
        'sets its rate by how far the parameters have moved, and would take '
        'the noise for progress. Pass master_weights=True.'
      )
  if narrow_slots != 'int8':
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
  """acprop has AdaBelief's type of state, but never applies its momentum."""
  nodes = _trees.flatten(
    state, is_leaf=lambda x: isinstance(x, optax.ScaleByBeliefState)
  )
  return any(
    not slots[(*names, 'mu', *inside)].is_applied
    for names, node in nodes.items()
    if isinstance(node, optax.ScaleByBeliefState)
    for inside in _trees.flatten(node.mu)
  )
