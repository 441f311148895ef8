"""Plans a restore by comparing a checkpoint's leaves with the target's."""

from collections.abc import Iterable, Mapping
import dataclasses
import itertools
import re
import warnings

import jax

from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._mapping import _differences
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _followers
from trainstate.checkpoints._mapping import _params_only
from trainstate.checkpoints._mapping import _precision
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._mapping import _routes
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._mapping import _scales
from trainstate.checkpoints._mapping import _target_slots

Leaves = Mapping[str, _leaves.Leaf]

_LAZY = ('none', 'empty_mapping')
_DOUBLED = (('float32', 'float64'), ('complex64', 'complex128'))
_TRAINING_ONLY = ('state/param_states/', 'extras/', 'fields/')


@dataclasses.dataclass(frozen=True)
class Target:
  """The description of a restore's target that planning needs.

  Attributes:
    leaves: Its entries.
    inference: The path of each `InferenceState` in it, with a final `/`.
    averages: The path of each `Ema`'s parameters, with a final `/`.
    factor_rules: Adafactor's rule for each parameter.
    slots: What its optimizers declare about their slots.
  """

  leaves: Leaves
  inference: tuple[str, ...]
  averages: tuple[str, ...]
  factor_rules: Mapping[str, object]
  slots: _target_slots.TargetSlots = _target_slots.NONE


