"""The files in which a run records its progress. Process 0 writes them."""

import json
import math
import os
import pathlib
from typing import Any

import jax

from trainstate import checkpoints
from trainstate import gin_utils


class Records:
  """`config.gin`, `metrics.jsonl`, `statistics.log` and `tensorboard/`."""

  def __init__(self, workdir: pathlib.Path, step: int, tensorboard: bool):
    """Forgets what was recorded after `step`, which is about to run again."""
    self._metrics = workdir / 'metrics.jsonl'
    self._statistics = checkpoints.PytreeLog(workdir / 'statistics.log')
    self._active = jax.process_index() == 0
    self._events = None
    if not self._active:
      return
    if tensorboard:
      self._events = _event_writer(workdir / 'tensorboard', step)
    gin_utils.summarize_gin_config(workdir, None, step)
    self._statistics.truncate(step)
    self._metrics.touch()
    keep = 0
    for line in self._metrics.read_bytes().splitlines(keepends=True):
      if not line.endswith(b'\n') or _step_of(line) > step:
        break
      keep += len(line)
    os.truncate(self._metrics, keep)

  def write(self, step: int, values: dict[str, float], statistics: Any) -> None:
    if not self._active:
      return
    # JSON has no NaN.
    row = {name: x if math.isfinite(x) else None for name, x in values.items()}
    with self._metrics.open('a') as file:
      file.write(json.dumps({'step': step, **row}) + '\n')
    if statistics is not None:
      self._statistics.append(step, statistics.values)
    if self._events is not None:
      for name, value in values.items():
        self._events.add_scalar(name, value, step)

  def close(self) -> None:
    if self._events is not None:
      self._events.close()


def _step_of(line: bytes) -> int:
  try:
    return int(json.loads(line)['step'])
  except (ValueError, LookupError, TypeError):
    return 0  # Someone else's line, which stays.


def _event_writer(folder: pathlib.Path, step: int) -> Any:
  try:
    import tensorboardX
  except ImportError:
    raise ValueError(
      'TensorBoard output needs the `tensorboard` extra: pip install '
      "'.[tensorboard]'."
    ) from None
  return tensorboardX.SummaryWriter(
    str(folder), purge_step=step + 1, flush_secs=10
  )
