"""Arrays that lie as plain bytes somewhere in a file."""

from collections.abc import Sequence
import math
from typing import Any

from etils import epath
import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions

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
