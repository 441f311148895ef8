"""Tests weight maps in both directions against plain NumPy."""

import dataclasses
import itertools
import json
import math

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from tests import support
import trainstate
from trainstate import checkpoints
from trainstate import extras
from trainstate import optimizers
from trainstate import testing
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _mapper
from trainstate.checkpoints._mapping import _weight_map
from trainstate.checkpoints._restore import _read

Error = checkpoints.CheckpointError
Rule = checkpoints.Rule
WeightMap = checkpoints.WeightMap
BF16 = jnp.bfloat16


def numbers(*shape, dtype=np.float32, start=0):
  return (start + np.arange(math.prod(shape))).reshape(shape).astype(dtype)


def zeros(*shape, dtype=np.float32):
  return np.zeros(shape, dtype)


def tensors_in(folder):
  files = sorted(folder.glob('*.safetensors'))
  return {
    k: x for f in files for k, x in safetensors.numpy.load_file(f).items()
  }


def assert_same_bits(actual, expected):
  def bits(tree):
    arrays = {k: np.asarray(x) for k, x in tree.items()}
    return {k: (x.shape, x.dtype, x.tobytes()) for k, x in arrays.items()}

  assert bits(actual) == bits(expected)


@dataclasses.dataclass
class Example:
  """A random rule, with the stored tensors and our leaves that it relates."""

  rule: Rule
  stored: dict
  ours: dict

  @classmethod
  def make(cls, rng):
    def some(*names, chance):
      return [name for name in names if rng.random() < chance]

    plain = some('a', 'b', 'c', 'd', chance=0.65)
    shared, split = some('s', chance=0.3), some('u', 'v', chance=0.25)
    gathered = some('l', 'e', chance=0.4)
    sizes = {name: int(rng.choice([1, 2, 3, 4, 6])) for name in plain}
    sizes |= {n: int(rng.integers(1, 4)) for n in shared + split + gathered}
    left, right = _groups(rng, plain + split), _groups(rng, plain + gathered)
    words = [
      {
        n: [f'{side}{n}{i}' for i in range(sizes[n])]
        for n in some(*names, chance=0.4)
      }
      for side, names in (('x', shared + gathered), ('y', shared + split))
    ]
    # An axis that starts a stored group may differ among the parts of `concat`.
    joinable = [
      n for n, group in enumerate(left) if group and group[0] in plain
    ]
    concat = (
      int(rng.choice(joinable)) if joinable and rng.random() < 0.4 else None
    )
    varied = None if concat is None else left[concat][0]
    dtype = np.dtype([np.float32, BF16, np.int8][rng.integers(3)])
    stored, ours = {}, {}
    for part in ['q', 'k', 'v'] if varied else ['w']:
      own = sizes | ({varied: int(rng.integers(1, 5))} if varied else {})
      count = math.prod(own.values()) * dtype.itemsize
      master = np.frombuffer(rng.bytes(count), dtype).reshape(
        tuple(own.values())
      )
      for name, x in _cut(
        master, own, shared + gathered, words[0], left, 'w', '.'
      ):
        before = [stored[name]] if name in stored else []
        stored[name] = (
          np.concatenate([*before, x], concat) if varied else x.copy()
        )
      ours.update(_cut(master, own, shared + split, words[1], right, part, '/'))
    given = {n: sizes[n] for group in left + right for n in group[1:]}
    if varied in given:  # An export needs the size of the others in its group.
      given |= {n: sizes[n] for g in right if varied in g for n in g}
      del given[varied]
    rule = Rule(
      _template('w', shared + gathered, words[0], '.'),
      _template('{p:q,k,v}' if varied else 'w', shared + split, words[1], '/'),
      ' -> '.join(
        ' '.join(f'({" ".join(g)})' for g in x) for x in (left, right)
      ),
      sizes=given,
      concat=concat,
    )
    return cls(rule, stored, ours)


def _groups(rng, names):
  """Shuffles axis names into random groups, for one side of a pattern."""
  groups = []
  for name in rng.permutation(names).tolist():
    if not groups or rng.random() < 0.6:
      groups.append([])
    groups[-1].append(name)
  if rng.random() < 0.1:
    groups.insert(rng.integers(len(groups) + 1), [])
  return groups


