"""T5X's checkpointers, whose `save` returns when the step is written."""

from collections.abc import Mapping
import math
import threading
from typing import Any, Unpack

from etils import epath
import jax

from trainstate import partitioning
from trainstate import train_state as state_lib
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._run import _run_folder
from trainstate.checkpoints._run import _saver
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._t5x import _base
from trainstate.checkpoints._t5x import _positions
from trainstate.checkpoints._t5x import _transformations


class Checkpointer(_base.Base):
  """Saves the steps of a run synchronously, and restores them onto the mesh.

  `keep`, `checkpoints_dir` and `restore_dtype` are attributes too, which may be
  set between calls.

  Examples:
    >>> import jax.numpy as jnp
    >>> from trainstate import TrainState, checkpoints, optimizers, partitioning
    >>> variables = {'params': {'w': jnp.ones(2)}}
    >>> state = TrainState.create(optimizers.sgd(0.1), variables)
    >>> partitioner = partitioning.PjitPartitioner(num_partitions=1)
    >>> checkpointer = checkpoints.Checkpointer(state, partitioner, 'run')
    >>> checkpointer.save(state.replace_step(jnp.int32(7)))
    >>> int(checkpointer.restore().step)
    7
    >>> checkpointer.restore(lazy_parameters=True).params['w'].get()
    array([1., 1.], dtype=float32)
  """

  def __init__(
    self,
    train_state: state_lib.TrainState,
    partitioner: partitioning.BasePartitioner | None,
    checkpoints_dir: epath.PathLike,
    dataset_iterator: iterators.Iterators | None = None,
    *,
    keep: int | None = None,
    save_dtype: jax.typing.DTypeLike | None = None,
    restore_dtype: jax.typing.DTypeLike | None = None,
    keep_dataset_checkpoints: int | None = None,
  ):
    """Records the state's structure, and keeps none of its arrays.

    Args:
      train_state: A state, which may be abstract.
      partitioner: Shards what is restored, unless `params_on_devices` is off.
      checkpoints_dir: The run's folder, on a disk or in a bucket.
      dataset_iterator: A data iterator of Grain's kind or of CLU's.
      keep: How many of the highest steps to keep; by default all.
      save_dtype: The float type to save parameters in; by default their own.
      restore_dtype: The float type to restore them in; by default as stored.
      keep_dataset_checkpoints: Only warns: a data position is part of its step.

    Raises:
      CheckpointError: `keep` is negative, or the iterator cannot be saved.
    """
    super().__init__(
      train_state,
      partitioner,
      checkpoints_dir or '.',
      dataset_iterator,
      keep,
      save_dtype,
      restore_dtype,
      keep_dataset_checkpoints,
    )
    self._checkpoints_dir, self._saving = checkpoints_dir, threading.Lock()

  @property
  def checkpoints_dir(self) -> epath.PathLike:
    """The run's folder, as it was given."""
    return self._checkpoints_dir

  @checkpoints_dir.setter
  def checkpoints_dir(self, path: epath.PathLike) -> None:
    self._folder, self._checkpoints_dir = _files.absolute(path or '.'), path

  def all_dataset_checkpoint_steps(self) -> list[int]:
    """Returns those of `all_steps` that have a data position."""
    with _errors.translated('list', self._folder):
      folders = self._step_folders().items()
      return [step for step, path in folders if _positions.has_position(path)]

  def save(
    self,
    train_state: state_lib.TrainState,
    state_transformation_fns: _transformations.SaveFns = (),
    *,
    concurrent_gb: float | None = 128,
    metrics: Mapping[str, float] | None = None,
    metadata: Mapping[str, Any] | None = None,
  ) -> None:
    """Saves at the state's step, and prunes the run. All hosts call it.

    If the step holds this state already, it does nothing.

    Args:
      train_state: The state.
      state_transformation_fns: Change its state dict first, in this order.
      concurrent_gb: Bounds the copy of the state in each host's memory, in
        units of 10^9 bytes. `None` and 0 set no bound.
      metrics: Numbers by which `SaveBestCheckpointer` ranks the step.
      metadata: JSON to keep with the step.

    Raises:
      CheckpointError: The step holds another state, a later step exists,
        another job writes to the folder, or the storage failed.
    """
    run = _run_folder.RunFolder(self._folder)
    saver = _saver.Saver(run, _max_host_bytes(concurrent_gb), False)
    with self._saving, _base.blocking(saver):
      self._save(
        saver,
        train_state,
        state_transformation_fns,
        metrics=metrics,
        metadata=metadata,
      )

  def restore(
    self,
    step: int | None = None,
    path: epath.PathLike | None = None,
    state_transformation_fns: _transformations.RestoreFns = (),
    fallback_state: Mapping[str, Any] | None = None,
    lazy_parameters: bool = False,
    **options: Unpack[_rules.Options],
  ) -> state_lib.TrainState:
    """Restores a step, by default the latest, or the checkpoint at `path`.

    Args:
      step: A step of this run.
      path: Any checkpoint, in place of a step.
      state_transformation_fns: Change the stored state dict first. They need
        all of it in each host's memory, unless they are only a
        `RestoreCheckpointConfig`'s `assignment_map`.
      fallback_state: A state dict that fills what the checkpoint lacks.
      lazy_parameters: Read no array yet. Each leaf has `shape`, `dtype`,
        `astype(dtype)` and `get()`, which reads it onto the calling host.
      **options: The rules of `checkpoints.restore`, such as `allow_unused`.

    Returns:
      A state with the structure of the checkpointer's `train_state`.

    Raises:
      CheckpointError: There is no such checkpoint, it cannot be read, or it
        does not fit the state.
    """
    return self._restore(
      step,
      path,
      state_transformation_fns,
      fallback_state,
      lazy_parameters,
      dict(options),
    )

  #: Raises an error, since trainstate does not read TensorFlow checkpoints.
  convert_from_tf_checkpoint = _base.Base.restore_from_tf_checkpoint


