"""Selects some of the parameters, by a regex or a Flax traversal."""

from collections.abc import Callable
import functools
import re
from typing import Any, TypeAlias

from flax import traverse_util
import jax

from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate._tree._types import PyTree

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
  """The paths that a regex, a traversal or a set of paths picks."""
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


def extra_args_for(extra: Any, params: Any, paths: Paths) -> Any:
  """Restates a line search's arguments in terms of one member's parameters."""
  extra = dict(extra)
  if 'grad' in extra:
    extra['grad'] = subtree(_trees.flatten(extra['grad']), paths)

  def narrowed(fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn)  # optax reads the signature, to pass on arguments.
    def of_own(own: PyTree, *args: Any, **kwargs: Any) -> Any:
      every = _trees.map_with_names(_trees.flatten(own).get, params)
      return fn(every, *args, **kwargs)

    return of_own

  for name in extra.keys() & {'value_fn', 'obj_fn'}:
    extra[name] = extra[name] and narrowed(extra[name])
  return extra
