"""`trainstate convert`, `trainstate average` and `trainstate export`."""

import argparse
import os
import tempfile

from trainstate import checkpoints
from trainstate._state import _summary
from trainstate.checkpoints._storage import plain_files
from trainstate.cli import _output
from trainstate.experiment import hub

_MAX_TABLE_BYTES = 16 << 20

_FORMATS = ('trainstate', 'orbax', 'safetensors', 'msgpack')


def _add_source_arguments(parser: argparse.ArgumentParser) -> None:
  add = parser.add_argument
  add('source', help='a run folder, a step folder or a file')
  add('--step', type=int, help="a run's step; by default the latest")


def _add_dest_arguments(parser: argparse.ArgumentParser) -> None:
  add = parser.add_argument
  add('dest', help='where to write')
  add(
    '--dtype',
    choices=('float32', 'bfloat16', 'float16'),
    help='cast the parameters',
  )
  add('--overwrite', action='store_true', help='replace a checkpoint at dest')


def _add_params_only(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    '--params_only', action='store_true', help='keep only the model'
  )


def add_convert_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument('--to', required=True, choices=_FORMATS)
  parser.add_argument(
    '--weight_map',
    metavar='FILE',
    help="a JSON table that turns the source's tensors into ours",
  )
  _add_params_only(parser)
  _add_source_arguments(parser)
  _add_dest_arguments(parser)


def _weight_map(file: str) -> checkpoints.WeightMap:
  """Reads a weight map from a JSON file, on a local disk or in a bucket."""
  if plain_files.is_local(file):
    return checkpoints.WeightMap.from_json(file)
  if not 0 < plain_files.size(file) <= _MAX_TABLE_BYTES:
    raise ValueError(f'The weight map {file} is missing, empty or over 16 MiB.')
  with tempfile.TemporaryDirectory() as folder:
    copy = os.path.join(folder, os.path.basename(file))
    plain_files.write(copy, plain_files.read(file) or b'')
    return checkpoints.WeightMap.from_json(copy)


def convert(args: argparse.Namespace) -> int:
  """Copy a checkpoint into another format, one leaf at a time."""
  file = args.weight_map
  table = None if file is None else _weight_map(file)
  source = checkpoints.inspect(args.source, step=args.step).path
  size = _write('Converting', source, args, table)
  _output.say(f'Wrote {size} from {source} to {args.dest}.')
  return 0


def _write(
  label: str,
  source: os.PathLike[str] | list[str],
  args: argparse.Namespace,
  weight_map: checkpoints.WeightMap | None = None,
) -> str:
  """Converts checkpoints as the flags say, and returns the size as text."""
  with _output.ByteBar(label) as bar:
    checkpoints.convert(
      source,
      args.dest,
      to=args.to,
      params_only=args.params_only,
      dtype=args.dtype,
      weight_map=weight_map,
      overwrite=args.overwrite,
      progress=bar,
    )
  return _summary.format_bytes(bar.total)


def add_average_arguments(parser: argparse.ArgumentParser) -> None:
  add = parser.add_argument
  add('sources', nargs='+', help='step folders or files; with --last, one run')
  add('--last', type=int, metavar='N', help='the last N steps of the run')
  add('--to', choices=_FORMATS, default='trainstate')
  _add_params_only(parser)
  _add_dest_arguments(parser)


def average(args: argparse.Namespace) -> int:
  """Write the mean of the parameters of several checkpoints."""
  if args.last is not None:
    sources = _last_steps(args.sources, args.last)
  elif len(args.sources) > 1:
    sources = args.sources
  else:
    raise ValueError(
      'Give two or more checkpoints and then where to write, or a run and '
      '--last N.'
    )
  size = _write('Averaging', sources, args)
  _output.say(f'Wrote {size} to {args.dest}, with the mean of:')
  for source in sources:
    _output.say(f'  {source}')
  return 0


def _last_steps(runs: list[str], count: int) -> list[str]:
  """Returns the paths of the last `count` checkpoints of a run."""
  if len(runs) > 1 or count < 1:
    raise ValueError('--last takes a number above 0, and one run.')
  steps = checkpoints.all_steps(runs[0])
  if len(steps) < count:
    raise ValueError(
      f'{runs[0]} has {len(steps)} finished steps, {steps}, and not {count}.'
    )
  return [
    str(checkpoints.inspect(runs[0], step=step).path) for step in steps[-count:]
  ]


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    '--ema', action='store_true', help='the averaged parameters'
  )
  _add_source_arguments(parser)
  _add_dest_arguments(parser)


def export(args: argparse.Namespace) -> int:
  """Write a T5 from `train` as a Hugging Face model."""
  info = checkpoints.inspect(args.source, step=args.step)
  with _output.ByteBar('Exporting') as progress:
    hub.export(
      info,
      args.dest,
      ema=args.ema,
      dtype=args.dtype,
      overwrite=args.overwrite,
      progress=progress,
    )
  _output.say(f'Wrote model.safetensors and config.json to {args.dest}.')
  return 0
