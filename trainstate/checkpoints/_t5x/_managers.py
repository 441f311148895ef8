"""Builds the checkpoint manager that a trainer's two configs describe."""

import dataclasses
import functools
from typing import Any
import warnings

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._t5x import _checkpointers
from trainstate.checkpoints._t5x import _configs
from trainstate.checkpoints._t5x import _interface

_Manager = _interface.OrbaxCheckpointManagerInterface


@dataclasses.dataclass(frozen=True)
class Builder:
  """Builds a manager from a save config and a restore config."""

  save: _configs.SaveCheckpointConfig | None
  restore: _configs.RestoreCheckpointConfig | None
  state: Any
  partitioner: Any
  iterator: Any
  model_dir: epath.PathLike | None

  def build(self, use_orbax: bool) -> _Manager:
    """Returns the manager. Without `use_orbax`, it calls the checkpointers."""
    save, restore = self.save, self.restore
    saves_data = save is not None and save.save_dataset
    restores_data = restore is not None and restore.restore_dataset
    saver = reader = None
    settings = _without_none(
      dataset_iterator=self._iterator(saves_data or restores_data)
    )
    if restore is not None:
      reader = self._checkpointer(
        restore.checkpointer_cls,
        use_orbax,
        dataset_iterator=self.iterator if restores_data else None,
        restore_dtype=restore.dtype,
      )
      settings |= _without_none(restore_dtype=restore.dtype)
    if save is not None:
      saver = self._checkpointer(
        save.checkpointer_cls,
        use_orbax,
        dataset_iterator=self.iterator if saves_data else None,
        save_dtype=save.dtype,
        keep=save.keep,
      )
      settings |= {'period': save.period} | _without_none(
        save_dtype=save.dtype,
        keep=save.keep,
        checkpoint_steps=save.checkpoint_steps,
        keep_dataset_checkpoints=save.keep_dataset_checkpoints,
      )
    if isinstance(saver, _checkpointers.Checkpointer):
      # Only the instance knows the settings that gin has bound for its class.
      keeping = saver._retention_settings()
      if not isinstance(saver, _checkpointers.SaveBestCheckpointer):
        keeping = {'keep': keeping['keep']}
      settings |= _without_none(
        save_dtype=saver._save_dtype,
        keep_dataset_checkpoints=saver.keep_dataset_checkpoints,
        **keeping,
      )
    manager = self._manager_class()(
      directory=self._directory(),
      train_state=self.state,
      partitioner=self.partitioner,
      **settings,
    )
    if isinstance(manager, _Manager):
      # A run may save its data position, yet start from weights without one.
      if restore is not None and not restore.restore_dataset:
        manager._restored_iterator = None
      if save is not None and not save.save_dataset:
        manager._saved_iterator = None
      if not use_orbax:
        manager._blocks, manager._writer, manager._reader = True, saver, reader
    return manager

  def _iterator(self, wanted: bool) -> Any:
    """Returns the data iterator if it is wanted, and warns if there is none."""
    if wanted and self.iterator is None:
      warnings.warn(
        'A config has `save_dataset` or `restore_dataset`, which does nothing '
        'without a `ds_iter`.',
        stacklevel=2,
      )
    return self.iterator if wanted else None

  def _directory(self) -> epath.PathLike:
    paths = _configs.as_list(self.restore.path if self.restore else None)
    if not (self.model_dir or paths):
      raise _errors.CheckpointError(
        'The manager needs a folder. Pass `model_dir`, or a restore config.'
      )
    return self.model_dir or paths[0]

  def _manager_class(self) -> _configs.ManagerFactory:
    """Returns the configs' class, preferring one with bound arguments."""
    classes = [c.checkpoint_manager_cls for c in (self.save, self.restore) if c]
    if len(names := set(map(_name, classes))) > 1:
      raise _errors.CheckpointError(
        'The save and restore configs must have the same '
        f'`checkpoint_manager_cls`, and they have {sorted(names)}.'
      )
    bound = [each for each in classes if each is not _Manager]
    return bound[0] if bound else _Manager

  def _checkpointer(
    self, cls: _configs.CheckpointerFactory, use_orbax: bool, **settings: Any
  ) -> Any:
    """Instantiates a `checkpointer_cls`, or returns `None` for the default."""
    if cls is _checkpointers.Checkpointer:
      return None
    checkpointer = cls(
      train_state=self.state,
      partitioner=self.partitioner,
      checkpoints_dir=self._directory(),
      **_without_none(**settings),
    )
    if use_orbax and any(
      getattr(type(checkpointer), name, None)
      is not getattr(_checkpointers.Checkpointer, name)
      for name in ('save', 'restore')
    ):
      warnings.warn(
        'A manager that saves in the background does not call the `save` and '
        f'`restore` of the `checkpointer_cls` {_name(cls)}. Pass '
        'use_orbax=False to `create_checkpoint_manager_and_restore`, or '
        'override them in a `checkpoint_manager_cls`.',
        stacklevel=2,
      )
    return checkpointer


def _without_none(**settings: Any) -> dict[str, Any]:
  """Drops the settings that are `None`, which would override gin's bindings."""
  return {name: x for name, x in settings.items() if x is not None}


def _name(cls: Any) -> str:
  """Returns a class's full name, even if gin or `partial` has wrapped it."""
  while isinstance(cls, functools.partial):
    cls = cls.func
  return f'{cls.__module__}.{getattr(cls, "__qualname__", cls)}'
