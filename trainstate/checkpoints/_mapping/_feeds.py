"""Defines feeds: lazy arrays that are computed from a checkpoint by region."""

from collections.abc import Callable, Sequence
import dataclasses
import itertools

import numpy as np
import numpy.typing as npt

from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source

# A function that returns a region of the target's initial value.
Initial = Callable[[_regions.Region], np.ndarray]
# Stored paths, each with a region of its array.
Needs = list[tuple[str, _regions.Region]]
Elementwise = Callable[[np.ndarray], npt.ArrayLike]


class Absent(Exception):
  """Raised when the checkpoint has no value at `path`."""

  def __init__(self, path: str):
    self.path = path


class Misfit(Exception):
  """Raised when stored arrays cannot be rearranged as a rule asks.

  Attributes:
    paths: The stored leaves that the rule would have read.
  """

  paths: Sequence[str] = ()


class Feed:
  """A lazy array that reads one stored leaf. Subclasses transform other feeds.

  Attributes:
    leaf: Describes what `read` gives.
    paths: The stored leaves that go into it.
    needs_initial: Whether `read` uses the target's own value.
  """

  needs_initial = False

  def __init__(self, leaf: _leaves.Leaf, *paths: str):
    self.leaf = leaf
    self.paths = paths

  def read(
    self, source: _source.Source, region: _regions.Region, initial: Initial
  ) -> np.ndarray:
    """Reads a region of the array. It may be read-only, or not contiguous."""
    return source.read(self.paths[0], region)

  def needs(self, region: _regions.Region) -> Needs:
    """Lists the stored regions that `read` would fetch for `region`."""
    return [(self.paths[0], region)]

  def astype(self, dtype: np.dtype) -> 'Feed':
    """Returns a feed that gives the same values in `dtype`.

    Subclasses cast their inputs instead, so that a value that they fill in or
    compute is never rounded to the stored dtype.
    """
    return Cast(self, dtype)


class Cast(Feed):
  """A feed that casts another feed to a different dtype."""

  def __init__(self, inner: Feed, dtype: np.dtype):
    leaf = dataclasses.replace(
      inner.leaf, kind='array', dtype=dtype, weak=False
    )
    super().__init__(leaf, *inner.paths)
    self.inner = inner
    self.needs_initial = inner.needs_initial

  def read(
    self, source: _source.Source, region: _regions.Region, initial: Initial
  ) -> np.ndarray:
    data = self.inner.read(source, region, initial)
    return _leaves.cast(self.paths[0], data, self.leaf.dtype)

  def needs(self, region: _regions.Region) -> Needs:
    return self.inner.needs(region)


class Mapped(Feed):
  """A feed that applies an elementwise function to another feed."""

  def __init__(self, inner: Feed, function: Elementwise, dtype: np.dtype):
    leaf = dataclasses.replace(
      inner.leaf, kind='array', dtype=dtype, weak=False
    )
    super().__init__(leaf, *inner.paths)
    self.inner, self.function = inner, function

  def read(
    self, source: _source.Source, region: _regions.Region, initial: Initial
  ) -> np.ndarray:
    data = self.inner.read(source, region, initial)
    # A copy, since the function may work in place and the data may be shared.
    result = np.asarray(self.function(np.array(data)))
    if result.shape != data.shape:
      raise ValueError(
        f'the function of the rule for `{self.paths[0]}` is not elementwise: '
        f'it turned the shape {data.shape} into {result.shape}.'
      )
    return _leaves.cast(self.paths[0], result, self.leaf.dtype)

  def needs(self, region: _regions.Region) -> Needs:
    return self.inner.needs(region)

  def astype(self, dtype: np.dtype) -> Feed:
    # Cast up before applying the function: `x + 1` in bfloat16 would lose
    # digits that a float32 result can hold.
    inner, own = self.inner, self.inner.leaf.dtype
    if _leaves.is_float(own) and own.itemsize < dtype.itemsize:
      inner = inner.astype(dtype)
    return Mapped(inner, self.function, dtype)


