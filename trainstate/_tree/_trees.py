"""Helpers for pytrees, whose leaves they address by a tuple of key names."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
import contextlib
import functools
import gc
from typing import Any

import jax
import numpy as np

Names = tuple[str, ...]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
  """Pauses the garbage collector, which slows down walks over large trees.

  A walk over thousands of leaves makes many short-lived objects and no cycles.
  It would set off collections of the whole heap, which take longer than the
  walk itself.
  """
  enabled = gc.isenabled()
  gc.disable()
  try:
    yield
  finally:
    if enabled:
      gc.enable()


def key_of(entry: Any) -> Any:
  """Returns the dict key, attribute name or index in a JAX key path entry."""
  if isinstance(entry, jax.tree_util.GetAttrKey):
    return entry.name
  if isinstance(entry, jax.tree_util.SequenceKey):
    return entry.idx
  return getattr(entry, 'key', entry)


def names_of(key_path: Iterable[Any]) -> Names:
  """Converts a JAX key path to a tuple of strings."""
  return tuple([str(key_of(entry)) for entry in key_path])


def _collect(
  x: Any,
  names: Names,
  is_leaf: Callable[[Any], bool] | None,
  found: list[tuple[Names, Any]],
) -> list[tuple[Names, Any]]:
  """Appends each leaf of `x` to `found`, with its path, and returns `found`.

  This is faster than `jax.tree.leaves_with_path`, which makes an object for
  each key.
  """
  if is_leaf is not None and is_leaf(x):
    found.append((names, x))
  elif type(x) is dict:
    for key in sorted(x):
      _collect(x[key], (*names, str(key)), is_leaf, found)
  elif jax.tree_util.all_leaves([x]):
    found.append((names, x))
  else:
    for path, child in jax.tree.leaves_with_path(
      x, is_leaf=lambda y: y is not x
    ):
      _collect(child, names + names_of(path), is_leaf, found)
  return found


def flatten(
  tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> dict[Names, Any]:
  """Returns a dict from the path of each leaf of a pytree to that leaf."""
  return dict(_collect(tree, (), is_leaf, []))


def flatten_specs(tree: Any) -> dict[Names, Any]:
  """Returns a pytree's leaves by path, and counts `None` as a leaf."""
  return flatten(tree, is_leaf=lambda x: x is None)


def map_with_names(fn: Callable[[Names, Any], Any], tree: Any) -> Any:
  """Returns `tree` with each leaf replaced by `fn(path, leaf)`."""
  leaves = [fn(names, x) for names, x in _collect(tree, (), None, [])]
  return jax.tree.structure(tree).unflatten(leaves)


def find_prefix(table: Mapping[Names, Any], names: Names) -> Names | None:
  """Returns the longest prefix of a path that is in `table`, or `None`."""
  for end in range(len(names), -1, -1):
    if names[:end] in table:
      return names[:end]
  return None


def conform(grads: Any, params: Any) -> Any:
  """Puts `grads` into the containers of `params`, matching leaves by path."""
  if jax.tree.structure(grads) == jax.tree.structure(params):
    return grads
  return from_names(flatten(grads), params)


def from_names(have: Mapping[Names, Any], params: Any) -> Any:
  """Puts gradients, given by path, into the containers of `params`."""
  want = flatten(params)
  if have.keys() != want.keys():
    raise ValueError(
      'The gradients do not match the parameters. Without a gradient: '
      f'{listing("/".join(n) for n in want if n not in have)}. Not a '
      f'parameter: {listing("/".join(n) for n in have if n not in want)}. '
      'Differentiate with respect to `state.params`.'
    )
  return map_with_names(lambda names, _: have[names], params)


def mirrored(names: Names, params: Container[Names]) -> Iterator[slice]:
  """Yields where a parameter's path occurs inside `names`, likeliest first.

  Slots and averages are trees shaped like the parameters, so `0/mu/mlp/kernel`
  and `mlp/kernel/v_row` both belong to `mlp/kernel`.
  """
  for length in range(len(names), -1, -1):
    for start in range(len(names) - length, -1, -1):
      if names[start : start + length] in params:
        yield slice(start, start + length)


def shape_of(leaf: Any) -> tuple[int, ...]:
  """Returns the shape of an array, or `()` for a leaf that has none."""
  return tuple(getattr(leaf, 'shape', ()))


def is_array(leaf: Any) -> bool:
  """Returns whether `leaf` is an array, concrete or abstract."""
  return hasattr(leaf, 'shape') and hasattr(leaf, 'dtype')


def has_value(leaf: Any) -> bool:
  """Returns whether `leaf` is a number or an array that holds data.

  A tracer counts as one. An abstract or a donated array does not.
  """
  if isinstance(leaf, jax.Array):
    return isinstance(leaf, jax.core.Tracer) or not leaf.is_deleted()
  return isinstance(leaf, np.ndarray | np.generic | int | float)


def is_key(leaf: Any) -> bool:
  """Returns whether `leaf` is a typed PRNG key, concrete or abstract."""
  return is_array(leaf) and jax.dtypes.issubdtype(
    leaf.dtype, jax.dtypes.prng_key
  )


@functools.cache
def key_dtype(implementation: str) -> Any:
  """Returns the dtype of the keys of a PRNG implementation.

  This stands in for `jax.random.key_dtype`, which JAX 0.8 lacks.
  """
  return jax.eval_shape(lambda: jax.random.key(0, impl=implementation)).dtype


def wrap_key_data(data: Any, dtype: Any) -> jax.Array:
  """Converts raw key data to an array of PRNG keys of the given dtype.

  In JAX 0.8, `jax.random.wrap_key_data` does not take a dtype.
  """
  return jax.random.wrap_key_data(data, impl=_key_implementation(dtype))


@functools.cache
def _key_implementation(dtype: Any) -> Any:
  """Returns the PRNG implementation whose keys have the given dtype."""
  # `key_impl` needs a key, and tracing makes one without any computation.
  found = []
  jax.eval_shape(
    lambda key: found.append(jax.random.key_impl(key)),
    jax.ShapeDtypeStruct((), dtype),
  )
  return found[0]


def same_values(a: Any, b: Any) -> bool:
  """Returns whether two concrete arrays are equal. NaN equals NaN here."""
  a, b = (jax.random.key_data(x) if is_key(x) else x for x in (a, b))
  if shape_of(a) != shape_of(b):
    return False
  if not (isinstance(a, jax.Array) and isinstance(b, jax.Array)):
    a, b = jax.device_get((a, b))
    return np.array_equal(a, b, equal_nan=True)
  with jax.ensure_compile_time_eval():
    return bool(jax.device_get(_all_equal(a, jax.device_put(b, a.sharding))))


@jax.jit
def _all_equal(a: jax.Array, b: jax.Array) -> jax.Array:
  return ((a == b) | ((a != a) & (b != b))).all()


def listing(
  items: Iterable[str], limit: int | None = None, separator: str = ', '
) -> str:
  """Joins items for a message, and counts those that come after `limit`."""
  items = list(items)
  shown = items[:limit]
  text = separator.join(shown)
  if shown != items:
    text += f'{separator.lstrip(",")}and {len(items) - len(shown)} more'
  return text or 'none'
