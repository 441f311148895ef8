"""Checks the public names and signatures, which later releases have to keep.

After an addition, record it with `python -m tests.api_test`.
"""

import dataclasses
import enum
import importlib
import inspect
import re

from tests import support
from trainstate import cli

RECORD = support.DATA / 'api.txt'
MODULES = (
  'adafactor checkpoint_utils checkpoints extras gin_utils memory optimizers '
  'partitioning state_utils testing train_state utils'
)


def _ours(x):
  return getattr(x, '__module__', '').startswith('trainstate')


def _signature(function):
  """Returns a signature without annotations, and with only simple defaults."""

  def plain(p):
    simple = isinstance(p.default, int | float | str | tuple | type | None)
    default = p.default if simple else ...
    if inspect.isclass(default) and _ours(default):
      default = default.__name__  # The module that defines it is private.
    return p.replace(annotation=p.empty, default=default)

  return inspect.Signature(
    map(plain, inspect.signature(function).parameters.values())
  )


def _describe(name, x):
  """Yields the lines of the record for a public name and its members."""
  if isinstance(x, enum.EnumType):
    yield from (f'{name}.{member.name}' for member in x)
  elif not (callable(x) and _ours(x)) or not _ours(inspect.unwrap(x)):
    yield name  # The wrapped factories have the signatures of optax's.
  elif not inspect.isclass(x):
    yield f'{name}{_signature(x)}'
  else:
    yield f'{name}{_signature(x.__init__) if _ours(x.__init__) else ""}'
    fields = dataclasses.fields(x) if dataclasses.is_dataclass(x) else ()
    for member in sorted({*dir(x), *(field.name for field in fields)}):
      if (
        member[0] != '_'
        and not hasattr(ValueError, member)
        and not hasattr(tuple, member)
      ):
        value = getattr(x, member, None)
        method = inspect.isroutine(value) and callable(value) and _ours(value)
        yield f'{name}.{member}{_signature(value) if method else ""}'


def public_surface():
  """Returns a line for each public name, command-line flag and gin macro."""
  lines = [
    f'trainstate.{name}'
    for name in importlib.import_module('trainstate').__all__
  ]
  for short in MODULES.split():
    module = importlib.import_module(f'trainstate.{short}')
    for name in module.__all__:
      lines += _describe(f'{short}.{name}', getattr(module, name))
  for command, parser in cli._parser()._actions[-1].choices.items():
    flags = [
      (action.option_strings or [action.dest])[-1] for action in parser._actions
    ]
    lines += [f'trainstate {command} {flag}' for flag in flags]
  defaults = (support.ROOT / 'configs/defaults.gin').read_text()
  lines += [
    f'--gin.{name}' for name in re.findall(r'^([A-Z_]+) =', defaults, re.M)
  ]
  return lines


class ApiTest(support.TestCase):
  def test_public_names_and_signatures_match_the_record(self):
    self.assertEqual('\n'.join(public_surface()) + '\n', RECORD.read_text())

  def test_import_does_not_load_orbax_gin_clu_or_tensorflow(self):
    code = 'import sys, trainstate; print(*sys.modules)'
    loaded = {
      x.partition('.')[0]
      for x in support.finish(support.start_script(code)).split()
    }
    self.assertIn('optax', loaded)
    self.assertNoCommonElements(loaded, ['orbax', 'gin', 'clu', 'tensorflow'])


if __name__ == '__main__':
  RECORD.write_text('\n'.join(public_surface()) + '\n')
