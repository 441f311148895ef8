"""Applies one rule of a weight map, in either direction, to actual leaves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
import contextlib
import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._mapping import _axes
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _names
from trainstate.checkpoints._mapping import _rearranged
from trainstate.checkpoints._mapping import _rule
from trainstate.checkpoints._mapping import _scales
from trainstate.checkpoints._mapping import _shapes

Leaves = Mapping[str, _leaves.Leaf]

MAX_RESULTS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Sides:
  """The leaves and options that the rules of a weight map are applied to.

  "Source" is the side that is read, and "result" the side that is made: the
  stored tensors and our leaves on loading, and the other way round on export.

  Attributes:
    sources: The leaves that can be read.
    wanted: The leaves of the target. An export or a conversion has none.
    exporting: Whether the rules are read from right to left.
    cast: Whether floats are going to be cast, so that their types may differ.
    spared: Tells whether a source may go unread.
    hint: Gives a sentence on the names most like that of a missing source.
  """

  sources: Leaves
  wanted: Leaves
  exporting: bool
  cast: bool
  spared: Callable[[str], bool]
  hint: Callable[[str], str]


class Made(NamedTuple):
  """The feed that a rule makes for one result, and which part of its source.

  Attributes:
    feed: The feed.
    note: What was done to the sources, if anything.
    counts: Into how many results each source is split, along each placeholder.
    position: Which of them this is.
  """

  feed: _feeds.Feed
  note: str
  counts: tuple[int, ...]
  position: tuple[int, ...]


class Link:
  """One rule of a weight map, with the source leaves that match its name.

  Attributes:
    rule: The rule.
    source: The name of the sources.
    result: The name of the results.
    joined: The placeholder that `concat` is for, if any.
    split: The placeholders that count the results of one source.
  """

  def __init__(self, rule: _rule.Rule, sides: Sides):
    self.rule, self.joined, self._sides = rule, rule._joined, sides
    self.source, self.result = rule._names[:: -1 if sides.exporting else 1]
    self._function = rule.save if sides.exporting else rule.load
    ins, outs = self.source.words, self.result.words
    self.split = [n for n in outs if n not in ins and n != self.joined]
    self._gathered = [n for n in ins if n not in outs and n != self.joined]
    self._shared = [name for name in ins if name in outs]
    words = {n: (ins | outs)[n] for n in self.split + self._gathered}
    self._solver = _shapes.Solver(
      rule._axes.reversed() if sides.exporting else rule._axes,
      {n: int(x) for n, x in (rule.sizes or {}).items() if n != self.joined},  # type: ignore[arg-type]
      {name: len(each) for name, each in words.items() if each},
    )
    self._groups: dict[tuple[int, ...], dict[str, _names.Values]] = {}

  def add(self, path: str, values: _names.Values) -> None:
    """Records a source, with what the placeholders in its name stand for."""
    self._groups.setdefault(self._key(values), {})[path] = values

  def _key(self, values: _names.Values) -> tuple[int, ...]:
    return tuple(values[name] for name in self._shared)

  def groups(self) -> Iterator[_names.Values]:
    """Yields each set of values that sources give the shared placeholders."""
    return (dict(zip(self._shared, key)) for key in self._groups)

  def paths(self, values: _names.Values) -> list[str]:
    """Returns the paths of the sources that have these placeholder values."""
    return list(self._groups.get(self._key(values), ()))

  def results(self, values: _names.Values) -> Iterator[_names.Values]:
    """Yields the placeholder values of each result of a group of sources."""
    parts = self._parts(values)
    for part in parts[:1] if self._sides.exporting else parts:
      _, solution = self._arrange(part, None)
      sizes = [solution.sizes[name] for name in self.split]
      if max([math.prod(sizes), *sizes]) > MAX_RESULTS:
        raise _feeds.Misfit(f'It would make over {MAX_RESULTS:,} tensors.')
      for at in np.ndindex(*sizes):
        yield part | dict(zip(self.split, at))

  def make(
    self,
    values: _names.Values,
    goal: _shapes.Goal | None = None,
    dtype: np.dtype | None = None,
  ) -> Made:
    """Builds the feed for one result of the rule.

    Args:
      values: What the placeholders in its name stand for.
      goal: The shape that is wanted, if that is known.
      dtype: The type that is wanted, if that is known.
    """
    if not (self._sides.exporting and self.joined):
      return self._make_part(values, goal, dtype)
    sizes = [self._arrange(x, None)[1].sizes for x in self._parts(values)]
    if any(x[name] != sizes[0][name] for x in sizes for name in self.split):
      raise _feeds.Misfit('Its parts differ in their number of layers.')
    made = [self._make_part(x, None, None) for x in self._parts(values)]
    parts = self._in_one_type([each.feed for each in made])
    axis = self._concat_axis(len(parts[0].leaf.shape))
    kinds = {
      (x.dtype, len(x.shape), _feeds.replaced(x.shape, axis, 0))
      for x in (part.leaf for part in parts)
    }
    if len(kinds) > 1:
      found = ', '.join(f'{x.leaf.dtype}{list(x.leaf.shape)}' for x in parts)
      raise _feeds.Misfit(f'{found} cannot be joined along axis {axis}.')
    return made[0]._replace(feed=_feeds.Joined(parts, axis))

  def _make_part(
    self,
    values: _names.Values,
    goal: _shapes.Goal | None,
    dtype: np.dtype | None,
  ) -> Made:
    """Builds the feed for one result, or for one part of a `concat` export."""
    grid, (pattern, sizes) = self._arrange(values, goal)
    if any(values[name] >= sizes[name] for name in self.split):
      raise _feeds.Absent(self.result.format(values))
    first = next(iter(grid.values()))
    if function := self._function:
      made = _type_made(function, first.leaf, dtype)
      grid = {at: _feeds.Mapped(x, function, made) for at, x in grid.items()}
    if pattern.source == pattern.result:
      feed = grid[()]
    else:
      _rearranged.check_alike([first])
      fixed = {name: values[name] for name in self.split}
      feed = _rearranged.Rearranged(grid, self._gathered, pattern, sizes, fixed)
    counts = {name: sizes[name] for name in self.split}
    if self.joined:
      counts[self.joined] = len(self._parts(values))
    notes = [
      self.rule.pattern,
      len(grid) > 1 and f'from {len(grid)} tensors',
      counts and 'one part',
      self.rule.scales and 'scaled',
      self.rule.load and 'load',
    ]
    note = ', '.join(x for x in notes if isinstance(x, str))
    position = tuple(values[name] for name in counts)
    return Made(feed, note, tuple(counts.values()), position)

  def _arrange(
    self, values: _names.Values, goal: _shapes.Goal | None
  ) -> tuple[_rearranged.Grid, _shapes.Solution]:
    """Collects the source feeds of one result, and solves the axis sizes."""
    if self._sides.exporting and self.rule.scales:
      raise _feeds.Misfit(
        'It has `scales`, and an export does not quantise. Export with a rule '
        'that has none.'
      )
    if self._sides.exporting and self.rule.load and not self.rule.save:
      raise _feeds.Misfit('It has `load` and no `save`. Give it the inverse.')
    counts, span = self._counts(values), None
    if self._sides.exporting:  # Each part of `concat` has a shape of its own.
      shape = self._source(self.source.format(self._first(values))).leaf.shape
    else:
      shape = self._sides.sources[self.paths(values)[0]].shape
    if self.joined and not self._sides.exporting:
      axis, index = self._concat_axis(len(shape)), values[self.joined]
      lengths = self._lengths(values, shape, counts, axis)
      span = slice(sum(lengths[:index]), sum(lengths[: index + 1]))
      shape = _feeds.replaced(shape, axis, lengths[index])
    solution = self._solver.fit(shape, counts, goal)
    grid = self._grid(values, solution.sizes)
    if span is not None:
      grid = {at: _feeds.Part(x, axis, span) for at, x in grid.items()}
    return grid, solution

  def _first(self, values: _names.Values) -> _names.Values:
    return values | dict.fromkeys(self._gathered, 0)

  def _parts(self, values: _names.Values) -> list[_names.Values]:
    """Lists the placeholder values of each part of `concat`, or `[values]`."""
    if self.joined is None:
      return [values]
    count = len(self.rule._names[1].words[self.joined] or ())
    return [values | {self.joined: index} for index in range(count)]

  def _counts(self, values: _names.Values) -> _axes.Sizes:
    """Counts the consecutive sources, from index 0, along each stacked axis."""
    group = self._groups[self._key(values)].values()

    def spared(name: str, index: int) -> bool:
      return self._sides.spared(self.source.format(values | {name: index}))

    counts = {}
    for name in self._gathered:
      if words := self.source.words[name]:
        counts[name] = len(words)
        continue
      seen = {found[name] for found in group}
      counts[name] = next(n for n in itertools.count(1) if n not in seen)
      # Without a target, nothing says how many layers are wanted, so trailing
      # layers that the user allows to go unread are left out.
      if not self._sides.wanted and not spared(name, 0):
        while spared(name, counts[name] - 1):
          counts[name] -= 1
    return counts

  def _source(self, path: str) -> _feeds.Feed:
    """Returns a feed for the source at `path`, or raises if it is missing."""
    leaf = self._sides.sources.get(path)
    if leaf is None or not leaf.is_value:
      hint = self._sides.hint(path)
      raise _feeds.Misfit(f'It needs `{path}` too, which is missing.{hint}')
    return _feeds.Feed(leaf, path)

  def _grid(
    self, values: _names.Values, sizes: _axes.Sizes
  ) -> _rearranged.Grid:
    """Returns the source feeds of one result, by index along the stacked axes.

    Raises a `Misfit` if one is missing, or if their shapes or dtypes differ.
    """
    grid = {}
    for at in np.ndindex(*[sizes[name] for name in self._gathered]):
      own = values | dict(zip(self._gathered, at))
      grid[at] = self._source(self.source.format(own))
      if self.rule._scales:
        scales = self._source(self.rule._scales.format(own))
        grid[at] = _scales.Scaled(grid[at], scales, self.rule.block)
    if not grid:
      raise _feeds.Misfit('It would be made from no tensor at all.')
    if len(grid) > 1:
      grid = dict(zip(grid, self._in_one_type(list(grid.values()))))
      _rearranged.check_alike(grid.values())
    return grid

  def _in_one_type(self, feeds: list[_feeds.Feed]) -> list[_feeds.Feed]:
    """Casts float feeds to one common dtype, if the caller allows casting."""
    dtypes = {feed.leaf.dtype for feed in feeds}
    if len(dtypes) == 1 or not (
      self._sides.cast and all(map(_leaves.is_float, dtypes))
    ):
      return feeds
    wide = np.dtype(f'f{max(4, *[dtype.itemsize for dtype in dtypes])}')
    return [feed.astype(wide) for feed in feeds]

  def _concat_axis(self, rank: int) -> int:
    """Returns the rule's `concat` axis as a non-negative index."""
    axis = int(self.rule.concat or 0)
    if not -rank <= axis < rank:
      raise _feeds.Misfit(f'The stored tensor has no axis {axis} for `concat`.')
    return axis % rank

  def _lengths(
    self,
    values: _names.Values,
    shape: _axes.Shape,
    counts: _axes.Sizes,
    axis: int,
  ) -> list[int]:
    """Returns the length of each part of a concatenated stored tensor.

    The lengths come from the rule's `sizes`, or else from the target's shapes.
    """
    given = (self.rule.sizes or {}).get(self.joined or '')
    if isinstance(given, Sequence):
      return _checked(list(map(int, given)), shape, axis)
    paths = [self.result.format(part) for part in self._parts(values)]
    leaves = map(self._sides.wanted.get, paths)
    goals = [
      _shapes.Goal(x.shape) if x and x.is_value else None for x in leaves
    ]
    if goals.count(None) > 1:
      raise _feeds.Misfit(
        f'Without a target that has `{paths[goals.index(None)]}`, the lengths '
        'of the parts are not known. Give the rule '
        f"sizes={{'{self.joined}': [...]}}."
      )
    try:
      lengths = self._solver.lengths(shape, counts, axis, goals)
      return _checked(lengths, shape, axis)
    except _feeds.Misfit as misfit:
      hint, mirrored = '', len(shape) - 1 - axis
      with contextlib.suppress(_feeds.Misfit):
        lengths = self._solver.lengths(shape[::-1], counts, mirrored, goals)
        hint = _shapes.TRANSPOSED if sum(lengths) == shape[axis] else ''
      raise _feeds.Misfit(f'{misfit}{hint}') from None


