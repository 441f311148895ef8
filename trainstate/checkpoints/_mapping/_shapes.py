"""Solves the sizes of a rule's axes from the shapes on its two sides."""

from collections.abc import Sequence
import contextlib
import dataclasses
from typing import NamedTuple

from trainstate.checkpoints._mapping import _axes
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _transforms

TRANSPOSED = (
  ' The shape is transposed: give the rule a pattern with its axes in the '
  "stored order on the left, as 'out in -> in out' has."
)


class Goal(NamedTuple):
  """The shape that a result should have, and its `resize` rule, if any."""

  shape: _axes.Shape
  resize: _transforms.Resize | None = None

  def accepts(self, shape: _axes.Shape) -> bool:
    resizes = self.resize is not None and self.resize.allows(shape, self.shape)
    return shape == self.shape or resizes


class Solution(NamedTuple):
  """A pattern without an ellipsis, and the size of each of its axes."""

  pattern: _axes.Pattern
  sizes: _axes.Sizes

  @property
  def shape(self) -> _axes.Shape:
    return _axes.shape_of(self.pattern.result, self.sizes)


@dataclasses.dataclass(frozen=True)
class Solver:
  """Solves the axis sizes of one rule, given the shapes of actual arrays.

  Attributes:
    pattern: The axes of its sources, and of its results.
    sizes: The sizes that its `sizes` argument gives.
    words: The number of words of each placeholder that is an axis.
  """

  pattern: _axes.Pattern
  sizes: _axes.Sizes
  words: _axes.Sizes

  def solve(
    self,
    shape: _axes.Shape,
    counts: _axes.Sizes,
    goal: Goal | None = None,
    unknown_axis: int | None = None,
  ) -> Solution:
    """Finds the size of every axis.

    Args:
      shape: The shape of each source.
      counts: The sizes of gathered axes, as far as they are settled.
      goal: What the result should be like, if that is known.
      unknown_axis: An axis of `shape` whose size is not known.
    """
    pattern = self.pattern.for_rank(len(shape))
    equations: list[_axes.Equation] = [((n,), x) for n, x in self.sizes.items()]
    equations += [
      equation
      for axis, equation in enumerate(zip(pattern.source, shape))
      if axis != unknown_axis
    ]
    sizes = _axes.propagate(equations, counts | self.words)
    if goal is not None:
      if len(goal.shape) != len(pattern.result):
        raise _feeds.Misfit(f'That gives {len(pattern.result)} dimensions.')
      # An axis that the sources settle may differ, and so may be resized.
      resized = goal.resize.axis if goal.resize else None
      equations += [
        (group, size)
        for axis, (group, size) in enumerate(zip(pattern.result, goal.shape))
        if not sizes.keys() >= set(group)
        and resized not in (axis, axis - len(goal.shape))
      ]
    return Solution(pattern, pattern.solve(equations, sizes))

  def fit(
    self, shape: _axes.Shape, counts: _axes.Sizes, goal: Goal | None
  ) -> Solution:
    """Solves the axis sizes, and raises if the result misses `goal`'s shape."""
    if goal is None:
      return self.solve(shape, counts)
    try:
      solution = self.solve(shape, counts, goal)
      if goal.accepts(solution.shape):
        return solution
      reason = f'That gives the shape {solution.shape}.'
      swapped = sorted(solution.shape) == sorted(goal.shape)
    except _feeds.Misfit as misfit:
      reason, swapped = str(misfit), False
    # The target may have another number of layers than are stored.
    with contextlib.suppress(_feeds.Misfit):
      solution = self.solve(shape, {}, goal)
      if goal.accepts(solution.shape) and not swapped:
        return solution
    with contextlib.suppress(_feeds.Misfit):
      swapped |= goal.accepts(self.solve(shape[::-1], counts, goal).shape)
    raise _feeds.Misfit(reason + (TRANSPOSED if swapped else ''))

  def lengths(
    self,
    shape: _axes.Shape,
    counts: _axes.Sizes,
    axis: int,
    goals: Sequence[Goal | None],
  ) -> list[int]:
    """Returns the lengths of the parts that a source joins along `axis`.

    Each follows from its result's goal. One part may have no goal, and gets
    what the others leave.
    """
    lengths = []
    for goal in filter(None, goals):
      pattern, sizes = self.solve(shape, counts, goal, axis)
      lengths.append(_axes.shape_of(pattern.source, sizes)[axis])
    if None in goals:
      lengths.insert(goals.index(None), max(0, shape[axis] - sum(lengths)))
    return lengths
