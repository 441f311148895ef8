"""Lets each host read a share of an array, which the devices then exchange.

Replicas, or shards that cut across the stored ones, would otherwise have
several hosts read the same bytes.
"""

from collections.abc import Iterable, Sequence
import functools
import math
from typing import Any

import jax
import numpy as np

from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _feeds

_MIN_BYTES = 32 << 10
# An exchange needs a compilation, so it is used only if it cuts the bytes read
# by more than this factor.
_WORTHWHILE = 1.2

# For each axis of an array, the mesh axes that it is sharded over.
_Spec = tuple[tuple[str, ...], ...]


def joined(regions: Iterable[_regions.Region]) -> list[_regions.Region]:
  """Removes duplicate regions, and merges them if they tile one rectangle."""
  distinct = list({repr(x): x for x in regions}.values())
  distinct = [x for x in distinct if _regions.size(x)] or distinct[:1]
  hull = _regions.hull(distinct)
  solid = distinct and _regions.size(hull) == sum(map(_regions.size, distinct))
  return [hull] if solid else distinct


class Exchange:
  """A sharding that is cheap to read into, and the reshard to the wanted one.

  Attributes:
    shape: The array's shape, padded so that the shares are of one size.
    sharding: The shares' sharding.
  """

  def __init__(
    self, feed: _feeds.Feed, wanted: jax.NamedSharding, first_axis: int
  ):
    self._leaf, self._wanted = feed.leaf, wanted
    mesh, _ = _in_prime_factors(wanted.mesh)
    spec = _spec_for_reading(feed.leaf.shape, mesh, first_axis)
    self.sharding = jax.NamedSharding(
      mesh, jax.P(*spec), memory_kind=wanted.memory_kind
    )
    counts = [math.prod(mesh.shape[name] for name in names) for names in spec]
    self.shape = tuple(-(-n // k) * k for n, k in zip(feed.leaf.shape, counts))

  def local_regions(
    self, host: int | None = None
  ) -> dict[Any, _regions.Region]:
    """Returns the region that each device of a host reads (default: ours)."""
    host = jax.process_index() if host is None else host
    regions = _regions_of(self.sharding, self.shape, host)
    array = _regions.entire(self._leaf.shape)
    return {d: _regions.overlap(region, array) for d, region in regions.items()}

  def padded(self, share: np.ndarray) -> np.ndarray:
    """Pads a share, viewed as raw bits so that no collective can alter it."""
    shape = self.sharding.shard_shape(self.shape)
    bits = share.view(f'u{share.itemsize}')
    return np.pad(bits, [(0, n - m) for n, m in zip(shape, share.shape)])

  def run(self, shares: jax.Array) -> jax.Array:
    """Reshards shares that are in device memory. All hosts must call this."""
    mesh, factors = _in_prime_factors(self._wanted.mesh)
    sides = [(x,) if isinstance(x, str) else x or () for x in self._wanted.spec]
    spec = [tuple(f for name in side for f in factors[name]) for side in sides]
    with jax.set_mesh(mesh):
      return _resharded(
        shares,
        self._leaf.shape,
        self._leaf.dtype,
        jax.NamedSharding(mesh, jax.P(*spec)),
      )


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _resharded(
  bits: jax.Array,
  shape: tuple[int, ...],
  dtype: np.dtype,
  sharding: jax.NamedSharding,
) -> jax.Array:
  """Removes the padding, reshards, and views the raw bits as `dtype`."""
  bits = jax.lax.with_sharding_constraint(
    bits[_regions.entire(shape)], sharding
  )
  return jax.lax.with_sharding_constraint(bits.view(dtype), sharding)


def choose(
  feed: _feeds.Feed, wanted: Any, source: _source.Source
) -> Exchange | None:
  """Returns the exchange that saves the most reading, or `None` if none pays.

  All hosts get the same answer, since each judges by the first one's reads.
  """
  leaf, hosts = feed.leaf, jax.process_count()
  if (
    not isinstance(wanted, jax.NamedSharding)
    or leaf.nbytes <= _MIN_BYTES
    or not _has_raw_bits(leaf.dtype)
    or _host_count(wanted.mesh) != hosts
  ):
    return None

  def cost(regions: Iterable[_regions.Region]) -> int:
    return sum(
      source.cost(path, needed)
      for region in joined(regions)
      if _regions.size(region)
      for path, needed in feed.needs(region)
    )

  direct = cost(_regions_of(wanted, leaf.shape, 0).values())
  stored = sum(source.entries[path].nbytes for path in set(feed.paths))
  even = min(stored, leaf.nbytes) / hosts
  best, least = None, direct / _WORTHWHILE
  for axis in range(len(leaf.shape)):
    if least <= even:
      break
    exchange = Exchange(feed, wanted, axis)
    if (own := cost(exchange.local_regions(0).values())) < least:
      best, least = exchange, own / _WORTHWHILE
  return best


def _has_raw_bits(dtype: np.dtype) -> bool:
  """Returns whether JAX can hold `dtype` and bitcast unsigned ints to it."""
  held = jax.dtypes.canonicalize_dtype(dtype) == dtype
  return held and dtype.kind != 'c' and jax.dtypes.itemsize_bits(dtype) >= 8


@functools.lru_cache(16)
def _host_count(mesh: jax.sharding.Mesh) -> int:
  return len({device.process_index for device in mesh.devices.flat})


@functools.lru_cache(1024)
def _regions_of(
  sharding: jax.NamedSharding, shape: tuple[int, ...], host: int
) -> dict[Any, _regions.Region]:
  """Returns the region of an array that each device of a host holds."""
  indices: Any = sharding.devices_indices_map(shape)
  return {
    device: _regions.bounded(index, shape)
    for device, index in indices.items()
    if device.process_index == host
  }


@functools.lru_cache(16)
def _in_prime_factors(
  mesh: jax.sharding.Mesh,
) -> tuple[jax.sharding.Mesh, dict[str, list[str]]]:
  """Reshapes a mesh so that it has one axis for each prime factor of its size.

  Returns the new mesh, and the new axes that each old axis became. Both the
  shares' sharding and the wanted one can be written on it, which lets XLA
  reshard directly between them.
  """
  sizes: dict[str, int] = {}
  factors: dict[str, list[str]] = {}
  for name, size in mesh.shape.items():
    factors[name] = []
    while size > 1:
      prime = next(p for p in range(2, size + 1) if size % p == 0)
      factors[name].append(new := f'factor{len(sizes)}')
      sizes[new], size = prime, size // prime
  devices = mesh.devices.reshape(tuple(sizes.values()))
  auto = (jax.sharding.AxisType.Auto,) * len(sizes)
  return jax.sharding.Mesh(devices, tuple(sizes), axis_types=auto), factors


def _spec_for_reading(
  shape: Sequence[int], mesh: jax.sharding.Mesh, first_axis: int
) -> _Spec:
  """Shards `first_axis` over as many mesh axes as fit, and then other axes."""
  lengths = list(shape)
  spec: list[tuple[str, ...]] = [()] * len(shape)
  for name, prime in mesh.shape.items():
    for axis in (first_axis, *range(len(shape))):
      # An uneven shard is padded, so allow that only on a long axis.
      if lengths[axis] % prime == 0 or lengths[axis] >= 16 * prime:
        lengths[axis] = -(-lengths[axis] // prime)
        spec[axis] += (name,)
        break
  return tuple(spec)
