"""Describes the leaves of a checkpoint, and casts and nests their values."""

from collections.abc import Collection, Mapping, Sequence
import contextlib
import dataclasses
import functools
import itertools
import math
import re
from typing import Any

from flax import core
import jax
import jax.numpy as jnp
import numpy as np

from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors

MAX_LEAF_BYTES = 64 << 40
PYTHON_TYPES = (bool, int, float, complex, str, bytes)

# The roles of leaves. Checkpoints store these words.
PARAMETER = 'parameter'
SLOT = 'slot'  # Part of an optimizer's state.
MUTABLE = 'mutable'  # Part of the model that is not trained by gradients.
RANDOM = 'random'  # The key or the counter of a random stream.
CACHE = 'cache'  # Written by a call of the model, such as a decoding cache.
EXTRA = 'extra'
STEP = 'step'

Keys = tuple[_serialization.Key, ...]

ARRAY_KINDS = ('array', 'numpy', 'numpy_scalar', 'key')
_DTYPE_NAME = re.compile(r'[<>|=]?[A-Za-z]\w{0,40}')
_CONTAINERS = ('dict', 'FrozenDict', 'list', 'tuple')


@dataclasses.dataclass(frozen=True, slots=True)
class Leaf:
  """One entry of a checkpoint or of a target.

  Attributes:
    keys: The keys that lead to it.
    containers: The name of the type that holds each of those keys.
    kind: `array`, `numpy`, `numpy_scalar`, `key` or `python` for values;
      `none`, `unused`, `empty_mapping` or `empty` for those that hold nothing.
    shape: The shape.
    dtype: The dtype; for a PRNG key, JAX's key type.
    axes: The logical axis names, if it had any.
    value: A Python leaf's value, a key's implementation, or the name of an
      empty container's type.
    weak: Whether JAX typed it weakly.
    role: Its role in a state, such as `parameter` or `slot`, if that is known.
    owner: The path of the parameter to which a slot or an extra belongs.
  """

  keys: Keys
  containers: tuple[str, ...]
  kind: str
  shape: tuple[int, ...] = ()
  dtype: Any = None
  axes: tuple[Any, ...] | None = None
  value: Any = None
  weak: bool = False
  role: str | None = None
  owner: str | None = None

  @property
  def is_array(self) -> bool:
    return self.kind in ARRAY_KINDS

  @property
  def is_value(self) -> bool:
    return self.kind in ARRAY_KINDS or self.kind == 'python'

  @property
  def data_shape(self) -> tuple[int, ...]:
    """The shape of the stored data. A PRNG key is stored as a few integers."""
    return self.shape + (_key_shape(self.dtype) if self.kind == 'key' else ())

  @property
  def data_dtype(self) -> np.dtype:
    return np.dtype(np.uint32) if self.kind == 'key' else self.dtype

  @property
  def nbytes(self) -> int:
    if not self.is_array:
      return 0
    return math.prod(self.data_shape) * self.data_dtype.itemsize

  @property
  def type_name(self) -> str:
    if self.kind == 'python':
      return type(self.value).__name__
    return str(self.dtype)


@functools.cache
def _key_shape(dtype: Any) -> tuple[int, ...]:
  """Returns the shape of the integers that make up one key of this type."""
  key = jax.ShapeDtypeStruct((), dtype)
  return jax.eval_shape(jax.random.key_data, key).shape


@functools.cache
def is_number(dtype: np.dtype) -> bool:
  return jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_


@functools.cache
def is_float(dtype: Any) -> bool:
  return jnp.issubdtype(dtype, jnp.floating)


def python_leaf(keys: Keys, containers: tuple[str, ...], value: Any) -> Leaf:
  """Returns the `Leaf` for a Python scalar, string or bytes."""
  dtype = np.dtype(type(value))
  return Leaf(keys, containers, 'python', (), dtype, None, value)


def named_dtype(name: Any) -> np.dtype:
  """Returns the dtype that a file names, or raises a `TypeError`.

  NumPy would also accept lists and expressions, which it evaluates.
  """
  if not (isinstance(name, str) and _DTYPE_NAME.fullmatch(name)):
    raise TypeError(f'{name!r:.40} is not the name of a dtype')
  return np.dtype(name)


