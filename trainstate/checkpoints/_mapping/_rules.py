"""Validates the options of a restore that say which differences to allow."""

from collections.abc import Collection, Sequence
import re
from typing import Any, TypedDict

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._mapping import _table
from trainstate.checkpoints._mapping import _transforms

AssignmentMap = Sequence[tuple[str, str | None]]


class Options(TypedDict, total=False):
  """The arguments of `Rules`, for the functions that pass them on."""

  params_only: bool
  assignment_map: AssignmentMap
  transforms: Sequence[_transforms.Transform]
  allow_missing: _patterns.Patterns
  allow_unused: _patterns.Patterns
  cast: bool
  weight_map: _table.WeightMap | None


class Rules:
  """The options of `restore`, validated, and with their regexes compiled."""

  def __init__(
    self,
    params_only: bool = False,
    assignment_map: AssignmentMap = (),
    transforms: Sequence[_transforms.Transform] = (),
    allow_missing: _patterns.Patterns = (),
    allow_unused: _patterns.Patterns = (),
    cast: bool = False,
    weight_map: _table.WeightMap | None = None,
  ):
    self.weight_map = None if weight_map is None else _table.checked(weight_map)
    self.params_only = params_only or weight_map is not None
    self.cast = cast
    self.missing = _patterns.compile_all(allow_missing, 'allow_missing')
    self.unused = _patterns.compile_all(allow_unused, 'allow_unused')
    self.renames = [_rename(pair) for pair in assignment_map or ()]
    if isinstance(transforms, _transforms.Transform):
      transforms = [transforms]
    if not all(isinstance(t, _transforms.Transform) for t in transforms):
      raise _errors.CheckpointError(
        '`transforms` takes the results of `checkpoints.resize`, `stack` and '
        '`unstack`.'
      )
    self.resizes = [t for t in transforms if isinstance(t, _transforms.Resize)]
    self.restacks = [
      t for t in transforms if isinstance(t, _transforms.Restack)
    ]
    # T5X's checkpointers return parameters in the dtype that they find.
    self.stored_param_dtypes = False

  def problems(
    self, stored: Collection[str], wanted: Collection[str]
  ) -> list[str]:
    """Returns an error line for each option with a pattern that is unused."""
    both = [*wanted, *stored]
    unmatched = {
      'assignment_map': [
        pattern
        for regex, source in self.renames
        for pattern in _patterns.idle([regex], wanted if source else both)
      ],
      'transforms': _patterns.idle(
        [t.pattern for t in self.resizes] + [t.pattern for t in self.restacks],
        wanted,
      ),
      'allow_missing': _patterns.idle(self.missing, both),
      'allow_unused': _patterns.idle(self.unused, both),
    }
    return [
      f'Unused patterns in `{argument}`: {set(patterns)}. A pattern has to '
      f'match a whole path, such as {next(iter(both), "")!r}.'
      for argument, patterns in unmatched.items()
      if patterns
    ]


def _rename(pair: Any) -> tuple[re.Pattern[str], str | None]:
  """Validates a pair of `assignment_map`, and compiles its regex."""
  is_pair = isinstance(pair, tuple | list) and len(pair) == 2
  if not is_pair or not isinstance(pair[1], str | None):
    raise _errors.CheckpointError(
      '`assignment_map` is a list of (regex for the target, stored path or '
      f'None) pairs, but it holds {pair!r}.'
    )
  return _patterns.compile_one(pair[0], 'assignment_map'), pair[1]


def expand(match: re.Match[str], template: str) -> str:
  """Fills a regex match's groups into a source template, to give a path."""
  try:
    return match.expand(template)
  except (re.error, IndexError) as error:
    raise _errors.CheckpointError(
      f'The source {template!r} does not fit the pattern {match.re.pattern!r}: '
      f'{error}. Refer only to groups that the pattern has.'
    ) from None
