"""Chooses starting values for slots and averages that a restore does not load.

Their initial values in the target would often be wrong after a restore: an
average would hold the random initial parameters, and a schedule's count would
be back at step 0. They follow the restored parameters and step instead.
"""

from collections.abc import Mapping

from trainstate.checkpoints._core import _guess
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _precision
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._mapping import _target_slots
from trainstate.optimizers import _slots

Leaves = Mapping[str, _leaves.Leaf]

COUNTER_NOTE = (
  '`{path}` counts steps, as for a schedule. With `allow_missing` it will go '
  'on from the restored step; to start it at 0, map it to None in '
  '`assignment_map`.'
)


class Followers:
  """Derives the values of some leaves of a target from other, loaded leaves.

  Attributes:
    uncast: The stored values of each loaded leaf, before any change of dtype.
  """

  def __init__(
    self,
    leaves: Leaves,
    roles: _roles.Roles,
    averages: tuple[str, ...],
    slots: _target_slots.TargetSlots,
    feeds: Mapping[str, _feeds.Feed],
  ):
    self._leaves, self._roles, self._slots = leaves, roles, slots
    self._averages, self._feeds = averages, feeds
    self.uncast: dict[str, _feeds.Feed] = {}

  def copy(self, path: str) -> _feeds.Feed | None:
    """Returns the restored parameter's feed, if `path` starts as a copy of it.

    Averages and master weights do, and so do slots like schedule-free's `z`.
    """
    param = self._copied(path)
    if param is None or param not in self._feeds:
      return None
    if _precision.is_master(path, self._roles):
      return self._as(self.uncast[param], path)
    return self._as(self._feeds[param], path)

  def _copied(self, path: str) -> str | None:
    """Returns the path of the parameter that this leaf starts as a copy of."""
    owner = self._roles.owner(path)
    if self._roles.role(path) != _leaves.SLOT:
      return owner if path.startswith(self._averages) else None
    if found := self._slots.find(path):
      state, names = found
      copied = state.starts[names].copy_of
      owner = None if copied is None else state.param_paths.get(copied)
    elif owner is None or not (
      _precision.is_master(path, self._roles)
      or _guess.is_weight_copy(self._roles.slot_name(path))
    ):
      return None
    fits = owner and self._leaves[owner].shape == self._leaves[path].shape
    return owner if fits else None

  def is_integer_average(self, path: str) -> bool:
    """Returns whether a leaf is the moving average of an integer parameter.

    Such an average always equals its parameter, whatever is stored for it.
    """
    return (
      path.startswith(self._averages)
      and _of_integers(path, self._leaves, self._roles)
      and self.copy(path) is not None
    )

  def count(self, path: str) -> _feeds.Feed | None:
    """Returns a feed of the restored step count, for a slot that counts steps.

    Returns `None` for other leaves, and for a count whose sibling slots are not
    restored: the count of a new Adam has to start at 0 with its moments.
    """
    if self._roles.role(path) != _leaves.SLOT or self._roles.owner(path):
      return None
    if self._leaves[path].shape or (peers := self._counted_with(path)) is None:
      return None
    parent = path.rpartition('/')[0]
    for other, leaf in self._leaves.items():
      beside = other != path and other.startswith(f'{parent}/')
      if beside and leaf.is_value and other not in self._feeds:
        return None
    roots = sorted(_patterns.ancestors(path), key=len, reverse=True)
    steps = [f'{root}/step' for root in roots] + ['step']
    steps = [x for x in steps if x in self._feeds]
    steps = [x for x in steps if self._roles.role(x) == _leaves.STEP]
    source = next((x for x in (*peers, *steps) if x in self._feeds), None)
    return None if source is None else self._as(self._feeds[source], path)

  def _counted_with(self, path: str) -> list[str] | None:
    """Lists the counters that are incremented together with the one at `path`.

    Returns `None` if the leaf is not a counter. The list is empty for a counter
    that goes up at every step, which follows the state's step.
    """
    if (found := self._slots.find(path)) is None:
      return _guess.counted_with(path)
    state, names = found
    clocks = {
      other: slot.clock
      for other, slot in state.declared.items()
      if slot.kind == _slots.Kind.COUNT and state.starts[other].is_zero
    }
    if names not in clocks:
      return None
    peers = [
      n for n, clock in clocks.items() if clock and clock == clocks[names]
    ]
    return [state.paths[n] for n in sorted(peers, key=len) if n in state.paths]

  def _as(self, feed: _feeds.Feed, path: str) -> _feeds.Feed:
    """Casts a feed to the dtype of the target's leaf at `path`."""
    want = self._leaves[path]
    return feed if want.kind == 'key' else _feeds.Cast(feed, want.dtype)


def is_needless(
  path: str, leaves: Leaves, roles: _roles.Roles, cast: bool
) -> bool:
  """Returns whether a stored slot can be dropped without the user's consent.

  That is so for the slots of integer parameters, which are never trained, and
  for master weights when the restore has `cast=True`.
  """
  return roles.role(path) == _leaves.SLOT and (
    _of_integers(path, leaves, roles)
    or (cast and _precision.is_master(path, roles))
  )


def _of_integers(path: str, leaves: Leaves, roles: _roles.Roles) -> bool:
  """Returns whether a leaf belongs to an integer or boolean parameter."""
  owner = roles.owner(path)
  dtype = leaves[owner].dtype if owner and owner in leaves else None
  return getattr(dtype, 'kind', None) in ('b', 'i', 'u')
