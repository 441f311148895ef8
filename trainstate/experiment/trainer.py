"""The training loop."""

from collections.abc import Callable
import contextlib
import dataclasses
import time
from typing import Any

from absl import logging
from etils import epath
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
  """The first and last step of a training job, and whether it was preempted."""

  first_step: int
  step: int
  preempted: bool


def train(
  experiment: config.Experiment,
  workdir: epath.Path,
  progress: Progress,
  announce: Callable[[str], None] = logging.warning,
) -> Outcome:
  """Trains, or goes on training, up to `experiment.steps` or a signal.

  `announce` is given a sentence on each skipped step and each rollback.
  """
  began = time.monotonic()
  steps.check_batch_size(experiment)
  batches = _Batches(experiment)
  with contextlib.ExitStack() as stack:
    manager = checkpoints.CheckpointManager(
      workdir / 'checkpoints',
      keep=experiment.keep,
      keep_best=experiment.keep_best,
      best_metric='eval_loss',
      every_steps=experiment.save_every,
    )
    stack.enter_context(manager).claim()
    state, past = start.first_state(experiment, manager)
    train_step, eval_step = steps.partition(experiment, state)
    first = int(state.step)
    log = records.Records(workdir, first, experiment.tensorboard)
    stack.callback(log.close)
    progress(first, None)
    model = start.model_metadata(experiment)

    def metadata() -> dict[str, Any]:
      return {
        'model': model,
        'preemptions': past.get('preemptions', 0) + manager.preempted,
        'seconds': past.get('seconds', 0) + time.monotonic() - began,
      }

    if experiment.guard and manager.latest_step() is None:
      manager.save(first, state, metadata=metadata())  # To roll back to.
    offset, skipped = _counts(state)
    step, batch = first, batches.get(first + offset)
    while step < experiment.steps and not manager.preempted:
      state, report = train_step(state, batch)
      step += 1
      batch = batches.get(step + offset)  # The devices are busy meanwhile.
      if int(report.get('skipped', 0)) > skipped:
        skipped += 1
        announce(
          f'Skipped step {step}, with a loss of {float(report["loss"]):.4g} '
          f'and a gradient norm of {float(report["gradient_norm"]):.4g}.'
        )
      if not report.pop('finite'):
        state = _recover(experiment, manager, state, float(report['loss']))
        announce(f'Diverged at step {step}. Rolled back to step {state.step}.')
        step, (offset, skipped) = int(state.step), _counts(state)
        batch = batches.get(step + offset)
        log.rewind(step)
        continue
      due, last = step % experiment.save_every == 0, step == experiment.steps
      scores = _evaluate(eval_step, state, batches) if due or last else {}
      values = None
      if due or step == 1 or step % experiment.log_every == 0:
        values = {name: float(x) for name, x in report.items()}
        values |= scores if due else {}  # The rows do not depend on --steps.
        log.write(step, values, state.extras.get('statistics'))
      progress(step, values)
      if last:  # A signal during this save is answered by the call below.
        manager.save(step, state, metadata=metadata(), metrics=scores)
        manager.wait()
      manager.maybe_save(step, state, metadata=metadata, metrics=scores)
    return Outcome(first, step, preempted=step < experiment.steps)


def _counts(state: steps.State) -> tuple[int, int]:
  """Returns the guard's `offset` and `skipped`, or zeros if there is none."""
  guard = state.extras.get('guard')
  return (0, 0) if guard is None else (int(guard.offset), int(guard.skipped))


def _recover(
  experiment: config.Experiment,
  manager: checkpoints.CheckpointManager,
  state: steps.State,
  loss: float,
) -> steps.State:
  """Rolls a diverged run back, or raises if that is not allowed or possible."""
  if not experiment.guard:
    raise DivergedError(
      f'Step {state.step} gave a loss of {loss}, and that or the state is not '
      'finite. Stopped without saving it. Lower LEARNING_RATE or, for float16, '
      'set LOSS_SCALE = True.'
    )
  advice = (
    f'It has reached MAX_ROLLBACKS = {experiment.max_rollbacks}. Lower '
    'LEARNING_RATE, or raise that limit.'
  )
  if int(state.extras['guard'].rollbacks) < experiment.max_rollbacks:
    try:
      margin = experiment.rollback_margin
      return manager.roll_back(state, margin, **start.RESUME_RULES).state
    except checkpoints.CheckpointError as error:
      advice = str(error)
      if 'margin' in error.advice:
        advice = f'{error.problem} Lower ROLLBACK_MARGIN, or raise KEEP.'
  last = manager.last_healthy_step()
  healthy = 'No step is marked as healthy.'
  if last is not None:
    healthy = f'The last healthy step is {last}.'
  raise DivergedError(
    f'The run diverged at step {state.step}. {healthy} {advice}'
  )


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
    """Returns the sharded batch for a step, of training or held-out data."""
    partitioner, size = self.experiment.partitioner, self.experiment.batch_size
    share = size // partitioner.data_shards
    first = step * size + partitioner.data_shard_id * share
    positions = range(first, first + share)
    local = self._dataset.batch(self.experiment.seed, positions, held_out)
    return partitioner.make_global_batch(local)


def _evaluate(
  eval_step: Any, state: steps.State, batches: _Batches
) -> dict[str, float]:
  """Returns the evaluation metrics, averaged over the held-out batches."""
  totals: dict[str, Any] = {}
  for i in range(batches.experiment.eval_batches):
    results = jax.device_get(eval_step(state, batches.get(i, held_out=True)))
    for name, average in results.items():
      totals[name] = totals[name].merge(average) if i else average
  return {name: float(average.compute()) for name, average in totals.items()}
