"""T5X's older manager, which saves and restores through checkpointers."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from trainstate import partitioning
from trainstate import train_state as state_lib
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._t5x import _checkpointers
from trainstate.checkpoints._t5x import _configs
from trainstate.checkpoints._t5x import _managers
from trainstate.checkpoints._t5x import _trainer
from trainstate.checkpoints._t5x import _transformations


class LegacyCheckpointer:
  """Combines a checkpointer that saves with one that restores.

  Args:
    save_checkpointer: The one that saves, if any.
    restore_checkpointer: The one that restores.
    strict: Not used: T5X applies it only to TensorFlow checkpoints.
  """

  def __init__(
    self,
    *,
    save_checkpointer: _checkpointers.Checkpointer | None = None,
    restore_checkpointer: _checkpointers.Checkpointer,
    strict: bool | None = False,
  ):
    self._saver, self._reader = save_checkpointer, restore_checkpointer

  def save(
    self,
    path: epath.PathLike,
    item: state_lib.TrainState,
    force: bool = False,
    custom_metadata: Mapping[str, Any] | None = None,
    state_transformation_fns: _transformations.SaveFns = (),
    *,
    concurrent_gb: float | None = 128,
  ) -> None:
    """Saves a state at its step, in the folder of `save_checkpointer`.

    Args:
      path: Not used, as in T5X.
      item: The state.
      force: Not used: a step is never overwritten.
      custom_metadata: JSON to keep with the step.
      state_transformation_fns: As for `Checkpointer.save`.
      concurrent_gb: As for `Checkpointer.save`.

    Raises:
      CheckpointError: There is no `save_checkpointer`, or its save failed.
    """
    if self._saver is None:
      raise _errors.CheckpointError(
        'This `LegacyCheckpointer` cannot save. Give it a `save_checkpointer`.'
      )
    extra: Any = {'metadata': custom_metadata} if custom_metadata else {}
    self._saver.save(
      item, state_transformation_fns, concurrent_gb=concurrent_gb, **extra
    )

  def restore(
    self,
    path: epath.PathLike,
    item: state_lib.TrainState | None = None,
    state_transformation_fns: _transformations.RestoreFns = (),
    fallback_state: Mapping[str, Any] | None = None,
    lazy_parameters: bool = False,
  ) -> state_lib.TrainState:
    """Restores a checkpoint.

    Args:
      path: The checkpoint.
      item: Not used: `restore_checkpointer` knows the state's structure.
      state_transformation_fns: As for `Checkpointer.restore`.
      fallback_state: As for `Checkpointer.restore`.
      lazy_parameters: As for `Checkpointer.restore`.

    Returns:
      The state.

    Raises:
      CheckpointError: As for `Checkpointer.restore`.
    """
    return self._reader.restore(
      path=path,
      state_transformation_fns=state_transformation_fns,
      fallback_state=fallback_state,
      lazy_parameters=lazy_parameters,
    )


class LegacyCheckpointManager:
  """Saves synchronously, and restores, through the configs' `checkpointer_cls`.

  Args:
    save_cfg: How to save, if at all.
    restore_cfg: How to restore.
    train_state_shape: A state, which may be abstract.
    partitioner: Shards what is restored.
    ds_iter: As for `create_orbax_checkpoint_manager`.
    model_dir: As for `create_orbax_checkpoint_manager`.
  """

  def __init__(
    self,
    *,
    save_cfg: _configs.SaveCheckpointConfig | None,
    restore_cfg: _configs.RestoreCheckpointConfig | None,
    train_state_shape: state_lib.TrainState,
    partitioner: partitioning.BasePartitioner,
    ds_iter: iterators.Iterators | None = None,
    model_dir: epath.PathLike | None = None,
  ):
    self._manager = _managers.Builder(
      save_cfg, restore_cfg, train_state_shape, partitioner, ds_iter, model_dir
    ).build(use_orbax=False)
    self._can_save = save_cfg is not None and bool(model_dir)

  def save(
    self,
    train_state: state_lib.TrainState,
    state_transformation_fns: _transformations.SaveFns = (),
  ) -> None:
    """Saves at the state's step.

    Args:
      train_state: The state.
      state_transformation_fns: As for `Checkpointer.save`.

    Raises:
      CheckpointError: There is no `save_cfg` or `model_dir`, or it failed.
    """
    if not self._can_save:
      raise _errors.CheckpointError(
        'This manager cannot save. Give it a `save_cfg` and a `model_dir`.'
      )
    self._manager.save(train_state, state_transformation_fns)

  def restore(
    self,
    paths: epath.PathLike | Sequence[epath.PathLike] | None,
    restore_cfg: _configs.RestoreCheckpointConfig | None = None,
    fallback_state: Mapping[str, Any] | None = None,
  ) -> state_lib.TrainState | list[state_lib.TrainState] | None:
    """Restores each path.

    Args:
      paths: As for `utils.restore`.
      restore_cfg: As for `utils.restore`.
      fallback_state: As for `utils.restore`.

    Returns:
      The state, or a list for several paths; `None` without a config or a path.

    Raises:
      CheckpointError: As for `utils.restore`.
    """
    return _trainer.restore(self._manager, paths, restore_cfg, fallback_state)

  def wait_until_finished(self) -> None:
    """Returns at once, since saves block."""

  def close(self) -> None:
    """Returns at once, since the folder is claimed only during a save."""
