"""Parses the JSON in stored files."""

import collections
import json
from typing import Any


def loads(text: bytes | str) -> Any:
  """Like `json.loads`, but raises a `ValueError` if a key occurs twice.

  Parsers disagree on which of the two values counts, so another program could
  see other weights in such a file than we do.
  """
  try:
    return json.loads(text, object_pairs_hook=_unique)
  except RecursionError:
    raise ValueError('its JSON is nested too deep') from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
  result = dict(pairs)
  if len(result) < len(pairs):
    ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
    raise ValueError(f'the key {key!r:.200} occurs twice')
  return result
