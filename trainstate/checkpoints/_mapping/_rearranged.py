"""Stacks, splits, reshapes and transposes stored arrays, a region at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
import dataclasses
import itertools
import math

import einops
import numpy as np

from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _axes
from trainstate.checkpoints._mapping import _feeds

# A range along each named axis.
Block = dict[str, slice]
# Arrays by their position along the axes that count them.
Grid = Mapping[tuple[int, ...], _feeds.Feed]

# Rows that are interleaved with unwanted ones are read in at most this many
# separate reads. Beyond that, it is cheaper to read the unwanted rows too.
_MAX_RUNS = 256


class Rearranged(_feeds.Feed):
  """A feed that applies an einops pattern to arrays of one shape and dtype.

  Attributes:
    grid: The arrays, by their position along the `gathered` axes.
    gathered: The axes that only the result has.
    fixed: The range, of length 1, along each axis that only the arrays have.
    sizes: The size of every axis.
    source_axes: The named axes in each dimension of an array's data.
    result_axes: The same for the result's data.
  """

  def __init__(
    self,
    grid: Grid,
    gathered: Sequence[str],
    pattern: _axes.Pattern,
    sizes: _axes.Sizes,
    fixed: Mapping[str, int],
  ):
    """Describes the result, without reading anything.

    Args:
      grid: The arrays, by their position along the `gathered` axes.
      gathered: The axes that only the result has.
      pattern: The axes of each array, and of the result.
      sizes: The size of every axis.
      fixed: The position along each axis that only the arrays have.
    """
    first = next(iter(grid.values())).leaf
    shape = _axes.shape_of(pattern.result, sizes)
    paths = [path for feed in grid.values() for path in feed.paths]
    super().__init__(dataclasses.replace(first, shape=shape), *paths)
    self.grid, self.gathered = grid, gathered
    self._arguments = gathered, pattern, sizes, fixed
    self.fixed = {name: slice(n, n + 1) for name, n in fixed.items()}
    # The raw data of PRNG keys has extra axes, which stay last.
    more = first.data_shape[len(first.shape) :]
    last = {f'key {n}': size for n, size in enumerate(more)}
    self.sizes = {**sizes, **last}
    self.source_axes = (*pattern.source, *[(name,) for name in last])
    self.result_axes = (*pattern.result, *[(name,) for name in last])
    # Data keeps its stored order in memory, so that gathering is a plain copy.
    # The transposition is then a view, which the transfer to a device carries
    # out much faster than NumPy does.
    self._order = [*gathered, *_axes.names(self.source_axes)]
    self._to_result = self._einops_pattern()

  def _einops_pattern(self) -> str:
    """Returns the einops pattern from stored order to the result's layout."""
    alias = {name: f'a{n}' for n, name in enumerate(self._order)}
    left = ['()' if n in self.fixed else alias[n] for n in self._order]
    right = [
      f'({" ".join(map(alias.__getitem__, g))})' for g in self.result_axes
    ]
    return f'{" ".join(left)} -> {" ".join(right)}'

  def astype(self, dtype: np.dtype) -> _feeds.Feed:
    grid = {at: feed.astype(dtype) for at, feed in self.grid.items()}
    return Rearranged(grid, *self._arguments)

  def needs(self, region: _regions.Region) -> _feeds.Needs:
    return [
      need
      for _, block in self._blocks(region)
      for piece in self._pieces(block)
      for need in self._feed(piece).needs(self._stored(self._cover(piece)))
    ]

  def read(
    self,
    source: _source.Source,
    region: _regions.Region,
    initial: _feeds.Initial,
  ) -> np.ndarray:
    def read_piece(piece: Block) -> np.ndarray:
      cover = self._cover(piece)
      data = self._feed(piece).read(source, self._stored(cover), initial)
      outer = self._in_order(cover)
      data = data.reshape(_regions.extent(outer))
      return data[_regions.within(self._in_order(piece), outer)]

    def read_block(block: Block) -> np.ndarray:
      parts = ((self._in_order(p), p) for p in self._pieces(block))
      data = self._assemble(self._in_order(block), parts, read_piece)
      return np.asarray(einops.rearrange(data, self._to_result))

    return self._assemble(region, self._blocks(region), read_block)

  def _assemble(
    self,
    region: _regions.Region,
    parts: Iterable[tuple[_regions.Region, Block]],
    read: Callable[[Block], np.ndarray],
  ) -> np.ndarray:
    """Reads `parts` into one array for `region`, without copying just one."""
    parts = list(parts)
    if len(parts) == 1:
      return read(parts[0][1])
    result = np.empty(_regions.extent(region), self.leaf.data_dtype)
    for where, block in parts:
      result[_regions.within(where, region)] = read(block)
    return result

  def _in_order(self, block: Block) -> _regions.Region:
    return tuple([block[name] for name in self._order])

  def _feed(self, piece: Block) -> _feeds.Feed:
    return self.grid[tuple([piece[name].start for name in self.gathered])]

  def _blocks(
    self, region: _regions.Region
  ) -> Iterator[tuple[_regions.Region, Block]]:
    """Splits a region of the result into ranges of the named axes."""
    options = [
      list(_split(span.start, span.stop, [self.sizes[name] for name in group]))
      for span, group in zip(region, self.result_axes)
    ]
    for choice in itertools.product(*options):
      block = dict(self.fixed)
      for group, (_, spans) in zip(self.result_axes, choice):
        block.update(zip(group, spans))
      yield tuple([span for span, _ in choice]), block

  def _pieces(self, block: Block) -> Iterator[Block]:
    """Splits a block into pieces that can each be fetched with one read."""
    stepped = list(self.gathered)
    # Only the first long axis separates bytes that lie far apart in storage.
    for group in self.source_axes:
      if any(_length(block[name]) > 1 for name in group):
        partial = [_length(block[name]) < self.sizes[name] for name in group]
        last = max((n for n, cut in enumerate(partial) if cut), default=0)
        if math.prod(_length(block[n]) for n in group[:last]) <= _MAX_RUNS:
          stepped += group[:last]
        break
    ranges = [range(block[name].start, block[name].stop) for name in stepped]
    for at in itertools.product(*ranges):
      yield {**block, **{k: slice(n, n + 1) for k, n in zip(stepped, at)}}

  def _cover(self, piece: Block) -> Block:
    """Grows a piece to the smallest block that is a slice of a stored array."""
    cover = dict(piece)
    for group in self.source_axes:
      inside = False
      for name in group:
        if inside:
          cover[name] = slice(0, self.sizes[name])
        inside = inside or _length(piece[name]) > 1
    return cover

  def _stored(self, cover: Block) -> _regions.Region:
    """Converts ranges of the named axes to a region of the stored array."""
    region = []
    for group in self.source_axes:
      start, length = 0, 1
      for name in group:
        start = start * self.sizes[name] + cover[name].start
        length *= _length(cover[name])
      region.append(slice(start, start + length))
    return tuple(region)


