"""Finds the logical axes of any optax state, without a table of its types.

A slot's path says which parameter it belongs to. If it has that parameter's
shape, it has its axes. For the others, which are factored or stacked, `init` is
traced on parameters whose dimensions all differ, and the sizes that come out
say which dimension went where.
"""

from collections.abc import Callable, Iterator
import functools
from typing import Any

import jax
import optax

from trainstate._tree import _trees
from trainstate._tree._types import PyTree

Shape = tuple[int, ...]
# For each dimension of a slot, the parameter's dimension that it comes from.
Origin = tuple[int | None, ...]


def slot_axes(
  slots: Any, params: Any, param_axes: Any, init: Callable[[Any], Any]
) -> Any:
  """Returns a tree like `slots` with each slot's `PartitionSpec`, or `None`.

  The specs are derived from `param_axes`. `init` is the function that makes
  slots from parameters.
  """
  if isinstance(params, optax.LookaheadParams):  # Slots follow the fast half.
    synced = optax.LookaheadParams.init_synced
    return slot_axes(
      slots, params.fast, param_axes.fast, lambda fast: init(synced(fast))
    )
  shapes = {k: _trees.shape_of(v) for k, v in _trees.flatten(params).items()}
  axes = _trees.flatten_specs(param_axes)
  real = {k: _trees.shape_of(v) for k, v in _trees.flatten(slots).items()}

  @functools.cache
  def probes() -> list[dict[_trees.Names, Origin]]:
    # A square matrix can be made tall or wide, and optimizers break that tie
    # differently. The way that explains more of the real state is theirs.
    found = [_probe(init, params, shapes, real, tie) for tie in (1, -1)]
    return sorted(found, key=len, reverse=True)

  @functools.cache
  def axes_by_shape() -> dict[Shape, Any]:
    table: dict[Shape, Any] = {}
    for names, shape in shapes.items():
      table.setdefault(shape, axes.get(names))
    return table

  def spec(names: _trees.Names, _: Any) -> Any:
    shape = real[names]
    owners = [names[where] for where in _trees.mirrored(names, shapes)]
    for owner in owners:
      if shapes[owner] == shape:
        return axes.get(owner)
    if not shape:
      return None
    if not owners:  # The optimizer keeps its slots in a flat list.
      return axes_by_shape().get(shape)
    names_of_owner = axes.get(owners[0])
    if names_of_owner is None or len(names_of_owner) != len(shapes[owners[0]]):
      return None
    traced = (probe[names] for probe in probes() if names in probe)
    origin = next(traced, None) or _by_size(shape, shapes[owners[0]])
    result = [None if dim is None else names_of_owner[dim] for dim in origin]
    # A mesh axis can shard only one dimension of an array.
    result = [None if x in result[:i] else x for i, x in enumerate(result)]
    return jax.sharding.PartitionSpec(*result) if any(result) else None

  return _trees.map_with_names(spec, slots)


def _distinct(shape: Shape, tie: int) -> Shape:
  """Returns a shape close to `shape` in which all sizes above 1 differ.

  The sizes keep their order, and `tie` says which of two equal ones becomes the
  larger.

  Staying close keeps most thresholds and masks on the side that they were.
  """
  order = sorted(range(len(shape)), key=lambda dim: (shape[dim], tie * dim))
  return tuple(
    size if size <= 1 else size + 1 + order.index(dim)
    for dim, size in enumerate(shape)
  )


def _probe(
  init: Callable[[Any], Any],
  params: Any,
  shapes: dict[_trees.Names, Shape],
  real: dict[_trees.Names, Shape],
  tie: int,
) -> dict[_trees.Names, Origin]:
  """Finds which parameter dimension each dimension of each slot comes from.

  It traces `init` on parameters whose dimensions all have different sizes. A
  slot is left out if the answer does not agree with its real shape.
  """
  stand_ins = _trees.map_with_names(
    lambda names, x: jax.ShapeDtypeStruct(
      _distinct(shapes[names], tie), jax.numpy.result_type(x)
    ),
    params,
  )
  try:
    traced = _trees.flatten(jax.eval_shape(init, stand_ins))
  except Exception:  # A user's `init` may insist on the real shapes.
    return {}

  def confirmed() -> Iterator[tuple[_trees.Names, Origin]]:
    for names, slot in traced.items():
      where = next(_trees.mirrored(names, shapes), None)
      if where is None:
        continue
      shape = shapes[names[where]]
      dims = {n: i for i, n in enumerate(_distinct(shape, tie)) if n > 1}
      expected = tuple(shape[dims[n]] if n in dims else n for n in slot.shape)
      if expected == real.get(names):
        yield names, tuple(dims.get(n) for n in slot.shape)

  return dict(confirmed())


def _by_size(slot: Shape, param: Shape) -> Origin:
  """Matches a slot's dimensions to its parameter's by their sizes alone.

  Returns the index of the parameter's dimension for each, or `None` where that
  is ambiguous.
  """
  extra = len(slot) - len(param)
  if extra > 0 and slot[extra:] == param:
    return (None,) * extra + tuple(range(len(param)))
  return tuple(
    param.index(n) if n > 1 and param.count(n) == 1 else None for n in slot
  )


class OptaxStatePartitionRules:
  """T5X's functions for the logical axes of an optax state.

  They see no parameters, and so go by path and rank. `OptaxWrapper` does not
  need them, and also finds the axes of factored slots.
  """

  @classmethod
  def derive_optax_logical_axes(
    cls, optax_state: optax.OptState, params_axes: PyTree
  ) -> PyTree:
    """Gives each slot that is shaped like a parameter that parameter's axes.

    Args:
      optax_state: The state of an optax transformation.
      params_axes: A `PartitionSpec` or `None` for each parameter.

    Returns:
      The state with a `PartitionSpec` or `None` for each leaf.
    """
    axes = _trees.flatten_specs(params_axes)

    def spec(names: _trees.Names, leaf: Any) -> Any:
      for where in _trees.mirrored(names, axes):
        found, shape = axes[names[where]], _trees.shape_of(leaf)
        if found is not None and len(found) == len(shape) and shape != (1,):
          return found
      return None

    return _trees.map_with_names(spec, optax_state)

  @classmethod
  def derive_params_axes(
    cls, optax_params: PyTree, params_axes: PyTree
  ) -> PyTree:
    """Gives a tree that is shaped like the parameters their axes.

    Args:
      optax_params: The tree, in which some parameters may be masked out.
      params_axes: A `PartitionSpec` or `None` for each parameter.

    Returns:
      `optax_params` with a `PartitionSpec` or `None` for each leaf.
    """
    axes = _trees.flatten_specs(params_axes)
    return _trees.map_with_names(lambda names, _: axes[names], optax_params)
