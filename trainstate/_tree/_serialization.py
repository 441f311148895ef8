"""Takes any tree apart by key, and puts it together again.

`split` takes one level of any container apart. State dicts and checkpoints are
both made by calling it recursively.
"""

from collections.abc import Callable, Mapping
import copy
import dataclasses
import enum
from typing import Any, NamedTuple

from flax import core
from flax import serialization
import jax
import numpy as np

from trainstate._tree import _static
from trainstate._tree import _trees

MAX_DEPTH = 100

Key = str | int


class _Unused(enum.Enum):
  UNUSED = 'UNUSED'

  def __repr__(self) -> str:
    return 'trainstate.UNUSED'


jax.tree_util.register_static(_Unused)

#: Stands in a restore target for a part that should not be read.
UNUSED = _Unused.UNUSED

# The key of a wrapper's only child. It adds nothing to the child's path.
INSIDE = object()

_LEAVES = (np.ndarray, jax.Array, jax.ShapeDtypeStruct, type(None), _Unused)


class Node(NamedTuple):
  """One level of a container: its children, and a function to rebuild it."""

  children: Mapping[Any, Any]
  rebuild: Callable[[dict[Any, Any]], Any]


class Library(NamedTuple):
  """How to take apart the objects of a library that are not plain pytrees.

  Attributes:
    split: Returns one level of an object, or `None` if it is not the library's.
    keeps_identity: Returns whether an object that a tree holds twice has to be
      rebuilt as one object.
  """

  split: Callable[[Any], Node | None]
  keeps_identity: Callable[[Any], bool]


_LIBRARIES: list[Library] = []


def register(library: Library) -> None:
  """Makes `split` ask `library` before it treats an object as a pytree."""
  _LIBRARIES.append(library)


def is_state(x: Any) -> bool:
  """Returns whether `x` has T5X's `state_dict` and `restore_state` methods."""
  cls = type(x)
  return hasattr(cls, 'state_dict') and hasattr(cls, 'restore_state')


def split(x: Any) -> Node | None:
  """Returns a container's children and how to rebuild it; `None` for a leaf."""
  cls = type(x)
  if cls is dict:
    return Node(x, dict)
  if isinstance(x, _LEAVES):
    return None
  if cls is core.FrozenDict:
    return Node(dict(x.items()), core.FrozenDict)
  if cls in (list, tuple):
    return Node(dict(enumerate(x)), lambda new: cls(new.values()))
  if _has_own_handler(cls):
    return _split_by_handler(x)
  if hasattr(cls, '_split_for_checkpoint'):
    return x._split_for_checkpoint()
  if is_state(x):
    return Node(x.state_dict(), x.restore_state)
  for library in _LIBRARIES:
    if (node := library.split(x)) is not None:
      return node
  node = split_object(x)
  if node is None and _static.is_function(x):  # It has nothing to store.
    return Node({}, lambda _: x)
  return node


def _has_own_handler(cls: type) -> bool:
  """Returns whether a user registered Flax serialization handlers for `cls`."""
  # Flax has no public way to tell a handler that someone wrote from those that
  # it and we generate, which lose container types and `serialize: False`.
  handlers = serialization._STATE_DICT_REGISTRY.get(cls)
  generated = ('flax.struct', 'trainstate._state._base')
  return (
    handlers is not None
    and getattr(handlers[0], '__module__', None) not in generated
  )


def _split_by_handler(x: Any) -> Node:
  """Takes `x` apart with the handlers that are registered with Flax."""
  to_state, from_state = serialization._STATE_DICT_REGISTRY[type(x)]
  return Node({INSIDE: to_state(x)}, lambda new: from_state(x, new[INSIDE]))


def split_object(x: Any) -> Node | None:
  """Returns the children of a pytree node or dataclass, and how to rebuild it.

  Fields that are not to be stored are left out. The result is `None` for any
  other kind of object.
  """
  is_dataclass = dataclasses.is_dataclass(x) and not isinstance(x, type)
  fields = dataclasses.fields(x) if is_dataclass else ()
  skipped = {f.name for f in fields if not is_stored_field(f)}
  pairs, treedef = jax.tree.flatten_with_path(x, is_leaf=lambda y: y is not x)
  if not pairs or pairs[0][0]:
    every = {_trees.key_of(path[0]): child for path, child in pairs}
    if len(every) < len(pairs):
      every = dict(enumerate(child for _, child in pairs))
    return Node(
      {key: child for key, child in every.items() if key not in skipped},
      lambda new: treedef.unflatten({**every, **new}.values()),
    )
  if not is_dataclass:
    return None

  def rebuild(new: dict[str, Any]) -> Any:
    result = copy.copy(x)
    for name, value in new.items():
      object.__setattr__(result, name, value)
    return result

  stored = [f.name for f in fields if f.name not in skipped]
  return Node({name: getattr(x, name) for name in stored}, rebuild)


def is_static_field(field: dataclasses.Field) -> bool:
  """Returns whether Flax, JAX or Equinox treats a dataclass field as static."""
  metadata = field.metadata
  return not metadata.get('pytree_node', True) or metadata.get('static', False)


def is_stored_field(field: dataclasses.Field) -> bool:
  """Returns whether a dataclass field is saved in checkpoints."""
  return field.metadata.get('serialize', True) and not is_static_field(field)


