"""Changes of shape on restore, and how a parameter's slots follow them."""

import dataclasses
import re
from typing import Any

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._mapping import _feeds
from trainstate.optimizers import _factor_rules

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Resize:
  pattern: re.Pattern[str]
  axis: int | None
  fill: float | None

  def allows(self, old: Shape, new: Shape) -> bool:
    if len(old) != len(new):
      return False
    changed = [i for i, (a, b) in enumerate(zip(old, new)) if a != b]
    return self.axis is None or all(
      self.axis in (i, i - len(old)) for i in changed
    )


@dataclasses.dataclass(frozen=True)
class Restack:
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
      values. With a `fill`, the new elements of slots are zero.
  """
  return Resize(_patterns.compile_one(pattern, 'resize'), axis, fill)


def stack(pattern: str, source: str, *, axis: int = 0) -> Transform:
  r"""Loads scanned layers from unrolled ones.

  For example, `stack(r'target/layers/(.*)', r'target/layers_{i}/\1')`.

  Args:
    pattern: Matches paths of the target.
    source: Where layer `{i}` is stored, with the pattern's groups as `\1`.
    axis: The target's axis of layers.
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
  """Whether a slot's old and new shapes differ only as its parameter's do."""
  changes = set(zip(*param))
  return len(slot[0]) == len(slot[1]) and all(
    old == new or (old, new) in changes for old, new in zip(*slot)
  )


def _row_axis(matrix: Shape) -> int:
  """Adafactor, ours or optax's, runs `v_row` along a matrix's shorter side."""
  return int(matrix[1] < matrix[0])


def resize_crosses(old: Shape, new: Shape) -> bool:
  """Whether `v_row` and `v_col` trade places, as the shorter side changes."""
  return len(old) == 2 and _row_axis(old) != _row_axis(new)


def restack_crosses(
  stacked: Shape, axis: int, slots: tuple[Shape, Shape], rule: Any
) -> bool | None:
  """Whether `v_row` and `v_col` trade places between layers and their stack.

  A matrix is factored by its shape, and a stack of them by its factor rule.

  Args:
    stacked: The stacked parameter's shape.
    axis: Its axis of layers.
    slots: The shapes of its `v_row` and `v_col`.
    rule: The target's factor rule for the parameter, if it has one.

  Returns:
    `None` if there is no telling.
  """
  if len(stacked) != 3:
    return False
  sides = _feeds.without(range(3), axis)
  row = _row_axis(_feeds.without(stacked, axis))
  straight = tuple(_feeds.without(stacked, sides[i]) for i in (1 - row, row))
  if slots != straight or slots != straight[::-1]:
    return slots == straight[::-1]
  if not isinstance(rule, tuple | list):
    return None
  parts = _feeds.without(rule, axis) if len(rule) == 3 else rule
  part = _factor_rules.factor_name_to_factordim(parts[row])
  return {'ROW': False, 'COLUMN': True}.get(getattr(part, 'name', ''))


def slot_axis(slot: Shape, param: Shape, axis: int) -> int | None:
  """Where a stacked parameter's axis of layers lies in one of its slots."""
  if slot == param:
    return axis
  found = [i for i, size in enumerate(slot) if size == param[axis]]
  return found[0] if len(found) == 1 else None
