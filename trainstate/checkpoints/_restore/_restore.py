"""Restores a checkpoint into a target: makes a plan, and carries it out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
import dataclasses
import time
from typing import Any, Generic, TypeVar
import warnings

from absl import logging
from etils import epath
import jax

from trainstate import extras
from trainstate import train_state
from trainstate._state import _summary
from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _live
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _plan
from trainstate.checkpoints._mapping import _report
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._mapping import _table
from trainstate.checkpoints._mapping import _target_slots
from trainstate.checkpoints._mapping import _transforms
from trainstate.checkpoints._restore import _left_out
from trainstate.checkpoints._restore import _place
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._restore import _slot_checks
from trainstate.checkpoints._restore import _targets
from trainstate.checkpoints._storage import _hosts
from trainstate.optimizers import _adafactor_slots

T = TypeVar('T')
# Returns the target with every leaf initialised except those at the given
# paths.
Materialize = Callable[[set[str]], Any]


class StepOptions(_rules.Options, total=False):
  """The keyword arguments of `restore`, other than `step`."""

  iterator: iterators.Iterators | None


class Options(StepOptions, total=False):
  """All the keyword arguments of `restore`."""

  step: int | None


@dataclasses.dataclass(frozen=True)
class Restored(Generic[T]):
  """The result of a restore.

  Attributes:
    state: The tree, in the target's types and shardings.
    metadata: The JSON metadata that was saved with it.
    step: The checkpoint's step, if it has one.
    report: What became of each leaf.
    path: The checkpoint that was read, if any was.
  """

  state: T
  metadata: dict[str, Any]
  step: int | None
  report: _report.Report
  path: epath.Path | None

  @property
  def restored(self) -> bool:
    """False if `restore_or_init` found no checkpoint, and so initialised."""
    return self.path is not None


def restore(
  path: epath.PathLike,
  target: T,
  *,
  step: int | None = None,
  params_only: bool = False,
  assignment_map: _rules.AssignmentMap = (),
  transforms: Sequence[_transforms.Transform] = (),
  allow_missing: _patterns.Patterns = (),
  allow_unused: _patterns.Patterns = (),
  cast: bool = False,
  iterator: iterators.Iterators | None = None,
  weight_map: _table.WeightMap | None = None,
) -> Restored[T]:
  r"""Reads a checkpoint into the structure, types and shardings of `target`.

  Any difference between the two is an error, unless an argument allows it.
  Patterns are regexes for a whole `/` path, and what one says of a parameter
  holds for its slots and for the extras that mirror it too. A training step may
  promote the dtype of a slot, a mutable or an extra, as optax does for float32
  gradients of bfloat16 parameters. Such a leaf keeps its stored dtype, unless
  `cast` is set.

  Args:
    path: A run folder, a step folder or a file, in any format that we read.
    target: A state or any other tree. Leaves that get loaded may be abstract.
    step: The step of a run; by default the latest that is intact.
    params_only: Read the parameters and the mutable collections, which outside
      our states means `batch_stats`. All else stays the target's, random
      streams and caches too, unless a rule of `assignment_map` names it.
    assignment_map: `(pattern, source)` pairs, such as `('target/new/(.*)',
      r'target/old/\1')`. The first pattern that matches a path of the target
      says where it is stored. A source of `None` keeps the target's value.
    transforms: Results of `resize`, `stack` and `unstack`.
    allow_missing: Paths that keep the target's value if they are not stored.
    allow_unused: Stored paths that the target need not have.
    cast: Convert between float types.
    iterator: A data iterator, or a dict of them, to set to the position that
      was saved with the step.
    weight_map: How the stored tensors make up the target's leaves, for weights
      in a foreign layout. It implies `params_only`.

  Returns:
    The restored tree, with the checkpoint's step and metadata, and a report.

  Raises:
    CheckpointError: There is no such checkpoint, it is damaged or cannot be
      read, or it differs from the target in a way that no argument allows.

  Examples:
    >>> import numpy as np
    >>> from trainstate import checkpoints
    >>> checkpoints.save('step', {'old': np.ones(2)})
    >>> target, rename = {'new': np.zeros(2)}, [('new', 'old')]
    >>> checkpoints.restore('step', target, assignment_map=rename).state
    {'new': array([1., 1.])}
  """
  with _hosts.Group('a restore', joint=spans_hosts(target)) as group:
    rules = _rules.Rules(
      params_only,
      assignment_map,
      transforms,
      allow_missing,
      allow_unused,
      cast,
      weight_map,
    )
    return Restorer(target, rules, iterator, group=group).from_path(path, step)


def spans_hosts(target: Any) -> bool:
  """Returns whether a target has an array that is sharded over several hosts.

  An array on a single host does not count, even where another host sees it,
  because its owner cannot tell that the others do.
  """
  if jax.process_count() == 1:
    return False
  with _errors.translated('restore into', 'this target'):
    entries = _serialization.FlatTree(target).entries.values()
    shardings = {_targets.sharding_of(entry.value) for entry in entries}
  return any(len(_hosts.of_sharding(x)) > 1 for x in shardings - {None})


class Restorer:
  """Restores checkpoints into one target, with one set of options."""

  def __init__(
    self,
    target: Any,
    rules: _rules.Rules,
    iterator: Any = None,
    materialize: Materialize | None = None,
    group: _hosts.Group | None = None,
    defer: Callable[..., Any] | None = None,
  ):
    """Describes the target.

    Args:
      target: As for `restore`.
      rules: The differences that are allowed.
      iterator: As for `restore`.
      materialize: Makes real the leaves that keep the target's values.
      group: The processes that restore together.
      defer: Makes each planned value in place of a read. It gets the source
        and the arguments of a `_place.Job`.
    """
    iterators.named(iterator)
    self._rules, self._iterator = rules, iterator
    self._materialize, self._defer = materialize, defer
    with _errors.translated('restore into', 'this target'):
      self.flat = _serialization.FlatTree(target)
      self._target = describe(self.flat)
      self._shardings = {
        _targets.sharding_of(entry.value)
        for entry in self.flat.entries.values()
      } - {None}
    self.group = group or _hosts.Group('a restore', joint=spans_hosts(target))

  @property
  def is_for_inference(self) -> bool:
    """Whether only a model is read, into a target that has no optimizer."""
    only_model = self._rules.params_only or bool(self._target.inference)
    return only_model and not self._target.slots.states

  def from_path(self, path: epath.PathLike, step: int | None) -> Restored:
    return _read.with_checkpoint(path, step, self.from_source, self.group)

  def from_source(self, source: _source.Source) -> Restored:
    """Restores an open checkpoint into the target, or raises on a mismatch."""
    began = time.monotonic()
    entries, foreign = source.entries, source.format != 'trainstate'
    plan = _plan.Plan(entries, self._target, self._rules, foreign=foreign)
    if plan.problems:
      raise refusal(source, plan)
    set_iterators = iterators.prepare(source, self._iterator, self.group)
    flat = self.flat
    if self._materialize is not None:
      replaced = {p for p, feed in plan.feeds.items() if not feed.needs_initial}
      flat = _serialization.FlatTree(self._materialize(replaced))
    grown = [path for path, feed in plan.feeds.items() if feed.needs_initial]
    _check_real(source, flat, plan.report.kept, grown)
    with _errors.translated('restore', source.path):
      changed = _left_out.differing(source, plan, self._rules, flat, self.group)
      values = self._read(source, plan, flat)
      values |= _slot_checks.initialized_again(plan, self._target, flat, values)
      state = flat.rebuild(values)
      _check_result(source, state, plan)
      set_iterators()
    for message in self._warnings(source, plan, values, changed):
      warnings.warn(message, stacklevel=6)  # The caller of `restore`.
    read = {path for feed in plan.feeds.values() for path in feed.paths}
    read.update(*plan.adopted.values())
    logging.info(
      'Restored %s: %s in %.2f s, for all of which the caller was blocked.',
      source.path,
      _summary.format_bytes(sum(source.entries[path].nbytes for path in read)),
      time.monotonic() - began,
    )
    return Restored(
      state, source.metadata, source.step, plan.report, source.path
    )

  def _read(
    self,
    source: _source.Source,
    plan: _plan.Plan,
    flat: _serialization.FlatTree,
  ) -> dict[str, Any]:
    """Reads the leaves that the plan loads, and returns them by target path."""
    planned = {
      path: (feed, self._target.leaves[path], flat.entries[path].value)
      for path, feed in plan.feeds.items()
    }
    if self._defer is None:
      jobs = {path: _place.Job(*each) for path, each in planned.items()}
      values = _place.run(source, jobs, self.group)
    else:
      values = {p: self._defer(source, *each) for p, each in planned.items()}
    for empty, paths in plan.adopted.items():
      leaves = {path: source.entries[path] for path in paths}
      jobs = {
        path: _place.Job(_feeds.Feed(leaf, path), leaf, self._replicated(leaf))
        for path, leaf in leaves.items()
        if leaf.is_value
      }
      found = _place.run(source, jobs, self.group)
      items = [
        (leaf, found[path] if leaf.is_value else _leaves.empty_value(leaf))
        for path, leaf in leaves.items()
      ]
      depth = len(flat.entries[empty].keys)
      values[empty] = _leaves.nest(items, depth, typed=True)
    return values

  def _replicated(self, leaf: _leaves.Leaf) -> Any:
    """Returns a replicated abstract array for a leaf that the target lacks."""
    meshes = [s.mesh for s in self._shardings if hasattr(s, 'mesh')]
    if not meshes or leaf.kind not in ('array', 'key'):
      return None
    mesh = max(meshes, key=lambda mesh: mesh.size)
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

  def _warnings(
    self,
    source: _source.Source,
    plan: _plan.Plan,
    values: dict[str, Any],
    changed: list[str],
  ) -> Iterator[str]:
    """Yields a warning for each reason why the result may not be right."""
    if changed:
      message = (
        f'{source.path} was saved with `select`, from a state with other '
        f'values of {_trees.listing(changed, 8)} than the target has. First '
        'load the values that it was trained with, in the same precision, and '
        'then restore it over them.'
      )
      if self._rules.weight_map or self._rules.restacks:
        message += ' A leaf that a rule rearranges always counts as different.'
      yield message
    if source.healthy is False:
      yield (
        f'{source.path} is unhealthy: its parameters or slots hold NaN, or a '
        'guard was skipping steps. To go back to a healthy step, use the '
        "`roll_back` or the `last_healthy_step` of the run's manager."
      )
    if unfilled := [p for p in plan.unfilled if p not in plan.feeds]:
      yield (
        f'{source.path} holds None, or nothing, where the target has '
        f"{_trees.listing(unfilled, 8)}. The target's own values are kept."
      )
    if plan.unread:
      yield (
        f'params_only=True does not read {_trees.listing(plan.unread, 8)}, '
        'which no state holds. Say what you mean in `assignment_map`: a rule '
        'with the stored path as its source reads a leaf, and one with None '
        'keeps its value.'
      )
    yield from _slot_checks.other_optimizers(source, plan, self.flat)
    yield from _slot_checks.old_counts(source, plan, self._target, values)
    yield from _slot_checks.training_weights(source, plan, self._target)


def describe(flat: _serialization.FlatTree) -> _plan.Target:
  """Collects what a plan needs to know about a target's leaves and states."""
  inference, averages, factor_rules = [], [], {}
  for keys, node in flat.nodes.items():
    if type(node) is dict:
      continue
    if isinstance(node, train_state.InferenceState):
      inference.append(_leaves.prefix_of(keys))
    elif isinstance(node, extras.Ema):
      averages.append(f'{_leaves.prefix_of(keys)}params')
    elif isinstance(node, train_state.FlaxOptimTrainState):
      optimizer_def = getattr(node._optimizer, 'optimizer_def', None)
      for name, rule in _adafactor_slots.factor_rules(optimizer_def).items():
        path = _serialization.path_of((*keys, 'target', *name.split('/')))
        factor_rules[path] = rule
  leaves = _live.leaves(flat, flat.entries, axes=False)
  slots = _target_slots.TargetSlots(flat)
  return _plan.Target(
    leaves, tuple(inference), tuple(averages), factor_rules, slots
  )


