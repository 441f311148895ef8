"""Tells from paths alone what each leaf is to a training state."""

from collections.abc import Mapping
import functools
from typing import NamedTuple

from trainstate import _trees
from trainstate.checkpoints._core import _leaves

PARAM, MUTABLE, SLOT, STEP, EXTRA, PLAIN = range(6)

_ADAFACTOR_SLOTS = ('v_row', 'v_col', 'v', 'm')


class Mirror(NamedTuple):
  """A slot or an extra, whose path is its parameter's with more around it."""

  param: str
  before: _trees.Names
  after: _trees.Names

  def around(self, inside: _trees.Names) -> str:
    return '/'.join((*self.before, *inside, *self.after))

  def crossed(self) -> 'Mirror':
    """The other one of a pair of factored slots; itself if it is not one."""
    other = {'v_row': 'v_col', 'v_col': 'v_row'}
    before, after = (
      tuple(other.get(name, name) for name in names) for names in self[1:]
    )
    return Mirror(self.param, before, after)


class Roles:
  """Knows our states, also inside other trees, and Flax's `TrainState`."""

  def __init__(self, leaves: Mapping[str, _leaves.Leaf]):
    self._leaves = leaves
    self._names = {path: tuple(path.split('/')) for path in leaves}
    steps = [
      names[:-1] for names in self._names.values() if names[-1] == 'step'
    ]
    homes = [(*at[:-1], 'target') for at in steps if at[-1:] == ('state',)]
    homes += [(*at, 'params') for at in steps]
    depths = {len(home) for home in homes}
    found = {names[:n] for names in self._names.values() for n in depths}
    roots = {h[:-1]: h[-1] for h in reversed(homes) if h in found}
    top = _leaves.params_root(leaves).rstrip('/')
    # The key of the parameters, for the root of each state. What looks like a
    # state inside another one, or among parameters, is only a part of that.
    self._roots = {
      root: key
      for root, key in roots.items()
      if root[:1] != (top,)
      and not any(root[:n] in roots for n in range(len(root)))
    }
    self._states = set(self._roots)
    if not self._roots and top:
      self._roots[()] = top

  def _split(self, path: str) -> tuple[_trees.Names | None, _trees.Names]:
    names = tuple(path.split('/'))
    if len(self._roots) == 1 and () in self._roots:
      return (), names
    root = _trees.find_prefix(self._roots, names[:-1])
    return root, names[len(root or ()) :]

  def role(self, path: str) -> int:
    root, rest = self._split(path)
    if rest in (('state', 'step'), ('step',)):
      return STEP
    if root is None:
      return PLAIN
    if rest[0] == self._roots[root]:
      return PARAM
    if rest[:2] == ('state', 'param_states') or rest[0] == 'opt_state':
      return SLOT
    statistics = 'batch_stats' in rest and rest[0] not in ('extras', 'fields')
    return MUTABLE if statistics or rest[0] == 'flax_mutables' else EXTRA

  def is_model(self, path: str) -> bool:
    """Whether inference needs this leaf, for all that its path tells."""
    return self.role(path) in (PARAM, MUTABLE, PLAIN) or not self._roots

  def is_trained(self, path: str) -> bool:
    """Whether this lies among a state's parameters or slots."""
    in_state = self._split(path)[0] in self._states
    return in_state and self.role(path) in (PARAM, SLOT)

  def inside_params(self, path: str) -> _trees.Names | None:
    """A parameter's names below `target`, or `None` for any other path."""
    return self._split(path)[1][1:] if self.role(path) == PARAM else None

  @functools.cached_property
  def _params(self) -> dict[_trees.Names | None, dict[_trees.Names, str]]:
    table: dict[_trees.Names | None, dict[_trees.Names, str]] = {}
    for path, leaf in self._leaves.items():
      if leaf.kind != 'none' and self.role(path) == PARAM:
        root, rest = self._split(path)
        table.setdefault(root, {})[rest[1:]] = path
    return table

  def mirror(self, path: str) -> Mirror | None:
    """The parameter to which a slot or an extra belongs, if any."""
    if self.role(path) not in (SLOT, EXTRA):
      return None
    names, (root, rest) = self._names[path], self._split(path)
    params = self._params.get(root, {})
    start = len(names) - len(rest) + (2 if rest[0] == 'state' else 1)
    stop = len(names)
    sibling = f'{path.rpartition("/")[0]}/v_row'
    if names[-1] in _ADAFACTOR_SLOTS and sibling in self._leaves:
      stop -= 1  # Or a parameter named `v` would own every slot of that name.
    middle = names[start:stop]
    mirrors = [
      Mirror(
        params[middle[at]], names[: start + at.start], names[start + at.stop :]
      )
      for at in _trees.mirrored(middle, params)
    ]
    shape = self._leaves[path].shape
    alike = (m for m in mirrors if self._leaves[m.param].shape == shape)
    return next(alike, mirrors[0] if mirrors else None)
