"""Regroups pieces of any size into the blocks that requests carry."""

from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from trainstate.checkpoints._storage import _base


def split(
  parts: Iterable[_base.Data], size: int, copy: bool = False
) -> Iterator[list[np.ndarray]]:
  """Regroups byte buffers into lists of slices that total `size` bytes each.

  The last list may be smaller.

  Args:
    parts: The content.
    size: The bytes in a group.
    copy: Copy the slices that have to wait for the next part, so that the
      producer may reuse or free its buffer.
  """
  group: list[np.ndarray] = []
  room = size
  for part in parts:
    rest = part if isinstance(part, np.ndarray) else np.frombuffer(part, 'u1')
    while len(rest) >= room:
      yield [*group, rest[:room]]
      group, rest, room = [], rest[room:], size
    if len(rest):
      group.append(rest.copy() if copy else rest)
      room -= len(rest)
    del part, rest  # Frees a large part before the next one is produced.
  if group:
    yield group


def join(parts: Iterable[_base.Data]) -> bytes:
  """Concatenates byte strings and arrays of bytes."""
  return b''.join(x.data if isinstance(x, np.ndarray) else x for x in parts)


class Content:
  """Hands out a file's content in blocks of one size, and hashes it.

  Attributes:
    size: The bytes handed out so far.
    hash: Their hash.
    in_memory: Whether the parts can be read a second time.
  """

  def __init__(self, parts: Iterable[_base.Data], block_bytes: int):
    self.in_memory = isinstance(parts, list | tuple)
    groups = split(parts, block_bytes, copy=not self.in_memory)
    self._blocks = map(join, groups)
    self._next = next(self._blocks, b'')
    self.size = 0
    self.hash = xxhash.xxh3_128()

  @property
  def ended(self) -> bool:
    """Whether all blocks have been taken."""
    return not self._next

  def take(self) -> bytes:
    """Returns the next block, and adds it to `size` and `hash`."""
    block, self._next = self._next, next(self._blocks, b'')
    self.size += len(block)
    self.hash.update(block)
    return block
