"""Traces a function into a graph that shows how each result is computed."""

from collections.abc import Callable, Iterable, Sequence
import dataclasses
from typing import Any

import jax
import jax.extend
import numpy as np

from trainstate._tree import _trees
from trainstate._tree._types import PyTree

#: The primitives whose result is their operand, at most cast or resharded.
MOVES = frozenset(
  (
    'convert_element_type',
    'copy',
    'device_put',
    'pvary',
    'reshard',
    'sharding_constraint',
    'stop_gradient',
  )
)
SELECT = 'select_n'

_CALLS = ('jit', 'closed_call', 'custom_jvp_call', 'custom_vjp_call')
_ARITHMETIC = MOVES | {SELECT, 'broadcast_in_dim', 'add', 'sub', 'mul', 'div'}


@dataclasses.dataclass(eq=False, slots=True)
class Value:
  """A node of the graph: an argument, a constant, or a primitive's result.

  Attributes:
    op: The primitive's name, `argument` or `constant`. A `cond` appears as a
      `select_n` among the results of its branches.
    aval: The shape and the dtype.
    operands: The values that it is computed from.
    recipe: A constant's value, or the equation and the index of its result.
    sources: A bit mask of the arguments that it may depend on.
    certain: A bit mask of those that it depends on in every branch.
    is_switch: Whether it is made only of flags, counters, 0 and 1. A product
      with such a value is another way to write a condition.
  """

  op: str
  aval: Any
  operands: Sequence['Value'] = ()
  recipe: Any = None
  sources: int = 0
  certain: int = 0
  is_switch: bool = False

  @property
  def shape(self) -> tuple[int, ...]:
    return _trees.shape_of(self.aval)

  @property
  def data(self) -> Sequence['Value']:
    """The operands, except a flag that only selects or zeroes the others."""
    if self.op == 'mul' and not self.is_switch:
      return [x for x in self.operands if not x.is_switch]
    return self.operands[1:] if self.op == SELECT else self.operands

  @property
  def origin(self) -> 'Value':
    """The value that this one is a copy of, or else itself."""
    return self.operands[0].origin if self.op in MOVES else self

  @property
  def number(self) -> float | None:
    """The value of a real scalar constant, also if it has been broadcast."""
    if self.op in MOVES or self.op == 'broadcast_in_dim':
      return self.operands[0].number
    known = self.op == 'constant' and not isinstance(self.recipe, jax.Array)
    if known and not self.shape and not np.iscomplexobj(self.recipe):
      return float(np.asarray(self.recipe))
    return None


