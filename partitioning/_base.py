"""The base partitioner, with the mesh, data layouts and a sharded `init`."""

from collections.abc import Callable, Sequence
import copy
import functools
import math
from typing import Any, Self, TypeVar

import jax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec
import numpy as np

from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.partitioning import _hosts
from trainstate.partitioning import _init
from trainstate.partitioning import _jit
from trainstate.partitioning import _mesh
from trainstate.partitioning import _rules
from trainstate.partitioning import _specs

State = TypeVar('State')


class BasePartitioner:
  """Holds a mesh and this host's place in it. Subclasses add `partition`."""

  _offload = False
  _explicit = False
  _use_shardy = True

  def __init__(
    self,
    num_partitions: int | None = None,
    model_parallel_submesh: Sequence[int] | None = None,
    params_on_devices: bool = True,
    backend: str | None = None,
    ici_mesh_shape: Sequence[int] | None = None,
    dcn_mesh_shape: Sequence[int] | None = None,
    *,
    mesh: _shardings.AnyMesh | None = None,
    explicit: bool = False,
  ):
    """Chooses the mesh.

    Args:
      num_partitions: The size of the `model` axis.
      model_parallel_submesh: The physical tile of that axis.
      params_on_devices: Whether `Checkpointer` restores to devices or to NumPy.
      backend: The JAX backend.
      ici_mesh_shape: The mesh within a slice, as for `default_mesh`.
      dcn_mesh_shape: The mesh across slices.
      mesh: A mesh of your own, in place of the sizes above.
      explicit: Keep the axis types of `mesh`, which otherwise become Auto.
    """
    sized = num_partitions is not None or model_parallel_submesh
    if not sized and ici_mesh_shape is None and mesh is None:
      raise ValueError(
        'At least one of `num_partitions` or `model_parallel_submesh` must be '
        'set, unless you pass `mesh`.'
      )
    if isinstance(mesh, jax.sharding.Mesh) and not explicit:
      # `jax.make_mesh` gives Explicit axes, on which a sharding constraint only
      # asserts a sharding and does not change it.
      mesh = jax.sharding.Mesh(mesh.devices, mesh.axis_names)
    self._explicit = explicit
    self._use_shardy = jax.config.values.get('jax_use_shardy_partitioner', True)
    self._given_mesh = mesh
    self._num_partitions = num_partitions
    self._model_parallel_submesh = model_parallel_submesh
    self._params_on_devices = params_on_devices
    self._backend = backend
    self._ici_mesh_shape = ici_mesh_shape
    self._dcn_mesh_shape = dcn_mesh_shape

  @functools.cached_property
  def mesh(self) -> jax.sharding.Mesh:
    """The device mesh.

    It is built at first use, so a partitioner can be configured before JAX has
    initialised its devices.
    """
    if self._given_mesh is not None:
      return self._given_mesh  # type: ignore[return-value]
    return self._with_axis_types(
      _mesh.default_mesh(
        self._num_partitions,
        self._model_parallel_submesh,
        self._backend,
        self._ici_mesh_shape,
        self._dcn_mesh_shape,
      )
    )

  def _with_axis_types(self, mesh: jax.sharding.Mesh) -> jax.sharding.Mesh:
    """Returns `mesh`, with Explicit axes if `explicit=True` was given."""
    if not self._explicit:
      return mesh
    return _shardings.with_axis_type(mesh, AxisType.Explicit)

  def _on(self, devices: Sequence[Any]) -> Self:
    """Returns a copy of this partitioner whose mesh is built on `devices`."""
    if self._given_mesh is not None or self._ici_mesh_shape is not None:
      raise ValueError(
        'Only a mesh from `num_partitions` or `model_parallel_submesh` can be '
        'rebuilt on other devices.'
      )
    result = copy.copy(self)
    vars(result).pop('_local_chunker', None)
    if self._model_parallel_submesh:
      mesh = _mesh.get_mesh(self._model_parallel_submesh, devices)
    else:
      mesh = _mesh.mesh_of(devices, self._num_partitions or 1)
    result.mesh = self._with_axis_types(mesh)
    return result

  @property
  def params_on_devices(self) -> bool:
    """Whether `Checkpointer` restores to devices, and not to NumPy."""
    return self._params_on_devices

  @property
  def use_shardy_partitioner(self) -> bool:
    """Whether JAX used Shardy when this partitioner was created."""
    return self._use_shardy

  @property
  def _active_rules(self) -> _rules.LogicalAxisRules:
    """The logical axis rules that partitioned functions run under."""
    return ()

  @property
  def _data_axes(self) -> tuple[str, ...]:
    """The mesh axes over which a batch is sharded."""
    return _rules.batch_axes((), self.mesh.axis_names)

  @functools.cached_property
  def _local_chunker(self) -> _hosts.LocalChunker:
    return _hosts.LocalChunker(self.mesh)

  @property
  def data_partition_spec(self) -> PartitionSpec:
    """The `PartitionSpec` that shards a batch along its first dimension."""
    axes = self._data_axes
    return PartitionSpec(axes[0] if len(axes) == 1 else axes)

  @property
  def data_mesh_size(self) -> int:
    """The number of distinct shards of a batch among all devices."""
    return math.prod(self.mesh.shape[axis] for axis in self._data_axes)

  @property
  def data_shards(self) -> int:
    """The number of distinct shards of a batch among the hosts."""
    return math.prod(self._local_chunker.num_chunks[a] for a in self._data_axes)

  @property
  def data_shard_id(self) -> int:
    """The index of this host's shard of a batch, below `data_shards`."""
    return self._local_chunker.get_shard_id(self._data_axes)

  def get_data_layout(
    self, batch_size: int | None = None, host_index: int | None = None
  ) -> _hosts.DataLayout:
    """Tells this host which part of each global batch to load.

    Args:
      batch_size: The global batch size; by default `data_mesh_size`.
      host_index: Must be `None`.

    Returns:
      This host's share.

    Raises:
      ValueError: If `data_mesh_size` does not divide the batch size.
      NotImplementedError: If `host_index` is given.
    """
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
    self, global_shape: Sequence[int], mesh_axes: _hosts.MeshAxes
  ) -> _hosts.LocalChunkInfo:
    """Finds this host's part of an array.

    Args:
      global_shape: The array's shape.
      mesh_axes: Its spec.

    Returns:
      The host's region, and its rank among the hosts that share it.
    """
    return self._local_chunker.get_local_chunk_info(global_shape, mesh_axes)

  def make_global_batch(self, local_batch: PyTree) -> PyTree:
    """Joins the hosts' shards of a batch into global arrays.

    Args:
      local_batch: A tree of arrays that hold this host's examples, which are
        shard `data_shard_id` of `data_shards`.

    Returns:
      The tree of global arrays, sharded by `data_partition_spec`.

    Raises:
      ValueError: If `data_mesh_size` does not divide the global batch size.
    """
    sharding = jax.sharding.NamedSharding(self.mesh, self.data_partition_spec)

    def join(x: Any) -> jax.Array:
      x = np.asarray(x)
      self.get_data_layout(len(x) * self.data_shards)
      return jax.make_array_from_process_local_data(sharding, x)

    return jax.tree.map(join, local_batch)

  def get_logical_axes(self, train_state: State) -> State:
    """Gives each leaf of a state its logical axis names.

    Args:
      train_state: A state, which may be abstract.

    Returns:
      The state with a logical `PartitionSpec` or `None` for each leaf.

    Raises:
      TypeError: If `train_state` is not a training state.
    """
    if not hasattr(train_state, 'as_logical_axes'):
      raise TypeError(
        f'A {type(train_state).__name__} has no logical axes. Make the state '
        'with `trainstate.TrainState.create`.'
      )
    return train_state.as_logical_axes()

  def get_mesh_axes(self, train_state: State) -> State:
    """Gives each leaf the mesh axes over which it is sharded.

    Args:
      train_state: A state or another tree, which may be abstract.

    Returns:
      The tree with a `PartitionSpec` for each leaf. In a state, `None` stands
      for a replicated leaf.

    Raises:
      ValueError: If a leaf's names do not fit its shape or the mesh.
    """
    raise NotImplementedError

  def partition(
    self,
    fn: Callable[..., Any],
    in_axis_resources: PyTree,
    out_axis_resources: PyTree,
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
  ) -> _jit.PartitionedCallable:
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

  def compile(
    self, partitioned_fn: _jit.PartitionedCallable, *args: Any
  ) -> jax.stages.Compiled:
    """Compiles a function ahead of time.

    Args:
      partitioned_fn: A result of `partition`.
      *args: Its arguments, which may be abstract.

    Returns:
      The executable.
    """
    return partitioned_fn.lower(*args).compile()  # type: ignore[attr-defined]

  def move_params_to_devices(
    self, train_state: State, train_state_axes: State
  ) -> State:
    """Shards a state, and donates it.

    Args:
      train_state: The state.
      train_state_axes: The result of `get_mesh_axes` for it.

    Returns:
      The state on the mesh.
    """
    shardings = _jit.shardings(
      train_state_axes, train_state, self.mesh, self._offload
    )
    return jax.device_put(train_state, shardings, donate=True)

  def get_shardings(self, state: State) -> State:
    """Gives each leaf its sharding.

    Args:
      state: A state, or any tree of states, modules, boxes and arrays. It may
        be abstract.

    Returns:
      The tree with a `NamedSharding` for each leaf.

    Raises:
      ValueError: If a leaf's names do not fit its shape or the mesh.
    """
    specs = self._specs_of_tree(state)
    return _jit.shardings(specs, state, self.mesh, self._offload)

  def _specs_of_tree(self, tree: PyTree) -> PyTree:
    """Returns the specs of a tree that may mix states and other leaves."""
    named = _jit.has_logical_axes
    outside = self._specs_outside_states(
      jax.tree.map(lambda x: None if named(x) else x, tree, is_leaf=named)
    )

    def spec(path: Any, x: Any) -> Any:
      if named(x):
        return self.get_mesh_axes(x)
      return outside[_trees.names_of(path)] or PartitionSpec()

    return jax.tree.map_with_path(spec, tree, is_leaf=named)

  def _specs_outside_states(self, tree: PyTree) -> _specs.Specs:
    """Returns the spec of each leaf, by path, for a tree with no states."""
    resolver = _specs.Resolver(tree, self.mesh, keep_placed=True)
    specs = resolver.resolve()
    resolver.report()
    return specs

  def _traced_init(
    self, make_state: Callable[..., PyTree], *args: Any
  ) -> tuple[_init.Init, PyTree]:
    """Traces `make_state`; returns the trace and its result's shardings."""
    init = _init.Init(make_state, args, self.mesh, self._active_rules)
    shardings = self.get_shardings(init.shapes)
    init.warn_if_shardings_ignored(shardings)
    return init, shardings

  def abstract_init(
    self, make_state: Callable[..., State], *args: Any
  ) -> State:
    """Describes the result of `init`, and allocates nothing.

    Args:
      make_state: Builds the state. It is traced, as by `jax.jit`.
      *args: Its arguments.

    Returns:
      The state with a sharded `jax.ShapeDtypeStruct` for each leaf, which is a
      target for `checkpoints.restore`.

    Raises:
      ValueError: If a leaf's names do not fit its shape or the mesh.
    """
    init, shardings = self._traced_init(make_state, *args)
    return init.abstract(shardings)

  def init(self, make_state: Callable[..., State], *args: Any) -> State:
    """Runs `make_state(*args)` so that each device makes only its own part.

    Args:
      make_state: Builds a state, or any other tree. It is traced, as by
        `jax.jit`.
      *args: Its arguments.

    Returns:
      The sharded result.

    Raises:
      ValueError: If a leaf's names do not fit its shape or the mesh.
    """
    init, shardings = self._traced_init(make_state, *args)
    return init.run(shardings)
