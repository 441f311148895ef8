"""Applies T5X's `state_transformation_fns`, and casts parameters."""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
from typing import Any, Protocol

import jax
import numpy as np

from trainstate import state_utils
from trainstate._tree import _trees
from trainstate._tree import _types
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._mapping import _rules


class SaveStateTransformationFn(Protocol):
  """A function that changes a state dict before it is saved."""

  def __call__(
    self, state_dict: _types.PyTree, parameter_infos: _types.PyTree
  ) -> tuple[_types.PyTree, _types.PyTree]:
    """Changes what is saved.

    Args:
      state_dict: The state's dict.
      parameter_infos: A tree like it, with each leaf's `name` and `shape`.

    Returns:
      Both, changed alike.
    """


class RestoreStateTransformationFn(Protocol):
  """A function that fits a checkpoint's state dict to the target's."""

  def __call__(
    self,
    state_dict: _types.PyTree,
    target_state_dict: _types.PyTree,
    *,
    is_resuming: bool = False,
  ) -> _types.PyTree:
    """Changes what is restored.

    Args:
      state_dict: The checkpoint's state dict, on the host.
      target_state_dict: The dict of the abstract state that it should fit.
      is_resuming: A trainer binds this to true for the run's own checkpoints.

    Returns:
      The changed `state_dict`.
    """


SaveFns = Sequence[SaveStateTransformationFn]
RestoreFns = Sequence[RestoreStateTransformationFn]


class ApplyAssignmentMap:
  """Applies a config's `assignment_map`, as a state transformation function."""

  def __init__(self, pairs: _rules.AssignmentMap):
    self.pairs = pairs

  def __call__(
    self, state_dict: Any, target_state_dict: Any, *, is_resuming: bool = False
  ) -> Any:
    return state_utils.apply_assignment_map(
      state_dict, target_state_dict, self.pairs, is_resuming=is_resuming
    )

  def __eq__(self, other: object) -> bool:
    return isinstance(other, ApplyAssignmentMap) and self.has_pairs(other.pairs)

  def has_pairs(self, pairs: _rules.AssignmentMap | None) -> bool:
    own = [tuple(pair) for pair in self.pairs]
    return pairs is not None and [tuple(pair) for pair in pairs] == own

  def __repr__(self) -> str:
    return f'ApplyAssignmentMap({self.pairs!r})'


def drop_unused(
  state_dict: Any, target_state_dict: Any, *, is_resuming: bool = False
) -> Any:
  """Drops the stored leaves that the target lacks, for `strict=False`."""
  return state_utils.intersect_state(state_dict, target_state_dict)


def _unbound(function: Any) -> tuple[Any, dict[str, Any]]:
  """Unwraps a `functools.partial` into its function and its keywords."""
  if isinstance(function, functools.partial) and not function.args:
    inner, keywords = _unbound(function.func)
    return inner, {**keywords, **function.keywords}
  return function, {}


def without_redundant_maps(
  functions: RestoreFns, assignment_map: _rules.AssignmentMap | None = None
) -> list[Any]:
  """Returns the functions without the assignment maps that must not run.

  A map must not run when a run resumes from its own checkpoint, nor a second
  time if the caller has passed it in two ways.

  Args:
    functions: What the caller passed.
    assignment_map: A map that the caller passed beside them.
  """
  unbound = [_unbound(function) for function in functions]
  applied = [assignment_map or None] + [
    keywords.get('assignment_map')
    for inner, keywords in unbound
    if inner is state_utils.apply_assignment_map
  ]
  result: list[Any] = []
  for function, (inner, keywords) in zip(functions, unbound):
    if not isinstance(inner, ApplyAssignmentMap):
      result.append(function)
    elif not (
      keywords.get('is_resuming') or any(map(inner.has_pairs, applied))
    ):
      result.append(inner)
      applied.append(inner.pairs)
  return result


def as_rules(
  functions: Sequence[Any], options: Mapping[str, Any]
) -> dict[str, Any] | None:
  """Converts the functions to options of `restore`, if they all have one.

  With options, slots follow their parameters, and each host reads only its own
  shards. Returns `None` if any function has to be called.
  """
  rest, options = list(functions), dict(options)
  if rest and rest[-1] is drop_unused:
    options['allow_unused'] = '.*'
    rest.pop()
  first = rest[0] if rest and not options.get('assignment_map') else None
  if isinstance(first, ApplyAssignmentMap):
    options['assignment_map'] = rest.pop(0).pairs
  return None if rest else options


def cast_floats(params: _types.PyTree, dtype: Any) -> _types.PyTree:
  """Casts the float arrays of a tree, which may be abstract or lazy."""

  def cast(x: Any) -> Any:
    if dtype is None or not (_trees.is_array(x) and _leaves.is_float(x.dtype)):
      return x
    if isinstance(x, jax.ShapeDtypeStruct):
      return x.update(dtype=np.dtype(dtype))
    return x.astype(dtype)

  return jax.tree.map(cast, params)


@dataclasses.dataclass(frozen=True)
class ParameterInfo:
  """Describes one leaf to a `SaveStateTransformationFn`."""

  name: str
  shape: tuple[int, ...]
  ts_spec: Any = None
  local_chunk_info: Any = None
  axes: Any = None


def tree_to_save(state: Any, dtype: Any, functions: SaveFns) -> _types.PyTree:
  """Returns the tree to save, after the cast and the functions."""
  if dtype is not None:
    state = state.replace_params(cast_floats(state.params, dtype))
  if not functions:
    return state
  tree = state.state_dict()
  infos = _trees.map_with_names(
    lambda names, x: ParameterInfo('/'.join(names), _trees.shape_of(x)), tree
  )
  for function in functions:
    tree, infos = function(tree, infos)
  return tree
