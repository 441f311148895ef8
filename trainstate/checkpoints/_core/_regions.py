"""Rectangular regions of arrays, as one slice for each axis."""

from collections.abc import Iterable, Iterator, Sequence
import math
from typing import Any

import numpy as np

Region = tuple[slice, ...]


def entire(shape: Iterable[int]) -> Region:
  """Returns the region that covers a whole array of this shape."""
  return tuple([slice(0, n) for n in shape])


def extent(region: Region) -> tuple[int, ...]:
  """Returns the shape of a region."""
  return tuple([s.stop - s.start for s in region])


def bounded(index: Any, shape: tuple[int, ...]) -> Region:
  """Turns a shard's index into a region with explicit starts and stops."""
  index = (*index, *[slice(None)] * (len(shape) - len(index)))
  return tuple([slice(*s.indices(n)[:2]) for s, n in zip(index, shape)])


def overlap(a: Region, b: Region) -> Region:
  """Returns the intersection of two regions, which may be empty."""
  starts = [max(x.start, y.start) for x, y in zip(a, b)]
  stops = [min(x.stop, y.stop) for x, y in zip(a, b)]
  return tuple([slice(lo, max(lo, hi)) for lo, hi in zip(starts, stops)])


def within(inner: Region, outer: Region) -> Any:
  """Returns the index that selects `inner` from an array that holds `outer`."""
  pairs = zip(inner, outer)
  return (*[slice(i.start - o.start, i.stop - o.start) for i, o in pairs], ...)


def view(array: np.ndarray, region: Region) -> np.ndarray:
  """Returns a view of a region of an array; for no axes, a 0-d array."""
  return array[within(region, entire(array.shape))]


def size(region: Region) -> int:
  """Returns the number of elements in a region."""
  return math.prod(extent(region))


def hull(regions: Iterable[Region]) -> Region:
  """Returns the smallest region that contains all of the given ones."""
  return tuple(
    slice(min(s.start for s in sides), max(s.stop for s in sides))
    for sides in zip(*regions)
  )


def cells(region: Region, chunks: Sequence[int]) -> Region:
  """Returns the range of chunk indices that `region` touches on each axis."""
  pairs = zip(region, chunks)
  return tuple([slice(s.start // n, -(-s.stop // n)) for s, n in pairs])


def chunks_in(
  region: Region, chunks: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Region]]:
  """Yields the grid index and the region of each chunk that meets `region`."""
  sides = [range(s.start, s.stop) for s in cells(region, chunks)]
  # `itertools.product` would first build a list for each axis, and a damaged
  # header can claim a huge one.
  for number in range(math.prod(map(len, sides))):
    backwards = []
    for side in reversed(sides):
      number, position = divmod(number, len(side))
      backwards.append(side[position])
    cell = tuple(reversed(backwards))
    yield cell, tuple([slice(i * n, (i + 1) * n) for i, n in zip(cell, chunks)])


def slabs(region: Region, size: int) -> Iterator[Region]:
  """Cuts a region into parts of up to `size` elements, in C order."""
  lengths, shape = extent(region), []
  for length in reversed(lengths):
    shape.append(max(min(length, size), 1))
    size //= max(length, 1)
  for _, slab in chunks_in(entire(lengths), shape[::-1]):
    yield tuple(
      slice(side.start + s.start, min(side.start + s.stop, side.stop))
      for side, s in zip(region, slab)
    )


def position(cell: Sequence[int], grid: Sequence[int]) -> int:
  """Returns the flat index, in C order, of a cell in a grid of this shape."""
  number = 0
  for i, n in zip(cell, grid):
    number = number * n + i
  return number


def spans(
  shape: Sequence[int], region: Region, itemsize: int, block: int
) -> list[tuple[int, int]]:
  """Returns the byte ranges that hold `region` in an array in C order.

  Each range is extended to multiples of `block` bytes, or to the array's end,
  and ranges that then touch are merged.
  """
  total = math.prod(shape) * itemsize
  strides = [math.prod(shape[i + 1 :]) * itemsize for i in range(len(shape))]
  # Gaps of less than a block are read too, which keeps the ranges few.
  gaps = [(n - m) * s for n, m, s in zip(shape, extent(region), strides)]
  last = max((i for i, gap in enumerate(gaps) if gap >= block), default=None)
  if last is None:
    return [(0, total)]
  starts = np.array([region[last].start * strides[last]])
  for side, stride in zip(region[:last][::-1], strides[:last][::-1]):
    starts = np.add.outer(np.arange(side.start, side.stop) * stride, starts)
  starts = starts.reshape(-1)
  stops = starts + extent(region)[last] * strides[last]
  starts, stops = starts // block * block, -(-stops // block) * block
  breaks = starts[1:] > stops[:-1]
  firsts, lasts = np.append(True, breaks), np.append(breaks, True)
  stops = np.minimum(stops[lasts], total)
  return list(zip(starts[firsts].tolist(), stops.tolist()))
