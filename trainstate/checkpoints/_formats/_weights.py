"""Looks through a folder for anything like weights, of any framework.

A run may start from scratch only where this finds nothing. So a file that could
be either weights or something else counts, unless its name or the names of the
arrays in it say otherwise.
"""

import re

from etils import epath
import numpy as np

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import _names
from trainstate.checkpoints._formats import safetensors
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _files

MAX_DEPTH = 8
MAX_FOLDERS = 20_000

_FLAGS = re.IGNORECASE
# Files that show that their folder is a checkpoint.
_INDEX = re.compile(r'_METADATA|_CHECKPOINT_METADATA|manifest\.ocdbt')
_WEIGHTS = re.compile(
  r'.*\.(safetensors|ckpt|pt|pth|distcp|gguf|ggml|keras|onnx|tflite|eqx|flax'
  r'|nemo|pdparams|params|caffemodel|weights|mlmodel|data-\d+-of-\d+)'
  r'(\.(index\.json|gz|xz|zst|tar))*|saved_model\.pb',
  _FLAGS,
)
# Containers of arrays, which also serve for data sets, logs and configs.
_ARRAYS = re.compile(
  r'.*\.(bin|npz|npy|pkl|pickle|joblib|dill|h5|hdf5|msgpack|mpk)'
  r'(\.(index\.json|gz|xz|zst))?',
  _FLAGS,
)
#: The headers of zarr arrays.
ZARR = ('.zarray', 'zarr.json')
_ARCHIVE = re.compile(r'.*\.(tar|tgz|zip)(\.(gz|xz|zst|bz2))?', _FLAGS)
_SAYS_WEIGHTS = re.compile(
  r'model|weight|(?<!hyper)(?<!hyper_)(?<!h)param|ckpt|checkpoint|adapter|lora'
  r'|state|optim',
  _FLAGS,
)
_SAYS_OTHER = re.compile(
  r'config|cfg|args|flags|h(yper_?)?param|metric|loss|history|result|token'
  r'|vocab|sample|prediction|dataset|(?<![a-z])(logs?|stats|meta|data|cache)'
  r'(?![a-z])',
  _FLAGS,
)
# A file of this name is data. A folder of this name may well be a run.
_SPLIT = re.compile(
  r'(train|val|valid|validation|test)([_-]?[0-9]+)?\..*', _FLAGS
)
_SKIPPED = re.compile(
  r'\.(git|cache|tox)|\.?venv|lost\+found|__pycache__|site-packages'
  r'|node_modules'
)
# A msgpack map whose first key is a string or, failing that, a small number.
_STATE_DICT = re.compile(
  rb'([\x81-\x8f]|\xde..|\xdf....)[\xa1-\xbf\xd9\x00]', re.DOTALL
)
# Safetensors, a pickle, PyTorch's zip archive, NumPy, HDF5 and GGUF.
_OTHER_START = re.compile(rb'\x80[\x02-\x05]|PK\x03\x04|\x93NUMPY|\x89HDF|GGUF')
# Words for a parameter or a point in a run, in the name of a file or an array.
_NAMES_PARAMETER = re.compile(
  r'kernel|bias|weight|param|layer|dense|linear|conv|best|final|last|epoch|step'
  r'|(?<![a-z])[wb]_?[0-9]*\.npy|(^|/)[0-9]+\.npy',
  _FLAGS,
)
_NAMES_DATA = re.compile(
  r'image|label|feature|input|target|train|test|token|preprocessing'
  r'|(?<![a-z])([xy]|mean|data)\.npy',
  _FLAGS,
)
# How many files of each kind are opened in a folder, and how much is read.
_MAX_OPENED = 16
_SAMPLE_BYTES = 64 << 10


def first_bytes(file: epath.Path, entry: _base.Entry) -> bytes:
  """Returns a file's first nine bytes, or none if it is shorter or gone."""
  start = np.empty(9, np.uint8)
  if entry.size < start.size:  # As pipes and sockets are too.
    return b''
  return (
    start.tobytes() if _storage.of(file).read_into(file, 0, [start]) else b''
  )


def is_state_dict(start: bytes) -> bool:
  """Returns whether a file starts like one that `flax.serialization` wrote."""
  return _STATE_DICT.match(start) is not None


def search(root: epath.Path) -> list[epath.Path]:
  """Returns the files and folders nearest to `root` that look like weights.

  Raises:
    CheckpointError: There are too many folders to tell.
    OSError: A folder cannot be listed, and so may hold anything.
  """
  storage = _storage.of(root)
  level, seen = [root], {storage.resolve(root)}
  for _ in range(MAX_DEPTH + 1):
    listings = _threads.map(_files.children, level, storage.concurrency)
    findings = _threads.map(
      lambda pair: _look_at(root, *pair),
      list(zip(level, listings)),
      storage.concurrency,
    )
    if found := [path for each in findings for path in each]:
      return found
    children = [
      folder / name
      for folder, entries in zip(level, listings)
      for name, entry in entries.items()
      if entry.is_folder and not _is_skipped(name)
    ]
    # Links may lead to one folder twice, or in a circle.
    unseen = {storage.resolve(child): child for child in children}
    level = [child for real, child in unseen.items() if real not in seen]
    seen.update(unseen)
    if len(seen) > MAX_FOLDERS:
      raise _errors.CheckpointError(
        f'{root} is no run, and has over {MAX_FOLDERS:,} folders, too many to '
        'be sure that none holds weights. Give the run a folder of its own.'
      )
  return []


