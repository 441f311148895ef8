"""`trainstate convert` and `trainstate export`."""

import argparse

from trainstate import _summary
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._tools import _convert
from trainstate.cli import _output
from trainstate.experiment import hub


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
  add = parser.add_argument
  add('source', help='a run folder, a step folder or a file')
  add('dest', help='where to write')
  add('--step', type=int, help="a run's step; by default the latest")
  add(
    '--dtype',
    choices=('float32', 'bfloat16', 'float16'),
    help='cast the parameters',
  )
  add('--overwrite', action='store_true', help='replace a checkpoint at dest')


def add_convert_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument('--to', required=True, choices=_convert.WRITERS)
  parser.add_argument(
    '--params_only', action='store_true', help='keep only the model'
  )
  _add_shared_arguments(parser)


def convert(args: argparse.Namespace) -> int:
  """Copy a checkpoint into another format, one leaf at a time."""
  source = _read.open_source(args.source, args.step)
  view = _convert.View(source, params_only=args.params_only, dtype=args.dtype)
  with _output.bar('Converting', view.nbytes) as view.advance:
    _convert.convert(view, args.dest, args.to, overwrite=args.overwrite)
  size = _summary.format_bytes(view.nbytes)
  _output.say(f'Wrote {size} from {source.path} to {args.dest}.')
  return 0


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    '--ema', action='store_true', help='the averaged parameters'
  )
  _add_shared_arguments(parser)


def export(args: argparse.Namespace) -> int:
  """Write a T5 from `train` as a Hugging Face model."""
  source = _read.open_source(args.source, args.step)
  hub.export(
    source,
    _files.absolute(args.dest),
    ema=args.ema,
    dtype=args.dtype,
    overwrite=args.overwrite,
  )
  _output.say(f'Wrote model.safetensors and config.json to {args.dest}.')
  return 0
