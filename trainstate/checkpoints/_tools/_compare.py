"""Compares two checkpoints."""

import numbers

from etils import epath
import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _versions
from trainstate.checkpoints._formats import flat_file
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._tools import _progress

_BLOCK = 1 << 20


def diff(
  a: epath.PathLike,
  b: epath.PathLike,
  *,
  select: _patterns.Patterns | None = None,
  atol: float | None = None,
  progress: _progress.Progress | None = None,
) -> dict[str, str]:
  """Compares the values of two checkpoints, a leaf at a time.

  What formats record differently is no difference: container types, entries
  that hold nothing, and whether a scalar or a key is stored as a plain array.

  Args:
    a: A step folder or a file in any format that we read, or a run, of which
      the latest step is taken.
    b: Another.
    select: Regexes for the paths to compare; by default all.
    atol: Numbers that are at most this far apart count as equal, whatever their
      dtypes, and so do two NaNs. By default every bit has to be the same.
    progress: Is called with the bytes done and the bytes in all.

  Returns:
    For each path that differs, a phrase that says how.

  Raises:
    CheckpointError: A checkpoint is missing, damaged or unreadable, or was
      replaced meanwhile; a pattern matches nothing; or `atol` is negative.

  Examples:
    >>> import numpy as np
    >>> from trainstate import checkpoints
    >>> checkpoints.save('a', {'w': np.array([1.0, 2.0])})
    >>> checkpoints.save('b', {'w': np.array([1.0, 2.5])})
    >>> checkpoints.diff('a', 'b')
    {'w': '1 of 2 values differ, by up to 0.5'}
    >>> checkpoints.diff('a', 'b', atol=0.5)
    {}
  """
  if atol is not None and not (isinstance(atol, numbers.Real) and atol >= 0):
    raise _errors.CheckpointError(
      f'`atol` is {atol!r}. Give a number that is 0 or more, such as 1e-6.'
    )
  one, other = _read.open_source(a), _read.open_source(b)
  first, second = one.info().leaves, other.info().leaves
  paths = _patterns.select(first | second, select)
  shared = [path for path in paths if path in first and path in second]
  meter = _progress.Meter(progress)
  meter.expect(sum(first[path].nbytes for path in shared))

  def compare(path: str) -> str | None:
    how = _difference(one, other, path, atol)
    meter.advance(first[path].nbytes)
    return how

  with (
    _versions.damage_confirmed(one.path, one.watched),
    _versions.damage_confirmed(other.path, other.watched),
  ):
    slower = max(one, other, key=lambda source: source.concurrency)
    found = dict(zip(shared, flat_file.in_turn(slower, shared, compare)))
  _versions.confirm_reads(one)
  _versions.confirm_reads(other)
  for path in set(paths) - set(shared):
    found[path] = f'only in the {"first" if path in first else "second"}'
  return {path: how for path in paths if (how := found[path])}


def _difference(
  a: _source.Source, b: _source.Source, path: str, atol: float | None
) -> str | None:
  """Describes how a leaf differs between two checkpoints, if it does."""
  one, other = a.entries[path], b.entries[path]
  if one.data_shape != other.data_shape:
    return f'shape {one.data_shape} against {other.data_shape}'
  x, y = a.read(path), b.read(path)
  if 'python' in (one.kind, other.kind):
    p, q = (
      leaf.value if leaf.kind == 'python' else data.item()
      for leaf, data in ((one, x), (other, y))
    )
    close = (
      atol is not None
      and all(_leaves.is_number(data.dtype) for data in (x, y))
      and not _compare(x.reshape(-1), y.reshape(-1), atol)[0]
    )
    return (
      None if close or repr(p) == repr(q) else f'{p!r:.80} against {q!r:.80}'
    )
  retyped = '' if x.dtype == y.dtype else f'dtype {x.dtype} against {y.dtype}; '
  count, largest, nans = _compare(x.reshape(-1), y.reshape(-1), atol)
  if not count:
    return f'{retyped}the same values' if retyped and atol is None else None
  how = f'{retyped}{count:,} of {x.size:,} values differ'
  if largest is not None:
    how += f', by up to {largest:.3g}'
  for which, number in zip(('first', 'second'), nans):
    if number:
      how += f'; {number:,} of them NaN in the {which}'
  return how


def _compare(
  x: np.ndarray, y: np.ndarray, atol: float | None
) -> tuple[int, float | None, list[int]]:
  """Counts the elements that differ.

  Returns:
    Their number; the largest gap between two numbers, or `None` if each
    difference involves a NaN; and how many of them are NaN in `x`, and in `y`.
  """
  count, maxima, nans = 0, [], [0, 0]
  wide: type = np.complex128 if 'c' in x.dtype.kind + y.dtype.kind else float
  if any(z.dtype.kind in 'iu' and z.itemsize == 8 for z in (x, y)):
    wide = np.result_type(wide, np.longdouble).type  # To keep every digit.
  for start in range(0, x.size, _BLOCK):
    p, q = x[start : start + _BLOCK], y[start : start + _BLOCK]
    if p.dtype == q.dtype:
      unequal = _leaves.as_bytes(p) != _leaves.as_bytes(q)
      if not unequal.any():
        continue
      where = unequal.reshape(p.size, -1).any(axis=1)
      p, q = p[where], q[where]
    with np.errstate(all='ignore'):
      p, q = p.astype(wide), q.astype(wide)
      gaps = np.abs(p - q)
      if atol is not None or x.dtype != y.dtype:
        same = (p == q) | (np.isnan(p) & np.isnan(q)) | (gaps <= (atol or 0))
        p, q, gaps = p[~same], q[~same], gaps[~same]
    count += gaps.size
    nans = [n + int(np.isnan(z).sum()) for n, z in zip(nans, (p, q))]
    if (gaps := gaps[~np.isnan(gaps)]).size:
      maxima.append(float(gaps.max()))
  return count, max(maxima, default=None), nans
