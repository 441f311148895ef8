"""`trainstate inspect`."""

import argparse
from collections.abc import Iterator
import json
import math
from multiprocessing import pool
from typing import Any
import warnings

from trainstate import checkpoints
from trainstate._state import _summary
from trainstate.cli import _charts
from trainstate.cli import _output

_THREADS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument('path', help='a run folder, a step folder or a file')
  parser.add_argument(
    '--step', type=int, help="a run's step; by default the latest"
  )
  parser.add_argument('--json', action='store_true', help='print JSON')


def inspect(args: argparse.Namespace) -> int:
  """Show what a checkpoint holds, without reading its arrays."""
  info = checkpoints.inspect(args.path, step=args.step)
  steps = checkpoints.all_steps(args.path)
  history = _history(info, steps)
  facts = {
    'path': str(info.path),
    'format': info.format,
    'step': info.step,
    'healthy': info.healthy,
    'steps': steps,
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
    _output.say_json(
      {**facts, 'history': history, 'totals': _totals(info), 'leaves': leaves}
    )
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
  for name, values in history.items():
    if len(values) > 1:
      _output.say('\n'.join(['', *_charts.curve(name, values)]))
  return 0


def _history(
  info: checkpoints.CheckpointInfo, steps: list[int]
) -> dict[str, dict[int, float]]:
  """Reads the metrics of a run's checkpoints, and returns each one by step."""

  def metrics(step: int) -> dict[str, float]:
    if step == info.step:
      return info.metrics
    try:
      folder = checkpoints.get_checkpoint_dir(info.path.parent, step)
      return checkpoints.inspect(folder).metrics
    except checkpoints.CheckpointError:
      pass  # The folder may have another name, so look it up by its step.
    try:
      return checkpoints.inspect(info.path.parent, step=step).metrics
    except (checkpoints.CheckpointError, TypeError) as error:
      warnings.warn(f'No metrics for step {step}: {error}', stacklevel=1)
      return {}

  if info.format != 'trainstate':  # No other format has any.
    return {}
  with pool.ThreadPool(_THREADS) as threads:
    found = threads.map(metrics, steps)
  history: dict[str, dict[int, float]] = {}
  for step, values in zip(steps, found):
    for name, value in values.items():
      history.setdefault(name, {})[step] = value
  return history


def _tree(info: checkpoints.CheckpointInfo) -> Iterator[list[Any]]:
  """Yields the rows of a table that shows the leaves as an indented tree."""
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
  """Sums the leaves, values and bytes of each top-level subtree, and of all."""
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
