"""What saves and restores both ask of live objects."""

from collections.abc import Mapping
from typing import Any

from trainstate.checkpoints._core import _errors


def check_iterator(iterator: Any) -> None:
  if not (hasattr(iterator, 'get_state') and hasattr(iterator, 'set_state')):
    raise _errors.CheckpointError(
      f'A {type(iterator).__name__} cannot be checkpointed: a data iterator '
      "needs `get_state` and `set_state`, as Grain's have. TensorFlow's "
      'iterators are not supported.'
    )


def optimizer_name(states: Mapping[Any, Any]) -> str | None:
  names = []
  for state in states.values():
    optimizer = getattr(state, '_optimizer', state)
    if name := getattr(getattr(optimizer, 'optimizer_def', None), 'name', None):
      names.append(str(name))
  return ', '.join(names) or None
