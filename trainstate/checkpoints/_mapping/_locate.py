"""Finds a stored leaf under the paths that Flax and Orbax give it."""

import collections
from collections.abc import Mapping
import functools

from trainstate.checkpoints._core import _guess
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _state_keys
from trainstate.checkpoints._mapping import _rules


class Locator:
  """Finds stored leaves whose paths differ only by a Flax or Orbax wrapper."""

  def __init__(
    self,
    stored: Mapping[str, _leaves.Leaf],
    wanted: Mapping[str, _leaves.Leaf],
    rules: _rules.Rules,
    foreign: bool,
  ):
    """Sets up the search.

    Args:
      stored: The checkpoint's leaves.
      wanted: The target's leaves.
      rules: The restore's options.
      foreign: Whether the format cannot tell a wrapper from a dict.
    """
    self._stored, self._wanted = stored, wanted
    self._rules, self._foreign = rules, foreign

  def find(self, source: str, path: str) -> str | None:
    """Returns where the value at `source` is stored, or `None` if it is not.

    Orbax stores an NNX variable, or a Linen parameter with axis names, as a
    tree with the one leaf `value`.
    """
    leaf = self._stored.get(source)
    if leaf is not None:
      return source if leaf.is_value else None
    inside = f'{source}/value'
    leaf = self._stored.get(inside)
    if leaf is None or not leaf.is_array or self._sizes[source] > 1:
      return None
    is_dict = not self._foreign and leaf.containers[-1] == 'dict'
    return None if is_dict and self._wanted[path].role is None else inside

  def counterpart(self, path: str) -> str | None:
    """Returns the stored path for a target leaf that no rule renames, if any.

    A checkpoint of a model alone, such as an `nnx.State`, has no `target/` or
    `flax_mutables/batch_stats/` before the paths of its variables.
    """
    found = self.find(path, path)
    if found is not None or self._wanted[path].role is None:
      return found
    inside = _state_keys.path_in_model(path)
    if inside is None or not self._is_bare_model:
      return None
    # If the caller names sources explicitly and allows this leaf to be missing,
    # it is meant to stay unloaded.
    rules = self._rules
    spelled = rules.restacks or any(source for _, source in rules.renames)
    if spelled and any(regex.fullmatch(path) for regex in rules.missing):
      return None
    return self.find(inside, path)

  @functools.cached_property
  def _sizes(self) -> Mapping[str, int]:
    """Counts the stored entries below each path."""
    return collections.Counter(
      above for path in self._stored for above in _patterns.ancestors(path)
    )

  @functools.cached_property
  def _is_bare_model(self) -> bool:
    return not _guess.Guess(self._stored).roots
