"""Traces `make_state`, so that a restore initialises only what it lacks."""

from collections.abc import Callable, Mapping, Sequence
import contextlib
import functools
from typing import Any

import jax
import numpy as np

from trainstate import partitioning
from trainstate._flax import _nnx
from trainstate._tree import _serialization
from trainstate._tree import _shardings
from trainstate._tree._types import PyTree
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._restore import _targets
from trainstate.partitioning import _init
from trainstate.partitioning import _placements

_PLAIN = (jax.Array, np.ndarray, np.generic, *_leaves.PYTHON_TYPES)
# Computes the leaves with the given indices, into the given shardings.
_RunSome = Callable[[Mapping[int, Any]], dict[int, jax.Array]]


class Initializer:
  """Gives the abstract result of `make_state`, and real leaves on demand.

  It is traced once. The trace gives the abstract state, and later computes the
  leaves that the checkpoint does not fill. Where a trace cannot show how the
  arrays would be sharded, the real state is made instead, and each array that
  is to be read is dropped from it first.
  """

  def __init__(
    self,
    make_state: Callable[..., PyTree],
    args: Sequence[Any],
    partitioner: partitioning.BasePartitioner | None,
  ):
    self._make: Callable[..., PyTree] = functools.partial(make_state, *args)
    self._arrays: list[Any] = []
    if partitioner is not None:
      self._make, self._arrays = _with_only_arrays(make_state, args)
    self._partitioner = partitioner
    # The real state, until `everything` returns it.
    self._made: list[PyTree] = []
    self._run_some: _RunSome | None = None

  @functools.cached_property
  def target(self) -> PyTree:
    """Returns the state with abstract arrays that have the real shardings."""
    if self._partitioner is None:
      traced = _trace_unpartitioned(self._make)
    else:
      traced = self._trace_partitioned(self._partitioner)
    if traced is None:
      return self.make_now()
    target, self._run_some = traced
    return target

  def make_now(self) -> PyTree:
    """Makes the real state as a fresh start would, and returns the target."""
    self._made, self._run_some = [self.everything()], None
    self.target = _abstracted(self._made[0], lambda _: True)
    return self.target

  def everything(self) -> PyTree:
    """Returns the fully initialised state."""
    if self._made:
      return self._made.pop()
    if self._partitioner is None:
      return self._make()
    if self._run_some is not None:
      return self.all_but(set())
    return self._partitioner.init(self._make, *self._arrays)

  def all_but(self, paths: set[str]) -> PyTree:
    """Returns the state with every leaf initialised except those at `paths`."""
    entries = _serialization.FlatTree(self.target).entries
    skipped = {id(entries[path].value) for path in paths}
    leaves, unflatten = _nnx.flatten(self.target)
    shardings = {
      i: x.sharding
      for i, x in enumerate(leaves)
      if isinstance(x, jax.ShapeDtypeStruct) and id(x) not in skipped
    }
    if self._run_some is None:
      return _abstracted(self.everything(), lambda i: i not in shardings)
    real = self._run_some(shardings) if shardings else {}
    return unflatten([real.get(i, x) for i, x in enumerate(leaves)])

  def _trace_partitioned(
    self, partitioner: partitioning.BasePartitioner
  ) -> tuple[PyTree, _RunSome] | None:
    """Traces the partitioner's init. Returns `None` if the state has refs."""
    refs: list[bool] = []

    def make(*arrays: Any) -> PyTree:
      state = self._make(*arrays)
      refs.extend(map(_nnx.is_ref, jax.tree.leaves(state)))
      return state

    init, shardings = partitioner._traced_init(make, *self._arrays)
    if any(refs):  # A ref has no abstract form.
      return None
    return init.abstract(shardings), init.run_some


def _with_only_arrays(
  make_state: Callable[..., PyTree], args: Sequence[Any]
) -> tuple[Callable[..., PyTree], list[Any]]:
  """Splits `args` into its arrays, and a `make_state` that takes only those.

  A partitioner traces only these. Widths, names and configs stay as they are.
  """
  flat = [jax.tree.flatten(arg) for arg in args]

  def make(*arrays: Any) -> PyTree:
    given = iter(arrays)
    return make_state(
      *[
        form.unflatten([next(given) if _is_array(x) else x for x in leaves])
        if any(map(_is_array, leaves))
        else arg
        for arg, (leaves, form) in zip(args, flat)
      ]
    )

  return make, [x for leaves, _ in flat for x in leaves if _is_array(x)]