def escape(key: Key) -> str:
  """Converts a key to a part of a path, by percent-encoding '/' and '%'."""
  return str(key).replace('%', '%25').replace('/', '%2F')


def unescape(name: str) -> str:
  """Converts a part of a path back to the key, by decoding '/' and '%'."""
  return name.replace('%2F', '/').replace('%25', '%')


def path_of(keys: tuple[Key, ...]) -> str:
  """Joins keys into a path with '/' between them, after escaping each."""
  return '/'.join([escape(key) for key in keys])


class Entry(NamedTuple):
  """A leaf or an empty container, with the keys and types on its path."""

  keys: tuple[Key, ...]
  containers: tuple[str, ...]
  value: Any
  is_empty: bool


class FlatTree:
  """A tree flattened by path, which can be rebuilt with other values.

  Attributes:
    entries: The leaves and empty containers.
    nodes: The containers; where wrappers share a path, the outermost.
  """

  def __init__(self, tree: Any):
    self.entries: dict[str, Entry] = {}
    self.nodes: dict[tuple[Key, ...], Any] = {}
    # An NNX object that the tree holds twice is rebuilt as one, and stays tied.
    self._shared: dict[int, Any] = {}
    # For each such object, the positions of its entries at each of its paths.
    self._places: dict[int, list[slice]] = {}
    self._shape = self._walk(tree, (), (), '', 0)

  def rebuild(self, values: Mapping[str, Any]) -> Any:
    """Returns the tree with new values at the paths that `values` has."""
    return self._build(self._shape, self._with_ties(values), {})

  def _with_ties(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns `values` with each tied variable's value under its first path.

    The variable is built at that path, whichever of its paths was given.
    """
    tied = [places for places in self._places.values() if len(places) > 1]
    if not tied:
      return values
    result, paths = dict(values), list(self.entries)
    for places in tied:
      for group in zip(*(paths[place] for place in places)):
        if given := {path: values[path] for path in group if path in values}:
          result[group[0]] = tied_value(given)
    return result

  def _build(
    self, shape: Any, values: Mapping[str, Any], built: dict[int, Any]
  ) -> Any:
    """Rebuilds a subtree from `values`, and each shared object only once."""
    if isinstance(shape, str):
      return values.get(shape, self.entries[shape].value)
    children = shape.children.items()
    node = shape.rebuild(
      {k: self._build(v, values, built) for k, v in children}
    )
    shared = self._shared.get(id(shape))
    return node if shared is None else built.setdefault(id(shared), node)

  def _walk(
    self,
    x: Any,
    keys: tuple[Key, ...],
    containers: tuple[str, ...],
    path: str,
    depth: int,
  ) -> str | Node:
    """Records the entries and containers in `x`, and returns its structure.

    The structure of an entry is its path. That of a container is a `Node` that
    holds the structures of its children.
    """
    if depth > MAX_DEPTH:
      raise ValueError(
        f'`{path[:80]}...` is nested more than {MAX_DEPTH} deep. Does the tree '
        'contain itself?'
      )
    node = split(x)
    if node is None or not node.children:
      if path in self.entries:
        raise ValueError(
          f'Two keys share the path `{path}`, as 1 and "1" do. Rename one.'
        )
      self.entries[path] = Entry(keys, containers, x, node is not None)
      return path
    outermost = self.nodes.setdefault(keys, x)
    inner = (*containers, type(outermost).__name__)
    shapes, start = {}, len(self.entries)
    for key, child in node.children.items():
      if key is INSIDE:
        shapes[key] = self._walk(child, keys, containers, path, depth + 1)
        continue
      plain = _plain_key(key, path)
      below = f'{path}/{escape(plain)}' if keys else escape(plain)
      shapes[key] = self._walk(child, (*keys, plain), inner, below, depth + 1)
    shape = Node(shapes, node.rebuild)
    if type(x) is not dict and any(it.keeps_identity(x) for it in _LIBRARIES):
      self._shared[id(shape)] = x
      self._places.setdefault(id(x), []).append(slice(start, len(self.entries)))
    return shape


def tied_value(given: Mapping[str, Any]) -> Any:
  """Returns the one value of a tied variable, given a value for each path.

  Raises a `ValueError` if the values are known to differ.
  """
  (first, value), *others = given.items()
  for path, other in others:
    traced = any(isinstance(x, jax.core.Tracer) for x in (value, other))
    known = _trees.has_value(value) and _trees.has_value(other) and not traced
    if known and not _trees.same_values(value, other):
      raise ValueError(
        f'`{first}` and `{path}` are one tied variable, but are given '
        'different values. Untie the model, or leave one of them out: in a '
        'restore, map it to None in `assignment_map`.'
      )
  return value


def _plain_key(key: Any, path: str) -> Key:
  """Converts a container's key to a plain `str` or `int`, or raises."""
  if isinstance(key, str):
    return str.__str__(key)
  if isinstance(key, int | np.integer) and not isinstance(key, bool):
    return int(key)
  if type(key) is tuple and all(type(part) in (str, int) for part in key):
    return str(key)  # As `nnx.SpectralNorm` keys its statistics.
  raise ValueError(
    f'The key {key!r} in `{path or "the top level"}` is a '
    f'{type(key).__name__}. Use strings or integers as keys.'
  )
