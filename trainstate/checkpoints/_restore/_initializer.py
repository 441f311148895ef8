"""A state that stays abstract until some of it is asked for."""

from collections.abc import Callable, Sequence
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
from trainstate.partitioning import _placements

_PLAIN = (jax.Array, np.ndarray, np.generic, *_leaves.PYTHON_TYPES)


class Initializer:
  """`make_state(*args)`, of which a restore needs the form and a few leaves.

  The form comes from a trace wherever that shows where each array would lie.
  Elsewhere the state is made, and lets go of each array that is to be read.
  """

  def __init__(
    self,
    make_state: Callable[..., PyTree],
    args: Sequence[Any],
    partitioner: partitioning.BasePartitioner | None,
  ):
    self._make_state, self._args = make_state, args
    self._partitioner = partitioner
    self._made: list[PyTree] = []  # The real state, until it is handed on.
    self._traced = True

  @functools.cached_property
  def target(self) -> PyTree:
    """The state with abstract arrays, which lie where the real ones would."""
    if (target := self._trace()) is not None:
      return target
    self._traced = False
    self._made.append(self.everything())
    return _abstracted(self._made[0], lambda _: True)

  def everything(self) -> PyTree:
    """The real state."""
    if self._made:
      return self._made.pop()
    if self._partitioner is None:
      return self._make_state(*self._args)
    return self._partitioner.init(self._make_state, *self._args)

  def all_but(self, paths: set[str]) -> PyTree:
    """The target with every leaf real, except those at `paths`."""
    target = self.target
    entries = _serialization.FlatTree(target).entries
    skipped = {id(entries[path].value) for path in paths}
    leaves, unflatten = _nnx.flatten(target)
    shardings = {
      i: x.sharding
      for i, x in enumerate(leaves)
      if isinstance(x, jax.ShapeDtypeStruct) and id(x) not in skipped
    }
    if not self._traced:
      return _abstracted(self.everything(), lambda i: i not in shardings)
    if not shardings:
      return target

    def some(*args: Any) -> dict[int, Any]:
      made = _nnx.flatten(self._make_state(*args))[0]
      return {i: made[i] for i in shardings}

    # XLA drops the work for the leaves that are not returned.
    if self._partitioner is None:
      real = jax.jit(lambda: some(*self._args))()
    else:
      real = self._partitioner._init_into(shardings, some, *self._args)
    return unflatten([real.get(i, x) for i, x in enumerate(leaves)])

  def _trace(self) -> PyTree | None:
    """The abstract state, or `None` if only the real one tells its form."""
    if self._partitioner is not None:
      return self._trace_partitioned(self._partitioner)
    mesh = _shardings.mesh_in_force()
    if mesh is not None and not mesh.are_all_axes_explicit:
      return None
    found = []

    def trace() -> None:
      state = self._make_state(*self._args)
      if all(map(_is_plain, jax.tree.leaves(state))):
        leaves, unflatten = _nnx.flatten(state)
        found.append(([_outlive_trace(x, mesh) for x in leaves], unflatten))

    # What cannot be traced may still run, and if not, running it says why.
    with contextlib.suppress(Exception):
      closed = jax.make_jaxpr(trace)()
      if found and _stays_on(mesh, closed):
        leaves, unflatten = found[0]
        return unflatten(leaves)
    return None

  def _trace_partitioned(
    self, partitioner: partitioning.BasePartitioner
  ) -> PyTree | None:
    refs: list[bool] = []

    def make_state(*args: Any) -> PyTree:
      state = self._make_state(*args)
      refs.extend(map(_nnx.is_ref, jax.tree.leaves(state)))
      return state

    target = partitioner.abstract_init(make_state, *self._args)
    return None if any(refs) else target  # A ref has no abstract form.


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
