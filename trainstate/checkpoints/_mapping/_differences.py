"""Builds the error message for a checkpoint that does not fit its target."""

from collections.abc import Callable, Collection, Mapping
import itertools
import math

import numpy as np

from trainstate._tree import _state_dicts
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._mapping import _precision
from trainstate.checkpoints._mapping import _report
from trainstate.checkpoints._mapping import _routes

_NEW_OPTIMIZER = 'To start a new optimizer, pass params_only=True.'
_SHOWN_PARTS = 64


class Differences:
  """Collects the differences between a checkpoint and a target.

  Attributes:
    problems: A line for each difference.
    report: The report, whose `mismatched` and `advice` this class fills.
  """

  def __init__(
    self,
    stored: Mapping[str, _leaves.Leaf],
    wanted: Mapping[str, _leaves.Leaf],
    router: _routes.Router,
    params_only: bool,
  ):
    self._stored, self._wanted, self._router = stored, wanted, router
    self._theirs, self._ours = router.stored_roles, router.wanted_roles
    self._params_only = params_only
    self.problems: list[str] = []
    self.report = _report.Report()

  def advise(self, argument: str, sentence: str) -> None:
    """Adds a sentence of advice on one of the arguments of `restore`."""
    lines = self.report.advice.get(argument, '').splitlines()
    self.report.advice[argument] = '\n'.join(dict.fromkeys([*lines, sentence]))

  def add_shape(self, path: str, stored: tuple[int, ...]) -> None:
    """Records that a leaf's stored shape differs from the target's."""
    wanted = self._wanted[path].shape
    message = _state_dicts.shape_message(path, stored, wanted)
    argument, advice = (
      'transforms',
      'To cut or grow an array, pass a `checkpoints.resize` in `transforms`; '
      'to start it afresh, map it to None in `assignment_map`.',
    )
    self.add(path, message, argument, advice)
    if stored == wanted[::-1]:
      self.advise('weight_map', 'To load a transposed array, use `weight_map`.')

  def add(
    self, path: str, message: str, argument: str = '', advice: str = ''
  ) -> None:
    """Records a leaf that does not fit, with advice on how to load it.

    The advice is left out for a slot whose parameter was already reported.
    """
    self.report.mismatched[path] = message
    self.problems.append(message)
    if self._ours.owner(path) in self.report.mismatched:
      return
    if advice:
      self.advise(argument, advice)
    if self._ours.role(path) == _leaves.SLOT:
      self.advise('params_only', _NEW_OPTIMIZER)

  def add_unread_parts(self, may_drop: Callable[[str], bool]) -> None:
    """Reports each split stored array of which the target uses only a part."""
    for (path, counts), taken in self._router.shares.items():
      if len(taken) == math.prod(counts) or may_drop(path):
        continue
      left = (at for at in np.ndindex(*counts) if at not in taken)
      shown = itertools.islice(left, _SHOWN_PARTS)
      rest = [at if len(at) > 1 else at[0] for at in shown]
      what = 'parts' if self._router.loader else 'layers'
      self.report.mismatched[path] = f'The target lacks the {what} {rest}.'
      self.problems.append(f'Not in the target: {what} {rest} of {path}')
      self.advise(
        'allow_unused', f'To leave {what} unread, pass them in `allow_unused`.'
      )

  def add_unpaired(self, missing: list[str], surplus: list[str]) -> None:
    """Reports the leaves that are only in the target, or only stored."""
    sides = (
      (missing, self._ours, self._wanted, 'checkpoint', 'allow_missing'),
      (surplus, self._theirs, self._stored, 'target', 'allow_unused'),
    )
    for paths, roles, leaves, side, argument in sides:
      if not paths:
        continue
      self.report.mismatched.update(dict.fromkeys(paths, f'Not in the {side}.'))
      self.problems.append(
        f'Not in the {side}: {_report.listing(paths, roles)}'
      )
      values = [path for path, leaf in leaves.items() if leaf.is_value]
      effect = {
        'allow_missing': 'start those from their initial values',
        'allow_unused': 'leave the stored ones unread',
      }[argument]
      if any(_precision.is_master(path, roles) for path in paths):
        self.advise('cast', 'To add or drop master weights, pass cast=True.')
      patterns = _report.suggestion(paths, roles, values)
      self.advise(argument, f'To {effect}, pass {argument}={patterns}.')
      if any(
        roles.role(p) == _leaves.SLOT for p in _report.principals(paths, roles)
      ):
        self.advise('params_only', _NEW_OPTIMIZER)
    if surplus and self._params_only and self._theirs.ambiguity:
      self.advise(
        'allow_unused', f'In the checkpoint, {self._theirs.ambiguity}'
      )
    if self._router.loader:
      for line in self._router.loader.explain(missing, surplus):
        self.advise('weight_map', line)
    elif missing and surplus:
      self.advise(
        'assignment_map',
        'To load a leaf from another path, pass `assignment_map`; for scanned '
        'layers, a `stack` or an `unstack` in `transforms`.',
      )

  def check_something_loads(
    self,
    roles: Mapping[str, str],
    unfilled: list[str],
    adopted: Collection[str],
  ) -> None:
    """Adds a problem if the options would let a restore load no parameter."""
    stored = [path for path, leaf in self._stored.items() if leaf.is_value]
    needed = {path for path, role in roles.items() if role == _leaves.PARAMETER}
    if not needed or _leaves.PARAMETER not in map(self._theirs.role, stored):
      needed = {path for path, role in roles.items() if role != _leaves.STEP}
      needed -= set(unfilled)
      if adopted:
        return
    loaded = self.report.loaded
    if needed.isdisjoint(loaded) if needed else stored and not loaded:
      self.problems.append(
        'Nothing would be loaded, or no parameter: the checkpoint has paths '
        f'such as {next(iter(stored), None)!r}, and the target such as '
        f'{min(needed, default=None)!r}.'
      )
      self.advise(
        'assignment_map', 'If they differ in a prefix, pass `assignment_map`.'
      )