def _template(first, names, words, separator):
  parts = [
    f'{{{n}:{",".join(words[n])}}}' if n in words else f'{{{n}}}' for n in names
  ]
  return separator.join([first, *parts])


def _cut(master, sizes, named, words, groups, first, separator):
  """Yields (name, array) for one side of a rule, cut from `master` by NumPy."""
  order = [list(sizes).index(n) for n in itertools.chain(named, *groups)]
  shape = [math.prod(sizes[name] for name in group) for group in groups]
  for at in np.ndindex(*[sizes[name] for name in named]):
    parts = [words[n][i] if n in words else str(i) for n, i in zip(named, at)]
    yield (
      separator.join([first, *parts]),
      master.transpose(order)[*at, ...].reshape(shape),
    )


def random_target(rng, array):
  mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ('x', 'y'))
  spec = [None] * array.ndim
  for name, size in mesh.shape.items():
    free = [
      n for n, s in enumerate(array.shape) if s % size == 0 and not spec[n]
    ]
    if free and rng.random() < 0.8:
      spec[rng.choice(free)] = name
  sharding = jax.NamedSharding(mesh, jax.P(*spec))
  return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


class Recording(_source.MemorySource):
  def __init__(self, tree):
    super().__init__('memory', tree)
    self.reads = []

  def _read(self, path, region):
    self.reads.append((path, region))
    return super()._read(path, region)


class Case(support.TestCase):
  def file(self, tensors):
    tensors = {name: x.copy('C') for name, x in tensors.items()}
    safetensors.numpy.save_file(tensors, self.tmp / 'in.safetensors')
    return self.tmp / 'in.safetensors'

  def load(self, tensors, target, *rules, ignore=(), **options):
    table = WeightMap(rules, ignore=ignore)
    return checkpoints.restore(
      self.file(tensors), target, weight_map=table, **options
    )

  def export(self, tree, *rules, ignore=(), **options):
    table = WeightMap(rules, ignore=ignore)
    folder = self.tmp / 'out'
    checkpoints.export(
      tree, folder, weight_map=table, overwrite=True, **options
    )
    return tensors_in(folder)


