"""Checks and copies what a checkpoint keeps beside its arrays."""

from collections.abc import Mapping
import math
from typing import Any

import jax
import numpy as np

from trainstate._tree import _serialization
from trainstate.checkpoints._core import _errors


def make(
  step: int | None,
  optimizer: str | None,
  metadata: Mapping[str, Any] | None,
  metrics: Mapping[str, Any] | None,
) -> dict[str, Any]:
  """Returns the manifest's step, optimizer, metadata and metrics, as JSON.

  The values are copied, so the caller may change its own during the save.
  """
  for name, value in (('metadata', metadata), ('metrics', metrics)):
    if not isinstance(value or {}, Mapping):
      raise _errors.CheckpointError(f'`{name}` must be a dict.')
  return {
    'step': step,
    'optimizer': optimizer,
    'metadata': _as_json(metadata or {}, 'metadata'),
    'metrics': {str(k): _as_metric(k, x) for k, x in (metrics or {}).items()},
  }


def _as_json(value: Any, path: str, depth: int = 0) -> Any:
  """Returns a deep copy of `value` in JSON types; raises for other types."""
  if isinstance(value, np.ndarray | np.generic | jax.Array):
    value = np.asarray(value).tolist()
  if value is None or isinstance(value, bool | int | float | str):
    return value
  if depth < _serialization.MAX_DEPTH:
    if isinstance(value, list | tuple):
      return [
        _as_json(x, f'{path}/{i}', depth + 1) for i, x in enumerate(value)
      ]
    if isinstance(value, Mapping) and all(isinstance(k, str) for k in value):
      return {
        k: _as_json(x, f'{path}/{k}', depth + 1) for k, x in value.items()
      }
  raise _errors.CheckpointError(
    f'`{path:.200}`, a {type(value).__name__}, is not JSON. Use numbers, '
    f'strings, lists and dicts with string keys, at most '
    f'{_serialization.MAX_DEPTH} deep.'
  )


def _as_metric(name: str, value: Any) -> float | str:
  """Returns a metric as a float, or as a string if it is NaN or infinite."""
  try:
    number = float(value)
  except (TypeError, ValueError):
    raise _errors.CheckpointError(
      f'The metric {name!r} is {value!r:.80}. Metrics are single numbers; put '
      'anything else in `metadata`.'
    ) from None
  return number if math.isfinite(number) else repr(number)
