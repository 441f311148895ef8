"""Describes a state in words, without printing its arrays."""

import math
from typing import Any

from absl import logging
from etils import epath
import jax

from trainstate import _serialization
from trainstate import _trees
from trainstate import partitioning
from trainstate._types import PyTree


def format_bytes(count: float) -> str:
  for unit in ('B', 'KiB', 'MiB', 'GiB'):
    if count < 1024:
      return f'{count:.{0 if unit == "B" else 1}f} {unit}'
    count /= 1024
  return f'{count:.1f} TiB'


def describe_tree(tree: Any) -> str:
  leaves = jax.tree.leaves(tree)
  arrays = [leaf for leaf in leaves if _trees.is_array(leaf)]
  if not arrays:
    return f'<{len(leaves)} leaves>'
  sizes = [math.prod(x.shape) for x in arrays]
  total = sum(n * x.dtype.itemsize for n, x in zip(sizes, arrays))
  return f'<{len(arrays)} arrays, {sum(sizes):,} values, {format_bytes(total)}>'


def describe_step(step: Any) -> str:
  if isinstance(step, jax.core.Tracer | jax.ShapeDtypeStruct):
    return '<abstract>'
  if isinstance(step, jax.Array) and step.is_deleted():
    return '<donated>'
  return str(step)


def log_model_info(
  log_file: epath.PathLike | None,
  full_train_state: PyTree,
  partitioner: partitioning.BasePartitioner,
) -> None:
  """Logs each variable's shape and axes, on the first host.

  Args:
    log_file: A file to write the same lines to, or `None`.
    full_train_state: The state, which may be abstract.
    partitioner: Gives the axes.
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
    epath.Path(log_file).write_text('\n'.join(lines) + '\n')
