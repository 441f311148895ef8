"""The arrays of `lazy_parameters=True`, which are read only on demand."""

import asyncio
from collections.abc import Callable, Sequence
import inspect
from typing import Any

from etils import epath
import jax
import numpy as np

from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate._tree import _types
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _versions
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._restore import _place
from trainstate.checkpoints._storage import _hosts


class LazyArray:
  """An array of which only the shape and the dtype have been read.

  The leaves that `lazy_parameters=True` gives are of this class, which also has
  T5X's names `LazyAwaitableArray` and `LazyThreadPoolArray`.

  Args:
    shape: The array's shape.
    dtype: Its dtype.
    get_fn: Returns the array, or an awaitable for it.

  Examples:
    >>> import numpy as np
    >>> from trainstate import checkpoints
    >>> lazy = checkpoints.LazyArray((2,), np.float64, lambda: np.ones(2))
    >>> lazy.astype('int32').get()
    array([1, 1], dtype=int32)
  """

  def __init__(
    self,
    shape: Sequence[int],
    dtype: jax.typing.DTypeLike,
    get_fn: Callable[[], Any],
  ):
    if not jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
      dtype = np.dtype(dtype)
    self.shape, self.dtype, self._get = tuple(shape), dtype, get_fn

  @property
  def ndim(self) -> int:
    """The number of dimensions."""
    return len(self.shape)

  def get(self) -> np.ndarray:
    """Returns all of the array, which it reads onto this host at each call."""

    async def awaited(pending: Any) -> Any:
      return await pending

    value = self._get()
    return asyncio.run(awaited(value)) if inspect.isawaitable(value) else value

  async def get_async(self) -> np.ndarray:
    """Returns the result of `get`, which it calls on another thread."""
    return await asyncio.to_thread(self.get)

  def astype(self, dtype: jax.typing.DTypeLike) -> 'LazyArray':
    """Casts the array, once it is read.

    Args:
      dtype: The new type.

    Returns:
      Another lazy array.
    """
    return LazyArray(self.shape, dtype, lambda: np.asarray(self).astype(dtype))

  def __array__(self, dtype: Any = None, copy: object = None) -> np.ndarray:
    return np.asarray(self.get(), dtype)

  def __int__(self) -> int:
    return int(self.get())

  def __repr__(self) -> str:
    return f'LazyArray(shape={self.shape}, dtype={self.dtype})'


def wrap(value: Any) -> Any:
  """Wraps a number or an array that is already in memory in a `LazyArray`."""
  if isinstance(value, int | float | complex):
    return LazyArray((), np.dtype(type(value)), lambda: value)
  if _trees.is_array(value) and not isinstance(value, LazyArray):
    return LazyArray(value.shape, value.dtype, lambda: value)
  return value


def _read_checked(source: _source.Source, read: Callable[[], Any]) -> Any:
  """Calls `read`, and raises if the checkpoint was pruned or replaced since."""
  with (
    _versions.damage_confirmed(source.path, source.watched),
    _errors.translated('read', source.path),
  ):
    value = read()
  _versions.confirm_reads(source)
  return value


def state_dict(source: _source.Source) -> _types.PyTree:
  """Returns the contents of a checkpoint as nested dicts of lazy arrays."""

  def value(path: str, leaf: _leaves.Leaf) -> Any:
    if leaf.is_array:
      return LazyArray(
        leaf.data_shape,
        leaf.data_dtype,
        lambda: _place.owned(_read_checked(source, lambda: source.read(path))),
      )
    if leaf.kind.startswith('empty'):
      return {}
    return wrap(leaf.value) if leaf.is_value else _leaves.empty_value(leaf)

  return _leaves.nest([(x, value(p, x)) for p, x in source.entries.items()])


class TreeSource(_source.Source):
  """Lets a restore read from a state dict, whose arrays may be lazy."""

  def __init__(self, path: epath.Path, tree: _types.PyTree):
    super().__init__(path)
    self._values = {}
    for name, entry in _serialization.FlatTree(tree).entries.items():
      value = like = entry.value
      if isinstance(value, LazyArray) and value.shape:
        like = np.broadcast_to(np.zeros((), value.dtype), value.shape)
      elif isinstance(value, LazyArray):
        like = value.get()  # A Python number may restore into any dtype.
      self._values[name] = value
      self.entries[name] = _leaves.describe(name, entry._replace(value=like))

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    value = self._values[path]
    data = jax.random.key_data(value) if _trees.is_key(value) else value
    return np.asarray(data)[region]


def deferred(
  source: _source.Source, feed: _feeds.Feed, wanted: _leaves.Leaf, like: Any
) -> Any:
  """Returns a `LazyArray` for an array leaf, and reads any other leaf now."""

  def read() -> Any:
    jobs = {'': _place.Job(feed, wanted, like)}
    alone = _hosts.Group('', joint=False)
    return _read_checked(source, lambda: _place.run(source, jobs, alone)[''])

  leaf = wanted if 'key' in (wanted.kind, feed.leaf.kind) else feed.leaf
  return LazyArray(leaf.shape, leaf.dtype, read) if wanted.is_array else read()
