"""A checkpoint seen through a weight map, in either direction."""

from collections.abc import Callable, Iterator, Mapping
import dataclasses
import itertools
import re

import numpy as np

from trainstate._tree import _serialization
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _links
from trainstate.checkpoints._mapping import _names
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._mapping import _table

Feeds = dict[str, _feeds.Feed]

_MAX_RESULTS = 1_000_000
_NARROWED_BYTES = 1 << 20
_STRIP = 64
_SHOWN = 8


class View(_source.Source):
  """Feeds over a checkpoint, as a checkpoint of their own."""

  def __init__(self, source: _source.Source, feeds: Mapping[str, _feeds.Feed]):
    super().__init__(source.path)
    self._source, self._feeds = source, {}
    self.format, self.step = source.format, source.step
    self.metadata, self.metrics = source.metadata, source.metrics
    self.concurrency, self.watched = source.concurrency, source.watched
    for name, feed in feeds.items():
      if above := [a for a in _patterns.ancestors(name) if a in feeds]:
        raise _errors.CheckpointError(
          f'The weight map makes `{name}`, and `{above[0]}` above it. '
          'Rename one.'
        )
      keys = tuple(map(_serialization.unescape, name.split('/')))
      leaf = dataclasses.replace(
        feed.leaf,
        keys=keys,
        containers=('dict',) * len(keys),
        axes=None,
        role=None,
        owner=None,
      )
      self._feeds[self.add(leaf)] = feed

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    feed = self._feeds[path]
    size = _regions.size(region) * feed.leaf.data_dtype.itemsize
    widths = [self._source.entries[p].data_dtype.itemsize for p in feed.paths]
    if size < _NARROWED_BYTES or max(widths) <= feed.leaf.data_dtype.itemsize:
      return _contiguous(feed.read(self._source, region, _no_initial))
    # In its wider type, all of it at once would take twice the room or more.
    result = np.empty(_regions.extent(region), feed.leaf.data_dtype)
    axis = next(n for n, length in enumerate(result.shape) if length > 1)
    ends = np.linspace(region[axis].start, region[axis].stop, 5, dtype=int)
    for start, stop in itertools.pairwise(ends.tolist()):
      part = (*region[:axis], slice(start, stop), *region[axis + 1 :])
      data = feed.read(self._source, part, _no_initial)
      result[_regions.within(part, region)] = data
    return result


def _contiguous(array: np.ndarray) -> np.ndarray:
  """Copies a transposed matrix in strips, which stay in the CPU's cache."""
  if array.flags.c_contiguous or array.ndim != 2:
    return array
  result = np.empty(array.shape, array.dtype)
  for start in range(0, array.shape[1], _STRIP):
    result[:, start : start + _STRIP] = array[:, start : start + _STRIP]
  return result


def _no_initial(region: _regions.Region) -> np.ndarray:
  raise AssertionError('Only a resize needs initial values.')


def view(
  source: _source.Source, weight_map: _table.WeightMap
) -> _source.Source:
  """A foreign checkpoint under our names and in our shapes.

  There is no target to solve sizes from, so a rule that splits an axis needs
  `sizes`.

  Raises:
    CheckpointError: A rule does not fit, or a tensor has none and is not
      ignored.
  """

  def ignored(path: str) -> bool:
    return any(regex.fullmatch(path) for regex in weight_map.ignore)

  return View(source, _Table(source, weight_map, ignored, False, False).feeds())


def exported(
  source: _source.Source,
  weight_map: _table.WeightMap | None,
  allow_unused: _patterns.Patterns,
  dtype: np.dtype | None,
) -> Feeds:
  """The tensors that an export writes, by their foreign names."""
  regexes = _patterns.compile_all(allow_unused, 'allow_unused')
  if idle := _patterns.idle(regexes, source.entries):
    raise _errors.CheckpointError(
      f'Unused patterns in `allow_unused`: {set(idle)}. A pattern has to match '
      f'a whole path, such as {next(iter(source.entries), "")!r}.'
    )

  def unused(path: str) -> bool:
    return any(regex.fullmatch(path) for regex in regexes)

  if weight_map is None:
    feeds = {
      path: _feeds.Feed(source.entries[path], path)
      for path in _model_paths(source.entries, unused)
    }
    if not feeds:
      raise _errors.CheckpointError(f'{source.path} has no weights to export.')
  else:
    feeds = _Table(source, weight_map, unused, True, dtype is not None).feeds()
  return {
    name: feed.astype(dtype)
    if dtype is not None and feed.leaf.is_array and _is_float(feed.leaf)
    else feed
    for name, feed in feeds.items()
  }


def _is_float(leaf: _leaves.Leaf) -> bool:
  return leaf.kind != 'key' and _leaves.is_float(leaf.dtype)


def _model_paths(
  leaves: _links.Leaves, spared: Callable[[str], bool]
) -> list[str]:
  """The leaves that may not be left out in silence."""
  roles = _roles.Roles(leaves)
  return [
    path
    for path, leaf in leaves.items()
    if leaf.is_value and roles.role(path) in _roles.MODEL and not spared(path)
  ]


