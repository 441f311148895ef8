"""Checks the docstrings and signatures from which the reference is built."""

import ast
import contextlib
import dataclasses
import doctest
import functools
import importlib
import inspect
import re
import textwrap
from typing import Any

from absl.testing import parameterized

from tests import api_test
from tests import support

# The arguments that may have the type `Any`, besides `*args` and `**options`.
ANY = {
  'gin_utils.bool_fn': {'var1'},  # Values from a config file.
  'gin_utils.sum_fn': {'var1', 'var2', 'return'},
}


def _function(member):
  """Returns the function behind a method or property, or `None` if not ours."""
  for attribute in ('fget', 'func', '__func__'):
    member = getattr(member, attribute, member)
  member = inspect.unwrap(member) if callable(member) else member
  return member if inspect.isfunction(member) and _ours(member) else None


def _ours(x):
  return getattr(x, '__module__', '').startswith(('trainstate', __name__))


def _members(cls):
  """Yields the name and function of each public method and property of ours."""
  for name in dir(cls):
    if name[0] != '_' or name in ('__init__', '__call__'):
      function = _function(inspect.getattr_static(cls, name, None))
      if function and not function.__code__.co_filename.startswith('<'):
        yield name, function


def _public():
  """Returns our public functions and classes by name, but not optax's."""
  found = {}
  for short in api_test.MODULES.split():
    module = importlib.import_module(f'trainstate.{short}')
    for name in module.__all__:
      x = getattr(module, name)
      if (inspect.isclass(x) and _ours(x)) or _function(x):
        found.setdefault(x, f'{short}.{name}')
  return {name: x for x, name in found.items()}


def _syntax(x):
  """Returns the syntax tree of a function's or class's definition."""
  if inspect.isclass(x) and hasattr(x.__init__, '__wrapped__'):
    # A class that gin knows names its public module, and not its own file.
    module = inspect.getmodule(inspect.unwrap(x.__init__))
    for node in ast.parse(inspect.getsource(module)).body:
      if isinstance(node, ast.ClassDef) and node.name == x.__name__:
        return node
  return ast.parse(textwrap.dedent(inspect.getsource(x))).body[0]


def _is_any(annotation):
  """Returns whether an annotation is missing, or accepts any value."""
  text = ast.unparse(annotation).strip('\'"') if annotation else 'Any'
  outside = re.sub(r'\[.*\]', '', text)
  return not {'Any', 'typing.Any'}.isdisjoint(outside.split(' | '))


def _entries(doc, *sections):
  """Returns the names that a docstring describes in these sections."""
  pattern = rf'^(?:{"|".join(sections)}):\n((?: .*\n?|\n)*)'
  text = ''.join(re.findall(pattern, doc, re.M))
  return set(re.findall(r'^  \**(\w+)(?: \(.*\))?:\s', text, re.M))


def _function_faults(function, doc, any_allowed=(), is_property=False):
  """Yields what is missing from a function's docstring and annotations."""
  node = _syntax(function)
  if not doc:
    yield 'no docstring'
  named = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
  named = [arg for arg in named if arg.arg not in ('self', 'cls')]
  described = _entries(doc, 'Args')
  for arg in filter(None, [*named, node.args.vararg, node.args.kwarg]):
    if arg.arg not in described:
      yield f'`{arg.arg}` is not under Args'
  returns = ast.Constant(None) if node.name == '__init__' else node.returns
  result = ast.unparse(returns) if returns else ''
  told = re.search(r'\A(Returns|Yields) |^(Returns|Yields):$', doc, re.M)
  if not (told or is_property or result in ('None', 'NoReturn')):
    yield 'no Returns'
  types = {arg.arg: arg.annotation for arg in named} | {'return': returns}
  for name, annotation in types.items():
    if _is_any(annotation) and name not in any_allowed:
      yield f'`{name}` is Any'


def _field_faults(cls, any_allowed):
  """Yields what is missing from the docs and types of a class's fields."""
  bases = [base for base in cls.__mro__ if _ours(base)]
  docs = '\n\n'.join(inspect.cleandoc(base.__doc__ or '') for base in bases)
  types = {
    node.target.id: node.annotation
    for base in reversed(bases)
    for node in _syntax(base).body
    if isinstance(node, ast.AnnAssign)
  }
  names = getattr(cls, '_fields', ())
  if dataclasses.is_dataclass(cls):
    names = [field.name for field in dataclasses.fields(cls)]
  for name in (name for name in names if name[0] != '_'):
    if name not in _entries(docs, 'Args', 'Attributes'):
      yield f'`{name}` is not under Attributes'
    if _is_any(types[name]) and name not in any_allowed:
      yield f'`{name}` is Any'


def faults(name, x):
  """Returns what the reference would lack for a function or a class."""
  doc = inspect.cleandoc(x.__doc__ or '')
  if not inspect.isclass(x):
    return list(_function_faults(_function(x), doc, ANY.get(name, ())))
  found = [] if ast.get_docstring(_syntax(x)) else ['no docstring']
  found += _field_faults(x, ANY.get(name, ()))
  for member, function in _members(x):
    own = inspect.getdoc(function) or inspect.getdoc(getattr(x, member)) or ''
    found += [
      f'{member}: {fault}'
      for fault in _function_faults(
        function,
        f'{doc}\n\n{own}' if member == '__init__' else own,
        ANY.get(f'{name}.{member}', ()),
        isinstance(
          inspect.getattr_static(x, member),
          property | functools.cached_property,
        ),
      )
    ]
  return found


def _examples():
  """Returns each docstring that has examples, by the name of its owner."""
  modules = map('trainstate.{}'.format, api_test.MODULES.split())
  things = {name: importlib.import_module(name) for name in modules} | PUBLIC
  for name, x in PUBLIC.items():
    for member, function in _members(x) if inspect.isclass(x) else ():
      things[f'{name}.{member}'] = function
  names = {x.__doc__: name for name, x in things.items()}
  return {name: doc for doc, name in names.items() if '>>>' in (doc or '')}


def failures(name, doc):
  """Runs a docstring's examples in an empty namespace, and returns failures."""
  test = doctest.DocTestParser().get_doctest(doc, {}, name, None, 0)
  report = []
  runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
  runner.run(test, out=report.append)
  return ''.join(report)


PUBLIC = _public()
EXAMPLES = _examples()


class ReferenceTest(support.TestCase):
  @parameterized.named_parameters((name, name) for name in PUBLIC)
  def test_arguments_and_results_are_documented_and_typed(self, name):
    self.assertEmpty(faults(name, PUBLIC[name]))

  @parameterized.named_parameters((name, name) for name in EXAMPLES)
  def test_docstring_example_runs(self, name):
    with contextlib.chdir(self.tmp):
      if report := failures(name, EXAMPLES[name]):
        self.fail(report)

  def test_checks_report_each_kind_of_fault(self):
    @dataclasses.dataclass
    class Lacking:
      """A class with one fault of each kind."""

      field: Any

      def method(self, told: int, untold: Any | None) -> list[Any]:
        """Does something.

        Args:
          told: A number.
        """

    self.assertEqual(
      faults('', Lacking),
      [
        '`field` is not under Attributes',
        '`field` is Any',
        'method: `untold` is not under Args',
        'method: no Returns',
        'method: `untold` is Any',
      ],
    )
    self.assertIn('Expected', failures('', '>>> 1 + 1\n3'))
