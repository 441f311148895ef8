"""Rectangular regions of arrays, as one slice for each axis."""

from collections.abc import Iterable, Iterator, Sequence
import math
from typing import Any

import numpy as np

Region = tuple[slice, ...]


def entire(shape: Iterable[int]) -> Region:
  return tuple([slice(0, n) for n in shape])


def extent(region: Region) -> tuple[int, ...]:
  return tuple([s.stop - s.start for s in region])


def bounded(index: Any, shape: tuple[int, ...]) -> Region:
  """A shard's index with its ends spelled out, over all of `shape`."""
  index = (*index, *[slice(None)] * (len(shape) - len(index)))
  return tuple([slice(*s.indices(n)[:2]) for s, n in zip(index, shape)])


def overlap(a: Region, b: Region) -> Region:
  starts = [max(x.start, y.start) for x, y in zip(a, b)]
  stops = [min(x.stop, y.stop) for x, y in zip(a, b)]
  return tuple([slice(lo, max(lo, hi)) for lo, hi in zip(starts, stops)])


def within(inner: Region, outer: Region) -> Any:
  """An index that takes `inner` out of an array that holds `outer`."""
  pairs = zip(inner, outer)
  return (*[slice(i.start - o.start, i.stop - o.start) for i, o in pairs], ...)


def view(array: np.ndarray, region: Region) -> np.ndarray:
  """A region of an array, which is an array even if it has no axes."""
  return array[within(region, entire(array.shape))]


def size(region: Region) -> int:
  return math.prod(extent(region))


def hull(regions: Iterable[Region]) -> Region:
  """The smallest region that holds all of them."""
  return tuple(
    slice(min(s.start for s in sides), max(s.stop for s in sides))
    for sides in zip(*regions)
  )


def cells(region: Region, chunks: Sequence[int]) -> Region:
  """The part of a grid of chunks that `region` touches."""
  pairs = zip(region, chunks)
  return tuple([slice(s.start // n, -(-s.stop // n)) for s, n in pairs])


def chunks_in(
  region: Region, chunks: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Region]]:
  """The grid position and the region of each chunk that `region` touches."""
  sides = [range(s.start, s.stop) for s in cells(region, chunks)]
  # Not `itertools.product`, which would first list the sides of a false header.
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
  """A cell's number in C order."""
  number = 0
  for i, n in zip(cell, grid):
    number = number * n + i
  return number


def spans(
  shape: Sequence[int], region: Region, itemsize: int, block: int
) -> list[tuple[int, int]]:
  """The byte ranges of an array in C order that hold `region`.

  They are widened to multiples of `block` bytes, or to the array's end, and
  joined where they then touch.
  """
  total = math.prod(shape) * itemsize
  strides = [math.prod(shape[i + 1 :]) * itemsize for i in range(len(shape))]
  # Gaps of less than a block are read along, which keeps the ranges few.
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
