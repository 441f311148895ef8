"""Rectangular regions of arrays, as one slice for each axis."""

from collections.abc import Iterable
from typing import Any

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
