"""The functions with which T5X's training script starts a run."""

from collections.abc import Mapping, Sequence
import functools
from typing import Any

from etils import epath
import jax

from trainstate import partitioning
from trainstate import train_state as state_lib
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts
from trainstate.checkpoints._t5x import _base
from trainstate.checkpoints._t5x import _configs
from trainstate.checkpoints._t5x import _initializer
from trainstate.checkpoints._t5x import _interface
from trainstate.checkpoints._t5x import _managers
from trainstate.checkpoints._t5x import _restoring


def get_first_valid_restore_config_and_paths(
  restore_cfgs: Sequence[_configs.RestoreCheckpointConfig],
) -> tuple[_configs.RestoreCheckpointConfig | None, list[str]]:
  """Finds the first config that has any checkpoint.

  All processes have to call it, and all get the same steps. A bucket has no
  empty folders, so a missing one there is passed over with a warning.

  Args:
    restore_cfgs: The configs, in order of preference.

  Returns:
    The config and its checkpoints, or `(None, [])`. The paths of the mode
    `specific` are returned unchecked.

  Raises:
    CheckpointError: A path is no folder, cannot be listed, or holds weights
      that cannot be read.
  """
  for config in restore_cfgs:
    found: list[str] = []
    for path in _configs.as_list(config.path):
      if config.mode != 'specific':
        with _hosts.Group('looking for checkpoints') as group:
          group.each(functools.partial(_check_folder, path, config.mode))
      found += _restoring.visit(path, config.mode, str, joint=True)
    if found:
      return config, found
  return None, []


def _check_folder(path: epath.PathLike, mode: str) -> None:
  root = _files.absolute(path)
  with _errors.translated('list', root):
    entry = _files.stat(root)
  if not (entry.is_folder if entry else not _files.is_local(root)):
    raise _errors.CheckpointError(
      f'{root} is not a folder, which the mode {mode!r} needs. Correct `path`, '
      "make the folder for a new run, or set mode='specific' for a file."
    )


def restore(
  checkpoint_manager: _interface.OrbaxCheckpointManagerInterface,
  paths: epath.PathLike | Sequence[epath.PathLike] | None,
  restore_cfg: _configs.RestoreCheckpointConfig | None,
  fallback_state: Mapping[str, Any] | None = None,
) -> state_lib.TrainState | list[state_lib.TrainState] | None:
  """Restores each path, with a config's functions, map and strictness.

  In the mode `latest`, a damaged step of the config's run is passed over for an
  earlier one, with a warning. All processes have to call it.

  Args:
    checkpoint_manager: The manager, which has the dtype and the data iterator.
    paths: The checkpoints.
    restore_cfg: The config.
    fallback_state: The result of `get_fallback_state`.

  Returns:
    The state, or a list for several paths; `None` without a config or a path.

  Raises:
    CheckpointError: A checkpoint cannot be read, or does not fit the state.
  """
  if restore_cfg is None or not paths:
    return None
  use = functools.partial(
    _restoring.restore, checkpoint_manager, restore_cfg, fallback_state
  )

  def one(path: epath.PathLike) -> state_lib.TrainState:
    try:
      return use(path)
    except _errors.DamagedError:
      run = _run_of_latest(path, restore_cfg)
      if run is not None:
        for state in _restoring.visit(run, 'latest', use, joint=joint):
          return state
      raise

  joint = (
    not isinstance(checkpoint_manager, _base.Base)
    or checkpoint_manager._template.is_on_devices
  )
  states = [one(path) for path in _configs.as_list(paths)]
  return states[0] if len(states) == 1 else states


def _run_of_latest(
  path: epath.PathLike, config: _configs.RestoreCheckpointConfig
) -> epath.Path | None:
  """Returns the run in which the mode `latest` found `path`, or else `None`."""
  folder = _files.absolute(path)
  if config.mode != 'latest' or _detect.step_number(folder.name) is None:
    return None
  runs = map(_files.absolute, _configs.as_list(config.path))
  return next(
    (x for x in runs if folder.parent in (x, x / 'checkpoints')), None
  )


