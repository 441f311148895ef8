"""Defines the report of a restore, and lists paths for error messages."""

from collections.abc import Collection, Iterable
import dataclasses

from trainstate._tree import _trees
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._mapping import _roles

_SHOWN = 6
_FOLD_ABOVE = 24


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
  """The comparison of a checkpoint with a target, leaf by leaf.

  Attributes:
    loaded: The target's paths that got stored values.
    renamed: Of those, the ones stored elsewhere, each with the stored path.
    transformed: Those that changed shape, each with how.
    cast: Those that changed dtype, each with how.
    kept: The target's paths that kept their own values.
    dropped: The stored paths that were not read.
    mismatched: The paths that do not fit, each with why. It is empty unless
      this is the `report` of a `CheckpointError`.
    advice: The last lines of that error's message, by the argument that they
      are about, such as `allow_missing`. A program with options of its own can
      put its own words in their place.
  """

  loaded: list[str] = dataclasses.field(default_factory=list)
  renamed: dict[str, str] = dataclasses.field(default_factory=dict)
  transformed: dict[str, str] = dataclasses.field(default_factory=dict)
  cast: dict[str, str] = dataclasses.field(default_factory=dict)
  kept: list[str] = dataclasses.field(default_factory=list)
  dropped: list[str] = dataclasses.field(default_factory=list)
  mismatched: dict[str, str] = dataclasses.field(default_factory=dict)
  advice: dict[str, str] = dataclasses.field(default_factory=dict)

  def __repr__(self) -> str:
    lines = [f'loaded: {len(self.loaded)}']
    for name, part in list(vars(self).items())[1:-1]:
      if not part:
        continue
      lines.append(f'{name}: {len(part)}')
      link = ' <- ' if name == 'renamed' else ': '
      if isinstance(part, dict):
        part = [path + link + detail for path, detail in part.items()]
      lines.append('  ' + _trees.listing(part, _SHOWN, separator='\n  '))
    return '\n'.join(lines)


def principals(paths: Collection[str], roles: _roles.Roles) -> list[str]:
  """Returns `paths` without the slots and extras of parameters in `paths`."""
  listed = set(paths)
  return [path for path in paths if roles.owner(path) not in listed]


def listing(paths: Collection[str], roles: _roles.Roles) -> str:
  """Joins paths for a message. In a long list, slots are only counted."""
  own = principals(paths, roles)
  if len(paths) <= _FOLD_ABOVE or len(own) == len(paths):
    return ', '.join(paths)
  return f'{", ".join(own)}, and their {len(paths) - len(own)} slots and extras'


def suggestion(
  paths: Collection[str], roles: _roles.Roles, among: Iterable[str]
) -> list[str]:
  """Returns regexes that match just `paths`, to suggest in an error message."""
  return _patterns.covering(principals(paths, roles), among)
