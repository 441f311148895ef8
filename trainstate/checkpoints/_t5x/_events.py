"""Reads the values of a scalar metric from TensorBoard's event files."""

from collections.abc import Iterable, Iterator
import struct
from typing import Any
import warnings

from etils import epath
import google_crc32c
import numpy as np

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._storage import _files

# A record is its length, that length's checksum, the data and its checksum.
_HEADER = struct.Struct('<QI')
_FOOTER = struct.Struct('<I')
_DOUBLE = 2  # TensorFlow's code for float64.


def populate_metrics_for_steps(
  checkpoints_dir: epath.PathLike, metric_name: str, steps: Iterable[int]
) -> dict[int, float]:
  """Looks up a metric in the TensorBoard files of a run.

  Args:
    checkpoints_dir: The run's folder.
    metric_name: Such as `train/accuracy`, for the tag `accuracy` in the
      subfolder `train`.
    steps: The steps to look up.

  Returns:
    The value for each of the steps that has one.

  Raises:
    CheckpointError: The files cannot be read.
  """
  with _errors.translated('read the metrics in', checkpoints_dir):
    logged = scalars(_files.absolute(checkpoints_dir), metric_name)
  return {step: logged[step] for step in steps if step in logged}


def scalars(folder: epath.Path, name: str) -> dict[int, float]:
  """Returns the value at each step of the metric `<subfolder>/<tag>`.

  Both parts may contain slashes, so each way to split the name is tried.
  """
  parts, found = name.split('/'), {}
  for cut in range(len(parts)):
    run, tag = folder.joinpath(*parts[:cut]), '/'.join(parts[cut:])
    files = [run / x for x in sorted(_files.children(run)) if 'tfevents' in x]
    for file in files:
      for event in _events(file):
        for value in event.summary.value:
          if value.tag == tag:
            found[event.step] = _number(value)
  return found


def _events(file: epath.Path) -> Iterator[Any]:
  """Yields a file's events, up to the first incomplete or damaged one."""
  try:
    from tensorboardX.proto import event_pb2
  except ImportError:
    raise _errors.CheckpointError(
      f"Reading {file} needs tensorboardX: pip install '.[tensorboard]'."
    ) from None
  data, start = _storage.of(file).read(file) or b'', 0
  while start + _HEADER.size <= len(data):
    length, expected = _HEADER.unpack_from(data, start)
    intact = expected == _checksum(data[start : start + 8])
    start += _HEADER.size
    end = start + length
    if intact and end + _FOOTER.size > len(data):  # It is still being written.
      return
    record = data[start:end]
    if not intact or _FOOTER.unpack_from(data, end)[0] != _checksum(record):
      warnings.warn(
        f'{file} is damaged at byte {start}. The steps that it logs from there '
        'on count as steps without metrics.',
        stacklevel=2,
      )
      return
    yield event_pb2.Event.FromString(record)
    start = end + _FOOTER.size


def _checksum(record: bytes) -> int:
  """Returns the masked CRC-32C that the TFRecord format stores."""
  crc = google_crc32c.value(record)
  return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _number(value: Any) -> float:
  """Returns a summary's value, which is stored as a float or as a tensor."""
  if not value.HasField('tensor'):
    return value.simple_value
  tensor = value.tensor
  dtype = np.float64 if tensor.dtype == _DOUBLE else np.float32
  packed = np.frombuffer(tensor.tensor_content, dtype)
  return float([*tensor.float_val, *tensor.double_val, *packed, np.nan][0])
