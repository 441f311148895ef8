"""T5X's functions that find, load, pin and remove checkpoints."""

import enum
import os
import re
import warnings

from etils import epath
import jax
import numpy as np

from trainstate._tree import _types
from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._formats import flat_file
from trainstate.checkpoints._formats import msgpack
from trainstate.checkpoints._formats import unsupported
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._formats.orbax import tree as orbax_tree
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._t5x import _lazy
from trainstate.checkpoints._t5x import _transformations

#: The newest version of T5X's own format. Older versions are read too.
VERSION = msgpack.NEWEST_T5X


class CheckpointTypes(enum.Enum):
  """The kinds of checkpoint that T5X knows.

  `ORBAX` is Orbax's format, `T5X` is T5X's own, and `T5X_TF` is TensorFlow's.
  """

  ORBAX = 'ORBAX'
  T5X = 'T5X'
  T5X_TF = 'T5X_TF'


def all_steps(checkpoints_dir: epath.PathLike) -> list[int]:
  """Lists the steps of a run.

  Args:
    checkpoints_dir: The run's folder, which need not exist.

  Returns:
    The finished steps, in order.

  Raises:
    CheckpointError: The folder cannot be listed.
  """
  return list(_steps.finished(_files.absolute(checkpoints_dir)))


def latest_step(checkpoints_dir: epath.PathLike) -> int | None:
  """Finds the latest step of a run.

  Args:
    checkpoints_dir: The run's folder, which need not exist.

  Returns:
    The last of `all_steps`, or `None`.

  Raises:
    CheckpointError: The folder cannot be listed.
  """
  return _steps.latest(_files.absolute(checkpoints_dir))


def get_checkpoint_dir(
  checkpoints_dir: epath.PathLike,
  step: int,
  step_format_fixed_length: int | None = None,
) -> str:
  """Names the folder of a step, whether or not it exists.

  Args:
    checkpoints_dir: The run's folder.
    step: The step.
    step_format_fixed_length: Pads the number with zeros to this many digits.

  Returns:
    `<checkpoints_dir>/checkpoint_<step>`.
  """
  number = str(int(step)).zfill(step_format_fixed_length or 0)
  return os.path.join(checkpoints_dir, f'checkpoint_{number}')


def get_step_from_checkpoint_dir(
  checkpoints_dir: epath.PathLike,
) -> tuple[str, int]:
  """Splits the path of a step folder.

  Args:
    checkpoints_dir: A path that ends in `checkpoint_<step>`.

  Returns:
    The run's folder and the step.

  Raises:
    CheckpointError: The path has another form.
  """
  parent, name = os.path.split(os.fspath(checkpoints_dir).rstrip('/'))
  if not (match := re.fullmatch(r'checkpoint_([0-9]+)', name)):
    raise _errors.CheckpointError(
      f'{checkpoints_dir} is not a step folder, named checkpoint_<step>.'
    )
  return parent, int(match[1])


def find_checkpoint(path: epath.PathLike, step: int | None = None) -> str:
  """Finds the file that describes a checkpoint.

  Args:
    path: A run folder, a step folder or a file.
    step: The step of a run; by default the latest.

  Returns:
    The checkpoint's index file or, if it has none, its own path.

  Raises:
    CheckpointError: There is no such checkpoint, or it cannot be read.
  """
  found = _read.inspect(path, step=step).path
  indexes = [found / name for name in (manifest.FILE, 'checkpoint')]
  with _errors.translated('look into', found):
    return os.fspath(next(filter(_files.is_file, indexes), found))


def load_t5x_checkpoint(
  path: epath.PathLike,
  step: int | None = None,
  state_transformation_fns: _transformations.RestoreFns = (),
  remap: bool = True,
  restore_dtype: jax.typing.DTypeLike | None = None,
  lazy_parameters: bool = False,
) -> _types.PyTree:
  """Reads a checkpoint's state dict onto this host, without a state.

  Args:
    path: A run folder, a step folder or a file, in any format that we read.
    step: The step of a run; by default the latest.
    state_transformation_fns: Change the state dict. They get `{}` as the
      target, so an `assignment_map` has nothing to match.
    remap: Whether to call those functions.
    restore_dtype: The float type of the parameters; by default as stored.
    lazy_parameters: Read no array yet. Each leaf has `shape`, `dtype`,
      `astype(dtype)` and `get()`, which reads it.

  Returns:
    Nested dicts of NumPy arrays, or of lazy ones.

  Raises:
    CheckpointError: There is no such checkpoint, or it cannot be read.

  Examples:
    >>> import numpy as np
    >>> from trainstate import checkpoints
    >>> checkpoints.save('step', {'target': {'w': np.ones(2)}})
    >>> tree = checkpoints.load_t5x_checkpoint('step', lazy_parameters=True)
    >>> tree['target']['w'].astype('float16').get()
    array([1., 1.], dtype=float16)
  """
  load = _lazy.state_dict if lazy_parameters else _read.state_dict
  tree = _read.with_checkpoint(path, step, load)
  functions = state_transformation_fns if remap else ()
  for function in _transformations.without_redundant_maps(functions):
    tree = function(tree, {})
  if restore_dtype is None or 'target' not in tree:
    return tree
  return {
    **tree,
    'target': _transformations.cast_floats(tree['target'], restore_dtype),
  }


def pinned_checkpoint_filepath(ckpt_dir: epath.PathLike) -> str:
  """Names the file whose presence keeps a step from being pruned.

  Args:
    ckpt_dir: A step folder.

  Returns:
    `<ckpt_dir>/PINNED`.
  """
  return os.path.join(ckpt_dir, step_folder.PINNED)


