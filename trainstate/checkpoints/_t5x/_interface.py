"""T5X's checkpoint manager, which saves in the background."""

from collections.abc import Callable, Iterator, Mapping, Sequence
import contextlib
from typing import Any
import weakref

from absl import logging
from etils import epath
import jax
import numpy as np

from trainstate import partitioning
from trainstate import train_state as state_lib
from trainstate._compat import _gin
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts
from trainstate.checkpoints._t5x import _checkpointers
from trainstate.checkpoints._t5x import _keeping
from trainstate.checkpoints._t5x import _transformations


@_gin.configurable('trainstate.checkpoints')
class OrbaxCheckpointManagerInterface(_checkpointers.Base):
  """Saves a run in the background, every `period` steps or at given ones.

  From its first save until `close`, it is the folder's only writer. In a job
  with several processes, all of them make the same calls.

  Attributes:
    directory: The run's folder.
  """

  def __init__(
    self,
    directory: epath.PathLike,
    train_state: state_lib.TrainState,
    partitioner: partitioning.BasePartitioner | None,
    dataset_iterator: iterators.Iterators | None = None,
    save_dtype: jax.typing.DTypeLike | None = None,
    restore_dtype: jax.typing.DTypeLike | None = None,
    keep: int | None = None,
    period: int | None = 1,
    checkpoint_steps: Sequence[int] | None = None,
    keep_dataset_checkpoints: int | None = None,
    force_keep_period: int | None = None,
    metric_name_to_monitor: str | None = None,
    metric_mode: str = 'max',
    keep_checkpoints_without_metrics: bool = True,
  ):
    """Sets when to save, and which steps to keep.

    Args:
      directory: The run's folder, on a disk or in a bucket.
      train_state: As for `Checkpointer`.
      partitioner: As for `Checkpointer`.
      dataset_iterator: As for `Checkpointer`.
      save_dtype: As for `Checkpointer`.
      restore_dtype: As for `Checkpointer`.
      keep: How many of the highest steps to keep or, with a metric, of the
        best; by default all.
      period: A save is due on the multiples of this.
      checkpoint_steps: A save is due on these steps too.
      keep_dataset_checkpoints: Unused: a data position is part of its step.
      force_keep_period: As for `SaveBestCheckpointer`.
      metric_name_to_monitor: As for `SaveBestCheckpointer`.
      metric_mode: As for `SaveBestCheckpointer`.
      keep_checkpoints_without_metrics: As for `SaveBestCheckpointer`.

    Raises:
      CheckpointError: An argument is out of its range.
    """
    keeping = _keeping.Keeping(
      keep,
      force_keep_period,
      metric_name_to_monitor,
      metric_mode,
      keep_checkpoints_without_metrics,
    )
    super().__init__(
      directory,
      keeping,
      train_state,
      partitioner,
      dataset_iterator,
      save_dtype,
      restore_dtype,
    )
    self.directory = self._manager.directory
    self._period, self._steps = period, set(checkpoint_steps or ())
    self._last_step: int | None = None  # Until the run is listed.
    self._resumed: list[Callable[[], object]] = []
    # For `use_orbax=False`: saves block, and use a config's own classes.
    self._blocks = False
    self._saver: _checkpointers.Checkpointer | None = None
    self._reader: _checkpointers.Checkpointer | None = None

  def should_save(self, step: int) -> bool:
    """Says whether a save is due.

    The run is listed once, at the first step that is due, and all hosts get the
    first host's answer. From then on the manager counts its own saves.

    Args:
      step: The step.

    Returns:
      Whether the step is due, and later than every saved one.

    Raises:
      CheckpointError: The run cannot be listed.
    """
    step = int(step)
    if not (step in self._steps or (self._period and step % self._period == 0)):
      return False
    if self._last_step is None:
      with _hosts.Group('`should_save`') as group:
        self._last_step = group.lead(self._last_intact_step)
    return step > self._last_step

  def _last_intact_step(self) -> int:
    steps = reversed(self._manager.all_steps())
    return next(filter(self._manager._run.holds, steps), -1)

  @contextlib.contextmanager
  def _forgetting_on_failure(self) -> Iterator[None]:
    try:
      yield
    except BaseException:
      self._last_step = None
      raise

  def save(
    self,
    train_state: state_lib.TrainState,
    state_transformation_fns: _transformations.SaveFns = (),
    force: bool = True,
    *,
    metrics: Mapping[str, float] | None = None,
  ) -> bool:
    """Starts a save at the state's step; the state may be donated at once.

    Args:
      train_state: The state.
      state_transformation_fns: Change its state dict first, in this order.
      force: Save even if `should_save` says no.
      metrics: Numbers by which `metric_name_to_monitor` ranks the step.

    Returns:
      Whether it saves. The very state that `restore` has just read from this
      run is not saved again.

    Raises:
      CheckpointError: The last save failed, this step or a later one exists,
        or another job writes to the folder.
    """
    if self._is_resumed(train_state):
      logging.info('%s has this state already.', self.directory)
      return False
    if not (force or self.should_save(int(train_state.step))):
      return False
    functions = state_transformation_fns
    with self._forgetting_on_failure():
      if self._saver is not None:
        options: Any = {} if metrics is None else {'metrics': metrics}
        self._saver.save(train_state, functions, **options)
      else:
        with self._manager if self._blocks else contextlib.nullcontext():
          self._save(self._manager, train_state, functions, metrics)
    self._last_step, self._resumed = int(train_state.step), []
    return True

  def _is_resumed(self, state: state_lib.TrainState) -> bool:
    leaves = jax.tree.leaves(state) if self._resumed else []
    return 0 < len(leaves) == len(self._resumed) and all(
      leaf is known() for leaf, known in zip(leaves, self._resumed)
    )

  def restore(
    self,
    step: int | None = None,
    path: epath.PathLike | None = None,
    fallback_state: Mapping[str, Any] | None = None,
    state_transformation_fns: _transformations.RestoreFns = (),
    lazy_parameters: bool = False,
    **options: Any,
  ) -> state_lib.TrainState:
    """Restores a step, by default the latest, or the checkpoint at `path`.

    Args:
      step: As for `Checkpointer.restore`.
      path: As for `Checkpointer.restore`.
      fallback_state: As for `Checkpointer.restore`, where it comes fourth.
      state_transformation_fns: As for `Checkpointer.restore`.
      lazy_parameters: As for `Checkpointer.restore`.
      **options: As for `Checkpointer.restore`.

    Returns:
      A state of the form that the manager was made with.

    Raises:
      CheckpointError: As for `Checkpointer.restore`.
    """
    functions = state_transformation_fns
    if self._reader is None:
      state = self._restore(
        step, path, functions, fallback_state, lazy_parameters, options
      )
    else:
      if lazy_parameters:
        options['lazy_parameters'] = True
      state = self._reader.restore(
        step=step,
        path=path,
        state_transformation_fns=functions,
        fallback_state=fallback_state,
        **options,
      )
    if path is None:
      is_own = not (options or _transformations.effective(functions or ()))
    else:
      folder = _files.absolute(path)
      is_own = folder.parent == self.directory and (
        _detect.step_number(folder.name) == int(state.step)
      )
    leaves = jax.tree.leaves(state) if is_own else []
    self._resumed = [_reference(leaf) for leaf in leaves]
    return state

  def wait_until_finished(self) -> None:
    """Waits until the last save is durable.

    Raises:
      CheckpointError: It failed.
    """
    with self._forgetting_on_failure():
      self._manager.wait()

  def close(self) -> None:
    """Waits for the last save, and lets another writer have the folder.

    Raises:
      CheckpointError: The last save failed.
    """
    self._last_step, self._resumed = None, []
    self._manager.close()


def _reference(leaf: object) -> Callable[[], object]:
  """Gives a leaf back later, without keeping an array alive."""
  if isinstance(leaf, jax.Array):
    return weakref.ref(leaf)
  if isinstance(leaf, np.ndarray):  # It may be changed in place.
    return lambda: None
  return lambda: leaf
