"""Finds which results of a function depend on the values of an argument."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from trainstate._tree import _trees
from trainstate._tree._types import PyTree


class Trace(NamedTuple):
  """What tracing a function shows.

  Attributes:
    result: The shapes and dtypes of its result.
    dependent: The paths of those leaves that its first argument flows into.
  """

  result: PyTree
  dependent: set[_trees.Names]


def trace(fn: Callable[..., PyTree], first: PyTree, *rest: PyTree) -> Trace:
  closed, result = jax.make_jaxpr(fn, return_shape=True)(first, *rest)
  marks = [True] * len(jax.tree.leaves(first))
  reached = zip(_trees.flatten(result), _reached(closed.jaxpr, marks))
  return Trace(result, {names for names, marked in reached if marked})


def _reached(jaxpr: Any, marks: Sequence[bool]) -> list[bool]:
  """For each output, whether one of the marked inputs flows into it."""
  marked = {id(var) for var, mark in zip(jaxpr.invars, marks) if mark}
  for equation in jaxpr.eqns:
    ins = [id(var) in marked for var in equation.invars]
    outs = [any(ins)] * len(equation.outvars)
    if any(ins) and equation.primitive.name == 'jit':
      outs = _reached(equation.params['jaxpr'].jaxpr, ins)
    marked.update(id(var) for var, out in zip(equation.outvars, outs) if out)
  return [id(var) in marked for var in jaxpr.outvars]
