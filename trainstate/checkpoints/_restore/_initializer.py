"""A state that stays abstract until some of it is asked for."""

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
  """`make_state(*args)`, of which a restore needs the form and a few leaves.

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
    self._made: list[PyTree] = []  # The real state, until it is handed on.
    self._run_some: _RunSome | None = None

  @functools.cached_property
  def target(self) -> PyTree:
    """The state with abstract arrays, sharded as the real ones would be."""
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
    """The real state."""
    if self._made:
      return self._made.pop()
    if self._partitioner is None:
      return self._make()
    if self._run_some is not None:
      return self.all_but(set())
    return self._partitioner.init(self._make, *self._arrays)

  def all_but(self, paths: set[str]) -> PyTree:
    """The target with every leaf real, except those at `paths`."""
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
  """Returns `make_state` as a function of the arrays in `args`, and those.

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
  """Traces a function, unless only running it shows where its arrays are."""
  mesh = _shardings.mesh_in_force()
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
    target[:] = [(unflatten, [_outlive_trace(x, mesh) for x in leaves])]
    traced = [i for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
    positions.update({i: n for n, i in enumerate(traced)})
    return [leaves[i] for i in traced]

  def run_some(shardings: Mapping[int, Any]) -> dict[int, jax.Array]:
    made = trace.run({positions[i]: None for i in shardings})
    return {i: made[positions[i]] for i in shardings}

  # What cannot be traced may still run, and if not, running it says why.
  with contextlib.suppress(Exception):
    trace = _init.Trace(tracers, (), mesh)
    if target and _stays_on(mesh, trace.jaxpr):
      unflatten, leaves = target[0]
      return unflatten(leaves), run_some
  return None


def _is_plain(x: Any) -> bool:
  return isinstance(x, _PLAIN) and not _nnx.is_ref(x)


def _outlive_trace(x: Any, mesh: _shardings.AnyMesh | None) -> Any:
  if not isinstance(x, jax.core.Tracer):
    return x
  kind = jax.typeof(x)
  sharding = mesh and jax.sharding.NamedSharding(mesh, kind.sharding.spec)
  return jax.ShapeDtypeStruct(
    x.shape, x.dtype, sharding=sharding, weak_type=kind.weak_type
  )


def _stays_on(mesh: _shardings.AnyMesh | None, closed: Any) -> bool:
  """Whether a traced function keeps to this Explicit mesh, or else to none."""

  def is_there(where: Any) -> bool:
    if getattr(where, 'memory_kind', None) not in (None, 'device'):
      return False
    own = getattr(where, 'mesh', where)
    return mesh is not None and own in (mesh, mesh.abstract_mesh)

  given = [_targets.sharding_of(x) for x in closed.consts]
  return all(is_there(x) for x in given if x is not None) and all(
    # No type shows the `out_shardings` of a jit.
    primitive != 'jit' and is_there(where)
    for primitive, where in _placements.destinations(closed.jaxpr)
  )


def _abstracted(state: PyTree, chosen: Callable[[int], bool]) -> PyTree:
  """`state` without the data of the chosen arrays."""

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
