"""Traces a function that makes a state, and runs it into its shards."""

from collections.abc import Callable, Mapping, Sequence
import contextlib
from typing import Any
import warnings

from flax import linen as nn
import jax
from jax.sharding import AxisType
from jax.sharding import NamedSharding

from trainstate._flax import _axes
from trainstate._flax import _nnx
from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.partitioning import _jit
from trainstate.partitioning import _placements
from trainstate.partitioning import _specs


class Trace:
  """A function that is traced once, and can then give any of its leaves.

  Attributes:
    mesh: The mesh on which it is traced and run, if any.
    jaxpr: The trace, with one result for each leaf.
    unflatten: Builds the function's result from leaves.
  """

  def __init__(
    self,
    make: Callable[..., PyTree],
    args: Sequence[Any],
    mesh: _shardings.AnyMesh | None,
  ):
    def leaves(*args: Any) -> list[Any]:
      flat, self.unflatten = _nnx.flatten(make(*args))
      return flat

    self.mesh, self._leaves, self._args = mesh, jax.jit(leaves), args
    with self._on_mesh():
      self.jaxpr = self._leaves.trace(*args).jaxpr

  def _on_mesh(self) -> contextlib.AbstractContextManager[Any]:
    mesh = self.mesh
    return contextlib.nullcontext() if mesh is None else _shardings.enter(mesh)

  def run(self, shardings: Mapping[int, Any]) -> dict[int, jax.Array]:
    """Computes some leaves, and XLA drops the work for all others.

    Args:
      shardings: For the index of each leaf to compute, its sharding or `None`.
        Their mesh may have other axis types than the trace's.
    """

    def here(sharding: Any) -> Any:
      ours, mesh = self.mesh, getattr(sharding, 'mesh', self.mesh)
      if ours is None or mesh == ours or mesh.axis_names != ours.axis_names:
        return sharding
      return sharding.update(mesh=mesh.update(axis_types=ours.axis_types))

    def chosen(*args: Any) -> dict[int, jax.Array]:
      leaves = self._leaves(*args)  # JAX has this trace in its cache.
      return {i: leaves[i] for i in shardings}

    own = {i: here(x) for i, x in shardings.items()}
    with self._on_mesh():
      leaves = jax.jit(chosen, out_shardings=own)(*self._args)
    return leaves if own == shardings else jax.device_put(leaves, shardings)