class Resized(Feed):
  """A feed that truncates or pads another feed at the end of each axis."""

  def __init__(self, inner: Feed, shape: tuple[int, ...], fill: float | None):
    super().__init__(dataclasses.replace(inner.leaf, shape=shape), *inner.paths)
    self.inner, self._fill = inner, fill
    self.old_shape = inner.leaf.shape
    self.grows = any(new > old for old, new in zip(inner.leaf.shape, shape))
    self.needs_initial = self.grows and fill is None

  def read(
    self, source: _source.Source, region: _regions.Region, initial: Initial
  ) -> np.ndarray:
    old = _regions.overlap(region, _regions.entire(self.inner.leaf.data_shape))
    if old == region:
      return self.inner.read(source, region, initial)
    new = initial(region) if self._fill is None else self._fill
    result = np.empty(_regions.extent(region), self.leaf.data_dtype)
    result[...] = _leaves.cast(self.paths[0], np.asarray(new), result.dtype)
    if 0 not in _regions.extent(old):
      data = self.inner.read(source, old, initial)
      result[_regions.within(old, region)] = data
    return result

  def needs(self, region: _regions.Region) -> Needs:
    old = _regions.overlap(region, _regions.entire(self.inner.leaf.data_shape))
    return [] if 0 in _regions.extent(old) else self.inner.needs(old)

  def astype(self, dtype: np.dtype) -> Feed:
    return Resized(self.inner.astype(dtype), self.leaf.shape, self._fill)


class Part(Feed):
  """A feed that takes a slice of another feed along one axis."""

  def __init__(self, inner: Feed, axis: int, span: slice):
    shape = replaced(inner.leaf.shape, axis, span.stop - span.start)
    super().__init__(dataclasses.replace(inner.leaf, shape=shape), *inner.paths)
    self.inner, self.axis, self.start = inner, axis, span.start

  def _outer(self, region: _regions.Region) -> _regions.Region:
    return _shifted(region, self.axis, self.start)

  def read(
    self, source: _source.Source, region: _regions.Region, initial: Initial
  ) -> np.ndarray:
    return self.inner.read(source, self._outer(region), initial)

  def needs(self, region: _regions.Region) -> Needs:
    return self.inner.needs(self._outer(region))


class Joined(Feed):
  """A feed that concatenates feeds of one dtype along an axis."""

  def __init__(self, parts: Sequence[Feed], axis: int):
    lengths = [part.leaf.shape[axis] for part in parts]
    shape = replaced(parts[0].leaf.shape, axis, sum(lengths))
    paths = [path for part in parts for path in part.paths]
    super().__init__(dataclasses.replace(parts[0].leaf, shape=shape), *paths)
    self.parts, self.axis = parts, axis
    self._starts = [0, *itertools.accumulate(lengths)]

  def _shares(
    self, region: _regions.Region
  ) -> list[tuple[Feed, int, _regions.Region]]:
    """Lists (part, offset, region in the part) for the parts in `region`."""
    shares = []
    for part, start in zip(self.parts, self._starts):
      own = _regions.overlap(
        _shifted(region, self.axis, -start),
        _regions.entire(part.leaf.data_shape),
      )
      if 0 not in _regions.extent(own):
        shares.append((part, start, own))
    return shares

  def read(
    self, source: _source.Source, region: _regions.Region, initial: Initial
  ) -> np.ndarray:
    result = np.empty(_regions.extent(region), self.leaf.data_dtype)
    for part, start, own in self._shares(region):
      where = _regions.within(_shifted(own, self.axis, start), region)
      result[where] = part.read(source, own, initial)
    return result

  def needs(self, region: _regions.Region) -> Needs:
    return [n for part, _, own in self._shares(region) for n in part.needs(own)]

  def astype(self, dtype: np.dtype) -> Feed:
    return Joined([part.astype(dtype) for part in self.parts], self.axis)


def replaced(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
  """Returns `shape` with its size along `axis` replaced by `size`."""
  return (*shape[:axis], size, *shape[axis + 1 :])


def _shifted(region: _regions.Region, axis: int, by: int) -> _regions.Region:
  span = slice(region[axis].start + by, region[axis].stop + by)
  return (*region[:axis], span, *region[axis + 1 :])
