"""Stores the positions of data iterators, and sets them again."""

import base64
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats.native import records

_NAMES_ADVICE = (
  'Pass `iterator` as it was passed to `save`, or only some of its names.'
)
_PROCESSES_ADVICE = (
  'Restore without `iterator`, and set it from the step; or save a position '
  'that is the same on every process.'
)


class DataIterator(Protocol):
  """An iterator that can tell its position and go back to it, like Grain's."""

  def get_state(self) -> Any: ...

  def set_state(self, state: Any, /) -> None: ...


#: One data iterator, or several by name.
Iterators = DataIterator | Mapping[str, DataIterator]


def _is_iterator(x: object) -> bool:
  return hasattr(x, 'get_state') and hasattr(x, 'set_state')


def named(iterators: Any) -> dict[str | None, DataIterator]:
  """The iterators by name, which is `None` for a single one."""
  if iterators is None:
    return {}
  several = isinstance(iterators, Mapping) and not _is_iterator(iterators)
  result: Any = dict(iterators) if several else {None: iterators}
  for name, iterator in result.items():
    if several and not isinstance(name, str):
      raise _errors.CheckpointError(
        f'The name of a data iterator has to be a string, and {name!r} is not.'
      )
    if not _is_iterator(iterator):
      raise _errors.CheckpointError(
        f'A {type(iterator).__name__} cannot be checkpointed: a data iterator '
        "needs `get_state` and `set_state`, as Grain's have. TensorFlow's "
        'iterators are not supported.'
      )
  return result


def encode(iterators: Iterators | None) -> str | dict[str, str] | None:
  """This process's entry in the manifest."""
  encoded: Any = {
    name: base64.b64encode(records.encode(iterator.get_state())).decode()
    for name, iterator in named(iterators).items()
  }
  return encoded.get(None, encoded or None)


def prepare(
  source: _source.Source, iterators: Iterators | None
) -> Callable[[], None]:
  """Finds each iterator's position, and gives a function that sets them all."""
  stored: list[Any] = [
    x if isinstance(x, dict) else {None: x} for x in source.iterators
  ]
  count, positions = jax.process_count(), []
  for name, iterator in named(iterators).items():
    if stored and name not in stored[0]:
      have = 'one without a name' if None in stored[0] else sorted(stored[0])
      want = 'a single iterator' if name is None else f'the iterator {name!r}'
      raise _errors.with_advice(
        _errors.CheckpointError(
          f'{source.path} has no data position for {want}. It has {have}.'
        ),
        {'iterator names': _NAMES_ADVICE},
      )
    with _errors.parsing(source.path):
      each = [entry[name] for entry in stored]
      if len(each) != count and len(set(each)) != 1:
        raise _errors.with_advice(
          _errors.CheckpointError(
            f'{source.path} has data positions for {len(each)} processes, and '
            f'this job has {count}.'
          ),
          {'iterator': _PROCESSES_ADVICE},
        )
      data = base64.b64decode(each[jax.process_index() % len(each)])
    positions.append((iterator, records.decode(data, source.path)))

  def set_all() -> None:
    for iterator, position in positions:
      iterator.set_state(position)

  return set_all
