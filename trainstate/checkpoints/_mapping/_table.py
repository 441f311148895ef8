"""The table that relates a foreign layout of weights to ours."""

from collections.abc import Iterable, Mapping, Sequence
import json
import os
from typing import Any

import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._mapping import _axes
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _names

_MAX_FILE_BYTES = 16 << 20
_JSON_KEYS = ('stored', 'ours', 'pattern', 'sizes', 'concat')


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
  ):
    """Checks the rule.

    Args:
      stored: The tensor's name in the foreign checkpoint.
      ours: The leaf's path in the state, such as `target/layers/kernel`.
      pattern: `stored axes -> our axes`, in einops's notation. By default the
        axes stay as they are, after one for each placeholder that is an axis.
      sizes: The sizes of axes that the shapes do not tell. For the placeholder
        of `concat` it is the length of each part, which only a conversion
        without a target needs.
      concat: The axis along which the stored tensor joins one part for each
        word of a placeholder that only `ours` has. The parts may differ in
        size, and `pattern` applies to each.
      load: An elementwise function of a NumPy array, applied on loading.
      save: Its inverse, applied on export.

    Raises:
      CheckpointError: The arguments do not make a rule.
    """
    self.stored, self.ours, self.pattern = stored, ours, pattern
    self.sizes, self.concat = sizes, concat
    self.load, self.save = load, save
    try:
      self._check_types()
      self._names = _names.Name(stored), _names.Name(ours)
      self._axes, self._joined = self._parse()
      self._check_sizes()
    except ValueError as error:
      raise _errors.CheckpointError(
        f'{self!r:.500} is wrong: {error}.'
      ) from None

  def __repr__(self) -> str:
    given = [self.stored, self.ours] + [self.pattern] * bool(self.pattern)
    parts = [repr(value) for value in given]
    for name in ('sizes', 'concat'):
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
    """The pattern, and the placeholder that `concat` is for."""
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

  def _check_sizes(self) -> None:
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
  return _is_integer(x) and x > 0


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


class WeightMap:
  """How a foreign layout of weights relates to ours.

  It is read left to right by `restore` and `restore_or_init`, and right to left
  by `export`. A rule that applies to nothing is no error, so one table can
  serve a family of models.

  Attributes:
    rules: The rules.
    ignore: Regexes for stored tensors that need no rule.

  Examples:
    >>> import numpy as np
    >>> from trainstate import checkpoints
    >>> stored = {f'h.{n}.weight': np.full((3, 2), n) for n in range(4)}
    >>> checkpoints.save('theirs', stored)
    >>> table = checkpoints.WeightMap([('h.{l}.weight', 'w', 'o i -> l i o')])
    >>> target = {'w': np.zeros((4, 2, 3), int)}
    >>> result = checkpoints.restore('theirs', target, weight_map=table)
    >>> result.state['w'][:, 0, 0].tolist()
    [0, 1, 2, 3]
  """

  def __init__(
    self,
    rules: Iterable[Rule | Sequence[str | None]],
    ignore: _patterns.Patterns = (),
  ):
    """Checks the table.

    Args:
      rules: `Rule`s, or tuples of a `Rule`'s first arguments.
      ignore: Regexes for whole names of stored tensors that may go unread.

    Raises:
      CheckpointError: A rule or a regex is malformed.
    """
    listed = isinstance(rules, Iterable) and not isinstance(
      rules, str | Mapping
    )
    self.rules = tuple(map(_as_rule, rules if listed else [rules]))
    self.ignore = tuple(_patterns.compile_all(ignore, 'ignore'))

  def __repr__(self) -> str:
    lines = ''.join(f'  {rule!r},\n' for rule in self.rules)
    return f'WeightMap([\n{lines}], ignore={[r.pattern for r in self.ignore]})'

  @classmethod
  def from_json(cls, path: str | os.PathLike[str]) -> 'WeightMap':
    """Reads a table from a local JSON file.

    The file holds `{"rules": [...], "ignore": [...]}`, or just the list of
    rules. A rule is `[stored, ours]`, `[stored, ours, pattern]`, or an object
    with the keys `stored`, `ours`, `pattern`, `sizes` and `concat`. It cannot
    have functions.

    Args:
      path: The file, of at most 16 MiB.

    Returns:
      The table.

    Raises:
      CheckpointError: The file cannot be read, or holds no such table.
    """
    try:
      with open(path, 'rb') as stream:
        content = stream.read(_MAX_FILE_BYTES + 1)
      if len(content) > _MAX_FILE_BYTES:
        raise ValueError('It is over the limit of 16 MiB.')
      table = json.loads(content, object_pairs_hook=_without_repeats)
      if not isinstance(table, dict):
        table = {'rules': table}
      _check_keys(table, ('rules', 'ignore'), 1)
      if not isinstance(table['rules'], list):
        raise ValueError('`rules` has to be a list.')
      return cls(map(_from_json, table['rules']), table.get('ignore') or ())
    except (OSError, ValueError, RecursionError) as error:
      syntax = isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
      raise _errors.CheckpointError(
        f'Cannot read the weight map {path}: '
        f'{"It is not JSON in UTF-8. " * syntax}{error}'
      ) from None


def checked(weight_map: object) -> WeightMap:
  """The argument `weight_map`, which has to be a `WeightMap`."""
  if not isinstance(weight_map, WeightMap):
    raise _errors.CheckpointError(
      f'`weight_map` is a {type(weight_map).__name__}. Pass '
      '`checkpoints.WeightMap(rules)`, or `WeightMap.from_json(file)`.'
    )
  return weight_map


def _as_rule(line: object) -> Rule:
  if isinstance(line, Rule):
    return line
  if not isinstance(line, tuple | list) or len(line) not in (2, 3):
    raise _errors.CheckpointError(
      'A weight map is a list of `Rule`s, or of (stored name, our path) or '
      f'(stored name, our path, pattern) tuples, but it holds {line!r:.200}.'
    )
  return Rule(*line)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
  result: dict[str, Any] = {}
  for key, value in pairs:
    if key in result:
      raise ValueError(f'The key {key!r} occurs twice in one object.')
    result[key] = value
  return result


def _check_keys(
  found: Mapping[str, Any], allowed: Sequence[str], required: int
) -> None:
  if not set(allowed[:required]) <= found.keys() <= set(allowed):
    raise ValueError(
      f'An object has the keys {list(found)!r:.200}. It needs '
      f'{" and ".join(allowed[:required])}, and may have '
      f'{", ".join(allowed[required:])}.'
    )


def _from_json(line: object) -> Rule:
  if not isinstance(line, dict):
    return _as_rule(line)
  _check_keys(line, _JSON_KEYS, 2)
  return Rule(**line)
