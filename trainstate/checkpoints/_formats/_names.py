"""Parses the names of folders and files that hold steps."""

import re
from typing import NamedTuple

#: A step. Flax also allows floats, such as epochs or scores.
Step = int | float

_NUMBER = re.compile(r'((?<=_)-)?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?')
# The temporary names of Orbax, T5X, Flax and trainstate, in that order.
_UNFINISHED = re.compile(
  r'.*\.orbax-checkpoint-tmp(-[0-9]+)?'
  r'|.*\.tmp(-[0-9]+)?'
  r'|.*[_-]tmp(_gda)?'
  r'|data-[0-9a-f]{12}(\.[a-z]+)?|\..*\.partial'
)
_NO_STEP = re.compile(r'\..*|.*tfevents.*|ocdbt\..*')


class Numbered(NamedTuple):
  """The two parts of a name such as `checkpoint_7`."""

  prefix: str
  step: Step


def is_unfinished(name: str) -> bool:
  """Returns whether a name is the temporary name of an unfinished save."""
  return _UNFINISHED.fullmatch(name) is not None


def numbered(name: str) -> Numbered | None:
  """Splits a name into its prefix and its final number, or returns `None`."""
  if is_unfinished(name) or _NO_STEP.fullmatch(name):
    return None
  for start in range(len(name)):
    if not name[start - 1 : start].isdigit() and (
      match := _NUMBER.fullmatch(name, start)
    ):
      if not (match[2] or match[3]):
        return Numbered(name[:start], int(match[0]))
      # Python prints no float as 1.50, so there the prefix ends in `1.`.
      if repr(step := float(match[0])) == match[0]:
        return Numbered(name[:start], int(step) if step.is_integer() else step)
  return None
