"""What a state keeps of an NNX module, so that it can give the module back."""

from collections.abc import Mapping
import dataclasses
import functools
import types
from typing import Any

from flax import core
import jax
import numpy as np

from trainstate._flax import _nnx
from trainstate._flax import _variables
from trainstate._tree._types import PyTree


class Graph:
  """A module without its values. It is static data of a state.

  jit compares static data on every call, so equal graphs come to share their
  definition, and are compared by identity from then on.
  """

  def __init__(self, module: Any):
    self._definition, flat = _nnx.imported().flatten(module)
    variables = list(flat)  # In the order in which `nnx.merge` takes a list.
    #: The collection of each variable, by its path.
    self.collections = {p: _nnx.collection_of(x) for p, x in variables}
    self._refs = {p for p, x in variables if _nnx.is_ref(_nnx.raw(x))}

  def build(self, collections: Mapping[str, PyTree]) -> Any:
    """A new module that holds these values."""
    from flax import nnx  # A pickled state may be the first to need it.

    plain, values = core.unfreeze(dict(collections)), []
    for path, collection in self.collections.items():
      value = _variables.value_at(plain, collection, path)
      needs_ref = path in self._refs and isinstance(value, jax.Array)
      values.append(jax.new_ref(value) if needs_ref else value)
    return nnx.merge(self._definition, values)

  def differs(self, module: Any) -> bool:
    """Whether a module has other variables than this one had."""
    return {
      path for path, _ in _nnx.variables(module)
    } != self.collections.keys()

  def without_new_intermediates(self, variables: Any) -> Any:
    """A module or an `nnx.State`, less what `sow` added to it in a call."""
    nnx = _nnx.imported()

    def is_new(path: _nnx.Path, x: Any) -> bool:
      return isinstance(x, nnx.Intermediate) and path not in self.collections

    if not any(is_new(*pair) for pair in _nnx.variables(variables)):
      return variables
    if _nnx.is_state(variables):
      return nnx.filter_state(variables, nnx.Not(is_new))
    variables = nnx.clone(variables)
    nnx.pop(variables, is_new)
    return variables

  def __eq__(self, other: object) -> bool:
    if not isinstance(other, Graph):
      return NotImplemented
    if self._definition is other._definition:
      return True
    if not _alike(self._definition, other._definition, set()):
      return False
    self._definition = other._definition
    return True

  def __hash__(self) -> int:
    return len(self.collections)

  def __repr__(self) -> str:
    return f'<module of {len(self.collections)} variables>'


def _alike(a: Any, b: Any, open_pairs: set[tuple[int, int]]) -> bool:
  """`==`, but functions with the same code and the same closure are equal.

  A module often keeps a lambda or an initializer, and each construction makes a
  new one. By `==`, a resumed state would then compile anew.
  """
  pair = (id(a), id(b))
  if a is b or pair in open_pairs:  # A function may be in its own closure.
    return True
  if type(a) is not type(b):
    return False
  left, right = _parts(a), _parts(b)
  if left is None or right is None:
    if isinstance(a, jax.core.Tracer):
      return False
    if isinstance(a, np.ndarray | jax.Array):
      return a.dtype == b.dtype and a.shape == b.shape and bool((a == b).all())
    return bool(a == b)
  inner = open_pairs | {pair}
  return len(left) == len(right) and all(
    _alike(x, y, inner) for x, y in zip(left, right)
  )


def _parts(x: Any) -> list[Any] | None:
  """What `x` is made of, or `None` if its own `==` decides."""
  if isinstance(x, types.FunctionType):
    closure = [cell.cell_contents for cell in x.__closure__ or ()]
    scope = id(x.__globals__)
    return [x.__code__, scope, x.__defaults__, x.__kwdefaults__, closure]
  if isinstance(x, functools.partial):
    return [x.func, x.args, x.keywords]
  if isinstance(x, list | tuple):
    return list(x)
  if isinstance(x, Mapping):
    return list(x.items())
  if dataclasses.is_dataclass(x) and not isinstance(x, type):
    return [getattr(x, f.name) for f in dataclasses.fields(x) if f.compare]
  return None
