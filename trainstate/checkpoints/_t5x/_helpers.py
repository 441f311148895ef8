"""T5X's helpers for jobs with several hosts, and its log of the model."""

import math
from typing import Any, TypeVar

from absl import logging
from etils import epath
import jax
from jax.experimental import multihost_utils

from trainstate import partitioning
from trainstate import train_state
from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate._tree import _types
from trainstate.checkpoints import _storage
from trainstate.checkpoints._storage import _files

T = TypeVar('T')

#: The type of a pytree's structure.
PyTreeDef = jax.tree_util.PyTreeDef


def get_local_data(x: T) -> T | jax.Array:
  """Takes this host's first shard of an array, such as a replicated step.

  Args:
    x: Any value.

  Returns:
    The first addressable shard of a concrete JAX array, or else `x` itself.
  """
  if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
    return x.addressable_data(0)
  return x


def multihost_assert_equal(
  input_tree: _types.PyTree, fail_message: str = ''
) -> None:
  """Checks that all hosts have the same values. All have to call it.

  Args:
    input_tree: This host's values.
    fail_message: Begins the error's text.

  Raises:
    AssertionError: This host's values differ from another's.
  """
  multihost_utils.assert_equal(input_tree, fail_message)


def sync_global_devices(name: str) -> None:
  """Waits until all hosts have come to the barrier of this name.

  Args:
    name: The barrier's name.

  Raises:
    AssertionError: Another host is at a barrier of another name.
  """
  multihost_utils.sync_global_devices(name)


def log_model_info(
  log_file: epath.PathLike | None,
  full_train_state: train_state.TrainState,
  partitioner: partitioning.BasePartitioner,
) -> None:
  """On the first host, logs each variable's shape and axes.

  Args:
    log_file: A file, on a disk or in a bucket, to write the lines to as well.
    full_train_state: A state, which may be abstract.
    partitioner: Gives the axes.

  Raises:
    OSError: The file cannot be written.
  """

  def flat(state: Any) -> dict[str, Any]:
    entries = _serialization.FlatTree(state).entries
    return {path: entry.value for path, entry in entries.items()}

  logical = flat(partitioner.get_logical_axes(full_train_state))
  mesh = flat(partitioner.get_mesh_axes(full_train_state))
  lines = [
    f'Variable {path} size {math.prod(leaf.shape)} shape {leaf.shape} '
    f'logical axes {logical.get(path)} partition spec {mesh.get(path)}'
    for path, leaf in flat(full_train_state).items()
    if _trees.is_array(leaf)
  ]
  params = jax.tree.leaves(full_train_state.params)
  total = sum(math.prod(_trees.shape_of(x)) for x in params)
  lines.append(f'Total number of parameters: {total}')
  if jax.process_index() != 0:
    return
  for line in lines:
    logging.info('%s', line)
  if log_file is not None:
    file = _files.absolute(log_file)
    _storage.of(file).write(file, [('\n'.join(lines) + '\n').encode()])
