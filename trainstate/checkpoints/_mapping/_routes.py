"""Finds the stored leaves that make up each leaf of a target."""

import collections
from collections.abc import Mapping
import re
from typing import NamedTuple

import numpy as np

from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _locate
from trainstate.checkpoints._mapping import _mapper
from trainstate.checkpoints._mapping import _rearranged
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._mapping import _transforms
from trainstate.optimizers import _adafactor_slots

Shape = _transforms.Shape


class Fresh(Exception):
  """Raised when `assignment_map` maps a leaf to None, so it is not loaded."""


class _Move(NamedTuple):
  """The entry of `transforms` or `assignment_map` that matches a path."""

  rule: _transforms.Restack | str | None
  match: re.Match[str]


class _Stack(NamedTuple):
  """How a parameter was stacked or unstacked, for its slots to follow.

  Attributes:
    shape: The shape of the stack, which is the target's or the stored one.
    axis: Its axis of layers.
    sources: The stored layers, or the stored stack.
    layer: The layer that is taken out; `None` if layers are stacked.
  """

  shape: Shape
  axis: int
  sources: list[str]
  layer: int | None


class _Resized(NamedTuple):
  """Records how a parameter was resized, so that its slots can follow."""

  old: Shape
  new: Shape
  fill: float | None


class Router:
  """Applies renames, the weight map and transforms to one leaf after another.

  A slot is treated as its parameter was, so ask for the parameters first.

  Attributes:
    stored_roles: The roles of the checkpoint's leaves.
    wanted_roles: The roles of the target's leaves.
    locator: Finds a stored leaf under the paths that other libraries give it.
    loader: The weight map, if there is one.
    notes: How each transformed leaf came about.
    shares: For each stored array that is split, and the number of its parts
      along each axis, the parts that were taken.
  """

  def __init__(
    self,
    stored: Mapping[str, _leaves.Leaf],
    wanted: Mapping[str, _leaves.Leaf],
    rules: _rules.Rules,
    factor_rules: Mapping[str, object],
    foreign: bool,
  ):
    self._stored, self._wanted, self._rules = stored, wanted, rules
    self.stored_roles = _roles.Roles(stored)
    self.wanted_roles = _roles.Roles(wanted)
    self.locator = _locate.Locator(stored, wanted, rules, foreign)
    table = rules.weight_map
    self.loader = table and _mapper.Mapper(
      table.rules, stored, wanted, table.ignore, cast=rules.cast
    )
    self._factor_rules = factor_rules
    self._moves = [*[(t.pattern, t) for t in rules.restacks], *rules.renames]
    self._stacks: dict[str, _Stack] = {}
    self._resized: dict[str, _Resized] = {}
    self.notes: dict[str, list[str]] = collections.defaultdict(list)
    self.shares: dict[tuple[str, Shape], set[Shape]] = {}

  def feed(self, path: str) -> _feeds.Feed:
    """Returns a target leaf's feed, or raises `Fresh`, `Absent` or `Misfit`."""
    if not (self._moves or self._rules.resizes or self.loader):
      return self._same(path)
    owner = self.wanted_roles.owner(path)
    own = self._move(path)
    inherited = None if owner is None else self._move(owner)
    if own and self._rules.params_only:
      inherited = None  # It is read only because its own rule names it.
    if self.loader and own is None:
      feed = self._mapped(path, self.loader)
    elif owner is not None and (
      own is None or (inherited and own.match.re is inherited.match.re)
    ):
      feed = self._follow(path, owner, inherited)
    else:
      feed = self._direct(path, own)
    return self._resize(path, owner, feed)

  def _move(self, path: str) -> _Move | None:
    """Returns the first stack, unstack or rename rule that matches `path`."""
    for regex, rule in self._moves:
      if match := regex.fullmatch(path):
        return _Move(rule, match)
    return None

  def _same(self, path: str) -> _feeds.Feed:
    return self._leaf(self.locator.counterpart(path) or path, path)

  def _leaf(self, source: str, path: str) -> _feeds.Feed:
    """Returns a feed of the stored leaf `source`, or raises `Absent`."""
    found = self.locator.find(source, path)
    if found is None:
      raise _feeds.Absent(source)
    return _feeds.Feed(self._stored[found], found)

  def _mapped(self, path: str, loader: _mapper.Mapper) -> _feeds.Feed:
    """Returns the weight map's feed for a leaf, and records the part used."""
    feed, note, counts, position = loader.load(path, self._resize_rule(path))
    for source in feed.paths if counts else ():
      self.shares.setdefault((source, counts), set()).add(position)
    if note:
      self.notes[path].append(note)
    return feed

  def _direct(self, path: str, move: _Move | None) -> _feeds.Feed:
    """Returns the feed for a leaf's own rename, stack or unstack rule."""
    if move is None:
      return self._same(path)
    rule, match = move
    if rule is None:
      raise Fresh
    if isinstance(rule, str):
      return self._leaf(_rules.expand(match, rule), path)
    source = _rules.expand(match, rule.source)
    if rule.stacks:
      feeds, shape = self._layers(source, path), self._wanted[path].shape
    else:
      feeds = [self._leaf(source, path)]
      shape = feeds[0].leaf.shape
    if not -len(shape) <= rule.axis < len(shape):
      raise _feeds.Misfit(
        f'The stack of shape {shape} has no axis {rule.axis}.'
      )
    layer = None if rule.stacks else int(match['i'])
    sources = [feed.paths[0] for feed in feeds]
    stack = _Stack(shape, rule.axis % len(shape), sources, layer)
    self._stacks[path] = stack
    return self._restack(path, feeds, stack.axis, layer)

  def _layers(self, template: str, path: str) -> list[_feeds.Feed]:
    """Returns the feeds of the stored layers 0, 1, ... until one is missing."""
    layers = [self._leaf(template.replace('{i}', '0'), path)]
    while '{i}' in template and (
      found := self.locator.find(
        template.replace('{i}', str(len(layers))), path
      )
    ):
      layers.append(self._leaf(found, path))
    return layers

  def _restack(
    self, path: str, feeds: list[_feeds.Feed], axis: int, layer: int | None
  ) -> _feeds.Feed:
    """Stacks `feeds` along `axis`, or takes out `layer` if that is given."""
    _rearranged.check_alike(feeds)
    source, shape = feeds[0].paths[0], feeds[0].leaf.shape
    if layer is None:
      if axis > len(shape):
        raise _feeds.Misfit(f'Layers like `{source}` have too few dimensions.')
      self.notes[path].append(f'stacked from {len(feeds)} layers')
      return _rearranged.stacked(feeds, axis)
    if layer >= shape[axis]:
      raise _feeds.Absent(f'{source}[{layer}]')
    self.shares.setdefault((source, (shape[axis],)), set()).add((layer,))
    self.notes[path].append(f'layer {layer}')
    return _rearranged.layer(feeds[0], axis, layer)

  def _follow(self, path: str, owner: str, move: _Move | None) -> _feeds.Feed:
    """Returns a slot's feed, renamed or restacked as its parameter was."""
    name = own_name = self.wanted_roles.slot_name(path)
    resized = self._resized.get(owner)
    if resized and _adafactor_slots.swapped_by_resize(resized.old, resized.new):
      name = _adafactor_slots.partner(name)
    if move is None:
      if name == own_name:
        return self._same(path)
      return self._slot(owner, name, path)
    if move.rule is None:
      raise Fresh
    if isinstance(move.rule, str):
      return self._slot(_rules.expand(move.match, move.rule), name, path)
    if owner not in self._stacks:
      raise _feeds.Absent(path)
    return self._follow_stack(path, owner, name)

  def _slot(self, param: str, name: _trees.Names, path: str) -> _feeds.Feed:
    """Returns a feed of the slot called `name` of a stored parameter."""
    param = self.locator.find(param, path) or param
    found = self.stored_roles.slots(param).get(name)
    if found is not None:
      return self._leaf(found, path)
    # What is not a parameter in the checkpoint has no slots to bring along.
    if param in self._stored and self.stored_roles.role(param) != _roles.PARAM:
      return self._leaf(path, path)
    raise _feeds.Absent(path)

  def _follow_stack(
    self, path: str, owner: str, name: _trees.Names
  ) -> _feeds.Feed:
    """Returns a slot's feed, stacked or unstacked as its parameter was."""
    stack = self._stacks[owner]
    if self.stored_roles.role(stack.sources[0]) != _roles.PARAM:
      return self._leaf(path, path)
    if _adafactor_slots.partner(name) != name and self._swaps(owner, stack):
      name = _adafactor_slots.partner(name)
    feeds = [self._slot(source, name, path) for source in stack.sources]
    stacked = self._wanted[path] if stack.layer is None else feeds[0].leaf
    if stacked.shape == _adafactor_slots.UNUSED_SHAPE != stack.shape:
      _rearranged.check_alike(feeds)
      return _feeds.Feed(feeds[0].leaf, *[feed.paths[0] for feed in feeds])
    axis = _transforms.slot_axis(stacked.shape, stack.shape, stack.axis)
    if axis is None:
      raise _feeds.Misfit(
        f'Cannot tell which axis of its shape, {stacked.shape}, is the layer '
        'axis. To start a new optimizer, pass params_only=True.'
      )
    return self._restack(path, feeds, axis, stack.layer)

  def _swaps(self, owner: str, stack: _Stack) -> bool:
    """Returns whether stacking swaps Adafactor's row and column statistics."""
    if stack.layer is None:
      leaves, slots = self._wanted, self.wanted_roles.slots(owner)
      layer = self._stored[stack.sources[0]].shape
    else:
      leaves, slots = self._stored, self.stored_roles.slots(stack.sources[0])
      layer = stack.shape[: stack.axis] + stack.shape[stack.axis + 1 :]
    swaps = _adafactor_slots.swapped_by_stacking(
      layer,
      stack.shape,
      stack.axis,
      {path: leaves[path].shape for path in slots.values()},
      self._factor_rules.get(owner),
    )
    if swaps is None:
      raise _feeds.Misfit(
        "The layers are square, so Adafactor's row and column statistics "
        'cannot be told apart. To start a new optimizer, pass params_only=True.'
      )
    return swaps

  def _resize_rule(self, path: str) -> _transforms.Resize | None:
    rules = self._rules.resizes
    return next((rule for rule in rules if rule.pattern.fullmatch(path)), None)

  def _resize(
    self, path: str, owner: str | None, feed: _feeds.Feed
  ) -> _feeds.Feed:
    """Resizes a feed to the target's shape, if a `resize` transform allows."""
    want = self._wanted[path]
    old, new = feed.leaf.shape, want.shape
    if old == new or 'python' in (feed.leaf.kind, want.kind):
      return feed
    if 'key' in (feed.leaf.kind, want.kind):
      return self._resize_keys(path, feed)
    is_slot = self.wanted_roles.role(path) == _leaves.SLOT
    if owner is not None and (is_slot or owner in self._resized):
      param = self._resized.get(owner, _Resized((), (), None))
      if not _transforms.slot_resizes((old, new), (param.old, param.new)):
        return feed
      fill = 0 if is_slot and param.fill is not None else param.fill
    else:
      rule = self._resize_rule(path)
      if rule is None or not rule.allows(old, new):
        return feed
      fill = rule.fill
      self._resized[path] = _Resized(old, new, fill)
    result = _feeds.Resized(feed, new, fill)
    if result.grows and fill is not None:
      _check_fill(fill, want, feed)
    self.notes[path].append(f'resized from {old} to {new}')
    return result

  def _resize_keys(self, path: str, feed: _feeds.Feed) -> _feeds.Feed:
    """Resizes PRNG keys, which either side may hold as their integers."""
    have, want, rule = feed.leaf, self._wanted[path], self._resize_rule(path)
    rank = len(have.shape if have.kind == 'key' else want.shape)
    old, new = have.data_shape, want.data_shape
    if old == new or old[rank:] != new[rank:] or rule is None:
      return feed
    if not rule.allows(old[:rank], new[:rank]):
      return feed
    result = _feeds.Resized(feed, new[: len(have.shape)], None)
    if result.grows and rule.fill is not None:
      misfit = _feeds.Misfit(
        'It holds PRNG keys, and a `fill` would make all new ones the same. '
        "Leave out `fill`, so that they keep the target's values."
      )
      misfit.paths = feed.paths
      raise misfit
    self.notes[path].append(f'resized from {old[:rank]} to {new[:rank]}')
    return result


def _check_fill(fill: float, want: _leaves.Leaf, feed: _feeds.Feed) -> None:
  """Raises a `Misfit` if the target's dtype cannot hold the value `fill`."""
  try:
    _leaves.cast('fill', np.asarray(fill), want.dtype)
  except _errors.CheckpointError:
    misfit = _feeds.Misfit(
      f'Values such as the `fill` of {fill!r} do not fit in {want.dtype}.'
    )
    misfit.paths = feed.paths
    raise misfit from None
