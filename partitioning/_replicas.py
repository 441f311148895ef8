"""Detects replicas of an array that differ, as after a hardware fault."""

from collections.abc import Sequence
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from trainstate._tree import _serialization
from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate._tree import _types

_SHOWN = 8


def check_replicas(tree: _types.PyTree) -> None:
  """Checks that all copies of each shard are bit for bit the same.

  Each device hashes its own shards, and only the hashes are compared. In a job
  with several processes, all of them have to call this.

  Args:
    tree: A state, or any tree with arrays on a mesh.

  Raises:
    ValueError: Replicas differ. It names the leaf and the devices.

  Examples:
    >>> import jax
    >>> from trainstate import partitioning
    >>> replicated = jax.NamedSharding(jax.make_mesh((8,), ('data',)), jax.P())
    >>> partitioning.check_replicas({'w': jax.numpy.ones(4, device=replicated)})
  """
  meshes: dict[jax.sharding.Mesh, dict[str, jax.Array]] = {}
  for path, entry in sorted(_serialization.FlatTree(tree).entries.items()):
    x = entry.value
    if isinstance(x, jax.Array) and isinstance(x.sharding, jax.NamedSharding):
      shard = math.prod(x.sharding.shard_shape(x.shape))
      if x.addressable_shards and shard * x.sharding.mesh.size > x.size:
        meshes.setdefault(x.sharding.mesh, {})[path] = x  # type: ignore[arg-type]
  for mesh, arrays in meshes.items():
    with jax.set_mesh(mesh):
      # Hashing leaf by leaf compiles only once for each shape, and keeps only
      # one offloaded leaf on the device at a time.
      hashes = [_hashes(x) for x in arrays.values()]
      table = np.asarray(_gathered(mesh)(hashes).addressable_data(0))
    for (path, x), row in zip(arrays.items(), table):
      _compare(path, x, mesh, row)


def _hashes(x: jax.Array) -> jax.Array:
  """Returns a vector with the hash of each device's shard of `x`."""
  sharding = x.sharding
  assert isinstance(sharding, jax.NamedSharding)
  on_device = jax.NamedSharding(sharding.mesh, sharding.spec)
  if on_device.memory_kind == sharding.memory_kind:
    return _hasher(sharding.mesh, sharding.spec)(x)
  return _hashes(_shardings.move(x, on_device)).block_until_ready()


@functools.lru_cache(256)
def _hasher(mesh: jax.sharding.Mesh, spec: jax.P) -> jax.stages.Wrapped:
  """Returns a jitted function that hashes each shard on its own device."""
  each = jax.P(mesh.axis_names)
  return jax.jit(
    jax.shard_map(
      _hash, mesh=mesh, in_specs=spec, out_specs=each, check_vma=False
    )
  )


@functools.lru_cache(16)
def _gathered(mesh: jax.sharding.Mesh) -> jax.stages.Wrapped:
  """Returns a jitted function that stacks arrays into a replicated one."""
  return jax.jit(jnp.stack, out_shardings=jax.NamedSharding(mesh, jax.P()))


def _hash(x: jax.Array) -> jax.Array:
  """Hashes the bits of an array into a uint32 of shape (1,).

  The hash is a sum of mixed words. The mixing is one-to-one, so a change to any
  single word changes the hash.
  """
  if _trees.is_key(x):
    x = jax.random.key_data(x)
  if jnp.iscomplexobj(x):
    x = jnp.stack([x.real, x.imag])
  if x.dtype != bool:
    bits = min(jax.dtypes.itemsize_bits(x.dtype), 32)
    x = jax.lax.bitcast_convert_type(x, jnp.dtype(f'uint{bits}'))
  words = x.astype(jnp.uint32).reshape(-1)
  words += jax.lax.iota(jnp.uint32, words.size) * np.uint32(0x9E3779B1)
  for factor in (0x85EBCA6B, 0xC2B2AE35):
    words = (words ^ (words >> 15)) * np.uint32(factor)
  return (words ^ (words >> 15)).sum(dtype=jnp.uint32).reshape(1)


@functools.lru_cache(256)
def _replica_sets(mesh: jax.sharding.Mesh, spec: jax.P) -> np.ndarray:
  """Returns a row for each shard, with the flat mesh indices of its devices."""
  dims = _shardings.entries(spec, 0)
  sharded = [mesh.axis_names.index(name) for axes in dims for name in axes]
  positions = np.arange(mesh.size).reshape(mesh.axis_sizes)
  count = math.prod(mesh.axis_sizes[axis] for axis in sharded)
  return np.moveaxis(positions, sharded, range(len(sharded))).reshape(count, -1)


def _compare(
  path: str, x: jax.Array, mesh: jax.sharding.Mesh, hashes: np.ndarray
) -> None:
  """Raises `ValueError` if two replicas of a shard have different hashes."""
  assert isinstance(x.sharding, jax.NamedSharding)
  sets = _replica_sets(mesh, x.sharding.spec)
  for positions in sets[(hashes[sets] != hashes[sets[:, :1]]).any(axis=1)]:
    values, counts = np.unique(hashes[positions], return_counts=True)
    usual = hashes[positions] == values[counts.argmax()]
    odd, others = (
      mesh.devices.flat[positions[which]] for which in (~usual, usual)
    )
    raise ValueError(
      f'The replicas of `{path}` differ: {_named(odd)} against '
      f'{_named(others)}. A chip may be faulty, or the hosts gave the array '
      'different values. Go back to the last checkpoint.'
    )


def _named(devices: Sequence[jax.Device] | np.ndarray) -> str:
  """Lists devices and their processes for an error message."""
  names = (f'device {d.id} of process {d.process_index}' for d in devices)
  return _trees.listing(names, limit=_SHOWN)
