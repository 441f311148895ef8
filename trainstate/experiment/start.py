"""Finds a run's first state: its last step, given weights, or a new one."""

import dataclasses
import functools
import json
from typing import Any

from trainstate import checkpoints
from trainstate.checkpoints._restore import _resume
from trainstate.experiment import config
from trainstate.experiment import hub
from trainstate.experiment import steps

# Settings of the model that may change in the course of a run.
_FREE = ('dropout_rate', 'dtype')


def model_metadata(experiment: config.Experiment) -> dict[str, Any]:
  return json.loads(json.dumps(dataclasses.asdict(experiment.model)))


def first_state(
  experiment: config.Experiment, manager: checkpoints.CheckpointManager
) -> tuple[steps.State, dict[str, Any]]:
  """The state, and the metadata of the step that it resumes from."""
  make_state = functools.partial(steps.make_state, experiment)
  partitioner = experiment.partitioner
  warm: dict[str, Any] = dict(params_only=True, cast=True)
  if manager.latest_step() is not None:
    _check_model(experiment, checkpoints.inspect(manager.directory))
  elif experiment.pretrained:
    weights = hub.weights(experiment.pretrained, experiment.model)
    return _resume.from_source(weights, make_state, partitioner, **warm), {}
  elif path := experiment.init_checkpoint:
    return checkpoints.restore_or_init(
      path, make_state, partitioner=partitioner, required=True, **warm
    ).state, {}
  result = checkpoints.restore_or_init(
    manager.directory,
    make_state,
    partitioner=partitioner,
    # Extras can be switched on and off between runs.
    allow_missing='extras/.*',
    allow_unused='extras/.*',
  )
  return result.state, result.metadata


def _check_model(
  experiment: config.Experiment, info: checkpoints.CheckpointInfo
) -> None:
  """Also catches the changes that leave every shape as it was."""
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
