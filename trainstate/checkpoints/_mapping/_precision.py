"""Converts slots to and from the formats of `optimizers.low_precision`.

An int8 slot is two leaves, codes and scales. A plan sees it as one float32
array, so that renames, `resize` and `stack` need not know of it. The feeds here
then decode what is read, and encode what the target holds as int8.
"""

from collections.abc import Iterable, Mapping
import dataclasses
import math
from typing import Any

import numpy as np

from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _roles
from trainstate.optimizers import _low_precision
from trainstate.optimizers import _rounding

Leaves = Mapping[str, _leaves.Leaf]
Region = _regions.Region

# What the paths of the two leaves of an int8 slot end with.
CODES, _SCALES = (f'/{x.name}' for x in dataclasses.fields(_rounding.Int8))
_FLOAT32 = np.dtype(np.float32)


class Forms:
  """Presents a checkpoint and a target with each int8 slot as one float32 leaf.

  Attributes:
    stored: The checkpoint's entries, in that view.
    wanted: The target's entries, in that view.
  """

  def __init__(self, stored: Leaves, wanted: Leaves):
    self._stored, self._wanted = stored, wanted
    self._wanted_int8 = _int8_slots(wanted)
    self.wanted = _as_floats(wanted, self._wanted_int8)
    # A target may also ask for only the codes, or only the scales.
    self._stored_int8 = {
      path
      for path in _int8_slots(stored)
      if not {path + CODES, path + _SCALES} & self.wanted.keys()
    }
    self.stored = _as_floats(stored, self._stored_int8)
    self._masters: dict[str, str] = {}

  def use_masters(self) -> None:
    """Reads each parameter that is wanted in 32 bits from its master copy."""
    if not any(_low_precision.MASTER in path for path in self.stored):
      return
    roles = _roles.Roles(self.stored)
    for path in self.stored:
      param = roles.owner(path)
      if param is None or not is_master(path, roles):
        continue
      want = self.wanted.get(param)
      if want is not None and want.is_array and want.dtype.itemsize >= 4:
        self._masters[param] = path
        leaf = dataclasses.replace(self.stored[param], dtype=_FLOAT32)
        self.stored[param] = leaf

  def type_names(self, feed: _feeds.Feed, path: str) -> tuple[str, str]:
    """Returns the names of the stored and the wanted dtype, for messages."""
    coded = feed.paths[0] in self._stored_int8, path in self._wanted_int8
    old, new = (
      'int8 with scales' if is_coded else leaf.type_name
      for is_coded, leaf in zip(coded, (feed.leaf, self.wanted[path]))
    )
    return old, new

  def recodes(self, feed: _feeds.Feed, path: str) -> bool:
    """Returns whether exactly one of a feed and its target is an int8 slot."""
    return (feed.paths[0] in self._stored_int8) != (path in self._wanted_int8)

  def crosses_limit(self, feed: _feeds.Feed, path: str) -> bool:
    """Returns whether a transform moved a slot across the small-slot limit.

    `low_precision` keeps small slots in float32, so a slot that is resized or
    stacked past that limit has to change its dtype.
    """
    if self.wanted[path].role != _leaves.SLOT:
      return False
    sides = self.stored[feed.paths[0]], self.wanted[path]
    small = [
      leaf.dtype == _FLOAT32 and math.prod(leaf.shape) <= _rounding.SMALL
      for leaf in sides
    ]
    sizes = [math.prod(leaf.shape) for leaf in sides]
    return any(small) and max(sizes) > _rounding.SMALL

  def stored_paths(self, paths: Iterable[str]) -> list[str]:
    """Expands each stored int8 slot in `paths` to its codes and scales."""
    return _expanded(paths, self._stored_int8)

  def wanted_paths(self, paths: Iterable[str]) -> list[str]:
    """Expands each int8 slot of the target in `paths` to codes and scales."""
    return _expanded(paths, self._wanted_int8)

  def feeds(self, viewed: Mapping[str, _feeds.Feed]) -> dict[str, _feeds.Feed]:
    """Wraps feeds to decode stored int8 slots and encode wanted ones."""
    result = {}
    for path, feed in viewed.items():
      as_it_is = (
        type(feed) is _feeds.Feed and feed.paths[0] in self._stored_int8
      )
      if as_it_is and path in self._wanted_int8:
        for part in (CODES, _SCALES):
          source = feed.paths[0] + part
          result[path + part] = _feeds.Feed(self._stored[source], source)
        continue
      floats = feed
      if any(p in self._stored_int8 or p in self._masters for p in feed.paths):
        floats = _Decoded(feed, self)
      if path not in self._wanted_int8:
        result[path] = floats
        continue
      known = feed.old_shape if isinstance(feed, _feeds.Resized) else None
      for part in (CODES, _SCALES):
        leaf = self._wanted[path + part]
        result[path + part] = _Encoded(floats, leaf, known)
    return result

  def parts(self, path: str, region: Region) -> _feeds.Needs:
    """Lists the stored regions needed to decode a region of a float32 leaf."""
    if path in self._masters:
      return [(path, region), (self._masters[path], region)]
    if path not in self._stored_int8:
      return [(path, region)]
    axis = _rounding.row_axis(self.stored[path].shape)
    scales = _with_side(region, axis, 1)
    return [(path + CODES, region), (path + _SCALES, scales)]

  def decode(self, path: str, parts: list[np.ndarray]) -> np.ndarray:
    """Computes float32 values from the stored regions that `parts` lists."""
    if path in self._masters:
      param, master = parts
      # As in a training step, a parameter that no longer matches its master
      # copy was set by the user, and takes precedence.
      current = master.astype(param.dtype) == param
      return np.where(current, master, param.astype(_FLOAT32))
    return _rounding.from_int8(*parts) if len(parts) > 1 else parts[0]