def refusal(source: _source.Source, plan: _plan.Plan) -> Exception:
  """Returns the error that lists every difference that stops a restore."""
  count = max(len(plan.report.mismatched), len(plan.problems))
  noun = 'differences' if count > 1 else 'difference'
  lines = [f'Cannot restore {source.path}: {count} {noun}.', *plan.problems]
  error = _errors.CheckpointError('\n  '.join(lines))
  error.report = plan.report
  return _errors.with_advice(error, plan.report.advice)


def _check_real(
  source: _source.Source,
  flat: _serialization.FlatTree,
  kept: Iterable[str],
  grown: Sequence[str],
) -> None:
  """Raises if a leaf whose own value is needed is abstract or was donated."""
  paths = [*kept, *grown]
  if abstract := [
    p for p in paths if _targets.is_abstract(flat.entries[p].value)
  ]:
    error = _errors.CheckpointError(
      f"Cannot restore {source.path}: it needs the target's own values of "
      f'{_trees.listing(abstract, 8)}, which are abstract or donated.'
    )
    advice = {
      'restore_or_init': 'Use `restore_or_init`, which makes just those, or '
      'pass a real target.'
    }
    if set(grown) & set(abstract):
      advice['fill'] = 'Or give `resize` a `fill`.'
    raise _errors.with_advice(error, advice)


def _check_result(source: _source.Source, state: Any, plan: _plan.Plan) -> None:
  """Raises if the rebuilt state has abstract leaves, or lost stored values."""
  if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(state)):
    leaves = jax.tree.leaves_with_path(state)
    where = next(path for path, x in leaves if _targets.is_abstract(x))
    raise _errors.CheckpointError(
      f'Cannot restore {source.path}: `{jax.tree_util.keystr(where)}` is not '
      'stored, and is abstract in the target. Use `restore_or_init`, or give '
      'it a real value.'
    )
  if plan.adopted:
    entries = _serialization.FlatTree(state).entries
    for empty, paths in plan.adopted.items():
      if not all(path in entries for path in paths):
        raise _errors.CheckpointError(
          f'Cannot restore {source.path}: the type that holds `{empty}` did '
          'not take the stored values. Give the target a value there, which '
          'may be abstract.'
        )
