"""Tests that quantised weights load with their scales, or raise or warn."""

import json

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import hosts
from tests import support
from tests.checkpoints import weight_map_test
import trainstate
from trainstate import checkpoints
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._mapping import _mapper

Error = checkpoints.CheckpointError
Rule = checkpoints.Rule
WeightMap = checkpoints.WeightMap
FP8 = jnp.float8_e4m3fn
assert_same_bits = weight_map_test.assert_same_bits


def quantised(rng, shape, grid, dtype=FP8):
  codes = rng.uniform(-100, 100, shape).astype(dtype)
  return codes, rng.uniform(0.001, 0.1, grid).astype(np.float32)


def reference(codes, scales, block):
  """Dequantises one element at a time, as a reference for the tests."""
  result = codes.astype(np.float32)
  for at in np.ndindex(codes.shape):
    result[at] *= scales[tuple(i // n for i, n in zip(at, block))]
  return result


class Case(support.TestCase):
  def file(self, tensors):
    checkpoints.export(tensors, self.tmp / 'in', overwrite=True)
    return self.tmp / 'in'

  def restore(self, tensors, target, *rules, ignore=(), **options):
    table = WeightMap(rules, ignore) if rules else None
    file = self.file(tensors)
    return checkpoints.restore(file, target, weight_map=table, **options).state


def restore_own_rows(index, folder):
  """Restores a stack that is sharded by rows, and counts the bytes read."""
  mesh = jax.sharding.Mesh(jax.devices(), ('x',))
  sharding = jax.NamedSharding(mesh, jax.P(None, None, 'x'))
  target = {'w': jax.ShapeDtypeStruct((2, 1000, 4200), 'f', sharding=sharding)}
  rule = Rule('w{l}', 'w', 'o i -> l i o', scales='s{l}', block=(128, 128))
  table = WeightMap([rule])
  checkpoints.restore(folder, target, weight_map=table)  # Imports read too.
  before = support.bytes_read()
  state = checkpoints.restore(folder, target, weight_map=table).state
  read = support.bytes_read() - before
  return [hosts.holds(state['w'], np.load(f'{folder}.npy')), read]


@pytest.mark.slow
class SeveralHostsTest(Case):
  def test_each_host_reads_only_the_codes_of_its_own_shard(self):
    rng, stored, layers = np.random.default_rng(0), {}, []
    for n in range(2):
      # Both sides end in a partial block, and one block spans the two hosts.
      codes, scales = quantised(rng, (4200, 1000), (33, 8))
      stored |= {f'w{n}': codes, f's{n}': scales}
      repeated = scales.repeat(128, 0).repeat(128, 1)[:4200, :1000]
      layers.append((codes.astype(np.float32) * repeated).T)
    folder = self.file(stored)
    np.save(f'{folder}.npy', np.stack(layers))
    with hosts.Job(2) as job:
      results = job.call(restore_own_rows, folder)
    for is_exact, read in results:
      self.assertTrue(is_exact)
      self.assertBetween(read / (2 * 4200 * 1000), 0.5, 0.55)


class LoadTest(Case):
  RULE = Rule(
    'h.{l}.{c:k,v}.w',
    'kv',
    '(n h) d -> l d c n h',
    sizes={'h': 3},
    scales='h.{l}.{c}.w_scale_inv',
    block=(5, 6),
  )

  def model(self, dtype=FP8):
    rng, stored = np.random.default_rng(0), {}
    expected = np.empty((2, 16, 2, 4, 3), np.float32)
    for layer, part in np.ndindex(2, 2):
      name = f'h.{layer}.{"kv"[part]}.w'
      pair = quantised(rng, (12, 16), (3, 3), dtype)
      stored[name], stored[f'{name}_scale_inv'] = pair
      expected[layer, :, part] = reference(*pair, (5, 6)).T.reshape(16, 4, 3)
    return stored, expected

  @parameterized.parameters(
    (FP8, 'float32'), (jnp.float8_e5m2, 'bfloat16'), (np.int8, 'bfloat16')
  )
  def test_partial_blocks_of_stacked_layers_load_onto_a_mesh(
    self, codes, dtype
  ):
    stored, expected = self.model(codes)
    expected, rng = expected.astype(dtype), np.random.default_rng(0)
    for _ in range(4):
      target = {'kv': weight_map_test.random_target(rng, expected)}
      with self.assertNoWarnings():
        state = self.restore(stored, target, self.RULE, cast=dtype != 'float32')
      assert_same_bits(state, {'kv': expected})
      self.assertEqual(state['kv'].sharding, target['kv'].sharding)

  def test_a_shard_reads_only_its_own_codes_and_scales(self):
    stored, expected = self.model()
    source = weight_map_test.Recording(stored)
    wanted = weight_map_test.Recording({'kv': expected}).entries
    mapper = _mapper.Mapper([self.RULE], source.entries, wanted, ())
    feed = mapper.load('kv', None).feed
    region = tuple(slice(*x) for x in [(1, 2), (4, 8), (0, 1), (2, 3), (0, 3)])
    np.testing.assert_array_equal(
      feed.read(source, region, None), expected[region]
    )
    self.assertEqual(source.reads, feed.needs(region))
    self.assertEqual([_regions.size(x) for _, x in source.reads], [12, 2])

  @parameterized.parameters(
    ((4, 6), (), None, (1, 1), (4, 6)),
    ((4, 6), (1,), None, (1, 1), (4, 6)),
    ((4, 6), (4, 1), None, (4, 1), (1, 6)),
    ((4, 6), (1, 6), None, (1, 6), (4, 1)),
    ((4, 6), (4,), None, (4, 1), (1, 6)),
    ((4, 4), (4,), (1, 128), (4, 1), (1, 4)),
    ((4, 6), (4, 2), (4,), (4, 2), (1, 4)),
    ((3, 4, 6), (3, 2, 2), (2, 4), (3, 2, 2), (1, 2, 4)),
  )
  def test_each_layout_of_scales_matches_the_reference(
    self, shape, stored, block, grid, covered
  ):
    codes, scales = quantised(np.random.default_rng(0), shape, grid)
    tensors = {'a': codes, 'b': scales.reshape(stored)}
    rule = Rule('a', 'w', scales='b', block=block, load=lambda x: x + 1)
    target = {'w': jnp.zeros(shape)}
    expected = {'w': reference(codes, scales, covered) + 1}
    assert_same_bits(self.restore(tensors, target, rule), expected)
    assert_same_bits(WeightMap([rule]).from_stored(tensors, target), expected)

  @parameterized.parameters(
    (np.ones((2, 2), 'f'), None, 'block=(128, 128)'),
    (np.ones((2, 2), 'f'), (2, 3), 'do not fit blocks of (2, 3)'),
    (np.ones(8, 'f'), None, 'ambiguous'),
    (np.ones((2, 2), 'f'), (1, 4, 4), 'more axes'),
    (np.ones((2, 2), 'u1'), (4, 4), 'have to be floats'),
    (None, (4, 4), 'needs `b` too'),
  )
  def test_scales_that_do_not_fit_are_an_error(self, scales, block, message):
    tensors = {'a': np.ones((8, 8), FP8), 'b': scales}
    rule = Rule('a', 'w', scales='b', block=block)
    with self.assertSays(message, error=Error):
      self.restore(tensors, {'w': jnp.zeros((8, 8))}, rule, allow_missing='w')

  def test_malformed_scales_or_block_raises(self):
    for options in (
      dict(block=(2, 2)),
      dict(scales=3),
      dict(scales='a{l}'),
      dict(scales='s{e}'),
      dict(scales='s{l:x,y}'),
      *[dict(scales='s', block=x) for x in (2, (), (0,), (2.0,), '22')],
    ):
      with self.assertSays('Rule(', error=Error):
        Rule('a{l}', 'w', **options)

  def test_json_rule_with_scales_converts_but_cannot_export(self):
    keys = ('stored', 'ours', 'pattern', 'sizes', 'scales', 'block')
    line = {key: getattr(self.RULE, key) for key in keys}
    (self.tmp / 'map.json').write_text(json.dumps([line]))
    table = WeightMap.from_json(self.tmp / 'map.json')
    stored, expected = self.model()
    with self.assertNoWarnings():
      checkpoints.convert(
        self.file(stored), self.tmp / 'out', weight_map=table, dtype='bfloat16'
      )
    state = checkpoints.load(self.tmp / 'out')
    assert_same_bits(state, {'kv': expected.astype('bfloat16')})
    with self.assertSays('does not quantise', error=Error):
      checkpoints.export(state, self.tmp / 'back', weight_map=table)
    with self.assertSays('does not quantise', error=Error):
      table.to_stored(state)

  def test_scales_of_an_unused_leaf_may_go_unread(self):
    stored = self.model()[0] | {'a': np.ones(1, 'f')}
    target = {'kv': trainstate.UNUSED, 'b': jnp.zeros(1)}
    state = self.restore(stored, target, self.RULE, ('a', 'b'))
    self.assertEqual(state['b'], 1)


class DroppedScalesTest(Case):
  CODES, SCALES = quantised(np.random.default_rng(0), (4, 4), (1, 1))
  STORED = {'fc.weight': CODES, 'fc.weight_scale_inv': SCALES}
  RULE = ('fc.weight', 'w')

  def refused(self):
    return self.assertSays('quantised', 'scales=', error=Error)

  def warned(self):
    return self.assertWarnsRegex(UserWarning, 'fc.weight.*quantised')

  @parameterized.parameters(
    ('fc.weight', 'fc.weight_scale_inv'),
    ('fc.weight', 'fc.weight_scale'),
    ('fc.weight', 'fc.scale_weight'),
    ('fc.weight', 'fc.scale'),
    ('fc.weight', 'fc.SCB'),
    ('fc.qweight', 'fc.scales'),
    ('up_blocks', 'up_scales'),
    ('h.0.w_q', 'h.0.w_s'),
    ('weights.3', 'scales.3'),
    ('w', 'scale'),
  )
  def test_a_cast_without_the_scales_is_refused(self, codes, scales):
    stored = {codes: self.CODES, scales: self.SCALES}
    wide = jnp.zeros((4, 4))
    for arguments, options in (
      ([{'x': wide}, (codes, 'x')], dict(ignore=scales)),
      ([{'x': wide}, (codes, 'x')], dict(allow_unused=scales)),
      ([{codes: wide}], dict(allow_unused=scales)),
      ([{codes: wide, scales: trainstate.UNUSED}], {}),
      ([{'x': wide}], dict(assignment_map=[('x', codes)], allow_unused='.*')),
    ):
      with self.refused():
        self.restore(stored, *arguments, cast=True, **options)

  def test_dtype_mismatch_error_also_mentions_the_scales(self):
    with self.refused():
      self.restore(self.STORED, {'w': jnp.zeros((4, 4))}, self.RULE)

  def test_convert_export_and_from_stored_refuse_to_drop_scales(self):
    table, out = WeightMap([self.RULE], '.*_inv'), self.tmp / 'out'
    file, options = self.file(self.STORED), dict(dtype='bfloat16')
    with self.refused():
      checkpoints.convert(file, out, weight_map=table, **options)
    with self.refused():
      checkpoints.export(file, out, allow_unused='.*_inv', **options)
    with self.refused():
      table.from_stored(self.STORED, {'w': jnp.zeros((4, 4))}, cast=True)
    with self.warned():
      checkpoints.convert(file, out, weight_map=table)
    with self.warned():
      checkpoints.convert(file, out, overwrite=True, **options)
    with self.assertNoWarnings():
      checkpoints.convert(file, out, overwrite=True)

  def test_only_warns_if_codes_keep_their_dtype_or_have_a_function(self):
    by_hand = Rule(*self.RULE, load=lambda x: x.astype(np.float32) * 0.5)
    for rule, dtype in ((self.RULE, FP8), (by_hand, np.float32)):
      with self.warned():
        target = {'w': jnp.zeros((4, 4), dtype)}
        self.restore(self.STORED, target, rule, ignore='.*_inv')

  def test_correct_programs_get_no_warning(self):
    wide = jnp.zeros((4, 4))
    others = {'fc.input_scale': self.SCALES, 'norm.scale': self.SCALES}
    with self.assertNoWarnings():
      # The model applies the scales itself.
      target = jax.tree.map(lambda x: jnp.zeros(x.shape), self.STORED)
      self.restore(self.STORED, target, cast=True)
      # These are not the weight's scales, or the weight is not quantised.
      for stored in (
        {'fc.weight': self.CODES, **others},
        {**self.STORED, 'fc.weight': self.CODES.astype('bfloat16')},
      ):
        self.restore(stored, {'w': wide}, self.RULE, ignore='.*', cast=True)
