"""Defines the transforms that change shapes on restore: resize and stack."""

import dataclasses
import re

import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Resize:
  """A transform that truncates or pads arrays. `resize` creates it."""

  pattern: re.Pattern[str]
  axis: int | None
  fill: float | None

  def allows(self, old: Shape, new: Shape) -> bool:
    """Returns whether this transform may resize the shape `old` to `new`."""
    if len(old) != len(new):
      return False
    changed = [i for i, (a, b) in enumerate(zip(old, new)) if a != b]
    return self.axis is None or all(
      self.axis in (i, i - len(old)) for i in changed
    )


@dataclasses.dataclass(frozen=True)
class Restack:
  """A transform that stacks or unstacks layers, from `stack` or `unstack`."""

  pattern: re.Pattern[str]
  source: str
  axis: int
  stacks: bool


Transform = Resize | Restack


def resize(
  pattern: str, *, axis: int | None = None, fill: float | None = None
) -> Transform:
  """Cuts or grows stored arrays, at the far end, to the target's shape.

  Args:
    pattern: Matches paths of the target.
    axis: The only axis that may differ; by default any may.
    fill: The value of new elements. By default they keep the target's initial
      values. With a `fill`, the new elements of slots are zero. PRNG keys
      take none, since all new keys would be the same.

  Returns:
    An entry for the `transforms` of `restore`.

  Raises:
    CheckpointError: The pattern is no regex, or the fill is no number.

  Examples:
    >>> import numpy as np
    >>> from trainstate import checkpoints
    >>> checkpoints.save('short', {'w': np.ones(2)})
    >>> grow = checkpoints.resize('w', fill=0)
    >>> checkpoints.restore('short', {'w': np.ones(3)}, transforms=[grow]).state
    {'w': array([1., 1., 0.])}
  """
  if fill is not None and not _leaves.is_number(np.asarray(fill).dtype):
    raise _errors.CheckpointError(
      f'The `fill` of `resize` is {fill!r:.80}. It has to be a number that an '
      'array can hold.'
    )
  return Resize(_patterns.compile_one(pattern, 'resize'), axis, fill)


def stack(pattern: str, source: str, *, axis: int = 0) -> Transform:
  r"""Loads scanned layers from unrolled ones.

  For example, `stack(r'target/layers/(.*)', r'target/layers_{i}/\1')`.

  Args:
    pattern: Matches paths of the target.
    source: Where layer `{i}` is stored, with the pattern's groups as `\1`.
    axis: The target's axis of layers.

  Returns:
    An entry for the `transforms` of `restore`.

  Raises:
    CheckpointError: The pattern is no regex, or the source lacks `{i}`.
  """
  if '{i}' not in source:
    raise _errors.CheckpointError(
      f'The source of `stack`, {source!r}, needs {{i}} for the layer number.'
    )
  return Restack(_patterns.compile_one(pattern, 'stack'), source, axis, True)


def unstack(pattern: str, source: str, *, axis: int = 0) -> Transform:
  r"""Loads unrolled layers from scanned ones.

  For example, `unstack(r'target/layers_{i}/(.*)', r'target/layers/\1')`.

  Args:
    pattern: Matches paths of the target, with `{i}` for the layer number.
    source: Where the layers are stored, with the pattern's groups as `\1`.
    axis: The stored axis of layers.

  Returns:
    An entry for the `transforms` of `restore`.

  Raises:
    CheckpointError: The pattern is no regex, or does not have `{i}` once.
  """
  head, found, tail = pattern.partition('{i}')
  if not found or '{i}' in tail:
    raise _errors.CheckpointError(
      f'The pattern of `unstack`, {pattern!r}, needs {{i}} once, for the layer '
      'number.'
    )
  regex = _patterns.compile_one(f'{head}(?P<i>[0-9]+){tail}', 'unstack')

  def renumber(reference: re.Match[str]) -> str:
    # `{i}` is a group now, but not one that the caller counted.
    number = int(reference[1] or reference[2])
    return rf'\g<{number + (number >= regex.groupindex["i"])}>'

  source = re.sub(r'\\(?:([0-9]+)|g<([0-9]+)>)', renumber, source)
  return Restack(regex, source, axis, False)


def slot_resizes(slot: tuple[Shape, Shape], param: tuple[Shape, Shape]) -> bool:
  """Returns whether a slot's shape changes only as its parameter's does."""
  changes = set(zip(*param))
  return len(slot[0]) == len(slot[1]) and all(
    old == new or (old, new) in changes for old, new in zip(*slot)
  )


def slot_axis(slot: Shape, param: Shape, axis: int) -> int | None:
  """Returns the slot's axis for a parameter's layer axis, if it is clear."""
  if slot == param:
    return axis
  found = [i for i, size in enumerate(slot) if size == param[axis]]
  return found[0] if len(found) == 1 else None
