"""Traces a function that creates a state, and runs it with sharded outputs."""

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
  """Traces a function once, to compute any subset of its result's leaves.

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
    """Returns a context that makes the trace's mesh, if any, current."""
    mesh = self.mesh
    return contextlib.nullcontext() if mesh is None else _shardings.enter(mesh)

  def run(self, shardings: Mapping[int, Any]) -> dict[int, jax.Array]:
    """Computes the leaves with the given indices, and skips all others.

    Args:
      shardings: For the index of each leaf to compute, its sharding or `None`.
        Their mesh may have other axis types than the trace's.
    """

    def with_own_axis_types(sharding: Any) -> Any:
      ours, mesh = self.mesh, getattr(sharding, 'mesh', None)
      if ours is None or mesh is None:
        return sharding
      if mesh == ours or mesh.axis_names != ours.axis_names:
        return sharding
      return sharding.update(mesh=mesh.update(axis_types=ours.axis_types))

    def chosen(*args: Any) -> dict[int, jax.Array]:
      leaves = self._leaves(*args)  # JAX has this trace in its cache.
      return {i: leaves[i] for i in shardings}

    own = {i: with_own_axis_types(x) for i, x in shardings.items()}
    with self._on_mesh():
      leaves = jax.jit(chosen, out_shardings=own)(*self._args)
    return leaves if own == shardings else jax.device_put(leaves, shardings)


class Init:
  """Traces `make(*args)`, so that its result can be described or computed.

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
    self.shapes = self._abstract(
      [_sharding_if_known(x) for x in self._placements]
    )
    self._place_partly_named_leaves(rules)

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
    """Traces the function in the first of three ways that succeeds.

    It tries NNX's eager sharding, as in a call without a partitioner; then no
    eager sharding; and then the mesh with its Explicit axes made Auto.
    """
    if _nnx.imported():
      # Eager sharding fails on axis names that only the partitioner has rules
      # for.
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
    """Retraces with Explicit axes made Auto; `None` if none, or on error."""
    if self._mesh.explicit_axes:
      auto = _shardings.with_axis_type(self._mesh, AxisType.Auto)
      with contextlib.suppress(Exception):
        return self._traced(auto, eager_sharding=False)
    return None

  def _place_partly_named_leaves(self, rules: _axes.Rules) -> None:
    """Asks Flax for the shardings of leaves with fewer names than axes.

    An NNX variable's names refer to its first dimensions, unless `nnx.vmap` has
    since added a dimension in front. A trace with eager sharding shows which is
    the case, and `shapes` is updated from it.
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
    # Our first rule for a name wins, whereas Flax would use the last.
    first = tuple(dict(reversed(rules)).items())
    with contextlib.suppress(Exception), nn.logical_axis_rules(first):  # type: ignore[arg-type]
      jaxpr = self._traced(auto, eager_sharding=True).jaxpr
      found = _placements.of_results(jaxpr, jax.tree.leaves(self._args))
      for i, leaf in enumerate(jax.tree.leaves(self.shapes)):
        if id(leaf) in short:
          self._placements[i] = found[i]
      self.shapes = self._abstract(
        [_sharding_if_known(x) for x in self._placements]
      )

  def _abstract(self, shardings: Sequence[Any]) -> PyTree:
    """Returns the abstract result, given a flat list of shardings."""
    return self._trace.unflatten(
      [
        jax.ShapeDtypeStruct(
          x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type
        )
        for x, sharding in zip(self._trace.jaxpr.out_avals, shardings)
      ]
    )

  def abstract(self, shardings: PyTree) -> PyTree:
    """Returns the result as `ShapeDtypeStruct`s with these shardings."""
    return self._abstract(jax.tree.leaves(shardings))

  def run(self, shardings: PyTree) -> PyTree:
    """Computes the whole result, with each device making only its shards."""
    made = self.run_some(dict(enumerate(jax.tree.leaves(shardings))))
    return self._trace.unflatten([made[i] for i in range(len(made))])

  def run_some(self, shardings: Mapping[int, Any]) -> dict[int, jax.Array]:
    """Computes only the leaves whose flat indices are keys of `shardings`."""
    trace, types = self._trace, self._trace.jaxpr.out_avals
    mesh: Any = trace.mesh
    if mesh.explicit_axes and any(
      _shardings.unless_replicated(types[i]) is None
      and not sharding.is_fully_replicated
      for i, sharding in shardings.items()
    ):
      # On Explicit axes, an array whose type is replicated would be computed
      # whole on every device, and only then be sharded.
      trace = self._auto_trace() or trace
    return trace.run(shardings)

  def warn_if_shardings_ignored(self, shardings: PyTree) -> None:
    """Warns if `shardings` drops a sharding that `make` gave an array."""
    if not any(_placements.destinations(self._trace.jaxpr.jaxpr)):
      # Only the arguments were sharded, and resharding those is expected.
      return
    paths = [
      f'`{_specs.display(names)}`'
      for (names, leaf), asked, given in zip(
        _trees.flatten(self.shapes).items(),
        self._placements,
        jax.tree.leaves(shardings),
      )
      if not _satisfies(given, asked, leaf.ndim)
    ]
    if paths:
      shown = _trees.listing(paths, limit=5)
      warnings.warn(
        'The partitioner does not keep the sharding that the function gave to '
        f"{shown}. It keeps a sharding only if that is on the partitioner's "
        'mesh, is applied last, and does not conflict with the axis names of '
        'the array. Name the axes, and give their rules as '
        '`logical_axis_rules`.',
        stacklevel=4,
      )


def _sharding_if_known(
  placement: _placements.Placement,
) -> NamedSharding | None:
  return placement if isinstance(placement, NamedSharding) else None


def _satisfies(given: Any, asked: _placements.Placement, rank: int) -> bool:
  """Returns whether `given` shards and offloads at least as `asked` does."""
  if not isinstance(asked, NamedSharding):
    return asked is None or not given.is_fully_replicated
  if asked.memory_kind == _jit.HOST_MEMORY != given.memory_kind:
    return False
  have = _shardings.entries(getattr(given, 'spec', None), rank)
  want = _shardings.entries(asked.spec, rank)
  return all(set(a) >= set(b) for a, b in zip(have, want))
