"""Parses the JSON in stored files."""

import collections
import json
from typing import Any

from trainstate._tree import _serialization


def loads(text: bytes | str) -> Any:
  """Parses JSON, and raises a `ValueError` if an object has a key twice.

  Parsers disagree on which of the two values counts, so another program could
  see other weights in such a file than we do.
  """
  try:
    return json.loads(text, object_pairs_hook=_unique)
  except RecursionError:
    raise ValueError('its JSON is nested too deep') from None


def check_types(document: dict[str, Any], **types: Any) -> None:
  """Raises a `ValueError` if one of these keys has a value of another type."""
  for key, expected in types.items():
    if key in document and not isinstance(document[key], expected):
      kind = type(document[key]).__name__
      raise ValueError(f'its `{key}` is of the wrong type, {kind}')


def check_depth(value: Any) -> None:
  """Raises a `ValueError` if a value nests deeper than a checkpoint's may."""
  level = [value]
  for _ in range(_serialization.MAX_DEPTH + 1):
    containers = [x for x in level if isinstance(x, dict | list)]
    if not containers:
      return
    level = [
      child
      for each in containers
      for child in (each.values() if isinstance(each, dict) else each)
    ]
  raise ValueError(f'it is nested over {_serialization.MAX_DEPTH} deep')


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
  """Builds a dict from a JSON object's pairs, and refuses a repeated key."""
  result = dict(pairs)
  if len(result) < len(pairs):
    ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
    raise ValueError(f'the key {key!r:.200} occurs twice')
  return result
