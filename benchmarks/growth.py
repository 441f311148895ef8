"""Measures how times grow with ten times the leaves, or the bytes."""

import functools
import os
import pathlib
import shutil
import statistics
import tempfile
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import states
from benchmarks import timing
import trainstate
from trainstate import checkpoints


def tasks(
  count: int, shape: tuple[int, int], folder: pathlib.Path
) -> dict[str, Any]:
  """Returns timers for operations on an Adam state of `count` parameters."""
  variables = states.layers(count, lambda i: jnp.full(shape, float(i)))
  create = functools.partial(
    trainstate.TrainState.create, trainstate.optimizers.adam(0.1), variables
  )
  state, partitioner = create(), trainstate.partitioning.PjitPartitioner(1)

  def timed(work: Any) -> Any:
    return lambda: timing.seconds(lambda: jax.block_until_ready(work()))

  def save() -> float:
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()
    return timing.seconds(lambda: checkpoints.save(folder, state))

  return {
    'create': timed(create),
    'as_logical_axes': timed(state.as_logical_axes),
    'get_mesh_axes': timed(lambda: partitioner.get_mesh_axes(state)),
    'save': save,
    'restore': timed(lambda: checkpoints.restore(folder, state).state),
    'inspect': timed(lambda: checkpoints.inspect(folder)),
  }


def appends(file: pathlib.Path) -> None:
  log, record = checkpoints.PytreeLog(file), {'loss': jnp.ones(8), 'norm': 1.0}
  times = [
    timing.seconds(functools.partial(log.append, i, record), collect=False)
    for i in range(10_010)
  ]
  early, late = (
    statistics.median(times[n - 9 : n + 10]) * 1e6 for n in (10, 10_000)
  )
  print(
    f'append to a log: {early:.0f} us around the 10th, '
    f'{late:.0f} us around the 10,000th'
  )


def main() -> None:
  for what, small, large in (
    ('2,000 to 20,000 leaves', (667, (2, 2)), (6667, (2, 2))),
    ('126 MB to 1.26 GB', (10, (1024, 1024)), (10, (10240, 1024))),
  ):
    with tempfile.TemporaryDirectory() as temporary:
      root = pathlib.Path(temporary)
      less, more = tasks(*small, root / 'small'), tasks(*large, root / 'large')
      for name in less:
        times = timing.in_turn({'more': more[name], 'less': less[name]}, 5)
        flat = name == 'inspect' and 'GB' in what
        timing.report(
          f'{name}, {what}', *times.values(), '1' if flat else '<= 12'
        )
  with tempfile.TemporaryDirectory() as temporary:
    appends(pathlib.Path(temporary, 'log'))


if __name__ == '__main__':
  main()