def _is_array(x: Any) -> bool:
  return isinstance(x, jax.Array | jax.ShapeDtypeStruct | np.ndarray)


def _trace_unpartitioned(
  make_state: Callable[[], PyTree],
) -> tuple[PyTree, _RunSome] | None:
  """Traces `make_state`, and returns its abstract result and a way to run it.

  Returns `None` if tracing fails, or cannot show how the arrays are sharded.
  """
  mesh = _shardings.current_mesh()
  if mesh is not None and not mesh.are_all_axes_explicit:
    return None
  target: list[tuple[Callable[..., PyTree], list[Any]]] = []
  positions: dict[int, int] = {}

  # NumPy arrays and Python values must not become results of the trace, which
  # would turn them into JAX arrays.
  def tracers() -> list[Any]:
    state = make_state()
    if not all(map(_is_plain, jax.tree.leaves(state))):
      return []
    leaves, unflatten = _nnx.flatten(state)
    target[:] = [(unflatten, [_without_tracer(x, mesh) for x in leaves])]
    traced = [i for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
    positions.update({i: n for n, i in enumerate(traced)})
    return [leaves[i] for i in traced]

  def run_some(shardings: Mapping[int, Any]) -> dict[int, jax.Array]:
    made = trace.run({positions[i]: None for i in shardings})
    return {i: made[positions[i]] for i in shardings}

  # A function that cannot be traced may still run. If it does not, running it
  # raises the more useful error.
  with contextlib.suppress(Exception):
    trace = _init.Trace(tracers, (), mesh)
    if target and _stays_on(mesh, trace.jaxpr):
      unflatten, leaves = target[0]
      return unflatten(leaves), run_some
  return None


def _is_plain(x: Any) -> bool:
  return isinstance(x, _PLAIN) and not _nnx.is_ref(x)


def _without_tracer(x: Any, mesh: _shardings.AnyMesh | None) -> Any:
  """Replaces a tracer by a `ShapeDtypeStruct`, which can outlive the trace."""
  if not isinstance(x, jax.core.Tracer):
    return x
  kind = jax.typeof(x)
  sharding = mesh and jax.sharding.NamedSharding(mesh, kind.sharding.spec)
  return jax.ShapeDtypeStruct(
    x.shape, x.dtype, sharding=sharding, weak_type=kind.weak_type
  )


def _stays_on(mesh: _shardings.AnyMesh | None, closed: Any) -> bool:
  """Returns whether a jaxpr places arrays only on the given Explicit mesh.

  If `mesh` is `None`, it returns whether the jaxpr places no array at all.
  """

  def is_there(where: Any) -> bool:
    if getattr(where, 'memory_kind', None) not in (None, 'device'):
      return False
    own = getattr(where, 'mesh', where)
    return mesh is not None and own in (mesh, mesh.abstract_mesh)

  given = [_targets.sharding_of(x) for x in closed.consts]
  return all(is_there(x) for x in given if x is not None) and all(
    # A jit's `out_shardings` do not appear in its results' types.
    primitive != 'jit' and is_there(where)
    for primitive, where in _placements.destinations(closed.jaxpr)
  )


def _abstracted(state: PyTree, chosen: Callable[[int], bool]) -> PyTree:
  """Replaces the arrays at the chosen leaf indices by `ShapeDtypeStruct`s."""

  def abstract(x: jax.Array) -> jax.ShapeDtypeStruct:
    sharding, weak = _targets.sharding_of(x), jax.typeof(x).weak_type
    return jax.ShapeDtypeStruct(
      x.shape, x.dtype, sharding=sharding, weak_type=weak
    )

  if not all(map(_is_plain, jax.tree.leaves(state))):
    return state  # JAX cannot look into it, or it has refs.
  leaves, unflatten = _nnx.flatten(state)
  return unflatten(
    [
      abstract(x) if isinstance(x, jax.Array) and chosen(i) else x
      for i, x in enumerate(leaves)
    ]
  )
