"""Reads from a jaxpr the shardings that a function gives its results.

Along Auto axes a traced value's type does not show its sharding, and inside jit
`jax.device_put` has no effect. The jaxpr still records what the function
requested. A placement is that sharding, `None` for an array that nothing
shards, or `Unknown.DERIVED`.
"""

from collections.abc import Iterator, Sequence
import enum
from typing import Any, TypeAlias

import jax
from jax.extend import core
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec

from trainstate._tree import _shardings
from trainstate._tree import _trees


class Unknown(enum.Enum):
  """Marks an array that may be sharded, in a way that cannot be told."""

  DERIVED = 'Computed from a sharded array by an operation not followed here.'


Placement: TypeAlias = NamedSharding | Unknown | None

# Maps each primitive that places arrays to its parameter with the destination.
_PLACING = {
  'device_put': 'devices',
  'sharding_constraint': 'sharding',
  'reshard': 'concrete_mesh',
  'jit': 'out_shardings',
  'shard_map': 'mesh',
}
_DESTINATIONS = (
  jax.sharding.Sharding,
  jax.sharding.Mesh,
  jax.Device,
  jax.memory.Space,
)


def _destinations(equation: core.JaxprEqn) -> list[Any]:
  """Returns where an equation places each result, with `None` for nowhere."""
  given = equation.params.get(_PLACING.get(equation.primitive.name, ''))
  each = given if isinstance(given, tuple | list) else [given]
  return [x if isinstance(x, _DESTINATIONS) else None for x in each]


def _inner_jaxprs(equation: core.JaxprEqn) -> list[core.Jaxpr]:
  """Returns the jaxprs that an equation calls, such as the body of a loop."""
  return [
    x if isinstance(x, core.Jaxpr) else x.jaxpr
    for value in equation.params.values()
    for x in (value if isinstance(value, tuple) else [value])
    if isinstance(x, core.Jaxpr | core.ClosedJaxpr)
  ]


def destinations(jaxpr: core.Jaxpr) -> Iterator[tuple[str, Any]]:
  """Yields `(primitive name, destination)` for each placement in a jaxpr.

  A destination is a sharding, a mesh, a device or a memory space. Nested jaxprs
  are included.
  """
  for equation in jaxpr.eqns:
    name = equation.primitive.name
    yield from ((name, x) for x in _destinations(equation) if x is not None)
    for inner in _inner_jaxprs(equation):
      yield from destinations(inner)


def of_results(
  closed: core.ClosedJaxpr, args: Sequence[Any]
) -> list[Placement]:
  """Returns the placement of each result of a jaxpr, when called on `args`."""
  given = [_shardings.unless_replicated(x) for x in (*closed.consts, *args)]
  return _follow(closed.jaxpr, given)


def _follow(jaxpr: core.Jaxpr, given: Sequence[Placement]) -> list[Placement]:
  """Propagates the inputs' placements through a jaxpr to its results."""
  inputs = [*jaxpr.constvars, *jaxpr.invars]
  known = dict(zip(reversed(inputs), reversed(given)))

  def read(variable: Any) -> Placement:
    return None if isinstance(variable, core.Literal) else known.get(variable)

  for equation in jaxpr.eqns:
    results = _of_equation(equation, [read(x) for x in equation.invars])
    for variable, placement in zip(equation.outvars, results):
      known[variable] = _with_type(placement, variable.aval)
    # A jit's `out_shardings` do not show in the types of its results.
    if equation.primitive.name == 'jit':
      for variable, where in zip(equation.outvars, _destinations(equation)):
        if isinstance(where, NamedSharding):
          known[variable] = where
  return [read(x) for x in jaxpr.outvars]


def _of_equation(
  equation: core.JaxprEqn, operands: list[Placement]
) -> list[Placement]:
  """Returns the placements of an equation's results, given its operands'."""
  inner = _inner_jaxprs(equation)
  results: list[Placement]
  if len(inner) == 1 and len(inner[0].outvars) == len(equation.outvars):
    # A scan adds a leading dimension to results, and takes one from operands.
    same = [
      x if _shape(a) == _shape(b) or x is None else Unknown.DERIVED
      for x, a, b in zip(operands, equation.invars, inner[0].invars)
    ]
    results = [
      _padded(x, len(_shape(outer)) - len(_shape(own)))
      for x, outer, own in zip(
        _follow(inner[0], same), equation.outvars, inner[0].outvars
      )
    ]
  else:
    results = [_inherited(equation, operands, x) for x in equation.outvars]
  for i, where in enumerate(_destinations(equation)):
    if isinstance(where, NamedSharding):
      results[i] = where
  return results


def _shape(variable: Any) -> tuple[int, ...]:
  return _trees.shape_of(variable.aval)


def _padded(placement: Placement, count: int) -> Placement:
  """Prepends `count` unsharded dimensions to a placement's spec."""
  if not isinstance(placement, NamedSharding):
    return placement
  return placement.update(spec=PartitionSpec(*[None] * count, *placement.spec))


def _inherited(
  equation: core.JaxprEqn, operands: list[Placement], result: Any
) -> Placement:
  """Returns the placement that `result` takes from its first sharded operand.

  Transposes and operations that keep the shape, other than matrix products,
  pass the sharding on. Other results are `Unknown.DERIVED`.
  """
  sharded = [
    (x, _shape(variable))
    for x, variable in zip(operands, equation.invars)
    if x is Unknown.DERIVED or (x and _shardings.is_sharded(x.spec))  # type: ignore[union-attr]
  ]
  if not sharded or not _shape(result):
    return None
  placement, shape = sharded[0]
  name = equation.primitive.name
  if isinstance(placement, NamedSharding) and name == 'transpose':
    dims = _shardings.entries(placement.spec, len(shape))
    order = equation.params['permutation']
    return placement.update(spec=PartitionSpec(*(dims[i] for i in order)))
  same = shape == _shape(result) and name != 'dot_general'
  return placement if same else Unknown.DERIVED


def _with_type(placement: Placement, aval: Any) -> Placement:
  """Merges into `placement` the Explicit axes that the type `aval` has."""
  typed = _shardings.of(aval)
  if typed is not None and typed.mesh.are_all_axes_explicit:
    if isinstance(placement, NamedSharding):
      return placement.update(spec=typed.spec)  # This keeps its memory kind.
    return _shardings.unless_replicated(aval)
  if not isinstance(placement, NamedSharding):
    return _shardings.unless_replicated(aval) or placement
  explicit = _shardings.entries(typed.spec if typed else None, aval.ndim)
  dims = [
    own + tuple(axis for axis in asked if axis not in own)
    for own, asked in zip(
      explicit, _shardings.entries(placement.spec, aval.ndim)
    )
  ]
  return placement.update(spec=PartitionSpec(*dims))
