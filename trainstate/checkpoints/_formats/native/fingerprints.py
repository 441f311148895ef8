"""Fingerprints of arrays, computed where the arrays are.

A fingerprint hashes each 32-bit word of an array together with its position,
and adds the results. Integer addition gives one answer in any order, so the
sharding does not matter. Numbers of up to 32 bits are first converted to 32
bits, so a cast that loses nothing keeps the fingerprint too.

Checkpoints store these values, so the function must never change.
"""

from collections.abc import Callable, Mapping
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._storage import _hosts

_STRIDE = 0x9E3779B1
# NumPy works on this many elements at a time, which stay in the CPU's cache.
_BLOCK = 1 << 16


def is_supported(x: Any) -> bool:
  """Whether `x` is an array of numbers or keys that has its values."""
  if isinstance(x, jax.Array):
    return not (isinstance(x, jax.core.Tracer) or x.is_deleted())
  if not isinstance(x, np.ndarray | np.generic) or np.ma.isMaskedArray(x):
    return False
  return _leaves.is_number(x.dtype) and x.dtype.kind != 'm'


def start(
  arrays: Mapping[str, Any], group: _hosts.Group
) -> Callable[[], dict[str, str]]:
  """Starts to fingerprint arrays, which may then be donated or changed.

  A host gets no result for an array of which it has no shard.

  Args:
    arrays: The arrays, by path.
    group: The hosts, which all have to call this.

  Returns:
    A function that waits for the devices, and returns each path's fingerprint.
  """
  if group.size > 1:
    arrays = dict(sorted(arrays.items()))
    _check_same_programs(arrays, group)
  shapes = {path: x.shape for path, x in arrays.items()}
  by_devices: dict[Any, dict[str, jax.Array]] = {}
  result: dict[str, str] = {}
  pending: list[tuple[list[str], jax.Array]] = []
  for path, x in arrays.items():
    if isinstance(x, jax.Array):
      where = getattr(x.sharding, 'mesh', x.sharding)
      by_devices.setdefault(where, {})[path] = x
    else:
      result[path] = on_host(np.asarray(x))
  for batch in by_devices.values():
    sharding: Any = next(iter(batch.values())).sharding
    if sharding.addressable_devices:
      # The caller's current mesh may have other devices.
      with _shardings.enter(getattr(sharding, 'mesh', None)):
        pending.append((list(batch), _sums_on_devices(*batch.values())))

  def finish() -> dict[str, str]:
    for paths, sums in pending:
      for path, total in zip(paths, np.asarray(sums.addressable_data(0))):
        result[path] = _digest(shapes[path], int(total))
    return result

  return finish


def _check_same_programs(
  arrays: Mapping[str, Any], group: _hosts.Group
) -> None:
  """Raises where the hosts would wait for each other in different programs."""
  shared = [
    (path, x.shape, str(x.dtype), str(getattr(x.sharding, 'spec', '')))
    for path, x in arrays.items()
    if isinstance(x, jax.Array) and len(_hosts.of_sharding(x.sharding)) > 1
  ]
  digest = xxhash.xxh3_64_hexdigest(repr(shared).encode())
  if other := group.first_other(lambda: digest):
    raise _errors.CheckpointError(
      'What the checkpoint leaves out differs between processes 0 and '
      f'{other}. All need the same tree and the same arguments.'
    )


def _mix(words: Any) -> Any:
  """Scrambles `uint32`s one to one, with MurmurHash3's finalizer."""
  words ^= words >> 16
  words *= np.uint32(0x85EBCA6B)
  words ^= words >> 13
  words *= np.uint32(0xC2B2AE35)
  words ^= words >> 16
  return words


def _as_32_bits(x: Any, xp: Any) -> Any:
  """Converts numbers of up to 32 bits, and returns their bits as `uint32`."""
  if x.dtype == jnp.bfloat16:  # A conversion might flush the smallest to zero.
    return x.view(np.uint16).astype(np.uint32) << 16
  if x.dtype.itemsize < 4 and _leaves.is_float(x.dtype):
    x = x.astype(np.float32)
    x = xp.where(xp.isnan(x), np.float32(np.nan), x)
  elif x.dtype.itemsize < 4:
    x = x.astype(np.int32)
  return x.view(np.uint32)


def _digest(shape: tuple[int, ...], total: int) -> str:
  return xxhash.xxh3_64_hexdigest(f'{list(shape)} {total}'.encode())


def on_host(x: np.ndarray) -> str:
  """Returns the fingerprint of a NumPy array."""
  flat, total, done = x.reshape(-1), 0, 0
  for start in range(0, flat.size, _BLOCK):
    block = flat[start : start + _BLOCK]
    block = np.ascontiguousarray(block, block.dtype.newbyteorder('='))
    words = _as_32_bits(block, np)
    words = words + _positions(words.size)
    words += np.uint32(done * _STRIDE % 2**32)
    total += int(_mix(words).sum(dtype=np.uint32))
    done += words.size
  return _digest(x.shape, total % 2**32)


@functools.lru_cache(4)
def _positions(count: int) -> np.ndarray:
  return np.arange(count, dtype=np.uint32) * np.uint32(_STRIDE)


@jax.jit
def _sum_on_devices(x: jax.Array) -> jax.Array:
  x = jax.device_put(x, jax.memory.Space.Device)  # It may be offloaded.
  if _trees.is_key(x):
    x = jax.random.key_data(x)
  if jnp.iscomplexobj(x):
    x = jnp.stack([x.real, x.imag], axis=-1)
  if x.dtype.itemsize == 8:
    words = jax.lax.bitcast_convert_type(x, np.uint32)
  else:
    words = _as_32_bits(x, jnp)
  # One vector for each axis gives the positions without a reshape, which would
  # move the array between devices.
  for axis, length in enumerate(words.shape):
    stride = math.prod(words.shape[axis + 1 :]) * _STRIDE % 2**32
    steps = jnp.arange(length, dtype=np.uint32) * np.uint32(stride)
    words += jnp.expand_dims(steps, [i for i in range(words.ndim) if i != axis])
  return _mix(words).sum(dtype=np.uint32)


@jax.jit
def _sums_on_devices(*arrays: jax.Array) -> jax.Array:
  """One call for all arrays, since training waits for each dispatch."""
  return jnp.stack([_sum_on_devices(x) for x in arrays])