class SaveBestCheckpointer(Checkpointer):
  """A `Checkpointer` that keeps the best steps, and the latest.

  It keeps the latest step, the multiples of `force_keep_period`, and the `keep`
  best of the others. A step without a metric is kept too or, if
  `keep_checkpoints_without_metrics` is false, ranks last.

  A step's metric is the one passed to `save`, or else the one in the
  TensorBoard files under `checkpoints_dir`, where `train/accuracy` is the tag
  `accuracy` in the subfolder `train`.
  """

  def __init__(
    self,
    train_state: state_lib.TrainState,
    partitioner: partitioning.BasePartitioner | None,
    checkpoints_dir: epath.PathLike,
    dataset_iterator: iterators.Iterators | None = None,
    *,
    keep: int | None = None,
    save_dtype: jax.typing.DTypeLike | None = None,
    restore_dtype: jax.typing.DTypeLike | None = None,
    metric_name_to_monitor: str = 'train/accuracy',
    metric_mode: str = 'max',
    keep_checkpoints_without_metrics: bool = True,
    force_keep_period: int | None = None,
    keep_dataset_checkpoints: int | None = None,
  ):
    """Sets which steps to keep.

    Args:
      train_state: As for `Checkpointer`.
      partitioner: As for `Checkpointer`.
      checkpoints_dir: As for `Checkpointer`.
      dataset_iterator: As for `Checkpointer`.
      keep: How many of the best steps to keep; by default all.
      save_dtype: As for `Checkpointer`.
      restore_dtype: As for `Checkpointer`.
      metric_name_to_monitor: The metric by which steps are ranked.
      metric_mode: Whether the `max` or the `min` is best.
      keep_checkpoints_without_metrics: Keep the steps that lack the metric.
      force_keep_period: Keep the steps that are multiples of this.
      keep_dataset_checkpoints: As for `Checkpointer`.

    Raises:
      CheckpointError: An argument is out of its range.
    """
    self._force_keep_period = force_keep_period
    self._metric_name_to_monitor = metric_name_to_monitor
    self._metric_mode = metric_mode
    self._keep_checkpoints_without_metrics = keep_checkpoints_without_metrics
    super().__init__(
      train_state,
      partitioner,
      checkpoints_dir,
      dataset_iterator,
      keep=keep,
      save_dtype=save_dtype,
      restore_dtype=restore_dtype,
      keep_dataset_checkpoints=keep_dataset_checkpoints,
    )


def _max_host_bytes(concurrent_gb: float | None) -> int | None:
  """Converts `concurrent_gb` to bytes, or to `None` if it sets no limit."""
  if not concurrent_gb or concurrent_gb == math.inf:
    return None
  if not concurrent_gb > 0:
    raise _errors.CheckpointError(
      f'`concurrent_gb` is {concurrent_gb!r}. Give a positive number, or None.'
    )
  return math.ceil(concurrent_gb * 1e9)
