"""Tests `verify`, `diff`, `average`, and the charts of the command line."""

import json
import shutil
import tracemalloc

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import hosts
from tests import support
from tests.checkpoints import foreign_test
from trainstate import checkpoints
from trainstate import testing
from trainstate.cli import _charts

Error = checkpoints.CheckpointError


class VerifyTest(support.TestCase):
  def setUp(self):
    super().setUp()
    for step in (1, 2):
      checkpoints.save(self.tmp / f'checkpoint_{step}', {'w': np.ones(100)})
    self.step = self.tmp / 'checkpoint_1'
    (self.pack,) = self.step.glob('*/pack.0')

  def check(self, first, status):
    verdicts = {x.path.name: x.status for x in checkpoints.verify(self.tmp)}
    self.assertEqual(
      verdicts, {'checkpoint_1': first, 'checkpoint_2': 'intact'}
    )
    self.assertEqual(support.run_cli('verify', self.tmp)[0], status)

  def test_progress_ends_at_the_total(self):
    calls = []
    checkpoints.verify(self.tmp, progress=lambda *x: calls.append(x))
    self.assertEqual((calls[0], calls[-1]), ((0, 1600), (1600, 1600)))

  def test_zeroed_data_is_reported_as_damaged(self):
    self.pack.write_bytes(bytes(self.pack.stat().st_size))
    self.check('damaged', 1)

  def test_step_without_manifest_is_reported_as_unfinished(self):
    (self.step / 'manifest.json').unlink()
    self.check('unfinished', 0)
    self.assertEqual(support.run_cli('verify', self.step)[0], 1)

  def test_newer_format_is_reported_as_unsupported(self):
    document = json.loads((self.step / 'manifest.json').read_text())
    text = json.dumps({**document, 'version': 99})
    (self.step / 'manifest.json').write_text(text)
    self.check('unsupported', 2)

  def test_storage_failure_is_reported_as_unreachable(self):
    def before(method, path, *_):
      if path.name == 'pack.0':
        foreign_test.fail()

    with foreign_test.watching(self.step, before):
      self.check('unreachable', 2)

  def test_step_pruned_during_verify_is_not_an_error(self):
    def before(method, path, *_):
      if path.name == 'pack.0':
        shutil.rmtree(self.step)

    with foreign_test.watching(self.step, before):
      status, output = support.run_cli('verify', self.tmp)
    self.assertEqual(status, 0)
    self.assertIn('checkpoint_1: not checked: it was pruned', output)

  def test_missing_path_raises(self):
    with self.assertSays('does not exist', error=Error):
      checkpoints.verify(self.tmp / 'nothing')


