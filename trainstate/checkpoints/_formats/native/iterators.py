"""Stores the positions of data iterators, and sets them again."""

import base64
from collections.abc import Callable, Mapping
import functools
from typing import Any, Protocol

from etils import epath
import jax

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats.native import iterator_files
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import records
from trainstate.checkpoints._storage import _hosts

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


class FileIterator(Protocol):
  """An iterator that keeps its position in files, like CLU's."""

  def save(self, filename: epath.Path, /) -> Any: ...

  def restore(self, filename: epath.Path, /) -> Any: ...


#: One data iterator, or several by name.
Iterators = (
  DataIterator | FileIterator | Mapping[str, DataIterator | FileIterator]
)


def has_state(x: object) -> bool:
  return hasattr(x, 'get_state') and hasattr(x, 'set_state')


def has_files(x: object) -> bool:
  return hasattr(x, 'save') and hasattr(x, 'restore')


def _is_iterator(x: object) -> bool:
  return has_state(x) or has_files(x)


def named(iterators: Any) -> dict[str | None, Any]:
  """Checks the `iterator` argument, and returns the iterators by name.

  A single iterator has the name `None`.
  """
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
        "needs `get_state` and `set_state`, as Grain's have, or `save` and "
        "`restore`, as CLU's have. Wrap a dataset of TensorFlow's in "
        '`clu.data.TfDatasetIterator`.'
      )
  return result


def encode(iterators: Iterators | None) -> tuple[Any, dict[str, bytes]]:
  """Returns this process's entry in the manifest, and the files it lists."""
  entry: dict[str | None, Any] = {}
  files: dict[str, bytes] = {}
  for name, iterator in named(iterators).items():
    if has_state(iterator):
      position = records.encode(iterator.get_state())
      entry[name] = base64.b64encode(position).decode()
      continue
    entry[name] = []
    with _errors.translated('save', f'a {type(iterator).__name__}'):
      contents = iterator_files.capture(iterator)
    for own_name, content in contents.items():
      file = f'iterator.{jax.process_index()}.{len(files)}'
      files[file] = content
      entry[name].append(iterator_files.record(own_name, file, content))
  return entry.get(None, entry or None), files


def prepare(
  source: _source.Source, iterators: Iterators | None, group: _hosts.Group
) -> Callable[[], None]:
  """Reads each iterator's position, and returns a function that sets them."""

  def read() -> list[Callable[[], object]]:
    return [_setter(source, *pair) for pair in named(iterators).items()]

  # If one host's file is damaged, all have to go on to the same earlier step.
  any_files = any(iterator_files.listed(source.iterators))
  setters = group.each(read) if any_files else read()

  def set_all() -> None:
    for setter in setters:
      setter()

  return set_all


def _setter(
  source: _source.Source, name: str | None, iterator: Any
) -> Callable[[], object]:
  """Reads one iterator's position, and returns a function that sets it."""
  position = _own_position(source, name)
  in_files = isinstance(position, list)
  if not (has_files if in_files else has_state)(iterator):
    method = 'restore' if in_files else 'set_state'
    raise _errors.CheckpointError(
      f'The data position in {source.path} is for an iterator with `{method}`, '
      f'which a {type(iterator).__name__} lacks. Pass the kind that saved it.'
    )
  if in_files:
    contents = {x['name']: iterator_files.read(source, x) for x in position}
    return functools.partial(iterator_files.replay, iterator, contents)
  with _errors.parsing(source.path):
    data = base64.b64decode(position)
  return functools.partial(
    iterator.set_state, records.decode(data, source.path)
  )


def _own_position(source: _source.Source, name: str | None) -> Any:
  """Returns the manifest's entry for this process's iterator of that name."""
  stored = [manifest.positions_by_name(x) for x in source.iterators]
  if stored and name not in stored[0]:
    have = 'one without a name' if None in stored[0] else sorted(stored[0])
    want = 'a single iterator' if name is None else f'the iterator {name!r}'
    error = _errors.CheckpointError(
      f'{source.path} has no data position for {want}. It has {have}.'
    )
    raise _errors.with_advice(error, {'iterator names': _NAMES_ADVICE})
  count = jax.process_count()
  with _errors.parsing(source.path):
    each = [entry[name] for entry in stored]
    if len(each) != count and len(set(map(_content, each))) != 1:
      error = _errors.CheckpointError(
        f'{source.path} has data positions for {len(each)} processes, and '
        f'this job has {count}.'
      )
      raise _errors.with_advice(error, {'iterator': _PROCESSES_ADVICE})
  return each[jax.process_index() % len(each)]


def _content(position: Any) -> object:
  """Returns a value that is equal for equal positions of any two processes."""
  if isinstance(position, list):
    return tuple((each['name'], each['checksum']) for each in position)
  return position
