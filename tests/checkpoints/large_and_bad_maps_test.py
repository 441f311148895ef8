"""Tests weight maps that have many rules, and invalid weight maps."""

import contextlib
import json
import re
import sys

from absl.testing import parameterized
import numpy as np

from tests import support
from trainstate import checkpoints
from trainstate.checkpoints._mapping import _names

Error = checkpoints.CheckpointError
Rule = checkpoints.Rule
WeightMap = checkpoints.WeightMap


def count_calls(function):
  """Counts the calls that `function` makes, a reproducible measure of work."""
  count = 0

  def profile(frame, event, argument):
    nonlocal count
    count += event in ('call', 'c_call')

  sys.setprofile(profile)
  try:
    function()
  finally:
    sys.setprofile(None)
  return count


class ManyRulesTest(support.TestCase):
  @parameterized.parameters(
    ('experts.N.weight', 'eN', ()),
    ('h.{l}.experts.N.{p:w1,w2}', 'h{l}/eN/{p:a,b}', ()),
    ('h.{l}.{p:xN,yN}', 'eN', ('y',)),  # Every rule lacks a tensor.
  )
  def test_the_work_is_linear_in_the_rules(self, stored, ours, lacking):
    def calls(count):
      pairs = [
        (stored.replace('N', str(n)), ours.replace('N', str(n)))
        for n in range(count)
      ]
      theirs, tree = (
        {_names.Name(pair[side]).format({}): np.ones(1, 'f') for pair in pairs}
        for side in (0, 1)
      )
      table, tree = WeightMap(pairs), support.nested(tree)
      folder = self.tmp / str(count)
      checkpoints.export(theirs, folder, overwrite=True)
      options = dict(weight_map=table, overwrite=True)

      def counted(function):
        with self.assertRaises(Error) if lacking else contextlib.nullcontext():
          function()

      functions = (
        lambda: checkpoints.restore(folder, tree, weight_map=table),
        lambda: checkpoints.export(tree, self.tmp / 'out', **options),
        lambda: checkpoints.convert(folder, self.tmp / 'step', **options),
      )
      return np.array([count_calls(lambda f=f: counted(f)) for f in functions])

    calls(1)
    np.testing.assert_array_less(calls(160), 8.2 * calls(20))

  def test_name_index_agrees_with_matching_every_name(self):
    rng = np.random.default_rng(0)
    pieces = ['a', '.', '1', '10', '{l}', '{e}', '{c:a,a1,}', '{d:1,.}']
    names = []
    for _ in range(300):
      with contextlib.suppress(ValueError):
        names.append(
          _names.Name(''.join(rng.choice(pieces, rng.integers(1, 5))))
        )
    index, found = _names.Index((name, name) for name in names), 0
    for _ in range(300):
      path = ''.join(rng.choice(list('a.10'), rng.integers(6)))
      expected = [(x, v) for x in names if (v := x.match(path)) is not None]
      self.assertEqual(index.find(path), expected)
      found += len(expected)
    self.assertGreater(found, 300)


class BadMapTest(support.TestCase):
  def setUp(self):
    super().setUp()
    self.tree = {'w': np.ones((2, 4), 'f'), 'q': np.ones(2, 'f'), 'n': 3}
    stored = {'a.0': np.ones(4, 'f'), 'a.1': np.ones(4, 'f'), 's': 'text'}
    stored |= {'x': np.ones((2, 4), 'f'), 'e': np.ones((0, 2), 'f'), 'k': 2.0}
    checkpoints.save(self.tmp / 'in', stored)

  def uses(self, table):
    source, options = self.tmp / 'in', dict(weight_map=table, overwrite=True)
    return (
      lambda: checkpoints.restore(
        source, self.tree, weight_map=table, allow_missing='.*', cast=True
      ),
      lambda: checkpoints.export(
        self.tree, self.tmp / 'out', allow_unused='.*', **options
      ),
      lambda: checkpoints.convert(
        source, self.tmp / 'file', to='safetensors', **options
      ),
    )

  def test_random_tables_work_or_raise_a_checkpoint_error(self):
    odd = [None, True, -1, 0, 2**70, 1.5, '', '\0', '\ud800', [], {}, [[]]]
    fields = {
      'stored': ['a.{l}', 'x', 'e', 's', 'k', 'a.{c:0,1}'],
      'ours': ['w', 'q', 'n', '{c:w,q}', '{c:q,n}', 'w/{l}', 'w/', '{l}'],
      'pattern': ['a -> l a', 'l a -> a', '... -> (...)', '->', '(a b) -> b a'],
      'sizes': [{'a': 2}, {'l': 2**62}, {'c': [1, 1]}, {'c': [2**62, 1]}],
      'concat': [0, -1, 5],
      'scales': ['k', 'x', 's', 'e', 'a.0'],
      'block': [[1], [2, 2], [2**62]],
    }
    rng, worked = np.random.default_rng(0), 0
    for _ in range(1000):
      rule = {}
      for key, options in fields.items():
        if key in ('stored', 'ours') or rng.random() < 0.2:
          options = odd if rng.random() < 0.1 else options
          rule[key] = options[rng.integers(len(options))]
      content = json.dumps({'rules': [rule], 'ignore': '.*'})
      (self.tmp / 'map.json').write_text(content)
      with contextlib.suppress(Error):
        for use in self.uses(WeightMap.from_json(self.tmp / 'map.json')):
          with contextlib.suppress(Error):
            use()
            worked += 1
    self.assertGreater(worked, 50)

  def test_invalid_regex_or_file_path_raises(self):
    for regex in ('a{99999999999999}', '(' * 5000, b'a', re.compile(b'a'), [1]):
      with self.assertSays('regular expression', error=Error):
        WeightMap([], ignore=regex)
    for path in (None, 1, 'a\0', self.tmp):
      with self.assertSays('Cannot read the weight map', error=Error):
        WeightMap.from_json(path)

  @parameterized.parameters(
    (lambda x: 1 / 0,), (lambda: 1,), (lambda x: None,), (str,)
  )
  def test_failing_rule_function_raises_a_checkpoint_error(self, function):
    rule = Rule('x', 'w', load=function, save=function)
    for use in self.uses(WeightMap([rule], ignore='.*')):
      with self.assertSays('Its function', error=Error):
        use()
