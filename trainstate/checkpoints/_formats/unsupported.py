"""Explains what is at a path that holds no checkpoint that we can read."""

import contextlib
import re

from etils import epath

from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _weights
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._storage import _files

_TENSORFLOW = (
  'a TensorFlow checkpoint, which trainstate does not read. Convert it with '
  'T5X first, or use a T5X or safetensors release of the model'
)
_PICKLE = (
  'a pickle, which is never loaded because it can run code. If PyTorch wrote '
  'it, convert it where PyTorch is installed:\n'
  "  weights = torch.load(FILE, map_location='cpu', weights_only=True)\n"
  "  weights = weights.get('state_dict', weights)  # Or the model's own key.\n"
  '  weights = {k: x.contiguous().clone() for k, x in weights.items()}\n'
  "  safetensors.torch.save_file(weights, 'model.safetensors')\n"
  'If it is another pickle, and you trust it, give its arrays to '
  '`checkpoints.save`'
)
_EQUINOX = (
  "Equinox's format, which has no names and so needs the model to be read:\n"
  '  model = eqx.tree_deserialise_leaves(FILE, like=model)\n'
  'Then train from that model, or give it to `checkpoints.save`'
)
_SIGNATURES = (
  (rb'(\xef\xbb\xbf)?model_checkpoint_path', f'part of {_TENSORFLOW}'),
  (
    rb'(\xef\xbb\xbf)?version https://git-lfs',
    'a Git LFS pointer and not the weights. Run `git lfs pull`',
  ),
  (rb'\x80[\x02-\x05][^\x00]', _PICKLE),
  (
    rb'\x93NUMPY',
    'a NumPy array file. Read it with `numpy.load`. If Equinox wrote it, it is '
    f'in {_EQUINOX}',
  ),
  (rb'\x89HDF', 'an HDF5 file, as Keras writes. Convert it to safetensors'),
  (rb'GGUF', 'a GGUF file. Use a safetensors release of the model'),
  (rb'\x1f\x8b\x08[^\x00]', 'a gzip archive. Unpack it first'),
)
TENSORFLOW_FILE = re.compile(r'.*(\.index|\.data-\d+-of-\d+)|saved_model\.pb')
_PICKLE_FILE = re.compile(r'.*\.(bin|pt|pth|pkl|pickle|ckpt)')


def is_tensorflow(path: epath.Path) -> bool:
  """Returns whether `path` names a TensorFlow checkpoint or a file of one."""
  if _files_named(path, TENSORFLOW_FILE):
    return True
  with contextlib.suppress(PermissionError):  # Our rights may end at `path`.
    if _files.is_file(path.parent / f'{path.name}.index'):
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
  # Equinox's users often put a line of JSON ahead of the arrays.
  if file.suffix.lower() == '.eqx' and b'\x93NUMPY' in start:
    raise _errors.CheckpointError(f'{file} is in {_EQUINOX}.')
  for signature, what in _SIGNATURES:
    if re.match(signature, start):
      raise _errors.CheckpointError(f'{file} is {what}.')


def check_archive(file: epath.Path, names: list[str]) -> None:
  """Raises unless all members of a zip archive are NumPy arrays."""
  if any(name.rpartition('/')[2] == 'data.pkl' for name in names):
    raise _errors.CheckpointError(f'{file} is {_PICKLE}.')
  if others := [name for name in names if not name.endswith('.npy')]:
    raise _errors.CheckpointError(
      f'{file} is a zip archive, but no .npz file: it holds '
      f'{others[0]!r:.200}. Unpack it, and give the path of the weights in it.'
    )


def explain(path: epath.Path) -> _errors.CheckpointError:
  """Returns the error for a path at which no checkpoint was found.

  It is a `NothingThereError` only if nothing there looks like weights.
  """
  if is_tensorflow(path):
    return _errors.CheckpointError(f'{path} is {_TENSORFLOW}.')
  if _files.stat(path) is None:
    for parent in path.parents if _files.is_local(path) else ():
      if (entry := _files.stat(parent)) and not entry.is_folder:
        return _errors.CheckpointError(
          f'Cannot look for {path}: {parent} is a file, or a link that leads '
          'nowhere. Is its disk mounted?'
        )
    return _errors.NothingThereError(f'{path} does not exist. Check the path.')
  if found := _weights.search(path):
    return _errors.CheckpointError(_about_weights(path, found))
  names = _files_named(path, re.compile(r'[^.].*'))
  if not names:
    return _errors.NothingThereError(
      f'{path} is an empty folder, not a checkpoint.'
    )
  if any(re.match('data-|checkpoint_[0-9]+$', name) for name in names):
    return _errors.NothingThereError(
      f'{path} holds only unfinished saves ({_few(names)}): there is no '
      'manifest.json. Use another checkpoint.'
    )
  return _errors.NothingThereError(
    f'{path} holds no checkpoint, only {_few(names)}. Give a run folder, a '
    'step folder or a file of weights.'
  )


def _few(names: list[str]) -> str:
  """Joins the first few names for a message."""
  return _trees.listing(names, limit=8)


def _about_weights(path: epath.Path, found: list[epath.Path]) -> str:
  """Returns the message for a folder that has weights but is no checkpoint."""
  first = found[0]
  if _PICKLE_FILE.fullmatch(first.name):
    return f'{first} is {_PICKLE}.'
  if first.suffix.lower() == '.eqx':
    return f'{first} is in {_EQUINOX}.'
  if TENSORFLOW_FILE.fullmatch(first.name):
    return f'{first} is part of {_TENSORFLOW}.'
  if first.name == step_folder.PINNED:
    return (
      f'{first.parent} is pinned, but is no finished checkpoint. Complete the '
      'copy or, to start from scratch, move it away.'
    )
  names = _few([x.relative_to(path).as_posix() for x in found])
  if first == path or first.name in _weights.ZARR:
    return (
      f'{path} holds arrays ({names}), but no index that trainstate reads: it '
      'is unfinished, incompletely copied, or of another framework. Use '
      'another checkpoint or, to start from scratch, another folder.'
    )
  what = 'several checkpoints' if len(found) > 1 else 'what looks like weights'
  return (
    f'{path} is no run and no single checkpoint, but holds {what} ({names}). '
    'Give the path of one or, to start from scratch, use another folder.'
  )
