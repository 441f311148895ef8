"""Takes a run back to a healthy step, so that a crash may come at any time.

The healthy step is first saved again, with the new data offset. The later steps
are then deleted, the newest last. Until that one is gone a resume starts from
it, as if no rollback had begun. Afterwards it starts from the healthy step,
with the new offset. So a resume never finds the old step with the old offset.
"""

from collections.abc import Mapping
import dataclasses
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
    now = group.run(lambda: _step_of(live, ()), lambda steps: steps[0])
    streak = group.run(lambda: _health.longest_streak(live), max)
    if now is None:
      now = group.lead(lambda: _steps.latest(run.path, _steps.Run) or 0)
    source, restored = _restore_healthy(
      run, live, tree, now - streak - int(margin), options, group
    )
    step = _saver.as_step(restored.step)
    if source.iterators and iterator is None:
      raise _errors.CheckpointError(
        f'Cannot roll back to {source.path}: it holds a data position, from '
        'which a resumed run would read the bad batches again. Pass the '
        'iterator as `iterator`, so that its present position is stored.'
      )
    state = _with_rollback_counted(live, restored, now - step)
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
  logging.info('Rolled %s back from step %d to %d.', run.path, now, step)
  return dataclasses.replace(restored, state=state)


def _step_of(flat: _serialization.FlatTree, keys: _leaves.Keys) -> int | None:
  """Returns the step of the state that holds `keys`, or else of the first."""
  states = _live.states(flat)
  above = [keys[:n] for n in range(len(keys)) if keys[:n] in states]
  for where in [*reversed(above), *sorted(states, key=len)]:
    if (step := getattr(states[where], 'step', None)) is not None:
      return _health.local_max(step)
  return None


def _restore_healthy(
  run: _run_folder.RunFolder,
  live: _serialization.FlatTree,
  tree: Any,
  limit: int,
  options: Mapping[str, Any],
  group: _hosts.Group,
) -> tuple[_source.Source, _restore.Restored]:
  """Restores the newest healthy step up to `limit` that is intact."""

  def read(source: _source.Source) -> tuple[_source.Source, _restore.Restored]:
    # A guard may have been added to the run since that step.
    missing = options.get('allow_missing', ())
    missing = [
      *([missing] if isinstance(missing, str | re.Pattern) else missing),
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

  def choose() -> int:
    run.claim()
    if (step := run.last_healthy(limit)) is not None:
      return step
    error = _errors.CheckpointError(
      f'Cannot roll back: {run.path} has no healthy step up to step {limit}.'
    )
    if (last := run.last_healthy()) is None:
      raise error
    advice = f'To go back to step {last}, give a smaller `margin`.'
    raise _errors.with_advice(error, {'margin': advice})

  while True:
    step = group.lead(choose)
    try:
      return _read.with_checkpoint(run.path, step, read, group)
    except _errors.DamagedError as error:
      warnings.warn(f'Passing over a damaged step. {error}', stacklevel=4)
      limit = step - 1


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
    now, then = _step_of(live, keys), _step_of(flat, keys)
    steps = undone if now is None or then is None else now - then
    # These two go on from the live guard, which has counted earlier rollbacks.
    values[f'{prefix}offset'] = guard.offset + steps
    values[f'{prefix}rollbacks'] = guard.rollbacks + 1
  return flat.rebuild(values)


def _without_left_out(
  live: _serialization.FlatTree, source: _source.Source
) -> _patterns.Patterns | None:
  """Returns a `select` for the guards and for what the step holds already."""
  guards = tuple(map(_leaves.prefix_of, _health.guards(live)))
  left_out = [
    re.escape(path)
    for path in live.entries
    if path not in source.entries and not path.startswith(guards)
  ]
  return f'(?!(?:{"|".join(left_out)})$).*' if left_out else None
