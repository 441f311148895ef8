"""Computes the evaluation weights of schedule-free optimizers.

Such an optimizer trains at one point, which is the state's parameters, and is
evaluated at another, which takes its slots to compute.
"""

import numpy as np
import optax

from trainstate._tree import _serialization
from trainstate._tree._types import PyTree
from trainstate.checkpoints._core import _declared
from trainstate.checkpoints._core import _guess
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _roles
from trainstate.optimizers import _optax_states


def of_tree(tree: PyTree) -> PyTree:
  """Returns `tree` with the evaluation weights in each schedule-free state."""
  flat, values = _serialization.FlatTree(tree), {}
  for keys, node in flat.nodes.items():
    if _declared.is_flax_state(node) and _is_schedule_free(node.opt_state):
      params = _optax_states.evaluation_params(node.params, node.opt_state)
      new = node.replace(params=params)
    elif hasattr(node, 'for_inference') and hasattr(node, '_optimizer'):
      if not _is_schedule_free(node.param_states):
        continue
      new = node.replace_params(node.for_inference().params)
    else:
      continue
    for path, entry in _serialization.FlatTree(new).entries.items():
      values[_leaves.prefix_of(keys) + path] = entry.value
  return flat.rebuild(values) if values else tree


def _is_schedule_free(slots: PyTree) -> bool:
  return bool(_optax_states.find(slots, optax.contrib.ScheduleFreeState))


def stored_slots(source: _source.Source) -> dict[str, tuple[str, str]]:
  """Maps each schedule-free parameter to the stored paths of `z` and `b1`."""
  nodes = _guess.schedule_free_states(source.entries)
  if not nodes:
    return {}
  roles, found = _roles.Roles(source.entries), {}
  for node in nodes:
    for path, z in source.entries.items():
      param = (
        roles.owner(path) if _leaves.is_under(path, f'{node}/z/') else None
      )
      if param in source.entries and source.entries[param].shape == z.shape:
        found[param] = path, f'{node}/b1'
  return found


def of_source(source: _source.Source) -> _source.Source:
  """Returns a checkpoint with the evaluation weights as its parameters."""
  slots = stored_slots(source)
  return Evaluated(source, slots) if slots else source


class Evaluated(_source.Source):
  """A checkpoint that computes the evaluation weights as they are read."""

  is_evaluated = True

  def __init__(self, source: _source.Source, slots: dict[str, tuple[str, str]]):
    super().__init__(source.path)
    for name in vars(self):
      setattr(self, name, getattr(source, name))
    self.format, self._source, self._slots = source.format, source, slots
    self.reads_parts = source.reads_parts

  def cost(self, path: str, region: _regions.Region) -> int:
    return self._source.cost(path, region)

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    y = self._source.read(path, region)
    if path not in self._slots:
      return y
    z, b1 = self._slots[path]
    rank = len(self.entries[b1].shape)  # It is not 0 in a batch of states.
    return _optax_states.evaluation_point(
      y, self._source.read(z, region), self._source.read(b1, region[:rank])
    )
