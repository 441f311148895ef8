"""The base class of T5X's checkpointers and of its checkpoint manager."""

from collections.abc import Iterator, Mapping
import contextlib
from typing import Any, NoReturn
import warnings

from etils import epath
import jax

from trainstate import partitioning
from trainstate import train_state as state_lib
from trainstate._compat import _left_out
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._run import _retention
from trainstate.checkpoints._run import _saver
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts
from trainstate.checkpoints._t5x import _advice
from trainstate.checkpoints._t5x import _keeping
from trainstate.checkpoints._t5x import _template
from trainstate.checkpoints._t5x import _transformations


class Base:
  """Saves and restores states of one structure in the folder of a run.

  The settings have the names of T5X's attributes. Each call reads them again,
  since programs assign to them between calls.
  """

  _force_keep_period: int | None = None
  _metric_name_to_monitor: str | None = None
  _metric_mode = 'max'
  _keep_checkpoints_without_metrics = True

  def __init__(
    self,
    train_state: state_lib.TrainState,
    partitioner: partitioning.BasePartitioner | None,
    directory: epath.PathLike,
    iterator: iterators.Iterators | None,
    keep: int | None,
    save_dtype: jax.typing.DTypeLike | None,
    restore_dtype: jax.typing.DTypeLike | None,
    keep_dataset_checkpoints: int | None,
  ):
    iterators.named(iterator)  # Raises now if the iterator cannot be saved.
    self._train_state = _template.abstract(train_state)
    self._partitioner, self._folder = partitioner, _files.absolute(directory)
    self._saved_iterator = self._restored_iterator = iterator
    self._save_dtype, self.restore_dtype = save_dtype, restore_dtype
    self.keep, self.keep_dataset_checkpoints = keep, keep_dataset_checkpoints
    self._policy()  # Raises now if a setting is out of its range.

  def _retention_settings(self) -> dict[str, Any]:
    """Returns the arguments that say which steps to keep, as they are now."""
    return dict(
      keep=self.keep,
      force_keep_period=self._force_keep_period,
      metric_name_to_monitor=self._metric_name_to_monitor,
      metric_mode=self._metric_mode,
      keep_checkpoints_without_metrics=self._keep_checkpoints_without_metrics,
    )

  def _policy(self) -> _retention.Policy:
    return _keeping.policy(self._folder, **self._retention_settings())

  @property
  def _template(self) -> _template.Template:
    return _template.Template(
      self._train_state, self._partitioner, self.restore_dtype
    )

  def _wait_for_save(self) -> None:
    """Waits for the save that is running in the background, if there is one."""

  def _step_folders(self) -> dict[int, epath.Path]:
    self._wait_for_save()
    return _steps.settled(self._folder, _steps.Run.steps, _steps.Run)

  def all_steps(self) -> list[int]:
    """Returns the finished steps, in order."""
    return list(self._step_folders())

  def latest_step(self) -> int | None:
    """Returns the last of `all_steps`, or `None`."""
    self._wait_for_save()
    return _steps.latest(self._folder, _steps.Run)

  def restore_from_tf_checkpoint(self, *args: Any, **kwargs: Any) -> NoReturn:
    """Raises an error, since trainstate does not read TensorFlow checkpoints.

    Args:
      *args: T5X's arguments.
      **kwargs: T5X's arguments.

    Raises:
      CheckpointError: Always.
    """
    raise _errors.CheckpointError(
      'trainstate leaves out `restore_from_tf_checkpoint` and '
      f'`convert_from_tf_checkpoint`: {_left_out.TENSORFLOW}'
    )

  def _save(
    self,
    saver: _saver.Saver,
    state: state_lib.TrainState,
    functions: _transformations.SaveFns,
    **options: Any,
  ) -> bool:
    """Starts a save, or returns False if the step holds this state already."""
    with _hosts.Group('the transformations of a save'):
      self._warn_of_unused_settings(options['metrics'])
      policy = self._policy()
      if (step := int(state.step)) < 0:
        raise _errors.CheckpointError(
          f'Cannot save step {step}, which is negative. Set it with '
          '`state.replace_step`.'
        )
      tree = _transformations.tree_to_save(state, self._save_dtype, functions)
    options['iterator'] = self._saved_iterator
    with _advice.for_checkpointer():
      return saver.save(step, tree, policy, options)

  def _warn_of_unused_settings(
    self, metrics: Mapping[str, float] | None
  ) -> None:
    """Warns about each setting that has no effect on this save."""
    name = self._metric_name_to_monitor
    if metrics and name is not None and name not in metrics:
      warnings.warn(
        f'`metric_name_to_monitor` is {name!r}, but this step has only '
        f"{list(metrics)}. Unless TensorBoard's files have it, the step counts "
        'as one without metrics.',
        stacklevel=4,
      )
    if self.keep_dataset_checkpoints and self._saved_iterator is not None:
      warnings.warn(
        '`keep_dataset_checkpoints` has no effect: a data position is part of '
        'its step, and is deleted with it. Use `keep` to limit both.',
        stacklevel=4,
      )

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
    self._wait_for_save()
    with _advice.for_checkpointer():
      return self._template.restore(
        self._folder if path is None else path,
        step,
        functions,
        fallback_state,
        lazy_parameters,
        self._restored_iterator,
        options,
      )


@contextlib.contextmanager
def blocking(saver: _saver.Saver) -> Iterator[_saver.Saver]:
  """Waits for the save and releases the folder when the block ends."""
  with saver.lock:
    try:
      yield saver
    finally:
      saver.release()
      saver.wait()
