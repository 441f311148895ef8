"""Finds what a slot or an average starts from when it is not loaded itself.

Its own initial value would often belong to another run: a copy of the random
initial parameters, or a schedule that is back at its first step.
"""

from collections.abc import Mapping

from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _precision
from trainstate.checkpoints._mapping import _roles
from trainstate.optimizers import _optax_states

Leaves = Mapping[str, _leaves.Leaf]

COUNTER_NOTE = (
  '`{path}` counts steps, as for a schedule. With `allow_missing` it will go '
  'on from the restored step; to start it at 0, map it to None in '
  '`assignment_map`.'
)


class Followers:
  """The leaves of a target that follow from others that are loaded.

  Attributes:
    uncast: The stored values of each loaded leaf, before any change of dtype.
  """

  def __init__(
    self,
    leaves: Leaves,
    roles: _roles.Roles,
    averages: tuple[str, ...],
    feeds: Mapping[str, _feeds.Feed],
  ):
    """Takes the target's leaves, roles and averages, and the plan's feeds."""
    self._leaves, self._roles = leaves, roles
    self._averages, self._feeds = averages, feeds
    self.uncast: dict[str, _feeds.Feed] = {}

  def copy(self, path: str) -> _feeds.Feed | None:
    """The restored parameter, for a leaf that starts as a copy of it.

    Those are averages, master weights, and slots such as schedule-free's `z`.
    """
    owner = self._roles.owner(path)
    if owner is None or owner not in self._feeds:
      return None
    if _precision.is_master(path, self._roles):
      return self._as(self.uncast[owner], path)
    is_copy = path.startswith(self._averages) or (
      self._roles.role(path) == _leaves.SLOT
      and self._leaves[owner].shape == self._leaves[path].shape
      and _optax_states.WEIGHT_COPIES & {*self._roles.slot_name(path)[-1:]}
    )
    return self._as(self._feeds[owner], path) if is_copy else None

  def is_integer_average(self, path: str) -> bool:
    """Whether a leaf always equals its parameter, whatever is stored for it."""
    return (
      path.startswith(self._averages)
      and _of_integers(path, self._leaves, self._roles)
      and self.copy(path) is not None
    )

  def count(self, path: str) -> _feeds.Feed | None:
    """The number of updates so far, for an optax counter.

    A counter beside slots that start afresh, as a new Adam's, starts with them.
    """
    parent, _, name = path.rpartition('/')
    if name != 'count' or self._leaves[path].shape:
      return None
    if self._roles.role(path) != _leaves.SLOT or self._roles.owner(path):
      return None
    for other, leaf in self._leaves.items():
      beside = other != path and other.startswith(f'{parent}/')
      if beside and leaf.is_value and other not in self._feeds:
        return None
    roots = [f'{above}/' for above in _patterns.ancestors(path)]
    for root in (*sorted(roots, key=len, reverse=True), ''):
      # Inside `optax.MultiSteps`, a counter sees only the real updates.
      updates, step = f'{root}gradient_step', f'{root}step'
      if path.startswith(f'{root}inner_opt_state/') and updates in self._feeds:
        return self._as(self._feeds[updates], path)
      if step in self._feeds and self._roles.role(step) == _leaves.STEP:
        return self._as(self._feeds[step], path)
    return None

  def _as(self, feed: _feeds.Feed, path: str) -> _feeds.Feed:
    want = self._leaves[path]
    return feed if want.kind == 'key' else _feeds.Cast(feed, want.dtype)


def is_needless(
  path: str, leaves: Leaves, roles: _roles.Roles, cast: bool
) -> bool:
  """Whether a stored slot that the target lacks holds nothing to be missed."""
  return roles.role(path) == _leaves.SLOT and (
    _of_integers(path, leaves, roles)
    or (cast and _precision.is_master(path, roles))
  )


def _of_integers(path: str, leaves: Leaves, roles: _roles.Roles) -> bool:
  """Whether a leaf belongs to a parameter that is never trained."""
  owner = roles.owner(path)
  dtype = leaves[owner].dtype if owner and owner in leaves else None
  return getattr(dtype, 'kind', None) in ('b', 'i', 'u')
