"""The flags that `train` and `plan` share."""

import argparse

from trainstate.experiment import config


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    '--gin_file',
    action='append',
    default=[],
    metavar='FILE',
    help='a config, such as t5_1_1_small.gin; may be repeated',
  )
  parser.add_argument(
    '--gin_bindings',
    action='append',
    default=[],
    metavar='LINE',
    help='a line of gin; --gin.NAME=VALUE is short for it',
  )
  parser.add_argument(
    '--gin_search_paths',
    action='extend',
    default=[],
    type=lambda paths: paths.split(','),
    metavar='DIRS',
    help='where else to look for gin files, separated by commas',
  )


def experiment(args: argparse.Namespace, *bindings: str) -> config.Experiment:
  """Loads the experiment that the gin flags and `bindings` configure."""
  lines = [*args.gin_bindings, *bindings]
  return config.load(args.gin_file, lines, args.gin_search_paths)
