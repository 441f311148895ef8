"""Tells the role of each leaf in a state: parameter, slot, step and so on."""

from collections.abc import Mapping
import functools

from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _guess
from trainstate.checkpoints._core import _leaves

PARAM = _leaves.PARAMETER
#: The role of a leaf that no state holds, as in a bare tree of weights.
PLAIN = 'plain'
#: The roles that the leaves of a model may have.
MODEL = (_leaves.PARAMETER, _leaves.MUTABLE, PLAIN)


class Roles:
  """The role of each leaf, as declared, or else as guessed from its path.

  Attributes:
    ambiguity: A sentence that names the candidates, if the guess cannot tell
      which subtree holds the parameters.
  """

  def __init__(self, leaves: Mapping[str, _leaves.Leaf]):
    self._leaves = leaves
    undeclared = [path for path, leaf in leaves.items() if leaf.role is None]
    self._guess = _guess.Guess(leaves if undeclared else {})
    self._roles = {
      path: leaf.role or self._guess.role(path) or PLAIN
      for path, leaf in leaves.items()
    }
    rivals, self.ambiguity = self._guess.rivals, ''
    if any(_leaves.is_under(p, f'{r}/') for p in undeclared for r in rivals):
      names = ' and '.join(f'`{rival}`' for rival in rivals)
      self.ambiguity = f'{names} could each be the parameters.'

  def role(self, path: str) -> str:
    """Returns a leaf's role: one of the constants in `_leaves`, or `PLAIN`."""
    return self._roles[path]

  @functools.cached_property
  def _has_parameters(self) -> bool:
    return PARAM in self._roles.values() and not self.ambiguity

  def is_weight(self, path: str) -> bool:
    """Returns whether a leaf is a parameter, or should be treated as one.

    A bare tree is all weights. Beside a state, a leaf that no state holds is
    more likely a buffer or a key, unless it is under the key `params`.
    """
    if self._roles[path] != PLAIN:
      return self._roles[path] == PARAM
    return not self._has_parameters or 'params' in _leaves.names_of(path)

  def in_model(self, path: str) -> bool:
    """Returns whether `params_only` reads a leaf that no rule names."""
    role = self._roles[path]
    return (
      role == _leaves.MUTABLE
      or self.is_weight(path)
      or (role == PLAIN and 'batch_stats' in _leaves.names_of(path))
    )

  def is_model(self, path: str) -> bool:
    """Returns whether an export or conversion of the model includes a leaf.

    Raises:
      CheckpointError: It is not clear where the parameters are.
    """
    if self.ambiguity:
      raise _errors.CheckpointError(
        f'Cannot take only the parameters: {self.ambiguity} Take the entire '
        'tree, or save the part that you mean by itself.'
      )
    return self._roles[path] in MODEL

  def is_trained(self, path: str) -> bool:
    """Returns whether a leaf is among a train state's parameters or slots."""
    if self._roles[path] not in (_leaves.PARAMETER, _leaves.SLOT):
      return False
    declared = self._leaves[path].role is not None
    return declared or self._guess.root_of(path) in self._guess.states

  def owner(self, path: str) -> str | None:
    """Returns the parameter that a slot or an extra belongs to, if any."""
    if self._roles[path] not in (_leaves.SLOT, _leaves.EXTRA):
      return None
    return self._leaves[path].owner or self._guess.owners.get(path)

  def slot_name(self, path: str) -> _trees.Names:
    """Returns a name that tells a slot from its parameter's other slots.

    It is the leaf's path without its state's and without its owner's, such as
    `state/param_states/0/mu`, and so stays the same when those are renamed.
    """
    names = _leaves.names_of(path)
    owner = _leaves.names_of(self.owner(path) or '')
    while names and names[:1] == owner[:1]:
      names, owner = names[1:], owner[1:]
    endings = {owner[start:] for start in range(1, len(owner) + 1)} | {()}
    at = next(_trees.mirrored(names, endings))
    return names[: at.start] + names[at.stop :]

  def slots(self, param: str) -> Mapping[_trees.Names, str]:
    """Returns the paths of a parameter's slots and extras, by `slot_name`."""
    return self._slots.get(param, {})

  @functools.cached_property
  def _slots(self) -> dict[str, dict[_trees.Names, str]]:
    table: dict[str, dict[_trees.Names, str]] = {}
    for path, leaf in self._leaves.items():
      if leaf.is_value and (owner := self.owner(path)) is not None:
        table.setdefault(owner, {})[self.slot_name(path)] = path
    return table
