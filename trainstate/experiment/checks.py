"""Checks the values that a gin file gave to a dataclass."""

import dataclasses
import math
from typing import Any


def check_fields(
  config: Any,
  *,
  may_be_zero: tuple[str, ...] = (),
  unbounded: tuple[str, ...] = (),
) -> None:
  """Raises unless each scalar field of a dataclass has a valid type and value.

  By default integers start at 1, and floats are from 0 to below 1. Integers in
  `may_be_zero` start at 0, and fields in `unbounded` take any positive number.
  """
  for field in dataclasses.fields(config):
    value = getattr(config, field.name)
    kinds: Any = getattr(field.type, '__args__', (field.type,))
    least = int(field.name not in may_be_zero)
    number = type(value) in (int, float) and math.isfinite(value)
    fits, expected = {
      int: (
        type(value) is int and value >= least,
        f'an integer from {least} up',
      ),
      float: (number and 0 <= value < 1, 'a number from 0 to below 1'),
      bool: (type(value) is bool, 'True or False'),
      str: (type(value) is str, 'a string in quotes'),
    }.get(kinds[0], (True, ''))
    if field.name in unbounded:
      fits, expected = number and value > 0, 'a number above 0'
    if not fits and not (value is None and type(None) in kinds):
      raise ValueError(
        f'{type(config).__name__}.{field.name} is {value!r}. Give {expected}.'
      )
