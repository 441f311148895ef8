"""Finds checkpoints, tells their format, and opens them."""

from collections.abc import Callable
import functools
import re

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _manifest
from trainstate.checkpoints._formats import msgpack
from trainstate.checkpoints._formats import native
from trainstate.checkpoints._formats import orbax
from trainstate.checkpoints._formats import safetensors
from trainstate.checkpoints._formats import unsupported
from trainstate.checkpoints._storage import _files

#: The subfolder of a step in which format 1 keeps its arrays.
DATA = re.compile(r'data-[0-9a-f]{12}')
_STEP = re.compile(r'checkpoint_([0-9]+)')

_Opener = Callable[[], _source.Source]


def is_ours(folder: epath.Path) -> bool:
  return (folder / _manifest.FILE).exists()


def was_ours(folder: epath.Path) -> bool:
  """Whether a save of ours has at least begun in this folder."""
  children = folder.iterdir() if folder.is_dir() else ()
  return is_ours(folder) or any(DATA.fullmatch(x.name) for x in children)


def _file_opener(file: epath.Path) -> _Opener:
  if file.name == _manifest.FILE:
    return functools.partial(native.NativeSource, file.parent)

  def open_file() -> _source.Source:
    with file.open('rb') as stream:
      start: bytes = stream.read(64)  # type: ignore[assignment]
    unsupported.check_file(file, start)
    if safetensors.looks_like(file, start):
      return safetensors.SafetensorsSource(file)
    return msgpack.MsgpackSource(file)

  return open_file


def _opener(path: epath.Path) -> _Opener | None:
  """How to open `path`, if it is one checkpoint and not a run or nothing."""
  if not path.is_dir():
    return _file_opener(path) if path.exists() else None
  if is_ours(path):
    return functools.partial(native.NativeSource, path)
  if DATA.fullmatch(path.name) and not is_ours(path.parent):
    return None  # The remains of a save that did not finish.
  if _files.is_file(path / 'checkpoint'):
    return _contained(path / 'checkpoint', path)
  if (path / '_METADATA').exists():
    return functools.partial(orbax.OrbaxSource, path)
  names = sorted(child.name for child in path.iterdir())
  items = [name for name in names if _is_orbax_item(path / name)]
  items = [name for name in ('state', 'default') if name in items][:1] or items
  for suffix in (safetensors.INDEX_SUFFIX, '.safetensors', '.msgpack'):
    items = items or [name for name in names if name.endswith(suffix)]
  return _contained(path / items[0], path) if len(items) == 1 else None


def _contained(child: epath.Path, folder: epath.Path) -> _Opener:
  def open_child() -> _source.Source:
    _files.check_link(child, folder)
    opener = _opener(child)
    assert opener is not None
    source = opener()
    if child.name == 'checkpoint' or child.is_dir():
      source.path = folder
    return source

  return open_child


def _is_orbax_item(path: epath.Path) -> bool:
  name = path.name
  if 'tmp' in name or DATA.fullmatch(name) or _step_number(name) is not None:
    return False
  return (path / '_METADATA').exists() or _files.is_file(path / 'checkpoint')


def is_checkpoint(path: epath.Path) -> bool:
  return _opener(path) is not None


def _step_number(name: str) -> int | None:
  if match := _STEP.fullmatch(name):
    return int(match[1])
  # Orbax's own manager names a step by its bare number.
  return int(name) if name.isascii() and name.isdigit() else None


def _numbered(run: epath.Path) -> list[tuple[int, epath.Path]]:
  children = run.iterdir() if run.is_dir() else ()
  found = [(_step_number(child.name), child) for child in children]
  return sorted((step, child) for step, child in found if step is not None)


def list_steps(run: epath.Path) -> dict[int, epath.Path]:
  """The finished steps of a run, in order."""
  steps = {}
  for step, child in _numbered(run):
    try:
      if (child.is_dir() or not child.name.isdigit()) and is_checkpoint(child):
        steps[step] = child
    except FileNotFoundError:  # A writer pruned it just now.
      continue
  return steps


def list_unfinished(run: epath.Path) -> dict[int, epath.Path]:
  """The step folders of a run that hold no checkpoint."""
  finished = list_steps(run)
  return {
    step: child
    for step, child in _numbered(run)
    if step not in finished and _STEP.fullmatch(child.name)
  }


def run_folder(path: epath.Path) -> epath.Path:
  """`path`, or the run inside it if it is a trainer's working folder."""
  inner = path / 'checkpoints'
  return inner if not _numbered(path) and _numbered(inner) else path


def open_one(path: epath.Path) -> _source.Source:
  """Opens a step folder or a file."""
  with _errors.translated('read', path):
    opener = _opener(path)
    if opener is None:
      raise unsupported.explain(path, list_unfinished(path))
    source = opener()
  step = _step_number(source.path.name)
  if step is not None and (
    source.step is None or _STEP.match(source.path.name)
  ):
    source.step = step
  return source


def is_damaged(path: epath.Path) -> bool:
  """Reads all of a checkpoint to find out."""
  try:
    source = open_one(path)
    for name, leaf in source.entries.items():
      if leaf.is_array:
        source.check(name)
  except _errors.DamagedError:
    return True
  return False
