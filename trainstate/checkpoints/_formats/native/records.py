"""Encodes a small pytree as bytes, for a log entry or a data position."""

import json
import math
from typing import Any

from etils import epath
import numpy as np

from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _json
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats.native import manifest


def encode(tree: Any) -> bytes:
  """Encodes a tree as a line of JSON that lists its leaves, then their data."""
  source = _source.MemorySource(epath.Path(), tree)
  leaves = source.entries
  manifest.check_readable(leaves.values())
  header = json.dumps([manifest.encode_leaf(x) for x in leaves.values()])
  arrays = [source.read(path) for path, x in leaves.items() if x.is_array]
  return b''.join([header.encode(), b'\n', *[x.tobytes() for x in arrays]])


def decode(data: bytes, file: Any) -> Any:
  """Decodes the bytes from `encode`. Custom containers come back as dicts."""
  with _errors.parsing(file):
    return _decode(data, file)


def _decode(data: bytes, file: Any) -> Any:
  """Does the work of `decode`, and raises plain errors for malformed data."""
  header, _, body = data.partition(b'\n')
  outline = _source.Source(file)
  for record in _json.loads(header):
    outline.add(manifest.decode_leaf(record, file))
  outline.check_tree()
  if outline.nbytes != len(body):
    raise ValueError("a record's length does not fit its arrays")
  items, offset = [], 0
  for leaf in outline.entries.values():
    value = leaf.value if leaf.is_value else _leaves.empty_value(leaf)
    if leaf.is_array:
      count = math.prod(leaf.data_shape)
      flat = np.frombuffer(body, leaf.data_dtype, count, offset)
      value = flat.reshape(leaf.data_shape).copy()
      offset += leaf.nbytes
    if leaf.kind == 'key':
      value = _trees.wrap_key_data(value, leaf.dtype)
    items.append((leaf, value[()] if leaf.kind == 'numpy_scalar' else value))
  return _leaves.nest(items, typed=True)
