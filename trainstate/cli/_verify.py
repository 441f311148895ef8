"""`trainstate verify` and `trainstate diff`, which exit 1 on a finding."""

import argparse

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._tools import _compare
from trainstate.cli import _output


def add_verify_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument('path', help='a run folder, a step folder or a file')


def verify(args: argparse.Namespace) -> int:
  """Read a step, or every step of a run, and report any damage."""
  root = _files.absolute(args.path)
  steps = list(_steps.finished(root).values())
  unfinished = _steps.find(root).unfinished()
  for folder in unfinished.values():
    _output.say(f'{folder}: unfinished, and never restored from.')
  if unfinished and not steps:
    return 1
  damaged = [folder for folder in steps or [root] if not _is_whole(folder)]
  return int(bool(damaged))


def _is_whole(path: epath.Path) -> bool:
  try:
    source = _detect.open_one(path)
  except _errors.CheckpointError as error:
    if (
      not isinstance(error, _errors.DamagedError)
      and not step_folder.StepFolder(path).data
    ):
      raise
    _output.say(f'{path}: DAMAGED\n  {error}')
    return False
  with _output.bar('Verifying', source.nbytes) as advance:
    faults = list(_compare.faults(source, advance))
  if faults:
    _output.say('\n  '.join([f'{path}: DAMAGED', *faults]))
  elif source.format == 'trainstate':
    _output.say(f'{path}: ok, every checksum matches.')
  else:
    _output.say(
      f'{path}: ok, all of it reads; {source.format} has no checksums.'
    )
  return not faults


def add_diff_arguments(parser: argparse.ArgumentParser) -> None:
  for name in ('a', 'b'):
    parser.add_argument(name, help='a checkpoint; of a run, its latest step')


def diff(args: argparse.Namespace) -> int:
  """Compare two checkpoints, in any formats, bit for bit."""
  a, b = (_read.open_source(path) for path in (args.a, args.b))
  count = 0
  with _output.bar('Comparing', a.nbytes) as advance:
    for path, how in _compare.differences(a, b, advance):
      _output.say(f'{path}: {how}')
      count += 1
  total = len(a.info().leaves | b.info().leaves)
  _output.say(
    f'{count} of {total} leaves differ between {a.path} and {b.path}.'
  )
  return int(count > 0)
