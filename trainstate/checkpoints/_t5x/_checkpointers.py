"""T5X's three checkpointer classes, on `CheckpointManager`."""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
from typing import Any, NoReturn

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._run import _manager
from trainstate.checkpoints._t5x import _events
from trainstate.checkpoints._t5x import _states

_SaveFns = Sequence[_states.SaveStateTransformationFn]
_RestoreFns = Sequence[_states.RestoreStateTransformationFn]


class _BestManager(_manager.CheckpointManager):
  """Also finds a step's metric in the TensorBoard files of its folder."""

  def __init__(
    self,
    directory: epath.PathLike,
    keep: int | None,
    period: int | None,
    metric: str,
    mode: str,
    keep_unrated: bool,
  ):
    super().__init__(
      directory,
      keep_every=period if keep else None,
      keep_best=keep or None,
      best_metric=metric,
      best_mode=mode,
    )
    self._policy = dataclasses.replace(self._policy, keep_unrated=keep_unrated)
    self._run.rate = functools.partial(_with_logged, self.directory, metric)


def _with_logged(
  directory: epath.Path, metric: str, ratings: dict[int, dict[str, float]]
) -> dict[int, dict[str, float]]:
  logged = _events.scalars(directory, metric)
  return {
    step: {metric: logged[step], **own} if step in logged else own
    for step, own in ratings.items()
  }


class _Base:
  """What the three share."""

  _manager: _manager.CheckpointManager

  def __init__(
    self,
    train_state: Any,
    partitioner: Any,
    iterator: Any,
    save_dtype: Any,
    restore_dtype: Any,
  ):
    iterators.named(iterator)
    self._template = _states.Template(train_state, partitioner, restore_dtype)
    self._iterator, self._save_dtype = iterator, save_dtype

  def all_steps(self) -> list[int]:
    """The finished steps, in order."""
    return self._manager.all_steps()

  def latest_step(self) -> int | None:
    """The last of `all_steps`, or `None`."""
    return self._manager.latest_step()

  def _save(self, state: Any, functions: _SaveFns, metrics: Any) -> None:
    tree = _states.to_save(state, self._save_dtype, functions)
    self._manager.save(
      int(state.step), tree, metrics=metrics, iterator=self._iterator
    )

  def _restore(
    self,
    step: int | None,
    path: epath.PathLike | None,
    functions: _RestoreFns,
    fallback_state: Mapping[str, Any] | None,
    lazy_parameters: bool,
    options: Mapping[str, Any],
  ) -> Any:
    _states.refuse_lazy(lazy_parameters)
    if step is not None and path is not None:
      raise _errors.CheckpointError(
        'At most one of `step` or `path` may be provided.'
      )
    self._manager._settle()
    return self._template.restore(
      self._manager.directory if path is None else path,
      step,
      functions,
      fallback_state,
      self._iterator,
      options,
    )


class Checkpointer(_Base):
  """Blocking saves, and restores into the form of one state."""

  def __init__(
    self,
    train_state: Any,
    partitioner: Any,
    checkpoints_dir: epath.PathLike,
    dataset_iterator: Any = None,
    *,
    keep: int | None = None,
    save_dtype: Any = None,
    restore_dtype: Any = None,
    keep_dataset_checkpoints: int | None = None,
  ):
    """Keeps the state's form, and none of its arrays.

    Args:
      train_state: A state, which may be abstract.
      partitioner: Shards what is restored, unless `params_on_devices` is off.
      checkpoints_dir: The run's folder.
      dataset_iterator: A data iterator with `get_state` and `set_state`.
      keep: How many of the highest steps to keep; by default all.
      save_dtype: The float type to save parameters in; by default their own.
      restore_dtype: The float type to restore them in; by default as stored.
      keep_dataset_checkpoints: Unused: a data position is part of its step.
    """
    super().__init__(
      train_state, partitioner, dataset_iterator, save_dtype, restore_dtype
    )
    self.checkpoints_dir, self.keep = checkpoints_dir, keep
    self._manager = _manager.CheckpointManager(
      checkpoints_dir or '.', keep=keep or None
    )

  def save(
    self,
    train_state: Any,
    state_transformation_fns: _SaveFns = (),
    *,
    concurrent_gb: int = 128,
    metrics: Mapping[str, Any] | None = None,
  ) -> None:
    """Saves at the state's step. `concurrent_gb` bounds the host's copy."""
    self._manager._max_host_bytes = (
      int(concurrent_gb * 1e9) if concurrent_gb else None
    )
    with self._manager:
      self._save(train_state, state_transformation_fns, metrics)

  def restore(
    self,
    step: int | None = None,
    path: epath.PathLike | None = None,
    state_transformation_fns: _RestoreFns = (),
    fallback_state: Mapping[str, Any] | None = None,
    lazy_parameters: bool = False,
    **options: Any,
  ) -> Any:
    """Restores a step, by default the latest, or the checkpoint at `path`.

    Args:
      step: A step of this run.
      path: Any checkpoint, in place of a step.
      state_transformation_fns: Change the stored state dict first. They need
        all of it in each host's memory, which `options` do not.
      fallback_state: A state dict that fills what the checkpoint lacks.
      lazy_parameters: Not supported.
      **options: The rules of `checkpoints.restore`, such as `allow_unused`.
    """
    return self._restore(
      step,
      path,
      state_transformation_fns,
      fallback_state,
      lazy_parameters,
      options,
    )

  def restore_from_tf_checkpoint(self, *args: Any, **kwargs: Any) -> NoReturn:
    """Not supported."""
    raise _errors.CheckpointError(
      'trainstate does not read TensorFlow checkpoints. Convert it with T5X '
      'first, or use a T5X or safetensors release of the model.'
    )

  convert_from_tf_checkpoint = restore_from_tf_checkpoint


