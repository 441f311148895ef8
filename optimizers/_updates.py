"""Tells a step that updated the parameters from one that was held back."""

import functools
import operator

import jax
import jax.numpy as jnp

from trainstate.optimizers import _base
from trainstate.optimizers import _low_precision
from trainstate.optimizers import _multi
from trainstate.optimizers import _optax_states
from trainstate.optimizers import _slots


def was_applied(old: _base.Optimizer, new: _base.Optimizer) -> bool | jax.Array:
  """Returns whether an optimizer, or any member of it, made an update.

  It did not if the step from `old` to `new` only accumulated the gradient, or
  was skipped. A user's own accumulation has no flag that says so, and counts as
  applied if one of the parameters that it trains has changed.
  """
  rule = old.optimizer_def
  if not isinstance(rule, _base.OptimizerDef):
    return True
  applied = rule._update_applied(old.state, new.state)
  of_optax = _optax_states.accumulators(old.state)
  if not _slots.accumulators(old).difference(of_optax):
    return applied
  if parts := _parts(old):
    return functools.reduce(operator.or_, map(was_applied, parts, _parts(new)))
  pairs = zip(jax.tree.leaves(old.target), jax.tree.leaves(new.target))
  moved = [jnp.any(a != b) for a, b in pairs if a is not b]
  return applied & jnp.any(jnp.array(moved))


def _parts(optimizer: _base.Optimizer) -> list[_base.Optimizer]:
  """Returns the optimizers directly inside one, each with its own state."""
  rule = optimizer.optimizer_def
  if isinstance(rule, _low_precision.LowPrecision):
    state, _ = _low_precision.split_masters(optimizer.state)
    return [_base.Optimizer(rule.inner, state, optimizer.target)]
  if isinstance(rule, _multi.MultiOptimizer):
    return [x for _, x in rule._members(optimizer.target, optimizer.state)]
  return []
