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
class Recipe:
  """The arguments of `create_orbax_checkpoint_manager`."""

  save: _configs.SaveCheckpointConfig | None
  restore: _configs.RestoreCheckpointConfig | None
  state: Any
  partitioner: Any
  iterator: Any
  model_dir: epath.PathLike | None

  def manager(self, use_orbax: bool) -> _Manager:
    """The manager; without `use_orbax`, one that uses the checkpointers."""
    save, restore = self.save, self.restore
    saves_data = save is not None and save.save_dataset
    restores_data = restore is not None and restore.restore_dataset
    saver = reader = None
    settings = _given(
      dataset_iterator=self._iterator(saves_data or restores_data)
    )
    if restore is not None:
      reader = self._checkpointer(
        restore.checkpointer_cls,
        use_orbax,
        dataset_iterator=self.iterator if restores_data else None,
        restore_dtype=restore.dtype,
      )
      settings |= _given(restore_dtype=restore.dtype)
    if save is not None:
      saver = self._checkpointer(
        save.checkpointer_cls,
        use_orbax,
        dataset_iterator=self.iterator if saves_data else None,
        save_dtype=save.dtype,
        keep=save.keep,
      )
      settings |= {'period': save.period} | _given(
        save_dtype=save.dtype,
        keep=save.keep,
        checkpoint_steps=save.checkpoint_steps,
        keep_dataset_checkpoints=save.keep_dataset_checkpoints,
      )
    if isinstance(saver, _checkpointers.Checkpointer):
      keeping = saver._keeping()
      if not isinstance(saver, _checkpointers.SaveBestCheckpointer):
        keeping = {'keep': keeping['keep']}
      settings |= _given(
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
      # A run that saves its position may start from weights that have none.
      if restore is not None and not restore.restore_dataset:
        manager._restored_iterator = None
      if save is not None and not save.save_dataset:
        manager._saved_iterator = None
      if not use_orbax:
        manager._blocks, manager._writer, manager._reader = True, saver, reader
    return manager

  def _iterator(self, wanted: bool) -> Any:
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
    if cls is _checkpointers.Checkpointer:
      return None
    checkpointer = cls(
      train_state=self.state,
      partitioner=self.partitioner,
      checkpoints_dir=self._directory(),
      **_given(**settings),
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


def _given(**settings: Any) -> dict[str, Any]:
  """The settings that are not `None`, which would override gin's bindings."""
  return {name: x for name, x in settings.items() if x is not None}


def _name(cls: Any) -> str:
  """The same for a class, gin's stand-in for it, and a `partial` of either."""
  while isinstance(cls, functools.partial):
    cls = cls.func
  return f'{cls.__module__}.{getattr(cls, "__qualname__", cls)}'
