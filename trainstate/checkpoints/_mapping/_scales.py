"""Dequantises block-scaled weights, and detects codes read without scales."""

from collections.abc import Collection, Iterable, Mapping, Sequence
import dataclasses
import functools
import itertools
import re
from typing import Any
import warnings

import jax.numpy as jnp
import numpy as np

from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _feeds

Shape = tuple[int, ...]
# For each result of a read, the stored paths that go into it, and its dtype.
Reads = Collection[tuple[Sequence[str], Any]]

# No format declares which tensor scales which, so their names have to tell. The
# two differ only in these words, as `fc.weight` and `fc.weight_scale_inv` do.
_SCALE_WORDS = frozenset(['scale', 'scales', 'scaler', 'scb', 'absmax', 's'])
_IGNORED_WORDS = _SCALE_WORDS.union(
  ['weight', 'weights', 'w', 'kernel', 'qweight', 'codes', 'quant', 'inv']
)


class Scaled(_feeds.Feed):
  """A feed that multiplies each block of a tensor by its scale, in float32.

  Attributes:
    codes: The tensor.
    scales: The scales.
    grid: The number of scales along each axis of the tensor.
    block: The length of a block along each axis of the tensor.
  """

  def __init__(
    self, codes: _feeds.Feed, scales: _feeds.Feed, block: Sequence[int] | None
  ):
    have, factors = codes.leaf, scales.leaf
    is_real = _leaves.is_float(have.dtype) or _is_integer(have.dtype)
    if not (is_real and _leaves.is_float(factors.dtype)):
      raise _feeds.Misfit(
        f'Scales have to be floats, and codes real numbers, but they are '
        f'{factors.type_name} and {have.type_name}.'
      )
    dtype = np.dtype(f'f{max(4, have.dtype.itemsize, factors.dtype.itemsize)}')
    leaf = dataclasses.replace(have, kind='array', dtype=dtype, weak=False)
    super().__init__(leaf, *codes.paths, *scales.paths)
    self.codes, self.scales = codes, scales
    self._axes, self.grid, self.block = _blocks(have.shape, scales, block)

  def _cells(self, region: _regions.Region) -> _regions.Region:
    """Returns the region of the scales that covers a region of the tensor."""
    cells = _regions.cells(region, self.block)
    return tuple(slice(0, 1) if n is None else cells[n] for n in self._axes)

  def needs(self, region: _regions.Region) -> _feeds.Needs:
    return self.codes.needs(region) + self.scales.needs(self._cells(region))

  def read(
    self,
    source: _source.Source,
    region: _regions.Region,
    initial: _feeds.Initial,
  ) -> np.ndarray:
    result = self.codes.read(source, region, initial).astype(self.leaf.dtype)
    if not result.size:
      return result
    scales = self.scales.read(source, self._cells(region), initial)
    cells = _regions.extent(_regions.cells(region, self.block))
    scales = scales.astype(self.leaf.dtype).reshape(cells)
    for axis in reversed(range(len(region))):
      if 1 < cells[axis] < result.shape[axis]:
        side = region[axis]
        numbers = np.arange(side.start, side.stop) // self.block[axis]
        scales = scales.take(numbers - numbers[0], axis)
    result *= scales
    return result


