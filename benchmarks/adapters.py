"""Measures what fingerprinting a frozen base adds to its adapter's save."""

from collections.abc import Callable
import functools
import gc
import shutil
import tempfile
import time
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks import states
from benchmarks import timing
import trainstate
from trainstate import checkpoints
from trainstate import optimizers
from trainstate.checkpoints._formats.native import fingerprints
from trainstate.checkpoints._storage import _hosts

ADAPTER = ['target/lora/.*', 'state/.*']
Clock = Callable[[], float]


def make_state() -> Any:
  """Returns a frozen t5-small with a rank-8 adapter for each query matrix."""
  base = states.random_like(states.t5_small().params)
  lora = {
    f'query_{i}': {'a': jnp.ones((512, 8)), 'b': jnp.ones((8, 512))}
    for i in range(18)
  }
  variables = {'params': {'base': base, 'lora': lora}}
  optimizer = optimizers.adamw(1e-3)
  return trainstate.TrainState.create(optimizer, variables, wrt='lora/.*')


def blocked(
  state: Any,
  select: list[str] | None = None,
  clock: Clock = time.perf_counter,
  **options: Any,
) -> float:
  """Returns the seconds for which one save blocks its caller."""
  folder = tempfile.mkdtemp()
  with checkpoints.CheckpointManager(folder, **options) as manager:
    manager.claim()
    gc.collect()
    began = clock()
    manager.save(1, state, select=select)
    seconds = clock() - began
  shutil.rmtree(folder)
  return seconds


def report(label: str, state: Any, clock: Clock) -> None:
  def without_fingerprints() -> float:
    with mock.patch.object(fingerprints, 'is_supported', lambda _: False):
      return blocked(state, ADAPTER, clock)

  rivals = {
    'full': functools.partial(blocked, state, None, clock),
    'with': functools.partial(blocked, state, ADAPTER, clock),
    'without': without_fingerprints,
  }
  times = timing.in_turn(rivals, 15)
  added = [a - b for a, b in zip(times['with'], times['without'])]
  full = times['full']
  timing.report(f'{label}: fingerprints / full save', added, full, '0.10')
  timing.report(f"{label}: adapter's save / full save", times['with'], full)


def main() -> None:
  state = make_state()
  first = blocked(state, ADAPTER, time.perf_counter)
  print(f'The first save, which compiles, blocks for {first:.2f} s')
  report('Time blocked', state, time.perf_counter)
  # On a CPU, the devices take cores from the thread that calls `save`.
  report("The caller's CPU time", state, time.thread_time)

  # The call does not wait for the devices, but the next training step does.
  leaves = jax.tree.leaves(state.params['base'])
  base = {str(i): x for i, x in enumerate(leaves)}
  start = functools.partial(fingerprints.start, base, _hosts.Group('a save'))
  seconds = min(timing.seconds(lambda: start()()) for _ in range(5))
  size = sum(x.nbytes for x in leaves)
  print(f'On the device: {seconds * 1e3:.0f} ms for {size / 1e6:.0f} MB')


if __name__ == '__main__':
  main()