def is_master(path: str, roles: _roles.Roles) -> bool:
  """Returns whether a leaf is the float32 master copy of a parameter."""
  return (
    _low_precision.MASTER in path
    and roles.role(path) == _leaves.SLOT
    and roles.slot_name(path)[-1:] == (_low_precision.MASTER,)
  )


def _int8_slots(leaves: Leaves) -> set[str]:
  """Returns the paths of the slots that consist of int8 codes and scales."""
  found = set()
  for path, codes in leaves.items():
    if path.endswith(CODES) and codes.dtype == np.int8 and codes.shape:
      slot = path.removesuffix(CODES)
      shape = _feeds.replaced(codes.shape, _rounding.row_axis(codes.shape), 1)
      scales = leaves.get(slot + _SCALES)
      if scales and (scales.shape, scales.dtype) == (shape, _FLOAT32):
        found.add(slot)
  return found


def _as_floats(leaves: Leaves, slots: set[str]) -> dict[str, _leaves.Leaf]:
  """Replaces the codes and scales of each of `slots` by one float32 leaf."""
  view = {}
  for path, leaf in leaves.items():
    if (slot := path.removesuffix(CODES)) in slots:
      view[slot] = dataclasses.replace(
        leaf,
        keys=leaf.keys[:-1],
        containers=leaf.containers[:-1],
        dtype=_FLOAT32,
      )
    elif path.removesuffix(_SCALES) not in slots:
      view[path] = leaf
  return view


def _expanded(paths: Iterable[str], slots: set[str]) -> list[str]:
  return [
    path + part
    for path in paths
    for part in ((CODES, _SCALES) if path in slots else ('',))
  ]


def _with_side(region: Region, axis: int, size: int) -> Region:
  return (*region[:axis], slice(0, size), *region[axis + 1 :])


@dataclasses.dataclass
class _View:
  """Wraps a source, and decodes int8 slots and master weights as it reads."""

  source: _source.Source
  forms: Forms

  def read(self, path: str, region: Region) -> np.ndarray:
    parts = [self.source.read(*x) for x in self.forms.parts(path, region)]
    return self.forms.decode(path, parts)


class _Decoded(_feeds.Feed):
  """A feed that runs another on decoded int8 slots and master weights."""

  def __init__(self, inner: _feeds.Feed, forms: Forms):
    paths = [p for path in inner.paths for p, _ in forms.parts(path, ())]
    super().__init__(inner.leaf, *paths)
    self._inner, self._forms = inner, forms
    self.needs_initial = inner.needs_initial

  def read(
    self, source: _source.Source, region: Region, initial: _feeds.Initial
  ) -> np.ndarray:
    view: Any = _View(source, self._forms)
    return self._inner.read(view, region, initial)

  def needs(self, region: Region) -> _feeds.Needs:
    needs = self._inner.needs(region)
    return [part for need in needs for part in self._forms.parts(*need)]


class _Encoded(_feeds.Feed):
  """A feed that quantises a float32 feed, and gives its int8 codes or scales.

  Args:
    inner: The floats.
    leaf: The target's codes, or its scales.
    known: The shape that the floats had, if they were resized. New rows keep
      the target's codes and scales. In a row that grew, the new elements keep
      the target's codes, which are right for slots that start at zero.
  """

  def __init__(
    self, inner: _feeds.Feed, leaf: _leaves.Leaf, known: tuple[int, ...] | None
  ):
    super().__init__(leaf, *inner.paths)
    self._inner, self._known = inner, known
    self._axis = _rounding.row_axis(inner.leaf.shape)
    self.needs_initial = inner.needs_initial

  def _rows(self, region: Region) -> Region:
    return _with_side(region, self._axis, self._inner.leaf.shape[self._axis])

  def read(
    self, source: _source.Source, region: Region, initial: _feeds.Initial
  ) -> np.ndarray:
    rows = self._rows(region)
    x = self._inner.read(source, rows, lambda at: np.zeros(_regions.extent(at)))
    result = scales = np.abs(x).max(self._axis, keepdims=True)
    if self.leaf.dtype == np.int8:
      with np.errstate(invalid='ignore'):  # The scale keeps a NaN.
        x = x[_regions.within(region, rows)]
        result = _rounding.int8_codes(x, scales, 0.5, np)
    if not (self.needs_initial and self._known):
      return result
    old = _regions.overlap(region, _regions.entire(self._known))
    merged, where = np.array(initial(region)), _regions.within(old, region)
    merged[where] = result[where]
    return merged

  def needs(self, region: Region) -> _feeds.Needs:
    return self._inner.needs(self._rows(region))
