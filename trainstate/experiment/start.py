"""Finds a run's first state: its last step, given weights, or a new one."""

import dataclasses
import functools
import json
from typing import Any

from trainstate import checkpoints
from trainstate.experiment import config
from trainstate.experiment import hub
from trainstate.experiment import steps

# Settings of the model that may change in the course of a run.
_FREE = ('dropout_rate', 'dtype')
#: Extras can be switched on and off between runs, and so can the precision.
RESUME_RULES: dict[str, Any] = dict(
  allow_missing='extras/.*', allow_unused='extras/.*', cast=True
)


def model_metadata(experiment: config.Experiment) -> dict[str, Any]:
  """Returns the model's settings as JSON, for a checkpoint's metadata."""
  return json.loads(json.dumps(dataclasses.asdict(experiment.model)))


def first_state(
  experiment: config.Experiment, manager: checkpoints.CheckpointManager
) -> tuple[steps.State, dict[str, Any]]:
  """Returns the state to start from, and its metadata if it is resumed."""
  make_state = functools.partial(steps.make_state, experiment)
  if manager.latest_step() is not None:
    info = checkpoints.inspect(manager.directory)
    _check_model(experiment, info)
    _check_guard(experiment, info)
  elif experiment.pretrained or experiment.init_checkpoint:
    return _warm_start(experiment), {}
  result = checkpoints.restore_or_init(
    manager.directory,
    make_state,
    partitioner=experiment.partitioner,
    **RESUME_RULES,
  )
  return result.state, result.metadata


def _warm_start(experiment: config.Experiment) -> steps.State:
  """Returns a state at step 0 with the parameters of a pretrained model."""
  name = experiment.pretrained
  try:
    return checkpoints.restore_or_init(
      hub.weights(name) if name else str(experiment.init_checkpoint),
      functools.partial(steps.make_state, experiment),
      partitioner=experiment.partitioner,
      required=True,
      params_only=True,
      cast=True,
      weight_map=hub.weight_map() if name else None,
    ).state
  except checkpoints.CheckpointError as error:
    if error.report is None:
      raise
    # Its advice is about arguments that the trainer's user cannot pass.
    macro = 'PRETRAINED' if name else 'INIT_CHECKPOINT'
    raise checkpoints.CheckpointError(
      f'{error.problem}\nThe gin files and bindings have to describe the model '
      f'that {macro} names.'
    ) from error


def _check_model(
  experiment: config.Experiment, info: checkpoints.CheckpointInfo
) -> None:
  """Raises if the model or optimizer differs from the checkpoint's.

  This also catches changes that leave every shape as it was.
  """
  old = info.metadata.get('model', {})
  changes = [
    f'{name} was {old[name]} and is now {value}'
    for name, value in model_metadata(experiment).items()
    if name not in _FREE and old.get(name, value) != value
  ]
  if info.optimizer not in (None, experiment.optimizer.name):
    changes.append(
      f'the optimizer was {info.optimizer} and is now '
      f'{experiment.optimizer.name}'
    )
  if changes:
    raise ValueError(
      f'Cannot resume from {info.path}, because the model has changed: '
      f'{"; ".join(changes)}. Pass the same gin files and bindings as before '
      "(the run's config.gin has them), or use another --workdir."
    )


def _check_guard(
  experiment: config.Experiment, info: checkpoints.CheckpointInfo
) -> None:
  """Raises if switching the guard off would lose the position in the data."""
  path = 'extras/guard/offset'
  if experiment.guard or path not in info.leaves:
    return
  if checkpoints.load(info.path, select=path)['extras']['guard']['offset']:
    raise ValueError(
      f'{info.path} is of a run that has rolled back, and without its guard it '
      'would read the same batches again. Keep GUARD = True.'
    )
