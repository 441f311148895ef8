"""Parses einops patterns, and solves for the sizes of their named axes."""

from collections.abc import Iterable, Mapping, Sequence
import dataclasses
import itertools
import math
import warnings

import einops
from einops import parsing

from trainstate.checkpoints._mapping import _feeds

Shape = tuple[int, ...]
# The named axes that make up one axis of an array, outermost first.
Group = tuple[str, ...]
Sizes = dict[str, int]
# A group, and the size that its axes multiply to.
Equation = tuple[Group, int]

_ELLIPSIS = '…'  # As einops's parser gives it.


@dataclasses.dataclass(frozen=True)
class Pattern:
  """A parsed einops pattern: the named axes of its inputs and of its output.

  An axis that only `result` has is made by stacking several source arrays. An
  axis that only `source` has splits each source into several results.
  """

  source: tuple[Group, ...]
  result: tuple[Group, ...]

  @classmethod
  def parse(cls, text: str) -> 'Pattern':
    """Parses the text `source -> result`, or raises a `ValueError`."""
    sides = text.split('->')
    if len(sides) != 2:
      raise ValueError("it needs one '->'")
    return cls(_parse_side(sides[0]), _parse_side(sides[1]))

  @classmethod
  def stacking(cls, rank: int, axis: int, name: str) -> 'Pattern':
    """Returns a pattern that stacks arrays of this rank along a new axis."""
    own = tuple((f'axis{n}',) for n in range(rank))
    return cls(own, (*own[:axis], (name,), *own[axis:]))

  def reversed(self) -> 'Pattern':
    return Pattern(self.result, self.source)

  def for_rank(self, rank: int) -> 'Pattern':
    """Expands the pattern's ellipsis, for sources of `rank` dimensions."""
    is_open = (_ELLIPSIS, '') in self.source
    named = len(self.source) - is_open
    if not is_open and _ELLIPSIS in names(self.source):
      raise _feeds.Misfit('An ellipsis in parentheses cannot be split again.')
    if rank < named or (rank > named and not is_open):
      count = f'at least {named}' if is_open else named
      raise _feeds.Misfit(f'The pattern is for {count} dimensions, not {rank}.')
    hidden = [f'{_ELLIPSIS}{n}' for n in range(rank - named)]

    def expanded(groups: Iterable[Group]) -> tuple[Group, ...]:
      result: list[Group] = []
      for group in groups:
        if group == (_ELLIPSIS, ''):
          result.extend((name,) for name in hidden)
        else:
          parts = (hidden if name == _ELLIPSIS else [name] for name in group)
          result.append(tuple(itertools.chain(*parts)))
      return tuple(result)

    return Pattern(expanded(self.source), expanded(self.result))

  def solve(self, equations: Sequence[Equation], given: Sizes) -> Sizes:
    """Returns the size of every named axis, or raises a `Misfit`."""
    sizes = propagate(equations, given)
    # If two axes are adjacent on both sides, only the product of their sizes
    # matters, so the inner one can be given the size 1.
    pairs = [
      {pair for group in groups for pair in itertools.pairwise(group)}
      for groups in (self.source, self.result)
    ]
    joint = {
      inner: 1
      for outer, inner in pairs[0] & pairs[1]
      if outer not in sizes and inner not in sizes
    }
    sizes = propagate(equations, {**sizes, **joint})
    unknown = [n for n in names(self.source + self.result) if n not in sizes]
    if unknown:
      raise _feeds.Misfit(
        f'The shapes do not tell the sizes of {", ".join(unknown)}. Give the '
        f"rule some, as in sizes={{'{unknown[-1]}': 2}}."
      )
    return sizes


def _parse_side(text: str) -> tuple[Group, ...]:
  """Parses one side of a pattern into the named axes of each dimension."""
  try:
    with warnings.catch_warnings():
      warnings.simplefilter('ignore')  # About axes named `in`, or `axis`.
      parsed = parsing.ParsedExpression(' '.join(text.split()))
  except einops.EinopsError as error:
    raise ValueError(' '.join(str(error).split())) from None
  if parsed.has_non_unitary_anonymous_axes:
    raise ValueError('it has a number; name that axis, and give it in `sizes`')
  # An ellipsis outside parentheses stands for several dimensions. The extra ''
  # tells it from an ellipsis inside parentheses.
  return tuple(
    (_ELLIPSIS, '') if isinstance(group, str) else tuple(group)
    for group in parsed.composition
  )


def names(groups: Iterable[Group]) -> list[str]:
  """Returns the axis names in `groups`, in order and without duplicates."""
  return list(dict.fromkeys(filter(None, itertools.chain(*groups))))


def shape_of(groups: Iterable[Group], sizes: Mapping[str, int]) -> Shape:
  return tuple(math.prod(sizes[name] for name in group) for group in groups)


def propagate(equations: Sequence[Equation], given: Sizes) -> Sizes:
  """Returns `given` plus every axis size that the equations determine.

  Each equation says that the sizes of a group of axes multiply to a total.
  Raises a `Misfit` if the equations contradict each other.
  """
  sizes, before = dict(given), -1
  while len(sizes) > before:
    before = len(sizes)
    for group, total in equations:
      unknown = [name for name in group if name not in sizes]
      known = math.prod(sizes.get(name, 1) for name in group)
      if total % known if unknown and known else total != known:
        values = ', '.join(f'{n}={sizes[n]}' for n in group if n in sizes)
        raise _feeds.Misfit(
          f'({" ".join(group)}) cannot be {total}'
          + (f' with {values}.' if values else '.')
        )
      if len(unknown) == 1 and known:
        sizes[unknown[0]] = total // known
  return sizes
