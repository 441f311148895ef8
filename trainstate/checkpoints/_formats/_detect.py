"""Detects a checkpoint's format, and opens it."""

from collections.abc import Callable, Mapping
import functools
import re
from typing import NamedTuple, cast
import warnings

from etils import epath

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import _names
from trainstate.checkpoints._formats import _versions
from trainstate.checkpoints._formats import _weights
from trainstate.checkpoints._formats import flat_file
from trainstate.checkpoints._formats import msgpack
from trainstate.checkpoints._formats import npz
from trainstate.checkpoints._formats import safetensors
from trainstate.checkpoints._formats import unsupported
from trainstate.checkpoints._formats.native import iterator_files
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._formats.orbax import reader as orbax
from trainstate.checkpoints._formats.orbax import tree as orbax_tree
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _files

_STEP = re.compile(r'checkpoint_([0-9]+)')
# The index of T5X's and of early Orbax's checkpoints.
_INDEX = 'checkpoint'

_Listing = Mapping[str, _base.Entry]

confirm = _versions.confirm


class _Found(NamedTuple):
  """A detected checkpoint: its index files' versions, and how to open it."""

  watched: dict[epath.Path, str]
  open: Callable[[], _source.Source]


def step_number(name: str) -> int | None:
  """Returns the step in a name such as `checkpoint_7` or `7`, or `None`."""
  if match := _STEP.fullmatch(name):
    return int(match[1])
  # Orbax's own manager names a step by its bare number.
  return int(name) if name.isascii() and name.isdigit() else None


def _open_file(
  path: epath.Path, entry: _base.Entry, siblings: _Listing | None
) -> _source.Source:
  """Opens a single file with the reader that its content or name calls for."""
  file = flat_file.File.open(path, entry)
  unsupported.check_file(path, file.head)
  if npz.looks_like(file):
    return npz.NpzSource(file)
  if safetensors.looks_like(file):
    return safetensors.SafetensorsSource(file)
  source = msgpack.MsgpackSource(file)
  if not source.placeholders and path.name != _INDEX:
    return source
  siblings = _files.children(path.parent) if siblings is None else siblings
  if source.placeholders or orbax_tree.FILE in siblings:
    return orbax.OrbaxSource(path.parent, siblings, source)
  return source


def _find(
  path: epath.Path, entry: _base.Entry | None, siblings: _Listing | None = None
) -> _Found | None:
  """Detects the checkpoint at `path`. Returns `None` if there is none."""
  if entry is None:
    return None
  if not entry.is_folder and path.name != manifest.FILE:
    opener = functools.partial(_open_file, path, entry, siblings)
    return _Found({path: entry.version}, opener)
  folder = step_folder.StepFolder(path if entry.is_folder else path.parent)
  path, names = folder.path, folder.entries
  if folder.is_ours:
    return _Found({path / manifest.FILE: folder.version}, folder.open)
  if step_folder.DATA.fullmatch(path.name) and not _files.is_file(
    path.parent / manifest.FILE
  ):
    return None  # The remains of a save that did not finish.
  if orbax.is_unfinished(path, names):
    return None
  if _INDEX in names and not names[_INDEX].is_folder:
    return _contained(path, _INDEX, names)
  if orbax_tree.FILE in names:
    watched = {path / orbax_tree.FILE: names[orbax_tree.FILE].version}
    return _Found(watched, functools.partial(orbax.OrbaxSource, path, names))
  if items := _orbax_items(path, names):
    return _find_items(path, items, names)
  for suffix in (safetensors.INDEX_SUFFIX, '.safetensors', '.msgpack'):
    if files := [name for name in names if name.endswith(suffix)]:
      return _contained(path, files[0], names) if len(files) == 1 else None
  return None


def _contained(folder: epath.Path, name: str, names: _Listing) -> _Found | None:
  """Detects the checkpoint in the file or subfolder `name` of `folder`."""
  found = _find(folder / name, names[name], names)
  if found is None:
    return None

  def open_child() -> _source.Source:
    _files.check_link(folder / name, folder)
    source = found.open()
    if name == _INDEX or names[name].is_folder:
      source.path = folder
    return source

  return found._replace(open=open_child)


def _item_folders(names: _Listing) -> list[str]:
  """Returns the subfolders that could be items of an Orbax step."""
  return [
    name
    for name, entry in names.items()
    if entry.is_folder
    and not _names.is_unfinished(name)
    and step_number(name) is None
  ]


