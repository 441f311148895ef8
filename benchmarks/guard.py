"""Measures what a guard adds to a step, and the health check to a save."""

from collections.abc import Callable
import functools
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks import adapters
from benchmarks import states
from benchmarks import timing
import trainstate
from trainstate import extras
from trainstate import optimizers
from trainstate.checkpoints._save import _health
from trainstate.experiment import data
from trainstate.experiment import steps

# A batch this small makes the guard's share of the step large.
EXAMPLES, INPUT_LENGTH, TARGET_LENGTH = 2, 128, 32


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state: Any, batch: Any) -> Any:
  def loss(params: Any) -> jax.Array:
    return steps.token_loss(states.T5_SMALL, params, batch).compute()

  value, grads = jax.value_and_grad(loss)(state.params)
  return extras.apply_gradient(state, grads, value=value)


@functools.partial(jax.jit, donate_argnums=0)
def update(state: Any, grads: Any) -> Any:
  return extras.apply_gradient(state, grads, value=1.0)


def guarded(state: Any) -> Any:
  return state.replace_extras(guard=extras.Guard.create())


def report_memory(label: str, state: Any, compiled: list[Any]) -> None:
  """Prints what XLA allocates for a function, without a guard and with one."""
  without, with_guard = (
    timing.allocated_bytes(x.memory_analysis()) for x in compiled
  )
  size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
  print(
    f'Peak of {label}: {with_guard / 1e6:.0f} MB with a guard and '
    f'{without / 1e6:.0f} MB without, for a state of {size / 1e6:.0f} MB',
    flush=True,
  )


def real(state: Any) -> Any:
  """Fills an abstract state with small random parameters and zero slots."""
  zeros = jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype), state)
  params = states.random_like(state.params)
  return zeros.replace_params(jax.tree.map(lambda x: (x - 0.5) / 16, params))


def timed_step(step: Any, state: Any, batch: Any) -> Callable[[], float]:
  def work() -> None:
    nonlocal state
    state = jax.block_until_ready(step(state, batch))
    if 'guard' in state.extras and state.extras['guard'].skipped:
      raise RuntimeError('A step was skipped, and so its time means nothing.')

  return lambda: timing.seconds(work)


def report_step(state: Any) -> None:
  rng = np.random.default_rng(0)
  task = data.Task(input_length=INPUT_LENGTH, target_length=TARGET_LENGTH)
  batch = task.pack([rng.integers(2, 32000, (2, 512))] * EXAMPLES)
  pair = state, guarded(state)
  compiled = [train_step.lower(x, batch).compile() for x in pair]
  report_memory('a step with Adafactor', state, compiled)
  rivals = {
    name: timed_step(step, real(x), batch)
    for name, step, x in zip(('plain', 'guarded'), compiled, pair)
  }
  times = timing.in_turn(rivals, 7)
  label = 'Step of t5-small, with a guard / without'
  timing.report(label, times['guarded'], times['plain'], '1.05')


def report_update(params: Any) -> None:
  state = jax.eval_shape(
    lambda x: trainstate.TrainState.create(optimizers.adamw(1e-3), x),
    {'params': params},
  )
  compiled = [
    update.lower(x, params).compile() for x in (state, guarded(state))
  ]
  report_memory("AdamW's update", state, compiled)


def report_save(label: str, state: Any, **options: int) -> None:
  blocked = functools.partial(adapters.blocked, state, **options)

  def blocked_without_judging() -> float:
    with mock.patch.object(_health, 'Judge', NoJudge):
      return blocked()

  times = timing.in_turn({'on': blocked, 'off': blocked_without_judging}, 9)
  timing.report(f'{label}, judged / not', times['on'], times['off'], '1.10')


class NoJudge:
  """Replaces a save's health check with one that does nothing."""

  healthy = None

  def __init__(self, *_: object):
    pass

  def look_at(self, *_: object) -> None:
    pass


def main() -> None:
  state = states.t5_small()
  report_step(state)
  report_update(state.params)
  state = real(guarded(state))
  report_save('Blocked by a save', state)
  report_save('The same with 64 MiB of memory', state, max_host_bytes=64 << 20)


if __name__ == '__main__':
  main()