def is_pinned_checkpoint(ckpt_dir: epath.PathLike) -> bool:
  """Says whether a step is kept from being pruned.

  Args:
    ckpt_dir: A step folder.

  Returns:
    Whether it has a `PINNED` file.

  Raises:
    CheckpointError: The storage failed.
  """
  with _errors.translated('look into', ckpt_dir):
    return (
      _files.stat(_files.absolute(ckpt_dir) / step_folder.PINNED) is not None
    )


def pin_checkpoint(ckpt_dir: epath.PathLike, txt: str = '1') -> None:
  """Keeps a step from being pruned.

  Args:
    ckpt_dir: A step folder.
    txt: The content of its `PINNED` file, such as a reason.

  Raises:
    CheckpointError: There is no such folder, or the storage failed.
  """
  with _errors.translated('pin', ckpt_dir):
    file = _files.absolute(ckpt_dir) / step_folder.PINNED
    # In a bucket, the write would succeed even if the step does not exist.
    if _files.stat(file.parent) is None:
      raise FileNotFoundError('there is no such folder. Was the step pruned?')
    _storage.of(file).write(file, [txt.encode()])


def unpin_checkpoint(ckpt_dir: epath.PathLike) -> None:
  """Lets a step be pruned again.

  Args:
    ckpt_dir: A step folder, which need not be pinned.

  Raises:
    CheckpointError: The storage failed.
  """
  with _errors.translated('unpin', ckpt_dir):
    file = _files.absolute(ckpt_dir) / step_folder.PINNED
    _storage.of(file).delete(file)


def remove_checkpoint_dir(ckpt_dir: epath.PathLike) -> None:
  """Deletes a step folder, unless it is pinned.

  Args:
    ckpt_dir: The folder, which need not exist. A link's target is kept.

  Raises:
    CheckpointError: The storage failed.
  """
  folder = _files.absolute(ckpt_dir)
  with _errors.translated('remove', folder):
    storage, entry = _storage.of(folder), _files.stat(folder)
    if entry is not None and not is_pinned_checkpoint(folder):
      # The manifest is deleted first, so that no reader sees a partial step.
      if not entry.is_link:
        storage.delete(
          folder / manifest.FILE, step_folder.StepFolder(folder).version
        )
      storage.delete_folder(folder)


def remove_dataset_checkpoint(
  ckpt_dir: epath.PathLike, train_ds_prefix: str
) -> None:
  """Deletes the files in which T5X kept a data position, unless pinned.

  Args:
    ckpt_dir: A step folder.
    train_ds_prefix: What the names of those files start with.

  Raises:
    CheckpointError: The storage failed.
  """
  folder = _files.absolute(ckpt_dir)
  with _errors.translated('remove from', folder):
    if not is_pinned_checkpoint(folder):
      for name in _files.children(folder):
        if name.startswith(train_ds_prefix):
          _storage.of(folder).delete(folder / name)


def _is_tensorflow(path: epath.Path) -> bool:
  """Returns whether a path is a TensorFlow checkpoint, or its index file."""
  if path.name == 'checkpoint' and (entry := _files.stat(path)):
    # TensorFlow's file of this name is text, and T5X's is msgpack.
    start = np.zeros(min(entry.size, 32), np.uint8)
    if not entry.is_folder and start.size:
      _files.read_spans(path, [(0, start)])
      return b'model_checkpoint_path' in start.tobytes()
  return unsupported.is_tensorflow(path) and not _steps.finished(path)


def _type_of(path: epath.Path) -> CheckpointTypes:
  """Returns the type of a checkpoint, or of the latest step of a run."""
  if _is_tensorflow(path):
    return CheckpointTypes.T5X_TF
  if path.name == 'checkpoint' and _files.stat(path) is None:
    path = path.parent  # T5X's programs pass this name even for newer formats.
  path = [path, *_steps.finished(path).values()][-1]
  try:
    kind = _read.inspect(path).format
  except _errors.DamagedError:
    if not _has_orbax_index(path):
      raise
    kind = 'orbax'  # Only this format fails to open if its arrays are missing.
  is_orbax = kind in ('orbax', 'trainstate')
  return CheckpointTypes.ORBAX if is_orbax else CheckpointTypes.T5X


def _has_orbax_index(path: epath.Path) -> bool:
  """Returns whether a checkpoint has an index file that Orbax wrote."""
  for place in (path, path / 'state', path / 'default'):
    index = place if _files.is_file(place) else place / 'checkpoint'
    if _files.is_file(index.parent / orbax_tree.FILE):
      return True
    if entry := _files.stat(index):
      source = msgpack.MsgpackSource(flat_file.File.open(index, entry))
      return bool(source.placeholders)
  return False


def detect_checkpoint_type(
  checkpoint_path: epath.PathLike, expected: CheckpointTypes | None = None
) -> CheckpointTypes:
  """Finds the kind of a checkpoint from its index. The arrays may be missing.

  Args:
    checkpoint_path: A run folder, a step folder or a file.
    expected: Warn if the checkpoint is of a different kind.

  Returns:
    The kind. What trainstate writes counts as `ORBAX`.

  Raises:
    CheckpointError: There is no checkpoint, or it cannot be read.
  """
  path = _files.absolute(checkpoint_path)
  with _errors.translated('read', path):
    found = _type_of(path)
  if expected not in (None, found):
    warnings.warn(f'{path} is of type {found}, not {expected}.', stacklevel=2)
  return found
