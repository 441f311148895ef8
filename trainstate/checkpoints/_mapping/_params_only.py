"""Decides which leaves of a target a restore with `params_only` reads."""

from collections.abc import Mapping
import re

from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._mapping import _rules


def skipped(
  stored: Mapping[str, _leaves.Leaf],
  wanted: Mapping[str, _leaves.Leaf],
  theirs: _roles.Roles,
  ours: _roles.Roles,
  rules: _rules.Rules,
) -> tuple[set[str], list[str]]:
  """Finds the leaves of the target that `params_only` leaves as they are.

  Those are all leaves outside the model, except the ones that a rule of
  `assignment_map` names. A general rule that also matches the model, such as
  one that adds a prefix to every path, names a leaf only if it fills it from a
  stored parameter. It never names a slot.

  Args:
    stored: The checkpoint's leaves.
    wanted: The target's leaves.
    theirs: The roles of `stored`.
    ours: The roles of `wanted`.
    rules: The options of the restore.

  Returns:
    The paths to skip, and those among them that are stored and may be weights
    that the user expects to be read.
  """
  if not rules.params_only:
    return set(), []
  if rules.weight_map:  # It has to account for each leaf outside the states.
    return {p for p in wanted if ours.role(p) not in _roles.MODEL}, []
  model = set(filter(ours.in_model, wanted))
  general = {r for r, _ in rules.renames if any(map(r.fullmatch, model))}

  def is_named(path: str, match: re.Match[str], template: str) -> bool:
    """Returns whether a matching rule asks for this leaf to be read."""
    if match.re not in general:
      return True
    source = _rules.expand(match, template)
    is_weight = source in stored and theirs.is_weight(source)
    return is_weight and ours.role(path) in (_leaves.EXTRA, _roles.PLAIN)

  paths, doubtful = set(), []
  for path, leaf in wanted.items():
    if path in model:
      continue
    matches = ((r.fullmatch(path), source) for r, source in rules.renames)
    match, source = next((x for x in matches if x[0]), (None, None))
    if match and source is not None and is_named(path, match, source):
      continue
    paths.add(path)
    if match and source is None:
      continue  # The user has said that it keeps its value.
    is_floats = leaf.shape and _leaves.is_float(leaf.dtype)
    origin = _rules.expand(match, source) if match and source else path
    if ours.role(path) == _roles.PLAIN and is_floats and origin in stored:
      doubtful.append(path)
  return paths, doubtful
