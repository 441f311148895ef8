"""`trainstate inspect`."""

import argparse
from collections.abc import Iterator
import json
import math
from typing import Any

from trainstate import _summary
from trainstate import checkpoints
from trainstate.cli import _output


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument('path', help='a run folder, a step folder or a file')
  parser.add_argument(
    '--step', type=int, help="a run's step; by default the latest"
  )
  parser.add_argument('--json', action='store_true', help='print JSON')


def inspect(args: argparse.Namespace) -> int:
  """Show what a checkpoint holds, without reading its arrays."""
  info = checkpoints.inspect(args.path, step=args.step)
  facts = {
    'path': str(info.path),
    'format': info.format,
    'step': info.step,
    'steps': checkpoints.all_steps(args.path),
    'optimizer': info.optimizer,
    'metadata': info.metadata,
    'metrics': info.metrics,
  }
  if args.json:
    leaves = {
      path: {
        'shape': x.shape,
        'dtype': x.type_name,
        'axes': x.axes,
        'bytes': x.nbytes,
      }
      for path, x in info.leaves.items()
    }
    _output.say_json({**facts, 'totals': _totals(info), 'leaves': leaves})
    return 0
  _output.say_table(
    ['leaf', 'shape', 'dtype', 'size', 'axes'], _tree(info), [3]
  )
  _output.say()
  _output.say_table(
    ['total', 'leaves', 'values', 'size'],
    [
      [name, x['leaves'], f'{x["values"]:,}', _summary.format_bytes(x['bytes'])]
      for name, x in _totals(info).items()
    ],
    [1, 2, 3],
  )
  _output.say()
  for name, fact in facts.items():
    if fact or fact == 0:
      shown = (
        fact if isinstance(fact, str) else json.dumps(fact, ensure_ascii=False)
      )
      _output.say(f'{name}: {shown}')
  return 0


def _tree(info: checkpoints.CheckpointInfo) -> Iterator[list[Any]]:
  shown = set()
  for path, leaf in info.leaves.items():
    *parents, name = path.split('/')
    for depth, parent in enumerate(parents):
      if (prefix := tuple(parents[: depth + 1])) not in shown:
        shown.add(prefix)
        yield [f'{"  " * depth}{parent}/', '', '', '', '']
    yield [
      '  ' * len(parents) + name,
      leaf.shape if leaf.is_array else f'= {leaf.value!r:.40}',
      leaf.type_name,
      _summary.format_bytes(leaf.nbytes) if leaf.is_array else '',
      ', '.join(map(str, leaf.axes or ())),
    ]


def _totals(info: checkpoints.CheckpointInfo) -> dict[str, dict[str, int]]:
  """The sums for each subtree at the top, and for the whole."""
  groups: dict[str, list[Any]] = {}
  for path, leaf in info.leaves.items():
    if '/' in path:
      groups.setdefault(path.partition('/')[0] + '/', []).append(leaf)
  return {
    name: {
      'leaves': len(leaves),
      'values': sum(math.prod(leaf.shape) for leaf in leaves),
      'bytes': sum(leaf.nbytes for leaf in leaves),
    }
    for name, leaves in {**groups, 'all': list(info.leaves.values())}.items()
  }