def _blocks(
  shape: Shape, scales: _feeds.Feed, block: Sequence[int] | None
) -> tuple[list[int | None], Shape, Shape]:
  """Works out how the scales cover a tensor.

  Returns:
    For each axis of the scales, the tensor's axis that it runs along, if any.
    For each axis of the tensor, the number of blocks, and a block's length.
  """
  given, stored = tuple(map(int, block or ())), scales.leaf.shape
  free = len(shape) - len(given)
  if free < 0:
    raise _feeds.Misfit(f'`block` has more axes than the shape {shape}.')
  # Along the axes before those of `block`, there is one scale or one for each.
  counts = [{1, n} for n in shape[:free]]
  counts += [{-(-n // size)} for n, size in zip(shape[free:], given)]
  # Scales of another rank fit if there is only one way to match their axes of
  # size over 1 to the tensor's axes.
  same_rank = len(stored) == len(shape)
  long = [axis for axis, n in enumerate(stored) if n != 1 or same_rank]
  options = []
  choices = itertools.combinations(range(len(shape)), len(long))
  for places in itertools.islice(choices, 1000):
    sizes = {place: stored[axis] for axis, place in zip(long, places)}
    grid = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    if all(n in allowed for n, allowed in zip(grid, counts)):
      options.append((dict(zip(long, places)), grid))
  if len(options) != 1:
    how = f'blocks of {given}' if given else 'a tensor'
    raise _feeds.Misfit(
      f'The scales `{scales.paths[0]}` of shape {stored} '
      f'{"are ambiguous for" if options else "do not fit"} {how} in the shape '
      f'{shape}. Give the rule the shape that one scale covers, as in '
      'block=(128, 128).'
    )
  axes, grid = options[0]
  leading = [1 if m == n else max(n, 1) for n, m in zip(shape[:free], grid)]
  # A block that is longer than its axis covers all of it.
  lengths = [min(m, max(n, 1)) for m, n in zip(given, shape[free:])]
  return [axes.get(n) for n in range(len(stored))], grid, (*leading, *lengths)


@functools.cache
def _is_integer(dtype: Any) -> bool:
  return jnp.issubdtype(dtype, jnp.integer)


def _holds_codes(leaf: _leaves.Leaf) -> bool:
  """Returns whether a leaf could be quantised weights: one byte per element."""
  is_bytes = leaf.is_array and leaf.data_dtype.itemsize == 1
  return is_bytes and leaf.dtype != np.bool_ and leaf.role != _leaves.SLOT


def _words(path: str) -> list[str]:
  return re.split(r'%2f|[\W_]+', path.lower())


def _stem(words: Iterable[str]) -> tuple[str, ...]:
  return tuple(x for x in words if x not in _IGNORED_WORDS)


def _scales_of(stored: Mapping[str, _leaves.Leaf]) -> dict[str, list[str]]:
  """Maps each quantised tensor to the tensors named like its scales."""
  codes = {p: _words(p) for p, x in stored.items() if _holds_codes(x)}
  scales: dict[tuple[str, ...], list[str]] = {}
  for path, leaf in stored.items() if codes else ():
    if leaf.is_value and not _SCALE_WORDS.isdisjoint(words := _words(path)):
      scales.setdefault(_stem(words), []).append(path)
  found = {}
  for path, words in codes.items():
    # The last word may be any, as in `fc_blocks` beside `fc_scales`.
    named = scales.get(_stem(words)) or scales.get(_stem(words[:-1]), [])
    if named and path not in named:
      found[path] = named
  return found


def check(
  stored: Mapping[str, _leaves.Leaf],
  reads: Reads,
  computed: Collection[str] = (),
  *,
  is_copy: bool = False,
) -> str | None:
  """Finds quantised tensors that would be read without their scales.

  If they keep their type or go through a rule's function, the caller may know
  the scales in another way, and gets a warning.

  Args:
    stored: The checkpoint's entries.
    reads: What is read.
    computed: The stored paths that go through a rule's function.
    is_copy: Whether the results go into another checkpoint. There, codes that
      were cast could no longer be told from weights, even beside their scales.

  Returns:
    The text of an error, if codes would become floats that pass for weights.
  """
  scales = _scales_of(stored)
  if not scales:
    return None
  # Scales with a leaf of their own are for a model that applies them itself.
  kept = {p for paths, _ in reads if paths[0] not in scales for p in paths}
  wrong, doubtful = set(), set()
  for paths, dtype in reads:
    together = set(paths)
    for path in together & scales.keys():
      if not together.isdisjoint(scales[path]):
        continue
      is_cast = _leaves.is_float(dtype) and dtype != stored[path].dtype
      is_lost = kept.isdisjoint(scales[path])
      if is_lost and is_cast and path not in computed:
        wrong.add(path)
      elif is_lost or (is_cast and is_copy):
        doubtful.add(path)
  if not wrong and not doubtful:
    return None
  path, *others = sorted(wrong or doubtful)
  also = f', nor would {_trees.listing(others, limit=2)}' if others else ''
  message = (
    f'`{path}` holds quantised {stored[path].dtype} codes, and would not be '
    f'multiplied by its scales, `{scales[path][0]}`{also}. To get the weights, '
    f'give a weight map a `Rule` with scales={scales[path][0]!r} and its '
    '`block`. To keep the codes, read them in their own type, and the scales '
    'too.'
  )
  if wrong:
    return message
  warnings.warn(message, stacklevel=2)
  return None


def check_copy(
  source: _source.Source, reads: Reads, computed: Collection[str] = ()
) -> None:
  """Raises if a conversion or export would turn codes into unscaled floats."""
  if problem := check(source.entries, reads, computed, is_copy=True):
    raise _errors.CheckpointError(f'Cannot copy {source.path}: {problem}')