class SaveBestCheckpointer(Checkpointer):
  """Keeps the best `keep` steps, the latest, and multiples of a period.

  A step's metric is the one passed to `save`, or else the one in the
  TensorBoard files under `checkpoints_dir`, where `train/accuracy` is the tag
  `accuracy` in the subfolder `train`.
  """

  def __init__(
    self,
    train_state: Any,
    partitioner: Any,
    checkpoints_dir: epath.PathLike,
    dataset_iterator: Any = None,
    *,
    keep: int | None = None,
    save_dtype: Any = None,
    restore_dtype: Any = None,
    metric_name_to_monitor: str = 'train/accuracy',
    metric_mode: str = 'max',
    keep_checkpoints_without_metrics: bool = True,
    force_keep_period: int | None = None,
    keep_dataset_checkpoints: int | None = None,
  ):
    super().__init__(
      train_state,
      partitioner,
      checkpoints_dir,
      dataset_iterator,
      keep=keep,
      save_dtype=save_dtype,
      restore_dtype=restore_dtype,
    )
    self._manager = _BestManager(
      self._manager.directory,
      keep,
      force_keep_period,
      metric_name_to_monitor,
      metric_mode,
      keep_checkpoints_without_metrics,
    )


class OrbaxCheckpointManagerInterface(_Base):
  """Background saves, every `period` steps or at `checkpoint_steps`.

  The other arguments are those of `Checkpointer` and `SaveBestCheckpointer`.
  """

  def __init__(
    self,
    directory: epath.PathLike,
    train_state: Any,
    partitioner: Any,
    dataset_iterator: Any = None,
    save_dtype: Any = None,
    restore_dtype: Any = None,
    keep: int | None = None,
    period: int | None = 1,
    checkpoint_steps: Sequence[int] | None = None,
    keep_dataset_checkpoints: int | None = None,
    force_keep_period: int | None = None,
    metric_name_to_monitor: str | None = None,
    metric_mode: str = 'max',
    keep_checkpoints_without_metrics: bool = True,
  ):
    super().__init__(
      train_state, partitioner, dataset_iterator, save_dtype, restore_dtype
    )
    self._period, self._steps = period, set(checkpoint_steps or ())
    if metric_name_to_monitor is None:
      self._manager = _manager.CheckpointManager(
        directory,
        keep=keep or None,
        keep_every=force_keep_period if keep else None,
      )
    else:
      self._manager = _BestManager(
        directory,
        keep,
        force_keep_period,
        metric_name_to_monitor,
        metric_mode,
        keep_checkpoints_without_metrics,
      )
    self.directory = self._manager.directory

  def should_save(self, step: int) -> bool:
    """Whether `step` is due, and later than every saved one."""
    step = int(step)
    due = step in self._steps or bool(self._period and step % self._period == 0)
    return due and step > max(self.all_steps(), default=-1)

  def save(
    self,
    train_state: Any,
    state_transformation_fns: _SaveFns = (),
    force: bool = True,
    *,
    metrics: Mapping[str, Any] | None = None,
  ) -> bool:
    """Starts a save at the state's step, if forced or due, and says so."""
    if not (force or self.should_save(train_state.step)):
      return False
    self._save(train_state, state_transformation_fns, metrics)
    return True

  def restore(
    self,
    step: int | None = None,
    path: epath.PathLike | None = None,
    fallback_state: Mapping[str, Any] | None = None,
    state_transformation_fns: _RestoreFns = (),
    lazy_parameters: bool = False,
    **options: Any,
  ) -> Any:
    """As `Checkpointer.restore`, whose arguments come in another order."""
    return self._restore(
      step,
      path,
      state_transformation_fns,
      fallback_state,
      lazy_parameters,
      options,
    )

  def wait_until_finished(self) -> None:
    """Waits until the last save is on the disk, or raises its error."""
    self._manager.wait()

  def close(self) -> None:
    """Waits, and lets another writer have the folder."""
    self._manager.close()