def create_orbax_checkpoint_manager(
  *,
  save_cfg: _configs.SaveCheckpointConfig | None = None,
  restore_cfg: _configs.RestoreCheckpointConfig | None = None,
  train_state: state_lib.TrainState,
  partitioner: partitioning.BasePartitioner,
  ds_iter: iterators.Iterators | None = None,
  model_dir: epath.PathLike | None = None,
) -> _interface.OrbaxCheckpointManagerInterface:
  """Makes the manager that a trainer's configs describe.

  Args:
    save_cfg: Gives the dtype, when to save and what to keep, with the settings
      of a `SaveBestCheckpointer` as its `checkpointer_cls`.
    restore_cfg: Gives the dtype of what is restored.
    train_state: A state, which may be abstract.
    partitioner: Shards what is restored.
    ds_iter: The data iterator. It is saved only with `save_dataset`, and set
      only with `restore_dataset` or without a `restore_cfg`.
    model_dir: The run's folder; by default the path of `restore_cfg`.

  Returns:
    An instance of the configs' `checkpoint_manager_cls`.

  Raises:
    CheckpointError: The configs name different classes, or there is no folder.
  """
  return _managers.Builder(
    save_cfg, restore_cfg, train_state, partitioner, ds_iter, model_dir
  ).build(use_orbax=True)


def create_checkpoint_manager_and_restore(
  train_state_initializer: _initializer.TrainStateInitializer,
  partitioner: partitioning.BasePartitioner,
  restore_checkpoint_cfg: _configs.RestoreCheckpointConfig | None,
  restore_path: epath.PathLike | Sequence[epath.PathLike] | None,
  fallback_init_rng: jax.Array | None,
  save_checkpoint_cfg: _configs.SaveCheckpointConfig | None = None,
  model_dir: epath.PathLike | None = None,
  ds_iter: iterators.Iterators | None = None,
  use_orbax: bool = False,
) -> tuple[
  state_lib.TrainState | list[state_lib.TrainState] | None,
  _interface.OrbaxCheckpointManagerInterface,
]:
  """Makes a run's manager, and restores the state that the run starts from.

  Args:
    train_state_initializer: Gives the state's structure, and any fallback.
    partitioner: Shards what is restored.
    restore_checkpoint_cfg: How to restore, or `None`.
    restore_path: What to restore, or `None`. Both this and the config are
      results of `get_first_valid_restore_config_and_paths`.
    fallback_init_rng: The key for a config with `fallback_to_scratch`.
    save_checkpoint_cfg: How to save.
    model_dir: The run's folder; by default the path of the restore config.
    ds_iter: As for `create_orbax_checkpoint_manager`.
    use_orbax: Save in the background. Otherwise saves block, and go through the
      configs' `checkpointer_cls`. The stored format is the same.

  Returns:
    What `restore` returns, and the manager.

  Raises:
    CheckpointError: As for `create_orbax_checkpoint_manager` and `restore`.

  Examples:
    >>> import jax
    >>> from trainstate import optimizers, partitioning, utils
    >>> def init_fn(rng, input_shapes, input_types):
    ...   return {'params': {'w': jax.random.normal(rng, (4,))}}
    >>> partitioner = partitioning.PjitPartitioner(num_partitions=1)
    >>> initializer = utils.TrainStateInitializer(
    ...   optimizers.adam(0.1), init_fn, {}, partitioner
    ... )
    >>> config, paths = utils.get_first_valid_restore_config_and_paths(
    ...   [utils.RestoreCheckpointConfig('.')]
    ... )
    >>> state, manager = utils.create_checkpoint_manager_and_restore(
    ...   initializer, partitioner, config, paths, None, model_dir='.'
    ... )
    >>> state is None
    True
    >>> manager.save(initializer.from_scratch(jax.random.PRNGKey(0)))
    True
    >>> manager.all_steps()
    [0]
  """
  initializer, config = train_state_initializer, restore_checkpoint_cfg
  manager = _managers.Builder(
    save_checkpoint_cfg,
    config,
    initializer.global_train_state_shape,
    partitioner,
    ds_iter,
    model_dir,
  ).build(use_orbax)
  fallback = _restoring.get_fallback_state(
    config if restore_path else None,
    lambda rng: initializer.from_scratch(rng).state_dict(),
    fallback_init_rng,
  )
  return restore(manager, restore_path, config, fallback), manager
