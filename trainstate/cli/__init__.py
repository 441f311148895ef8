"""The `trainstate` command."""

import argparse
from collections.abc import Sequence
import os
import sys
from typing import Any, NoReturn
import warnings

import jax

from trainstate import gin_utils
from trainstate._tree import _trees
from trainstate.cli import _check
from trainstate.cli import _convert
from trainstate.cli import _inspect
from trainstate.cli import _output
from trainstate.cli import _plan
from trainstate.cli import _train
from trainstate.cli import _verify

__all__ = ['main']

_COMMANDS = {
  'train': (_train.add_arguments, _train.train),
  'plan': (_plan.add_arguments, _plan.plan),
  'check': (_check.add_arguments, _check.check),
  'inspect': (_inspect.add_arguments, _inspect.inspect),
  'verify': (_verify.add_verify_arguments, _verify.verify),
  'diff': (_verify.add_diff_arguments, _verify.diff),
  'convert': (_convert.add_convert_arguments, _convert.convert),
  'average': (_convert.add_average_arguments, _convert.average),
  'export': (_convert.add_export_arguments, _convert.export),
}
_MAX_ERROR_LINES = 12


class _Parser(argparse.ArgumentParser):
  """An argument parser that raises a `ValueError` and does not exit."""

  def error(self, message: str) -> NoReturn:
    raise ValueError(f'{message}. See `{self.prog} --help`.')


def _parser() -> argparse.ArgumentParser:
  """Builds the argument parser, with a subparser for each command."""
  parser = _Parser(
    prog='trainstate',
    description='Train a T5, plan its memory, and work with checkpoints.',
    allow_abbrev=False,
  )
  version = _output.version('trainstate')
  parser.add_argument('--version', action='version', version=version)
  commands = parser.add_subparsers(
    dest='command', required=True, metavar='COMMAND'
  )
  for name, (add_arguments, run) in _COMMANDS.items():
    summary = run.__doc__
    add_arguments(
      commands.add_parser(
        name, help=summary, description=summary, allow_abbrev=False
      )
    )
  return parser


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
  _output.say(f'Warning: {message}', file=sys.stderr)


def _shortened(error: Exception) -> str:
  """Returns an error's message, cut down to fit on a screen."""
  lines = [
    x if len(x) < 600 else f'{x[:600]} ...' for x in str(error).splitlines()
  ]
  if len(lines) > _MAX_ERROR_LINES:
    # The last lines are kept, since they hold the advice.
    lines[:-4] = [_trees.listing(lines[:-4], limit=6, separator='\n')]
  return '\n'.join(lines)


def main(argv: Sequence[str] | None = None) -> int:
  """Runs a command, and returns its exit status."""
  try:
    given = sys.argv[1:] if argv is None else argv
    args = _parser().parse_args(gin_utils.rewrite_gin_args(given))
    # Other commands must not take the accelerators from a running job.
    if args.command not in ('train', 'check'):
      jax.config.update('jax_platforms', 'cpu')
    with warnings.catch_warnings():
      warnings.showwarning = _show_warning
      return _COMMANDS[args.command][1](args)
  except KeyboardInterrupt:
    return 130
  except BrokenPipeError:  # As in `trainstate inspect run | head`.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 141
  except (ValueError, TypeError, OSError) as error:
    if os.environ.get('TRAINSTATE_TRACEBACK'):
      raise
    _output.say(f'trainstate: {_shortened(error)}', file=sys.stderr)
    return 2
