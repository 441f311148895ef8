"""Traces one step of an optimizer, and classifies its slots by their use.

Other modules ask `_slots`, which caches and completes these results.
"""

from collections.abc import Iterable, Mapping
import contextlib
import copy
import enum
import functools
from typing import Any, NamedTuple
import warnings

import jax
import jax.numpy as jnp

from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _base
from trainstate.optimizers import _dataflow

Names = _trees.Names
Value = _dataflow.Value

_SUMS = _dataflow.MOVES | {_dataflow.SELECT, 'add', 'sub', 'mul', 'div'}


class Kind(enum.Enum):
  """What a slot holds."""

  MOMENT = 'a running statistic of the gradient'
  ACCUMULATOR = 'a sum of gradients that is emptied every few steps'
  WEIGHTS = 'a copy or an average of the weights'
  COUNT = 'a number of steps'
  OTHER = 'anything else'


class Slot(NamedTuple):
  """The declaration of one slot.

  Attributes:
    kind: What it holds.
    parameter: The parameter that it belongs to, if it belongs to one.
    is_applied: Whether its value before a step affects that step's update.
    corrected_by: For a moment, the counts that correct for its start at zero.
    clock: For a count, a bit mask of the inputs that decide whether it goes up.
      It is 0 if the count goes up at every step, and equal for counts that go
      up together.
  """

  kind: Kind
  parameter: Names | None
  is_applied: bool = True
  corrected_by: tuple[Names, ...] = ()
  clock: int = 0


def _dummy_options(grads: PyTree, dtype: Any) -> Iterable[dict[str, Any]]:
  """Yields sets of dummy keyword arguments with which to try tracing a step.

  Some optimizers require a learning rate, the loss, or the loss function.
  """

  def loss(params: PyTree) -> jax.Array:
    squares = [jnp.vdot(x, x).real for x in jax.tree.leaves(params)]
    return jnp.asarray(sum(squares), jnp.float32)

  rate = 1.0 if dtype is None else jnp.ones((), dtype)
  value = {'value': jnp.ones((), dtype)}
  usual = {'learning_rate': rate, **value}
  yield from (usual, value, {**usual, 'obj_fn': loss})
  yield {**usual, 'grad': grads, 'value_fn': loss}
  yield {**usual, 'grad_fn': lambda *_: grads}