class Plan:
  """The plan of a restore: where each leaf of the target gets its value.

  Attributes:
    feeds: The values to read, by the target's path.
    absent: For each path whose source is not stored, that source.
    unread: What `params_only` leaves unread, though it may be weights.
    adopted: For each `None` or empty mapping, the stored paths that fill it.
    unfilled: The kept paths for which the checkpoint holds a `None` or such.
    loads_slots: Whether any of an optimizer's slots are read.
    problems: A line for each difference that is not allowed.
    report: All of it, for the user, with advice on the differences.
  """

  def __init__(
    self,
    stored: Leaves,
    target: Target,
    rules: _rules.Rules,
    *,
    foreign: bool = False,
  ):
    """Makes the plan.

    Args:
      stored: The checkpoint's entries.
      target: The target.
      rules: The differences that are allowed.
      foreign: Whether the checkpoint is in another library's format.
    """
    self._forms = _precision.Forms(stored, target.leaves)
    if rules.cast and not (rules.params_only or target.inference):
      self._forms.use_masters()
    self._stored, self._wanted = self._forms.stored, self._forms.wanted
    self._target, self._rules, self._foreign = target, rules, foreign
    self._router = _routes.Router(
      self._stored, self._wanted, rules, target.factor_rules, foreign
    )
    self._theirs = self._router.stored_roles
    self._ours = self._router.wanted_roles
    self._skipped, self.unread = _params_only.skipped(
      self._stored, self._wanted, self._theirs, self._ours, rules
    )
    self.feeds: dict[str, _feeds.Feed] = {}
    self.absent: dict[str, str] = {}
    self.adopted: dict[str, list[str]] = {}
    self.unfilled: list[str] = []
    self.loads_slots = False
    self._differences = _differences.Differences(
      self._stored, self._wanted, self._router, rules.params_only
    )
    self.report = self._differences.report
    self.problems = self._differences.problems
    self.problems += rules.problems(self._stored, self._wanted)
    self._used: set[str] = set()
    self._passed_over: set[str | None] = set()
    self._followers = _followers.Followers(
      self._wanted, self._ours, target.averages, target.slots, self.feeds
    )
    self._allowed_missing: list[str] = []
    self._missing: list[str] = []
    self._surplus: list[str] = []
    # A weight map names every leaf itself, and so needs no guess.
    if rules.params_only and self._ours.ambiguity and not rules.weight_map:
      self.problems.append(f'In the target, {self._ours.ambiguity}')
      self._differences.advise(
        'params_only',
        'In place of params_only, name what keeps its value in '
        '`assignment_map`, with the source None.',
      )
    else:
      self._compare()
      self._expand_quantised()

  def _compare(self) -> None:
    """Plans every leaf of both sides, and records the differences."""
    roles = {
      p: self._ours.role(p) for p, x in self._wanted.items() if x.is_value
    }
    # Parameters come first, since their slots are treated as they were.
    for path in sorted(roles, key=lambda p: roles[p] != _leaves.PARAMETER):
      self._plan_wanted(path, roles[path])
    for path, leaf in self._stored.items():
      if path not in self._used:
        self._plan_stored(path, leaf)
    self.loads_slots = any(roles[path] == _leaves.SLOT for path in self.feeds)
    self._continue_counters()
    self._differences.add_unread_parts(self._may_drop)
    self._check_scales()
    self._differences.add_unpaired(self._missing, self._surplus)
    if not self.report.mismatched:
      self._differences.check_something_loads(
        roles, self.unfilled, self.adopted
      )

  def _expand_quantised(self) -> None:
    """Replaces each int8 slot in the plan by its codes and its scales."""
    forms, report = self._forms, self.report
    self.feeds = forms.feeds(self.feeds)
    self.adopted = {k: forms.stored_paths(v) for k, v in self.adopted.items()}
    report.loaded[:] = forms.wanted_paths(report.loaded)
    report.kept[:] = forms.wanted_paths(report.kept)
    report.dropped[:] = forms.stored_paths(report.dropped)

  def _continue_counters(self) -> None:
    """Starts step counters that the checkpoint lacks at the restored step."""
    for path in (*self._allowed_missing, *self._missing):
      feed = self._followers.count(path)
      if feed and path in self._missing:
        self._differences.advise(
          'allow_missing', _followers.COUNTER_NOTE.format(path=path)
        )
      elif feed:
        self.report.kept.remove(path)
        self._load(path, feed)
        warnings.warn(_followers.COUNTER_NOTE.format(path=path), stacklevel=2)

  def _plan_wanted(self, path: str, role: str) -> None:
    """Decides whether a target leaf is loaded, kept, or is an error."""
    loader = self._router.loader
    if path in self._skipped and not (loader and loader.names(path)):
      if not loader:
        self._passed_over.add(self._router.locator.counterpart(path))
      return self._keep(path)
    try:
      feed = self._router.feed(path)
    except _routes.Fresh:
      return self._keep(path)
    except _feeds.Absent as absent:
      return self._plan_absent(path, absent.path)
    except _feeds.Misfit as misfit:
      self._used.update(misfit.paths)
      return self._differences.add(
        path, f'`{path}` cannot be rearranged. {misfit}'
      )
    self._used.update(feed.paths)
    self._followers.uncast[path] = feed
    if self._followers.is_integer_average(path):
      return self._keep(path)
    if fitted := self._fit(path, role, feed):
      self._load(path, fitted)

  def _plan_absent(self, path: str, source: str) -> None:
    """Keeps or reports a target leaf whose source is not stored."""
    self.absent[path] = source
    empty = _nearest_empty(self._stored, source)
    lazy = empty is not None and self._stored[empty].kind in (*_LAZY, 'unused')
    is_master = _precision.is_master(path, self._ours)
    if lazy and not self._ours.is_trained(path):
      self.unfilled.append(path)
      self._keep(path)
    elif _allowed(self._rules.missing, path, self._ours):
      self._allowed_missing.append(path)
      self._keep(path)
    elif self._rules.cast and is_master and self._followers.copy(path):
      self._keep(path)
    elif source != path and self._ours.owner(path) is None:
      self._differences.add(
        path,
        f"Parameter '{source}' does not exist in restore checkpoint. It is the "
        f'source of `{path}`.',
        'assignment_map',
        'Correct the source, or let `allow_missing` match the path that it is '
        'for.',
      )
    else:
      self._missing.append(path)

  def _keep(self, path: str) -> None:
    """Keeps a leaf's own value, unless it starts as a copy of a parameter."""
    if feed := self._followers.copy(path):
      self._load(path, feed)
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

  def _fit(self, path: str, role: str, feed: _feeds.Feed) -> _feeds.Feed | None:
    """Returns the feed in the target's dtype, or records why it cannot load."""
    have, want = feed.leaf, self._wanted[path]
    if (have.kind == 'key') != (want.kind == 'key'):
      raw = have.data_shape, have.data_dtype
      if raw == (want.data_shape, want.data_dtype):
        return feed
    if have.shape != want.shape:
      self._differences.add_shape(path, have.shape)
      return None
    if have.dtype == want.dtype and not self._forms.recodes(feed, path):
      return feed
    kinds = _kind_of(have), _kind_of(want)
    floats = kinds == ('float', 'float')
    if floats and role == _leaves.PARAMETER and self._rules.stored_param_dtypes:
      return feed
    # The bit width of a Python number or of a step count does not matter.
    widthless = 'python' in (have.kind, want.kind) or (
      role == _leaves.STEP and not floats
    )
    if kinds[0] and kinds[0] == kinds[1] and widthless:
      return feed.astype(want.dtype)
    if not self._foreign and _is_same_under_jit(have, want):
      return feed.astype(want.dtype)
    # Earlier releases stored a float64 parameter's average as float32.
    doubled = (str(have.dtype), str(want.dtype)) in _DOUBLED
    if doubled and path.startswith(self._target.averages):
      return feed.astype(want.dtype)
    old, new = self._forms.type_names(feed, path)
    if floats and (self._rules.cast or self._forms.crosses_limit(feed, path)):
      self.report.cast[path] = f'{old} to {new}'
      return feed.astype(want.dtype)
    if not (self._foreign or self._rules.params_only) and _is_promoted(
      have, want
    ):
      return feed
    if (
      role == _leaves.SLOT
      and self._ours.owner(path) not in self.report.mismatched
    ):
      slots, recodes = self._target.slots, self._forms.recodes(feed, path)
      if not recodes and slots.keeps_stored_dtype(path, have.dtype, want):
        return feed
      upcast = floats and (recodes or have.dtype.itemsize < want.dtype.itemsize)
      if upcast and slots.is_kept_exact(path):
        self.report.cast[path] = f'{old} to {new}'
        return feed.astype(want.dtype)
    self._differences.add(
      path,
      f'Dtype of `{path}` in checkpoint ({old}) does not match '
      f'expected ({new}).',
      'cast' if floats else 'target',
      'To convert among floats, pass cast=True.'
      if floats
      else 'Only floats can be cast. Give the target the stored type.',
    )
    return None

  def _plan_stored(self, path: str, leaf: _leaves.Leaf) -> None:
    """Adopts, drops or reports a stored entry that the target did not use."""
    empty = _nearest_empty(self._wanted, path)
    kind = None if empty is None else self._wanted[empty].kind
    skipped = (
      kind == 'unused'
      or path in self._passed_over
      or (self._rules.params_only and not self._theirs.in_model(path))
      or any(
        path.removeprefix(root).startswith(_TRAINING_ONLY)
        for root in self._target.inference
        if path.startswith(root) and kind not in _LAZY
      )
    )
    lazy = kind in _LAZY and not skipped and not self._router.loader
    if lazy and empty is not None and self._rules.params_only:
      # The target's role counts too, as the stored one may be a guess.
      lazy = self._ours.role(empty) not in (_leaves.CACHE, _leaves.RANDOM)
      skipped = not lazy
    if lazy and empty is not None and not self._ours.is_trained(empty):
      return self._adopt(empty, path, leaf)
    if not leaf.is_value:
      return None
    stored = self._stored, self._theirs, self._rules.cast
    if skipped or self._may_drop(path) or _followers.is_needless(path, *stored):
      return self.report.dropped.append(path)
    return self._surplus.append(path)

  def _may_drop(self, path: str) -> bool:
    """Returns whether the options allow a stored leaf to go unread."""
    fresh = [regex for regex, source in self._rules.renames if source is None]
    if self._router.loader and self._router.loader.ignores(path):
      return True
    return _allowed([*self._rules.unused, *fresh], path, self._theirs)

  def _adopt(self, empty: str, path: str, leaf: _leaves.Leaf) -> None:
    """Plans to load a stored leaf into a `None` or empty dict of the target."""
    if path == empty and not leaf.is_value:
      return
    name = _leaves.foreign_container(leaf, len(self._wanted[empty].keys))
    if name is None:
      self.adopted.setdefault(empty, []).append(path)
      if leaf.is_value:
        self.report.loaded.append(path)
    elif self._may_drop(path) or not leaf.is_value:
      if leaf.is_value:
        self.report.dropped.append(path)
    elif empty not in self.report.mismatched:
      self._differences.add(
        empty,
        f'`{empty}` is stored as a tree with a {name} in it, and the target '
        'has nothing there to build one from.',
        'target',
        'Give the target a value of that type, which may be abstract, or '
        '`trainstate.UNUSED` to leave it unread.',
      )

  def _check_scales(self) -> None:
    """Refuses quantised codes that would be loaded as if they were weights."""
    reads = [
      (
        x.paths,
        (self.feeds[p].leaf if p in self.feeds else self._wanted[p]).dtype,
      )
      for p, x in self._followers.uncast.items()
    ]
    adopted = itertools.chain(*self.adopted.values())
    reads += [((path,), self._stored[path].dtype) for path in adopted]
    computed = self._router.loader.computed if self._router.loader else ()
    if problem := _scales.check(self._stored, reads, computed):
      self.problems.append(problem)


