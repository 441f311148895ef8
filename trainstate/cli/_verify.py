"""`trainstate verify` and `trainstate diff`."""

import argparse
import re

from trainstate import checkpoints
from trainstate.cli import _output

_HEADINGS = {
  'damaged': 'DAMAGED',
  'unfinished': 'unfinished, and never restored from.',
  'pruned': 'not checked: it was pruned or replaced meanwhile.',
  'unreachable': 'NOT CHECKED, since the storage failed',
  'unsupported': 'NOT CHECKED, since it cannot be interpreted here',
}


def add_verify_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument('path', help='a run folder, a step folder or a file')


def verify(args: argparse.Namespace) -> int:
  """Read a step, or every step of a run, and report any damage."""
  with _output.ByteBar('Verifying') as bar:
    verdicts = checkpoints.verify(args.path, progress=bar)
  for verdict in verdicts:
    problems = () if verdict.status == 'pruned' else verdict.problems
    _output.say(
      '\n  '.join([f'{verdict.path}: {_heading(verdict)}', *problems])
    )
  statuses = {verdict.status for verdict in verdicts}
  if 'damaged' in statuses or statuses == {'unfinished'}:
    return 1
  failed = statuses & {'unreachable', 'unsupported'} or 'intact' not in statuses
  return 2 if failed else 0


def _heading(verdict: checkpoints.Verdict) -> str:
  """Returns the words that report the result of verifying one checkpoint."""
  if verdict.status != 'intact':
    return _HEADINGS[verdict.status]
  if verdict.format in ('trainstate', 'npz'):
    return 'ok, every checksum matches.'
  return f'ok, all of it reads; {verdict.format} has no checksums.'


def add_diff_arguments(parser: argparse.ArgumentParser) -> None:
  for name in ('a', 'b'):
    parser.add_argument(name, help='a checkpoint; of a run, its latest step')
  parser.add_argument(
    '--select',
    action='append',
    metavar='REGEX',
    help='compare only the paths that match; may be repeated',
  )
  parser.add_argument(
    '--atol',
    type=float,
    help='let numbers differ by this much, and in their dtypes',
  )


def diff(args: argparse.Namespace) -> int:
  """Compare two checkpoints, in any formats, bit for bit or to a tolerance."""
  a, b = (checkpoints.inspect(path) for path in (args.a, args.b))
  with _output.ByteBar('Comparing') as bar:
    differences = checkpoints.diff(
      a.path, b.path, select=args.select, atol=args.atol, progress=bar
    )
  for path, how in differences.items():
    _output.say(f'{path}: {how}')
  total = sum(
    not args.select or any(re.fullmatch(regex, path) for regex in args.select)
    for path in a.leaves | b.leaves
  )
  _output.say(
    f'{len(differences)} of {total} leaves differ between {a.path} and '
    f'{b.path}.'
  )
  return int(bool(differences))
