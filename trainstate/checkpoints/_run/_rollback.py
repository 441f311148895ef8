"""Rolls a run back to a healthy step, safely against a crash at any time.

The healthy step is first saved again, with the new data offset. The later steps
are then deleted, the newest last. Until that one is gone a resume starts from
it, as if no rollback had begun. Afterwards it starts from the healthy step,
with the new offset. So a resume never finds the old step with the old offset.
"""

from collections.abc import Iterator, Mapping
import contextlib
import dataclasses
import functools
import math
import re
from typing import Any
import warnings

from absl import logging
import jax.numpy as jnp

from trainstate._tree import _serialization
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _live
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._restore import _restore
from trainstate.checkpoints._run import _run_folder
from trainstate.checkpoints._run import _saver
from trainstate.checkpoints._save import _health
from trainstate.checkpoints._storage import _hosts


def roll_back(
  run: _run_folder.RunFolder,
  saver: _saver.Saver,
  tree: Any,
  margin: int,
  options: Mapping[str, Any],
) -> _restore.Restored:
  """Carries out `CheckpointManager.roll_back`, on all hosts."""
  iterator = saver.iterator
  with saver.jointly('roll back', '`roll_back`') as group:
    saver.wait()
    if not hasattr(margin, '__index__') or margin < 0:
      raise _errors.CheckpointError(
        f'`margin` is {margin!r}. Give a number of steps, from 0 up.'
      )
    group.operation = f'`roll_back` with a margin of {margin}'
    live = _serialization.FlatTree(tree)
    latest = group.lead(lambda: _steps.latest(run.path, _steps.Run) or 0)
    limits = group.run(
      lambda: _limits(live, latest, int(margin)),
      lambda hosts: {path: min(x[path] for x in hosts) for path in hosts[0]},
    )
    source, restored = _restore_healthy(run, live, tree, limits, options, group)
    step = _saver.as_step(restored.step)
    if source.iterators and iterator is None:
      raise _errors.CheckpointError(
        f'Cannot roll back to {source.path}: it holds a data position, from '
        'which a resumed run would read the bad batches again. Pass the '
        'iterator as `iterator`, so that its current position is stored.'
      )
    state = _with_rollback_counted(live, restored, latest - step)
    group.lead(lambda: bool(run.steps_after(step)))
  if _health.guards(live) or iterator is not None:
    saver.replace(
      step,
      state,
      metadata=source.metadata,
      metrics=source.metrics,
      iterator=iterator,
      select=_without_left_out(live, source),
    )
  with saver.jointly('roll back', f'`roll_back` to step {step}') as group:
    group.lead(lambda: run.rewind(step, oldest_first=True))
  logging.info('Rolled %s back to step %d.', run.path, step)
  return dataclasses.replace(restored, state=state)


def _step_of(
  flat: _serialization.FlatTree, keys: _leaves.Keys, default: int
) -> tuple[str, int]:
  """Returns the path and the value of the step counter for a node of a tree.

  `keys` lead to the node, such as a guard.

  That is the step of the state that holds them, or else of the first state.
  In a tree without states it is `default`, and has an empty path.
  """
  states = _live.states(flat)
  above = [keys[:n] for n in range(len(keys)) if keys[:n] in states]
  for where in [*reversed(above), *sorted(states, key=len)]:
    if (step := getattr(states[where], 'step', None)) is not None:
      return f'{_leaves.prefix_of(where)}state/step', _health.local_max(step)
  return '', default


def _limits(
  live: _serialization.FlatTree, latest: int, margin: int
) -> dict[str, int]:
  """Returns the highest step that each state may be rolled back to.

  The result is keyed by the path of the state's step counter.

  A streak counts the steps of the guard's own state. The folders may be
  numbered otherwise, as by epochs, or by the steps of another state.
  """
  guards = _health.guards(live)
  streaks = {keys: _health.local_max(x.streak) for keys, x in guards.items()}
  limits: dict[str, int] = {}
  for keys, streak in (streaks or {(): 0}).items():
    path, now = _step_of(live, keys, latest)
    limits[path] = min(limits.get(path, now), now - streak - margin)
  return limits


