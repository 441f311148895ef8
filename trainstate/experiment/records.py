"""The files in which a run records its progress. Process 0 writes them."""

import json
import math
import os
import pathlib
import tempfile
import time
from typing import Any

from etils import epath
import jax

from trainstate import checkpoints
from trainstate import gin_utils
from trainstate.checkpoints._storage import plain_files

_METRICS = 'metrics.jsonl'
_UPLOAD_SECONDS = 10


class Records:
  """Writes a run's config, metrics, statistics and TensorBoard events."""

  def __init__(self, workdir: epath.PathLike, step: int, tensorboard: bool):
    """Opens the files, and deletes the records of the steps after `step`."""
    workdir = plain_files.absolute(workdir)
    self._statistics = checkpoints.PytreeLog(workdir / 'statistics.log')
    self._active = jax.process_index() == 0
    self._events = self._mirror = None
    if not self._active:
      return
    if not plain_files.is_local(workdir):
      self._mirror = _Mirror(workdir, _METRICS)
    folder = self._mirror.local if self._mirror else pathlib.Path(workdir)
    self._metrics = folder / _METRICS
    self._rewinds = 0
    if tensorboard:
      self._events = _event_writer(folder / 'tensorboard', step)
    gin_utils.summarize_gin_config(workdir, None, step)
    self._truncate(step)

  def rewind(self, step: int) -> None:
    """Deletes the records after `step`, to which the run has rolled back."""
    if not self._active:
      return
    self._truncate(step)
    self._rewinds += 1
    if self._events is not None:
      self._events.close()
      # A file's name has the time in seconds, so it may not be unique yet.
      folder, suffix = self._events.logdir, f'.{self._rewinds:06}'
      self._events = _event_writer(folder, step, suffix)
    if self._mirror:
      self._mirror.upload()

  def _truncate(self, step: int) -> None:
    """Removes the rows after `step` from the metrics and the statistics."""
    self._statistics.truncate(step)
    self._metrics.touch()
    keep = 0
    for line in self._metrics.read_bytes().splitlines(keepends=True):
      if not line.endswith(b'\n') or _step_of(line) > step:
        break
      keep += len(line)
    os.truncate(self._metrics, keep)

  def write(self, step: int, values: dict[str, float], statistics: Any) -> None:
    """Appends one step's metrics and statistics to the files."""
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
    # An evaluation precedes each save, and a resumed run repeats no saved step.
    if self._mirror and ('eval_loss' in values or self._mirror.is_due):
      self._mirror.upload()

  def close(self) -> None:
    if self._events is not None:
      self._events.close()
    if self._mirror:
      self._mirror.close()


class _Mirror:
  """A local folder of growing files, which are copied to a bucket.

  Attributes:
    local: The folder. It starts with a copy of the bucket's file `name`.
  """

  def __init__(self, remote: epath.Path, name: str):
    self._remote = remote
    self._temporary = tempfile.TemporaryDirectory(prefix='trainstate-')
    self.local = pathlib.Path(self._temporary.name)
    (self.local / name).write_bytes(plain_files.read(remote / name) or b'')
    self._sizes: dict[pathlib.Path, int] = {}
    self._next = time.monotonic()

  @property
  def is_due(self) -> bool:
    return time.monotonic() >= self._next

  def upload(self) -> None:
    """Uploads the files whose size has changed, and sets the next deadline."""
    began = time.monotonic()
    for file in sorted(self.local.rglob('*')):
      if file.is_file() and file.stat().st_size != self._sizes.get(file):
        content = file.read_bytes()
        plain_files.write(self._remote / file.relative_to(self.local), content)
        self._sizes[file] = len(content)
    # However long the files grow, this takes about a hundredth of the time.
    took = time.monotonic() - began
    self._next = time.monotonic() + max(_UPLOAD_SECONDS, 100 * took)

  def close(self) -> None:
    with self._temporary:
      self.upload()


def _step_of(line: bytes) -> int:
  """Returns the step in a line of `metrics.jsonl`, or 0 if it has none."""
  try:
    return int(json.loads(line)['step'])
  except (ValueError, LookupError, TypeError):
    return 0  # We did not write this line, so it is kept.


def _event_writer(folder: pathlib.Path, step: int, suffix: str = '') -> Any:
  """Opens a TensorBoard writer that hides earlier events after `step`."""
  try:
    import tensorboardX
  except ImportError:
    raise ValueError(
      'TensorBoard output needs the `tensorboard` extra: pip install '
      "'.[tensorboard]'."
    ) from None
  return tensorboardX.SummaryWriter(
    str(folder), purge_step=step + 1, flush_secs=10, filename_suffix=suffix
  )
