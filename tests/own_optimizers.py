"""Optimizers as users write them, with field names that optax does not have."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trainstate import optimizers

tree = jax.tree.map


class Pile(NamedTuple):
  seen: Any
  pile: Any
  rest: Any


def accumulating(inner, k, style):
  """Applies `inner` to the mean of `k` gradients, in one of several styles."""

  def init(params):
    return Pile(jnp.int32(0), tree(jnp.zeros_like, params), inner.init(params))

  def update(grads, state, params=None):
    n, full = state.seen, state.seen == k - 1
    if style == 'running_mean':
      pile = mean = tree(lambda a, g: (a * n + g) / (n + 1), state.pile, grads)
    else:
      pile = tree(jnp.add, state.pile, grads)
      mean = tree(lambda a: a / k, pile)
    updates, rest = inner.update(mean, state.rest, params)
    if style == 'cond':
      zeros = tree(jnp.zeros_like, pile)
      updates, pile, rest = jax.lax.cond(
        full, lambda: (updates, zeros, rest), lambda: (zeros, pile, state.rest)
      )
    else:
      updates = tree(lambda u: jnp.where(full, u, 0), updates)
      rest = tree(lambda a, b: jnp.where(full, a, b), rest, state.rest)
    if style == 'where':
      pile = tree(lambda a: jnp.where(full, 0, a), pile)
    elif style == 'product':
      pile = tree(lambda a: a * (1.0 - full.astype(a.dtype)), pile)
    return updates, Pile((n + 1) % k, pile, rest)

  return optax.GradientTransformation(init, update)


STYLES = ('where', 'product', 'cond', 'running_mean')


def pulled_to(anchor_of):
  """Returns a transformation that only stores `anchor_of(params)` in `init`."""
  return optax.GradientTransformation(
    lambda params: {'home': anchor_of(params)},
    lambda grads, state, params=None: (grads, state),
  )


class Adam(optimizers.OptimizerDef):
  """Adam with a pull towards the initial weights, and misleading slot names.

  Its moments are called `z` and `acc_grads`, and its copy of the weights `mu`.
  """

  def __init__(self):
    super().__init__(None)

  def init_state(self, params):
    slots = {
      'z': tree(jnp.zeros_like, params),
      'acc_grads': tree(jnp.zeros_like, params),
      'mu': tree(jnp.copy, params),
      'ticks': jnp.int32(0),
    }
    return optimizers.OptimizerState(jnp.int32(0), slots)

  def apply_gradient(self, hyper_params, params, state, grads):
    old = state.param_states
    t = old['ticks'] + 1
    m = tree(lambda m, g: 0.9 * m + 0.1 * g, old['z'], grads)
    v = tree(lambda v, g: 0.99 * v + 0.01 * g * g, old['acc_grads'], grads)

    def stepped(p, m, v, anchor):
      direction = m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.99**t)) + 1e-8)
      return p - 0.01 * (direction + p - anchor)

    slots = {**old, 'z': m, 'acc_grads': v, 'ticks': t}
    new_state = optimizers.OptimizerState(state.step + 1, slots)
    return tree(stepped, params, m, v, old['mu']), new_state