def _newest_healthy(
  run: _run_folder.RunFolder, limits: Mapping[str, int], highest: float
) -> int:
  """Returns the newest healthy step up to `highest` that is within `limits`."""

  def is_within(step: int, source: _source.Source) -> bool:
    return all(
      (source.read(path).max() if path in source.entries else step) <= limit
      for path, limit in limits.items()
    )

  run.claim()
  while (step := run.last_healthy(highest)) is not None:
    with _passing_over_damage():
      check = functools.partial(is_within, step)
      if _read.with_checkpoint(run.path, step, check):
        return step
    highest = step - 1
  error = _errors.CheckpointError(
    f'Cannot roll back: {run.path} has no healthy step up to step '
    f'{min(limits.values())}.'
  )
  if (last := run.last_healthy()) is None:
    raise error
  advice = f'To go back to step {last}, give a smaller `margin`.'
  raise _errors.with_advice(error, {'margin': advice})


@contextlib.contextmanager
def _passing_over_damage() -> Iterator[None]:
  """Turns a `DamagedError` in the `with` block into a warning."""
  try:
    yield
  except _errors.DamagedError as error:
    warnings.warn(f'Passing over a damaged step. {error}', stacklevel=2)


def _restore_healthy(
  run: _run_folder.RunFolder,
  live: _serialization.FlatTree,
  tree: Any,
  limits: Mapping[str, int],
  options: Mapping[str, Any],
  group: _hosts.Group,
) -> tuple[_source.Source, _restore.Restored]:
  """Restores the newest healthy step within `limits` that is intact."""

  def read(source: _source.Source) -> tuple[_source.Source, _restore.Restored]:
    # A guard may have been added to the run since that step.
    missing = [
      *_patterns.compile_all(options.get('allow_missing', ()), 'allow_missing'),
      *[
        re.escape(prefix) + '.*'
        for prefix in map(_leaves.prefix_of, _health.guards(live))
        if f'{prefix}offset' not in source.entries
      ],
    ]
    rules = _rules.Rules(**{**options, 'allow_missing': missing})
    return source, _restore.Restorer(tree, rules, group=group).from_source(
      source
    )

  highest = math.inf
  while True:
    step = group.lead(functools.partial(_newest_healthy, run, limits, highest))
    with _passing_over_damage():
      return _read.with_checkpoint(run.path, step, read, group)
    highest = step - 1


def _with_rollback_counted(
  live: _serialization.FlatTree, restored: _restore.Restored, undone: int
) -> Any:
  """Returns the restored tree, with each guard's new offset and count."""
  flat, values = _serialization.FlatTree(restored.state), {}
  for keys, guard in _health.guards(live).items():
    prefix = _leaves.prefix_of(keys)
    for path in restored.report.kept:
      if path.startswith(prefix):  # The step has no guard, so this starts anew.
        values[path] = jnp.zeros_like(live.entries[path].value)
    steps = _step_of(live, keys, undone)[1] - _step_of(flat, keys, 0)[1]
    # These two go on from the live guard, which has counted earlier rollbacks.
    values[f'{prefix}offset'] = guard.offset + steps
    values[f'{prefix}rollbacks'] = guard.rollbacks + 1
  return flat.rebuild(values)


def _without_left_out(
  live: _serialization.FlatTree, source: _source.Source
) -> _patterns.Patterns | None:
  """Returns a `select` pattern for saving a step again with the same leaves.

  It matches the leaves that the step has, and the guards. It is `None` if those
  are the whole tree.
  """
  guards = tuple(map(_leaves.prefix_of, _health.guards(live)))
  left_out = [
    re.escape(path)
    for path in live.entries
    if path not in source.entries and not path.startswith(guards)
  ]
  return f'(?!(?:{"|".join(left_out)})$).*' if left_out else None
