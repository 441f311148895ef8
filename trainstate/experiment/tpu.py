"""Compiles the training step for a TPU slice, without needing the hardware."""

import dataclasses
import functools
import importlib.util
import os
import re
from typing import Any

import jax
from jax.experimental import topologies

from trainstate.experiment import config
from trainstate.experiment import steps


def describe_devices(topology: str) -> list[Any]:
  """Returns compile-only devices for a TPU topology such as `v5e:4x4`."""
  if not re.fullmatch(r'\w+:[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}', topology):
    raise ValueError(
      f'{topology!r} is not a topology such as v5e:4x4 or v4:2x2x4.'
    )
  if importlib.util.find_spec('libtpu') is None:
    raise ValueError(
      "--tpu needs libtpu, from the `tpu` extra: pip install '.[tpu]'."
    )
  # Without this, libtpu asks a cloud metadata server what machine it is on.
  os.environ['TPU_SKIP_MDS_QUERY'] = '1'
  os.environ.setdefault('TPU_LOG_DIR', 'disabled')
  os.environ.setdefault('TPU_ACCELERATOR_TYPE', 'v5litepod-4')
  os.environ.setdefault('TPU_WORKER_HOSTNAMES', 'localhost')
  # These run with one device to a chip, but are described with two by default.
  paired = topology.startswith(('v4:', 'v5p:'))
  options = {'chip_config_name': 'megacore'} if paired else {}
  try:
    return list(
      topologies.get_topology_desc(topology, 'tpu', **options).devices
    )
  except RuntimeError as error:
    reason = str(error).splitlines()[0]
    raise ValueError(f'libtpu knows no {topology}: {reason}') from error


def compile_step(
  experiment: config.Experiment, devices: list[Any]
) -> dict[str, Any]:
  """Compiles the training step for `devices`, and reports its memory use.

  The result has the `mesh`, and either a device's `peak_bytes` or the `problem`
  if the step does not fit.
  """
  partitioner = experiment.partitioner._on(devices)
  experiment = dataclasses.replace(experiment, partitioner=partitioner)
  steps.check_batch_size(experiment)
  state = partitioner.abstract_init(
    functools.partial(steps.make_state, experiment)
  )
  batch = jax.tree.map(
    lambda x: jax.ShapeDtypeStruct(
      (experiment.batch_size, x.shape[1]), x.dtype
    ),
    experiment.task.pack([((), ())]),
  )
  train_step, _ = steps.partition(experiment, state)
  result = {
    'mesh': dict(partitioner.mesh.shape),
    'peak_bytes': None,
    'problem': None,
  }
  try:
    memory = partitioner.compile(train_step, state, batch).memory_analysis()
  except jax.errors.JaxRuntimeError as error:
    if 'RESOURCE_EXHAUSTED' not in str(error):
      raise
    return {**result, 'problem': str(error).splitlines()[0]}
  assert memory is not None
  return {**result, 'peak_bytes': memory.peak_memory_in_bytes}
