"""The table that relates a foreign layout of weights to ours."""

from collections.abc import Iterable, Mapping, Sequence
import json
import os
from typing import Any

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._mapping._rule import Rule

_MAX_FILE_BYTES = 16 << 20
_JSON_KEYS = ('stored', 'ours', 'pattern', 'sizes', 'concat', 'scales', 'block')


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
    with the keys `stored`, `ours`, `pattern`, `sizes`, `concat`, `scales` and
    `block`. It cannot have functions.

    Args:
      path: The file, of at most 16 MiB.

    Returns:
      The table.

    Raises:
      CheckpointError: The file cannot be read, or holds no such table.
    """
    try:
      with open(os.fspath(path), 'rb') as stream:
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
    except (OSError, TypeError, ValueError, RecursionError) as error:
      syntax = isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
      cause = 'It is not JSON in UTF-8. ' if syntax else ''
      raise _errors.CheckpointError(
        f'Cannot read the weight map {path}: {cause}{error}'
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
