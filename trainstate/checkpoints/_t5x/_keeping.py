"""T5X's settings for which steps to keep, as a `CheckpointManager`."""

from collections.abc import Mapping
import dataclasses
import functools
import warnings

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._run import _manager
from trainstate.checkpoints._run import _retention
from trainstate.checkpoints._run import _run_folder
from trainstate.checkpoints._t5x import _events


@dataclasses.dataclass(frozen=True)
class Keeping:
  """The arguments of `SaveBestCheckpointer` that have the same names."""

  keep: int | None
  force_keep_period: int | None = None
  metric_name_to_monitor: str | None = None
  metric_mode: str = 'max'
  keep_checkpoints_without_metrics: bool = True

  def __post_init__(self) -> None:
    _retention.check_count('keep', self.keep or None)
    if self.keep:
      _retention.check_count('force_keep_period', self.force_keep_period)
    ranks = self.metric_name_to_monitor is not None
    if ranks and self.metric_mode not in ('min', 'max'):
      raise _errors.CheckpointError(
        f"`metric_mode` is {self.metric_mode!r}. Give 'min' or 'max'."
      )

  def check_metrics(self, metrics: Mapping[str, float] | None) -> None:
    """Warns if a save has metrics, but not the one that ranks it."""
    name = self.metric_name_to_monitor
    if metrics and name is not None and name not in metrics:
      warnings.warn(
        f'`metric_name_to_monitor` is {name!r}, but this step has only '
        f"{list(metrics)}. Unless TensorBoard's files have it, the step is "
        'never among the best.',
        stacklevel=4,
      )

  def manager(
    self, directory: epath.PathLike, max_host_bytes: int | None = None
  ) -> _manager.CheckpointManager:
    """A manager that keeps these steps. Making one touches no storage."""
    keep, metric = self.keep or None, self.metric_name_to_monitor
    manager = _manager.CheckpointManager(
      directory,
      keep=keep if metric is None else None,
      keep_every=self.force_keep_period if keep else None,
      max_host_bytes=max_host_bytes,
    )
    if metric is not None:
      manager._policy = dataclasses.replace(
        manager._policy,
        keep_best=keep,
        best_metric=metric,
        best_mode=self.metric_mode,
        keep_unrated=self.keep_checkpoints_without_metrics,
      )
      manager._run.rate = functools.partial(
        _with_logged, manager.directory, metric
      )
      manager._rated = True  # `check_metrics` warns, in the words of T5X.
    return manager


def _with_logged(
  directory: epath.Path, metric: str, ratings: _run_folder.Ratings
) -> _run_folder.Ratings:
  """Adds the metric from TensorBoard's files to the steps that lack it."""
  logged = _events.scalars(directory, metric)
  return {
    step: {metric: logged[step], **own} if step in logged else own
    for step, own in ratings.items()
  }