def array_leaf(
  keys: Keys, containers: tuple[str, ...], shape: Any, dtype: Any, file: Any
) -> Leaf:
  """Returns a `Leaf` for the shape and dtype in a file's header.

  It raises `DamagedError` if they are invalid or over the limits, so that no
  memory is allocated for them.
  """
  shape = tuple(shape)
  dtype = dtype if isinstance(dtype, np.dtype) else named_dtype(dtype)
  sized = all(type(n) is int and 0 <= n <= MAX_LEAF_BYTES for n in shape)
  if not sized or len(shape) > 32 or not is_number(dtype):
    problem = 'which no array of numbers has'
  elif math.prod(filter(None, shape)) * dtype.itemsize > MAX_LEAF_BYTES:
    problem = 'which is over the limit of 64 TiB for one array'
  else:
    return Leaf(keys, containers, 'array', shape, dtype.newbyteorder('='))
  raise _errors.DamagedError(
    f'{file} gives `{_serialization.path_of(keys)}` the shape {shape!r:.80} '
    f'and the dtype {dtype}, {problem}. The file is damaged.'
  )


def describe(path: str, entry: _serialization.Entry) -> Leaf:
  """Returns the `Leaf` for a value, or raises if it cannot be saved."""
  keys, containers, x, is_empty = entry
  if is_empty:
    kind = 'empty_mapping' if isinstance(x, Mapping) else 'empty'
    return Leaf(keys, containers, kind, value=type(x).__name__)
  if x is None or x is _serialization.UNUSED:
    return Leaf(keys, containers, 'none' if x is None else 'unused')
  if isinstance(x, jax.Array | jax.ShapeDtypeStruct):
    dtype = x.dtype
    if not isinstance(dtype, np.dtype) and _trees.is_key(x):
      impl = str(jax.random.key_impl(x)) if isinstance(x, jax.Array) else None
      return Leaf(keys, containers, 'key', x.shape, dtype, None, impl)
    weak = getattr(x, 'weak_type', False)
    return Leaf(keys, containers, 'array', x.shape, dtype, weak=weak)
  if type(x) in PYTHON_TYPES:
    return python_leaf(keys, containers, x)
  plain = isinstance(x, np.ndarray | np.generic) and not np.ma.isMaskedArray(x)
  if plain and is_number(x.dtype) and x.dtype.kind != 'm':
    kind = 'numpy' if isinstance(x, np.ndarray) else 'numpy_scalar'
    return Leaf(keys, containers, kind, x.shape, x.dtype.newbyteorder('='))
  what = type(x).__name__ + (f' of {x.dtype}' if plain else '')
  raise _errors.CheckpointError(
    f'`{path}` is a {what}, which a checkpoint cannot hold. Use arrays of '
    'numbers, Python scalars or strings; register the type as a pytree or with '
    "`flax.serialization`; or mark its field `metadata={'serialize': False}`."
  )


def as_bytes(array: np.ndarray) -> np.ndarray:
  """Returns an array's data as flat `uint8`, copying it only if needed."""
  return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def empty_value(leaf: Leaf) -> Any:
  """Returns the `None`, `UNUSED` or empty container that a leaf stands for."""
  if leaf.kind in ('none', 'unused'):
    return None if leaf.kind == 'none' else _serialization.UNUSED
  types: Any = {'FrozenDict': core.FrozenDict, 'list': list, 'tuple': tuple}
  return types.get(leaf.value, dict)()


def foreign_container(leaf: Leaf, depth: int) -> str | None:
  """Returns the name of the first custom container type in a leaf's path.

  It looks from `depth` down. Such a type can only be rebuilt from a target.
  """
  names = list(leaf.containers[depth:])
  if leaf.kind in ('empty', 'empty_mapping'):
    names.append(leaf.value)
  return next((name for name in names if name not in _CONTAINERS), None)


