"""Finds the stored values for one leaf of a target, through renames and all."""

import collections
from collections.abc import Mapping
import re
from typing import Any

from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._mapping import _transforms

_PLACEHOLDER = (1,)


class Fresh(Exception):
  """The `assignment_map` says that the leaf has no source."""


class Absent(Exception):
  """The checkpoint has no value at `path`."""

  def __init__(self, path: str):
    self.path = path


class Misfit(Exception):
  """The stored values cannot be arranged as asked; the message says why."""


class Router:
  """Ask for the parameters first: their slots do as they did.

  Attributes:
    notes: How each transformed leaf came about.
    layers: For each stored stack, its length and the layers taken from it.
  """

  def __init__(
    self,
    stored: Mapping[str, _leaves.Leaf],
    wanted: Mapping[str, _leaves.Leaf],
    rules: _rules.Rules,
    factor_rules: Mapping[str, Any],
  ):
    self._stored, self._wanted, self._rules = stored, wanted, rules
    self.stored_roles = _roles.Roles(stored)
    self.wanted_roles = _roles.Roles(wanted)
    self._factor_rules = factor_rules
    self._moves: list[tuple[re.Pattern[str], Any]] = [
      *[(t.pattern, t) for t in rules.restacks],
      *rules.renames,
    ]
    self._stacks: dict[str, tuple[_transforms.Shape, int]] = {}
    self._resized: dict[str, tuple[Any, Any]] = {}
    self.notes: dict[str, list[str]] = collections.defaultdict(list)
    self.layers: dict[str, tuple[int, set[int]]] = {}

  def feed(self, path: str) -> _feeds.Feed:
    if not self._moves and not self._rules.resizes:
      return self._leaf(path)
    mirror = self.wanted_roles.mirror(path)
    own = self._move(path)
    inherited = mirror and self._move(mirror.param)
    if mirror and (own is None or (inherited and own[0] is inherited[0])):
      feed = self._follow(path, mirror, inherited)
    else:
      feed = self._direct(path, own)
    return self._resize(path, mirror, feed)

  def _move(self, path: str) -> tuple[Any, re.Match[str]] | None:
    for move in self._moves:
      if match := move[0].fullmatch(path):
        return move, match
    return None

  def _leaf(self, path: str) -> _feeds.Feed:
    leaf = self._stored.get(path)
    if leaf is None or not leaf.is_value:
      raise Absent(path)
    return _feeds.Feed(leaf, path)

  def _direct(self, path: str, found: Any) -> _feeds.Feed:
    if found is None:
      return self._leaf(path)
    (_, rule), match = found
    if rule is None:
      raise Fresh
    if isinstance(rule, str):
      return self._leaf(_rules.expand(match, rule))
    source = _rules.expand(match, rule.source)
    stack = self._wanted[path] if rule.stacks else self._leaf(source).leaf
    if not -len(stack.shape) <= rule.axis < len(stack.shape):
      raise Misfit(f'The stack of shape {stack.shape} has no axis {rule.axis}.')
    axis = rule.axis % len(stack.shape)
    self._stacks[path] = stack.shape, axis
    return self._restack(path, source, rule, match, axis)

  def _follow(
    self, path: str, mirror: _roles.Mirror, found: Any
  ) -> _feeds.Feed:
    """Does to a slot or an extra what `found` does to its parameter."""
    rule, source = '', mirror.param
    if found:
      (_, rule), match = found
      if rule is None:
        raise Fresh
      source = _rules.expand(match, getattr(rule, 'source', rule))
    inside = self.stored_roles.inside_params(source)
    if inside is None:
      return self._leaf(path)
    sizes = self._resized.get(mirror.param, (None,))[0]
    factored = mirror.crossed() != mirror
    if factored and sizes and _transforms.resize_crosses(*sizes):
      mirror = mirror.crossed()
    if isinstance(rule, str):
      return self._leaf(mirror.around(inside))

    if mirror.param not in self._stacks:
      raise Absent(mirror.around(inside))
    shape, axis = self._stacks[mirror.param]
    if factored and self._crosses(mirror, inside, rule):
      mirror = mirror.crossed()
    source = mirror.around(inside)
    slot = self._wanted[path] if rule.stacks else self._leaf(source).leaf
    if slot.shape == _PLACEHOLDER != shape:  # Adafactor does not use this one.
      feeds = self._layers(source) if rule.stacks else [self._leaf(source)]
      return _feeds.Feed(feeds[0].leaf, *[feed.paths[0] for feed in feeds])
    own_axis = _transforms.slot_axis(slot.shape, shape, axis)
    if own_axis is None:
      raise Misfit(f'Its shape, {slot.shape}, shows no one axis of layers.')
    return self._restack(path, source, rule, match, own_axis)

  def _crosses(self, mirror: _roles.Mirror, inside: Any, rule: Any) -> bool:
    leaves = self._stored
    if rule.stacks:
      leaves, inside = (
        self._wanted,
        self.wanted_roles.inside_params(mirror.param),
      )
    pair = [mirror.around(inside), mirror.crossed().around(inside)]
    if not mirror.after or not all(path in leaves for path in pair):
      return False  # optax factors a stack by its shape, as it does a matrix.
    column, row = (leaves[path].shape for path in sorted(pair))
    crosses = _transforms.restack_crosses(
      *self._stacks[mirror.param],
      (row, column),
      self._factor_rules.get(mirror.param),
    )
    if crosses is None:
      raise Misfit(
        'The layers are square, and nothing tells rows from columns.'
      )
    return crosses

  def _layers(self, template: str) -> list[_feeds.Feed]:
    layers = [self._leaf(template.replace('{i}', '0'))]
    while (path := template.replace('{i}', str(len(layers)))) in self._stored:
      if path == layers[0].paths[0]:
        break
      layers.append(self._leaf(path))
    kinds = {f'{x.leaf.type_name}{list(x.leaf.shape)}' for x in layers}
    if len(kinds) > 1 or not layers[0].leaf.is_array:
      raise Misfit(
        f'The layers `{template}` are {" and ".join(sorted(kinds))}.'
      )
    return layers

  def _restack(
    self, path: str, source: str, rule: Any, match: re.Match[str], axis: int
  ) -> _feeds.Feed:
    if rule.stacks:
      layers = self._layers(source)
      if axis > len(layers[0].leaf.shape):
        raise Misfit(f'The layers `{source}` have too few dimensions.')
      self.notes[path].append(f'stacked from {len(layers)} layers')
      return _feeds.Stacked(layers, axis)
    stack, index = self._leaf(source), int(match['i'])
    if index >= stack.leaf.shape[axis]:
      raise Absent(f'{source}[{index}]')
    self.layers.setdefault(source, (stack.leaf.shape[axis], set()))[1].add(
      index
    )
    self.notes[path].append(f'layer {index}')
    return _feeds.Layer(stack, axis, index)

  def _resize(
    self, path: str, mirror: _roles.Mirror | None, feed: _feeds.Feed
  ) -> _feeds.Feed:
    sizes = feed.leaf.shape, self._wanted[path].shape
    if sizes[0] == sizes[1] or feed.leaf.kind in ('python', 'key'):
      return feed
    is_slot = self.wanted_roles.role(path) == _roles.SLOT
    if mirror and (is_slot or mirror.param in self._resized):
      param_sizes, fill = self._resized.get(mirror.param, (((), ()), None))
      if not _transforms.slot_resizes(sizes, param_sizes):
        return feed
      fill = 0 if is_slot and fill is not None else fill
    else:
      rules = [r for r in self._rules.resizes if r.pattern.fullmatch(path)]
      if not rules or not rules[0].allows(*sizes):
        return feed
      fill = rules[0].fill
      self._resized[path] = sizes, fill
    self.notes[path].append(f'resized from {sizes[0]} to {sizes[1]}')
    return _feeds.Resized(feed, sizes[1], fill)
