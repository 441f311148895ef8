"""Runs optimizers on meshes with Explicit axes.

There a sharding is part of an array's type, and an operation whose result could
be sharded in several ways is an error. Optimizers do not say which way, so they
run with those axes made Auto, and the types of their results are stated here.
A transformation that calls `jax.reshard` is written for Explicit axes and fails
on Auto ones, so it runs on the mesh as it is.
"""

from collections.abc import Callable, Mapping
import contextvars
import functools
from typing import Any

import jax

from trainstate._tree import _shardings
from trainstate._tree._types import PyTree
from trainstate.optimizers import _optax_axes

P = jax.sharding.PartitionSpec

#: The parameters' specs, while Auto axes hide them from an optimizer's step.
param_specs = contextvars.ContextVar[PyTree]('param_specs', default=None)


def _spec(x: Any) -> P:
  """Returns the `PartitionSpec` in an array's type; `P()` for a non-array."""
  return jax.typeof(x).sharding.spec if isinstance(x, jax.Array) else P()


def _on_fitting_axes(
  on_auto: Callable[[], Any], on_explicit: Callable[[], Any], *trees: PyTree
) -> Any:
  """Runs a computation with Auto or with Explicit axes, whichever JAX accepts.

  Auto axes come first if any array in `trees` is sharded. If both forms fail,
  the error is that of the first.
  """
  sharded = any(any(_spec(x)) for x in jax.tree.leaves(trees))
  first, second = (on_auto, on_explicit) if sharded else (on_explicit, on_auto)
  try:
    return first()
  except (ValueError, AssertionError) as error:
    try:
      return second()
    except Exception:
      raise error from None


def placed_like(x: jax.Array, other: jax.Array) -> jax.Array:
  """Moves `x` to the sharding and the memory space of `other`.

  A ZeRO-1 or offloaded slot needs that before it is combined with its
  parameter.
  """
  traced = any(isinstance(a, jax.core.Tracer) for a in (x, other))
  if not traced and isinstance(other, jax.Array):
    return _shardings.move(x, other.sharding)
  if jax.typeof(x).memory_space != jax.typeof(other).memory_space:
    x = jax.device_put(x, jax.typeof(other).memory_space)
  if _spec(x) != _spec(other):
    x = jax.sharding.reshard(x, jax.typeof(other).sharding)
  return x


def init(init_state: Callable[[PyTree], Any], params: PyTree) -> Any:
  """Calls `init_state(params)`, and shards each slot like its parameter.

  On a mesh without Explicit axes it only makes the call.
  """
  axes = jax.sharding.get_abstract_mesh().explicit_axes
  if not axes:
    return init_state(params)
  return _on_fitting_axes(
    lambda: _init_on_auto(init_state, params, axes),
    lambda: init_state(params),
    params,
  )


def _init_on_auto(
  init_state: Callable[[PyTree], Any], params: PyTree, axes: tuple[str, ...]
) -> Any:
  """Runs `init_state` with `axes` made Auto, and shards the slots explicitly.

  Each slot's sharding is derived from that of its parameter.
  """

  def slots_of(params: PyTree) -> PyTree:
    return init_state(params).param_states

  shapes = jax.tree.map(
    lambda x: jax.ShapeDtypeStruct(jax.typeof(x).shape, jax.typeof(x).dtype),
    params,
  )
  state = jax.eval_shape(
    jax.sharding.auto_axes(init_state, axes=axes, out_sharding=P()), shapes
  )
  slots = _optax_axes.slot_axes(
    state.param_states, shapes, jax.tree.map(_spec, params), slots_of
  )
  specs = jax.tree.map(
    lambda _, spec: P() if spec is None else spec,
    state,
    jax.tree.map(lambda _: None, state).replace(param_states=slots),
  )
  # Under jit, no device ever holds more of a slot than its shard.
  auto = jax.sharding.auto_axes(init_state, axes=axes, out_sharding=specs)
  return jax.jit(auto)(params)


def update(
  step: Callable[..., tuple[PyTree, Any]],
  params: PyTree,
  state: Any,
  grads: PyTree,
  options: Mapping[str, Any],
) -> tuple[PyTree, Any]:
  """Calls `step(params, state, grads, **options)`, also on Explicit axes.

  The new parameters and state get the shardings of the old ones.
  """
  axes = jax.sharding.get_abstract_mesh().explicit_axes
  if not axes:
    return step(params, state, grads, **options)
  specs = jax.tree.map(_spec, (params, state))
  leaves, structure = jax.tree.flatten((params, state, grads, dict(options)))
  arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

  def run(arrays: dict[int, jax.Array]) -> tuple[PyTree, Any]:
    *trees, given = structure.unflatten(
      arrays.get(i, x) for i, x in enumerate(leaves)
    )
    for name in given.keys() & {'value_fn', 'obj_fn', 'grad_fn'}:
      given[name] = _explicit_again(given[name], axes, specs[0])
    return step(*trees, **given)

  def on_auto() -> tuple[PyTree, Any]:
    token = param_specs.set(specs[0])
    try:
      return jax.sharding.auto_axes(run, axes=axes, out_sharding=specs)(arrays)
    finally:
      param_specs.reset(token)

  def on_explicit() -> tuple[PyTree, Any]:
    result = step(params, state, grads, **options)
    return _shardings.typed_like(result, (params, state))

  return _on_fitting_axes(on_auto, on_explicit, params, state, grads)


def _explicit_again(
  fn: Callable[..., Any], axes: tuple[str, ...], specs: PyTree
) -> Callable[..., Any]:
  """Wraps a user's function of the parameters to run on Explicit axes again.

  The optimizer that calls it runs on Auto axes, but the function was written
  for the user's mesh.
  """

  @functools.wraps(fn)
  def call(params: PyTree, *args: Any, **kwargs: Any) -> Any:
    return jax.sharding.explicit_axes(
      lambda params: fn(params, *args, **kwargs),
      axes=axes,
      in_sharding=(specs,),
    )(params)

  return call
