"""T5X's checkpoint manager, which saves in the background."""

from collections.abc import Callable, Iterator, Mapping, Sequence
import contextlib
import threading
from typing import Any, Unpack
import weakref

from etils import epath
import jax
import numpy as np

from trainstate import partitioning
from trainstate import train_state as state_lib
from trainstate._compat import _gin
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._run import _run_folder
from trainstate.checkpoints._run import _saver
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts
from trainstate.checkpoints._t5x import _base
from trainstate.checkpoints._t5x import _checkpointers
from trainstate.checkpoints._t5x import _transformations


@_gin.configurable('trainstate.checkpoints')
class OrbaxCheckpointManagerInterface(_base.Base):
  """Saves a run in the background, every `period` steps or at given ones.

  From its first save until `close`, it is the folder's only writer. In a job
  with several processes, all of them make the same calls.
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
      keep_dataset_checkpoints: As for `Checkpointer`.
      force_keep_period: As for `SaveBestCheckpointer`.
      metric_name_to_monitor: As for `SaveBestCheckpointer`.
      metric_mode: As for `SaveBestCheckpointer`.
      keep_checkpoints_without_metrics: As for `SaveBestCheckpointer`.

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
      directory,
      dataset_iterator,
      keep,
      save_dtype,
      restore_dtype,
      keep_dataset_checkpoints,
    )
    self._run = _run_folder.RunFolder(self._folder)
    self._saver = _saver.Saver(self._run, None, False)
    self._period, self._steps = period, set(checkpoint_steps or ())
    self._last_step: int | None = None  # None until the folder is listed.
    # References to the leaves that `restore` last read from this run.
    self._resumed: list[Callable[[], object]] = []
    # With `use_orbax=False`, saves block and use the configs' checkpointers.
    self._blocks = False
    self._writer: _checkpointers.Checkpointer | None = None
    self._reader: _checkpointers.Checkpointer | None = None

  @property
  def directory(self) -> epath.Path:
    """The run's folder."""
    return self._folder

  def _wait_for_save(self) -> None:
    self._saver.settle()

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
    if not self._is_due(step):
      return False
    if self._last_step is None:
      with _hosts.Group('`should_save`') as group:
        self._last_step = group.lead(self._last_intact_step)
    return step > self._last_step

  def _is_due(self, step: int) -> bool:
    period = self._period
    return step in self._steps or bool(period and step % period == 0)

  def _holds(self, step: int) -> bool:
    """Returns, on all hosts alike, whether the step is in the folder."""
    self._wait_for_save()
    with _hosts.Group(f'the save of step {step}') as group:
      return group.lead(lambda: self._run.holds(step))

  def _last_intact_step(self) -> int:
    """Returns the latest complete step, or -1 if there is none."""
    steps = reversed(self.all_steps())
    return next(filter(self._run.holds, steps), -1)

  @contextlib.contextmanager
  def _relisting_on_failure(self) -> Iterator[None]:
    """Makes `should_save` list the folder again if the block raises."""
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
      Whether it saves. A step that holds this state already is left as it is.

    Raises:
      CheckpointError: The last save failed, the step holds another state, a
        later step exists, or another job writes to the folder.
    """
    step, functions = int(train_state.step), state_transformation_fns
    if self._is_resumed(train_state) or not (
      force
      or self.should_save(step)
      # The save compares an existing step, which may be from another run.
      or (self._is_due(step) and self._holds(step))
    ):
      return False
    # After the main thread has ended, nobody would wait for a background save.
    blocks = self._blocks or not threading.main_thread().is_alive()
    with self._relisting_on_failure():
      if self._writer is not None:
        self._warn_of_unused_settings(None)
        # A subclass's `save` does not say whether it wrote anything.
        saved = not self._holds(step)
        options: Any = {} if metrics is None else {'metrics': metrics}
        self._writer.save(train_state, functions, **options)
      else:
        with (
          _base.blocking(self._saver) if blocks else contextlib.nullcontext()
        ):
          saved = self._save(
            self._saver, train_state, functions, metrics=metrics
          )
    if saved:
      self._last_step, self._resumed = step, []
    return saved

  def _is_resumed(self, state: state_lib.TrainState) -> bool:
    """Returns whether these are the arrays that `restore` read from this run.

    T5X's trainer saves them before its first step. Their values may differ from
    the stored ones, if the run resumes with another `restore_dtype` or
    `save_dtype`, so they are compared by identity.
    """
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
    **options: Unpack[_rules.Options],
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
      A state with the structure of the manager's `train_state`.

    Raises:
      CheckpointError: As for `Checkpointer.restore`.
    """
    functions = state_transformation_fns
    rules: dict[str, Any] = dict(options)
    if self._reader is None:
      state = self._restore(
        step, path, functions, fallback_state, lazy_parameters, rules
      )
    else:
      if lazy_parameters:
        rules['lazy_parameters'] = True
      state = self._reader.restore(
        step=step,
        path=path,
        state_transformation_fns=functions,
        fallback_state=fallback_state,
        **rules,
      )
    is_plain_resume = not (
      rules or _transformations.without_redundant_maps(functions or ())
    )
    if is_plain_resume and path is not None:
      folder = _files.absolute(path)
      is_plain_resume = folder.parent == self.directory and (
        _detect.step_number(folder.name) == int(state.step)
      )
    leaves = jax.tree.leaves(state) if is_plain_resume else []
    self._resumed = [_reference(leaf) for leaf in leaves]
    return state

  def wait_until_finished(self) -> None:
    """Waits until the last save is durable.

    Raises:
      CheckpointError: It failed.
    """
    with self._relisting_on_failure():
      self._saver.wait()

  def close(self) -> None:
    """Waits for the last save, and lets another writer have the folder.

    Raises:
      CheckpointError: The last save failed.
    """
    with _base.blocking(self._saver):
      self._last_step, self._resumed = None, []


def _reference(leaf: object) -> Callable[[], object]:
  """Returns a function that gives the leaf, without keeping an array alive."""
  if isinstance(leaf, jax.Array):
    return weakref.ref(leaf)
  if isinstance(leaf, np.ndarray):  # It is mutable, so identity proves nothing.
    return lambda: None
  return lambda: leaf
