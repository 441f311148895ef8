"""Defines `Rule`, one line of a weight map, and validates its arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._mapping import _axes
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _names


class Rule:
  """One line of a `WeightMap`: a kind of stored tensor, and our leaf for it.

  Both names are whole paths, literal but for their placeholders. `{l}` stands
  for a number, and `{c:k,v}` for one of these words, counted from 0. A
  placeholder in both names carries over. One in a single name is an axis of the
  other side, which stacks, unstacks, fuses or splits.

  Examples:
    >>> from trainstate import checkpoints
    >>> checkpoints.Rule('h.{l}.fc.weight', 'target/fc', 'o i -> l i o')
    Rule('h.{l}.fc.weight', 'target/fc', 'o i -> l i o')
  """

  # A rule that an earlier release pickled has none of these.
  scales: str | None = None
  block: Sequence[int] | None = None
  _scales: _names.Name | None = None

  def __init__(
    self,
    stored: str,
    ours: str,
    pattern: str | None = None,
    *,
    sizes: Mapping[str, int | Sequence[int]] | None = None,
    concat: int | None = None,
    load: _feeds.Elementwise | None = None,
    save: _feeds.Elementwise | None = None,
    scales: str | None = None,
    block: Sequence[int] | None = None,
  ):
    """Checks the rule.

    Args:
      stored: The tensor's name in the foreign checkpoint.
      ours: The leaf's path in the state, such as `target/layers/kernel`.
      pattern: `stored axes -> our axes`, in einops's notation. By default the
        axes stay as they are, after one for each placeholder that is an axis.
      sizes: The sizes of axes that the shapes do not tell. An export knows only
        our shapes, and a conversion only the stored ones. For the placeholder
        of `concat` it is the length of each part, which only a conversion
        without a target needs.
      concat: The axis along which the stored tensor joins one part for each
        word of a placeholder that only `ours` has. The parts may differ in
        size, and `pattern` applies to each.
      load: An elementwise function of a NumPy array, applied on loading. With
        a cast, it computes in the more precise of the two types.
      save: Its inverse, applied on export.
      scales: For quantised weights, the name of the stored scales, with
        placeholders of `stored`. Each block of the tensor is multiplied by its
        scale before anything else applies, which gives float32. Such a rule
        cannot be exported.
      block: The shape that one scale covers, in the last axes of the stored
        tensor. The last blocks may be partial. Along the other axes, the size
        of the scales has to be 1 or the tensor's own.

    Raises:
      CheckpointError: The arguments do not make a rule.
    """
    self.stored, self.ours, self.pattern = stored, ours, pattern
    self.sizes, self.concat = sizes, concat
    self.load, self.save = load, save
    self.scales, self.block = scales, block
    try:
      self._check_types()
      self._names = _names.Name(stored), _names.Name(ours)
      self._axes, self._joined = self._parse()
      self._check_sizes()
      self._scales = self._parse_scales()
    except ValueError as error:
      raise _errors.CheckpointError(
        f'{self!r:.500} is wrong: {error}.'
      ) from None

  def __repr__(self) -> str:
    parts = [repr(x) for x in (self.stored, self.ours)]
    if self.pattern:
      parts.append(repr(self.pattern))
    for name in ('sizes', 'concat', 'scales', 'block'):
      if (value := getattr(self, name)) is not None:
        parts.append(f'{name}={value!r}')
    parts += [f'{n}=...' for n in ('load', 'save') if getattr(self, n)]
    return f'Rule({", ".join(parts)})'

  def _check_types(self) -> None:
    if not all(isinstance(x, str) and x for x in (self.stored, self.ours)):
      raise ValueError('both names have to be strings')
    if not isinstance(self.pattern, str | None):
      raise ValueError("`pattern` has to be a string, such as 'a b -> b a'")
    if not isinstance(self.sizes, Mapping | None):
      raise ValueError("`sizes` has to be a dict, such as {'two': 2}")
    if self.concat is not None and not _is_integer(self.concat):
      raise ValueError('`concat` has to be the number of an axis')
    if not all(f is None or callable(f) for f in (self.load, self.save)):
      raise ValueError('`load` and `save` have to be functions')

  def _parse(self) -> tuple[_axes.Pattern, str | None]:
    """Returns the parsed pattern, and the placeholder that `concat` joins."""
    stored, ours = (name.words for name in self._names)
    for name in stored.keys() & ours.keys():
      if len({len(words) for words in (stored[name], ours[name]) if words}) > 1:
        raise ValueError(f'{{{name}}} has more words in one name')
    gathered = [name for name in stored if name not in ours]
    split = [name for name in ours if name not in stored]
    pattern = _parse_pattern(self.pattern) if self.pattern else None
    joined = None
    if self.concat is not None:
      used = _axes.names(pattern.source + pattern.result) if pattern else []
      options = [name for name in split if ours[name] and name not in used]
      if len(options) != 1:
        raise ValueError(
          '`concat` needs one placeholder with words, such as {c:q,k,v}, that '
          'is only in our name and not in the pattern'
        )
      split.remove(joined := options[0])
    pattern = pattern or _parse_pattern(
      f'{" ".join(split)} ... -> {" ".join(gathered)} ...'
    )
    _check_axes(pattern, split, gathered)
    return pattern, joined

  def _parse_scales(self) -> _names.Name | None:
    """Validates `scales` and `block`, and returns the parsed name of scales."""
    if self.block is not None:
      listed = self.block if isinstance(self.block, list | tuple) else []
      if not (listed and all(map(_is_size, listed))):
        raise ValueError('`block` has to be a shape, such as (128, 128)')
    if self.scales is None and self.block is None:
      return None
    if not isinstance(self.scales, str) or self.scales in ('', self.stored):
      raise ValueError('`scales` has to be the name of another stored tensor')
    stored = self._names[0].words
    scales = _names.Name(self.scales, stored)
    for name, words in scales.words.items():
      if name not in stored or len(words or ()) != len(stored[name] or ()):
        raise ValueError(f'{{{name}}} in `scales` is not as in the stored name')
    return scales

  def _check_sizes(self) -> None:
    """Raises unless `sizes` gives positive sizes for axes of the pattern."""
    known = _axes.names(self._axes.source + self._axes.result)
    for name, size in (self.sizes or {}).items():
      if name == self._joined:
        count = len(self._names[1].words[name] or ())
        lengths = size if isinstance(size, list | tuple) else []
        if len(lengths) != count or not all(map(_is_size, lengths)):
          raise ValueError(f'`sizes` has to list {count} lengths for {name!r}')
      elif name not in known:
        raise ValueError(f'`sizes` names {name!r}, which the pattern lacks')
      elif not _is_size(size):
        raise ValueError(
          f'the size of {name!r} has to be a positive integer, such as 2'
        )


def _is_integer(x: object) -> bool:
  return isinstance(x, int | np.integer) and not isinstance(x, bool)


def _is_size(x: Any) -> bool:
  return _is_integer(x) and 0 < x < 2**63


def _parse_pattern(text: str) -> _axes.Pattern:
  try:
    if len(text) > 1024:
      raise ValueError('it is over 1024 characters long')
    return _axes.Pattern.parse(text)
  except ValueError as error:
    raise ValueError(f'the pattern cannot be read, as {error}') from None


def _check_axes(
  pattern: _axes.Pattern, split: Sequence[str], gathered: Sequence[str]
) -> None:
  """Raises unless each one-sided axis matches a placeholder, and vice versa."""
  left, right = _axes.names(pattern.source), _axes.names(pattern.result)
  for side, own, other, placeholders, name_side in (
    ('left', left, right, split, 'our'),
    ('right', right, left, gathered, 'the stored'),
  ):
    for name in placeholders:
      if name not in own or name in other:
        raise ValueError(
          f'{{{name}}} is only in {name_side} name, so it has to be an axis on '
          f'the {side} of the pattern, and only there'
        )
  for name in [*left, *right]:
    if (name in left) != (name in right) and name not in [*split, *gathered]:
      raise ValueError(
        f'the axis {name} is on one side of the pattern only. Put it on both, '
        f'or make {{{name}}} a placeholder in just the name of the other side'
      )
