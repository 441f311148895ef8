"""State dicts addressed by `/`-joined paths."""

from collections.abc import Mapping, Sequence
import re
from typing import Any

from flax import traverse_util

__all__ = [
  'apply_assignment_map',
  'flatten_state_dict',
  'get_name_tree',
  'intersect_state',
  'merge_state',
  'tensorstore_leaf',
]

StateDict = Mapping[str, Any]
_Flat = dict[tuple[Any, ...], Any]


def tensorstore_leaf(_: object, value: object) -> bool:
  """Tells a TensorStore spec from a subtree, as `is_leaf` for `flatten_dict`.

  Args:
    _: The path, which is ignored.
    value: A node of a state dict.

  Returns:
    Whether it is a spec.
  """
  keys = {'driver', 'kvstore', 'metadata'}
  return isinstance(value, Mapping) and keys <= set(value)


def _flatten(state_dict: Any, keep_empty_nodes: bool = True) -> _Flat:
  return traverse_util.flatten_dict(
    state_dict, keep_empty_nodes=keep_empty_nodes, is_leaf=tensorstore_leaf
  )


def _join(keys: tuple[Any, ...]) -> str:
  return '/'.join(map(str, keys))


def _unflatten(flat: _Flat) -> dict[str, Any]:
  """Builds nested dicts, and drops an empty node if it now has children."""
  parents = {keys[:end] for keys in flat for end in range(len(keys))}
  return traverse_util.unflatten_dict(
    {
      keys: value
      for keys, value in flat.items()
      if value is not traverse_util.empty_node or keys not in parents
    }
  )


def flatten_state_dict(
  state_dict: StateDict, keep_empty_nodes: bool = False
) -> dict[str, Any]:
  """Flattens a state dict to one level.

  Args:
    state_dict: Nested dicts. A TensorStore spec counts as a leaf.
    keep_empty_nodes: Whether empty dicts get an entry too.

  Returns:
    The leaves, by `/`-joined path.

  Examples:
    >>> from trainstate import state_utils
    >>> state_utils.flatten_state_dict({'target': {'w': 1}})
    {'target/w': 1}
  """
  flat = _flatten(state_dict, keep_empty_nodes)
  return {_join(keys): value for keys, value in flat.items()}


def flatten_dict_string_keys(x: StateDict) -> dict[str, Any]:
  """Flattens nested dicts to one level.

  Args:
    x: The dicts.

  Returns:
    The leaves, by `/`-joined path.
  """
  return {_join(k): v for k, v in traverse_util.flatten_dict(x).items()}


def get_name_tree(
  state_dict: StateDict, keep_empty_nodes: bool = False
) -> dict[str, Any]:
  """Replaces each leaf of a state dict by its path.

  Args:
    state_dict: Nested dicts.
    keep_empty_nodes: Whether empty dicts get an entry too.

  Returns:
    The same dicts, with `/`-joined paths as leaves.
  """
  flat = _flatten(state_dict, keep_empty_nodes)
  return traverse_util.unflatten_dict({keys: _join(keys) for keys in flat})


def intersect_state(
  state_dict: StateDict, intersect_state_dict: StateDict
) -> dict[str, Any]:
  """Limits a state dict to the paths of another.

  Args:
    state_dict: The values.
    intersect_state_dict: The paths to keep.

  Returns:
    The leaves of `state_dict` whose paths are in both.
  """
  wanted = _flatten(intersect_state_dict)
  flat = _flatten(state_dict)
  return _unflatten({k: v for k, v in flat.items() if k in wanted})


def merge_state(
  state_dict: StateDict, from_scratch_state: StateDict, overwrite: bool = False
) -> dict[str, Any]:
  """Fills the gaps in a state dict from another.

  Args:
    state_dict: The values.
    from_scratch_state: Values for the paths that it lacks.
    overwrite: Whether `from_scratch_state` wins where both have a path.

  Returns:
    A state dict with the paths of both.

  Examples:
    >>> from trainstate import state_utils
    >>> state_utils.merge_state({'a': 1}, {'a': 0, 'b': 0})
    {'a': 1, 'b': 0}
  """
  first, second = _flatten(state_dict), _flatten(from_scratch_state)
  return _unflatten({**first, **second} if overwrite else {**second, **first})


def apply_assignment_map(
  ckpt_optimizer_state: StateDict,
  optimizer_state: StateDict,
  assignment_map: Sequence[tuple[str, str | None]],
  require_all_rules_match: bool = True,
  *,
  is_resuming: bool = False,
) -> StateDict:
  """Moves a checkpoint's leaves to the paths where a new state expects them.

  Args:
    ckpt_optimizer_state: The checkpoint's state dict.
    optimizer_state: The new state's dict.
    assignment_map: `(regex, template)` pairs. The first regex that matches a
      whole path of the new state gives its source. `None` drops the path.
    require_all_rules_match: Whether a pair that is never used is an error.
    is_resuming: If true, the checkpoint is returned as it is.

  Returns:
    The checkpoint's dict, with the sources that were used moved.

  Raises:
    ValueError: If a source is not in the checkpoint, or a pair is never used.
  """
  if is_resuming:
    return ckpt_optimizer_state
  stored = _flatten(ckpt_optimizer_state)
  keys_of = {_join(keys): keys for keys in stored}
  moved, gone = {}, set()
  unused = {getattr(rule, 'pattern', rule) for rule, _ in assignment_map}
  for keys in _flatten(optimizer_state):
    for pattern, template in assignment_map:
      if not (match := re.fullmatch(pattern, _join(keys))):
        continue
      unused.discard(match.re.pattern)
      if template is None:
        gone.add(keys)
        break
      source = match.expand(template)
      if source not in keys_of:
        raise ValueError(
          f"Parameter '{source}' does not exist in restore checkpoint. It is "
          f"the source that `assignment_map` gives for '{match.string}'."
        )
      moved[keys] = stored[keys_of[source]]
      gone.add(keys_of[source])
      break
  if unused and require_all_rules_match:
    raise ValueError(f'Unused patterns in `assignment_map`: {unused}')
  rest = {keys: value for keys, value in stored.items() if keys not in gone}
  return _unflatten({**rest, **moved})
