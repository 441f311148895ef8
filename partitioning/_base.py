"""What every partitioner has: a mesh, data layouts and a sharded `init`."""

from collections.abc import Callable, Sequence
import contextlib
import copy
import functools
import math
import sys
from typing import Any, Self, TypeVar
import warnings

from flax import core
import jax
import numpy as np

from trainstate.partitioning import _hosts
from trainstate.partitioning import _jit
from trainstate.partitioning import _mesh

State = TypeVar('State')


class BasePartitioner:
  """The mesh and this host's place in it. Subclasses add `partition`."""

  _offload = False

  def __init__(
    self,
    num_partitions: int | None = None,
    model_parallel_submesh: Sequence[int] | None = None,
    params_on_devices: bool = True,
    backend: str | None = None,
    ici_mesh_shape: Sequence[int] | None = None,
    dcn_mesh_shape: Sequence[int] | None = None,
    *,
    mesh: Any = None,
  ):
    sized = num_partitions is not None or model_parallel_submesh
    if not sized and ici_mesh_shape is None and mesh is None:
      raise ValueError(
        'At least one of `num_partitions` or `model_parallel_submesh` must be '
        'set, unless you pass `mesh`.'
      )
    if isinstance(mesh, jax.sharding.Mesh):
      # On the explicit axes of `jax.make_mesh`, constraints are assertions.
      mesh = jax.sharding.Mesh(mesh.devices, mesh.axis_names)
    self._given_mesh = mesh
    self._num_partitions = num_partitions
    self._model_parallel_submesh = model_parallel_submesh
    self._params_on_devices = params_on_devices
    self._backend = backend
    self._ici_mesh_shape = ici_mesh_shape
    self._dcn_mesh_shape = dcn_mesh_shape

  @functools.cached_property
  def mesh(self) -> Any:
    """Built at first use, so a config may be read before devices exist."""
    if self._given_mesh is not None:
      return self._given_mesh
    return _mesh.default_mesh(
      self._num_partitions,
      self._model_parallel_submesh,
      self._backend,
      self._ici_mesh_shape,
      self._dcn_mesh_shape,
    )

  def _on(self, devices: Sequence[Any]) -> Self:
    """A partitioner with the same settings, for other devices."""
    if self._given_mesh is not None or self._ici_mesh_shape is not None:
      raise ValueError(
        'Only a mesh from `num_partitions` or `model_parallel_submesh` can be '
        'laid over other devices.'
      )
    result = copy.copy(self)
    for cached in ('_local_chunker', '_active_rules'):
      vars(result).pop(cached, None)
    if self._model_parallel_submesh:
      result.mesh = _mesh.get_mesh(self._model_parallel_submesh, devices)
    else:
      result.mesh = _mesh.mesh_of(devices, self._num_partitions or 1)
    return result

  @property
  def params_on_devices(self) -> bool:
    return self._params_on_devices

  @property
  def _data_axes(self) -> tuple[str, ...]:
    return tuple(a for a in ('replica', 'data') if a in self.mesh.axis_names)

  @functools.cached_property
  def _local_chunker(self) -> _hosts.LocalChunker:
    return _hosts.LocalChunker(self.mesh)

  @property
  def data_partition_spec(self) -> jax.sharding.PartitionSpec:
    """The spec of a batch."""
    axes = self._data_axes
    return jax.sharding.PartitionSpec(axes[0] if len(axes) == 1 else axes)

  @property
  def data_mesh_size(self) -> int:
    """Into how many parts the devices split a batch."""
    return math.prod(self.mesh.shape[axis] for axis in self._data_axes)

  @property
  def data_shards(self) -> int:
    """Into how many parts the hosts split a batch."""
    return math.prod(self._local_chunker.num_chunks[a] for a in self._data_axes)

  @property
  def data_shard_id(self) -> int:
    """Which of those parts is this host's."""
    return self._local_chunker.get_shard_id(self._data_axes)

  def get_data_layout(
    self, batch_size: int | None = None, host_index: int | None = None
  ) -> _hosts.DataLayout:
    """This host's share of a global batch; by default one example a device."""
    if host_index is not None:
      raise NotImplementedError('Only this host has a layout: omit host_index.')
    batch_size = batch_size or self.data_mesh_size
    if batch_size % self.data_mesh_size:
      raise ValueError(
        f'Batch size ({batch_size}) must be divisible by corresponding data '
        f'mesh size ({self.data_mesh_size}).'
      )
    first = self._local_chunker.get_replica_id(self._data_axes) == 0
    return _hosts.DataLayout(
      batch_size, self.data_shard_id, self.data_shards, first
    )

  def get_local_chunk_info(
    self, global_shape: Sequence[int], mesh_axes: Sequence[Any]
  ) -> _hosts.LocalChunkInfo:
    """This host's part of an array with the given shape and spec."""
    return self._local_chunker.get_local_chunk_info(global_shape, mesh_axes)

  def make_global_batch(self, local_batch: Any) -> Any:
    """Joins the hosts' shards of a batch into global arrays.

    Args:
      local_batch: A tree of arrays that hold this host's examples, which are
        shard `data_shard_id` of `data_shards`.
    """
    sharding = jax.sharding.NamedSharding(self.mesh, self.data_partition_spec)

    def join(x: Any) -> jax.Array:
      x = np.asarray(x)
      self.get_data_layout(len(x) * self.data_shards)
      return jax.make_array_from_process_local_data(sharding, x)

    return jax.tree.map(join, local_batch)

  def get_logical_axes(self, train_state: Any) -> Any:
    """The state with a logical spec or `None` for each leaf."""
    if not hasattr(train_state, 'as_logical_axes'):
      raise TypeError(
        f'A {type(train_state).__name__} has no logical axes. Make the state '
        'with `trainstate.TrainState.create`.'
      )
    return train_state.as_logical_axes()

  def get_mesh_axes(self, train_state: Any) -> Any:
    """The state with a spec of mesh axes or `None` for each leaf."""
    raise NotImplementedError

  def partition(
    self,
    fn: Callable[..., Any],
    in_axis_resources: Any,
    out_axis_resources: Any,
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
  ) -> Any:
    """Compiles `fn` for the mesh.

    Args:
      fn: The function.
      in_axis_resources: Specs for the arguments that are not static. Within a
        state `None` means replicated; elsewhere it leaves the choice to JAX.
      out_axis_resources: Specs for the result, likewise.
      static_argnums: As for `jax.jit`.
      donate_argnums: As for `jax.jit`.

    Returns:
      A callable, which also has `lower`.
    """
    raise NotImplementedError

  def compile(self, partitioned_fn: Any, *args: Any) -> Any:
    """Compiles ahead of time, for arguments that may be abstract."""
    return partitioned_fn.lower(*args).compile()

  def move_params_to_devices(
    self, train_state: State, train_state_axes: Any
  ) -> State:
    """Shards a state, and donates it."""
    shardings = _jit.shardings(
      train_state_axes, train_state, self.mesh, self._offload
    )
    return jax.device_put(train_state, shardings, donate=True)

  def get_shardings(self, state: State) -> State:
    """The state with a `NamedSharding` for each leaf.

    In a tree that holds states, whatever lies outside them is replicated.
    """

    def is_box(x: Any) -> bool:
      return isinstance(x, core.meta.Partitioned)

    parts = jax.tree.leaves(state, lambda x: is_box(x) or _jit.is_state(x))
    if any(map(is_box, parts)):
      warnings.warn(
        'Axis names outside a state have no effect, so those arrays are '
        'replicated. Pass the variables to `trainstate.TrainState.create`.',
        stacklevel=3,
      )
    whole = jax.sharding.PartitionSpec()
    specs = jax.tree.map(
      lambda x: self.get_mesh_axes(x) if _jit.is_state(x) else whole,
      state,
      is_leaf=_jit.is_state,
    )
    return _jit.shardings(specs, state, self.mesh, self._offload)

  def abstract_init(
    self, make_state: Callable[..., State], *args: Any
  ) -> State:
    """The shapes, dtypes and shardings of `make_state(*args)`, with no data."""
    with _jit.enter(self.mesh):
      shapes = jax.jit(_for_init(make_state)).eval_shape(*args)
    return jax.tree.map(
      lambda x, sharding: x.update(sharding=sharding),
      shapes,
      self.get_shardings(shapes),
    )

  def init(self, make_state: Callable[..., State], *args: Any) -> State:
    """Runs `make_state(*args)` so that each device makes only its own part."""
    fn = _for_init(make_state)
    with _jit.enter(self.mesh):
      shardings = self.get_shardings(jax.jit(fn).eval_shape(*args))
      return jax.jit(fn, out_shardings=shardings)(*args)

  def _init_into(
    self, shardings: Any, make: Callable[..., Any], *args: Any
  ) -> Any:
    """`init` for some of a state's leaves, whose shardings are known."""
    with _jit.enter(self.mesh):
      return jax.jit(_for_init(make), out_shardings=shardings)(*args)


def _for_init(make_state: Callable[..., Any]) -> Callable[..., Any]:
  """Leaves placement to `out_shardings`, whose errors name the parameter."""

  def init(*args: Any) -> Any:
    nnx = sys.modules.get('flax.nnx')
    with nnx.use_eager_sharding(False) if nnx else contextlib.nullcontext():
      return make_state(*args)

  return init
