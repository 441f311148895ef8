"""Looks up what the target's optimizers declare about each slot, by path.

Finding a declaration means tracing the optimizer, so it is done lazily. A plain
resume never needs one.
"""

from collections.abc import Callable, Mapping
import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainstate import optimizers
from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate.checkpoints._core import _declared
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._mapping import _precision
from trainstate.optimizers import _slots

Names = _trees.Names


class StateSlots:
  """The slot declarations of the optimizer of one state in a target.

  Attributes:
    optimizer: The state's optimizer. A Flax state gets one made for it.
    prefix: What the paths of the state's leaves start with.
    paths: The path in the target of each slot, by its path in a declaration.
    param_paths: The same for each parameter.
    names: The inverse of `paths`.
  """

  def __init__(
    self,
    optimizer: optimizers.Optimizer,
    prefix: str,
    layout: Callable[[optimizers.Optimizer], Any],
  ):
    """Finds the paths. `layout` arranges an optimizer's leaves as stored."""
    self.optimizer, self.prefix = optimizer, prefix
    marked = jax.tree.map(lambda _: jax.ShapeDtypeStruct((), bool), optimizer)
    entries = _serialization.FlatTree(layout(marked)).entries
    by_id = {id(x.value): prefix + path for path, x in entries.items()}
    self.paths, self.param_paths = (
      {n: by_id[id(x)] for n, x in _trees.flatten(t).items() if id(x) in by_id}
      for t in (marked.state, marked.target)
    )
    # A plan sees the codes and the scales of an int8 slot as one leaf.
    for names, path in self.paths.items():
      self.paths[names] = path.removesuffix(_precision.CODES)
    self.names = {path: names for names, path in self.paths.items()}

  @functools.cached_property
  def starts(self) -> Mapping[Names, _slots.Start]:
    """Describes each slot's initial value; empty if tracing `init` fails."""
    with contextlib.suppress(Exception):
      return _slots.starts(self.optimizer.optimizer_def, self.optimizer.target)
    return {}

  @functools.cached_property
  def declared(self) -> Mapping[Names, _slots.Slot]:
    """Returns each slot's declaration; empty if tracing `init` fails."""
    if not self.starts:
      return {}
    return _slots.declare(self.optimizer.optimizer_def, self.optimizer.target)

  def takes_dtypes(self, path: str, stored: Any, own: _leaves.Leaf) -> bool:
    """Returns whether training can give a slot both of these dtypes."""
    rule, params = self.optimizer.optimizer_def, self.optimizer.target
    if not all(isinstance(x, np.dtype) for x in (stored, own.dtype)):
      return False  # A PRNG key.
    wanted = {stored} if own.kind == 'python' else {stored, own.dtype}
    missing = {(self.names[path], dtype) for dtype in wanted}
    floats = [x for x in wanted if jnp.issubdtype(x, jnp.floating)]
    for dtype in (*floats, None):
      found = _slots.dtypes(rule, params, dtype)
      if found is None:  # Keeping what is stored loses nothing.
        return len(floats) == len(wanted)
      missing -= found
      if not missing:
        return True
    return False


class TargetSlots:
  """The slot declarations of all the optimizers in a restore's target."""

  def __init__(self, flat: _serialization.FlatTree):
    self._flat = flat

  @functools.cached_property
  def states(self) -> list[StateSlots]:
    """Finds the optimizer of each of our states and Flax's in the target."""
    found = []
    for keys, node in self._flat.nodes.items():
      prefix, own = _leaves.prefix_of(keys), getattr(node, '_optimizer', node)
      if isinstance(own, optimizers.Optimizer):
        if isinstance(own.optimizer_def, optimizers.OptimizerDef):
          found.append(StateSlots(own, prefix, lambda x: x.state_dict()))
      elif _declared.is_flax_state(node) and hasattr(node.tx, 'update'):
        state = optimizers.OptimizerState(node.step, node.opt_state)
        rule = optimizers.OptaxWrapper(node.tx)
        own = optimizers.Optimizer(rule, state, node.params)
        found.append(StateSlots(own, prefix, _flax_layout))
    return found

  def find(self, path: str) -> tuple[StateSlots, Names] | None:
    """Returns the state that declares a slot, and the slot's path in it."""
    for state in self.states:
      if path in state.names and state.names[path] in state.starts:
        return state, state.names[path]
    return None

  def keeps_stored_dtype(
    self, path: str, stored: Any, own: _leaves.Leaf
  ) -> bool:
    """Returns whether a slot's dtypes differ only as training changed one."""
    found = self.find(path)
    return found is not None and found[0].takes_dtypes(path, stored, own)

  def is_kept_exact(self, path: str) -> bool:
    """Returns whether `low_precision` now keeps this slot in full precision.

    Earlier releases stored such slots rounded, so a restore casts them up.
    """
    if (found := self.find(path)) is None:
      return False
    state, names = found
    kinds = _slots.Kind.ACCUMULATOR, _slots.Kind.WEIGHTS
    is_copy = state.starts[names].reads_params
    return not is_copy and state.declared[names].kind in kinds


#: For a target without optimizers.
NONE = TargetSlots(_serialization.FlatTree({}))


def _flax_layout(optimizer: optimizers.Optimizer) -> dict[str, Any]:
  """Arranges an optimizer's leaves under the keys of Flax's `TrainState`."""
  return {
    'params': optimizer.target,
    'opt_state': optimizer.state.param_states,
    'step': optimizer.state.step,
  }