class DiffTest(support.TestCase):
  @parameterized.parameters(
    (np.float32([1, np.nan, np.inf]), np.float32([1.25, np.nan, np.inf]), 0.25),
    (np.float32([1.001]), np.ones(1, 'bfloat16'), 0.002),
    (np.int64([2**62]), np.int64([2**62 + 2]), 2),
    (np.uint8([0]), np.uint8([255]), 255),
    (np.complex64([3]), np.complex64([4j]), 5),
    (0.5, 0.75, 0.25),
  )
  def test_values_within_atol_count_as_equal(self, x, y, atol):
    a, b = self.tmp / 'a', self.tmp / 'b'
    checkpoints.save(a, {'x': x})
    checkpoints.save(b, {'x': y})
    self.assertEqual(checkpoints.diff(a, b, atol=atol), {})
    for less in (None, atol * 0.4):
      self.assertEqual(list(checkpoints.diff(a, b, atol=less)), ['x'])

  @parameterized.parameters(
    ([1, 2, 3], [1, 2.5, np.nan], 'by up to 0.5; 1 of them NaN in the second'),
    ([np.nan, np.nan], [1, np.nan], 'differ; 1 of them NaN in the first'),
    ([np.inf, 1, np.nan], [np.inf, 3, np.nan], 'differ, by up to 2'),
  )
  def test_nans_are_counted_apart_from_the_largest_difference(self, x, y, text):
    a, b = self.tmp / 'a', self.tmp / 'b'
    checkpoints.save(a, {'x': np.float32(x)})
    checkpoints.save(b, {'x': np.float32(y)})
    for atol in (None, 0.1):
      self.assertEndsWith(checkpoints.diff(a, b, atol=atol)['x'], text)

  def test_diff_command_gives_the_right_status_and_message(self):
    a, b = self.tmp / 'a', self.tmp / 'b'
    checkpoints.save(a, {'p': {'x': np.ones(2)}, 'nan': np.ones(1), 'only': 1})
    checkpoints.save(b, {'p': {'x': np.zeros(2)}, 'nan': np.full(1, np.nan)})
    for flags, status, text in (
      ('--select p/.* --atol 1', 0, '0 of 1 leaves'),
      ('--select p/.* --select nan --atol inf', 1, '1 of 2 leaves'),
      ('--select only', 1, 'only in the first'),
      ('--select p', 2, 'matches nothing'),
      ('--select (', 2, 'not a regular expression'),
      ('--atol -1', 2, '0 or more'),
      ('--atol nan', 2, '0 or more'),
    ):
      found, output = support.run_cli('diff', a, b, *flags.split())
      self.assertEqual(found, status, flags)
      self.assertIn(text, output)


def average_own_rows(index, paths):
  mesh = jax.sharding.Mesh(jax.devices(), ('x',))
  rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec('x'))
  target = {'w': jax.ShapeDtypeStruct((2, 1 << 20), 'float32', sharding=rows)}
  checkpoints.average(paths, target)  # The imports would count as reads.
  before = support.bytes_read()
  (shard,) = checkpoints.average(paths, target).state['w'].addressable_shards
  return np.unique(shard.data).tolist(), (support.bytes_read() - before) >> 20