def _length(span: slice) -> int:
  return span.stop - span.start


def _split(
  start: int, stop: int, sizes: Sequence[int]
) -> Iterator[tuple[slice, _regions.Region]]:
  """Splits a range of flat indices into rectangular regions of an array.

  Yields each sub-range with the region that it covers in the shape `sizes`.
  """
  unit = math.prod(sizes[1:])
  while start < stop:
    outer, offset = divmod(start, unit)
    if offset == 0 and stop - start >= unit:
      count = (stop - start) // unit
      end = start + count * unit
      spans = (slice(outer, outer + count), *_regions.entire(sizes[1:]))
      yield slice(start, end), spans
    else:
      base, end = start - offset, min(stop, start - offset + unit)
      for run, spans in _split(offset, end - base, sizes[1:]):
        where = slice(base + run.start, base + run.stop)
        yield where, (slice(outer, outer + 1), *spans)
    start = end


def check_alike(feeds: Iterable[_feeds.Feed]) -> None:
  """Raises a `Misfit` unless these are arrays of one shape and dtype."""
  kinds: dict[str, str] = {}
  for feed in feeds:
    if not feed.leaf.is_array:
      raise _feeds.Misfit(f'`{feed.paths[0]}` is not an array.')
    kind = f'{feed.leaf.type_name}{list(feed.leaf.shape)}'
    kinds.setdefault(kind, feed.paths[0])
  if len(kinds) > 1:
    found = ' and '.join(f'`{path}` is {kind}' for kind, path in kinds.items())
    raise _feeds.Misfit(f'Its parts have to be alike, but {found}.')


def stacked(layers: Sequence[_feeds.Feed], axis: int) -> _feeds.Feed:
  """Returns a feed that stacks layers of one shape along a new axis."""
  shape = layers[0].leaf.shape
  pattern = _axes.Pattern.stacking(len(shape), axis, 'i')
  sizes = dict(zip(_axes.names(pattern.source), shape), i=len(layers))
  grid: Grid = {(i,): layer for i, layer in enumerate(layers)}
  return Rearranged(grid, ['i'], pattern, sizes, {})


def layer(stack: _feeds.Feed, axis: int, index: int) -> _feeds.Feed:
  """Returns a feed that takes the layer at `index` along `axis` of a stack."""
  shape = stack.leaf.shape
  pattern = _axes.Pattern.stacking(len(shape) - 1, axis, 'i').reversed()
  sizes = dict(zip(_axes.names(pattern.source), shape))
  return Rearranged({(): stack}, [], pattern, sizes, {'i': index})
