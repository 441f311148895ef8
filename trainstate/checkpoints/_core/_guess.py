"""Guesses roles from paths, for data in which no state declares them.

That is a checkpoint of another library or of format 1, or a tree of plain
containers. No other module reads a meaning into such paths.
"""

from collections.abc import Mapping
import functools
import re

import numpy as np

from trainstate._tree import _trees
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _state_keys

_KEY_NAME = re.compile(r'rng|(^|[/_])keys?(/value)?$', re.IGNORECASE)
_COUNT_NAME = re.compile(r'rng.*/count(/value)?$', re.IGNORECASE)

# The fields of optax's states that start as a copy of the parameters.
_WEIGHT_COPIES = (
  'cache',
  'init_params',
  'init_particles',
  'params0',
  'x0',
  'z',
)
_SCHEDULE_FREE = ('b1', 'max_lr', 'step_count', 'weight_sum')


class Guess:
  """Recognises T5X's states and Flax's, also inside other trees.

  Attributes:
    roots: For the path of each state, or of a model's variables, the key under
      which it has its parameters.
    states: The roots that have a step or an optimizer's state.
    rivals: The subtrees that could each be the parameters, if there are
      several. Their leaves are given no role.
  """

  def __init__(self, leaves: Mapping[str, _leaves.Leaf]):
    self._leaves = leaves
    self._names = {path: _leaves.names_of(path) for path in leaves}
    self._nodes = {
      names[:n] for names in self._names.values() for n in range(len(names) + 1)
    }
    self.roots = self._find_states()
    self.states = set(self.roots)
    if not self.roots and (top := self._top()):
      self.roots[()] = top
    self.rivals = [
      '/'.join((*root, key))
      for root in self.roots
      for key in self._rival_keys(root)
    ]

  def _top(self) -> str | None:
    """Returns `target` or `params`, if the tree has that key at its root."""
    return next((k for k in ('target', 'params') if (k,) in self._nodes), None)

  def _find_states(self) -> dict[_trees.Names, str]:
    """Returns the path of each training state, and its parameters' key."""
    leaves = set(self._names.values())
    found = {}
    for *above, key in sorted(filter(None, self._nodes)):
      root = tuple(above)
      flax = (*root, 'step') in leaves or (*root, 'opt_state') in self._nodes
      t5x = (*root, 'state', 'step') in leaves
      if (key == 'params' and flax) or (key == 'target' and t5x):
        found[root] = key
    # What looks like a state inside another one, or among parameters, is only a
    # part of that.
    return {
      root: key
      for root, key in found.items()
      if root[:1] != (self._top(),)
      and not any(root[:n] in found for n in range(len(root)))
    }

  def _rival_keys(self, root: _trees.Names) -> list[str]:
    """Returns the keys of a root that could each hold the parameters.

    The list is empty unless there are several. That happens because `target` is
    also the usual name for a delayed copy of a network.
    """
    if self.roots[root] != 'target':
      return []
    depth = len(root)
    below = [
      names[depth:]
      for path, names in self._names.items()
      if names[:depth] == root and self._leaves[path].is_value
    ]
    own = {names[1:] for names in below if names[0] == 'target'}
    copies = {names[0] for names in below if names[1:] in own}
    if root in self.states:
      copies = {'target'}
    keys = copies | {names[0] for names in below if names[0] == 'params'}
    return sorted(keys) if len(keys) > 1 else []

  def root_of(self, path: str) -> _trees.Names | None:
    """Returns the one of `roots` that contains `path`, or `None`."""
    names = _leaves.names_of(path)
    return _trees.find_prefix(self.roots, names[:-1]) if names else None

  def role(self, path: str) -> str | None:
    """Returns a leaf's role, or `None` if its path does not show it."""
    leaf, names = self._leaves[path], self._names[path]
    if any(_leaves.is_under(path, f'{rival}/') for rival in self.rivals):
      return None
    root = self.root_of(path)
    role: str | None
    if root is not None:
      role = _state_keys.role(names[len(root) :], self.roots[root])
    else:
      role = self._role_outside(names, leaf)
    if role in (None, _leaves.MUTABLE) and is_random(path, leaf):
      return _leaves.RANDOM
    return role

  def _role_outside(
    self, names: _trees.Names, leaf: _leaves.Leaf
  ) -> str | None:
    """Guesses the role of a leaf that is not inside any recognised state."""
    if names in (('step',), ('state', 'step')) and not leaf.shape:
      counts = getattr(leaf.dtype, 'kind', None) in ('i', 'u')
      return _leaves.STEP if counts else None
    for n, name in enumerate(names):
      if name == 'opt_state':
        return _leaves.SLOT
      is_collection = (*names[:n], 'params') in self._nodes
      if is_collection and name in _state_keys.LINEN_CACHES:
        return _leaves.CACHE
    return None

  @functools.cached_property
  def owners(self) -> dict[str, str]:
    """Maps the path of each slot or extra to the path of its parameter."""
    result: dict[str, str] = {}
    for root, key in self.roots.items():
      params, followers = [], {}
      for path, names in self._names.items():
        if self.root_of(path) != root:
          continue
        role = _state_keys.role(names[len(root) :], key)
        if role == _leaves.PARAMETER and self._leaves[path].kind != 'none':
          params.append(path)
        elif role in (_leaves.SLOT, _leaves.EXTRA):
          depth = _state_keys.follower_depth(names[len(root) :])
          followers[path] = len(root) + depth
      home = '/'.join((*root, key))
      result.update(_state_keys.owners([home], params, followers))
    return result


def is_random(path: str, leaf: _leaves.Leaf) -> bool:
  """Returns whether a leaf is a PRNG key, its raw data or an RNG counter."""
  if leaf.kind == 'key':
    return True
  if leaf.dtype != np.uint32:
    return False
  # Packed weights are such integers too, and attention has its `key`.
  is_key = leaf.shape[-1:] in ((2,), (4,)) and _KEY_NAME.search(path)
  return bool(is_key or _COUNT_NAME.search(path))


def is_weight_copy(slot_name: _trees.Names) -> bool:
  """Guesses from a slot's name whether it holds a copy of the parameters.

  This is for checkpoints whose optimizer is not available to ask.
  """
  return bool(slot_name) and slot_name[-1] in _WEIGHT_COPIES


def counted_with(path: str) -> list[str] | None:
  """Returns the paths of the counters that advance with an optax `count`.

  The list is empty if it advances with the training step. The result is `None`
  if `path` is not a `count`.
  """
  if path.rpartition('/')[2] != 'count':
    return None
  # Inside `optax.MultiSteps`, a count sees only the real updates.
  outside, inside, _ = path.rpartition('inner_opt_state/')
  return [f'{outside}gradient_step'] if inside else []


def schedule_free_states(leaves: Mapping[str, _leaves.Leaf]) -> list[str]:
  """Returns the paths at which a checkpoint has optax's `ScheduleFreeState`."""
  nodes = [path.removesuffix('/b1') for path in leaves if path.endswith('/b1')]
  return [x for x in nodes if all(f'{x}/{k}' in leaves for k in _SCHEDULE_FREE)]
