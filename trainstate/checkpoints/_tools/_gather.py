"""Presents a tree of live arrays as a checkpoint, gathered as it is read."""

from collections.abc import Callable
import functools
from typing import Any

from etils import epath
import jax
import numpy as np

from trainstate._tree import _serialization
from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate._tree import _types
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _live
from trainstate.checkpoints._core import _reading
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._restore import _targets
from trainstate.checkpoints._storage import _hosts


def on_first_host(
  tree: _types.PyTree,
  use: Callable[[_source.Source], None],
  group: _hosts.Group,
) -> None:
  """Calls `use` on host 0 with the tree, while other hosts help gather it."""
  with _errors.translated('read', 'the state'):
    source = _LiveSource(tree, group)
  if group.index == 0:
    use(source)
    group.lead(lambda: None)
    return
  # `lead` returns host 0's value: its next read, or None when it is done.
  while request := group.lead(list[Any]):
    path, spans = request
    source.fetch(path, tuple(slice(*span) for span in spans))


class _LiveSource(_source.Source):
  """A source over live arrays, which tells other hosts what to help gather."""

  def __init__(self, tree: _types.PyTree, group: _hosts.Group):
    super().__init__(epath.Path('the state'))
    flat = _serialization.FlatTree(tree)
    self.entries = _live.leaves(flat, flat.entries, axes=False)
    self._values = {path: x.value for path, x in flat.entries.items()}
    self._group = group

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    value = self._values[path]
    if _targets.is_abstract(value) or isinstance(value, jax.core.Tracer):
      raise _errors.CheckpointError(
        f'`{path}` is abstract or was donated, and has no data. Pass a real '
        'state, outside jit.'
      )
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
      self._group.lead(lambda: [path, [(s.start, s.stop) for s in region]])
    return self.fetch(path, region)

  def fetch(self, path: str, region: _regions.Region) -> np.ndarray:
    """Copies a region to the host. All hosts with a shard must call this."""
    value = self._values[path]
    if not isinstance(value, jax.Array):
      return np.asarray(value, self.entries[path].dtype)[region]
    if _trees.is_key(value):
      value = jax.random.key_data(value)
    on_host = value.sharding.memory_kind in ('pinned_host', 'unpinned_host')
    on_cpu = all(device.platform == 'cpu' for device in value.devices())
    if value.is_fully_addressable and on_cpu:
      return _reading.from_shards(value, region)
    if on_host:
      value = _shardings.move(value, value.sharding.with_memory_kind('device'))
    # The hosts get here by different calls. From jax 0.12 on, programs that
    # were traced from different stacks hang in their collectives on CPU.
    return _threads.Future(lambda: _through_devices(value, region)).result()


def _through_devices(array: jax.Array, region: _regions.Region) -> np.ndarray:
  """Slices a region out of an array on the devices, and copies it to the host.

  Reading the array itself would bring all of it to the host, and JAX would keep
  that copy for as long as the array lives.
  """
  sharding, mesh = array.sharding, None
  if isinstance(sharding, jax.sharding.NamedSharding):
    # Explicit axes would refuse a slice that does not divide among them.
    mesh = jax.sharding.Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    array = jax.make_array_from_single_device_arrays(
      array.shape,
      jax.sharding.NamedSharding(mesh, sharding.spec),
      [shard.data for shard in array.addressable_shards],
      dtype=array.dtype,
    )
  starts = [np.int32(span.start) for span in region]
  with _shardings.enter(mesh):
    part = _slicer(mesh)(array, starts, _regions.extent(region))
  return np.asarray(part if mesh is None else part.addressable_data(0))


@functools.lru_cache(8)
def _slicer(mesh: jax.sharding.Mesh | None) -> Callable[..., jax.Array]:
  """Returns a jitted slice with dynamic offsets, which compiles only once."""
  if mesh is None:
    return jax.jit(jax.lax.dynamic_slice, static_argnums=2)
  replicated = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
  return jax.jit(
    jax.lax.dynamic_slice, static_argnums=2, out_shardings=replicated
  )