def nest(
  items: Sequence[tuple[Leaf, Any]], depth: int = 0, *, typed: bool = False
) -> Any:
  """Builds a state dict or, if `typed`, a tree of the stored containers."""
  if not items:
    return {}
  first, value = items[0]
  if len(first.keys) == depth:
    return value
  tree: dict[Any, Any] = {}
  groups: dict[Any, list[tuple[Leaf, Any]]] = {}
  for item in items:
    keys = item[0].keys
    key = keys[depth] if typed else str(keys[depth])
    tree[key] = item[1]
    if len(keys) > depth + 1:
      groups.setdefault(key, []).append(item)
  tree.update({k: nest(v, depth + 1, typed=typed) for k, v in groups.items()})
  if not typed:
    return tree
  container = first.containers[depth]
  if container in ('list', 'tuple') and set(tree) == set(range(len(tree))):
    children = [tree[i] for i in range(len(tree))]
    return children if container == 'list' else tuple(children)
  return core.FrozenDict(tree) if container == 'FrozenDict' else tree


def first_clash(all_keys: Collection[Keys]) -> tuple[str, ...] | None:
  """Returns the keys of an entry that has another below it, if there is one."""
  if len(set(map(len, all_keys))) < 2:
    return None
  ordered = sorted(tuple(map(str, keys)) for keys in all_keys)
  for keys, following in itertools.pairwise(ordered):
    if len(keys) < len(following) and following[: len(keys)] == keys:
      return keys
  return None


def names_of(path: str) -> _trees.Names:
  """Splits a path into its keys, which stay escaped."""
  return tuple(path.split('/')) if path else ()


def prefix_of(keys: Keys) -> str:
  """Returns the prefix that the paths of all leaves below `keys` share."""
  return f'{_serialization.path_of(keys)}/' if keys else ''


def is_under(path: str, root: str) -> bool:
  """Returns whether `path` is at or below `root`, a prefix from `prefix_of`."""
  return f'{path}/'.startswith(root)


def cast(path: str, array: np.ndarray, dtype: Any) -> np.ndarray:
  """Casts an array, and raises if a value does not fit in the new dtype."""
  if array.dtype == dtype:
    return array
  with np.errstate(all='ignore'):
    result = array.astype(dtype)
    fits = _always_fits(array.dtype, result.dtype) or _fits(array, result)
  if not fits:
    raise _errors.CheckpointError(
      f'`{path}` holds values that do not fit in {np.dtype(dtype)}. Use a '
      'dtype with a larger range.'
    )
  return result


@functools.cache
def _always_fits(old: np.dtype, new: np.dtype) -> bool:
  """Returns whether `new` can hold every value of the float dtype `old`."""
  wide = new in (np.float32, np.float64)
  return wide and is_float(old) and old.itemsize < new.itemsize


def _fits(array: np.ndarray, result: np.ndarray) -> bool:
  """Returns whether casting `array` to `result` at most rounded its values."""
  if not is_float(result.dtype) and result.dtype.kind != 'c':
    return result.tolist() == array.tolist()
  if not np.isfinite(np.array(np.inf).astype(result.dtype)):
    lost = ~np.isfinite(result)
    if not lost.any():
      return True
    # Some types of 8 bits turn an infinity into a NaN.
    old, new = array[lost].astype(complex), result[lost].astype(complex)
    return np.array_equal(old, new, equal_nan=True)
  # A type with neither infinity nor NaN clips what is too large.
  info = jnp.finfo(result.dtype)
  limit = float(info.max) * (1 + float(info.eps) / 4)
  return bool((np.abs(array.astype(np.float64)) <= limit).all())


def float_type(dtype: jax.typing.DTypeLike | None) -> np.dtype | None:
  """Returns a user's `dtype` argument as a float dtype or `None`, or raises."""
  if dtype is None:
    return None
  with contextlib.suppress(TypeError):
    if is_float(found := np.dtype(dtype)):
      return found
  raise _errors.CheckpointError(
    f"`dtype` is {dtype!r}. Give a type of floats, such as 'bfloat16'."
  )
