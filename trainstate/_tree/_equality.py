"""Decides when static data, such as functions, may share a compilation.

jit reuses a compilation for static data that compares equal, so a wrong "equal"
computes with another model's settings. Values are therefore compared through a
description of all that can affect a trace:

- Numbers, strings, arrays, containers and dataclasses are described by their
  contents, and other objects by their own `==` if their class defines one.
- A function is described by its code and by the values that it captures. If it
  reads a global variable, a mutable object or an array, it equals only itself.
- A mutable object's description includes its present contents, so that a
  config that was changed in place no longer matches what it was.
"""

import collections
from collections.abc import Collection, Iterator, Mapping
import dataclasses
import enum
import functools
import itertools
import types
from typing import Any

import jax
import numpy as np
import xxhash

from trainstate._tree import _reflection
from trainstate._tree import _trees

_IMPURE_BUILTINS = ('__import__', 'eval', 'exec', 'globals', 'input', 'open')
# The parts of NumPy that read a file or a global random generator.
_IMPURE_NUMPY = ('fromfile', 'genfromtxt', 'load', 'loadtxt', 'random')
_ATOMS = (type(None), bool, int, str, bytes)
# A function may reach a whole program's objects. Inspection stops at these.
_MAX_OBJECTS, _MAX_DEPTH = 500, 60


class ByValue:
  """A base class for static data that is compared by its settings.

  Two objects are equal if they have the same class and `_identity` returns the
  same settings for both.
  """

  _last_record: '_Record | None' = None

  @property
  def _record(self) -> '_Record | None':
    """Returns what `_remember_settings` recorded for this object, or `None`."""
    record = self._last_record  # A copy inherits that of its original.
    return record if record and record.owner == id(self) else None

  def _identity(self) -> Any:
    """Returns the settings to compare."""
    raise NotImplementedError

  def _origin(self) -> Any:
    """Returns what is compared by identity if the settings cannot be read."""
    return self

  def _remember_settings(self) -> None:
    """Records the settings, and what their functions read, as they are used.

    If any of that changes later, a compilation may hold the old values. From
    then on this object equals only itself.
    """
    self._last_record = _Record(self._description(), id(self))

  def _description(self) -> Any:
    """Returns a comparable description of the object's current settings.

    If they have changed since they were recorded, the description equals only
    that of this very object.
    """
    describer = _Describer()
    now = type(self), describer.describe(self._identity())
    if describer.is_incomplete:
      now = type(self), (now, _Same(self._origin()))
    changed = self._record is not None and self._record.description != now
    return _Same(self) if changed else now

  def __eq__(self, other: object) -> bool:
    if self is other:
      return True
    if not isinstance(other, ByValue):
      return NotImplemented
    # jit compares with each state that it has seen, so this has to be quick.
    ours, theirs = self._record, other._record
    if ours and theirs and ours.description != theirs.description:
      return False
    return self._description() == other._description()

  def __hash__(self) -> int:
    return hash(type(self))


class Frozen(ByValue):
  """Static data that never changes, so the result of a comparison is cached.

  Functions whose inputs cannot all be read are compared by identity, as JAX
  itself compares them.
  """

  def _origin(self) -> None:
    return None

  def __eq__(self, other: object) -> bool:
    if not isinstance(other, Frozen):
      return NotImplemented
    ours, theirs = self._recorded(), other._recorded()
    if ours.group != theirs.group:
      if not super().__eq__(other):
        return False
      ours.group = theirs.group = min(ours.group, theirs.group)
    return True

  __hash__ = ByValue.__hash__

  def _recorded(self) -> '_Record':
    """Returns the record of the settings, and makes it if there is none."""
    if self._record is None:  # It was copied or unpickled.
      self._remember_settings()
    assert self._last_record is not None
    return self._last_record


