"""Judges whether a checkpoint is healthy, while it is being written.

It is healthy if its parameters and slots hold no NaN, and no guard is in a
streak of skipped steps. The values are examined in the host's copy, by the
threads that write it, so that training does not wait for the verdict.
"""

from collections.abc import Mapping
import functools
from typing import Any

import jax
import numpy as np

from trainstate import extras
from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate.checkpoints._core import _guess
from trainstate.checkpoints._core import _leaves


def guards(flat: _serialization.FlatTree) -> dict[_leaves.Keys, extras.Guard]:
  """Returns the guards in a tree, by the keys that lead to each."""
  return {k: x for k, x in flat.nodes.items() if isinstance(x, extras.Guard)}


def longest_streak(flat: _serialization.FlatTree) -> int:
  """Returns the longest streak of a guard that this host can see, or 0."""
  streaks = [guard.streak for guard in guards(flat).values()]
  return max(map(local_max, filter(_trees.has_value, streaks)), default=0)


def local_max(counts: Any) -> int:
  """Returns the largest of this host's elements of an array of counts."""
  if isinstance(counts, jax.Array):
    return max(local_max(np.asarray(x.data)) for x in counts.addressable_shards)
  return int(np.max(counts, initial=0))


class Judge:
  """Looks for NaN in this host's share of the parameters and the slots.

  Attributes:
    healthy: The verdict so far, or `None` if there will be none.
  """

  def __init__(self, leaves: Mapping[str, _leaves.Leaf], healthy: bool | None):
    """Takes the verdict so far. Values are examined only while it is True."""
    self.healthy = healthy
    self._paths = _trained(leaves) if healthy else set()

  def look_at(self, path: str, piece: np.ndarray) -> None:
    """Marks the step as unhealthy if a chunk of a parameter or slot has NaN.

    Several threads may call this at once.
    """
    if self.healthy and path in self._paths and _has_nan(piece):
      self.healthy = False


def _trained(leaves: Mapping[str, _leaves.Leaf]) -> set[str]:
  """Returns the paths of the parameters and the slots."""
  roles = {path: leaf.role for path, leaf in leaves.items()}
  if None in roles.values():
    guess = _guess.Guess(leaves)
    roles = {path: role or guess.role(path) for path, role in roles.items()}
  # Where nothing is known to be a parameter, any array may be one.
  known = _leaves.PARAMETER in roles.values()
  wanted = _leaves.PARAMETER, _leaves.SLOT, *(() if known else [None])
  return {path for path, role in roles.items() if role in wanted}


def _has_nan(x: np.ndarray) -> bool:
  """Returns whether an array has a NaN, avoiding temporary arrays if it can."""
  if not x.size or not _is_inexact(x.dtype):
    return False
  if x.dtype.itemsize == 2 and x.dtype.isnative:
    # NumPy is slow with 16-bit floats. As integers, the NaNs of each sign come
    # right after that sign's infinity.
    plus, minus = np.array([np.inf, -np.inf], x.dtype).view(np.uint16)
    return x.view(np.int16).max() > plus or x.view(np.uint16).max() > minus
  if x.dtype in (np.float32, np.float64):
    return bool(np.isnan(x.max()))  # This needs no temporary array.
  return bool(np.isnan(x).any())


@functools.cache
def _is_inexact(dtype: np.dtype) -> bool:
  return jax.dtypes.issubdtype(dtype, np.inexact)
