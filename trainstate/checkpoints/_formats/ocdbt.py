"""Encodes the index of an OCDBT database, the key-value store that Orbax reads.

TensorStore's own writer also decides where the values go, and joins the work of
several hosts on one of them. Here the values are in files that are already
written, and each host indexes a range of the keys.
"""

from collections.abc import Iterable, Sequence
import secrets
import time
from typing import NamedTuple

import google_crc32c

MANIFEST = 'manifest.ocdbt'

_MANIFEST_MAGIC, _NODE_MAGIC = b'\x0c\xdb\x3a\x2a', b'\x0c\xdb\x20\xde'
_MAX_INLINE_BYTES, _MAX_NODE_BYTES, _VERSION_ARITY_LOG2 = 1024, 100_000_000, 4


class Location(NamedTuple):
  """A byte range in a file, whose name is relative to the database's folder."""

  file: str
  offset: int
  length: int


class Subtree(NamedTuple):
  """The facts that a parent node of the index records about a child.

  Attributes:
    first_key: The lowest key in it.
    location: Where the node is stored.
    keys: The number of keys in it.
    tree_bytes: The size of all its nodes.
    value_bytes: The size of the values that are stored outside the nodes.
  """

  first_key: str
  location: Location
  keys: int
  tree_bytes: int
  value_bytes: int


def sort_key(key: str) -> bytes:
  """Returns a key's bytes, which determine its order in the database."""
  return key.encode('utf-8', 'surrogatepass')


def leaf_node(
  values: dict[str, bytes | Location], file: str, offset: int
) -> tuple[bytes, Subtree]:
  """Encodes a leaf node, and describes it as stored at `offset` in `file`."""
  names = sorted(values, key=sort_key)
  ordered = [values[name] for name in names]
  outside = [x for x in ordered if isinstance(x, Location)]
  table, numbers = _file_table(outside)
  keys = [sort_key(name) for name in names]
  node = _framed(
    _NODE_MAGIC,
    b'\0',  # The height.
    table,
    _key_lengths(keys),
    *keys,
    _varints(x.length if isinstance(x, Location) else len(x) for x in ordered),
    bytes(isinstance(x, Location) for x in ordered),
    _varints(numbers),
    _varints(x.offset for x in outside),
    *[x for x in ordered if isinstance(x, bytes)],
  )
  where = Location(file, offset, len(node))
  value_bytes = sum(x.length for x in outside)
  return node, Subtree(names[0], where, len(keys), len(node), value_bytes)


def root(leaves: Sequence[Subtree], file: str) -> tuple[bytes, bytes]:
  """Encodes the root node above `leaves`, and the manifest that points to it.

  The root node is to be stored as `file`. The leaves' key ranges must not
  overlap.
  """
  leaves = sorted(leaves, key=lambda leaf: sort_key(leaf.first_key))
  keys = [sort_key(leaf.first_key) for leaf in leaves]
  table, references = _references(leaves)
  node = _framed(
    _NODE_MAGIC,
    b'\1',  # The height.
    table,
    _key_lengths(keys),
    bytes(len(keys)),  # No subtree leaves a common prefix out of its keys.
    *keys,
    references,
  )
  count, tree_bytes, value_bytes = map(sum, zip(*[x[2:] for x in leaves]))
  where = Location(file, 0, len(node))
  table, reference = _references(
    [Subtree('', where, count, tree_bytes + len(node), value_bytes)]
  )
  manifest = _framed(
    _MANIFEST_MAGIC,
    secrets.token_bytes(16),  # The database's id.
    # One manifest file, and no compression.
    _varints([0, _MAX_INLINE_BYTES, _MAX_NODE_BYTES, _VERSION_ARITY_LOG2, 0]),
    table,
    _varints([1, 1, 1]),  # One version, its number, and its root's height.
    reference,
    time.time_ns().to_bytes(8, 'little'),
    b'\0',  # No older versions.
  )
  return node, manifest


def _references(subtrees: Sequence[Subtree]) -> tuple[bytes, bytes]:
  """Encodes a table of files, and references to the subtrees in those files."""
  table, numbers = _file_table([x.location for x in subtrees])
  rows = [(n, *x.location[1:], *x[2:]) for n, x in zip(numbers, subtrees)]
  return table, b''.join(map(_varints, zip(*rows)))


def _file_table(locations: Sequence[Location]) -> tuple[bytes, list[int]]:
  """Encodes a table of files, and returns each location's index in it too."""
  known: dict[str, int] = {}
  numbers = [known.setdefault(x.file, len(known)) for x in locations]
  names = [name.encode() for name in known]
  no_base_paths = bytes(len(names))
  return _key_lengths(names) + no_base_paths + b''.join(names), numbers


def _key_lengths(keys: Sequence[bytes]) -> bytes:
  """Encodes the count and the lengths of keys, with no shared prefixes."""
  prefixes = bytes(max(len(keys) - 1, 0))
  return _varints([len(keys)]) + prefixes + _varints(map(len, keys))


def _varints(numbers: Iterable[int]) -> bytes:
  """Encodes integers in seven bits to a byte, as Protocol Buffers do."""
  result = bytearray()
  for number in numbers:
    while number > 0x7F:
      result.append(number & 0x7F | 0x80)
      number >>= 7
    result.append(number)
  return bytes(result)


def _framed(magic: bytes, *parts: bytes) -> bytes:
  """Joins `parts`, and adds OCDBT's header and CRC32C checksum."""
  body = b''.join([b'\0\0', *parts])  # Version 0, uncompressed.
  data = magic + (len(body) + 16).to_bytes(8, 'little') + body
  return data + google_crc32c.value(data).to_bytes(4, 'little')
