"""Arrays that are described now and read later, a box at a time."""

from collections.abc import Callable, Sequence
import dataclasses
from typing import Any

import numpy as np

from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source

# Gives a box of the target's own value.
Initial = Callable[[_regions.Region], np.ndarray]
# Stored paths, each with a region of its array.
Needs = list[tuple[str, _regions.Region]]


class Feed:
  """A stored leaf as it is. Subclasses rearrange other feeds.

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
    return source.read(self.paths[0], region)

  def needs(self, region: _regions.Region) -> Needs:
    """The stored regions that `read` asks its source for."""
    return [(self.paths[0], region)]


def without(items: Sequence[Any], axis: int) -> tuple[Any, ...]:
  return (*items[:axis], *items[axis + 1 :])


def inserted(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
  return (*items[:axis], item, *items[axis:])


class Stacked(Feed):
  """Layers of one shape and dtype, joined along a new axis."""

  def __init__(self, layers: Sequence[Feed], axis: int):
    first = layers[0].leaf
    shape = inserted(first.shape, axis, len(layers))
    paths = [path for layer in layers for path in layer.paths]
    super().__init__(dataclasses.replace(first, shape=shape), *paths)
    self._layers, self._axis = layers, axis

  def read(
    self, source: _source.Source, region: _regions.Region, initial: Initial
  ) -> np.ndarray:
    result = np.empty(_regions.extent(region), self.leaf.data_dtype)
    box = without(region, self._axis)
    for i, layer in enumerate(self._layers[region[self._axis]]):
      np.moveaxis(result, self._axis, 0)[i] = layer.read(source, box, initial)
    return result

  def needs(self, region: _regions.Region) -> Needs:
    inner = without(region, self._axis)
    layers = self._layers[region[self._axis]]
    return [need for layer in layers for need in layer.needs(inner)]


class Layer(Feed):
  """One position along an axis."""

  def __init__(self, stack: Feed, axis: int, index: int):
    shape = without(stack.leaf.shape, axis)
    super().__init__(dataclasses.replace(stack.leaf, shape=shape), *stack.paths)
    self._stack, self._axis, self._index = stack, axis, index

  def read(
    self, source: _source.Source, region: _regions.Region, initial: Initial
  ) -> np.ndarray:
    box = inserted(region, self._axis, slice(self._index, self._index + 1))
    return self._stack.read(source, box, initial).squeeze(self._axis)

  def needs(self, region: _regions.Region) -> Needs:
    position = slice(self._index, self._index + 1)
    return self._stack.needs(inserted(region, self._axis, position))


class Resized(Feed):
  """Cut or grown at the far end of its axes."""

  def __init__(self, inner: Feed, shape: tuple[int, ...], fill: Any):
    super().__init__(dataclasses.replace(inner.leaf, shape=shape), *inner.paths)
    self._inner, self._fill = inner, fill
    grows = any(new > old for old, new in zip(inner.leaf.shape, shape))
    self.needs_initial = grows and fill is None

  def read(
    self, source: _source.Source, region: _regions.Region, initial: Initial
  ) -> np.ndarray:
    old = _regions.overlap(region, _regions.entire(self._inner.leaf.data_shape))
    if old == region:
      return self._inner.read(source, region, initial)
    if self._fill is None:
      result = np.array(initial(region))
    else:
      result = np.full(
        _regions.extent(region), self._fill, self.leaf.data_dtype
      )
    if 0 not in _regions.extent(old):
      data = self._inner.read(source, old, initial)
      result[_regions.within(old, region)] = data
    return result

  def needs(self, region: _regions.Region) -> Needs:
    old = _regions.overlap(region, _regions.entire(self._inner.leaf.data_shape))
    return [] if 0 in _regions.extent(old) else self._inner.needs(old)


class Cast(Feed):
  """The same numbers in another type."""

  def __init__(self, inner: Feed, dtype: np.dtype):
    leaf = dataclasses.replace(
      inner.leaf, kind='array', dtype=dtype, weak=False
    )
    super().__init__(leaf, *inner.paths)
    self._inner = inner
    self.needs_initial = inner.needs_initial

  def read(
    self, source: _source.Source, region: _regions.Region, initial: Initial
  ) -> np.ndarray:
    data = self._inner.read(source, region, initial)
    return _leaves.cast(self.paths[0], data, self.leaf.dtype)

  def needs(self, region: _regions.Region) -> Needs:
    return self._inner.needs(region)