class PropertyTest(Case):
  def check_round_trip(self, seed):
    rng = np.random.default_rng(seed)
    x = Example.make(rng)
    with self.subTest(seed=seed, rule=repr(x.rule)):
      target = support.nested(
        {k: random_target(rng, a) for k, a in x.ours.items()}
      )
      state = self.load(x.stored, target, x.rule).state
      assert_same_bits(support.flat(state), x.ours)
      self.assertEqual(
        *[[a.sharding for a in jax.tree.leaves(t)] for t in (state, target)]
      )
      assert_same_bits(self.export(state, x.rule), x.stored)
      if seed % 4 == 0:
        checkpoints.save(self.tmp / 'ours', state, overwrite=True)
        assert_same_bits(self.export(self.tmp / 'ours', x.rule), x.stored)
      if x.rule.concat is None:
        source = _read.open_source(self.file(x.stored))
        view = _weight_map.view(source, WeightMap([x.rule]))
        assert_same_bits({k: view.read(k) for k in view.entries}, x.ours)

  def test_load_matches_numpy_and_export_inverts_it(self):
    for seed in range(30):
      self.check_round_trip(seed)

  @pytest.mark.slow
  def test_load_and_export_match_numpy_for_many_seeds(self):
    for seed in range(30, 600):
      self.check_round_trip(seed)

  def test_feed_reads_exactly_the_regions_that_needs_lists(self):
    for seed in range(300):
      rng = np.random.default_rng(seed)
      x = Example.make(rng)
      table = WeightMap([x.rule])
      stored, ours = Recording(x.stored), Recording(support.nested(x.ours))
      loader = _mapper.Mapper(table.rules, stored.entries, ours.entries, ())
      path, name = rng.choice(list(x.ours)), rng.choice(list(x.stored))
      for source, feed, expected in (
        (stored, loader.load(path, None).feed, x.ours[path]),
        (
          ours,
          _weight_map.exported(ours, table, (), None)[name],
          x.stored[name],
        ),
      ):
        ends = [
          sorted(rng.choice(n + 1, 2, False).tolist()) for n in expected.shape
        ]
        region = tuple(slice(*pair) for pair in ends)
        data = feed.read(source, region, None)
        assert_same_bits({seed: data}, {seed: expected[region]})
        self.assertEqual(source.reads, feed.needs(region))

  @parameterized.parameters(
    ('(k h) d -> l d k h', (4, 8, 4, 2), axis) for axis in range(4)
  )
  def test_a_shard_of_a_stack_needs_only_its_share(self, pattern, shape, axis):
    stored = Recording({f'w{n}': numbers(8, 8) for n in range(4)})
    wanted = Recording({'w': zeros(*shape)}).entries
    table = WeightMap([('w{l}', 'w', pattern)])
    feed = _mapper.Mapper(table.rules, stored.entries, wanted, ()).load(
      'w', None
    )[0]
    region = list(_regions.entire(shape))
    region[axis] = slice(0, shape[axis] // 2)
    needed = sum(_regions.size(part) for _, part in feed.needs(tuple(region)))
    self.assertEqual(needed, math.prod(shape) // 2)


class LoadTest(Case):
  LAYERS = ('h.{l}.w', 'w', 'o i -> l i o')

  def layers(self, count, dtype=np.float32):
    return {
      f'h.{n}.w': numbers(3, 2, dtype=dtype, start=6 * n) for n in range(count)
    }

  def stack(self, count):
    return numbers(count, 3, 2).transpose(0, 2, 1)

  def test_warm_start_loads_the_model_and_initialises_the_rest(self):
    def make_state():
      variables = {
        'params': {'w': jnp.zeros((11, 2, 3)), 'lora': jnp.ones(2)},
        'batch_stats': {'mean': jnp.zeros(2)},
        'cache': {'k': jnp.ones(2)},
      }
      ema = extras.Ema.create(variables['params'])
      return trainstate.TrainState.create(
        optimizers.adam(0.1), variables, extras={'ema': ema}
      )

    file = self.file(
      {**self.layers(11, BF16), 'mean': numbers(2), 'freq': zeros(1)}
    )
    table = WeightMap(
      [
        ('h.{l}.w', 'target/w', 'o i -> l i o'),
        ('mean', 'flax_mutables/batch_stats/mean'),
        ('absent.{l}', 'target/absent'),
      ],
      ignore=['freq', 'nothing'],
    )
    with self.assertSays('target/lora', 'cast=True', error=Error):
      checkpoints.restore_or_init(file, make_state, weight_map=table)
    result = checkpoints.restore_or_init(
      file, make_state, weight_map=table, cast=True, allow_missing='target/lora'
    )
    state = result.state
    np.testing.assert_array_equal(state.params['w'], self.stack(11))
    np.testing.assert_array_equal(
      state.flax_mutables['batch_stats']['mean'], [0, 1]
    )
    testing.assert_states_equal(state.extras['ema'].params, state.params)
    testing.assert_states_equal(state.param_states, make_state().param_states)
    self.assertEqual(result.report.dropped, ['freq'])

  @parameterized.parameters(
    ('(k g h) d -> d k g h', None, (2, 2, 3, 2), lambda x: x.T),
    ('(k g h) d -> d (k g) h', None, (2, 6, 2), lambda x: x.T),
    (
      '(k two h) ... -> ... k (h two)',
      {'two': 2},
      (2, 3, 4),
      lambda x: x.reshape(3, 2, 2, 2).transpose(3, 0, 2, 1),
    ),
    ('out in -> 1 in out', None, (1, 2, 12), lambda x: x.T),
  )
  def test_sizes_are_solved_from_the_shapes(self, pattern, sizes, shape, plain):
    stored, rule = {'x': numbers(12, 2)}, Rule('x', 'w', pattern, sizes=sizes)
    state = self.load(stored, {'w': zeros(*shape)}, rule).state
    np.testing.assert_array_equal(state['w'], plain(stored['x']).reshape(shape))
    assert_same_bits(self.export(state, rule), stored)

  def test_without_a_pattern_placeholders_are_leading_axes(self):
    state = self.load(
      self.layers(2), {'w': zeros(2, 3, 2)}, ('h.{l}.w', 'w')
    ).state
    np.testing.assert_array_equal(state['w'], numbers(2, 3, 2))

  def test_other_layer_count_raises_unless_an_option_allows_it(self):
    two, four = {'w': zeros(2, 2, 3)}, {'w': zeros(4, 2, 3)}
    with self.assertSays('Not in the target: h.2.w', error=Error):
      self.load(self.layers(3), two, self.LAYERS)
    for options in (
      {'ignore': r'h\.2\..*'},
      {'allow_unused': r'h\.2\..*'},
      {'transforms': checkpoints.resize('w', axis=0)},
    ):
      state = self.load(self.layers(3), two, self.LAYERS, **options).state
      np.testing.assert_array_equal(state['w'], self.stack(2))
    holed = self.layers(4)
    del holed['h.1.w']
    for stored, name in ((self.layers(3), 'h.3.w'), (holed, 'h.1.w')):
      with self.assertSays(f'needs `{name}`', error=Error):
        self.load(stored, four, self.LAYERS, allow_missing='w')

  def test_resize_of_a_split_axis_adds_whole_heads(self):
    rule, stored = ('x', 'w', '(k h) -> k h'), {'x': numbers(8)}
    grow = checkpoints.resize('w', axis=0, fill=-1)
    state = self.load(stored, {'w': zeros(4, 4)}, rule, transforms=grow).state
    np.testing.assert_array_equal(state['w'][:2], numbers(2, 4))
    self.assertTrue((state['w'][2:] == -1).all())
    with self.assertSays('cannot be', error=Error):
      self.load(
        stored, {'w': zeros(4, 4)}, rule, transforms=checkpoints.resize('w')
      )

  def test_every_part_of_a_split_tensor_has_to_be_taken(self):
    stored, target = {'x': numbers(6)}, {'q': zeros(2), 'v': zeros(2)}
    for rule in (
      Rule('x', '{c:q,k,v}', '(c d) -> d'),
      Rule('x', '{c:q,k,v}', concat=0),
    ):
      with self.assertSays('parts [1] of x', error=Error):
        self.load(stored, target, rule)
      state = self.load(stored, target, rule, allow_unused='x').state
      np.testing.assert_array_equal(state['v'], [4, 5])

  def test_rule_functions_compute_in_the_higher_precision(self):
    def add_one(x):
      x += 1
      return x

    stored = {
      'h.0.w': np.array([0.001, 2], BF16),
      'h.1.w': np.array([3, 4], BF16),
    }
    rule = Rule(
      'h.{l}.w', 'w', 'd -> l d', load=add_one, save=lambda x: x - 1.0
    )
    state = self.load(stored, {'w': zeros(2, 2)}, rule, cast=True).state
    wide = np.stack(list(stored.values())).astype(np.float32)
    np.testing.assert_array_equal(state['w'], wide + 1)
    assert_same_bits(self.export(state, rule, dtype=BF16), stored)
    narrow = self.load(stored, {'w': zeros(2, 2, dtype=BF16)}, rule).state
    self.assertEqual(self.export(narrow, rule)['h.1.w'].dtype, BF16)
    with self.assertSays('`load` and no `save`', error=Error):
      self.export(state, Rule('h.{l}.w', 'w', load=add_one))
    with self.assertSays('not elementwise', error=Error):
      self.load(stored, narrow, Rule('h.{l}.w', 'w', load=np.sum))

  def test_layers_of_mixed_float_types_need_cast(self):
    stored = {**self.layers(2), **self.layers(1, BF16)}
    with self.assertSays('bfloat16[3, 2]', 'float32[3, 2]', error=Error):
      self.load(stored, {'w': zeros(2, 2, 3)}, self.LAYERS)
    state = self.load(
      stored, {'w': zeros(2, 2, 3)}, self.LAYERS, cast=True
    ).state
    np.testing.assert_array_equal(state['w'], self.stack(2))

  def test_tensor_for_a_leaf_marked_unused_is_dropped(self):
    stored = {'a': numbers(2), 'b': numbers(2)}
    target = {'w': zeros(2), 'head': trainstate.UNUSED}
    result = self.load(stored, target, ('a', 'w'), ('b', 'head/w'))
    self.assertEqual(result.report.dropped, ['b'])

  def test_tied_tensors_need_ignore_and_are_both_exported(self):
    rules = ('head', 'w'), ('embed', 'w')
    stored = {'embed': numbers(2), 'head': numbers(2, start=5)}
    with self.assertSays('fills `w` too', error=Error):
      self.load(stored, {'w': zeros(2)}, *rules)
    state = self.load(stored, {'w': zeros(2)}, *rules, ignore='head').state
    assert_same_bits(
      self.export(state, *rules), dict.fromkeys(stored, numbers(2))
    )
    with self.assertSays('fills `x` too', '`allow_unused`', error=Error):
      self.export(stored, ('x', 'embed'), ('x', 'head'))

  def test_names_are_literal_and_no_name_loads_without_a_rule(self):
    stored = {'a.b': zeros(1), 'aXb': zeros(1), 'h.01': zeros(1), 'v': zeros(1)}
    target = {'w': zeros(1), 'v': zeros(1), 'h1': zeros(1)}
    with self.assertRaises(Error) as caught:
      self.load(stored, target, ('a.b', 'w'), ('h.{l}', 'h{l}'))
    self.assertCountEqual(
      caught.exception.report.mismatched, ['aXb', 'h.01', 'v', 'h1']
    )

  @parameterized.parameters(
    ('(c o) i -> l i o', (1536, 512)),
    ('(h c o) i -> l i (h o)', (1536, 512)),
    ('i (c o) -> l i o', (512, 1536)),
    ('i (o c) -> l i o', (512, 1536)),
  )
  def test_each_byte_is_read_once(self, pattern, shape):
    file = self.file({f'x{n}': zeros(*shape) for n in range(2)})
    target = {name: zeros(2, 512, 512) for name in 'qkv'}
    sizes = {'h': 8} if 'h' in pattern else None
    table = WeightMap([Rule('x{l}', '{c:q,k,v}', pattern, sizes=sizes)])
    before = support.bytes_read()
    checkpoints.restore(file, target, weight_map=table)
    self.assertLess(support.bytes_read() - before, 1.05 * file.stat().st_size)


class ErrorTest(Case):
  @parameterized.parameters(
    (('h.{l}.w', 'w', 'o i -> l o i'), (2, 2, 6), ['(6, 2)', 'transposed']),
    (('h.{l}.w', 'w'), (2, 2, 6), ['(6, 2)', 'transposed']),
    (('h.{l}.w', 'w', 'd (k h) -> l d k h'), (2, 2, 3, 2), ['transposed']),
    (
      ('h.{l}.w', 'w', '(k h) d -> l d k h'),
      (2, 2, 4, 2),
      ['(6, 2)', 'cannot be'],
    ),
    (('h.{l}.w', 'w', 'd -> l d'), (2, 12), ['(6, 2)', '1 dimensions, not 2']),
    (('h.{l}.w', 'w', '(a b) d -> l (b a) d'), (2, 6, 2), ['sizes={']),
    (
      ('h.{l}.v', 'w'),
      (2, 6, 2),
      ['`h.0.v`', 'nearest names are `h.0.w` (6, 2)'],
    ),
    (('h.{l}.w', 'ww'), (2, 6, 2), ['`ww`', 'nearest names are `w` (2, 6, 2)']),
  )
  def test_a_wrong_rule_is_shown_with_both_shapes(self, rule, shape, parts):
    stored = {f'h.{n}.w': zeros(6, 2) for n in range(2)}
    with self.assertSays(
      repr(Rule(*rule)), str(shape), *parts, error=Error
    ) as caught:
      self.load(stored, {'w': zeros(*shape)}, rule)
    self.assertEqual(
      'transposed' in str(caught.exception), 'transposed' in parts
    )

  def test_error_says_if_concatenated_parts_are_transposed(self):
    target = {'q': zeros(4, 2), 'k': zeros(4, 3)}
    with self.assertSays('transposed', error=Error):
      self.load({'x': zeros(5, 4)}, target, Rule('x', '{c:q,k}', concat=0))

  def test_raises_if_part_lengths_do_not_add_up(self):
    with self.assertSays('[2, 3]', 'add up to 6', error=Error):
      self.load(
        {'x': zeros(6)},
        {'q': zeros(2), 'k': zeros(3)},
        Rule('x', '{c:q,k}', concat=0),
      )

  @parameterized.parameters(
    (('a{l', 'b'), {}, 'braces'),
    (('a{}', 'b'), {}, 'not a placeholder'),
    (('a{l}{e}', 'b'), {}, 'separates'),
    (('a{c:k,k}', 'b'), {}, 'differ'),
    (('a{c:k,v}', 'b{c:k}'), {}, 'more words'),
    (('a{l}', 'b', 'd -> d'), {}, '{l} is only in the stored name'),
    (('a', 'b{l}', 'd -> l d'), {}, '{l} is only in our name'),
    (('a', 'b', 'd -> e'), {}, 'one side'),
    (('a', 'b', 'd e'), {}, "'->'"),
    (('a', 'b', 'd d -> d'), {}, 'duplicate'),
    (('a', 'b', '(d 2) -> 2 d'), {}, '`sizes`'),
    (('a', 'b', 'd -> d'), {'sizes': {'e': 2}}, "'e'"),
    (('a', 'b', 'd -> d'), {'sizes': {'d': 0}}, 'such as 2'),
    (('a', 'b{l}'), {'concat': 0}, 'words'),
    (('a', 'b'), {'load': 1}, 'functions'),
    (('a', None), {}, 'strings'),
  )
  def test_malformed_rule_raises(self, arguments, options, cause):
    with self.assertSays('Rule(', cause, error=Error):
      Rule(*arguments, **options)

  def test_raises_if_the_table_is_not_a_list_of_rules(self):
    for rules in (('ab', 'cd'), {'a': 'b'}, [('a',)], None):
      with self.assertSays('list of `Rule`s', error=Error):
        WeightMap(rules)
    with self.assertSays('WeightMap(rules)', error=Error):
      checkpoints.restore(self.tmp, {}, weight_map=[('a', 'b')])


class JsonTest(Case):
  def read(self, content):
    (self.tmp / 'map.json').write_bytes(content)
    return WeightMap.from_json(self.tmp / 'map.json')

  @parameterized.parameters('utf-8', 'utf-8-sig', 'utf-16')
  def test_a_table_converts_without_a_target(self, encoding):
    joined = dict(stored='x', ours='{c:q,k}', concat=0, sizes={'c': [1, 3]})
    rules = [['h.{l}', 'target/w', 'a b -> l b a'], joined]
    text = json.dumps({'rules': rules, 'ignore': ['h.2', 'f.*']}, indent=1)
    table = self.read(text.replace('\n', '\r\n').encode(encoding))
    layers = {f'h.{n}': numbers(1, 2, start=2 * n) for n in range(3)}
    stored = {**layers, 'x': numbers(4), 'freq': zeros(1)}
    view = _weight_map.view(_read.open_source(self.file(stored)), table)
    assert_same_bits(
      {path: view.read(path) for path in view.entries},
      {'target/w': numbers(2, 2, 1), 'q': numbers(1), 'k': numbers(3, start=1)},
    )
    with self.assertSays('No rule takes y', '`ignore`', error=Error):
      source = _read.open_source(self.file({**stored, 'y': zeros(1)}))
      _weight_map.view(source, table)

  @parameterized.parameters(
    (b'', 'not JSON'),
    (b'[["a", "b"],]', 'line 1'),
    (b'[' * 100_000, 'nested too deep'),
    (b'{"rule": []}', 'It needs rules'),
    (b'{"rules": [], "rules": []}', 'twice'),
    (b'{"rules": [], "ignore": 3}', 'regular expression'),
    (b'[{"stored": "a", "ours": "b", "load": "exp"}]', 'may have pattern'),
    (b'[["a", "b", 3]]', '`pattern`'),
  )
  def test_invalid_json_file_raises(self, content, cause):
    with self.assertSays('map.json', cause, error=Error):
      self.read(content)
