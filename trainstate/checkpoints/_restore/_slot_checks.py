"""Checks that restored slots are consistent with parameters and step counts."""

from collections.abc import Iterator, Mapping
import math
from typing import Any

import jax
import numpy as np

from trainstate._tree import _serialization
from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _live
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _evaluation
from trainstate.checkpoints._mapping import _plan
from trainstate.checkpoints._mapping import _precision
from trainstate.checkpoints._mapping import _target_slots
from trainstate.checkpoints._restore import _targets
from trainstate.optimizers import _slots

# T5X's restore configs have an `assignment_map`, but no `params_only`.
_NEW_OPTIMIZER = (
  'To start a new optimizer, map its state to None in `assignment_map`, as '
  "('state/.*', None) does, or give `restore` params_only=True."
)


def initialized_again(
  plan: _plan.Plan,
  target: _plan.Target,
  flat: _serialization.FlatTree,
  values: Mapping[str, Any],
) -> dict[str, Any]:
  """Computes the unread slots that `init_state` derives from the parameters.

  The target's own values of those come from the parameters that were replaced.
  The plan has already taken care of the slots that are plain copies.
  """
  kept = {p for p in plan.report.kept if target.leaves[p].role == _leaves.SLOT}
  result: dict[str, Any] = {}
  for state in target.slots.states if kept else ():
    paths = {
      names: path
      for names, path in state.paths.items()
      if path in kept and names in state.starts
      if state.starts[names].reads_params
      if state.starts[names].copy_of is None
    }
    if paths and not values.keys().isdisjoint(state.param_paths.values()):
      result.update(_initialized(state, paths, flat, values))
  return result


def _initialized(
  state: _target_slots.StateSlots,
  paths: Mapping[_trees.Names, str],
  flat: _serialization.FlatTree,
  values: Mapping[str, Any],
) -> dict[str, Any]:
  """Runs the optimizer's init on the restored parameters, for some slots."""

  def restored(names: _trees.Names, _: Any) -> Any:
    path = state.param_paths[names]
    return values.get(path, flat.entries[path].value)

  def init(params: Any) -> dict[str, Any]:
    slots = _trees.flatten(state.optimizer.optimizer_def.create(params).state)
    return {path: slots[names] for names, path in paths.items()}

  fresh = jax.jit(init)(_trees.map_with_names(restored, state.optimizer.target))
  old = {path: flat.entries[path].value for path in fresh}
  return {
    path: jax.device_put(
      _shardings.typed_like(x, old[path]), _targets.sharding_of(old[path])
    )
    for path, x in fresh.items()
    if x.shape == np.shape(old[path])  # Not so in a batch of states.
  }


def old_counts(
  source: _source.Source,
  plan: _plan.Plan,
  target: _plan.Target,
  values: Mapping[str, Any],
) -> Iterator[str]:
  """Yields a warning if zeroed moments are used with a restored step count."""

  def is_new(path: str | None) -> bool:
    feed = plan.feeds.get(path or '')
    if feed is None or path not in plan.report.transformed:
      return False
    stored = sum(math.prod(source.entries[p].shape) for p in feed.paths)
    return math.prod(feed.leaf.shape) > stored

  kept = {
    path.removesuffix(_precision.CODES)
    for path in plan.report.kept
    if target.leaves[path].role == _leaves.SLOT
  }
  if not plan.loads_slots or not (kept or plan.report.transformed):
    return
  found = []
  for state in target.slots.states:
    # A step is no optimizer's count if all the slots start afresh.
    own = [path for names, path in state.paths.items() if names != _slots.STEP]
    if values.keys().isdisjoint([*own, *(p + _precision.CODES for p in own)]):
      continue
    for names, slot in state.declared.items():
      param = state.param_paths.get(slot.parameter or ())
      if param and (state.paths.get(names) in kept or is_new(param)):
        counts = [values.get(state.paths.get(n, '')) for n in slot.corrected_by]
        if any(x is not None and _is_positive(x) for x in counts):
          found.append(param)
  if found:
    yield (
      f'{_first_of(found)} will train with new moments beside the old step '
      f'count in {source.path}. The optimizer no longer corrects for their '
      'start at zero, so their first steps can be several times too large. '
      f'Warm the learning rate up again. {_NEW_OPTIMIZER}'
    )


def training_weights(
  source: _source.Source, plan: _plan.Plan, target: _plan.Target
) -> Iterator[str]:
  """Yields a warning if a model gets schedule-free's non-evaluation weights."""
  if plan.loads_slots or source.is_evaluated:
    return
  slots = _evaluation.stored_slots(source)
  read = {path for feed in plan.feeds.values() for path in feed.paths}
  found = [y for y, (z, _) in slots.items() if y in read and z not in read]
  if found and not target.slots.states:
    yield (
      f'{source.path} holds {_first_of(found)} as a schedule-free optimizer '
      'trains them, and those are not the weights to evaluate. For these, '
      'restore the training state and call `for_inference()`, or restore the '
      'result of `convert` with params_only=True.'
    )


def _first_of(paths: list[str]) -> str:
  return _trees.listing((f'`{x}`' for x in dict.fromkeys(paths)), limit=1)


def _is_positive(count: Any) -> bool:
  if isinstance(count, jax.Array) and count.addressable_shards:
    count = count.addressable_data(0)
  return bool(np.any(np.asarray(count) > 0))


def other_optimizers(
  source: _source.Source, plan: _plan.Plan, flat: _serialization.FlatTree
) -> Iterator[str]:
  """Yields a warning for each state that gets another optimizer's slots."""
  if not (plan.loads_slots and source.optimizer):
    return
  # A checkpoint lists the names of its states' optimizers, in their order.
  stored = _split_names(source.optimizer)
  roots = [
    path.removesuffix('state/step')
    for path, leaf in source.entries.items()
    if leaf.role == _leaves.STEP and path.endswith('state/step')
  ]
  for keys, state in _live.states(flat).items():
    new, below = _live.optimizer_name({keys: state}), _leaves.prefix_of(keys)
    below += 'state/param_states'
    read = [x.paths[0] for p, x in plan.feeds.items() if p.startswith(below)]
    if not (new and read):
      continue
    candidates = stored
    if len(roots) == len(stored):
      candidates = [
        name
        for name, root in zip(stored, roots)
        if read[0].startswith(f'{root}state/')
      ]
    if candidates and new not in (*candidates, source.optimizer):
      yield (
        f'The slots in {source.path} were made by {" or ".join(candidates)}, '
        f'and are being loaded into {new}. {_NEW_OPTIMIZER}'
      )


def _split_names(text: str) -> list[str]:
  """Splits a list at the commas that are not inside a name's parentheses."""
  names: list[str] = []
  for part in text.split(', '):
    if names and names[-1].count('(') > names[-1].count(')'):
      names[-1] += f', {part}'
    else:
      names.append(part)
  return names
