"""Describes a state in words, without printing its arrays."""

import math
from typing import Any

import jax

from trainstate._tree import _trees


def format_bytes(count: float) -> str:
  """Formats a number of bytes in a binary unit, as in '1.5 MiB'."""
  for unit in ('B', 'KiB', 'MiB', 'GiB'):
    if count < 1024:
      return f'{count:.{0 if unit == "B" else 1}f} {unit}'
    count /= 1024
  return f'{count:.1f} TiB'


def describe_tree(tree: Any) -> str:
  """Summarises a tree by its numbers of arrays, values and bytes."""
  leaves = jax.tree.leaves(tree)
  arrays = [leaf for leaf in leaves if _trees.is_array(leaf)]
  if not arrays:
    return f'<{len(leaves)} leaves>'
  sizes = [math.prod(x.shape) for x in arrays]
  total = sum(n * x.dtype.itemsize for n, x in zip(sizes, arrays))
  return f'<{len(arrays)} arrays, {sum(sizes):,} values, {format_bytes(total)}>'


def describe_step(step: Any) -> str:
  """Formats a step counter, which may be traced, abstract or donated."""
  if isinstance(step, jax.core.Tracer | jax.ShapeDtypeStruct):
    return '<abstract>'
  if isinstance(step, jax.Array) and step.is_deleted():
    return '<donated>'
  return str(step)
