"""Arrays that lie as plain bytes somewhere in a file."""

from collections.abc import Callable, Iterator, Sequence
import math
from typing import Any

from etils import epath
import numpy as np

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._storage import _base

# The offset and the length of a run of bytes.
Span = tuple[int, int]


def read(
  file: epath.Path,
  spans: Sequence[Span],
  leaf: _leaves.Leaf,
  region: _regions.Region,
) -> np.ndarray:
  """Reads the rows that `region` touches, of an array made up of `spans`."""
  rows = region[0] if region else slice(0, 1)
  row_bytes = math.prod(leaf.shape[1:]) * leaf.dtype.itemsize
  buffer = np.empty((rows.stop - rows.start) * row_bytes, np.uint8)
  skip, filled = rows.start * row_bytes, 0
  stream: Any
  with file.open('rb') as stream:
    for offset, length in spans:
      count = min(length - skip, buffer.size - filled)
      if count > 0:
        stream.seek(offset + skip)
        if stream.readinto(buffer[filled : filled + count]) != count:
          raise _errors.DamagedError(f'{file} is cut short. Copy it again.')
        filled += count
      skip = max(skip - length, 0)
  shape = (*_regions.extent(region[:1]), *leaf.shape[1:])
  array = buffer.view(leaf.dtype).reshape(shape)
  return array[(slice(None), *region[1:])] if region else array


def arrays(
  source: _source.Source, to: str, holds: Callable[[_leaves.Leaf], bool]
) -> dict[str, _leaves.Leaf]:
  """The values, for a format in which each of them has to be an array."""
  leaves = source.info().leaves
  for path, leaf in leaves.items():
    huge = type(leaf.value) is int and not -(2**63) <= leaf.value < 2**63
    if huge or not (_leaves.is_number(leaf.data_dtype) and holds(leaf)):
      raise _errors.CheckpointError(
        f'`{path}`, of type {leaf.type_name} and shape {leaf.shape}, has no '
        f'place in {to}. Pass --params_only, or choose another format.'
      )
  return leaves


def write(file: epath.Path, parts: Iterator[_base.Data]) -> None:
  """Streams a file, which appears complete or not at all."""
  storage = _storage.of(file)
  if (entry := storage.stat(file)) and entry.is_folder:
    raise _errors.CheckpointError(
      f'{file} is a folder, and this format is one file. Give a file name.'
    )
  storage.make_folder(file.parent)
  storage.write(file, parts)
