"""Checks that a disk or a bucket behaves as checkpoints need it to."""

import contextlib
import time

from etils import epath
import numpy as np

from trainstate import checkpoints
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._save import _write
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _claim
from trainstate.checkpoints._storage import _files
from trainstate.cli._check import _job

_CONTENT = b'Written by `trainstate check`, and safe to delete.\n'
_ONE_WRITER = 'Never let two jobs write to one run here, or use other storage.'


def _probe(job: _job.Job) -> epath.Path:
  """Returns the path of the small file on which this host tests its rights."""
  return job.folder / f'process-{job.index}'


def write(job: _job.Job) -> str:
  """Checks that this host can write a file."""
  job.storage.assume_folder(job.folder.parent)
  # Without the right to list, a bucket's placeholder could not be removed.
  if job.is_local:
    job.storage.make_folder(job.folder)
  began = time.monotonic()
  job.storage.write(_probe(job), [_CONTENT])
  job.has_written = True
  return f'A small file took {1e3 * (time.monotonic() - began):.0f} ms.'


def list_folder(job: _job.Job) -> str:
  """Checks that the folder can be listed, and shows the file just written."""
  names = _files.children(job.folder)
  _job.require(
    _probe(job).name in names or not job.has_passed('write'),
    'A listing misses a file that was just written. Turn off any cache of '
    'listings, or use other storage.',
  )
  return 'The folder can be listed.'


def read(job: _job.Job) -> str:
  """Checks that this host can read back the file that it wrote."""
  _job.require(
    job.storage.read(_probe(job)) == _CONTENT,
    'A file did not come back as it was written. Check the right to read, or '
    'use other storage.',
  )
  return 'A file comes back as it was written.'


def shared_folder(job: _job.Job) -> str:
  """Checks that every host sees the files that the other hosts wrote."""
  if job.hosts == 1:
    raise _job.Skipped('There is only one host.')
  unseen: list[int] = []

  def all_are_listed() -> bool:
    names = _files.children(job.folder)
    unseen[:] = [i for i in range(job.hosts) if f'process-{i}' not in names]
    return not unseen

  if not _write.soon(all_are_listed):
    raise ValueError(
      f'The file of process {unseen[0]} does not show in {job.folder}. All '
      'hosts need the same folder, on a shared disk or in a bucket.'
    )
  return f"All {job.hosts} hosts see each other's files."


def delete(job: _job.Job) -> str:
  """Checks that this host can delete the file that it wrote."""
  job.storage.delete(_probe(job))
  _job.require(
    not (
      job.has_passed('list') and _probe(job).name in _files.children(job.folder)
    ),
    'A deleted file is still there. Lift any retention policy on this path.',
  )
  return 'A file can be deleted.'


def conditional_write(job: _job.Job) -> str:
  """Checks that a write is refused if the file has an unexpected version."""
  file, storage = job.folder / f'condition-{job.index}', job.storage

  def attempt(content: bytes, version: str, expected: bool) -> None:
    said = storage.write(file, [content], version)
    _job.require(
      said == expected == (storage.read(file) == content),
      'The storage does not honour the condition of a write, so two writers '
      f"could replace each other's steps. {_ONE_WRITER}",
    )

  attempt(b'1', _base.ABSENT, True)
  attempt(b'22', _base.ABSENT, False)
  first = _files.children(job.folder)[file.name].version
  attempt(b'333', first, True)
  attempt(b'4444', first, False)
  return 'A write is refused if the file exists, or has changed.'


def second_writer(job: _job.Job) -> str:
  """Checks that only one of two writers to the same run can go on."""
  run = job.folder / 'two-writers'
  with contextlib.ExitStack() as stack:
    manager = stack.enter_context(checkpoints.CheckpointManager(run))
    manager.claim()
    refused = False
    # A second manager would claim on the first host too. This claim comes from
    # the last host, which a lock on a network disk may not keep out.
    if job.index == job.hosts - 1:
      try:
        stack.enter_context(_claim.Claim(run))
      except checkpoints.CheckpointError:
        refused = True
    job.sync()
    refused = bool(job.largest(refused))
    try:
      manager.save(1, {'count': 1})
      manager.wait()
    except checkpoints.CheckpointError as error:
      if refused or 'Another writer' not in str(error):
        raise
      return 'The newer writer takes over, and the older one is stopped.'
  _job.require(refused, f'Two writers could use one run. {_ONE_WRITER}')
  return 'The newer writer is refused.'


def flipped_bit(job: _job.Job) -> str:
  """Flips one bit in a checkpoint, and checks that loading it then fails."""
  step, values = job.folder / 'flipped', np.full(1 << 20, 0xA5, np.uint8)
  checkpoints.save(step, {'values': values})
  found = 'A checkpoint with one wrong bit is refused as damaged.'
  if not job.is_first:
    return found
  checkpoints.load(step)
  (data,) = [k for k, x in _files.children(step).items() if x.is_folder]
  for name, entry in _files.children(step / data).items():
    content = b'' if entry.is_folder else job.storage.read(step / data / name)
    if content and (some := values[:64].tobytes()) in content:
      flipped = content.replace(some, b'\xa4' + some[1:], 1)
      job.storage.write(step / data / name, [flipped])
      break
  try:
    checkpoints.load(step)
  except _errors.DamagedError:
    return found
  raise ValueError(
    'A flipped bit in a checkpoint went unnoticed. Turn off any cache that '
    'serves old content; if there is none, report this as a bug.'
  )


def cleanup(job: _job.Job) -> str:
  """Deletes the folder in which the checks worked."""
  job.end_save()
  job.sync()
  if job.is_first or not job.has_passed('shared folder'):
    try:
      job.remove_folder()
    except OSError as error:
      raise OSError(f'Delete what is left of {job.folder}. {error}') from error
  return 'Nothing is left behind.'
