"""Compares a checkpoint's description with a target's. It reads nothing."""

from collections.abc import Iterable, Mapping
import dataclasses
import re
from typing import Any

from trainstate import _serialization
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _report
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._mapping import _routes
from trainstate.checkpoints._mapping import _rules

Leaves = Mapping[str, _leaves.Leaf]

_LAZY = ('none', 'empty_mapping')
_NEW_OPTIMIZER = 'To start a new optimizer, pass params_only=True.'
_TRAINING_ONLY = ('state/param_states/', 'extras/', 'fields/')


@dataclasses.dataclass(frozen=True)
class Target:
  """What the plan knows of a target.

  Attributes:
    leaves: Its entries.
    inference: The path of each `InferenceState` in it, with a final `/`.
    averages: The path of each `Ema`'s parameters, with a final `/`.
    factor_rules: Adafactor's rule for each parameter.
  """

  leaves: Leaves
  inference: tuple[str, ...]
  averages: tuple[str, ...]
  factor_rules: Mapping[str, Any]


class Plan:
  """Where each leaf of the target gets its value.

  Attributes:
    feeds: The values to read, by the target's path.
    adopted: For each `None` or empty mapping, the stored paths that fill it.
    unfilled: The kept paths for which the checkpoint holds a `None` or such.
    loads_slots: Whether any of an optimizer's slots are read.
    problems: A line for each difference that is not allowed.
    advice: A line for each argument that would allow some.
    report: All of it, for the user.
  """

  def __init__(self, stored: Leaves, target: Target, rules: _rules.Rules):
    self._stored, self._wanted = stored, target.leaves
    self._target, self._rules = target, rules
    self._router = _routes.Router(
      stored, target.leaves, rules, target.factor_rules
    )
    self._theirs = self._router.stored_roles
    self._ours = self._router.wanted_roles
    self.feeds: dict[str, _feeds.Feed] = {}
    self.adopted: dict[str, list[str]] = {}
    self.unfilled: list[str] = []
    self.report = _report.Report()
    self.problems = rules.problems(stored, target.leaves)
    self.advice: list[str] = []
    self._used: set[str] = set()
    self._missing: list[str] = []
    self._surplus: list[str] = []

    roles = {
      p: self._ours.role(p) for p, x in self._wanted.items() if x.is_value
    }
    for path in sorted(roles, key=roles.__getitem__):
      self._plan_wanted(path, roles[path])
    for path, leaf in stored.items():
      if path not in self._used:
        self._plan_stored(path, leaf)
    self.loads_slots = any(roles[path] == _roles.SLOT for path in self.feeds)
    self._check_layers()
    self._list_differences()
    self._check_something_loads(roles)

  def _plan_wanted(self, path: str, role: int) -> None:
    if self._rules.params_only and not self._ours.is_model(path):
      return self._keep(path)
    try:
      feed = self._router.feed(path)
    except _routes.Fresh:
      return self._keep(path)
    except _routes.Absent as absent:
      return self._plan_absent(path, absent.path)
    except _routes.Misfit as misfit:
      return self._mismatch(path, f'`{path}` cannot be rearranged. {misfit}')
    self._used.update(feed.paths)
    if fitted := self._fit(path, role, feed):
      self._load(path, fitted)

  def _plan_absent(self, path: str, source: str) -> None:
    void = _nearest_void(self._stored, source)
    lazy = void is not None and self._stored[void].kind in (*_LAZY, 'unused')
    if lazy and not self._ours.is_trained(path):
      self.unfilled.append(path)
      self._keep(path)
    elif _allowed(self._rules.missing, path, self._ours):
      self._keep(path)
    elif source != path and self._ours.mirror(path) is None:
      self._mismatch(
        path,
        f"Parameter '{source}' does not exist in restore checkpoint. It is the "
        f'source of `{path}`.',
        'Correct the source, or let `allow_missing` match the path that it is '
        'for.',
      )
    else:
      self._missing.append(path)

  def _keep(self, path: str) -> None:
    is_average = path.startswith(self._target.averages)
    mirror = self._ours.mirror(path) if is_average else None
    if mirror and (feed := self.feeds.get(mirror.param)):
      # Its own value would be an average of the random initial parameters.
      self._load(path, _feeds.Cast(feed, self._wanted[path].dtype))
    else:
      self.report.kept.append(path)

  def _load(self, path: str, feed: _feeds.Feed) -> None:
    self.feeds[path] = feed
    self.report.loaded.append(path)
    if feed.paths != (path,):
      more = ', ...' if len(feed.paths) > 1 else ''
      self.report.renamed[path] = feed.paths[0] + more
    if path in self._router.notes:
      self.report.transformed[path] = ', '.join(self._router.notes[path])

  def _fit(self, path: str, role: int, feed: _feeds.Feed) -> _feeds.Feed | None:
    """The feed in the target's dtype, if the rules let it load."""
    have, want = feed.leaf, self._wanted[path]
    if (have.kind == 'key') != (want.kind == 'key'):
      raw = have.data_shape, have.data_dtype
      if raw == (want.data_shape, want.data_dtype):
        return feed
    if have.shape != want.shape:
      advice = 'To cut or grow an array, pass a `checkpoints.resize` in '
      self._mismatch(
        path,
        _serialization.shape_message(path, have.shape, want.shape),
        f'{advice}`transforms`; to start it afresh, map it to None in '
        '`assignment_map`.',
      )
      return None
    if have.dtype == want.dtype:
      return feed
    kinds = _kind_of(have), _kind_of(want)
    floats = kinds == ('float', 'float')
    if floats and role == _roles.PARAM and self._rules.stored_param_dtypes:
      return feed
    # A Python number has no width, and that of a step does not matter.
    widthless = 'python' in (have.kind, want.kind) or (
      role == _roles.STEP and not floats
    )
    if kinds[0] and kinds[0] == kinds[1] and widthless:
      return _feeds.Cast(feed, want.dtype)
    if floats and self._rules.cast:
      self.report.cast[path] = f'{have.dtype} to {want.dtype}'
      return _feeds.Cast(feed, want.dtype)
    self._mismatch(
      path,
      f'Dtype of `{path}` in checkpoint ({have.type_name}) does not match '
      f'expected ({want.type_name}).',
      'To convert among floats, pass cast=True.'
      if floats
      else 'Only floats can be cast. Give the target the stored type.',
    )
    return None

  def _mismatch(self, path: str, message: str, advice: str = '') -> None:
    self.report.mismatched[path] = message
    self.problems.append(message)
    mirror = self._ours.mirror(path)
    if mirror and mirror.param in self.report.mismatched:
      return
    self.advice.append(advice)
    if self._ours.role(path) == _roles.SLOT:
      self.advice.append(_NEW_OPTIMIZER)

  def _plan_stored(self, path: str, leaf: _leaves.Leaf) -> None:
    """Decides on a stored entry that no value of the target asked for."""
    void = _nearest_void(self._wanted, path)
    kind = None if void is None else self._wanted[void].kind
    skipped = (
      kind == 'unused'
      or (self._rules.params_only and not self._theirs.is_model(path))
      or any(
        path.removeprefix(root).startswith(_TRAINING_ONLY)
        for root in self._target.inference
        if path.startswith(root) and kind not in _LAZY
      )
    )
    lazy = kind in _LAZY and not skipped
    if lazy and void is not None and not self._ours.is_trained(void):
      return self._adopt(void, path, leaf)
    if not leaf.is_value:
      return None
    if skipped or self._may_drop(path):
      return self.report.dropped.append(path)
    return self._surplus.append(path)

  def _may_drop(self, path: str) -> bool:
    fresh = [regex for regex, source in self._rules.renames if source is None]
    return _allowed([*self._rules.unused, *fresh], path, self._theirs)

  def _adopt(self, void: str, path: str, leaf: _leaves.Leaf) -> None:
    if path == void and not leaf.is_value:
      return
    name = _leaves.foreign_container(leaf, len(self._wanted[void].keys))
    if name is None:
      self.adopted.setdefault(void, []).append(path)
      if leaf.is_value:
        self.report.loaded.append(path)
    elif self._may_drop(path) or not leaf.is_value:
      self.report.dropped.extend([path] * leaf.is_value)
    elif void not in self.report.mismatched:
      self._mismatch(
        void,
        f'`{void}` is stored as a tree with a {name} in it, and the target has '
        'nothing there to build one from.',
        'Give the target a value of that type, which may be abstract, or '
        '`trainstate.UNUSED` to leave it unread.',
      )

  def _check_layers(self) -> None:
    for path, (count, taken) in self._router.layers.items():
      rest = sorted(set(range(count)) - taken)
      if rest and not self._may_drop(path):
        self.report.mismatched[path] = f'The target lacks the layers {rest}.'
        self.problems.append(f'Not in the target: layers {rest} of {path}')
        self.advice.append(
          'To leave layers unread, pass them in `allow_unused`.'
        )

  def _list_differences(self) -> None:
    sides = (
      (self._missing, self._ours, self._wanted, 'checkpoint', 'allow_missing'),
      (self._surplus, self._theirs, self._stored, 'target', 'allow_unused'),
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
      patterns = _report.suggestion(paths, roles, values)
      self.advice.append(f'To {effect}, pass {argument}={patterns}.')
      if any(
        roles.role(p) == _roles.SLOT for p in _report.principals(paths, roles)
      ):
        self.advice.append(_NEW_OPTIMIZER)
    if self._missing and self._surplus:
      self.advice.append(
        'To load a leaf from another path, pass `assignment_map`; for scanned '
        'layers, a `stack` or an `unstack` in `transforms`.'
      )

  def _check_something_loads(self, roles: Mapping[str, int]) -> None:
    if self.report.mismatched:
      return
    stored = [path for path, leaf in self._stored.items() if leaf.is_value]
    needed = {path for path, role in roles.items() if role == _roles.PARAM}
    if not needed or _roles.PARAM not in map(self._theirs.role, stored):
      needed = {path for path, role in roles.items() if role != _roles.STEP}
      needed -= set(self.unfilled)
      if self.adopted:
        return
    loaded = self.report.loaded
    if needed.isdisjoint(loaded) if needed else stored and not loaded:
      self.problems.append(
        'Nothing would be loaded, or no parameter: the checkpoint has paths '
        f'such as {next(iter(stored), None)!r}, and the target such as '
        f'{min(needed, default=None)!r}.'
      )
      self.advice.append('If they differ in a prefix, pass `assignment_map`.')


def _nearest_void(leaves: Leaves, path: str) -> str | None:
  """The entry at or above `path`, if there is one and it holds nothing."""
  for candidate in (path, *_patterns.ancestors(path), ''):
    leaf = leaves.get(candidate)
    if leaf is not None and (candidate or not path or not leaf.keys):
      return None if leaf.is_value else candidate
  return None


def _allowed(
  regexes: Iterable[re.Pattern[str]], path: str, roles: _roles.Roles
) -> bool:
  """Whether a pattern matches `path`, or the parameter that it belongs to."""
  mirror = roles.mirror(path) if regexes else None
  paths = [path, mirror.param] if mirror else [path]
  return any(regex.fullmatch(each) for regex in regexes for each in paths)


def _kind_of(leaf: _leaves.Leaf) -> str | None:
  if leaf.kind == 'key':
    return None
  if _leaves.is_float(leaf.dtype):
    return 'float'
  return {'i': 'int', 'u': 'int', 'c': 'complex'}.get(leaf.dtype.kind)
