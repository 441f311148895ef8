"""Reads optax's own state types: skipped steps, and evaluation weights."""

from collections.abc import Callable
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _explicit

Flag = bool | jax.Array

# The transformations that hold some steps back, and how their states before and
# after a step show that it was let through.
_GATES: dict[type, Callable[[Any, Any], Flag]] = {
  optax.MultiStepsState: lambda old, new: (
    new.gradient_step != old.gradient_step
  ),
  optax.ApplyEvery: lambda _, new: new.count == 0,
  optax.ApplyIfFiniteState: lambda _, new: new.last_finite,
  optax.contrib.SAMState: lambda _, new: new.steps_since_sync == 0,
}


def find(slots: PyTree, *kinds: type) -> list[Any]:
  """Returns the outermost optax states of the given types inside `slots`."""
  nodes = jax.tree.leaves(slots, is_leaf=lambda x: isinstance(x, kinds))
  return [node for node in nodes if isinstance(node, kinds)]


def accumulators(state: PyTree) -> list[_trees.Names]:
  """Returns the paths of the gradient accumulators of optax's own wrappers.

  Those are `MultiSteps` and `apply_every`. They are found by their state types,
  so this needs no trace.
  """
  nodes = find(state, optax.MultiStepsState)
  trees = [node.acc_grads for node in nodes]
  trees += [node.grad_acc for node in find(state, optax.ApplyEvery)]
  ids = set(map(id, jax.tree.leaves(trees)))
  return [names for names, x in _trees.flatten(state).items() if id(x) in ids]


def update_applied(old: PyTree, new: PyTree) -> Flag:
  """Returns whether the step between two optax states made an update.

  It did not if a wrapper such as `MultiSteps` or `apply_if_finite` held it
  back.
  """
  flags = []
  kinds = (*_GATES, optax.PartitionState)
  for before, after in zip(find(old, *kinds), find(new, *kinds)):
    if isinstance(after, optax.PartitionState):
      # A part without any slots is taken to be frozen.
      parts = [
        update_applied(before.inner_states[label], part)
        for label, part in after.inner_states.items()
        if jax.tree.leaves(part)
      ]
      flags.append(functools.reduce(operator.or_, parts or [True]))
    else:
      flags.append(_GATES[type(after)](before, after))
      flags.append(update_applied(tuple(before), tuple(after)))
  return functools.reduce(operator.and_, flags, True)


def evaluation_params(params: PyTree, slots: PyTree) -> PyTree:
  """Returns `params`, with the evaluation weights of schedule-free ones.

  A schedule-free optimizer trains at y = b1 x + (1 - b1) z, where z is a slot
  and x is the average to evaluate (Defazio et al., 2024, arXiv:2405.15682).
  """
  states = find(slots, optax.contrib.ScheduleFreeState)
  if not states:
    return params
  leaves = _trees.flatten(params)
  for state in states:
    for names, z in _trees.flatten(state.z).items():
      y = leaves.get(names)
      if y is None or jnp.shape(y) != jnp.shape(z):
        raise ValueError(
          'Cannot find the evaluation weights: the schedule-free slot '
          f'`{"/".join(("z", *names))}` matches no parameter. Put '
          '`schedule_free` outside the transformation that rearranges them.'
        )
      y, b1 = jnp.asarray(y), jnp.asarray(state.b1)
      leaves[names] = evaluation_point(y, _explicit.placed_like(z, y), b1)
  return _trees.map_with_names(lambda names, _: leaves[names], params)


def evaluation_point(y: Any, z: Any, b1: Any) -> Any:
  """Computes a schedule-free evaluation weight x from the parameter y.

  It solves y = b1 x + (1 - b1) z, and takes both NumPy and JAX arrays.
  """
  dtype = jnp.promote_types(y.dtype, jnp.float32)
  # In a batch of states, `b1` has the leading axes of the parameters.
  b1 = b1.astype(dtype).reshape(b1.shape + (1,) * (y.ndim - b1.ndim))
  return ((y.astype(dtype) - (1 - b1) * z.astype(dtype)) / b1).astype(y.dtype)
