"""Finds the values that a function, a class or an object depends on."""

import collections
from collections.abc import Iterator
import dis
import enum
import functools
import itertools
import re
import sys
import threading
import types
from typing import Any

import numpy as np

# The functions of these packages depend on nothing but their arguments and what
# they capture, so the globals that they read need no inspection.
_LIBRARIES = re.compile(
  r'(abc|builtins|collections|functools|itertools|math|_?operator|typing|numpy'
  r'|ml_dtypes|einops|jax|jaxlib|chex|optax|flax|equinox|trainstate)(\.|$)'
)
# The special methods through which code reads a setting from an object.
_ACCESSORS = ('__call__', '__getattr__', '__getitem__')
# The descriptors of `__slots__` and of named tuples, which hold no values.
_FIELDS = (
  types.MemberDescriptorType,
  type(vars(collections.namedtuple('Tuple', 'field'))['field']),
)


@functools.cache
def is_library(module: str | None) -> bool:
  """Returns whether a module belongs to a package whose functions are pure."""
  return bool(_LIBRARIES.match(module or ''))


def is_library_constant(x: Any) -> bool:
  """Returns whether `x` is an enum, or a library's module or function."""
  if isinstance(x, types.ModuleType):
    return is_library(x.__name__)
  if isinstance(x, np.ufunc | enum.Enum):
    return True
  module: Any = getattr(x, '__module__', None) if callable(x) else None
  if not is_library(module):
    return False
  return getattr(sys.modules.get(module), getattr(x, '__name__', ''), None) is x


def attributes(x: Any) -> dict[str, Any]:
  """Returns what an object holds in its `__dict__` and its `__slots__`."""
  if isinstance(x, threading.local):  # It has no state to pickle.
    return dict(vars(x))
  state: Any = object.__getstate__(x)
  in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
  return {**(in_dict or {}), **in_slots}


def class_members(cls: type) -> Iterator[Any]:
  """Yields a class's own constants, methods and getters of properties."""
  for name, value in list(vars(cls).items()):
    is_internal = name.startswith(('__', '_abc_')) and name not in _ACCESSORS
    if not (is_internal or isinstance(value, _FIELDS)):
      yield getattr(value, 'fget', getattr(value, '__func__', value))


def captured(fn: types.FunctionType) -> Iterator[Any]:
  """Yields the values in a function's closure."""
  is_optax = fn.__globals__.get('__name__', '').startswith('optax.schedules')
  for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
    try:
      value = cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
      continue
    # optax's cosine schedule turns this integer into a float when it is called.
    is_steps = is_optax and name == 'decay_steps' and type(value) is int
    yield name, float(value) if is_steps else value


@functools.lru_cache(1024)
def global_names(code: types.CodeType) -> tuple[str, ...]:
  """Returns the names of the globals that code or its inner functions read.

  An attribute that is read from one of them is listed too, as in `np.load`.
  """
  names = []
  for instruction, after in itertools.pairwise(dis.get_instructions(code)):
    if instruction.opname in ('LOAD_GLOBAL', 'LOAD_NAME'):
      names.append(instruction.argval)
      if after.opname in ('LOAD_ATTR', 'LOAD_METHOD'):
        names.append(f'{instruction.argval}.{after.argval}')
    elif instruction.opname == 'IMPORT_NAME':
      names += [] if is_library(instruction.argval) else ['__import__']
  for constant in code.co_consts:
    if isinstance(constant, types.CodeType):
      names += global_names(constant)
  return tuple(dict.fromkeys(names))
