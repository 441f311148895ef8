import contextlib
import math
import resource
import shutil
import signal

from absl.testing import parameterized
import grain
import jax
import jax.numpy as jnp
import numpy as np

from tests import support
from trainstate import checkpoint_utils
from trainstate import checkpoints
from trainstate import testing

Error = checkpoints.CheckpointError


def tree(step):
  return {'w': np.full(50_000, step, np.float32)}


@contextlib.contextmanager
def no_room():
  """Makes writes fail as on a full disk, also for root."""
  limits = resource.getrlimit(resource.RLIMIT_FSIZE)
  handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
  resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
  try:
    yield
  finally:
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGXFSZ, handler)


class ManagerCase(support.TestCase):
  def manager(self, *steps, **options):
    manager = self.enter_context(
      checkpoints.CheckpointManager(self.tmp, **options)
    )
    for step in steps:
      manager.save(step, tree(step))
    manager.wait()
    return manager

  def damage(self, step):
    files = [
      x for x in (self.tmp / f'checkpoint_{step}').rglob('*') if x.is_file()
    ]
    largest = max(files, key=lambda x: x.stat().st_size)
    largest.write_bytes(b'\1' * largest.stat().st_size)


class BackgroundTest(ManagerCase):
  def test_values_are_safe_once_save_returns(self):
    manager = self.manager()
    sharding = (
      support.partitioner(2, 4).get_shardings(0).update(spec=jax.P('model'))
    )
    arrays = [jnp.zeros(1 << 20), jax.device_put(jnp.zeros(1 << 20), sharding)]
    host, metadata = np.zeros(1 << 20), {'seen': [0]}
    step = jax.jit(lambda xs: [x + 1 for x in xs], donate_argnums=0)
    for i in range(4):
      manager.save(i, [host, *arrays], metadata=metadata)
      arrays = jax.block_until_ready(step(arrays))
      host += 1
      metadata['seen'][0] += 1
    for i in manager.all_steps():
      self.assertEqual(
        checkpoints.inspect(self.tmp, step=i).metadata, {'seen': [i]}
      )
      for value in checkpoints.load(self.tmp, step=i).values():
        np.testing.assert_array_equal(value, i)

  @parameterized.parameters('wait', 'close', 'save')
  def test_a_failure_is_raised_once(self, method):
    manager = self.manager(1, keep=1)
    with no_room():
      manager.save(2, tree(2))
      self.assertEqual(manager.all_steps(), [1])
    with self.assertSays('Cannot save', 'checkpoint_2', error=Error):
      getattr(manager, method)(*[3, tree(3)] if method == 'save' else [])
    testing.assert_states_equal(manager.restore(tree(0)).state, tree(1))
    manager.save(2, tree(2))
    self.assertEqual(manager.all_steps(), [2])

  def test_a_second_writer_is_refused_and_readers_are_not(self):
    first, second = self.manager(1), self.manager()
    for write in (second.claim, lambda: second.save(2, tree(2))):
      with self.assertSays('Another writer', error=Error):
        write()
    self.assertEqual(second.restore(tree(0)).step, 1)
    first.close()
    second.save(2, tree(2))
    self.assertEqual(second.all_steps(), [1, 2])

  def test_going_back_is_explicit(self):
    manager = self.manager(0, 10, 20)
    for step in (20, 15):
      with self.assertSays('rewind', error=Error):
        manager.save(step, tree(0))
    manager.rewind(10)
    manager.save(15, tree(15))
    self.assertEqual(manager.all_steps(), [0, 10, 15])

  @parameterized.parameters(-1, 1.5, None)
  def test_bad_step(self, step):
    with self.assertSays('A step is an integer', error=Error):
      self.manager().save(step, {})


class RetentionTest(ManagerCase):
  @parameterized.parameters(
    ({}, [2, 4, 6, 8, 10, 12]),
    (dict(keep=2), [10, 12]),
    (dict(keep=1, keep_every=4), [4, 8, 12]),
    (dict(keep_best=2), [6, 10, 12]),
    (dict(keep_best=1, best_mode='max', keep=2), [8, 10, 12]),
  )
  def test_rules(self, options, expected):
    manager = self.manager(best_metric='loss', **options)
    for step, loss in zip(range(2, 14, 2), [math.nan, 5, 1, 9, 2, math.nan]):
      manager.save(step, {}, metrics={'loss': loss})
    self.assertEqual(manager.all_steps(), expected)

  def test_pinned_and_foreign_files_stay(self):
    shutil.copy(
      support.reference() / 'checkpoints/flax_legacy/checkpoint_3', self.tmp
    )
    manager = self.manager(4, keep=1)
    checkpoint_utils.pin_checkpoint(self.tmp / 'checkpoint_4')
    manager.save(5, {})
    manager.wait()
    (self.tmp / 'checkpoint_5/notes.txt').write_text('mine')
    manager.save(6, {})
    self.assertEqual(manager.all_steps(), [3, 4, 6])
    self.assertEqual((self.tmp / 'checkpoint_5/notes.txt').read_text(), 'mine')
    with self.assertSays('is pinned', error=Error):
      manager.rewind(3)
    self.assertEqual(manager.all_steps(), [3, 4, 6])


