"""Applies a weight map to the leaves of a checkpoint, in either direction.

A restore asks for the result that each leaf of its target needs. An export and
a conversion have no target, and ask for every result that the rules can make.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
import itertools
import re

from trainstate._tree import _trees
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _links
from trainstate.checkpoints._mapping import _names
from trainstate.checkpoints._mapping import _rule
from trainstate.checkpoints._mapping import _shapes
from trainstate.checkpoints._mapping import _transforms

# A rule, and what its placeholders stand for.
_Match = tuple[_links.Link, _names.Values]

# A search for similar names looks at all of them, so an error has only a few.
_EXPLAINED = 6


class Mapper:
  """Matches the rules of a weight map to source leaves, and builds feeds.

  Attributes:
    computed: The sources that go through a rule's function.
  """

  def __init__(
    self,
    rules: Iterable[_rule.Rule],
    sources: _links.Leaves,
    wanted: _links.Leaves,
    spared: Sequence[re.Pattern[str]],
    *,
    exporting: bool = False,
    cast: bool = False,
  ):
    """Finds each rule's sources. `_links.Sides` describes the arguments."""
    self._sources, self._wanted, self._spared = sources, wanted, spared
    self._exporting, self._hints = exporting, 0
    self._unused = tuple(
      f'{p}/' for p, x in wanted.items() if x.kind == 'unused'
    )
    sides = _links.Sides(
      sources, wanted, exporting, cast, self.ignores, self._hint
    )
    self._links = [_links.Link(rule, sides) for rule in rules]
    self._by_source = _names.Index((x.source, x) for x in self._links)
    self._by_result = _names.Index((x.result, x) for x in self._links)
    self._by_scales = _names.Index(
      (x.rule._scales, x) for x in self._links if x.rule._scales
    )
    self.computed: set[str] = set()
    for path, leaf in sources.items():
      for link, values in self._taking(path) if leaf.is_value else ():
        link.add(path, values)
        if link.rule.save if exporting else link.rule.load:
          self.computed.add(path)

  def _taking(self, source: str) -> list[_Match]:
    """Returns the rules that read this source, with placeholder values."""
    return [
      (x, v) for x, v in self._by_source.find(source) if x.result.holds(v)
    ]

  def _making(self, result: str) -> list[_Match]:
    """Returns the rules that produce this result, with placeholder values."""
    return [
      (x, v) for x, v in self._by_result.find(result) if x.source.holds(v)
    ]

  def names(self, path: str) -> bool:
    """Returns whether any rule produces the target's leaf at `path`."""
    return bool(self._making(path))

  def results_of(self, source: str) -> list[str]:
    """Returns the first result name of each rule that reads `source`."""
    return [link.result.format(values) for link, values in self._taking(source)]

  def ignores(self, source: str) -> bool:
    """Returns whether the options or the target let a source go unread."""
    if any(regex.fullmatch(source) for regex in self._spared):
      return True
    return bool(self._unused) and any(
      f'{link.result.format(values)}/'.startswith(self._unused)
      for link, values in self._taking(source) + self._by_scales.find(source)
      if link.result.holds(values) and not (link.split or link.joined)
    )

  def load(self, path: str, resize: _transforms.Resize | None) -> _links.Made:
    """Builds the feed for a target leaf, or raises `Absent` or `Misfit`."""
    options = [(x, v) for x, v in self._making(path) if x.paths(v)]
    if not options:
      raise _feeds.Absent(path)
    want = self._wanted[path]
    link, values = options[0]
    try:
      link, values = self._choose(path, options)
      # Most formats hold PRNG keys as their integers.
      is_key = self._sources[link.paths(values)[0]].kind == 'key'
      shape = want.shape if is_key else want.data_shape
      return link.make(values, _shapes.Goal(shape, resize), want.dtype)
    except _feeds.Misfit as reason:
      first = link.paths(values)[0]
      misfit = _feeds.Misfit(
        f'It has the shape {want.shape}, and {link.rule} makes it from '
        f'`{first}` of shape {self._sources[first].shape}. {reason}'
      )
      misfit.paths = [p for x, v in options for p in x.paths(v)]
      raise misfit from None

  def everything(
    self, needed: Iterable[str]
  ) -> tuple[dict[str, _feeds.Feed], list[str]]:
    """Returns the feeds of all results of the rules, and a list of problems.

    Args:
      needed: The sources that a rule has to read, unless they are ignored.
    """
    results: dict[str, list[_Match]] = {}
    feeds = {}
    taken: set[str] = set()
    problems: dict[_links.Link, str] = {}

    def note(link: _links.Link, values: _names.Values, why: Exception) -> None:
      if link not in problems:
        first = link.paths(values)[0]
        shape = self._sources[first].shape
        problems[link] = (
          f'{link.rule} does not fit `{first}` of shape {shape}. {why}'
        )

    for link in self._links:
      for group in link.groups():
        try:
          for values in link.results(group):
            name = link.result.format(values)
            results.setdefault(name, []).append((link, values))
          if len(results) > _links.MAX_RESULTS:
            return {}, [f'It would make over {_links.MAX_RESULTS:,} tensors.']
        except _feeds.Misfit as misfit:
          note(link, group, misfit)
    for name in sorted(results, key=_by_number):
      link, values = results[name][0]
      try:
        link, values = self._choose(name, results[name])
        feeds[name] = link.make(values).feed
        taken.update(feeds[name].paths)
      except _feeds.Misfit as misfit:
        note(link, values, misfit)
    lines = list(problems.values())
    if left := [
      path
      for path in needed
      if path not in taken
      and not self.ignores(path)
      and not any(link in problems for link, _ in self._taking(path))
      and not any(link in problems for link, _ in self._by_scales.find(path))
    ]:
      lines.append(self._untaken(left))
    return feeds, lines

  def _choose(self, result: str, options: list[_Match]) -> _Match:
    """Picks which of several rules that produce the same result to use.

    It is the one whose sources are not ignored. Raises a `Misfit` if there is
    more than one such rule.
    """
    if len(options) == 1:
      return options[0]
    needed = [
      (x, v) for x, v in options if not all(map(self.ignores, x.paths(v)))
    ]
    if len(needed) > 1:
      link, values = needed[1]
      raise _feeds.Misfit(
        f'{link.rule} fills `{result}` too, from `{link.paths(values)[0]}`. '
        f'Remove one of the two, or match its source in `{self._argument}`, '
        'which keeps that rule for the other direction.'
      )
    return (needed or options)[0]

  @property
  def _argument(self) -> str:
    return 'allow_unused' if self._exporting else 'ignore'

  def _untaken(self, paths: list[str]) -> str:
    """Returns the error message for source leaves that no rule reads."""
    return (
      f'No rule takes {_trees.listing(paths, limit=8)}.'
      f'{self._nearest_rule(paths[0], "source")} To leave those out, match '
      f'them in `{self._argument}`.'
    )

  def _hint(self, missing: str) -> str:
    """Returns a sentence that suggests names similar to a missing source's."""
    self._hints += 1
    if self._hints > _EXPLAINED:
      return ''
    others = [path for path in self._sources if not self._taking(path)]
    return _nearest(missing, others, {p: self._sources[p] for p in others})

  def explain(
    self, missing: Sequence[str], surplus: Sequence[str]
  ) -> list[str]:
    """Explains why leaves are missing or unused, and suggests similar names."""
    lines = [self._why_missing(path, surplus) for path in _kinds(missing)]
    return lines + [self._why_unused(path, missing) for path in _kinds(surplus)]

  def _why_missing(self, path: str, surplus: Collection[str]) -> str:
    """Returns a sentence on why the rules did not fill a leaf of the target."""
    shape = self._wanted[path].shape
    for link, values in self._making(path):
      name = link.source.format(values)
      if name in self._sources:
        return (
          f'`{name}` of shape {self._sources[name].shape} is too short to have '
          f'a part for `{path}` of shape {shape}, by {link.rule}.'
        )
      return (
        f'{link.rule} fills `{path}` of shape {shape} from `{name}`, which is '
        f'not stored.{_nearest(name, surplus, self._sources)}'
      )
    rule = self._nearest_rule(path, 'result')
    return f'No rule fills `{path}` of shape {shape}.{rule}'

  def _why_unused(self, name: str, missing: Collection[str]) -> str:
    """Returns a sentence on why the rules did not use a stored tensor."""
    shape = self._sources[name].shape
    for link, _ in self._by_scales.find(name):
      return f'`{name}` has the scales of a tensor of {link.rule}.'
    for link, values in self._taking(name):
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
    """Returns a sentence that names the rule most similar to `path`, if any."""
    rules = {getattr(x, side).format({}): x.rule for x in self._links}
    close = _names.nearest(path, rules)
    return f' The nearest is {rules[close[0]]}.' if close else ''


def _kinds(paths: Sequence[str]) -> Iterator[str]:
  """Returns a few example paths, skipping those that differ only in numbers."""
  first: dict[str, str] = {}
  for path in paths:
    first.setdefault(_names.family(path), path)
  return itertools.islice(first.values(), _EXPLAINED)


def _nearest(
  name: str, unpaired: Collection[str], leaves: _links.Leaves
) -> str:
  """Returns a sentence that lists the leaves with names most like `name`."""
  values = [path for path, leaf in leaves.items() if leaf.is_value]
  close = _names.nearest(name, unpaired) or _names.nearest(name, values)
  listed = ', '.join(f'`{path}` {leaves[path].shape}' for path in close)
  return f' The nearest names are {listed}.' if close else ''


def _by_number(name: str) -> list[str | int]:
  """Returns a sort key that puts `layer_2` before `layer_10`."""
  parts = re.split('([0-9]{1,9})', name)
  return [int(part) if n % 2 else part for n, part in enumerate(parts)]