class _Record:
  """The description of an object's settings at the time when it was used.

  Records that have been found equal get the same `group` number, so that they
  need not be compared again.
  """

  _numbers = itertools.count()

  def __init__(self, description: Any, owner: int):
    self.description, self.owner = description, owner
    self.group = next(self._numbers)

  def __reduce__(self) -> tuple[Any, ...]:
    return type(None), ()  # Identities mean nothing in another process.


class _Same:
  """A wrapper that compares a JAX array by value, and all else by identity."""

  def __init__(self, value: Any):
    self.value = value

  def __eq__(self, other: object) -> bool:
    if not isinstance(other, _Same):
      return False
    a, b = self.value, other.value
    if a is b or not (_is_readable(a) and _is_readable(b)):
      return a is b
    return jax.typeof(a) == jax.typeof(b) and _trees.same_values(a, b)


def _is_readable(x: Any) -> bool:
  """Returns whether `x` is a JAX array whose values this process can read."""
  if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
    return False
  return not x.is_deleted() and x.is_fully_addressable


class _Describer:
  """Turns a value into nested tuples that `==` can compare.

  Attributes:
    is_incomplete: Whether the value reaches something that cannot be read, such
      as a file, the environment or a module of the user's.
  """

  def __init__(self) -> None:
    self.is_incomplete = False
    self._mutables = 0  # The number of mutable values seen so far.
    self._objects = 0
    self._in_function = False
    self._ancestors: list[int] = []

  def describe(self, x: Any) -> Any:
    """Returns a description of `x`, which equals that of an equal value."""
    cls = type(x)
    if cls in _ATOMS:
      return cls, x
    if cls in (float, complex):
      return cls, repr(x)  # Tells 0.0 from -0.0, and lets NaN equal itself.
    if id(x) in self._ancestors:
      return self._ancestors.index(id(x))
    if len(self._ancestors) > _MAX_DEPTH:
      return self._unreadable(x)
    self._ancestors.append(id(x))
    description = self._contents(x)
    self._ancestors.pop()
    return cls, description

  def _contents(self, x: Any) -> Any:
    """Describes what an object holds, in the way that suits its type."""
    if (items := self._items(x)) is not None:
      if not isinstance(x, tuple):
        self._mutables += 1
      return items, self._subclass(x)
    if isinstance(x, type):
      return self._class(x) if self._in_function else _Same(x)
    if isinstance(x, ByValue):
      return x._description()
    options = getattr(type(x), '__dataclass_params__', None)
    if options is not None and options.eq:
      if not options.frozen:
        self._mutables += 1
      fields = {f.name: f.compare for f in dataclasses.fields(x)}
      values = [getattr(x, name, None) for name in fields if fields[name]]
      return list(map(self.describe, values)), self._subclass(x, fields)
    if _reflection.is_library_constant(x):
      return _Same(x)
    if isinstance(x, types.FunctionType | types.MethodType | functools.partial):
      return self._function(x)
    if isinstance(x, jax.Array):
      self._mutables += 1
      return _Same(x)
    if isinstance(x, np.ndarray) and not x.dtype.hasobject:
      self._mutables += 1
      return x.dtype, x.shape, xxhash.xxh3_128_digest(x.tobytes())
    return self._object(x)

  def _items(self, x: Any) -> Any:
    """Describes the items of a container. Returns `None` for anything else."""
    if isinstance(x, tuple | list | collections.deque):
      return [self.describe(item) for item in x]
    if isinstance(x, set):
      return frozenset(x)
    module = type(x).__module__
    is_mapping = isinstance(x, Mapping) and _reflection.is_library(module)
    if not (is_mapping or isinstance(x, dict)):
      return None
    items = {(type(k), k): self.describe(v) for k, v in x.items()}
    return [*items.items()] if isinstance(x, collections.OrderedDict) else items

  def _function(self, fn: Any) -> Any:
    """Describes a function by its code, defaults, closure and globals.

    If any of those can change, the description also holds the function's
    identity, so that it equals no other function.
    """
    before, outer = self._mutables, self._in_function
    self._in_function = True
    code = None
    if isinstance(fn, functools.partial):
      inputs = [fn.func, fn.args, *fn.keywords.items()]
    elif isinstance(fn, types.MethodType):
      inputs = [fn.__func__, fn.__self__]
    else:
      code = fn.__code__
      inputs = [fn.__defaults__, *(fn.__kwdefaults__ or {}).items()]
      inputs += [*_reflection.captured(fn), *vars(fn).items()]
    # `functools.wraps` copies `__module__`, so the globals are asked instead.
    trusted = code and _reflection.is_library(fn.__globals__.get('__name__'))
    read = list(self._globals(fn)) if code and not trusted else []
    description = code, read, [self.describe(x) for x in inputs]
    self._in_function = outer
    if trusted:  # optax keeps plain arguments in lists, dicts and arrays.
      self._mutables = before
    # Each access to a method makes a new object, so its identity is no use.
    proven = self._mutables == before or isinstance(fn, types.MethodType)
    return description if proven else (description, _Same(fn))

  def _globals(self, fn: types.FunctionType) -> Iterator[Any]:
    """Describes the global variables that a user's function reads."""
    self._objects += 1
    for name in _reflection.global_names(fn.__code__):
      root, _, attribute = name.partition('.')
      is_impure = name in _IMPURE_BUILTINS or (
        attribute in _IMPURE_NUMPY and fn.__globals__.get(root) is np
      )
      if is_impure or self._objects > _MAX_OBJECTS:
        yield self._unreadable(fn)
      elif name in fn.__globals__:
        value = fn.__globals__[name]
        if not (callable(value) or isinstance(value, types.ModuleType)):
          self._mutables += 1
        yield name, self.describe(value)

  def _class(self, cls: type) -> Any:
    """Describes a class, whose attributes a function may read as settings."""
    own = [c for c in cls.__mro__ if not _reflection.is_library(c.__module__)]
    if not own or issubclass(cls, enum.Enum):
      return _Same(cls)
    self._objects += 1
    if self._objects > _MAX_OBJECTS:
      return self._unreadable(cls)
    self._mutables += 1
    return _Same(cls), [
      self.describe(x) for base in own for x in _reflection.class_members(base)
    ]

  def _subclass(self, x: Any, fields: Collection[str] = ()) -> Any:
    """Describes what a user's subclass adds to a container or a dataclass.

    That is its attributes other than `fields`. If it is callable, or a function
    holds it, that is also its methods and properties, which may read anything.
    """
    if _reflection.is_library(type(x).__module__):
      return None
    before = self._mutables
    methods = self._class(type(x)) if callable(x) or self._in_function else None
    self._mutables = before
    return methods, {
      name: self.describe(value)
      for name, value in _reflection.attributes(x).items()
      # Linen gives each module an id, which is no setting.
      if name not in fields and not type(value).__module__.startswith('flax.')
    }

  def _object(self, x: Any) -> Any:
    """Describes any other object by its own `==`, or else by its attributes."""
    if isinstance(x, types.BuiltinMethodType):  # Such as `config.get`.
      return x.__name__, self.describe(x.__self__)
    declares_equality = type(x).__eq__ is not object.__eq__
    if declares_equality:
      try:
        return hash(x), x
      except TypeError:  # It can change, so its attributes are compared.
        pass
    self._objects += 1
    if isinstance(x, types.ModuleType) or self._objects > _MAX_OBJECTS:
      return self._unreadable(x)
    if not (attributes := _reflection.attributes(x)) and not hasattr(
      x, '__dict__'
    ):
      return self._unreadable(x)
    contents = self._class(type(x)), self.describe(attributes)
    # optax's objects, such as `MultiSteps`, only hold their arguments.
    by_value = declares_equality or type(x).__module__.startswith('optax.')
    return contents if by_value else (contents, _Same(x))

  def _unreadable(self, x: Any) -> _Same:
    """Notes that `x` cannot be inspected, and describes it by its identity."""
    self._mutables += 1
    self.is_incomplete = True
    return _Same(x)
