"""Trains a case with optax alone, on one device, for the tests to compare."""

import functools

import jax
import numpy as np
import optax

from tests import own_optimizers
from tests import support
from tests.generative import cases

EMA_DECAY = 0.5
JOINT_CLIP = 2.0


def _float32(leaves):
  return {path: np.asarray(x, np.float32) for path, x in leaves.items()}


@functools.lru_cache(maxsize=256)
def _functions(member):
  """Returns `init` and a jitted step, whose compilation cases can share."""
  tx = member.transformation()
  if isinstance(tx, optax.MultiSteps):
    tx = tx.gradient_transformation()
  tx = optax.with_extra_args_support(tx)

  def init(params):  # A weak type would make the second step compile again.
    return jax.tree.map(_strongly_typed, tx.init(params))

  def step(params, slots, grads, value):
    updates, slots = tx.update(grads, slots, params, value=value)
    return optax.apply_updates(params, updates), slots

  return init, jax.jit(step)


def _strongly_typed(x):
  return x.astype(x.dtype) if getattr(x, 'weak_type', False) else x


class _Member:
  """One optimizer and its part of the parameters."""

  def __init__(self, member, params):
    self.member = member
    own = {path: params[path] for path in member.paths}
    self.params = jax.device_put(support.nested(own))
    init, self._step = _functions(member)
    self.slots = init(self.params)

  def step(self, grads, value):
    own = support.nested({path: grads[path] for path in self.member.paths})
    self.params, self.slots = self._step(self.params, self.slots, own, value)

  def evaluated(self):
    """Returns the weights to evaluate, which schedule-free keeps implicitly."""

    def is_free(node):
      return isinstance(node, optax.contrib.ScheduleFreeState)

    for state in filter(is_free, jax.tree.leaves(self.slots, is_leaf=is_free)):
      return support.flat(
        optax.contrib.schedule_free_eval_params(state, self.params)
      )
    return support.flat(self.params)


def train(case):
  """Returns the weights, averages and counts that `case` should end with."""
  params = case.initial_params()
  dtypes = {path: x.dtype for path, x in params.items()}
  if case.low_precision:  # It stands for training in float32.
    params = _float32(params)
  members = [_Member(member, params) for member in case.members]
  ema, total, updates, seen, grad_norms = _float32(params), 0.0, 0, [], {}
  for step in sorted({*range(cases.STEPS)} - {*case.bad_steps}):
    batch = case.batch(step)
    given = {
      path: batch[path].astype(dtypes[path]).astype(params[path].dtype)
      for member in case.members
      for path in member.paths
    }
    grads = _clipped(given) if case.joint_clip else given
    seen.append(_float32(grads))
    total += batch['value']
    before = _float32(params)
    for member in members:
      member.step(grads, batch['value'])
      params.update(support.flat(member.params))
    if not any(_updated(x, len(seen), before, params) for x in case.members):
      continue
    updates += 1
    for path, x in _float32(params).items():
      ema[path] = EMA_DECAY * ema[path] + (1 - EMA_DECAY) * x
    grad_norms = _gradient_norms(case, _float32(given), seen)
  evaluated = dict(params)
  for member in members:
    evaluated.update(member.evaluated())
  return {
    'params': _float32(params),
    'evaluated': _float32(evaluated),
    'ema': ema,
    'total': total,
    'updates': updates,
    'grad_norms': grad_norms,
  }


def _updated(member, count, before, after):
  """Returns whether a member's step on its `count`-th gradient is an update."""
  if count % member.period:
    return False
  if member.accumulation in own_optimizers.STYLES:  # As the docs say.
    return any((before[x] != _float32(after)[x]).any() for x in member.paths)
  return True


def _clipped(grads):
  """Scales gradients down to a global norm of at most `JOINT_CLIP`."""
  exact = _float32(grads)
  norm = np.sqrt(sum((x**2).sum() for x in exact.values()))
  scale = min(1.0, JOINT_CLIP / norm)
  return {
    path: (exact[path] * scale).astype(x.dtype) for path, x in grads.items()
  }


def _gradient_norms(case, given, seen):
  """Returns the norms of the gradients that this step's updates are made of."""
  norms = {}
  for member in case.members:
    if len(seen) % member.period or member.name in cases.PERIODIC:
      continue
    parts = seen[-2:] if member.accumulation else [given]
    for path in member.paths:
      norms[path] = np.linalg.norm(np.mean([x[path] for x in parts], axis=0))
  return norms
