"""Fingerprints the parameters that a save with `select` leaves out."""

from collections.abc import Callable, Mapping
from typing import Any

from trainstate._tree import _serialization
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _live
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._formats.native import fingerprints
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._storage import _hosts


def split(
  flat: _serialization.FlatTree, select: _patterns.Patterns | None
) -> tuple[dict[str, _leaves.Leaf], dict[str, Any]]:
  """Splits a tree into the leaves to save and the parameters left out.

  Returns the descriptions of the leaves that `select` matches, and the values
  of the other parameters, both by path.
  """
  selected = _patterns.select(flat.entries, select)
  if select is None:
    return _live.leaves(flat, selected), {}
  chosen = set(selected)
  others = {
    path: entry.value
    for path, entry in flat.entries.items()
    if path not in chosen and fingerprints.is_supported(entry.value)
  }
  leaves = _live.leaves(flat, [*selected, *others])
  roles = _roles.Roles(leaves)
  weights = {path: x for path, x in others.items() if roles.is_weight(path)}
  return {path: leaves[path] for path in selected}, weights


def start(
  weights: Mapping[str, Any], group: _hosts.Group
) -> Callable[[], dict[str, str]]:
  """Starts to fingerprint the weights, which may then be donated or changed.

  Returns:
    A function that all hosts call to get the fingerprints. It waits for the
    devices, so a background thread should call it.
  """
  finish = fingerprints.start(weights, group)
  return lambda: group.run(finish, _agreed)


def _agreed(reports: list[Any]) -> dict[str, str]:
  """Merges the hosts' fingerprints, without those on which they differ."""
  merged = {path: value for report in reports for path, value in report.items()}
  return {
    path: value
    for path, value in merged.items()
    if all(report.get(path, value) == value for report in reports)
  }
