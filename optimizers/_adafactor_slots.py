"""How Adafactor's row and column slots behave when a parameter changes shape.

Restores ask this module, so that they need not know how Adafactor factors.
Optax's Adafactor gives its slots the same names.
"""

from collections.abc import Mapping, Sequence

from trainstate._tree import _trees
from trainstate.optimizers import _factor_rules

Shape = tuple[int, ...]

#: The shape of a slot that a parameter does not use.
UNUSED_SHAPE = (1,)

_PARTNERS = {'v_row': 'v_col', 'v_col': 'v_row'}


def factor_rules(optimizer_def: object) -> dict[str, object]:
  """Returns the Adafactor factor rules of a def and its members, by path."""
  settings = getattr(optimizer_def, 'hyper_params', None)
  own = getattr(settings, 'factor_map', None)
  rules = dict(own) if isinstance(own, Mapping) else {}
  inner = [optimizer_def.inner] if hasattr(optimizer_def, 'inner') else []
  for member in getattr(optimizer_def, 'sub_optimizers', inner):
    rules.update(factor_rules(member))
  return rules


def partner(slot_name: _trees.Names) -> _trees.Names:
  """Returns a slot's name with any `v_row` and `v_col` in it swapped."""
  return tuple(_PARTNERS.get(name, name) for name in slot_name)


def _row_axis(matrix: Sequence[int]) -> int:
  """Returns the axis of a matrix that `v_row` keeps: the shorter one."""
  return int(matrix[1] < matrix[0])


def swapped_by_resize(old: Shape, new: Shape) -> bool:
  """Returns whether resizing a matrix makes `v_row` and `v_col` swap roles.

  They do if the other side becomes the shorter one.
  """
  return len(old) == 2 and _row_axis(old) != _row_axis(new)


def swapped_by_stacking(
  layer: Shape,
  stacked: Shape,
  axis: int,
  slots: Mapping[str, Shape],
  rule: object,
) -> bool | None:
  """Returns whether stacking layers makes `v_row` and `v_col` swap roles.

  A matrix is factored by its shape, and a stack of them by its factor rule.

  Args:
    layer: The shape by which a layer was, or would be, factored.
    stacked: The stacked parameter's shape.
    axis: Its axis of layers.
    slots: The shape of each of its slots, by path.
    rule: The factor rule for the parameter, if it has one.

  Returns:
    `None` if the layers are square and there is no rule to tell.
  """
  named = {path.rpartition('/')[2]: shape for path, shape in slots.items()}
  # In optax the slot's name comes first, and a stack is factored by its shape.
  paired = _PARTNERS.keys() <= named.keys()
  if not paired or (len(layer), len(stacked)) != (2, 3):
    return False

  def without(items: Sequence[int], at: int) -> Shape:
    return (*items[:at], *items[at + 1 :])

  sides = without(range(3), axis)
  row = _row_axis(layer)
  straight = tuple(without(stacked, sides[i]) for i in (1 - row, row))
  found = named['v_row'], named['v_col']
  if found != straight or found != straight[::-1]:
    return found == straight[::-1]
  if not isinstance(rule, tuple | list):
    return None
  part = rule[sides[row]] if len(rule) == 3 else rule[row]
  name = getattr(_factor_rules.factor_name_to_factordim(part), 'name', '')
  return {'ROW': False, 'COLUMN': True}.get(name)
