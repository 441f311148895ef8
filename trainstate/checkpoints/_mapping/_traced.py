"""Runs a rule's function, which is written for NumPy, on a JAX array.

Given the array itself, the function could not call NumPy, and would compute
other bits: JAX promotes types differently, and XLA rewrites arithmetic.
"""

from collections.abc import Callable
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainstate.checkpoints._core import _leaves


def apply(
  function: Callable[[Any], Any], x: jax.Array, dtype: np.dtype
) -> jax.Array:
  """Returns `function(x)` in `dtype`, with the rounding of NumPy."""
  try:
    result = _unwrap(function(_Array(x)))
  except TypeError:  # A function that calls JAX needs a real JAX array.
    result = function(x)
  with jax.enable_x64(True):
    return jnp.asarray(result).astype(dtype)


class _Array(np.lib.mixins.NDArrayOperatorsMixin):
  """Wraps a JAX array so that NumPy's operators and functions work on it."""

  def __init__(self, array: jax.Array):
    self.array = array

  def __getattr__(self, name: str) -> Any:
    if name.startswith('__'):
      raise AttributeError(name)
    value = getattr(self.array, name)
    return functools.partial(_call, value) if callable(value) else value

  def __array__(self, *args: Any, **kwargs: Any) -> Any:
    raise TypeError('An array on a device cannot become a NumPy array.')

  def __array_function__(
    self, function: Any, types: Any, args: Any, kwargs: Any
  ) -> Any:
    return _call(getattr(jnp, function.__name__), *args, **kwargs)

  def __array_ufunc__(
    self, ufunc: Any, method: str, *args: Any, out: Any = None, **kwargs: Any
  ) -> Any:
    if method != '__call__' or kwargs or ufunc.nout != 1:
      return NotImplemented
    dtypes = ufunc.resolve_dtypes((*map(_numpy_type, args), None))
    with jax.enable_x64(True):
      # XLA would divide by a constant by multiplying with its reciprocal.
      operands = [
        jax.lax.optimization_barrier(
          jnp.broadcast_to(jnp.asarray(_unwrap(x), dtype), self.array.shape)
        )
        for x, dtype in zip(args, dtypes)
      ]
      result = rounded(getattr(jnp, ufunc.__name__)(*operands))
      if out is None:
        return _Array(result)
      out[0].array = rounded(result.astype(out[0].dtype))
      return out[0]


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> _Array:
  """Calls a JAX function on unwrapped arguments, and wraps its result."""
  args, kwargs = jax.tree.map(_unwrap, (args, kwargs))
  with jax.enable_x64(True):
    return _Array(rounded(function(*args, **kwargs)))


def _numpy_type(x: Any) -> Any:
  """Returns an operand's dtype, or its class if it is a Python number."""
  if type(x) in (int, float, complex):
    return type(x)
  return x.dtype if isinstance(x, _Array | jax.Array) else np.asarray(x).dtype


def _unwrap(x: Any) -> Any:
  return x.array if isinstance(x, _Array) else x


def rounded(x: jax.Array) -> jax.Array:
  """Returns `x`, and stops XLA from fusing away its rounding."""
  if _leaves.is_float(x.dtype):
    # On CPU, a barrier alone does not prevent a fused multiply-add.
    x = jnp.where(jnp.isnan(x), jnp.nan, x)
  return jax.lax.optimization_barrier(x)
