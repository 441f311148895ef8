"""Tells a checkpoint's format, and opens it."""

from collections.abc import Callable, Mapping
import functools
import re
from typing import NamedTuple

from etils import epath

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import msgpack
from trainstate.checkpoints._formats import orbax
from trainstate.checkpoints._formats import safetensors
from trainstate.checkpoints._formats import unsupported
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _files

_STEP = re.compile(r'checkpoint_([0-9]+)')


class _Found(NamedTuple):
  """A checkpoint: the file that describes it, and how to open it."""

  index: epath.Path
  entry: _base.Entry
  open: Callable[[], _source.Source]


def step_number(name: str) -> int | None:
  """The step that a child of a run is named after, if any."""
  if match := _STEP.fullmatch(name):
    return int(match[1])
  # Orbax's own manager names a step by its bare number.
  return int(name) if name.isascii() and name.isdigit() else None


def _open_file(file: epath.Path) -> _source.Source:
  with file.open('rb') as stream:
    start: bytes = stream.read(64)  # type: ignore[assignment]
  unsupported.check_file(file, start)
  if safetensors.looks_like(file, start):
    return safetensors.SafetensorsSource(file)
  return msgpack.MsgpackSource(file)


def _find(path: epath.Path, entry: _base.Entry | None) -> _Found | None:
  """The checkpoint at `path`, if it is one and not a run or nothing."""
  if entry is None:
    return None
  if not entry.is_folder and path.name != manifest.FILE:
    return _Found(path, entry, functools.partial(_open_file, path))
  folder = step_folder.StepFolder(path if entry.is_folder else path.parent)
  path, names = folder.path, folder.entries
  if folder.is_ours:
    return _Found(path / manifest.FILE, names[manifest.FILE], folder.open)
  if step_folder.DATA.fullmatch(path.name) and not _files.is_file(
    path.parent / manifest.FILE
  ):
    return None  # The remains of a save that did not finish.
  if 'checkpoint' in names and not names['checkpoint'].is_folder:
    return _contained(path / 'checkpoint', names['checkpoint'])
  if '_METADATA' in names:
    opener = functools.partial(orbax.OrbaxSource, path)
    return _Found(path / '_METADATA', names['_METADATA'], opener)
  items = [x for x in names if names[x].is_folder and _is_orbax_item(path / x)]
  items = [name for name in ('state', 'default') if name in items][:1] or items
  for suffix in (safetensors.INDEX_SUFFIX, '.safetensors', '.msgpack'):
    items = items or [name for name in names if name.endswith(suffix)]
  return (
    _contained(path / items[0], names[items[0]]) if len(items) == 1 else None
  )


def _contained(child: epath.Path, entry: _base.Entry) -> _Found | None:
  found = _find(child, entry)
  if found is None:
    return None

  def open_child() -> _source.Source:
    _files.check_link(child, child.parent)
    source = found.open()
    if child.name == 'checkpoint' or entry.is_folder:
      source.path = child.parent
    return source

  return found._replace(open=open_child)


def _is_orbax_item(path: epath.Path) -> bool:
  name = path.name
  if (
    'tmp' in name
    or step_folder.DATA.fullmatch(name)
    or step_number(name) is not None
  ):
    return False
  return _files.is_file(path / '_METADATA') or _files.is_file(
    path / 'checkpoint'
  )


def is_checkpoint(path: epath.Path, entry: _base.Entry | None) -> bool:
  return _find(path, entry) is not None


def open_one(path: epath.Path) -> _source.Source:
  """Opens a step folder or a file."""
  with _errors.translated('read', path):
    found = _find(path, _files.stat(path))
    if found is None:
      raise unsupported.explain(path)
    watched = {found.index: found.entry.version}
    try:
      source = found.open()
    except Exception:
      _confirm(path, watched)
      raise
  source.watched.update(watched)
  source.concurrency = _storage.of(path).concurrency
  step = step_number(source.path.name)
  if step is not None and (
    source.step is None or _STEP.match(source.path.name)
  ):
    source.step = step
  return source


def confirm(source: _source.Source) -> None:
  """Raises `ChangedError` if what was opened is no longer what lies there.

  What was read before this returns is all of one version. Damage that was found
  before it returns is real, and not the trace of a step being pruned.
  """
  with _errors.translated('read', source.path):
    _confirm(source.path, source.watched)


def _confirm(path: epath.Path, watched: Mapping[epath.Path, str]) -> None:
  entries = _threads.map(_files.stat, watched, _storage.of(path).concurrency)
  for entry, version in zip(entries, watched.values()):
    if entry is None or entry.version != version:
      how = 'pruned' if entry is None else 'replaced'
      raise _errors.ChangedError(
        f'{path} was {how} while it was being read. Read it again, or another '
        'step.'
      )


def is_damaged(path: epath.Path) -> bool:
  """Reads all of a checkpoint to find out."""
  try:
    source = open_one(path)
    arrays = [name for name, leaf in source.entries.items() if leaf.is_array]
    _threads.map(source.check, arrays, min(source.concurrency, 8))
  except _errors.DamagedError:
    return True
  return False
