"""Measures peak resident memory with a 2 GB state. It needs Linux."""

import contextlib
import io
import pathlib
import re
import subprocess
import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import states
import trainstate
from trainstate import checkpoints
from trainstate import cli

SHAPE, COUNT = (4096, 4096), 10
LEAF = SHAPE[0] * SHAPE[1] * 4
STATE = 3 * COUNT * LEAF  # The parameters, and Adam's two moments.


def counter(file: str, name: str) -> int:
  """Reads a counter from a file in /proc/self, in bytes."""
  text = pathlib.Path('/proc/self', file).read_text()
  match: Any = re.search(rf'{name}:\s*(\d+)( kB)?', text)
  return int(match[1]) * (1024 if match[2] else 1)


def make_state(shape: tuple[int, int] = SHAPE) -> Any:
  variables = states.layers(
    COUNT,
    lambda i: jnp.sin(i + jnp.arange(shape[0])[:, None] * jnp.arange(shape[1])),
  )
  return trainstate.TrainState.create(
    trainstate.optimizers.adam(0.1), variables
  )


def many_saves(folder: pathlib.Path) -> None:
  state, sizes = make_state((512, 512)), []
  with checkpoints.CheckpointManager(folder / 'many', keep=2) as manager:
    for step in range(220):
      manager.save(step, state)
      manager.wait()
      sizes.append(counter('status', 'VmRSS') / 2**20)
  print(
    f'200 saves of 31 MB: resident size '
    f'from {sizes[19]:.0f} to {sizes[-1]:.0f} MiB'
  )


def measure(task: str, folder: pathlib.Path) -> None:
  jax.config.update('jax_num_cpu_devices', 4)
  partitioner, path = (
    trainstate.partitioning.PjitPartitioner(4),
    folder / 'state',
  )
  target = partitioner.abstract_init(make_state)
  before, read = counter('status', 'VmRSS'), counter('io', 'rchar')
  unit, name = STATE, 'the state'
  if task == 'init':
    state = jax.block_until_ready(partitioner.init(make_state))
  elif task == 'restore':
    jax.block_until_ready(checkpoints.restore(path, target).state)
  elif task == 'parameters':
    checkpoints.restore(path, target.for_inference())
    share = (counter('io', 'rchar') - read) / (COUNT * LEAF)
    return print(f'restore of the parameters: reads {share:.3f} x their bytes')
  elif task == 'saves':
    return many_saves(folder)
  else:
    unit, name = LEAF, 'the largest leaf'
    command, *to = task.split()
    more = {'verify': [], 'diff': [path], 'convert': [folder / task, *to]}[
      command
    ]
    with contextlib.redirect_stdout(io.StringIO()):
      assert cli.main([command, str(path), *map(str, more)]) == 0
  peak = (counter('status', 'VmHWM') - before) / unit
  aim = ' (<= 2)' if task.startswith('convert') else ''
  print(f'{task}: peak of {peak:.2f} x {name}{aim}')
  if task == 'init':
    checkpoints.save(path, state)


def main() -> None:
  formats = ('trainstate', 'orbax', 'safetensors', 'msgpack')
  converts = [f'convert --to {to}' for to in formats]
  with tempfile.TemporaryDirectory() as folder:
    for task in (
      'init',
      'restore',
      'parameters',
      'verify',
      'diff',
      *converts,
      'saves',
    ):
      subprocess.run(
        [sys.executable, '-m', 'benchmarks.memory', task, folder], check=True
      )
      subprocess.run(['rm', '-rf', pathlib.Path(folder, task)], check=True)


if __name__ == '__main__':
  measure(sys.argv[1], pathlib.Path(sys.argv[2])) if sys.argv[1:] else main()