def _checked(lengths: list[int], shape: _axes.Shape, axis: int) -> list[int]:
  """Returns `lengths`, or raises if they do not add up to `shape[axis]`."""
  if sum(lengths) != shape[axis]:
    raise _feeds.Misfit(
      f'Its parts have the lengths {lengths} along axis {axis}, which do not '
      f'add up to {shape[axis]}.'
    )
  return lengths


def _type_made(
  function: _feeds.Elementwise, leaf: _leaves.Leaf, wanted: np.dtype | None
) -> np.dtype:
  """Finds the result dtype of a rule's function by calling it on a sample."""
  if leaf.kind == 'key' or not _leaves.is_number(leaf.dtype):
    raise _feeds.Misfit(f'A function cannot apply to a {leaf.type_name}.')
  sample = np.ones((1,) * len(leaf.shape), leaf.dtype)
  try:
    with np.errstate(all='ignore'):
      result = function(sample)
    # Under `jax.jit`, a function that calls JAX returns a tracer.
    dtype = (result if hasattr(result, 'dtype') else np.asarray(result)).dtype
  except Exception as error:
    reason = _errors.reason(error)
    raise _feeds.Misfit(f'Its function fails on an array: {reason}') from error
  if not _leaves.is_number(dtype):
    raise _feeds.Misfit('Its function has to return an array of numbers.')
  # NumPy often promotes bfloat16 to float32, which the rule did not ask for.
  floats = _leaves.is_float(dtype) and _leaves.is_float(leaf.dtype)
  intended = wanted is not None and dtype == wanted
  return leaf.dtype if floats and not intended else dtype