def _is_skipped(name: str) -> bool:
  """Returns whether the search ignores a folder, such as `.git` or a venv."""
  return _names.is_unfinished(name) or _SKIPPED.fullmatch(name) is not None


def _look_at(
  root: epath.Path, folder: epath.Path, entries: dict[str, _base.Entry]
) -> list[epath.Path]:
  """Returns `[folder]` if it is a checkpoint, or else its files of weights."""
  files = {
    name: entry
    for name, entry in entries.items()
    if not entry.is_folder and not _names.is_unfinished(name)
  }
  step = step_folder.StepFolder(folder, entries)
  if step.is_ours or any(map(_INDEX.fullmatch, files)):
    return [folder]
  if step.is_pinned and (step.data or _names.numbered(folder.name)):
    return [folder / step_folder.PINNED]
  above = folder.relative_to(root).parts
  found = [name for name in files if _has_the_name((*above, name))]
  if len(found) <= _MAX_OPENED:
    found = [x for x in found if not _holds_data(root, folder / x, files[x])]
  # Flax, for one, gives its files no suffix.
  bare = [
    name
    for name in files
    if ('.' not in name or _names.numbered(name)) and _may_be_weights((name,))
  ]
  bare.sort(key=lambda name: not _SAYS_WEIGHTS.search(name))
  found += [
    name
    for name in bare[:_MAX_OPENED]
    if _has_the_content(folder / name, files[name])
  ]
  return [folder / name for name in sorted(set(found))]


def _has_the_name(parts: tuple[str, ...]) -> bool:
  """Returns whether a file's path suggests that it holds weights."""
  name = parts[-1]
  if _ARCHIVE.fullmatch(name) and _SAYS_WEIGHTS.search(name):
    return True
  if name in ZARR or (_ARRAYS.fullmatch(name) and not _SPLIT.fullmatch(name)):
    return _may_be_weights(parts[-1:] if '.msgpack' in name else parts)
  return _WEIGHTS.fullmatch(name) is not None


def _holds_data(root: epath.Path, file: epath.Path, entry: _base.Entry) -> bool:
  """Returns whether a NumPy file or a pickle clearly holds data, not a model.

  It is searched as text for the names of its arrays, and is never unpickled.
  """
  name = file.relative_to(root).as_posix()
  says_weights = _SAYS_WEIGHTS.search(name) or _NAMES_PARAMETER.search(name)
  if says_weights or not _ARRAYS.fullmatch(name):
    return False
  size = min(entry.size, _SAMPLE_BYTES)
  head, tail = np.empty((2, size), np.uint8)  # A zip's list is at its end.
  _files.read_spans(file, [(0, head)])
  _files.read_spans(file, [(entry.size - size, tail)])
  text = (head.tobytes() + tail.tobytes()).decode('latin-1')
  if text.startswith('\x93NUMPY'):
    return True  # A single array, whose name is not that of a parameter.
  if not re.match('PK\x03\x04|\x80[\x02-\x05]', text):
    return False
  if _NAMES_PARAMETER.search(text):
    return False
  has_arrays = entry.size > size or re.search('npy|numpy|jax|torch', text)
  return not has_arrays or _NAMES_DATA.search(text) is not None


def _has_the_content(file: epath.Path, entry: _base.Entry) -> bool:
  """Returns whether a file's first bytes are those of a format for weights."""
  if entry.is_link and _files.stat(_storage.of(file).resolve(file)) is None:
    # The disk that it leads to may just not be mounted.
    return _SAYS_WEIGHTS.search(file.name) is not None
  start = first_bytes(file, entry)
  return (
    is_state_dict(start)
    or safetensors.has_its_start(start)
    or _OTHER_START.match(start) is not None
  )


def _may_be_weights(parts: tuple[str, ...]) -> bool:
  """Returns false if a path's names indicate logs, data or a config.

  The last name that has a known word in it decides.
  """
  for name in reversed(parts):
    # Of `model_config` and `train_state`, the last word says what it is.
    weights, other = (
      max((match.end() for match in words.finditer(name)), default=0)
      for words in (_SAYS_WEIGHTS, _SAYS_OTHER)
    )
    if weights or other:
      return weights > other or bool(weights and _is_tag(name[other:]))
  return True


def _is_tag(rest: str) -> bool:
  """Returns whether text starts with a score, as `=0.3` in `model_loss=0.3`."""
  return re.match(r'[_=-]?[0-9]+\.[0-9]', rest) is not None
