"""Warns if a call of a model has assigned to one of its parameters.

When a model is passed back to a state, the state takes only the other
collections from it, so such a write is lost. A new array does not prove a
write: `nnx.jit`, `nnx.scan` and `nnx.remat` return new arrays for parameters
that they only read. Concrete arrays are therefore compared by value, and
tracers are followed back through the operations that made them.
"""

from collections.abc import Mapping
from typing import Any
import warnings
import weakref

import jax

from trainstate._flax import _variables
from trainstate._tree import _trees
from trainstate._tree._types import PyTree

# The primitives that move an array, or annotate it, without computing with it.
_MOVES = (
  'convert_element_type',
  'copy',
  'device_put',
  'name',
  'optimization_barrier',
  'pvary',
  'reduce_precision',
  'reshard',
  'sharding_constraint',
  'stop_gradient',
  'transpose',
)
# Where a primitive such as `jit` or `scan` keeps the function that it calls.
_BODIES = ('jaxpr', 'call_jaxpr', 'body_jaxpr')

# The arrays that states have given to models, by id.
_handed_out: weakref.WeakValueDictionary[int, jax.Array] = (
  weakref.WeakValueDictionary()
)


def hand_out(params: PyTree) -> None:
  """Records the parameters given to a model, so as to notice writes later."""
  for x in map(_unwrapped, jax.tree.leaves(params)):
    if isinstance(x, jax.Array):
      _handed_out[id(x)] = x


def warn_if_written(params: PyTree, model: Any) -> None:
  """Warns if `model` has written to parameters that a state handed out.

  Args:
    params: The state's parameters. If they were never handed out, the state is
      newer than the model, and a difference means nothing.
    model: What was passed as the new mutable collections.
  """
  if _variables.is_nnx(model):
    model = _variables.plain_collections(model)
  if not isinstance(model, Mapping) or 'params' not in model:
    return
  own, tracing, written = _trees.flatten(params), _Tracing(), []
  for names, new in _trees.flatten(_variables.unbox(model['params'])).items():
    old, new = _unwrapped(own.get(names)), _unwrapped(new)
    if new is old or not all(map(_is_live, (old, new))):
      continue
    # A copy in another dtype is for mixed precision, and is not to be kept.
    if new.dtype != old.dtype or id(old) not in _handed_out:
      continue
    if tracing.differs(new, old):
      written.append('/'.join(names))
  if written:
    paths = _trees.listing((f'`{path}`' for path in written), limit=1)
    warnings.warn(
      f'The model has a new value for the parameter {paths}, '
      'which `flax_mutables` does not keep. To keep it, call '
      '`state.replace_params` first, with the module or its parameters. To '
      'drop it, pass only the other variables, as in `nnx.state(model, '
      'nnx.Not(nnx.Param))`.',
      stacklevel=3,
    )


def _is_live(x: Any) -> bool:
  """Returns whether `x` is a JAX array or tracer that has not been donated."""
  return isinstance(x, jax.Array) and _trees.has_value(x)


def _unwrapped(x: Any) -> Any:
  """Returns the value inside the tracers of `jax.grad` and `jax.vmap`."""
  while isinstance(x, jax.core.Tracer):
    inner = getattr(x, 'primal', getattr(x, 'val', None))
    if not isinstance(inner, jax.Array):
      break
    x = inner
  return x


class _Tracing:
  """Follows values back through the equations of the current trace."""

  def __init__(self) -> None:
    self._equations: dict[int, dict[int, Any]] = {}

  def differs(self, new: Any, old: Any) -> bool:
    """Returns whether `new` is known not to be a copy of `old`."""
    while new is not old and id(new) not in _handed_out:
      if not isinstance(new, jax.core.Tracer):
        traced = isinstance(old, jax.core.Tracer)
        return traced or not _trees.same_values(new, old)
      equation = getattr(new, 'parent', None)
      # An argument, or the contents of a ref, may or may not equal `old`.
      if equation is None or equation.primitive.name == 'get':
        return False
      index = self._operand(equation, new.val)
      if index is None:
        return True
      new = equation.in_tracers[index]
    return False

  def _operand(self, equation: Any, result: Any) -> int | None:
    """Returns the index of the equation's operand that `result` is a copy of.

    The index is negative, since operands and results line up at the end. It is
    `None` if the equation computes a new value.
    """
    index = [id(x) for x in equation.outvars].index(id(result))
    if equation.primitive.name in _MOVES:
      return index - len(equation.outvars)
    params = equation.params
    bodies = [params[name] for name in _BODIES if name in params]
    operands = {
      self._argument(getattr(body, 'jaxpr', body), index)
      for body in params.get('branches', bodies)
    }
    return operands.pop() if len(operands) == 1 else None

  def _argument(self, jaxpr: Any, index: int) -> int | None:
    """Returns the index of the jaxpr's argument that output `index` copies.

    The index is negative. It is `None` if the output is a new value.
    """
    if id(jaxpr) not in self._equations:
      self._equations[id(jaxpr)] = {
        id(x): equation for equation in jaxpr.eqns for x in equation.outvars
      }
    variable = jaxpr.outvars[index]
    while (source := self._equations[id(jaxpr)].get(id(variable))) is not None:
      if (operand := self._operand(source, variable)) is None:
        return None
      variable = source.invars[operand]
    arguments = enumerate(jaxpr.invars, -len(jaxpr.invars))
    return next((i for i, x in arguments if x is variable), None)
