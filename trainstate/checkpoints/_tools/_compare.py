"""Checks a checkpoint against its checksums, or against another one."""

from collections.abc import Callable, Iterator

import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _source

_BLOCK = 1 << 20

# Called with the number of bytes that were just dealt with.
Advance = Callable[[int], None]


def faults(source: _source.Source, advance: Advance) -> Iterator[str]:
  """Reads every array, one at a time, and yields what is wrong with each."""
  for path, leaf in source.entries.items():
    if leaf.is_array:
      try:
        source.check(path)
      except _errors.CheckpointError as error:
        yield str(error)
      advance(leaf.nbytes)


def differences(
  a: _source.Source, b: _source.Source, advance: Advance
) -> Iterator[tuple[str, str]]:
  """Yields each path at which the values are not bit for bit the same, and how.

  What formats record differently is no difference: container types, entries
  that hold nothing, and whether a scalar or a key is stored as a plain array.
  """
  first, second = a.info().leaves, b.info().leaves
  for path in first | second:
    if path not in first or path not in second:
      yield path, f'only in the {"first" if path in first else "second"}'
    elif how := _difference(a, b, path):
      yield path, how
    advance(first[path].nbytes if path in first else 0)


def _difference(a: _source.Source, b: _source.Source, path: str) -> str | None:
  one, other = a.entries[path], b.entries[path]
  if one.data_shape != other.data_shape:
    return f'shape {one.data_shape} against {other.data_shape}'
  x, y = a.read(path), b.read(path)
  if 'python' in (one.kind, other.kind):
    same = repr(x.item()) == repr(y.item())
    return None if same else f'{x.item()!r:.80} against {y.item()!r:.80}'
  retyped = '' if x.dtype == y.dtype else f'dtype {x.dtype} against {y.dtype}; '
  count, largest = _compare(x.reshape(-1), y.reshape(-1))
  if not count:
    return f'{retyped}the same values' if retyped else None
  return (
    f'{retyped}{count:,} of {x.size:,} values differ, by up to {largest:.3g}'
  )


def _compare(x: np.ndarray, y: np.ndarray) -> tuple[int, float]:
  """How many elements differ, and by how much at most."""
  count, largest = 0, 0.0
  wide = np.complex128 if 'c' in (x.dtype.kind, y.dtype.kind) else np.float64
  for start in range(0, x.size, _BLOCK):
    p, q = x[start : start + _BLOCK], y[start : start + _BLOCK]
    if p.dtype != q.dtype:
      p, q = p.astype(wide), q.astype(wide)
    unequal = _leaves.as_bytes(p) != _leaves.as_bytes(q)
    if unequal.any():
      where = unequal.reshape(p.size, -1).any(axis=1)
      count += int(where.sum())
      with np.errstate(all='ignore'):
        gaps = np.abs(p[where].astype(wide) - q[where].astype(wide))
      largest = float(np.maximum(largest, gaps.max()))
  return count, largest
