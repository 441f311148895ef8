"""`trainstate plan`."""

import argparse
import dataclasses
import functools
from typing import Any

import jax

from trainstate import memory
from trainstate import partitioning
from trainstate._state import _summary
from trainstate._tree import _trees
from trainstate.cli import _charts
from trainstate.cli import _gin
from trainstate.cli import _output
from trainstate.experiment import steps
from trainstate.experiment import tpu

_PARTS = ('params', 'slots', 'gradients', 'extras', 'total')
_CAVEAT = 'Activations are not counted.'


def add_arguments(parser: argparse.ArgumentParser) -> None:
  add = parser.add_argument
  _gin.add_arguments(parser)
  add('--devices', type=int, metavar='N', help='the number of devices')
  add('--hbm_gb', type=float, metavar='G', help='the GiB of memory on each')
  add('--tpu', metavar='SLICE', help='also compile the step for, say, v5e:4x4')
  add('--json', action='store_true', help='print JSON')


def plan(args: argparse.Namespace) -> int:
  """List the memory that each layout of a config needs on a device."""
  if args.devices is None and args.tpu is None:
    raise ValueError('Give --devices N, or --tpu with a slice such as v5e:4x4.')
  if args.hbm_gb is not None and not args.hbm_gb > 0:
    raise ValueError('--hbm_gb has to be above 0.')
  experiment = _gin.experiment(args)
  described = [] if args.tpu is None else tpu.describe_devices(args.tpu)
  count = len(described) if args.devices is None else args.devices
  if described and count != len(described):
    raise ValueError(
      f'{args.tpu} has {len(described)} devices. Leave out --devices.'
    )
  state = jax.eval_shape(functools.partial(steps.make_state, experiment))
  standard = dict(partitioning.standard_logical_axis_rules())
  rules = experiment.partitioner.logical_axis_rules
  layouts = memory.plan(
    state, count, additional_rules=[r for r in rules if r[0] not in standard]
  )
  compiled = tpu.compile_step(experiment, described) if described else None
  parameters = sum(x.size for x in jax.tree.leaves(state.params))
  if args.json:
    _output.say_json(
      {
        'parameters': parameters,
        'devices': count,
        'hbm_gb': args.hbm_gb,
        'note': f'Sizes are bytes on each device. {_CAVEAT}',
        'layouts': [_as_json(layout, args.hbm_gb) for layout in layouts],
        'tpu': compiled and {'topology': args.tpu, **compiled},
      }
    )
    return 0
  _output.say(
    f'{parameters:,} parameters on {count} devices, in GiB on each:\n'
  )
  _say_layouts(layouts, args.hbm_gb)
  if compiled:
    _say_compiled(args.tpu, compiled)
  return 0


def _as_json(layout: memory.Layout, hbm_gb: float | None) -> dict[str, Any]:
  fits = None if hbm_gb is None else layout.fits(hbm_gb)
  return {**dataclasses.asdict(layout), 'total': layout.total, 'fits': fits}


def _say_layouts(layouts: list[memory.Layout], hbm_gb: float | None) -> None:
  """Prints the memory that each layout needs, and why others are impossible."""
  possible = [layout for layout in layouts if layout.problem is None]
  _output.say_table(
    [
      'data',
      'model',
      'dims',
      'ZeRO-1',
      *_PARTS,
      'fits' if hbm_gb else '',
      'large and replicated',
    ],
    [
      [
        x.data,
        x.model,
        f'{x.parameter_partitioning_dims}D',
        'yes' if x.shard_optimizer_state else 'no',
        *[f'{getattr(x, part) / 2**30:.3f}' for part in _PARTS],
        '' if hbm_gb is None else 'yes' if x.fits(hbm_gb) else 'no',
        _replicated(x),
      ]
      for x in possible
    ],
    right=[0, 1, *range(4, 9)],
  )
  if possible:
    _say_bars(possible, hbm_gb)
  _output.say()
  problems: dict[Any, Any] = {}
  for x in layouts:
    if x.problem:
      problems.setdefault((x.data, x.model, x.problem.partition('. ')[0]), x)
  for (data, model, reason), x in problems.items():
    which = ' in 2D' if x.parameter_partitioning_dims == 2 else ''
    _output.say(f'Not possible, {data} x {model}{which}: {reason}.')
  if hbm_gb is not None:
    count = sum(layout.fits(hbm_gb) for layout in possible)
    _output.say(f'{count} of {len(possible)} layouts fit in {hbm_gb:g} GiB.')
  _output.say(_CAVEAT)


def _say_bars(layouts: list[memory.Layout], hbm_gb: float | None) -> None:
  """Prints a bar chart of the memory that each layout needs."""
  parts = _PARTS[:-1]
  rows = [
    (
      f'{x.data} x {x.model} {x.parameter_partitioning_dims}D'
      + (' ZeRO-1' if x.shard_optimizer_state else ''),
      [getattr(x, part) for part in parts],
    )
    for x in layouts
  ]
  limit = None if hbm_gb is None else hbm_gb * 2**30
  _output.say('\n'.join(['', *_charts.bars(rows, parts, limit)]))


def _replicated(layout: memory.Layout) -> str:
  """Names a layout's largest replicated leaf, and counts the others."""
  if not layout.replicated:
    return ''
  leaves = sorted(layout.replicated.items(), key=lambda item: -item[1])
  return _trees.listing(
    (f'{path} ({_summary.format_bytes(size)})' for path, size in leaves),
    limit=1,
  )


def _say_compiled(topology: str, compiled: dict[str, Any]) -> None:
  """Prints whether the step that was compiled for a TPU fits its memory."""
  mesh = ' x '.join(f'{n} {axis}' for axis, n in compiled['mesh'].items())
  _output.say(
    f"\nThe config's step on {topology} ({mesh}), compiled and not run:"
  )
  if compiled['problem']:
    _output.say(f'It does not fit. {compiled["problem"]}')
  else:
    peak = compiled['peak_bytes'] / 2**30
    _output.say(
      f'It fits, with a peak of {peak:.2f} GiB on each device, '
      'activations included.'
    )
