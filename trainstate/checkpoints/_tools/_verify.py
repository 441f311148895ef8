"""Reads checkpoints to find out whether they are intact."""

import dataclasses
from typing import Literal

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._formats import flat_file
from trainstate.checkpoints._formats import unsupported
from trainstate.checkpoints._formats.native import iterator_files
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._tools import _progress

Status = Literal[
  'intact', 'damaged', 'unfinished', 'pruned', 'unreachable', 'unsupported'
]


@dataclasses.dataclass(frozen=True)
class Verdict:
  """What `verify` found out about one checkpoint.

  Attributes:
    path: The step folder or the file.
    status: `intact`; `damaged`, if bytes are wrong or gone; `unfinished`, if it
      was never committed; `pruned`, if it was removed or replaced meanwhile;
      `unreachable`, if the storage failed; or `unsupported`, if this process
      cannot interpret it. The last three say nothing about its bytes.
    format: As in `CheckpointInfo`, or `None` if it could not be opened. Only
      `trainstate` and `npz` have checksums; in the others, intact means that
      all is readable.
    problems: A message for each thing that is wrong.
  """

  path: epath.Path
  status: Status
  format: str | None = None
  problems: tuple[str, ...] = ()


def verify(
  path: epath.PathLike, *, progress: _progress.Progress | None = None
) -> list[Verdict]:
  """Reads all of a checkpoint, or of every step of a run, and checks it.

  Args:
    path: A run folder, a step folder or a file, in any format that we read.
    progress: Is called with the bytes done and the bytes in all, which for a
      run is an estimate until its last step.

  Returns:
    A verdict for each checkpoint, in the order of the steps, and then for each
    unfinished save.

  Raises:
    CheckpointError: There is no checkpoint, or the folder cannot be listed.

  Examples:
    >>> import numpy as np
    >>> from trainstate import checkpoints
    >>> checkpoints.save('step', {'w': np.ones(2)})
    >>> [verdict.status for verdict in checkpoints.verify('step')]
    ['intact']
  """
  root, meter = _files.absolute(path), _progress.Meter(progress)
  with _errors.translated('read', root):
    paths = list(_steps.finished(root).values())
    unfinished = list(_steps.find(root).unfinished().values())
    if not paths and not unfinished:
      if _detect.is_checkpoint(root, _files.stat(root)):
        paths = [root]
      elif step_folder.StepFolder(root).data:
        unfinished = [root]
      else:
        raise unsupported.explain(root)
  verdicts = [_judge(x, meter, len(paths) - i) for i, x in enumerate(paths)]
  return verdicts + [
    Verdict(folder, 'unfinished')
    for folder in unfinished
    if folder not in paths
  ]


def _judge(path: epath.Path, meter: _progress.Meter, left: int) -> Verdict:
  """Verifies one checkpoint. `left` counts those to go, for `progress`."""
  try:
    source = _detect.open_one(path)
  except _errors.CheckpointError as error:
    return Verdict(path, _status(error), None, (str(error),))
  meter.expect(source.nbytes * left)
  errors = _faults(source, meter)
  statuses = set(map(_status, errors))
  if 'damaged' in statuses or not (errors or source.identity):
    try:
      _detect.confirm(source)
    except _errors.CheckpointError as error:
      errors, statuses = [error], {_status(error)}
  order: list[Status] = ['damaged', 'pruned', 'unreachable', 'unsupported']
  status: Status = min(statuses, key=order.index) if statuses else 'intact'
  if status == 'damaged':
    _read.note_damaged(source)
  return Verdict(path, status, source.format, tuple(map(str, errors)))


def _faults(
  source: _source.Source, meter: _progress.Meter
) -> list[_errors.CheckpointError]:
  """Reads every array and returns the errors. It stops if the storage fails."""

  def check(path: str) -> _errors.CheckpointError | None:
    try:
      source.check(path)
    except _errors.CheckpointError as error:
      return error.with_traceback(None)  # Its frames hold the array.
    finally:
      meter.advance(source.entries[path].nbytes)
    return None

  errors = []
  paths = [path for path, leaf in source.entries.items() if leaf.is_array]
  for error in filter(None, flat_file.in_turn(source, paths, check)):
    errors.append(error)
    if _status(error) == 'unreachable':
      return errors
  try:
    iterator_files.check(source)
  except _errors.CheckpointError as failure:
    errors.append(failure)
  return errors


def _status(error: _errors.CheckpointError) -> Status:
  """Returns the status of a `Verdict` that an error stands for."""
  if isinstance(error, _errors.DamagedError):
    return 'damaged'
  if isinstance(error, _errors.ChangedError | _errors.NothingThereError):
    return 'pruned'
  return (
    'unreachable' if isinstance(error.__cause__, OSError) else 'unsupported'
  )
