"""The training loop."""

from collections.abc import Callable
import contextlib
import dataclasses
import itertools
import pathlib
import time
from typing import Any

import jax

from trainstate import checkpoints
from trainstate.experiment import config
from trainstate.experiment import data
from trainstate.experiment import records
from trainstate.experiment import start
from trainstate.experiment import steps

# Called with the step reached, and its metrics if it is one that is logged.
Progress = Callable[[int, dict[str, float] | None], None]


class DivergedError(Exception):
  """The loss or the state is no longer finite."""


@dataclasses.dataclass(frozen=True)
class Outcome:
  first_step: int
  step: int
  preempted: bool


def train(
  experiment: config.Experiment, workdir: pathlib.Path, progress: Progress
) -> Outcome:
  """Trains, or goes on training, up to `experiment.steps` or a signal."""
  began = time.monotonic()
  steps.check_batch_size(experiment)
  batches = _Batches(experiment)
  with contextlib.ExitStack() as stack:
    manager = checkpoints.CheckpointManager(
      workdir / 'checkpoints',
      keep=experiment.keep,
      keep_best=experiment.keep_best,
      best_metric='eval_loss',
    )
    stack.enter_context(manager).claim()
    state, past = start.first_state(experiment, manager)
    train_step, eval_step = steps.partition(experiment, state)
    first = int(state.step)
    log = records.Records(workdir, first, experiment.tensorboard)
    stack.callback(log.close)
    progress(first, None)
    model = start.model_metadata(experiment)

    def metadata(preempted: bool) -> dict[str, Any]:
      return {
        'model': model,
        'preemptions': past.get('preemptions', 0) + preempted,
        'seconds': past.get('seconds', 0) + time.monotonic() - began,
      }

    batch = batches.get(first)
    scores: dict[str, float] = {}
    for step in itertools.count(first):
      if manager.save_if_preempted(
        step, state, metadata=metadata(True), metrics=scores
      ):
        return Outcome(first, step, preempted=True)
      if scores or first < step == experiment.steps:
        scores = scores or _evaluate(eval_step, state, batches)
        manager.save(step, state, metadata=metadata(False), metrics=scores)
      if step >= experiment.steps:
        break

      state, report = train_step(state, batch)
      done = step + 1
      batch = batches.get(done)  # The devices are busy meanwhile.
      if not report.pop('finite'):
        raise DivergedError(
          f'Step {done} gave a loss of {float(report["loss"])}, and that or '
          'the state is not finite. Stopped without saving it. Lower '
          'LEARNING_RATE or, for float16, set LOSS_SCALE = True.'
        )
      due = done % experiment.save_every == 0
      scores = _evaluate(eval_step, state, batches) if due else {}
      values = None
      if due or done == 1 or done % experiment.log_every == 0:
        values = {name: float(x) for name, x in report.items()} | scores
        log.write(done, values, state.extras.get('statistics'))
      progress(done, values)
    return Outcome(first, step, preempted=False)


class _Batches:
  """Global batches, of which each host reads only its own examples."""

  def __init__(self, experiment: config.Experiment):
    self.experiment = experiment
    self._dataset = data.Dataset(experiment.task)
    if self._dataset.vocab_size > experiment.model.vocab_size:
      raise ValueError(
        f'The data has {self._dataset.vocab_size} tokens, and the model only '
        f'{experiment.model.vocab_size}. Raise T5Config.vocab_size.'
      )

  def get(self, step: int, held_out: bool = False) -> Any:
    partitioner, size = self.experiment.partitioner, self.experiment.batch_size
    share = size // partitioner.data_shards
    first = step * size + partitioner.data_shard_id * share
    positions = range(first, first + share)
    local = self._dataset.batch(self.experiment.seed, positions, held_out)
    return partitioner.make_global_batch(local)


def _evaluate(
  eval_step: Any, state: steps.State, batches: _Batches
) -> dict[str, float]:
  totals: dict[str, Any] = {}
  for i in range(batches.experiment.eval_batches):
    results = jax.device_get(eval_step(state, batches.get(i, held_out=True)))
    for name, average in results.items():
      totals[name] = totals[name].merge(average) if i else average
  return {name: float(average.compute()) for name, average in totals.items()}
