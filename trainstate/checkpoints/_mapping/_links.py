"""Applies one rule of a weight map, in either direction, to actual shapes."""

from collections.abc import Iterator, Mapping, Sequence
import contextlib
import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._mapping import _axes
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _names
from trainstate.checkpoints._mapping import _rearranged
from trainstate.checkpoints._mapping import _table
from trainstate.checkpoints._mapping import _transforms

Leaves = Mapping[str, _leaves.Leaf]

TRANSPOSED = (
  ' The shape is transposed: give the rule a pattern with its axes in the '
  "stored order on the left, as 'out in -> in out' has."
)


class Goal(NamedTuple):
  """The shape that a result should have, and what may be resized to it."""

  shape: _axes.Shape
  resize: _transforms.Resize | None = None

  def accepts(self, shape: _axes.Shape) -> bool:
    resizes = self.resize is not None and self.resize.allows(shape, self.shape)
    return shape == self.shape or resizes


@dataclasses.dataclass(frozen=True)
class Solution:
  """How sources make results: the pattern for their rank, and every size."""

  pattern: _axes.Pattern
  sizes: _axes.Sizes

  @property
  def shape(self) -> _axes.Shape:
    return _axes.shape_of(self.pattern.result, self.sizes)


class Link:
  """A rule, with the leaves that it applies to.

  "Source" is the side that is read, and "result" the side that is made: the
  stored tensors and our leaves on loading, and the other way round on export.

  Attributes:
    rule: The rule.
    source: The name of the sources.
    result: The name of the results.
    joined: The placeholder that `concat` is for, if any.
    gathered: The placeholders that count the sources of one result.
    split: The placeholders that count the results of one source.
  """

  def __init__(
    self, rule: _table.Rule, leaves: Leaves, *, exporting: bool, cast: bool
  ):
    self.rule, self.joined = rule, rule._joined
    self._leaves, self._cast = leaves, cast
    self.source, self.result = rule._names[:: -1 if exporting else 1]
    self._pattern = rule._axes.reversed() if exporting else rule._axes
    self._function = rule.save if exporting else rule.load
    ins, outs = self.source.words, self.result.words
    self.gathered = [n for n in ins if n not in outs and n != self.joined]
    self.split = [n for n in outs if n not in ins and n != self.joined]
    self._shared = [name for name in ins if name in outs]
    self._groups: dict[tuple[int, ...], dict[str, _names.Values]] = {}
    for path, leaf in leaves.items():
      values = self.source.match(path) if leaf.is_value else None
      if values is not None and self.result.holds(values):
        self._groups.setdefault(self._key(values), {})[path] = values

  def _key(self, values: _names.Values) -> tuple[int, ...]:
    return tuple(values[name] for name in self._shared)

  def groups(self) -> Iterator[_names.Values]:
    """The values of the shared placeholders for which there are sources."""
    return (dict(zip(self._shared, key)) for key in self._groups)

  def paths(self, values: _names.Values) -> list[str]:
    """The sources for these values of the shared placeholders."""
    return list(self._groups.get(self._key(values), ()))

  def counts(self, values: _names.Values) -> _axes.Sizes:
    """How many sources there are along each gathered axis, counted from 0."""
    group = self._groups[self._key(values)].values()
    counts = {}
    for name in self.gathered:
      seen = {found[name] for found in group}
      unbroken = next(n for n in itertools.count(1) if n not in seen)
      counts[name] = len(self.source.words[name] or ()) or unbroken
    return counts

  def grid(
    self, values: _names.Values, counts: _axes.Sizes
  ) -> _rearranged.Grid:
    """The sources of one result, all of which have to exist and be alike."""
    grid = {}
    for at in np.ndindex(*[counts[name] for name in self.gathered]):
      path = self.source.format({**values, **dict(zip(self.gathered, at))})
      leaf = self._leaves.get(path)
      if leaf is None or not leaf.is_value:
        others = [p for p in self._leaves if self.source.match(p) is None]
        close = ', '.join(f'`{p}`' for p in _names.nearest(path, others))
        hint = f' The nearest other names are {close}.' if close else ''
        raise _feeds.Misfit(f'It needs `{path}` too, which is missing.{hint}')
      grid[at] = _feeds.Feed(leaf, path)
    if len(grid) > 1:
      grid = dict(zip(grid, self.in_one_type(list(grid.values()))))
      _rearranged.check_alike(grid.values())
    return grid

  def in_one_type(self, feeds: list[_feeds.Feed]) -> list[_feeds.Feed]:
    """Widens floats of several types, if they are to be cast anyway."""
    dtypes = {feed.leaf.dtype for feed in feeds}
    if len(dtypes) == 1 or not (
      self._cast and all(map(_leaves.is_float, dtypes))
    ):
      return feeds
    wide = np.dtype(f'f{max(4, *[dtype.itemsize for dtype in dtypes])}')
    return [feed.astype(wide) for feed in feeds]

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
    pattern = self._pattern.for_rank(len(shape))
    given = dict(counts)
    for name in self.split + self.gathered:
      words = self.result.words.get(name) or self.source.words.get(name)
      given.update({name: len(words)} if words else {})
    equations: list[_axes.Equation] = [
      ((name,), int(size))  # type: ignore[arg-type]
      for name, size in (self.rule.sizes or {}).items()
      if name != self.joined
    ]
    equations += [
      equation
      for axis, equation in enumerate(zip(pattern.source, shape))
      if axis != unknown_axis
    ]
    sizes = _axes.propagate(equations, given)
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
    self, shape: _axes.Shape, counts: _axes.Sizes, goal: Goal
  ) -> Solution:
    """Like `solve`, for a result that has to meet its goal."""
    try:
      solution = self.solve(shape, counts, goal)
      if goal.accepts(solution.shape):
        return solution
      reason = f'That gives the shape {solution.shape}.'
      swapped = sorted(solution.shape) == sorted(goal.shape)
    except _feeds.Misfit as misfit:
      reason, swapped = str(misfit), False
    # The target may have another number of layers than are stored.
    for trial in [shape, shape[::-1]]:
      with contextlib.suppress(_feeds.Misfit):
        solution = self.solve(trial, {} if trial is shape else counts, goal)
        if goal.accepts(solution.shape) and trial is not shape:
          swapped = True
        elif goal.accepts(solution.shape) and not swapped:
          return solution
    raise _feeds.Misfit(reason + TRANSPOSED * swapped)

  def concat_axis(self, rank: int) -> int:
    """The axis that `concat` names, counted from the first."""
    axis = int(self.rule.concat or 0)
    if not -rank <= axis < rank:
      raise _feeds.Misfit(f'The stored tensor has no axis {axis} for `concat`.')
    return axis % rank

  def parts(self) -> Sequence[str]:
    """The words of the placeholder that `concat` is for."""
    return self.rule._names[1].words.get(self.joined or '') or ()

  def check_lengths(
    self, lengths: Sequence[int], shape: _axes.Shape, axis: int
  ) -> None:
    """Raises a `Misfit` unless parts of these lengths make up the axis."""
    if sum(lengths) != shape[axis]:
      raise _feeds.Misfit(
        f'Its parts {", ".join(self.parts())} have the lengths {list(lengths)} '
        f'along axis {axis}, which do not add up to {shape[axis]}.'
      )

  def cut(
    self, grid: _rearranged.Grid, lengths: Sequence[int], index: int
  ) -> _rearranged.Grid:
    """One of the parts that each stored tensor joins."""
    shape = next(iter(grid.values())).leaf.shape
    axis = self.concat_axis(len(shape))
    self.check_lengths(lengths, shape, axis)
    span = slice(sum(lengths[:index]), sum(lengths[: index + 1]))
    return {at: _feeds.Part(feed, axis, span) for at, feed in grid.items()}

  def given_lengths(self) -> list[int] | None:
    """The lengths of the parts, if the rule's `sizes` has them."""
    lengths = (self.rule.sizes or {}).get(self.joined or '')
    return [int(n) for n in lengths] if isinstance(lengths, Sequence) else None

  def feed(
    self,
    grid: _rearranged.Grid,
    solution: Solution,
    values: _names.Values,
    dtype: np.dtype | None = None,
  ) -> _feeds.Feed:
    """The result for these values of its placeholders.

    Args:
      grid: Its sources.
      solution: Their axes.
      values: The placeholders of the result's name.
      dtype: The type that is wanted, if that is known.
    """
    first = next(iter(grid.values()))
    if self._function is not None:
      made = _type_made(self._function, first.leaf, dtype)
      grid = {
        at: _feeds.Mapped(feed, self._function, made)
        for at, feed in grid.items()
      }
    if solution.pattern.source == solution.pattern.result:
      return grid[()]
    _rearranged.check_alike([first])
    fixed = {name: values[name] for name in self.split}
    return _rearranged.Rearranged(
      grid, self.gathered, solution.pattern, solution.sizes, fixed
    )


def _type_made(
  function: _feeds.Elementwise, leaf: _leaves.Leaf, wanted: np.dtype | None
) -> np.dtype:
  """The dtype that a rule's function gives to a leaf."""
  if leaf.kind == 'key' or not _leaves.is_number(leaf.dtype):
    raise _feeds.Misfit(f'A function cannot apply to a {leaf.type_name}.')
  sample = np.ones((1,) * len(leaf.shape), leaf.dtype)
  with np.errstate(all='ignore'):
    dtype = np.asarray(function(sample)).dtype
  # NumPy widens bfloat16 in much arithmetic, which is not the rule's intent.
  floats = _leaves.is_float(dtype) and _leaves.is_float(leaf.dtype)
  intended = wanted is not None and dtype == wanted
  return leaf.dtype if floats and not intended else dtype
