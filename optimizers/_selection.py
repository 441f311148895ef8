"""Divides parameters and their gradients among several optimizers."""

from collections.abc import Callable, Sequence
import functools
import re
from typing import Any, TypeAlias

from flax import traverse_util
import jax
import jax.numpy as jnp
import optax

from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _leaf_kinds

#: Maps the path of each selected parameter to its keys, which may be integers.
Paths: TypeAlias = dict[_trees.Names, tuple[Any, ...]]
Selector: TypeAlias = str | re.Pattern[str] | traverse_util.Traversal


def subtree(leaves: dict[_trees.Names, Any], paths: Paths) -> Any:
  """Returns the selected leaves in nested dicts."""
  if () in paths:
    return leaves[()]
  return traverse_util.unflatten_dict(
    {keys: leaves[names] for names, keys in paths.items()}
  )


def select(
  selector: Any, leaves: dict[_trees.Names, Any]
) -> list[_trees.Names]:
  """Returns the paths of the leaves that a regex, traversal or set selects."""
  if isinstance(selector, frozenset):
    return [path for path in leaves if path in selector]
  if isinstance(selector, str | re.Pattern):
    # A checkpoint spells a '/' inside a key as '%2F', and so may a regex.
    regex = re.compile(selector)
    escapes = '%2F' in regex.pattern or '%25' in regex.pattern
    return [
      path
      for path in leaves
      if regex.fullmatch(
        _serialization.path_of(path) if escapes else '/'.join(path)
      )
    ]
  # A traversal shows leaves but not their paths, so mark those that it visits.
  # It sees shapes alone, which are the same in every trace.
  stand_ins = {
    path: jax.ShapeDtypeStruct(x.shape, x.dtype) if _trees.is_array(x) else x
    for path, x in leaves.items()
  }
  mark = object()
  visited = selector.update(
    lambda x: jax.tree.map(lambda _: mark, x),
    subtree(stand_ins, {n: n for n in leaves}),
  )
  return [path for path, x in _trees.flatten(visited).items() if x is mark]


def divide(tree: PyTree, selectors: Sequence[Selector]) -> list[Paths]:
  """Returns the paths that each member of a `MultiOptimizer` selects.

  Raises:
    ValueError: If two members overlap, or one selects nothing.
  """
  pairs = jax.tree.leaves_with_path(tree)
  leaves = {_trees.names_of(path): x for path, x in pairs}
  keys = {
    _trees.names_of(path): tuple(map(_trees.key_of, path)) for path, _ in pairs
  }
  owner: dict[_trees.Names, int] = {}
  result = []
  for index, selector in enumerate(selectors):
    paths = select(selector, leaves)
    if not paths:
      raise ValueError(
        f'Member {index} of the MultiOptimizer, {selector!r}, matches no '
        'parameter. A regex has to match a whole path, such as '
        f'{"/".join(next(iter(leaves), ()))!r}.'
      )
    for path in paths:
      if owner.setdefault(path, index) != index:
        raise ValueError(
          f'Members {owner[path]} and {index} of the MultiOptimizer overlap: '
          f'both match `{"/".join(path)}`. Make one more specific.'
        )
    result.append({names: keys[names] for names in paths})
  return result


def extra_args_for(extra: Any, params: Any, paths: Paths) -> Any:
  """Adapts a line search's arguments to one member of a `MultiOptimizer`.

  `grad` is reduced to the member's parameters, and `value_fn` and `obj_fn` are
  wrapped to take only those.
  """
  extra = dict(extra)
  if 'grad' in extra:
    extra['grad'] = subtree(_trees.flatten(extra['grad']), paths)

  def for_member(fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn)  # optax reads the signature, to pass on arguments.
    def of_own(own: PyTree, *args: Any, **kwargs: Any) -> Any:
      every = _trees.map_with_names(_trees.flatten(own).get, params)
      return fn(every, *args, **kwargs)

    return of_own

  for name in extra.keys() & {'value_fn', 'obj_fn'}:
    extra[name] = extra[name] and for_member(extra[name])
  return extra


def clip_jointly(
  grads: dict[_trees.Names, Any], frozen: set[_trees.Names], limit: float
) -> dict[_trees.Names, Any]:
  """Scales the gradients down so that their global norm is at most `limit`.

  Those of frozen and of integer parameters are neither counted nor changed.
  """
  used = {
    names: jnp.asarray(x)
    for names, x in grads.items()
    if names not in frozen and not _leaf_kinds.is_integer(x)
  }
  # The squares of float16 or bfloat16 values would overflow or lose precision.
  norm = optax.tree.norm(
    [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in used.values()]
  )
  scale = limit / jnp.maximum(norm, limit)
  return grads | {n: (x * scale).astype(x.dtype) for n, x in used.items()}
