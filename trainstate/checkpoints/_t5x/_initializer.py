"""T5X's `TrainStateInitializer`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
import contextlib
import functools
from typing import Any

from flax import core
import jax

from trainstate import optimizers
from trainstate import partitioning
from trainstate import train_state
from trainstate._tree import _types
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._restore import _restore
from trainstate.checkpoints._t5x import _configs
from trainstate.checkpoints._t5x import _restoring


class TrainStateInitializer:
  """Makes a sharded state, from scratch or from checkpoints.

  Attributes:
    global_train_state_shape: The state, abstract.
    train_state_axes: Its mesh axes. `from_scratch` follows any that you set.

  Examples:
    >>> import jax
    >>> from trainstate import optimizers, partitioning, utils
    >>> def init_fn(rng, input_shapes, input_types):
    ...   return {'params': {'w': jax.random.normal(rng, input_shapes['x'])}}
    >>> partitioner = partitioning.PjitPartitioner(num_partitions=1)
    >>> initializer = utils.TrainStateInitializer(
    ...   optimizers.adam(0.1), init_fn, {'x': (4,)}, partitioner
    ... )
    >>> config = utils.RestoreCheckpointConfig('.', mode='latest')
    >>> state = initializer.from_checkpoint_or_scratch(
    ...   [config], init_rng=jax.random.PRNGKey(0)
    ... )
    >>> int(state.step), state.params['w'].shape
    (0, (4,))
  """

  def __init__(
    self,
    optimizer_def: optimizers.OptimizerDef | None,
    init_fn: Callable[..., _types.PyTree],
    input_shapes: Mapping[str, Sequence[int]],
    partitioner: partitioning.BasePartitioner,
    input_types: Mapping[str, jax.typing.DTypeLike] | None = None,
  ):
    """Traces the initialisation, and allocates nothing.

    Args:
      optimizer_def: The optimizer, or `None` for an `InferenceState`.
      init_fn: Gives the model's variables, from the keywords `rng`,
        `input_shapes` and `input_types`. They stay in their container, unless
        the optimizer has a mask that works only on a `FrozenDict`.
      input_shapes: For `init_fn`.
      partitioner: Shards the state.
      input_types: For `init_fn`.
    """

    def make_state(rng: jax.Array) -> train_state.TrainState:
      variables = init_fn(
        rng=rng, input_shapes=input_shapes, input_types=input_types
      )
      return _create(optimizer_def, variables)

    self._make_state, self._partitioner = make_state, partitioner
    shape = partitioner.abstract_init(make_state, jax.random.PRNGKey(0))
    self.global_train_state_shape = shape
    self.train_state_axes = self._axes = partitioner.get_mesh_axes(shape)

  def from_scratch(self, init_rng: jax.Array) -> train_state.TrainState:
    """Initialises a state. Each device computes only its own shards.

    Args:
      init_rng: The key for `init_fn`.

    Returns:
      The state at step 0.
    """
    if self.train_state_axes is self._axes:
      return self._partitioner.init(self._make_state, init_rng)
    axes = self.train_state_axes
    return self._partitioner.partition(self._make_state, None, axes)(init_rng)

  def from_checkpoints(
    self,
    restore_cfgs: Sequence[_configs.RestoreCheckpointConfig],
    ds_iter: iterators.Iterators | None = None,
    init_rng: jax.Array | None = None,
  ) -> Iterator[tuple[train_state.TrainState, str]]:
    """Restores each checkpoint of the first config that finds any.

    Args:
      restore_cfgs: The configs, in order of preference.
      ds_iter: The data iterator to set, if the config has `restore_dataset`.
      init_rng: The key for a config with `fallback_to_scratch`.

    Yields:
      Each state, with the path of its checkpoint.

    Raises:
      CheckpointError: A folder or a checkpoint cannot be read, or does not fit.
    """
    joint = self._partitioner.params_on_devices and _restore.spans_hosts(
      self.global_train_state_shape
    )
    for config in restore_cfgs:
      restore = functools.partial(self._restore, config, ds_iter, init_rng)
      found = False
      for path in _configs.as_list(config.path):
        for result in _restoring.visit(path, config.mode, restore, joint=joint):
          found = True
          yield result
      if found:
        return

  def from_checkpoint(
    self,
    ckpt_cfgs: Sequence[_configs.RestoreCheckpointConfig],
    *,
    ds_iter: iterators.Iterators | None = None,
    init_rng: jax.Array | None = None,
  ) -> train_state.TrainState | None:
    """Restores the one checkpoint that the configs find.

    Args:
      ckpt_cfgs: As for `from_checkpoints`.
      ds_iter: As for `from_checkpoints`.
      init_rng: As for `from_checkpoints`.

    Returns:
      The state, or `None` if there is no checkpoint.

    Raises:
      CheckpointError: As for `from_checkpoints`, or there are several.
    """
    results = self.from_checkpoints(ckpt_cfgs, ds_iter, init_rng)
    state, _ = next(results, (None, None))
    if next(results, None) is not None:
      raise _errors.CheckpointError(
        'Expected at most 1 checkpoint, and the config finds several. Use '
        "`from_checkpoints`, or one path with the mode 'latest'."
      )
    return state

  def from_checkpoint_or_scratch(
    self,
    ckpt_cfgs: Sequence[_configs.RestoreCheckpointConfig],
    *,
    init_rng: jax.Array,
    ds_iter: iterators.Iterators | None = None,
  ) -> train_state.TrainState:
    """Restores the one checkpoint that the configs find, or else initialises.

    Args:
      ckpt_cfgs: As for `from_checkpoints`.
      init_rng: The key for whatever is initialised.
      ds_iter: As for `from_checkpoints`.

    Returns:
      The state.

    Raises:
      CheckpointError: As for `from_checkpoint`.
    """
    state = self.from_checkpoint(ckpt_cfgs, ds_iter=ds_iter, init_rng=init_rng)
    return self.from_scratch(init_rng) if state is None else state

  def _restore(
    self,
    config: _configs.RestoreCheckpointConfig,
    ds_iter: iterators.Iterators | None,
    rng: jax.Array | None,
    path: str,
  ) -> tuple[train_state.TrainState, str]:
    """Restores one checkpoint with a config's `checkpointer_cls`."""
    fallback = _restoring.get_fallback_state(
      config, lambda key: self.from_scratch(key).state_dict(), rng
    )
    checkpointer = config.checkpointer_cls(
      train_state=self.global_train_state_shape,
      partitioner=self._partitioner,
      checkpoints_dir='',
      dataset_iterator=ds_iter if config.restore_dataset else None,
      restore_dtype=config.dtype,
    )
    return _restoring.restore(checkpointer, config, fallback, path), path


def _create(optimizer_def: Any, variables: Any) -> train_state.TrainState:
  """Creates a state, and retries with frozen variables if that fails.

  T5X always freezes them, so its users' masks call `FrozenDict.copy({...})`.
  Other programs expect the parameters to stay in their own container type.
  """
  try:
    return train_state.TrainState.create(optimizer_def, variables)
  except (AttributeError, TypeError, ValueError):
    if isinstance(variables, dict):
      with contextlib.suppress(AttributeError, TypeError, ValueError):
        frozen = core.freeze(variables)
        return train_state.TrainState.create(optimizer_def, frozen)
    raise
