"""Takes the values out of a live tree, so that training can go on."""

import base64
from collections.abc import Callable, Mapping
import contextlib
import dataclasses
import math
from typing import Any

import jax
import numpy as np

from trainstate import _serialization
from trainstate import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _live
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._formats import _records

# Boxes of an array, each with its data.
Pieces = list[tuple[_regions.Region, np.ndarray]]

SMALL_BYTES = 256 << 10


@dataclasses.dataclass
class Snapshot:
  """All that one process contributes to a checkpoint.

  Attributes:
    leaves: Every entry, by path.
    pieces: Gives the boxes of an array that this process has.
    shard_shapes: The shape of those boxes, for the arrays that come in shards.
      Of any other, every process has the whole.
    header: The step, metadata, metrics and optimizer name.
    iterator: This process's data position, encoded.
  """

  leaves: dict[str, _leaves.Leaf]
  pieces: Callable[[str], Pieces]
  shard_shapes: dict[str, tuple[int, ...]]
  header: dict[str, Any]
  iterator: str | None = None


@_trees.collector_paused()
def take(
  tree: Any,
  *,
  step: int | None = None,
  metadata: Mapping[str, Any] | None = None,
  metrics: Mapping[str, Any] | None = None,
  select: _patterns.Patterns | None = None,
  iterator: Any = None,
) -> Snapshot:
  """Once this returns, the tree may be donated or changed."""
  if not isinstance(metadata or {}, Mapping):
    raise _errors.CheckpointError('`metadata` must be a dict.')
  flat = _serialization.FlatTree(tree)
  states = _live.states(flat)
  leaves = _live.leaves(flat, _patterns.select(flat.entries, select))
  values = {
    path: _concrete(path, flat.entries[path].value, leaf)
    for path, leaf in leaves.items()
    if leaf.is_array
  }

  # Start every transfer before waiting for the first.
  parts = {path: _own_parts(value) for path, value in values.items()}
  pieces: dict[str, Pieces] = {}
  shard_shapes = {}
  for path, value in values.items():
    # On CPU these are views, and XLA never reuses a buffer that has one.
    pieces[path] = [(box, np.asarray(data)) for box, data in parts[path][0]]
    if parts[path][1]:
      shard_shapes[path] = value.sharding.shard_shape(value.shape)
  if step is None and () in states and 'state/step' in values:
    with contextlib.suppress(TypeError, ValueError):
      step = int(values['state/step'])
  header = {
    'step': step,
    'optimizer': _live.optimizer_name(states),
    'metadata': _as_json(metadata or {}, 'metadata'),
    'metrics': encode_metrics(metrics or {}),
  }
  position = None
  if iterator is not None:
    _live.check_iterator(iterator)
    position = base64.b64encode(_records.encode(iterator.get_state())).decode()
  return Snapshot(leaves, pieces.__getitem__, shard_shapes, header, position)


def _concrete(path: str, value: Any, leaf: _leaves.Leaf) -> Any:
  if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
    raise _errors.CheckpointError(
      f'`{path}` is abstract and has no data. Save a real state, outside jit.'
    )
  if not isinstance(value, jax.Array):
    return np.array(value, leaf.dtype, order='C')
  if value.is_deleted():
    raise _errors.CheckpointError(
      f'`{path}` was donated or deleted. Save the state that the step '
      'returned, not the one that it was given.'
    )
  return jax.random.key_data(value) if leaf.kind == 'key' else value


def _own_parts(value: Any) -> tuple[list[tuple[_regions.Region, Any]], bool]:
  """The boxes that this process copies, and whether they are shards."""
  everything = _regions.entire(value.shape)
  if isinstance(value, np.ndarray):
    return [(everything, value)], False
  whole = value.is_fully_addressable and (
    value.is_fully_replicated or value.nbytes <= SMALL_BYTES
  )
  if whole or (value.is_fully_replicated and value.nbytes <= SMALL_BYTES):
    value.copy_to_host_async()
    return [(everything, value)], False
  shards = [s for s in value.addressable_shards if s.replica_id == 0]
  parts = [(_regions.bounded(s.index, value.shape), s.data) for s in shards]
  for _, data in parts:
    data.copy_to_host_async()
  return parts, True


def _as_json(value: Any, path: str, depth: int = 0) -> Any:
  """A deep copy in JSON's types."""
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


def encode_metrics(metrics: Mapping[str, Any]) -> dict[str, float | str]:
  return {str(name): _as_metric(name, x) for name, x in metrics.items()}


def _as_metric(name: str, value: Any) -> float | str:
  try:
    number = float(value)
  except (TypeError, ValueError):
    raise _errors.CheckpointError(
      f'The metric {name!r} is {value!r:.80}. Metrics are single numbers; put '
      'anything else in `metadata`.'
    ) from None
  return number if math.isfinite(number) else repr(number)
