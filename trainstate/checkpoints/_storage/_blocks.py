"""Regroups pieces of any size into the blocks that requests carry."""

from collections.abc import Callable, Iterable, Iterator
import itertools
from typing import Any

import numpy as np
import xxhash

from trainstate.checkpoints._storage import _base


def split(
  parts: Iterable[_base.Data],
  sizes: Iterator[int],
  keep: Callable[[np.ndarray], Any] = np.asarray,
) -> Iterator[list[Any]]:
  """Groups of pieces of `parts`. Each group but the last has its size.

  Args:
    parts: The content.
    sizes: The bytes of each group in turn.
    keep: Makes a piece from a view. By default the pieces are the views.
  """
  group, room = [], next(sizes)
  for part in parts:
    rest = part if isinstance(part, np.ndarray) else np.frombuffer(part, 'u1')
    while count := min(room, len(rest)):
      group.append(keep(rest[:count]))
      rest, room = rest[count:], room - count
      if not room:
        yield group
        group, room = [], next(sizes)
    del part, rest  # It may be large, and so may the next.
  if group:
    yield group


class Content:
  """Hands out a file's content in blocks, and hashes it on the way."""

  def __init__(self, parts: Iterable[_base.Data], block_bytes: int):
    # S3 takes 10,000 blocks at most, so they grow in a very large file.
    sizes = (block_bytes << (n // 1000) for n in itertools.count())
    self._blocks = map(b''.join, split(parts, sizes, np.ndarray.tobytes))
    self._next = next(self._blocks, b'')
    self.size = 0
    self.hash = xxhash.xxh3_128()

  @property
  def ended(self) -> bool:
    return not self._next

  def take(self) -> bytes:
    block, self._next = self._next, next(self._blocks, b'')
    self.size += len(block)
    self.hash.update(block)
    return block
