"""Reads and writes `_METADATA`, in which Orbax lists the entries of a tree."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from trainstate.checkpoints._core import _leaves

FILE = '_METADATA'
#: About how many keys we put into one node of the database's index.
KEYS_IN_A_NODE = 4096

#: For each of Orbax's empty types, the kind and the container of our leaf.
EMPTY_TYPES = {
  'None': ('none', None),
  'Dict': ('empty_mapping', 'dict'),
  'List': ('empty', 'list'),
  'Tuple': ('empty', 'tuple'),
  'NamedTuple': ('empty', 'tuple'),
}
#: The types for which Orbax has handlers of its own.
TYPES = {*EMPTY_TYPES, 'jax.Array', 'np.ndarray', 'scalar', 'string'}

_SEQUENCE, _DICT = 1, 2


class Item(NamedTuple):
  """An entry of the tree.

  Attributes:
    keys: The keys that lead to it. Those of sequences are integers.
    type: Orbax's name for its type.
  """

  keys: _leaves.Keys
  type: str


def array_name(keys: _leaves.Keys) -> str:
  """Returns the name under which Orbax stores the array at these keys."""
  return '.'.join(map(str, keys))


def decode(document: dict[str, Any]) -> Iterator[Item]:
  """Yields the entries that a parsed `_METADATA` file lists."""
  for item in document['tree_metadata'].values():
    keys = tuple(
      int(key['key']) if key['key_type'] == _SEQUENCE else str(key['key'])
      for key in item['key_metadata']
    )
    yield Item(keys, str(item['value_metadata']['value_type']))


def encode(
  entries: Iterable[tuple[Sequence[str | int], str]],
) -> dict[str, Any]:
  """Returns the content of `_METADATA` for pairs of keys and Orbax's type."""
  tree = {
    str(tuple(map(str, keys))): {
      'key_metadata': [
        {'key': str(x), 'key_type': _DICT if isinstance(x, str) else _SEQUENCE}
        for x in keys
      ],
      'value_metadata': {
        'value_type': kind,
        'skip_deserialize': kind in EMPTY_TYPES,
      },
    }
    for keys, kind in entries
  }
  return {
    'tree_metadata': tree,
    'use_ocdbt': True,
    'use_zarr3': False,
    'store_array_data_equal_to_fill_value': True,
    'custom_metadata': None,
  }
