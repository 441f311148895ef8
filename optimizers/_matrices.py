"""Reads a parameter as a stack of matrices, by its axis names or a pattern."""

from collections.abc import Mapping, Sequence
import dataclasses
import math
import re
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]

#: The names of the axes that count separate matrices.
STACK_AXES = frozenset({
  'block', 'blocks', 'expert', 'experts', 'layer', 'layers', 'repeat',
  'repeats', 'stack', 'stage', 'stages',
})  # fmt: skip


@dataclasses.dataclass(frozen=True)
class View:
  """One way to read a parameter as a stack of matrices.

  Attributes:
    parts: For each dimension of the parameter, the sizes of the axes that it is
      split into. The other fields number these axes from left to right.
    inputs: The axes that make up the rows of a matrix.
    outputs: The axes that make up its columns.
  """

  parts: tuple[Shape, ...]
  inputs: tuple[int, ...]
  outputs: tuple[int, ...]

  @property
  def sizes(self) -> Shape:
    """The shape of the parameter once its dimensions are split."""
    return tuple(size for part in self.parts for size in part)

  @property
  def stacked(self) -> tuple[int, ...]:
    """The axes that count separate matrices."""
    matrix = self.inputs + self.outputs
    return tuple(i for i in range(len(self.sizes)) if i not in matrix)

  @property
  def order(self) -> tuple[int, ...]:
    """The permutation that puts the matrix into the last axes."""
    return self.stacked + self.inputs + self.outputs

  def size_of(self, axes: Sequence[int]) -> int:
    """Returns the product of the sizes of the given axes."""
    return math.prod(self.sizes[axis] for axis in axes)

  def __str__(self) -> str:
    count, rows, columns = map(
      self.size_of, (self.stacked, self.inputs, self.outputs)
    )
    return f'{count} of {rows} by {columns}'


def from_names(path: str, shape: Shape, names: Sequence[Any]) -> View | None:
  """Finds a parameter's matrices by its axis names.

  Args:
    path: The parameter's path, for the error.
    shape: Its shape.
    names: A name or `None` for each dimension. It may also be empty.

  Returns:
    The view, or `None` if the parameter holds no matrix.

  Raises:
    ValueError: If the names do not decide.
  """
  if 'vocab' in names or len(shape) < 2:
    return None
  if not any(names):
    names = (None,) * len(shape)
  if len(names) != len(shape):
    raise _undecided(path, shape, f'has only the axis names {tuple(names)}')
  rest = tuple(i for i, name in enumerate(names) if name not in STACK_AXES)
  parts = tuple((size,) for size in shape)
  if len(rest) <= 2:
    return View(parts, rest[:1], rest[1:]) if len(rest) == 2 else None
  # An axis without a name could as well count layers. If `embed` has axes on
  # both sides, nothing says whether it is the input or the output.
  named = [names[i] for i in rest]
  if None not in named and named.count('embed') == 1:
    if named[0] == 'embed':
      return View(parts, rest[:1], rest[1:])
    if named[-1] == 'embed':
      return View(parts, rest[:-1], rest[-1:])
  found = f'the axis names {tuple(names)}' if any(names) else 'no axis names'
  raise _undecided(path, shape, f'has {found}')


def _undecided(path: str, shape: Shape, reason: str) -> ValueError:
  """Returns the error for a parameter whose matrices Muon cannot identify.

  The message suggests `matrices=` entries that would settle it.
  """
  regex, axes = re.escape(path), ' '.join('abcdefgh'[: len(shape) - 2])
  stack = f'{axes} i o'.strip()
  choices = [f'matrices=[({regex!r}, {f"{stack} -> {stack}"!r})]']
  if axes:
    choices[0] += ' for a stack of matrices'
    choices += [
      f'matrices=[({regex!r}, {f"{stack} -> ({axes} i) o"!r})] for one matrix'
    ]
  return ValueError(
    f'Muon cannot tell the matrices of `{path}`, which has the shape {shape} '
    f'and {reason}. Pass {", ".join(choices)}, or matrices=[({regex!r}, None)] '
    'to train it with AdamW. Or name its axes: `layers` and `expert` count '
    'matrices, and `embed` is the first or the last of the other axes.'
  )


def from_pattern(
  path: str, shape: Shape, pattern: str, sizes: Mapping[str, int]
) -> View:
  """Finds a parameter's matrices by an einops pattern.

  Args:
    path: The parameter's path, for the error.
    shape: Its shape.
    pattern: A rearrangement whose last two axes are the matrix.
    sizes: The lengths of the axes that the shape does not give.

  Returns:
    The view.

  Raises:
    ValueError: If the pattern does not fit the shape.
  """
  problem = f'The pattern {pattern!r} does not fit `{path}`, of shape {shape}.'
  try:
    _rearranged(shape, pattern, sizes)
  except (einops.EinopsError, ValueError) as error:
    raise ValueError(
      f'{problem} If it splits an axis, give the sizes as a third element, as '
      f"in (regex, 'i (h d) -> h i d', {{'h': 8}}). einops says: {error}"
    ) from None
  left, right = pattern.split('->')
  spare = len(shape) - len(_groups(left, 0))
  before, after = _groups(left, spare), _groups(right, spare)
  if len(after) < 2:
    raise ValueError(f'{problem} Its result needs two axes for the matrix.')
  axes = [axis for group in before for axis in group]
  split = f'{left} -> ' + re.sub(r'[()]|\b1\b', ' ', left)
  lengths = dict(zip(axes, _rearranged(shape, split, sizes)))
  inputs, outputs = (tuple(map(axes.index, group)) for group in after[-2:])
  parts = tuple(tuple(lengths[axis] for axis in group) for group in before)
  return View(parts, inputs, outputs)


def _rearranged(shape: Shape, pattern: str, sizes: Mapping[str, int]) -> Shape:
  """Returns the shape that a pattern gives, without allocating an array."""
  return jax.eval_shape(
    lambda x: einops.rearrange(x, pattern, **sizes),
    jax.ShapeDtypeStruct(shape, jnp.float32),
  ).shape


def _groups(side: str, spare: int) -> list[list[str]]:
  """Parses one side of an einops pattern into the names in each of its axes.

  An ellipsis is replaced by `spare` names.
  """
  side = side.replace('...', ' '.join(f'.{i}' for i in range(spare)))
  return [
    [name for name in group.strip('()').split() if name != '1']
    for group in re.findall(r'\(.*?\)|[^\s()]+', side)
  ]


def from_dimension_numbers(path: str, shape: Shape, numbers: Any) -> View:
  """Converts optax's `MuonDimensionNumbers` for a parameter to a `View`.

  Raises `ValueError` if they do not fit the parameter's shape.
  """
  given = [np.atleast_1d(axes).tolist() for axes in numbers]
  valid = all(-len(shape) <= axis < len(shape) for x in given for axis in x)
  if valid:
    inputs, outputs = (tuple(axis % len(shape) for axis in x) for x in given)
    if len({*inputs, *outputs}) == len(inputs) + len(outputs):
      return View(tuple((size,) for size in shape), inputs, outputs)
  raise ValueError(
    f'{numbers} does not fit `{path}`, of shape {shape}. Give axes that it '
    'has, and each only once.'
  )