class Step:
  """The dataflow graph of one optimizer step, used to classify the slots."""

  def __init__(self, graph: _dataflow.Graph):
    self.graph = graph
    self._params, self._old, self._grads = graph.args
    self._stepped, self._new = graph.results
    self._of_grads = _dataflow.sources(self._grads.values())
    self._applied = _dataflow.sources(self._stepped.values())

  @classmethod
  def trace(
    cls,
    optimizer_def: _base.OptimizerDef,
    params: PyTree,
    state: _base.OptimizerState,
    grads: PyTree,
    options: Mapping[str, Any] | None = None,
    dtype: Any = None,
  ) -> 'Step | None':
    """Traces one optimizer step, or returns `None` if that is not possible.

    It first passes `options` as the step's keyword arguments, and then tries
    dummy ones.
    """
    rule = copy.copy(optimizer_def)  # A def remembers the warnings it gave.

    def step(attempt: int, params: PyTree, state: Any, grads: PyTree) -> Any:
      choices = [*filter(None, [options]), *_dummy_options(grads, dtype)]
      hyper_params = _base.hyper_params_for(rule, choices[attempt])
      return rule.apply_gradient(hyper_params, params, state, grads)

    with warnings.catch_warnings(action='ignore'):
      for attempt in range(6):
        # An optimizer may refuse the wrong arguments with any error.
        with contextlib.suppress(Exception):
          fn = functools.partial(step, attempt)
          return cls(_dataflow.Graph(fn, params, state, grads))
    return None

  def slots(self) -> dict[Names, Slot]:
    """Classifies every slot by how the step computes its next value."""
    kinds = {names: self._kind(names) for names in self._old}
    counts = [names for names, kind in kinds.items() if kind == Kind.COUNT]
    of_counts = _dataflow.sources(self._old[names] for names in counts)
    # A bias correction raises a decay to the power of a count, or the reverse.
    powers = _dataflow.sources(x for x in self.graph.values if x.op == 'pow')
    correcting = [n for n in counts if self._old[n].sources & powers]
    slots = {}
    for names, kind in kinds.items():
      is_applied = bool(self._old[names].sources & self._applied)
      if kind == Kind.COUNT:
        clock = self._new[names].sources & ~of_counts
        slots[names] = Slot(kind, None, is_applied, clock=clock)
      else:
        beside = [n for n in correcting if names[: len(n) - 1] == n[:-1]]
        corrected_by = tuple(beside) if kind == Kind.MOMENT else ()
        parameter = self._parameter(names)
        slots[names] = Slot(kind, parameter, is_applied, corrected_by)
    return slots

  def accumulated(self, accumulators: set[Names]) -> dict[Names, jax.Array]:
    """Computes the accumulated gradient of each parameter that has one.

    That is the sum or the mean of this step's gradient and those that are
    stored in the slots `accumulators`.
    """
    slots = self.slots()
    found: dict[Names, Value] = {}
    moments = [self._old[n] for n, x in slots.items() if x.kind == Kind.MOMENT]
    of_moments = _dataflow.sources(moments)
    position = {x: i for i, x in enumerate(self.graph.values)}.__getitem__
    means = {  # Some optimizers keep a sum, and divide it when they apply it.
      x.operands[0].origin: x
      for x in self.graph.values
      if x.op == 'div'
      and not x.operands[1].sources & self._of_grads
      and _is_whole_number(x.operands[1])
    }
    for names, (kind, parameter, *_) in slots.items():
      is_accumulator = kind == Kind.ACCUMULATOR and names in accumulators
      if not is_accumulator or parameter not in self._grads:
        continue
      path = self._path(names)
      total = max((x for x in path if x.op == 'add'), key=position)
      if any(x.op == 'div' for x in path) and means.get(total) not in path:
        means.pop(total, None)  # The slot is a running mean already.
      grad = self._grads[parameter]
      is_held_back = (
        not self._stepped.get(parameter, grad).certain & grad.sources
      )
      # After the optimizer proper, `optax.apply_every` sums updates instead.
      of_updates = total.sources & of_moments or _is_negated(total)
      if is_held_back and not of_updates and total.shape == grad.shape:
        last = max(total, found.get(parameter, total), key=position)
        found[parameter] = last
    found = {names: means.get(total, total) for names, total in found.items()}
    values = self.graph.compute(found.values())
    return {names: values[total] for names, total in found.items()}

  def _path(self, names: Names) -> set[Value]:
    """Returns the nodes by which a slot's old value reaches its new one."""
    old, new = self._old[names], self._new.get(names)
    if new is None or not new.sources & old.sources:
      return set()
    path = _dataflow.upstream(
      [new], lambda value: [x for x in value.data if x.sources & old.sources]
    )
    return path - {old} if old in path else set()

  def _kind(self, names: Names) -> Kind:
    """Classifies one slot by the operations that compute its next value."""
    old, new, path = self._old[names], self._new.get(names), self._path(names)
    if new is None:
      return Kind.OTHER
    ops = {x.op for x in path}
    # In a plain sum, only flags and counters scale the old value.
    is_sum = (
      'add' in ops
      and ops <= _SUMS
      and all(x.operands[1].is_switch for x in path if x.op == 'div')
      and all(len(x.data) == 1 or x.is_switch for x in path if x.op == 'mul')
    )
    if is_sum and _is_counter(path):
      return Kind.COUNT
    parameter = self._parameter(names)
    if parameter is None:
      return Kind.OTHER
    param = self._params.get(parameter)
    if new.sources & self._of_grads:
      is_emptied = 'div' in ops or not new.certain & old.sources
      if is_sum and is_emptied:
        return Kind.ACCUMULATOR
    elif param and new.sources & param.sources and new.shape == param.shape:
      return Kind.WEIGHTS
    is_computed = ops - _dataflow.MOVES - {_dataflow.SELECT}
    return Kind.MOMENT if is_computed else Kind.OTHER

  def _parameter(self, names: Names) -> Names | None:
    """Returns the path of the parameter that a slot belongs to, or `None`.

    That is the parameter whose path is part of the slot's path, or else the
    only one whose gradient the slot is computed from.
    """
    sources = self._new.get(names, self._old[names]).sources
    mirrored = [names[1:][x] for x in _trees.mirrored(names[1:], self._grads)]
    # A path may mirror two parameters, if one has the name of a slot.
    read = [x for x in mirrored if self._grads[x].sources & sources]
    if mirrored or not self._old[names].shape:
      return next(iter(read or mirrored), None)
    shape = self._old[names].shape
    read = [n for n, x in self._grads.items() if x.sources & sources]
    if len(read) > 1:  # As after clipping by the global norm.
      elementwise = _dataflow.upstream(
        [self._new[names]], lambda y: [x for x in y.data if x.shape == shape]
      )
      read = [n for n in read if self._grads[n] in elementwise]
    return read[0] if len(read) == 1 else None


def _is_counter(path: Iterable[Value]) -> bool:
  """Returns whether a slot's update adds 1, and never resets the slot to 0."""
  numbers = {(x.op, y.number) for x in path for y in x.data}
  return ('add', 1) in numbers and (_dataflow.SELECT, 0) not in numbers


def _is_whole_number(value: Value) -> bool:
  """Returns whether a scalar is computed from whole numbers and counters only.

  A number of microbatches is, and a bias correction such as `1 - 0.9**t` isn't.
  """
  nodes = _dataflow.upstream(
    [value], lambda x: () if x.is_switch else x.operands
  )
  return not value.shape and all(
    x.op in _SUMS | {'argument', 'max'}
    if x.number is None
    else x.number.is_integer()
    for x in nodes
    if not x.is_switch
  )


def _is_negated(total: Value) -> bool:
  """Returns whether a sum's terms were negated or scaled by a negative number.

  This shows that it sums updates, which have the factor `-learning_rate`,
  rather than gradients.
  """
  return any(
    x.op == 'neg'
    or (x.op == 'mul' and any((y.number or 0) < 0 for y in x.operands))
    for x in _dataflow.upstream([total], lambda value: value.operands)
  )
