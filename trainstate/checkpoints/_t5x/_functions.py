"""T5X's functions on checkpoint folders."""

from collections.abc import Sequence
import enum
import os
import re
from typing import Any
import warnings

from etils import epath

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._formats import msgpack
from trainstate.checkpoints._formats import unsupported
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._t5x import _states

#: The newest version of T5X's own format, all of which are read.
VERSION = msgpack.NEWEST_T5X


class CheckpointTypes(enum.Enum):
  """The kinds of checkpoint that T5X tells apart."""

  ORBAX = 'ORBAX'
  T5X = 'T5X'
  T5X_TF = 'T5X_TF'


def all_steps(checkpoints_dir: epath.PathLike) -> list[int]:
  """The finished steps of a run, in order."""
  return list(_steps.finished(_files.absolute(checkpoints_dir)))


def latest_step(checkpoints_dir: epath.PathLike) -> int | None:
  """The last of `all_steps`, or `None`."""
  return _steps.latest(_files.absolute(checkpoints_dir))


def get_checkpoint_dir(
  checkpoints_dir: epath.PathLike,
  step: int,
  step_format_fixed_length: int | None = None,
) -> str:
  """The folder of a step, whether or not it exists."""
  number = str(int(step)).zfill(step_format_fixed_length or 0)
  return os.path.join(checkpoints_dir, f'checkpoint_{number}')


def get_step_from_checkpoint_dir(
  checkpoints_dir: epath.PathLike,
) -> tuple[str, int]:
  """The run folder and the step of a step folder."""
  parent, name = os.path.split(os.fspath(checkpoints_dir).rstrip('/'))
  if not (match := re.fullmatch(r'checkpoint_([0-9]+)', name)):
    raise _errors.CheckpointError(
      f'{checkpoints_dir} is not a step folder, named checkpoint_<step>.'
    )
  return parent, int(match[1])


def find_checkpoint(path: epath.PathLike, step: int | None = None) -> str:
  """The index file of the checkpoint that `path` means, or else its folder."""
  found = _read.inspect(path, step=step).path
  indexes = [found / name for name in (manifest.FILE, 'checkpoint')]
  return os.fspath(next(filter(_files.is_file, indexes), found))


def load_t5x_checkpoint(
  path: epath.PathLike,
  step: int | None = None,
  state_transformation_fns: Sequence[_states.RestoreStateTransformationFn] = (),
  remap: bool = True,
  restore_dtype: Any = None,
  lazy_parameters: bool = False,
) -> Any:
  """`load`, then the transformations if `remap`, then a cast of `target`."""
  _states.refuse_lazy(lazy_parameters)
  tree = _read.load(path, step=step)
  for function in state_transformation_fns if remap else ():
    tree = function(tree, {})
  if restore_dtype is None or 'target' not in tree:
    return tree
  return {
    **tree,
    'target': _states.cast_floats(tree['target'], restore_dtype),
  }


def pinned_checkpoint_filepath(ckpt_dir: epath.PathLike) -> str:
  """The file whose presence keeps a step from being pruned."""
  return os.path.join(ckpt_dir, step_folder.PINNED)


def is_pinned_checkpoint(ckpt_dir: epath.PathLike) -> bool:
  """Whether a step is kept from being pruned."""
  with _errors.translated('look into', ckpt_dir):
    return (
      _files.stat(_files.absolute(ckpt_dir) / step_folder.PINNED) is not None
    )


def pin_checkpoint(ckpt_dir: epath.PathLike, txt: str = '1') -> None:
  """Keeps a step from being pruned."""
  with _errors.translated('pin', ckpt_dir):
    file = _files.absolute(ckpt_dir) / step_folder.PINNED
    _storage.of(file).write(file, [txt.encode()])


def unpin_checkpoint(ckpt_dir: epath.PathLike) -> None:
  """Lets a step be pruned again."""
  with _errors.translated('unpin', ckpt_dir):
    file = _files.absolute(ckpt_dir) / step_folder.PINNED
    _storage.of(file).delete(file)


def remove_checkpoint_dir(ckpt_dir: epath.PathLike) -> None:
  """Deletes a step folder, unless it is pinned."""
  folder = _files.absolute(ckpt_dir)
  with _errors.translated('remove', folder):
    storage, entry = _storage.of(folder), _files.stat(folder)
    if entry is not None and not is_pinned_checkpoint(folder):
      if not entry.is_link:  # Of a link, only the link goes.
        storage.delete(
          folder / manifest.FILE, step_folder.StepFolder(folder).version
        )
      storage.delete_folder(folder)


def remove_dataset_checkpoint(
  ckpt_dir: epath.PathLike, train_ds_prefix: str
) -> None:
  """Deletes the files in which T5X kept a data position, unless pinned."""
  folder = _files.absolute(ckpt_dir)
  with _errors.translated('remove from', folder):
    if not is_pinned_checkpoint(folder):
      for name in _files.children(folder):
        if name.startswith(train_ds_prefix):
          _storage.of(folder).delete(folder / name)


def detect_checkpoint_type(
  checkpoint_path: epath.PathLike, expected: CheckpointTypes | None = None
) -> CheckpointTypes:
  """The kind of a checkpoint. Those that trainstate writes count as `ORBAX`."""
  path = _files.absolute(checkpoint_path)
  if unsupported.is_tensorflow(path) and not _steps.finished(path):
    found = CheckpointTypes.T5X_TF
  elif _read.inspect(path).format in ('orbax', 'trainstate'):
    found = CheckpointTypes.ORBAX
  else:
    found = CheckpointTypes.T5X
  if expected not in (None, found):
    warnings.warn(f'{path} is of type {found}, not {expected}.', stacklevel=2)
  return found