class AverageTest(support.TestCase):
  def save(self, *trees):
    paths = [self.tmp / f'checkpoint_{i}' for i in range(len(trees))]
    for path, tree in zip(paths, trees):
      checkpoints.save(path, tree)
    return paths

  def test_mixed_formats_average_into_a_sharded_target(self):
    states = [support.stepped(support.make_state(seed=i)) for i in range(4)]
    paths = self.save(*states)
    for i, to in enumerate(('orbax', 'safetensors', 'msgpack')):
      checkpoints.convert(paths[i], self.tmp / to, to=to, params_only=i == 1)
      paths[i] = self.tmp / to
    target = support.partitioner(2, 4).abstract_init(support.make_state)
    found = checkpoints.average(paths, target)
    mean = jax.tree.map(lambda *x: sum(x) / 4, *[x.params for x in states])
    testing.assert_states_equal(found.state, states[-1].replace_params(mean))
    self.assertEqual(found.step, 3)
    for x, like in zip(jax.tree.leaves(found.state), jax.tree.leaves(target)):
      self.assertTrue(x.sharding.is_equivalent_to(like.sharding, x.ndim))

  @pytest.mark.slow
  def test_each_host_reads_only_its_own_region(self):
    rows = np.float32([[1], [2]]).repeat(1 << 20, 1)
    a, b = self.save({'w': rows}, {'w': 3 * rows})
    checkpoints.convert(a, self.tmp / 'a', to='safetensors')
    with hosts.Job(2) as job:
      results = job.run(average_own_rows, [str(self.tmp / 'a'), str(b)])
    self.assertEqual(results, [[[2], 8], [[4], 8]])

  def test_bfloat16_is_summed_in_float32(self):
    paths = self.save(*[{'w': np.full(1, x, 'bfloat16')} for x in (256, 1, 1)])
    narrow = checkpoints.average(paths, {'w': jnp.zeros(1, 'bfloat16')})
    testing.assert_states_equal(
      narrow.state, {'w': jnp.full(1, 86, 'bfloat16')}
    )
    wide = checkpoints.average(paths[:2], {'w': jnp.zeros(1)}, cast=True)
    self.assertEqual(wide.state['w'], 128.5)

  def test_integers_come_from_the_last_and_statistics_are_averaged(self):
    def tree(n):
      params = {'w': np.full(1, 1.0 * n), 'codes': np.full(1, n, 'i1')}
      return {'params': params, 'batch_stats': {'mean': np.full(1, 2.0 * n)}}

    with self.assertWarnsRegex(UserWarning, 'params/codes'):
      found = checkpoints.average(self.save(tree(1), tree(3)), tree(0)).state
    self.assertEqual(
      found, {'params': {'w': 2, 'codes': 3}, 'batch_stats': {'mean': 4}}
    )

  def test_raises_for_invalid_paths_or_different_models(self):
    x = np.ones(2)
    a, b, c = self.save({'w': x}, {'w': np.ones(1)}, {'w': x, 'more': x})
    for paths, message in (
      ([], 'a list'),
      (str(a), 'a list'),
      ([b, a], 'float (1,)'),
      ([c, a], '`more`'),
      ([a, c], '`more`'),
      ([a, self.tmp / 'nothing'], 'does not exist'),
    ):
      with self.assertSays(message, error=Error):
        checkpoints.average(paths, {'w': x})

  def test_average_command_uses_little_memory(self):
    trees = [
      {f'w{i}': np.full(1 << 17, n, 'f') for i in range(24)} for n in (9, 1, 2)
    ]
    self.save(*trees)
    out = self.tmp / 'mean.safetensors'
    arguments = ['average', self.tmp, out, '--to', 'safetensors']
    self.assertEqual(support.run_cli(*arguments)[0], 2)
    self.assertEqual(support.run_cli(*arguments, '--last', 4)[0], 2)
    tracemalloc.start()
    self.addCleanup(tracemalloc.stop)
    self.assertEqual(support.run_cli(*arguments, '--last', 2)[0], 0)
    self.assertLess(tracemalloc.get_traced_memory()[1], 8 * (4 << 17))
    testing.assert_states_equal(
      checkpoints.load(out), jax.tree.map(lambda x: x * 1.5, trees[1])
    )


class ChartsTest(support.TestCase):
  def test_inspect_draws_the_metrics_of_a_run(self):
    losses = {0: 7.0, 10: 4.0, 30: float('nan'), 59: 1.0}
    with checkpoints.CheckpointManager(self.tmp) as manager:
      for step, loss in losses.items():
        manager.save(step, {'w': 1}, metrics={'loss': loss, 'rate': 0.1})
    lines = support.run_cli('inspect', self.tmp)[1].splitlines()
    start = next(i for i, x in enumerate(lines) if x.startswith('loss: '))
    self.assertIn('lowest 1 at step 59', lines[start])
    marks = {
      (row, column, mark)
      for row, line in enumerate(lines[start + 1 : start + 8])
      for column, mark in enumerate(line.partition('|')[2])
      if mark != ' '
    }
    self.assertEqual(
      marks, {(0, 0, '*'), (3, 10, '*'), (0, 30, '!'), (6, 59, '*')}
    )
    document = json.loads(support.run_cli('inspect', self.tmp, '--json')[1])
    self.assertEqual(
      document['history']['loss'], {'0': 7, '10': 4, '30': None, '59': 1}
    )

  def test_bar_crosses_the_limit_mark_only_if_it_exceeds_the_limit(self):
    rows = [(str(n), [n // 2, n - n // 2]) for n in (1, 999, 1000, 1001, 9000)]
    *bars, _ = _charts.bars(rows, ['params', 'slots'], 1000)
    self.assertLen({line.index('|') for line in bars}, 1)
    beyond = [line.partition('|')[2][0] != ' ' for line in bars]
    self.assertEqual(beyond, [False, False, False, True, True])
    self.assertIn('#' * 11 + '=' * 11 + '|', bars[2])
    self.assertIn('>', bars[-1])