def _orbax_items(folder: epath.Path, names: _Listing) -> list[str]:
  """Returns the names of the subfolders that hold an Orbax tree."""
  candidates = _item_folders(names)
  indexes = [
    folder / name / index
    for name in candidates
    for index in (orbax_tree.FILE, _INDEX)
  ]
  found = _threads.map(_files.is_file, indexes, _storage.of(folder).concurrency)
  return list(dict.fromkeys(x.parent.name for x, y in zip(indexes, found) if y))


def _is_early_step(folder: epath.Path, items: list[str]) -> bool:
  """Returns whether a folder is an unmarked step that an old Orbax wrote."""
  found = _names.numbered(folder.name)
  if found is None or found.prefix[-1:] not in ('', '_'):
    return False
  # An experiment may have such a name, and hold steps or separate saves.
  return step_number(folder.name) is not None or not (
    all(map(_names.numbered, items))
    or _files.is_file(folder / items[0] / orbax.STEP_FILE)
  )


def _find_items(
  folder: epath.Path, items: list[str], names: _Listing
) -> _Found | None:
  """Detects an Orbax step's `state` or `default` item, or else all items."""
  is_step = orbax.STEP_FILE in names or _is_early_step(folder, items)
  taken = [name for name in ('state', 'default') if name in items][:1] or items
  if len(taken) > 1 and not is_step:
    return None
  found = {x: each for x in taken if (each := _contained(folder, x, names))}
  if len(found) < len(taken):
    return None
  # Orbax's manager adds `metrics` by itself.
  others = set(_item_folders(names) if is_step else items) - {*taken, 'metrics'}
  if 'dataset' not in items:  # T5X's data position, which holds no arrays.
    others.discard('dataset')

  def open_items() -> _source.Source:
    sources = {name: each.open() for name, each in found.items()}
    if others:
      warnings.warn(
        f'Reading only {", ".join(taken)} of {folder}, and not '
        f'{", ".join(sorted(others))}. To read another item that holds arrays, '
        'give the path of its folder.',
        stacklevel=2,
      )
    if len(sources) == 1:
      return sources[taken[0]]
    return orbax.ItemsSource(folder, sources)

  watched = {k: v for each in found.values() for k, v in each.watched.items()}
  return _Found(watched, open_items)


def is_checkpoint(path: epath.Path, entry: _base.Entry | None) -> bool:
  return _find(path, entry) is not None


def has_own_index(names: _Listing) -> bool:
  """Returns whether a listing has the index file of a single checkpoint."""
  files = {name for name, entry in names.items() if not entry.is_folder}
  return not files.isdisjoint([_INDEX, orbax_tree.FILE, orbax.STEP_FILE])


def is_foreign_step(path: epath.Path, entry: _base.Entry) -> bool:
  """Returns whether `path` is a step written by Orbax's manager or by Flax."""
  if not entry.is_folder:
    return _weights.is_state_dict(_weights.first_bytes(path, entry))
  folder = step_folder.StepFolder(path)
  return not folder.is_ours and (
    has_own_index(folder.entries) or bool(_orbax_items(path, folder.entries))
  )


def open_one(path: epath.Path) -> _source.Source:
  """Opens a step folder or a file in any format that we can read."""
  with _errors.translated('read', path):
    found = _find(path, _files.stat(path))
    if found is None:
      raise unsupported.explain(path)
    try:
      source = found.open()
      is_ours = source.format == manifest.FORMAT
      with (manifest.interpreting if is_ours else _errors.parsing)(path):
        source.check_tree()
    except Exception:
      _versions.check(path, found.watched)
      raise
  source.watched.update(found.watched)
  source.concurrency = _storage.of(path).concurrency
  source.step = _step(source)
  return source


def _step(source: _source.Source) -> int | None:
  """Returns a checkpoint's step, from its name or from its content.

  A name such as `checkpoint_7` takes precedence over the stored step. Other
  numbered names are used only if no step is stored.
  """
  found = _names.numbered(source.path.name)
  if found is None:
    return source.step
  is_foreign = source.format in ('orbax', 'msgpack', 't5x')
  named = not found.prefix or (is_foreign and found.prefix[-1] in '_-')
  if found.prefix == 'checkpoint_' or (named and source.step is None):
    return cast(int, found.step)
  return source.step


def is_damaged(path: epath.Path) -> bool:
  """Reads a whole checkpoint, and returns whether any of it is damaged."""
  try:
    source = open_one(path)
    arrays = [name for name, leaf in source.entries.items() if leaf.is_array]
    with _versions.damage_confirmed(path, source.watched):
      _threads.map(source.check, arrays, min(source.concurrency, 8))
      iterator_files.check(source)
  except _errors.DamagedError:
    return True
  return False
