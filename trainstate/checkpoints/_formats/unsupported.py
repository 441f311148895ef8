"""Names what a path holds when that is not a checkpoint that we read."""

import re

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._storage import _files

_TENSORFLOW = (
  'a TensorFlow checkpoint, which trainstate does not read. Convert it with '
  'T5X first, or use a T5X or safetensors release of the model'
)
_PICKLE = (
  'which is never loaded because it can run code. Convert it to safetensors '
  'with the library that wrote it'
)
_SIGNATURES = (
  (rb'(\xef\xbb\xbf)?model_checkpoint_path', f'part of {_TENSORFLOW}'),
  (
    rb'(\xef\xbb\xbf)?version https://git-lfs',
    'a Git LFS pointer and not the weights. Run `git lfs pull`',
  ),
  (rb'\x80[\x02-\x05][^\x00]', f'a pickle, {_PICKLE}'),
  (
    rb'PK\x03\x04',
    f'a zip archive, such as an .npz or a PyTorch pickle, {_PICKLE}',
  ),
  (rb'\x93NUMPY', 'a NumPy array file. Read it with `numpy.load`'),
  (rb'\x89HDF', 'an HDF5 file, as Keras writes. Convert it to safetensors'),
  (rb'GGUF', 'a GGUF file. Use a safetensors release of the model'),
  (rb'\x1f\x8b\x08[^\x00]', 'a gzip archive. Unpack it first'),
)
TENSORFLOW_FILE = re.compile(r'.*(\.index|\.data-\d+-of-\d+)|saved_model\.pb')
_PICKLE_FILE = re.compile(r'.*\.(bin|pt|pth|pkl|pickle|ckpt)')


def is_tensorflow(path: epath.Path) -> bool:
  if _files_named(path, TENSORFLOW_FILE) or _files.is_file(
    path.parent / f'{path.name}.index'
  ):
    return True
  return bool(TENSORFLOW_FILE.fullmatch(path.name))


def _files_named(folder: epath.Path, pattern: re.Pattern[str]) -> list[str]:
  return sorted(filter(pattern.fullmatch, _files.children(folder)))


def check_file(file: epath.Path, start: bytes) -> None:
  """Raises if the name or the first bytes show another kind of file."""
  if not start:
    raise _errors.DamagedError(f'{file} is empty. Copy the checkpoint again.')
  if TENSORFLOW_FILE.fullmatch(file.name):
    raise _errors.CheckpointError(f'{file} is part of {_TENSORFLOW}.')
  if start[4:9] == b'\0\0\0\0{':  # A safetensors length can look like anything.
    return
  for signature, what in _SIGNATURES:
    if re.match(signature, start):
      raise _errors.CheckpointError(f'{file} is {what}.')


def explain(path: epath.Path) -> _errors.CheckpointError:
  """The error for a path at which no checkpoint was found."""
  if is_tensorflow(path):
    return _errors.CheckpointError(f'{path} is {_TENSORFLOW}.')
  if _files.stat(path) is None:
    return _errors.NothingThereError(f'{path} does not exist. Check the path.')
  names = _files_named(path, re.compile(r'[^.].*'))
  if not names:
    return _errors.NothingThereError(
      f'{path} is an empty folder, not a checkpoint.'
    )
  if pickles := _files_named(path, _PICKLE_FILE):
    return _errors.CheckpointError(
      f'{path / pickles[0]} is a pickle, {_PICKLE}.'
    )
  shown = ', '.join(names[:8]) + (', ...' if len(names) > 8 else '')
  if any(name.endswith(('.safetensors', '.msgpack')) for name in names) or any(
    _files.is_file(path / name / '_METADATA')
    for name in names
    if 'tmp' not in name and not name.startswith('data-')
  ):
    return _errors.CheckpointError(
      f'{path} holds several checkpoints ({shown}). Name one of them.'
    )
  if any(re.match('data-|checkpoint_[0-9]+$', name) for name in names):
    return _errors.NothingThereError(
      f'{path} holds only unfinished saves ({shown}): there is no '
      'manifest.json. Use another checkpoint.'
    )
  return _errors.NothingThereError(
    f'{path} holds no checkpoint, only {shown}. Give a run folder, a step '
    'folder or a file of weights.'
  )
