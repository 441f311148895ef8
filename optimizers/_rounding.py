"""Stochastic rounding of float32 to smaller floats, and to scaled int8."""

import functools
from typing import Any
import zlib

from flax import struct
import jax
import jax.numpy as jnp
import numpy as np

from trainstate.optimizers import _leaf_kinds

#: Slots of up to this many elements are never stored in lower precision.
SMALL = 4096
LEVELS = 127

_SHORT_ROW = 32
_U32 = np.uint32


def noise(step: jax.Array, path: str, shape: tuple[int, ...]) -> jax.Array:
  """Returns 32 random bits for each element of an array of this shape.

  The bits are a hash of the step, the path and the element's global index.

  Unlike `jax.random`, this depends on no flag, and it is a few operations that
  fuse with the update.
  """
  return _noise(step, _U32(zlib.crc32(path.encode())), shape)


@functools.partial(jax.jit, static_argnums=2)
def _noise(step: jax.Array, name: Any, shape: tuple[int, ...]) -> jax.Array:
  """Hashes the step, a path's checksum and each element's index to 32 bits."""
  offset = _mix(_mix(step.astype(_U32)) ^ name)
  index, stride = offset, 1
  for dim in reversed(range(len(shape))):
    index += jax.lax.broadcasted_iota(_U32, shape, dim) * _U32(stride % 2**32)
    stride *= shape[dim]
  # With the offset alone, all leaves and steps would shift one sequence.
  return _mix(index, _mix(offset + name))


def _mix(x: jax.Array, key: jax.Array | int = 0) -> jax.Array:
  """Scrambles 32-bit integers with MurmurHash3's finaliser and a key."""
  x = (x ^ (x >> 16)) * _U32(0x85EBCA6B)
  x = (x ^ (x >> 13) ^ key) * _U32(0xC2B2AE35)
  return x ^ (x >> 16)


def _uniform(bits: jax.Array) -> jax.Array:
  """Converts random 32-bit integers to uniform floats in [0, 1)."""
  return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


@functools.partial(jax.jit, static_argnums=1)
def to_float(x: jax.Array, dtype: Any, bits: jax.Array) -> jax.Array:
  """Rounds float32 values stochastically to `dtype`, using random `bits`.

  Each goes to one of its two neighbours in `dtype`, so that its mean is `x`.
  """
  info, float32 = jnp.finfo(dtype), jnp.finfo(jnp.float32)
  dropped = _U32((1 << (float32.nmant - info.nmant)) - 1)
  raw = jax.lax.bitcast_convert_type(x, _U32) + (bits & dropped)
  rounded = jax.lax.bitcast_convert_type(raw & ~dropped, jnp.float32)
  if info.minexp > float32.minexp:  # Its subnormals are evenly spaced.
    gap = float(info.smallest_subnormal)
    low = jnp.floor(x / gap)
    tiny = (low + (_uniform(bits) < x / gap - low)) * gap
    rounded = jnp.where(abs(x) < float(info.tiny), tiny, rounded)
  return jnp.where(abs(x) < float(info.max), rounded, x).astype(dtype)


class Int8(struct.PyTreeNode):
  """A float array in 8 bits: `sign(code) * scale * (code / 127) ** 4`.

  The fourth power spreads the codes over eight decades. Second moments need
  that: with evenly spaced codes the small ones vanish, and training diverges.

  Attributes:
    int8_codes: A code for each element.
    int8_scales: Each row's largest magnitude, with size 1 along `row_axis`.
  """

  int8_codes: Any
  int8_scales: Any


def row_axis(shape: tuple[int, ...]) -> int:
  """Returns the axis along which the elements of an int8 slot share a scale.

  That is the last axis with at least 32 elements, or else the longest.
  """
  long = [dim for dim, size in enumerate(shape) if size >= _SHORT_ROW]
  return long[-1] if long else shape.index(max(shape))


def _level(code: Any) -> Any:
  """Returns the fraction of a row's scale that an int8 code stands for.

  It has the code's sign, and is exactly 1 for the largest code.
  """
  x = code * np.float32(1 / LEVELS)
  return (x * abs(x)) * (x * x)


def from_int8(codes: Any, scales: Any) -> Any:
  """Dequantises int8 codes and their scales to float32, in NumPy or JAX."""
  return _level(codes.astype(np.float32)) * scales


def int8_codes(x: Any, scales: Any, uniform: Any, xp: Any = jnp) -> Any:
  """Quantises `x` to int8 codes for the given scales.

  `uniform`, in [0, 1), picks one of the two codes around each element, and `xp`
  is NumPy or `jax.numpy`.

  Only zero gets the code 0, since optimizers divide by their second moments.
  """
  ratio = abs(x) / xp.where(scales > 0, scales, 1)
  low = xp.floor(xp.sqrt(xp.sqrt(ratio)) * LEVELS)
  below, above = _level(low), _level(low + 1)
  code = low + (uniform * (above - below) < ratio - below)
  return (xp.sign(x) * xp.clip(code, 1, LEVELS)).astype(np.int8)


@jax.jit
def to_int8(x: jax.Array, bits: jax.Array | None = None) -> Int8:
  """Quantises a float32 array to int8 codes with a scale for each row.

  It rounds stochastically if it is given random `bits`, and else to nearest.
  """
  axis = row_axis(x.shape)
  if bits is None:
    # Fresh slots are constants, whose maxima XLA would take minutes to fold.
    x *= jax.lax.optimization_barrier(jnp.float32(1))
  scales = jax.lax.platform_dependent(
    x, cpu=lambda x: _fused_max(x, axis), default=lambda x: abs(x).max(axis)
  )
  scales = jnp.expand_dims(scales, axis)
  uniform = 0.5 if bits is None else _uniform(bits)
  return Int8(int8_codes(x, scales, uniform), scales)


def _fused_max(x: jax.Array, axis: int) -> jax.Array:
  """Computes `abs(x).max(axis)` in a form that XLA fuses on a CPU.

  For the plain form, XLA would first write `x` to memory, but it fuses a
  reduction of two arrays with what computes them. Magnitudes are compared as
  integers, which have the same order and are vectorised better.
  """
  bits, zero = abs(x).view(jnp.int32), np.int32(0)
  pair = jax.lax.reduce(
    (bits, jnp.zeros_like(bits)),
    (zero, zero),
    lambda a, b: tuple(map(jax.lax.max, a, b)),
    (axis,),
  )
  return jnp.maximum(*pair).view(jnp.float32)


def step_after(params: list[jax.Array], step: jax.Array) -> jax.Array:
  """Returns `step`, with a data dependency that makes it wait for `params`.

  New parameters are computed from the old codes. Unless it sees that the new
  codes come later, XLA on CPU copies all the old ones before overwriting them.
  It ignores `optimization_barrier`, so this uses a branch that is never taken.
  """
  step = jnp.asarray(step)
  # In `shard_map`, only one of the branches would vary between devices.
  if jax.sharding.get_abstract_mesh().manual_axes:
    return step

  def never() -> jax.Array:
    floats = filter(_leaf_kinds.is_float, params)
    return step + sum(x.sum().astype(step.dtype) for x in floats)

  return jax.lax.platform_dependent(
    cpu=lambda: jax.lax.cond(step < 0, never, lambda: step),
    default=lambda: step,
  )
