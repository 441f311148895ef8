"""Applies a weight map to a whole checkpoint, for conversions and exports."""

from collections.abc import Mapping
import dataclasses
import itertools

import numpy as np

from trainstate._tree import _serialization
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _mapper
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._mapping import _scales
from trainstate.checkpoints._mapping import _table

Feeds = dict[str, _feeds.Feed]

# A read of this size that is cast to a smaller dtype is done in four parts.
_CAST_IN_PARTS_BYTES = 1 << 20
_STRIP = 64


class View(_source.Source):
  """A virtual checkpoint whose arrays are computed from another by feeds."""

  def __init__(self, source: _source.Source, feeds: Mapping[str, _feeds.Feed]):
    super().__init__(source.path)
    self._source, self._feeds = source, {}
    self.format, self.step = source.format, source.step
    self.metadata, self.metrics = source.metadata, source.metrics
    self.concurrency, self.watched = source.concurrency, source.watched
    for name, feed in feeds.items():
      if above := [a for a in _patterns.ancestors(name) if a in feeds]:
        raise _errors.CheckpointError(
          f'The weight map makes `{name}`, and `{above[0]}` above it. '
          'Rename one.'
        )
      keys = tuple(map(_serialization.unescape, name.split('/')))
      leaf = dataclasses.replace(
        feed.leaf,
        keys=keys,
        containers=('dict',) * len(keys),
        axes=None,
        role=None,
        owner=None,
      )
      self._feeds[self.add(leaf)] = feed

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    feed = self._feeds[path]
    size = _regions.size(region) * feed.leaf.data_dtype.itemsize
    widths = [self._source.entries[p].data_dtype.itemsize for p in feed.paths]
    casts_down = max(widths) > feed.leaf.data_dtype.itemsize
    if size < _CAST_IN_PARTS_BYTES or not casts_down:
      return _contiguous(feed.read(self._source, region, _no_initial))
    # Reading all of it in the stored dtype would take twice the memory or more.
    result = np.empty(_regions.extent(region), feed.leaf.data_dtype)
    axis = next(n for n, length in enumerate(result.shape) if length > 1)
    ends = np.linspace(region[axis].start, region[axis].stop, 5, dtype=int)
    for start, stop in itertools.pairwise(ends.tolist()):
      part = (*region[:axis], slice(start, stop), *region[axis + 1 :])
      data = feed.read(self._source, part, _no_initial)
      result[_regions.within(part, region)] = data
    return result


def _contiguous(array: np.ndarray) -> np.ndarray:
  """Makes a transposed matrix contiguous, in strips that fit the CPU cache."""
  if array.flags.c_contiguous or array.ndim != 2:
    return array
  result = np.empty(array.shape, array.dtype)
  for start in range(0, array.shape[1], _STRIP):
    result[:, start : start + _STRIP] = array[:, start : start + _STRIP]
  return result


def _no_initial(region: _regions.Region) -> np.ndarray:
  raise AssertionError('Only a resize needs initial values.')


def view(
  source: _source.Source,
  weight_map: _table.WeightMap,
  dtype: np.dtype | None = None,
) -> _source.Source:
  """Returns a foreign checkpoint as it looks with our names and shapes.

  There is no target to solve sizes from, so a rule that splits an axis needs
  `sizes`.

  Args:
    source: The checkpoint.
    weight_map: The table.
    dtype: The type to which the caller is going to cast the floats.

  Raises:
    CheckpointError: A rule does not fit, or a tensor has none and is not
      ignored.
  """
  rules, ignore = weight_map.rules, weight_map.ignore
  mapper = _mapper.Mapper(rules, source.entries, {}, ignore)
  return View(source, _everything(source, mapper, dtype, 'map'))


def exported(
  source: _source.Source,
  weight_map: _table.WeightMap | None,
  allow_unused: _patterns.Patterns,
  dtype: np.dtype | None,
) -> Feeds:
  """Returns a feed for each tensor that an export writes, by stored name."""
  regexes = _patterns.compile_all(allow_unused, 'allow_unused')
  if idle := _patterns.idle(regexes, source.entries):
    raise _errors.CheckpointError(
      f'Unused patterns in `allow_unused`: {set(idle)}. A pattern has to match '
      f'a whole path, such as {next(iter(source.entries), "")!r}.'
    )
  if weight_map is None:
    feeds = {
      path: _feeds.Feed(source.entries[path], path)
      for path in _model_paths(source.entries)
      if not any(regex.fullmatch(path) for regex in regexes)
    }
    if not feeds:
      raise _errors.CheckpointError(f'{source.path} has no weights to export.')
    _scales.check_copy(source, _reads(feeds, dtype))
  else:
    rules, cast = _table.checked(weight_map).rules, dtype is not None
    mapper = _mapper.Mapper(
      rules, source.entries, {}, regexes, exporting=True, cast=cast
    )
    feeds = _everything(source, mapper, dtype, 'export')
  return {
    name: feed.astype(dtype) if dtype and _is_cast(feed.leaf) else feed
    for name, feed in feeds.items()
  }


def _everything(
  source: _source.Source,
  mapper: _mapper.Mapper,
  dtype: np.dtype | None,
  verb: str,
) -> Feeds:
  """Returns the feeds that a weight map makes, or raises with every problem."""
  feeds, problems = mapper.everything(_model_paths(source.entries))
  if problems or not feeds:
    lines = problems or ['No rule applies to anything in it.']
    raise _errors.CheckpointError(
      '\n  '.join([f'Cannot {verb} {source.path}.', *lines])
    )
  _scales.check_copy(source, _reads(feeds, dtype), mapper.computed)
  return feeds


def _reads(feeds: Feeds, dtype: np.dtype | None) -> _scales.Reads:
  """Lists each feed's stored paths and final dtype, for `_scales.check`."""
  return [
    (x.paths, dtype if dtype and _is_cast(x.leaf) else x.leaf.dtype)
    for x in feeds.values()
  ]


def _is_cast(leaf: _leaves.Leaf) -> bool:
  """Returns whether a `dtype` argument applies: the leaf is a float array."""
  return leaf.is_array and _leaves.is_float(leaf.data_dtype)


def _model_paths(leaves: Mapping[str, _leaves.Leaf]) -> list[str]:
  """Lists the model's leaves, which an export or conversion has to include."""
  roles = _roles.Roles(leaves)
  return [
    path
    for path, leaf in leaves.items()
    if leaf.is_value and roles.role(path) in _roles.MODEL
  ]
