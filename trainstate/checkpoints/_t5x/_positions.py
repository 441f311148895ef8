"""Reads and writes the positions of data iterators in T5X's file layout."""

import dataclasses
from typing import Any

from etils import epath

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats.native import iterator_files
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._storage import _files


def _t5x_files(step: epath.Path) -> list[epath.Path]:
  """Lists the data iterator files of all hosts in a step that T5X wrote."""
  return [
    folder / name
    for folder in (step, step / 'dataset')
    for name, entry in sorted(_files.children(folder).items())
    if name.startswith('train_ds-') and not entry.is_folder
  ]


def has_position(step: epath.Path) -> bool:
  """Returns whether a step, in our format or T5X's, has a data position."""
  folder = step_folder.StepFolder(step)
  try:
    return bool(
      folder.manifest['iterators'] if folder.is_ours else _t5x_files(step)
    )
  except _errors.DamagedError:
    return False


def attach_t5x_files(source: _source.Source, partitioner: Any) -> None:
  """Adds this host's iterator files to the source of a step that T5X wrote."""
  step = source.path.parent if _files.is_file(source.path) else source.path
  if not (files := _t5x_files(step)):
    return
  shard, count = 0, 1
  if partitioner is not None:
    shard, count = partitioner.data_shard_id, partitioner.data_shards
  prefix, records = f'train_ds-{shard:03}-of-{count:03}', []
  for file in files:
    if file.name.startswith(prefix):
      _files.check_link(file, step)
      name = iterator_files.FILENAME + file.name.removeprefix(prefix)
      content = _storage.of(file).read(file) or b''
      place = file.relative_to(step).as_posix()
      records.append(iterator_files.record(name, place, content))
  if not records:
    error = _errors.CheckpointError(
      f'{step} has no data position for this host, which would be {prefix}. '
      f'It has only other files, such as {files[0].name}.'
    )
    raise _errors.with_advice(error, {'iterator': 'Restore without it.'})
  source.path, source.iterator_folder = step, step
  source.iterators = [records]


@dataclasses.dataclass
class DatasetArgs:
  """The argument of a `DatasetCheckpointHandler`.

  Attributes:
    item: A data iterator with `save` and `restore`, as CLU's have.
  """

  item: iterators.FileIterator | None = None


class DatasetCheckpointHandler:
  """Saves the position of a data iterator in a folder, and restores it.

  These files are not verified. Those of a `dataset_iterator` are.

  Args:
    checkpoint_filename: The start of the names of this host's files.
    should_write_dataset_ckpt: Whether this host writes them.
  """

  def __init__(self, checkpoint_filename: str, should_write_dataset_ckpt: bool):
    self._name, self._writes = checkpoint_filename, should_write_dataset_ckpt

  def save(self, directory: epath.PathLike, args: DatasetArgs) -> None:
    """Saves the position.

    Args:
      directory: The folder.
      args: Holds the iterator.
    """
    if self._writes:
      _iterator(args).save(epath.Path(directory) / self._name)

  def restore(
    self, directory: epath.PathLike, args: DatasetArgs | None = None
  ) -> iterators.FileIterator:
    """Sets the position.

    Args:
      directory: The folder.
      args: Holds the iterator.

    Returns:
      The iterator.

    Raises:
      CheckpointError: There is no iterator.
    """
    iterator = _iterator(args)
    iterator.restore(epath.Path(directory) / self._name)
    return iterator


def _iterator(args: DatasetArgs | None) -> iterators.FileIterator:
  if args is None or args.item is None:
    raise _errors.CheckpointError(
      'There is no data iterator. Pass DatasetArgs(iterator).'
    )
  return args.item