class Graph:
  """A dataflow graph of `fn(*args)`, which has to return a tuple of trees.

  Attributes:
    args: For each argument, its leaves by path.
    results: For each result, its leaves by path.
    result_types: The results, as abstract arrays.
    values: All the values, each after its operands.
  """

  def __init__(self, fn: Callable[..., tuple[PyTree, ...]], *args: PyTree):
    closed, self.result_types = jax.make_jaxpr(fn, return_shape=True)(*args)
    self._given = jax.tree.leaves(args)
    self.values = [
      Value('argument', x, (), None, 1 << i, 1 << i, _is_integer(x))
      for i, x in enumerate(closed.in_avals)
    ]
    self.args = _by_path(args, self.values)
    results = self._inline(closed, list(self.values))
    self.results = _by_path(self.result_types, results)

  def compute(self, wanted: Iterable[Value]) -> dict[Value, Any]:
    """Evaluates the wanted nodes, and only the nodes that they depend on.

    The graph has to have been built from real or traced arrays. Returns the
    array of each node that was evaluated.
    """
    known = dict(zip(self.values, self._given))
    needed = upstream(wanted, lambda value: value.operands)
    for value in self.values[len(known) :]:
      if value not in needed:
        continue
      operands = [known[x] for x in value.operands]
      if value.op == 'constant':
        known[value] = value.recipe
      elif value.op == SELECT:
        cases = jax.numpy.broadcast_arrays(*operands[1:])
        known[value] = jax.lax.select_n(operands[0], *cases)
      else:
        equation, index = value.recipe
        result = equation.primitive.bind(*operands, **equation.params)
        several = equation.primitive.multiple_results
        known[value] = result[index] if several else result
    return known

  def _inline(self, closed: Any, operands: Sequence[Value]) -> list[Value]:
    """Adds a jaxpr's equations to the graph, and returns its output nodes.

    Nested calls and the branches of a `cond` are added too.
    """
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, operands))
    for var, constant in zip(jaxpr.constvars, closed.consts):
      known[var] = self._add('constant', var.aval, (), constant)

    def read(var: Any) -> Value:
      if isinstance(var, jax.extend.core.Literal):
        return self._add('constant', var.aval, (), var.val)
      return known[var]

    for equation in jaxpr.eqns:
      ins, params = [read(var) for var in equation.invars], equation.params
      op, avals = equation.primitive.name, [x.aval for x in equation.outvars]
      if op in _CALLS:
        outs = self._inline(params.get('jaxpr') or params['call_jaxpr'], ins)
      elif op == 'cond':
        cases = zip(*[self._inline(x, ins[1:]) for x in params['branches']])
        outs = [
          self._add(SELECT, aval, (ins[0], *each), None)
          for aval, each in zip(avals, cases)
        ]
      else:
        outs = [
          self._add(op, aval, ins, (equation, index))
          for index, aval in enumerate(avals)
        ]
      known.update(zip(equation.outvars, outs))
    return [read(var) for var in jaxpr.outvars]

  def _add(
    self, op: str, aval: Any, operands: Sequence[Value], recipe: Any
  ) -> Value:
    """Appends a node to the graph, and records the arguments it depends on."""
    value = Value(op, aval, operands, recipe)
    value.sources = sources(operands)
    value.is_switch = (
      _is_integer(aval)
      or value.number in (0, 1)
      or (op in _ARITHMETIC and all(x.is_switch for x in operands))
    )
    value.certain = _certain(value)
    self.values.append(value)
    return value


def sources(values: Iterable[Value]) -> int:
  """Returns a bit mask of the arguments that any of the values depends on."""
  bits = 0
  for value in values:
    bits |= value.sources
  return bits


def upstream(
  values: Iterable[Value], follow: Callable[[Value], Iterable[Value]]
) -> set[Value]:
  """Returns the given nodes, and all that are reachable from them.

  `follow` returns the operands of a node at which the search goes on.
  """
  found = set(values)
  pending = list(found)
  while pending:
    new = set(follow(pending.pop())) - found
    found |= new
    pending += new
  return found


def _is_switched(value: Value) -> bool:
  """Returns whether a node multiplies by a flag or counter that may be 0."""
  is_product = value.op == 'mul' and len(value.data) == 1
  return is_product and all(x.sources for x in value.operands)


def _certain(value: Value) -> int:
  """Returns a bit mask of the arguments that a node always depends on.

  An argument that is used in only some branches of a condition is left out.
  """
  if _is_switched(value):
    return 0
  cases = value.data if value.op == SELECT else []
  if value.op == 'add' and all(map(_is_switched, value.operands)):
    cases = [x.data[0] for x in value.operands]  # c * a + (1 - c) * b
  bits = -1 if cases else 0
  for x in cases or value.operands:
    bits = bits & x.certain if cases else bits | x.certain
  return bits


def _is_integer(aval: Any) -> bool:
  """Returns whether an abstract value could be a flag or a counter."""
  # Arrays of 8 bits hold quantised floats, which are not counters.
  dtype = getattr(aval, 'dtype', None)
  return getattr(dtype, 'kind', None) in ('b', 'i', 'u') and dtype != np.int8


def _by_path(
  trees: Iterable[PyTree], values: Iterable[Value]
) -> list[dict[_trees.Names, Value]]:
  """Assigns nodes to the leaves of `trees` in order, in one dict per tree.

  Each dict maps the path of a leaf to its node.
  """
  remaining = iter(values)
  return [dict(zip(_trees.flatten(tree), remaining)) for tree in trees]
