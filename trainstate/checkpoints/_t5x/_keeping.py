"""T5X's rules for which steps to keep."""

from collections.abc import Mapping
import dataclasses
import functools
import math

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._run import _retention
from trainstate.checkpoints._t5x import _events

_Steps = Mapping[int, _retention.Metrics]


def policy(
  directory: epath.Path,
  keep: int | None,
  force_keep_period: int | None,
  metric_name_to_monitor: str | None,
  metric_mode: str,
  keep_checkpoints_without_metrics: bool,
) -> _retention.Policy:
  """Checks the arguments of `SaveBestCheckpointer`, and returns its policy."""
  keep, period = keep or None, (keep and force_keep_period) or None
  _retention.check_count('keep', keep)
  _retention.check_count('force_keep_period', period)
  if metric_name_to_monitor is None:
    return _retention.Policy(keep, period, None, None, 'max')
  if metric_mode not in ('min', 'max'):
    raise _errors.CheckpointError(
      f"`metric_mode` is {metric_mode!r}. Give 'min' or 'max'."
    )
  return _Best(
    keep=None,
    keep_every=period,
    keep_best=keep,
    best_metric=metric_name_to_monitor,
    best_mode=metric_mode,
    directory=directory,
    keep_without_metrics=keep_checkpoints_without_metrics,
  )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Best(_retention.Policy):
  """Keeps the best steps, in addition to the latest and the periodic ones.

  The latest step and the multiples of `keep_every` do not count towards
  `keep_best`. Steps without a metric are kept and not counted if
  `keep_without_metrics` is set, and otherwise rank last. The later step wins a
  tie.
  """

  directory: epath.Path
  keep_without_metrics: bool

  @functools.cached_property
  def _logged(self) -> dict[int, float]:
    """Reads the metric from TensorBoard's files, once for each save."""
    return _events.scalars(self.directory, self.best_metric or '')

  def _score(self, steps: _Steps, step: int) -> float | None:
    own = steps[step].get(self.best_metric or '')
    return self._logged.get(step) if own is None else own

  def _candidates(self, steps: _Steps) -> list[int]:
    """Returns the steps that compete for the `keep_best` places, best first."""
    scores = {
      step: self._score(steps, step)
      for step in sorted(steps)[:-1]
      if not self.keep_every or step % self.keep_every
    }

    def rank(step: int) -> tuple[float, int]:
      score = scores[step]
      if score is None or math.isnan(score):
        return math.inf, -step
      return score if self.best_mode == 'min' else -score, -step

    if self.keep_without_metrics:
      scores = {n: score for n, score in scores.items() if score is not None}
    return sorted(scores, key=rank)

  def counted(self, steps: _Steps) -> set[int]:
    return {*sorted(steps)[-1:], *self._candidates(steps)[: self.keep_best]}

  def surplus(self, steps: _Steps) -> list[int]:
    return sorted(self._candidates(steps)[self.keep_best :])
