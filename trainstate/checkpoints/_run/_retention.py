"""Decides which steps of a run to keep."""

from collections.abc import Mapping
import dataclasses
import math

from trainstate.checkpoints._core import _errors

Metrics = Mapping[str, float]


def check_count(name: str, value: object) -> None:
  """Raises unless an argument is a positive integer or `None`."""
  if value is not None and (not isinstance(value, int) or value < 1):
    raise _errors.CheckpointError(
      f'`{name}` is {value!r}. Give a positive integer, or None.'
    )


@dataclasses.dataclass(frozen=True)
class Policy:
  """The rules for keeping steps, as given to `CheckpointManager`."""

  keep: int | None
  keep_every: int | None
  keep_best: int | None
  best_metric: str | None
  best_mode: str

  def __post_init__(self) -> None:
    for name in ('keep', 'keep_every', 'keep_best'):
      check_count(name, getattr(self, name))
    if self.best_mode not in ('min', 'max'):
      raise _errors.CheckpointError(
        f"The best metric's mode is {self.best_mode!r}. Give 'min' or 'max'."
      )
    if self.keep_best and self.best_metric is None:
      raise _errors.CheckpointError(
        '`keep_best` needs `best_metric`: the key, in the `metrics` that you '
        'pass to `save`, to rank steps by.'
      )

  @property
  def keeps_all(self) -> bool:
    """Whether there is no rule, so that nothing is ever pruned."""
    return not (self.keep or self.keep_every or self.keep_best)

  def ranked(self, steps: Mapping[int, Metrics]) -> list[int]:
    """Returns the steps with `best_metric`, best first. Later wins a tie."""
    sign = 1 if self.best_mode == 'min' else -1
    scores = {
      n: m.get(self.best_metric or '', math.nan) for n, m in steps.items()
    }
    rated = [n for n, score in scores.items() if not math.isnan(score)]
    return sorted(rated, key=lambda n: (sign * scores[n], -n))

  def counted(self, steps: Mapping[int, Metrics]) -> set[int]:
    """Returns the newest `keep` steps and the best `keep_best` steps."""
    latest = sorted(steps)[-(self.keep or 1) :]
    return {*latest, *self.ranked(steps)[: self.keep_best or 0]}

  def surplus(self, steps: Mapping[int, Metrics]) -> list[int]:
    """Returns the steps that no rule keeps, which never include the latest."""
    kept = self.counted(steps)
    if self.keep_every:
      kept.update(n for n in steps if n % self.keep_every == 0)
    return sorted(steps.keys() - kept)
