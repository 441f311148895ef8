"""Reads a user's text, or their JSON Lines of inputs and targets."""

from collections.abc import Iterator
import io
from pydoc_data import topics

from trainstate.checkpoints._storage import plain_files

MAX_FILE_BYTES = 1 << 30


def _lines(path: str) -> Iterator[tuple[int, str]]:
  """Yields each non-blank line of a UTF-8 file, with its line number."""
  if not plain_files.is_file(path):
    raise ValueError(f'The data file {path} does not exist, or is not a file.')
  if plain_files.size(path) > MAX_FILE_BYTES:
    raise ValueError(
      f'{path} is over 1 GiB, and this trainer keeps its data in memory. Give '
      'it a part of the file.'
    )
  found, data = False, io.BytesIO(plain_files.read(path) or b'')
  # Bytes that are not UTF-8 become lone surrogates, so the line can be named.
  with io.TextIOWrapper(data, 'utf-8-sig', 'surrogateescape') as file:
    for number, line in enumerate(file, 1):
      if '\0' in line or not _is_unicode(line):
        raise ValueError(
          f'{path}, line {number}: this is binary, or text in another '
          'encoding. Save the file as UTF-8 text.'
        )
      if line.strip():
        found = True
        yield number, line.rstrip()
  if not found:
    raise ValueError(f'{path} is empty. Give a file with text in it.')


def _is_unicode(text: str) -> bool:
  """Returns whether text has no lone surrogates, and so can be encoded."""
  try:
    text.encode()
  except UnicodeEncodeError:
    return False
  return True


def read_text(path: str | None) -> str:
  """Returns a file's text or, without a path, Python's language reference."""
  if path is None:
    return '\n'.join(text for _, text in sorted(topics.topics.items()))
  return '\n'.join(line for _, line in _lines(path))


def read_pairs(path: str) -> list[tuple[str, str]]:
  """Returns the `input` and the `target` of each line of a JSON Lines file."""
  pairs = []
  for number, line in _lines(path):
    try:
      pairs.append(_pair(plain_files.parse_json(line)))
    except ValueError as error:
      reason = getattr(error, 'msg', error)
      raise ValueError(
        f'{path}, line {number}: {reason}. Each line has to be one JSON object '
        'such as {"input": "...", "target": "..."}.'
      ) from None
  return pairs


def _pair(record: object) -> tuple[str, str]:
  """Returns a parsed line's `input` and `target`, which have to be text."""
  if not isinstance(record, dict):
    raise ValueError('this is not an object')
  for key in ('input', 'target'):
    if key not in record:
      raise ValueError(f'there is no "{key}", only {list(record)!r:.200}')
    if not isinstance(record[key], str) or not _is_unicode(record[key]):
      raise ValueError(f'"{key}" is {record[key]!r:.80}, which is not text')
  return record['input'], record['target']