class Init:
  """`make(*args)`, traced and not yet run.

  Attributes:
    shapes: The abstract result, with the shardings that `make` itself asks for.
  """

  def __init__(
    self,
    make: Callable[..., PyTree],
    args: Sequence[Any],
    mesh: _shardings.AnyMesh,
    rules: _axes.Rules = (),
  ):
    self._make, self._args, self._mesh = make, args, mesh
    self._trace = self._first_trace()
    jaxpr = self._trace.jaxpr
    self._placements = _placements.of_results(jaxpr, jax.tree.leaves(args))
    self.shapes = self._abstract([_usable(x) for x in self._placements])
    self._place_short_names(rules)

  def _traced(self, mesh: _shardings.AnyMesh, eager_sharding: bool) -> Trace:
    """Traces the function on a mesh, with or without NNX's eager sharding."""

    def make(*args: Any) -> PyTree:
      with contextlib.ExitStack() as stack:
        stack.enter_context(_jit.tracing())
        if not eager_sharding:
          stack.enter_context(_nnx.without_eager_sharding())
        return self._make(*args)

    return Trace(make, self._args, mesh)

  def _first_trace(self) -> Trace:
    """Traces as the user would run it, or else as a partitioner can."""
    if _nnx.imported():
      # Flax refuses names that only the partitioner has rules for.
      with contextlib.suppress(Exception):
        return self._traced(self._mesh, eager_sharding=True)
    try:
      return self._traced(self._mesh, eager_sharding=False)
    except Exception:
      # Linen's boxes constrain their values, which Explicit axes refuse.
      if (trace := self._auto_trace()) is None:
        raise
      return trace

  def _auto_trace(self) -> Trace | None:
    """A trace with the Explicit axes turned Auto, if `make` allows that."""
    if self._mesh.explicit_axes:
      auto = _shardings.with_axis_type(self._mesh, AxisType.Auto)
      with contextlib.suppress(Exception):
        return self._traced(auto, eager_sharding=False)
    return None

  def _place_short_names(self, rules: _axes.Rules) -> None:
    """Lets Flax show which dimensions an NNX variable's few names are for.

    They are for the first ones, unless `nnx.vmap` has added one in front since.
    """
    if not _nnx.imported():
      return
    short = {
      id(leaf)
      for leaf, axes in _specs.named_leaves(self.shapes)
      if len(axes.names) < leaf.ndim and leaf.sharding is None
    }
    if not short:
      return
    auto = _shardings.with_axis_type(self._mesh, AxisType.Auto)
    first = tuple(dict(reversed(rules)).items())  # Flax takes a name's last.
    with contextlib.suppress(Exception), nn.logical_axis_rules(first):  # type: ignore[arg-type]
      jaxpr = self._traced(auto, eager_sharding=True).jaxpr
      found = _placements.of_results(jaxpr, jax.tree.leaves(self._args))
      for i, leaf in enumerate(jax.tree.leaves(self.shapes)):
        if id(leaf) in short:
          self._placements[i] = found[i]
      self.shapes = self._abstract([_usable(x) for x in self._placements])

  def _abstract(self, shardings: Sequence[Any]) -> PyTree:
    return self._trace.unflatten(
      [
        jax.ShapeDtypeStruct(
          x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type
        )
        for x, sharding in zip(self._trace.jaxpr.out_avals, shardings)
      ]
    )

  def abstract(self, shardings: PyTree) -> PyTree:
    """The abstract result, with these shardings."""
    return self._abstract(jax.tree.leaves(shardings))

  def run(self, shardings: PyTree) -> PyTree:
    """The result, of which each device makes only its part."""
    made = self.run_some(dict(enumerate(jax.tree.leaves(shardings))))
    return self._trace.unflatten([made[i] for i in range(len(made))])

  def run_some(self, shardings: Mapping[int, Any]) -> dict[int, jax.Array]:
    """Computes the leaves with these indices, into these shardings."""
    trace, types = self._trace, self._trace.jaxpr.out_avals
    mesh: Any = trace.mesh
    if mesh.explicit_axes and any(
      _shardings.split_of(types[i]) is None and not sharding.is_fully_replicated
      for i, sharding in shardings.items()
    ):
      # On Explicit axes every device would compute the entire array, as its
      # type demands.
      trace = self._auto_trace() or trace
    return trace.run(shardings)

  def warn_of_overruled(self, shardings: PyTree) -> None:
    """Names the arrays that `make` placed, and that end up elsewhere."""
    if not any(_placements.destinations(self._trace.jaxpr.jaxpr)):
      return  # Arguments that lie elsewhere are there to be moved.
    paths = [
      f'`{_specs.display(names)}`'
      for (names, leaf), asked, given in zip(
        _trees.flatten(self.shapes).items(),
        self._placements,
        jax.tree.leaves(shardings),
      )
      if not _honours(given, asked, leaf.ndim)
    ]
    if paths:
      shown = _trees.listing(paths, limit=5)
      warnings.warn(
        f'The partitioner does not keep the sharding that the function gave to '
        f'{shown}. It keeps one that is on its own mesh, '
        'is the last thing done to the array, and has no axis names against '
        'it. Name the axes, and give their rules as `logical_axis_rules`.',
        stacklevel=4,
      )


def _usable(placement: _placements.Placement) -> NamedSharding | None:
  return placement if isinstance(placement, NamedSharding) else None


def _honours(given: Any, asked: _placements.Placement, rank: int) -> bool:
  if not isinstance(asked, NamedSharding):
    return asked is None or not given.is_fully_replicated
  if asked.memory_kind == _jit.HOST_MEMORY != given.memory_kind:
    return False
  have = _shardings.entries(getattr(given, 'spec', None), rank)
  want = _shardings.entries(asked.spec, rank)
  return all(set(a) >= set(b) for a, b in zip(have, want))
