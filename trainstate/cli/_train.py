"""`trainstate train`."""

import argparse
import dataclasses
import os
import shlex
import sys
from typing import Any

import jax

from trainstate.checkpoints._storage import plain_files
from trainstate.cli import _gin
from trainstate.cli import _launch
from trainstate.cli import _output
from trainstate.experiment import trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
  add = parser.add_argument
  add(
    '--workdir',
    required=True,
    metavar='DIR',
    help='where the results go: a folder, or a gs:// or s3:// path',
  )
  add('--steps', type=int, metavar='N', help='the step to stop at')
  add('--data', metavar='FILE', help='text, or .jsonl with input and target')
  _gin.add_arguments(parser)
  _launch.add_arguments(parser)


def train(args: argparse.Namespace) -> int:
  """Train a T5, or resume where it stopped."""
  if not args.workdir:
    raise ValueError('--workdir has to be a folder, or a gs:// or s3:// path.')
  workdir = plain_files.absolute(args.workdir)
  _launch.start_jax(args)
  data = (
    []
    if args.data is None
    else [f'DATA = {os.fspath(plain_files.absolute(args.data))!r}']
  )
  experiment = _gin.experiment(args, *data)
  if args.steps is not None:
    experiment = dataclasses.replace(experiment, steps=args.steps)
  is_first_host = jax.process_index() == 0
  say: Any = _output.say if is_first_host else lambda _: None
  reached: list[int] = []

  with _output.bar(
    'Training', experiment.steps, enabled=is_first_host
  ) as advance:

    def progress(step: int, values: dict[str, float] | None) -> None:
      if not reached:
        mesh = experiment.partitioner.mesh
        sides = ' x '.join(f'{n} {axis}' for axis, n in mesh.shape.items())
        verb = f'Resuming from step {step}' if step else 'Starting'
        say(
          f'{verb} on a mesh of {sides} ({mesh.devices.flat[0].device_kind}).'
        )
      advance(step - max(reached, default=0))
      reached[:] = [step]
      if values:
        shown = sorted(values.items(), key=lambda item: item[0] != 'loss')
        say(f'step {step:>6}  ' + '  '.join(f'{k} {x:.4g}' for k, x in shown))

    try:
      outcome = trainer.train(experiment, workdir, progress, say)
    except trainer.DivergedError as error:
      _output.say(f'trainstate: {error}', file=sys.stderr)
      return 1
  say(_final_message(args.workdir, outcome))
  return 0


def _final_message(workdir: str, outcome: trainer.Outcome) -> str:
  """Returns the message that says how training ended, and what to do next."""
  if outcome.preempted:
    return (
      f'Stopped by a signal, and saved step {outcome.step} in {workdir}. Run '
      'the same command to go on.'
    )
  if outcome.step == outcome.first_step:
    return (
      f'{workdir} is at step {outcome.step} already. Raise --steps to go on.'
    )
  quoted = shlex.quote(workdir)
  return (
    f'Saved step {outcome.step}. The results are in {workdir}: checkpoints/, '
    'metrics.jsonl and config.gin. Try next:\n'
    f'  trainstate inspect {quoted}\n'
    f'  trainstate verify {quoted}\n'
    f'  the same command with --steps {2 * outcome.step}, to go on\n'
    '  the same with --cpu_devices 2 as well, to go on on another mesh'
  )
