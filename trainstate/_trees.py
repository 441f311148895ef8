"""Pytrees addressed by the names along each leaf's path."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import jax

Names = tuple[str, ...]


def key_of(entry: Any) -> Any:
  """The dict key, attribute name or index inside a JAX key path entry."""
  if isinstance(entry, jax.tree_util.GetAttrKey):
    return entry.name
  if isinstance(entry, jax.tree_util.SequenceKey):
    return entry.idx
  return getattr(entry, 'key', entry)


def names_of(key_path: Iterable[Any]) -> Names:
  return tuple([str(key_of(entry)) for entry in key_path])


def flatten(
  tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> dict[Names, Any]:
  leaves = jax.tree.leaves_with_path(tree, is_leaf=is_leaf)
  return {names_of(path): leaf for path, leaf in leaves}


def flatten_specs(tree: Any) -> dict[Names, Any]:
  """Like `flatten`, for trees in which `None` is a leaf."""
  return flatten(tree, is_leaf=lambda x: x is None)


def map_with_names(fn: Callable[[Names, Any], Any], tree: Any) -> Any:
  return jax.tree.map_with_path(lambda path, x: fn(names_of(path), x), tree)


def find_prefix(table: Mapping[Names, Any], names: Names) -> Names | None:
  """The key of `table` that `names` equals or lies under, if there is one."""
  for end in range(len(names), -1, -1):
    if names[:end] in table:
      return names[:end]
  return None


def conform(grads: Any, params: Any) -> Any:
  """Puts `grads` into the containers of `params`, matching leaves by path."""
  if jax.tree.structure(grads) == jax.tree.structure(params):
    return grads
  have, want = flatten(grads), flatten(params)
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
  return tuple(getattr(leaf, 'shape', ()))


def is_array(leaf: Any) -> bool:
  """Whether `leaf` is an array, real or abstract."""
  return hasattr(leaf, 'shape') and hasattr(leaf, 'dtype')


def is_key(leaf: Any) -> bool:
  """Whether `leaf` is a typed PRNG key, real or abstract."""
  return is_array(leaf) and jax.dtypes.issubdtype(
    leaf.dtype, jax.dtypes.prng_key
  )


def listing(items: Iterable[str]) -> str:
  return ', '.join(items) or 'none'
