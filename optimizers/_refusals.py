"""The optax optimizers that do not bear low precision, and why."""

from collections.abc import Iterator, Sequence
import inspect
from typing import Any

import optax

from trainstate._tree._types import PyTree
from trainstate.optimizers import _base
from trainstate.optimizers import _optax_states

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
# By the module of their functions, since acprop has AdaBelief's type of state.
_NOT_INT8 = {
  optax.contrib.acprop.__module__: (
    'acprop: it divides by the stored second moment, without the new gradient '
    'in it to bound the step'
  ),
  optax.contrib.ademamix.__module__: (
    'ademamix and simplified_ademamix: their slow momentum sums the rounding '
    'noise of hundreds of steps'
  ),
}


def check(
  optimizers: Sequence[_base.OptimizerDef],
  slots: PyTree,
  *,
  narrow_params: bool,
  narrow_slots: str | None,
  master_weights: bool,
) -> None:
  """Raises if one of `optimizers`, with these slots, would train worse."""
  prefix = '`low_precision` does not support'
  if narrow_params or narrow_slots:
    for state in _optax_states.find(slots, *_NEVER):
      raise ValueError(
        f'{prefix} {_NEVER[type(state)]}. Train it with float32 parameters and '
        'slots, or choose another optimizer.'
      )
  if narrow_params and not master_weights:
    for state in _optax_states.find(slots, *_NEED_MASTER):
      raise ValueError(
        f'{prefix} {_NEED_MASTER[type(state)]} with stochastic rounding: it '
        'sets its rate by how far the parameters have moved, and would take '
        'the noise for progress. Pass master_weights=True.'
      )
  if narrow_slots == 'int8':
    parts = [getattr(x, 'optax_optimizer', None) for x in optimizers]
    for module in _NOT_INT8.keys() & _modules(parts, set()):
      raise ValueError(
        f"{prefix} int8 slots for {_NOT_INT8[module]}. Pass slots='bfloat16'."
      )


def _modules(x: Any, seen: set[int]) -> Iterator[str]:
  """The modules of the functions that optax transformations are made of."""
  if id(x) in seen:
    return
  seen.add(id(x))
  parts: Any = ()
  if inspect.isfunction(x):
    yield x.__module__
    if (x.__module__ or '').startswith('optax.'):
      parts = inspect.getclosurevars(x).nonlocals.values()
  elif inspect.ismethod(x):
    parts = [x.__self__]
  elif isinstance(x, optax.MultiSteps):
    parts = [x.inner_opt]
  elif isinstance(x, tuple | list | dict):
    parts = x.values() if isinstance(x, dict) else x
  for part in parts:
    yield from _modules(part, seen)
