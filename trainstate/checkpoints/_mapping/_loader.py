"""Finds the stored tensors for each leaf of a target, through a weight map."""

from collections.abc import Collection, Iterator, Sequence
import contextlib
import itertools
from typing import NamedTuple

from trainstate.checkpoints._mapping import _axes
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _links
from trainstate.checkpoints._mapping import _names
from trainstate.checkpoints._mapping import _table
from trainstate.checkpoints._mapping import _transforms

_EXPLAINED = 6


class Loaded(NamedTuple):
  """A leaf's feed, and which share of its stored tensors that is.

  Attributes:
    feed: The feed.
    note: What was done to the tensors, if anything.
    counts: Into how many leaves each is split, along each placeholder.
    position: Which of them this is.
  """

  feed: _feeds.Feed
  note: str
  counts: tuple[int, ...]
  position: tuple[int, ...]


class Loader:
  """A weight map between one checkpoint and one target."""

  def __init__(
    self,
    table: _table.WeightMap,
    stored: _links.Leaves,
    wanted: _links.Leaves,
    cast: bool,
  ):
    self._table, self._stored, self._wanted = table, stored, wanted
    self._links = [
      _links.Link(rule, stored, exporting=False, cast=cast)
      for rule in table.rules
    ]
    self._unused = tuple(
      f'{p}/' for p, x in wanted.items() if x.kind == 'unused'
    )

  def _matches(self, path: str) -> list[tuple[_links.Link, _names.Values]]:
    return [
      (link, values)
      for link in self._links
      if (values := link.result.match(path)) is not None
      and link.source.holds(values)
    ]

  def names(self, path: str) -> bool:
    """Whether any rule is for this leaf of the target."""
    return bool(self._matches(path))

  def ignores(self, path: str) -> bool:
    """Whether this stored tensor may go unread."""
    if any(regex.fullmatch(path) for regex in self._table.ignore):
      return True
    return bool(self._unused) and any(
      f'{link.result.format(values)}/'.startswith(self._unused)
      for link in self._links
      if (values := link.source.match(path)) is not None
      and link.result.holds(values)
      and not (link.split or link.joined)
    )

  def load(self, path: str, resize: _transforms.Resize | None) -> Loaded:
    """The feed for a leaf, in a shape that it has or that `resize` allows."""
    options = [(x, v) for x, v in self._matches(path) if x.paths(v)]
    if not options:
      raise _feeds.Absent(path)
    needed = [
      (link, values)
      for link, values in options
      if not all(map(self.ignores, link.paths(values)))
    ]
    link, values = (needed or options)[0]
    first = link.paths(values)[0]
    try:
      if len(needed) > 1:
        raise _feeds.Misfit(
          f'{needed[1][0].rule} fills it too. Remove one of the two, or match '
          'its stored name in `ignore`, which keeps that rule for export.'
        )
      goal = _links.Goal(self._wanted[path].shape, resize)
      return self._apply(link, values, path, goal)
    except _feeds.Misfit as reason:
      misfit = _feeds.Misfit(
        f'It has the shape {self._wanted[path].shape}, and {link.rule} makes '
        f'it from `{first}` of shape {self._stored[first].shape}. {reason}'
      )
      misfit.paths = [p for x, v in options for p in x.paths(v)]
      raise misfit from None

  def _apply(
    self, link: _links.Link, values: _names.Values, path: str, goal: _links.Goal
  ) -> Loaded:
    counts = link.counts(values)
    shape = self._stored[link.paths(values)[0]].shape
    if link.joined:
      axis = link.concat_axis(len(shape))
      lengths = link.given_lengths() or self._fitting_lengths(
        link, values, shape, axis
      )
      shape = _feeds.replaced(shape, axis, lengths[values[link.joined]])
    solution = link.fit(shape, counts, goal)
    grid = link.grid(values, solution.sizes)
    if link.joined:
      grid = link.cut(grid, lengths, values[link.joined])
    split = {name: solution.sizes[name] for name in link.split}
    if any(values[name] >= count for name, count in split.items()):
      raise _feeds.Absent(path)
    split.update({link.joined: len(lengths)} if link.joined else {})
    return Loaded(
      link.feed(grid, solution, values, self._wanted[path].dtype),
      _note(link, len(grid)),
      tuple(split.values()),
      tuple(values[name] for name in split),
    )

  def _fitting_lengths(
    self,
    link: _links.Link,
    values: _names.Values,
    shape: _axes.Shape,
    axis: int,
  ) -> list[int]:
    """Like `_lengths`, but says so if only the transposed tensor would fit."""
    try:
      lengths = self._lengths(link, values, shape, axis)
      link.check_lengths(lengths, shape, axis)
      return lengths
    except _feeds.Misfit as misfit:
      hint = ''
      with contextlib.suppress(_feeds.Misfit):
        other = self._lengths(link, values, shape[::-1], len(shape) - 1 - axis)
        hint = _links.TRANSPOSED * (sum(other) == shape[axis])
      raise _feeds.Misfit(f'{misfit}{hint}') from None

  def _lengths(
    self,
    link: _links.Link,
    values: _names.Values,
    shape: _axes.Shape,
    axis: int,
  ) -> list[int]:
    """The length of each part of a joined tensor, from the target's leaves."""
    lengths, lacking = [], []
    for index in range(len(link.parts())):
      path = link.result.format({**values, link.joined or '': index})
      if path in self._wanted and self._wanted[path].is_value:
        goal = _links.Goal(self._wanted[path].shape)
        found = link.solve(shape, link.counts(values), goal, axis)
        lengths.append(_axes.shape_of(found.pattern.source, found.sizes)[axis])
      else:
        lacking.append((index, path))
    if len(lacking) > 1:
      raise _feeds.Misfit(
        f'Without `{lacking[0][1]}` in the target, the lengths of the parts '
        f"are not known. Give the rule sizes={{'{link.joined}': [...]}}."
      )
    for index, _ in lacking:
      lengths.insert(index, max(0, shape[axis] - sum(lengths)))
    return lengths

  def explain(
    self, missing: Sequence[str], surplus: Sequence[str]
  ) -> list[str]:
    """For each kind of leaf that found no partner, the nearest names."""
    lines = [self._why_missing(path, surplus) for path in _kinds(missing)]
    return lines + [self._why_unused(path, missing) for path in _kinds(surplus)]

  def _why_missing(self, path: str, surplus: Collection[str]) -> str:
    shape = self._wanted[path].shape
    for link, values in self._matches(path):
      name = link.source.format(values)
      if name in self._stored:
        return (
          f'`{name}` of shape {self._stored[name].shape} is too short to have '
          f'a part for `{path}` of shape {shape}, by {link.rule}.'
        )
      return (
        f'{link.rule} fills `{path}` of shape {shape} from `{name}`, which is '
        f'not stored.{_nearest(name, surplus, self._stored)}'
      )
    rule = self._nearest_rule(path, 'result')
    return f'No rule fills `{path}` of shape {shape}.{rule}'

  def _why_unused(self, name: str, missing: Collection[str]) -> str:
    shape = self._stored[name].shape
    for link in self._links:
      values = link.source.match(name)
      if values is None or not link.result.holds(values):
        continue
      path = link.result.format(values)
      if path in self._wanted:
        return (
          f'`{path}` of shape {self._wanted[path].shape} has no place for '
          f'`{name}` of shape {shape}, by {link.rule}.'
        )
      return (
        f'{link.rule} takes `{name}` of shape {shape} to `{path}`, which the '
        f'target lacks.{_nearest(path, missing, self._wanted)}'
      )
    rule = self._nearest_rule(name, 'source')
    return f'No rule takes `{name}` of shape {shape}.{rule}'

  def _nearest_rule(self, path: str, side: str) -> str:
    rules = {getattr(x, side).format({}): x.rule for x in self._links}
    close = _names.nearest(path, rules)
    return f' The nearest is {rules[close[0]]}.' if close else ''


def _kinds(paths: Sequence[str]) -> Iterator[str]:
  """The first few paths that differ in more than their numbers."""
  first: dict[str, str] = {}
  for path in paths:
    first.setdefault(_names.family(path), path)
  return itertools.islice(first.values(), _EXPLAINED)


def _nearest(
  name: str, unpaired: Collection[str], leaves: _links.Leaves
) -> str:
  values = [path for path, leaf in leaves.items() if leaf.is_value]
  close = _names.nearest(name, unpaired) or _names.nearest(name, values)
  listed = ', '.join(f'`{path}` {leaves[path].shape}' for path in close)
  return f' The nearest names are {listed}.' if close else ''


def _note(link: _links.Link, count: int) -> str:
  parts = [link.rule.pattern, count > 1 and f'from {count} tensors']
  parts += [
    (link.split or link.joined) and 'one part',
    link.rule.load and 'load',
  ]
  return ', '.join(part for part in parts if isinstance(part, str))