class RecoveryTest(ManagerCase):
  def test_a_damaged_step_is_passed_over_and_saved_again(self):
    manager = self.manager(1, 2)
    self.damage(2)
    with self.assertWarnsRegex(UserWarning, 'DAMAGED.*checkpoint_2'):
      self.assertEqual(manager.restore(tree(0)).step, 1)
    with self.assertSays('`w`', 'damaged', error=Error):
      manager.restore(tree(0), step=2)
    manager.save(2, tree(2))
    testing.assert_states_equal(manager.restore(tree(0)).state, tree(2))

  def test_an_empty_or_half_copied_step(self):
    manager = self.manager(1, 2)
    (self.tmp / 'checkpoint_2/manifest.json').unlink()
    (self.tmp / 'checkpoint_3').mkdir()
    self.assertEqual(manager.all_steps(), [1])
    with self.assertWarnsRegex(UserWarning, 'unfinished'):
      self.assertEqual(manager.restore(tree(0)).step, 1)
    with self.assertSays('unfinished', error=Error):
      checkpoints.load(self.tmp / 'checkpoint_2')

  def test_all_damaged_never_starts_afresh(self):
    self.manager(1, 2)
    self.damage(1)
    self.damage(2)
    with (
      self.assertWarns(UserWarning),
      self.assertSays('Every step', error=Error),
    ):
      checkpoints.restore_or_init(self.tmp, tree, 0)
    for file in self.tmp.glob('*/manifest.json'):
      file.unlink()
    with self.assertWarnsRegex(UserWarning, 'Starting from scratch'):
      checkpoints.restore_or_init(self.tmp, tree, 0)

  def test_restore_or_init_says_which(self):
    fresh = checkpoints.restore_or_init(self.tmp / 'none', tree, 5)
    self.assertEqual(
      (fresh.restored, fresh.step, fresh.state['w'][0]), (False, None, 5)
    )
    self.manager(0)
    resumed = checkpoints.restore_or_init(self.tmp, tree, 5)
    self.assertEqual(
      (resumed.restored, resumed.step, resumed.state['w'][0]), (True, 0, 0)
    )
    with self.assertSays('does not exist', error=Error):
      checkpoints.restore(self.tmp / 'none', tree(0))

  def test_the_data_position_is_in_the_same_commit(self):
    def batches():
      return iter(grain.MapDataset.range(100).shuffle(0).to_iter_dataset())

    manager, first, second = self.manager(), batches(), batches()
    next(first)
    manager.save(1, tree(1), iterator=first)
    expected = list(first)
    manager.restore(tree(0), iterator=second)
    self.assertEqual(list(second), expected)


class PytreeLogTest(support.TestCase):
  def log(self, *steps):
    log = checkpoints.PytreeLog(self.tmp / 'log')
    for step in steps:
      log.append(step, {'x': jnp.full(2, step)})
    return log

  def steps(self):
    return [(step, int(tree['x'][0])) for step, tree in self.log().read()]

  def test_a_torn_end_is_ignored_and_replaced(self):
    self.log(1)
    first = (self.tmp / 'log').stat().st_size
    self.log(2)
    whole = (self.tmp / 'log').read_bytes()
    for length in range(len(whole)):
      (self.tmp / 'log').write_bytes(whole[:length])
      self.log(3)
      self.assertEqual(self.steps(), [(1, 1)] * (length >= first) + [(3, 3)])

  def test_cut_back_on_resume(self):
    self.log(1, 2, 3).truncate(1)
    self.log(2)
    self.assertEqual(self.steps(), [(1, 1), (2, 2)])

  def test_earlier_damage_is_an_error(self):
    self.log(1, 2)
    data = bytearray((self.tmp / 'log').read_bytes())
    data[60] ^= 1
    (self.tmp / 'log').write_bytes(data)
    with self.assertSays('damaged', error=Error):
      self.steps()

  def test_another_file_is_left_alone(self):
    (self.tmp / 'log').write_text('notes')
    with self.assertSays('not a PytreeLog', error=Error):
      self.log(1)
    self.assertEqual((self.tmp / 'log').read_text(), 'notes')
