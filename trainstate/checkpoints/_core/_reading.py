"""Reads a region from the pieces in which an array is stored or sharded."""

from collections.abc import Callable, Generator, Iterable, Iterator
import contextvars
import functools
import math
import mmap
from typing import TypeVar

import jax
import numpy as np

from trainstate._tree import _trees
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _threads

T = TypeVar('T')

#: On a disk, a thread costs more than a read below this size does.
THREAD_BYTES = 2 << 20
#: The size of the parts in which the tools pass a large array on.
SLAB_BYTES = 4 << 20

_THREADS = 8
_LOCAL_AHEAD_BYTES, _REMOTE_AHEAD_BYTES = 128 << 20, 1 << 30
_is_temporary = contextvars.ContextVar('is_temporary', default=False)


def ahead(
  reads: Iterable[tuple[int, Callable[[], T]]], concurrency: int
) -> Generator[T, None, None]:
  """Yields the results of reads in order, while the next ones are running.

  `reads` has the size in bytes and the function of each read. `concurrency` is
  the storage's, and is above 1 for a bucket.
  """
  remote = concurrency > 1
  return _threads.ahead(
    reads,
    workers=max(_THREADS, concurrency),
    max_bytes=_REMOTE_AHEAD_BYTES if remote else _LOCAL_AHEAD_BYTES,
    min_bytes=0 if remote else THREAD_BYTES,
  )


def scratch(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
  """Allocates a temporary array whose memory goes back to the system after use.

  Once `malloc` has freed a large block, it keeps up to twice that size for each
  thread. So a large array is mapped directly, and uses only the pages that are
  written.
  """
  size = math.prod(shape) * dtype.itemsize
  if size < THREAD_BYTES:
    return np.empty(shape, dtype)
  return np.ndarray(shape, dtype, mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def into_scratch(read: Callable[..., T], *args: object) -> T:
  """Calls `read`, during which `assemble` allocates with `scratch`.

  This is for data that is read on many threads and is then soon discarded.
  """
  token = _is_temporary.set(True)
  try:
    return read(*args)
  finally:
    _is_temporary.reset(token)


def assemble(
  region: _regions.Region,
  dtype: np.dtype,
  pieces: Iterable[tuple[T, _regions.Region]],
  fill: Callable[[T, _regions.Region, _regions.Region, np.ndarray], None],
  concurrency: int,
) -> np.ndarray:
  """Returns a region of an array, and reads several of its pieces at once.

  Args:
    region: The region to read.
    dtype: The array's dtype.
    pieces: A key and the region of each piece that overlaps `region`. They are
      taken as they are needed, so a false shape fails at the first missing one.
    fill: Takes a piece's key and region, the part of that which is needed, and
      the array to read this part into. Regions count from the array's origin.
    concurrency: How many requests the storage serves at once.
  """
  allocate = scratch if _is_temporary.get() else np.empty
  result = allocate(_regions.extent(region), dtype)

  def reads() -> Iterator[tuple[int, Callable[[], None]]]:
    for key, piece in pieces:
      part = _regions.overlap(piece, region)
      if part == region:  # It is the only piece, and needs no thread.
        fill(key, piece, part, result)
        continue
      out = result[_regions.within(part, region)]
      size = _regions.size(piece) * result.itemsize
      yield size, functools.partial(fill, key, piece, part, out)

  for _ in ahead(reads(), concurrency):
    pass
  return result


def from_shards(array: jax.Array, region: _regions.Region) -> np.ndarray:
  """Copies a region of a JAX array to the host, from this process's shards.

  Those shards have to cover the region. The result may be read-only.
  """
  if _trees.is_key(array):
    array = jax.random.key_data(array)
  shards = {}
  for shard in array.addressable_shards:
    held = _regions.bounded(shard.index, array.shape)
    common = _regions.overlap(held, region)
    if common == region:
      return np.asarray(shard.data)[_regions.within(region, held)]
    if _regions.size(common):  # One replica of each shard is enough.
      shards[tuple(side.start for side in held)] = shard.data, held

  def fill(
    data: jax.Array,
    held: _regions.Region,
    part: _regions.Region,
    out: np.ndarray,
  ) -> None:
    out[...] = np.asarray(data)[_regions.within(part, held)]

  return assemble(region, array.dtype, shards.values(), fill, concurrency=1)


class Cursor:
  """Reads a sequence of arrays as one stream of bytes.

  It returns copies, so that a result never keeps a large array alive.
  """

  def __init__(self, arrays: Iterator[np.ndarray]):
    self._arrays = arrays
    self._rest = np.empty(0, np.uint8)

  def take(self, count: int) -> np.ndarray:
    """Returns the next `count` bytes."""
    result, filled = np.empty(count, np.uint8), 0
    while filled < count:
      if not self._rest.size:
        self._rest = _leaves.as_bytes(next(self._arrays))
      size = min(count - filled, self._rest.size)
      result[filled : filled + size] = self._rest[:size]
      filled += size
      # Even an empty view would keep the whole array alive.
      is_used_up = size == self._rest.size
      self._rest = np.empty(0, np.uint8) if is_used_up else self._rest[size:]
    return result

  def parts(self, count: int) -> Iterator[np.ndarray]:
    """Yields the next `count` bytes, a few MiB at a time."""
    for start in range(0, count, SLAB_BYTES):
      yield self.take(min(SLAB_BYTES, count - start))