class _Table:
  """Applies every rule to all that it matches in a checkpoint."""

  def __init__(
    self,
    source: _source.Source,
    table: _table.WeightMap,
    spared: Callable[[str], bool],
    exporting: bool,
    cast: bool,
  ):
    self._source, self._spared, self._exporting = source, spared, exporting
    self._links = [
      _links.Link(rule, source.entries, exporting=exporting, cast=cast)
      for rule in _table.checked(table).rules
    ]
    self._feeds: Feeds = {}
    self._problems: dict[object, str] = {}
    self._taken: set[str] = set()

  def feeds(self) -> Feeds:
    groups = [(link, v) for link in self._links for v in link.groups()]
    # Where two rules make one result, the one that may be spared gives way.
    groups.sort(key=lambda g: all(map(self._spared, g[0].paths(g[1]))))
    for link, values in groups:
      self._add(link, values)
    leaves = self._source.entries
    if left := [
      p for p in _model_paths(leaves, self._spared) if p not in self._taken
    ]:
      self._problems[None] = self._untaken(left)
    if not self._feeds and not self._problems:
      self._problems[None] = 'No rule applies to anything in it.'
    if self._problems:
      verb = 'export' if self._exporting else 'map'
      lines = [f'Cannot {verb} {self._source.path}.', *self._problems.values()]
      raise _errors.CheckpointError('\n  '.join(lines))
    return dict(sorted(self._feeds.items(), key=lambda x: _by_number(x[0])))

  def _add(self, link: _links.Link, values: _names.Values) -> None:
    paths = link.paths(values)
    try:
      for name, feed in self._results(link, values):
        if name in self._feeds and not all(map(self._spared, paths)):
          raise _feeds.Misfit(
            f'It makes `{name}`, which is made from '
            f'`{self._feeds[name].paths[0]}` too.'
          )
        self._feeds.setdefault(name, feed)
        self._taken.update(feed.paths)
    except _feeds.Misfit as misfit:
      self._taken.update(paths)
      shape = self._source.entries[paths[0]].shape
      self._problems.setdefault(
        link,
        f'{link.rule} does not fit `{paths[0]}` of shape {shape}. {misfit}',
      )

  def _results(
    self, link: _links.Link, values: _names.Values
  ) -> Iterator[tuple[str, _feeds.Feed]]:
    if self._exporting and link.rule.load and not link.rule.save:
      raise _feeds.Misfit('It has `load` and no `save`. Give it the inverse.')
    if link.joined is None:
      yield from self._made(link, values, None)
    elif self._exporting:
      yield from self._joined(link, values)
    else:
      lengths = link.given_lengths()
      if lengths is None:
        raise _feeds.Misfit(
          'With no target, the lengths of its parts are not known. Give the '
          f"rule sizes={{'{link.joined}': [...]}}."
        )
      for index in range(len(lengths)):
        yield from self._made(link, {**values, link.joined: index}, lengths)

  def _made(
    self, link: _links.Link, values: _names.Values, lengths: list[int] | None
  ) -> Iterator[tuple[str, _feeds.Feed]]:
    counts = link.counts(values)
    # Layers that may be spared at the end of a stack are left out of it.
    for name in link.gathered:
      while counts[name] > 1 and self._is_spare(link, values, name, counts):
        counts[name] -= 1
    grid = link.grid(values, counts)
    if lengths:
      grid = link.cut(grid, lengths, values[link.joined or ''])
    solution = link.solve(next(iter(grid.values())).leaf.shape, counts)
    split = [solution.sizes[name] for name in link.split]
    if np.prod(split, dtype=float) + len(self._feeds) > _MAX_RESULTS:
      raise _feeds.Misfit(f'It would make over {_MAX_RESULTS:,} tensors.')
    for at in np.ndindex(*split):
      own = {**values, **dict(zip(link.split, at))}
      yield link.result.format(own), link.feed(grid, solution, own)

  def _is_spare(
    self,
    link: _links.Link,
    values: _names.Values,
    name: str,
    counts: dict[str, int],
  ) -> bool:
    first, last = (
      link.source.format({**values, name: n}) for n in (0, counts[name] - 1)
    )
    numbered = not link.source.words[name]
    return numbered and self._spared(last) and not self._spared(first)

  def _joined(
    self, link: _links.Link, values: _names.Values
  ) -> Iterator[tuple[str, _feeds.Feed]]:
    made = [
      dict(self._made(link, {**values, link.joined or '': index}, None))
      for index in range(len(link.parts()))
    ]
    if any(each.keys() != made[0].keys() for each in made):
      raise _feeds.Misfit('Its parts differ in their number of layers.')
    for name in made[0]:
      parts = link.in_one_type([each[name] for each in made])
      axis = link.concat_axis(len(parts[0].leaf.shape))
      kinds = {
        (part.leaf.dtype, _feeds.replaced(part.leaf.shape, axis, 0))
        for part in parts
      }
      if len(kinds) > 1:
        found = ', '.join(f'{x.leaf.dtype}{list(x.leaf.shape)}' for x in parts)
        raise _feeds.Misfit(f'{found} cannot be joined along axis {axis}.')
      yield name, _feeds.Joined(parts, axis)

  def _untaken(self, paths: list[str]) -> str:
    more = f' and {len(paths) - _SHOWN} more' if len(paths) > _SHOWN else ''
    rules = {link.source.format({}): link.rule for link in self._links}
    close = _names.nearest(paths[0], rules)
    argument = 'allow_unused' if self._exporting else 'ignore'
    return (
      f'No rule takes {", ".join(paths[:_SHOWN])}{more}.'
      + (f' The nearest is {rules[close[0]]}.' if close else '')
      + f' To leave those out, match them in `{argument}`.'
    )


def _by_number(name: str) -> list[str | int]:
  """Sorts layer 2 before layer 10."""
  parts = re.split('([0-9]{1,9})', name)
  return [int(part) if n % 2 else part for n, part in enumerate(parts)]
