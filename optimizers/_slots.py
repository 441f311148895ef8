"""Declares the kind of each optimizer slot, and the parameter it belongs to.

Restores, `low_precision` and `Statistics` all ask this module. It finds the
answers by tracing `init_state` and `apply_gradient` on abstract arrays, so they
hold for any optimizer, whatever its fields are called. Paths are those within
the `OptimizerState`, such as `('param_states', '0', 'mu', 'kernel')`.
"""

import collections
from collections.abc import Callable, Mapping
import contextlib
import functools
from typing import Any, NamedTuple, TypeVar
import weakref

import jax
import jax.numpy as jnp

from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _base
from trainstate.optimizers import _dataflow
from trainstate.optimizers import _explicit
from trainstate.optimizers import _optax_states
from trainstate.optimizers import _step_graph

Names = _trees.Names
Kind = _step_graph.Kind
Slot = _step_graph.Slot
T = TypeVar('T')

STEP = ('step',)


class Start(NamedTuple):
  """How a slot is initialised.

  Attributes:
    copy_of: The parameter that it starts as a copy of, if there is one.
    reads_params: Whether it depends on the parameters' values in any way.
    is_zero: Whether it is known to start at zero.
  """

  copy_of: Names | None
  reads_params: bool
  is_zero: bool


def _cached(fn: Callable[..., T]) -> Callable[..., T]:
  """Decorates `fn(optimizer_def, params, ...)` to cache its recent results.

  A result is reused for an equal def, and for parameters with the same
  structure, shapes and dtypes. `fn` is called with abstract parameters.
  """
  recent = collections.deque[tuple[Any, Any, T]](maxlen=8)

  @functools.wraps(fn)
  def call(optimizer_def: _base.OptimizerDef, params: PyTree, *rest: Any) -> T:
    leaves, structure = jax.tree.flatten(params)
    types = [(_trees.shape_of(x), jnp.result_type(x)) for x in leaves]
    form = types, structure, rest
    for known_def, known_form, result in tuple(recent):
      if known_form == form and known_def() == optimizer_def:
        return result
    abstract = structure.unflatten(jax.ShapeDtypeStruct(*x) for x in types)
    with _trees.collector_paused():
      result = fn(optimizer_def, abstract, *rest)
    recent.append((weakref.ref(optimizer_def), form, result))
    return result

  return call


@_cached
def starts(
  optimizer_def: _base.OptimizerDef, params: PyTree
) -> Mapping[Names, Start]:
  """Returns how each slot is initialised: as zeros, or from a parameter.

  It traces only `init_state`, and so is cheaper than `declare`.
  """
  graph = _dataflow.Graph(lambda x: (optimizer_def.init_state(x),), params)
  names_of = {value: names for names, value in graph.args[0].items()}
  return {
    names: Start(names_of.get(x.origin), bool(x.sources), x.number == 0)
    for names, x in graph.results[0].items()
  }


@_cached
def declare(
  optimizer_def: _base.OptimizerDef, params: PyTree
) -> Mapping[Names, Slot]:
  """Returns the kind and the parameter of each of an optimizer's slots.

  If a step needs an extra argument that this module has no dummy value for,
  only copies of the weights and optax's own accumulators are recognised.
  """
  state = jax.eval_shape(optimizer_def.init_state, params)
  step = _step_graph.Step.trace(
    optimizer_def, params, state, _base.differentiated(params)
  )
  if step is None:
    slots = dict.fromkeys(_trees.flatten(state), Slot(Kind.OTHER, None))
    for names in _optax_states.accumulators(state):
      slots[names] = Slot(Kind.ACCUMULATOR, None)
  else:
    slots = step.slots()
  for names, start in starts(optimizer_def, params).items():
    if start.copy_of is not None:
      slots[names] = Slot(Kind.WEIGHTS, start.copy_of)
  return slots


@_cached
def dtypes(
  optimizer_def: _base.OptimizerDef, params: PyTree, dtype: Any
) -> set[tuple[Names, Any]] | None:
  """Returns every (slot path, dtype) pair that can occur during training.

  Most of optax's slots start in their parameter's dtype, and are promoted by a
  gradient of higher precision. Here the gradients and the learning rate have
  the float type `dtype`, or if that is `None` the dtypes of the parameters. The
  result is `None` if a step cannot be traced.
  """

  def gradient(x: Any) -> Any:
    keep = dtype is None or not jnp.issubdtype(x.dtype, jnp.floating)
    return x if keep else jax.ShapeDtypeStruct(x.shape, dtype)

  state = jax.eval_shape(optimizer_def.init_state, params)
  grads = jax.tree.map(gradient, _base.differentiated(params))
  found: set[tuple[Names, Any]] = set()
  while new := {(n, x.dtype) for n, x in _trees.flatten(state).items()} - found:
    found |= new
    step = _step_graph.Step.trace(
      optimizer_def, params, state, grads, dtype=dtype
    )
    if step is None:
      return None
    state = step.graph.result_types[1]
  return found


def accumulators(optimizer: _base.Optimizer) -> set[Names]:
  """Returns the paths of the slots that accumulate gradients over steps."""
  with contextlib.suppress(Exception):  # A user's `init` may refuse tracers.
    slots = declare(optimizer.optimizer_def, optimizer.target)
    return {names for names, x in slots.items() if x.kind == Kind.ACCUMULATOR}
  return set()


def accumulated_gradients(
  optimizer: _base.Optimizer, grads: PyTree, options: Mapping[str, Any]
) -> PyTree:
  """Returns `grads` combined with those that the optimizer has accumulated.

  If the step on `grads` ends an accumulation, that is the mean or the sum which
  the optimizer applies. `options` are the other arguments of that step.
  """
  rule, params = optimizer.optimizer_def, optimizer.target
  grads = _trees.conform(grads, _base.differentiated(params))
  found: set[Names] = set()
  declared = accumulators(optimizer)

  def combine(params: PyTree, state: Any, grads: PyTree) -> tuple[PyTree, Any]:
    step = _step_graph.Step.trace(rule, params, state, grads, options)
    totals = step.accumulated(declared) if step else {}
    found.update(totals)
    return _trees.map_with_names(totals.get, params), state

  result, _ = _explicit.update(combine, params, optimizer.state, grads, {})
  totals = {n: x for n, x in _trees.flatten(result).items() if n in found}
  return _trees.map_with_names(totals.get, grads)
