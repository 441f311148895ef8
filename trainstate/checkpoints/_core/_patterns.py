"""Compiles, applies and suggests regexes that match whole paths."""

import collections
from collections.abc import Collection, Iterable, Iterator, Sequence
import re
from typing import Any

from trainstate.checkpoints._core import _errors

Patterns = str | re.Pattern[str] | Sequence[str | re.Pattern[str]]


def compile_one(pattern: Any, argument: str) -> re.Pattern[str]:
  """Compiles a user's regex, or raises an error that names `argument`."""
  try:
    regex = re.compile(pattern)
    regex.match('')  # A regex of bytes compiles, and fails on every path.
  except (re.error, *_errors.MALFORMED) as error:
    raise _errors.CheckpointError(
      f'{pattern!r:.200} in `{argument}` is not a regular expression '
      f"({error}). For 'anything', write '.*'."
    ) from None
  return regex


def compile_all(patterns: Any, argument: str) -> list[re.Pattern[str]]:
  """Compiles one regex, or each of a sequence of them, into a list."""
  if not isinstance(patterns, Iterable) or isinstance(patterns, str):
    patterns = [patterns]
  return [compile_one(pattern, argument) for pattern in patterns]


def idle(
  regexes: Iterable[re.Pattern[str]], paths: Collection[str]
) -> list[str]:
  """Returns the patterns that match none of the paths."""
  return [r.pattern for r in regexes if not any(map(r.fullmatch, paths))]


def select(paths: Collection[str], patterns: Patterns | None) -> list[str]:
  """Returns the paths that match any pattern, or all of them for `None`."""
  if patterns is None:
    return list(paths)
  regexes = compile_all(patterns, 'select')
  if (unmatched := idle(regexes, paths)) or not regexes:
    raise _errors.CheckpointError(
      f'`select` matches nothing with {unmatched}. A pattern has to match a '
      f'whole path, such as {next(iter(paths), "")!r}.'
    )
  return [path for path in paths if any(r.fullmatch(path) for r in regexes)]


def ancestors(path: str) -> Iterator[str]:
  """Yields the paths of the containers above `path`, nearest first."""
  while '/' in path:
    path = path.rpartition('/')[0]
    yield path


def covering(paths: Collection[str], among: Iterable[str]) -> list[str]:
  """Returns a few regexes that match `paths`, and no other path of `among`."""
  size = collections.Counter(a for path in among for a in ancestors(path))
  hits = collections.Counter(a for path in paths for a in ancestors(path))
  result: dict[str, None] = {}
  for path in paths:
    full = [a for a in ancestors(path) if hits[a] == size[a]]
    result[f'{re.escape(full[-1])}/.*' if full else re.escape(path)] = None
  return list(result)