def _nearest_empty(leaves: Leaves, path: str) -> str | None:
  """Returns the nearest entry at or above `path`, if it holds no value."""
  for candidate in (path, *_patterns.ancestors(path), ''):
    leaf = leaves.get(candidate)
    if leaf is not None and (candidate or not path or not leaf.keys):
      return None if leaf.is_value else candidate
  return None


def _allowed(
  regexes: Iterable[re.Pattern[str]], path: str, roles: _roles.Roles
) -> bool:
  """Returns whether a regex matches `path` or the parameter it belongs to."""
  owner = roles.owner(path) if regexes else None
  paths = [path] if owner is None else [path, owner]
  return any(regex.fullmatch(each) for regex in regexes for each in paths)


def _kind_of(leaf: _leaves.Leaf) -> str | None:
  if leaf.kind == 'key':
    return None
  if _leaves.is_float(leaf.dtype):
    return 'float'
  return {'i': 'int', 'u': 'int', 'c': 'complex'}.get(leaf.dtype.kind)


def _is_same_under_jit(have: _leaves.Leaf, want: _leaves.Leaf) -> bool:
  """Returns whether two dtypes differ only by jit's cast from 64 to 32 bits.

  A state that starts with 64-bit NumPy values holds 32-bit arrays after a step.
  A restore casts down only the leaves of a state, as its next step would.
  """
  host, device = (have, want) if want.kind == 'array' else (want, have)
  return (
    host.kind in ('numpy', 'numpy_scalar')
    and device.kind == 'array'
    and jax.dtypes.canonicalize_dtype(host.dtype) == device.dtype
    and (host is want or want.role is not None)
  )


def _is_promoted(have: _leaves.Leaf, want: _leaves.Leaf) -> bool:
  """Returns whether a step may have promoted a state's leaf to the stored type.

  A total that starts as a Python 0 takes the type of what is added to it, and
  Linen's BatchNorm turns bfloat16 statistics into float32 ones.
  """
  kinds = _kind_of(have), _kind_of(want)
  if want.role not in (_leaves.EXTRA, _leaves.MUTABLE) or kinds[0] != 'float':
    return False
  if want.kind == 'python' or (want.weak and not want.shape):
    return kinds[1] in ('int', 'float')
  is_wider = kinds[1] == 'float' and have.dtype.itemsize > want.dtype.itemsize
  return is_wider and want.role == _leaves.MUTABLE
