"""T5X's blocking checkpointers, and what they share with its manager."""

from collections.abc import Mapping
import dataclasses
import math
import threading
from typing import Any, NoReturn

from etils import epath
import jax

from trainstate import partitioning
from trainstate import train_state as state_lib
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._run import _manager
from trainstate.checkpoints._storage import _hosts
from trainstate.checkpoints._t5x import _advice
from trainstate.checkpoints._t5x import _keeping
from trainstate.checkpoints._t5x import _template
from trainstate.checkpoints._t5x import _transformations


class Base:
  """A run's folder, and the form of its state."""

  def __init__(
    self,
    directory: epath.PathLike,
    keeping: _keeping.Keeping,
    train_state: state_lib.TrainState,
    partitioner: partitioning.BasePartitioner | None,
    iterator: iterators.Iterators | None,
    save_dtype: jax.typing.DTypeLike | None,
    restore_dtype: jax.typing.DTypeLike | None,
  ):
    iterators.named(iterator)
    self._template = _template.Template(train_state, partitioner, restore_dtype)
    self._saved_iterator = self._restored_iterator = iterator
    self._save_dtype, self._keeping = save_dtype, keeping
    self._manager = keeping.manager(directory)

  def all_steps(self) -> list[int]:
    """Returns the finished steps, in order."""
    return self._manager.all_steps()

  def latest_step(self) -> int | None:
    """Returns the last of `all_steps`, or `None`."""
    return self._manager.latest_step()

  def _save(
    self,
    manager: _manager.CheckpointManager,
    state: state_lib.TrainState,
    functions: _transformations.SaveFns,
    metrics: Mapping[str, float] | None,
  ) -> None:
    self._keeping.check_metrics(metrics)
    with _hosts.Group('the transformations of a save'):
      step = int(state.step)
      tree = _transformations.to_save(state, self._save_dtype, functions)
    with _advice.for_checkpointer():
      manager.save(step, tree, metrics=metrics, iterator=self._saved_iterator)

  def _restore(
    self,
    step: int | None,
    path: epath.PathLike | None,
    functions: _transformations.RestoreFns,
    fallback_state: Mapping[str, Any] | None,
    lazy_parameters: bool,
    options: Mapping[str, Any],
  ) -> state_lib.TrainState:
    if step is not None and path is not None:
      raise _errors.CheckpointError(
        'At most one of `step` or `path` may be provided.'
      )
    self._manager._saver.settle()
    with _advice.for_checkpointer():
      return self._template.restore(
        self._manager.directory if path is None else path,
        step,
        functions,
        fallback_state,
        lazy_parameters,
        self._restored_iterator,
        options,
      )


class Checkpointer(Base):
  """Saves the steps of a run, blocking, and restores them onto the mesh.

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
    """Keeps the state's form, and none of its arrays.

    Args:
      train_state: A state, which may be abstract.
      partitioner: Shards what is restored, unless `params_on_devices` is off.
      checkpoints_dir: The run's folder, on a disk or in a bucket.
      dataset_iterator: A data iterator with `get_state` and `set_state`.
      keep: How many of the highest steps to keep; by default all.
      save_dtype: The float type to save parameters in; by default their own.
      restore_dtype: The float type to restore them in; by default as stored.
      keep_dataset_checkpoints: Unused: a data position is part of its step.

    Raises:
      CheckpointError: `keep` is negative, or the iterator has no `get_state`.
    """
    super().__init__(
      checkpoints_dir or '.',
      _keeping.Keeping(keep),
      train_state,
      partitioner,
      dataset_iterator,
      save_dtype,
      restore_dtype,
    )
    self.checkpoints_dir, self.keep = checkpoints_dir, keep
    self._saving = threading.Lock()

  def save(
    self,
    train_state: state_lib.TrainState,
    state_transformation_fns: _transformations.SaveFns = (),
    *,
    concurrent_gb: float | None = 128,
    metrics: Mapping[str, float] | None = None,
  ) -> None:
    """Saves at the state's step, and prunes the run. All hosts call it.

    Args:
      train_state: The state.
      state_transformation_fns: Change its state dict first, in this order.
      concurrent_gb: Bounds the copy of the state in each host's memory, in
        units of 10^9 bytes. `None` and 0 set no bound.
      metrics: Numbers by which `SaveBestCheckpointer` ranks the step.

    Raises:
      CheckpointError: This step or a later one exists, another job writes to
        the folder, or the storage failed.
    """
    bound = _max_host_bytes(concurrent_gb)
    with (
      self._saving,
      self._keeping.manager(self._manager.directory, bound) as manager,
    ):
      self._save(manager, train_state, state_transformation_fns, metrics)

  def restore(
    self,
    step: int | None = None,
    path: epath.PathLike | None = None,
    state_transformation_fns: _transformations.RestoreFns = (),
    fallback_state: Mapping[str, Any] | None = None,
    lazy_parameters: bool = False,
    **options: Any,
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
      A state of the form that the checkpointer was made with.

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
      options,
    )

  def restore_from_tf_checkpoint(self, *args: Any, **kwargs: Any) -> NoReturn:
    """Refuses, since TensorFlow checkpoints are not read.

    Args:
      *args: T5X's arguments.
      **kwargs: T5X's arguments.

    Raises:
      CheckpointError: Always.
    """
    raise _errors.CheckpointError(
      'trainstate does not read TensorFlow checkpoints. Convert it with T5X '
      'first, or use a T5X or safetensors release of the model.'
    )

  convert_from_tf_checkpoint = restore_from_tf_checkpoint


class SaveBestCheckpointer(Checkpointer):
  """A `Checkpointer` that keeps the best steps, and the latest.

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
      keep_dataset_checkpoints: Unused: a data position is part of its step.

    Raises:
      CheckpointError: An argument is out of its range.
    """
    super().__init__(
      train_state,
      partitioner,
      checkpoints_dir,
      dataset_iterator,
      keep=keep,
      save_dtype=save_dtype,
      restore_dtype=restore_dtype,
    )
    self._keeping = dataclasses.replace(
      self._keeping,
      force_keep_period=force_keep_period,
      metric_name_to_monitor=metric_name_to_monitor,
      metric_mode=metric_mode,
      keep_checkpoints_without_metrics=keep_checkpoints_without_metrics,
    )


def _max_host_bytes(concurrent_gb: float | None) -> int | None:
  if not concurrent_gb or concurrent_gb == math.inf:
    return None
  if not concurrent_gb > 0:
    raise _errors.CheckpointError(
      f'`concurrent_gb` is {concurrent_gb!r}. Give a positive number, or None.'
    )
  return math.ceil(concurrent_gb * 1e9)
