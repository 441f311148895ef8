"""The manager's background saves, pruning and recovery, on every store."""

import contextlib
import math
import resource
import signal

from absl.testing import parameterized
import grain
import jax
import jax.numpy as jnp
import numpy as np

from tests import stores
from tests import support
from trainstate import checkpoint_utils
from trainstate import checkpoints
from trainstate import testing

Error = checkpoints.CheckpointError


def tree(step):
  return {'w': np.full(50_000, step, np.float32)}


@contextlib.contextmanager
def no_room(size=100_000):
  """Makes writes fail as on a full disk, also for root."""
  limits = resource.getrlimit(resource.RLIMIT_FSIZE)
  handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
  resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
  try:
    yield
  finally:
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGXFSZ, handler)


class ManagerCase(stores.TestCase):
  def manager(self, *steps, **options):
    manager = self.enter_context(
      checkpoints.CheckpointManager(self.root, **options)
    )
    for step in steps:
      manager.save(step, tree(step))
    manager.wait()
    return manager

  def damage(self, step):
    files = stores.files(self.root / f'checkpoint_{step}')
    largest = max(files, key=lambda x: self.storage.stat(x).size)
    stores.write(largest, b'\1' * self.storage.stat(largest).size)

  def failing_data(self):
    if self.store == 'local':
      return no_room()
    rule = dict(match='^(PUT|POST) .*/data-[0-9a-f]+/', do=403, times=-1)
    return stores.requests(rule)


@stores.everywhere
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
        checkpoints.inspect(self.root, step=i).metadata, {'seen': [i]}
      )
      for value in checkpoints.load(self.root, step=i).values():
        np.testing.assert_array_equal(value, i)

  @parameterized.parameters('wait', 'close', 'save')
  def test_a_failure_is_raised_once(self, method):
    manager = self.manager(1, keep=1)
    with self.failing_data():
      manager.save(2, tree(2))
      self.assertEqual(manager.all_steps(), [1])
    with self.assertSays('Cannot save', 'checkpoint_2', error=Error):
      getattr(manager, method)(*[3, tree(3)] if method == 'save' else [])
    testing.assert_states_equal(manager.restore(tree(0)).state, tree(1))
    manager.save(2, tree(2))
    self.assertEqual(manager.all_steps(), [2])

  def test_a_second_writer_is_refused_and_readers_are_not(self):
    self.only_on('local')
    first, second = self.manager(1), self.manager()
    for write in (second.claim, lambda: second.save(2, tree(2))):
      with self.assertSays('Another writer', error=Error):
        write()
    self.assertEqual(second.restore(tree(0)).step, 1)
    first.close()
    second.save(2, tree(2))
    self.assertEqual(second.all_steps(), [1, 2])

  def test_in_a_bucket_the_newest_writer_wins(self):
    self.only_on('gcs', 's3')
    first, second = self.manager(1, keep=1), self.manager()
    second.claim()
    with self.assertSays('Another writer has taken over', error=Error):
      first.save(2, tree(-2))
      first.wait()
    self.assertEqual(second.all_steps(), [1])
    second.save(2, tree(2))
    testing.assert_states_equal(second.restore(tree(0)).state, tree(2))
    first.close()
    second.save(3, tree(3))
    self.assertEqual(second.all_steps(), [1, 2, 3])

  def test_saving_an_earlier_step_needs_a_rewind(self):
    manager = self.manager(0, 10, 20)
    for step in (20, 15):
      with self.assertSays('rewind', error=Error):
        manager.save(step, tree(0))
    manager.rewind(10)
    manager.save(15, tree(15))
    self.assertEqual(manager.all_steps(), [0, 10, 15])

  @parameterized.parameters(-1, 1.5, None)
  def test_save_raises_if_the_step_is_invalid(self, step):
    with self.assertSays('A step is an integer', error=Error):
      self.manager().save(step, {})


@stores.everywhere
class RetentionTest(ManagerCase):
  @parameterized.parameters(
    ({}, [2, 4, 6, 8, 10, 12]),
    (dict(keep=2), [10, 12]),
    (dict(keep=1, keep_every=4), [4, 8, 12]),
    (dict(keep_best=2), [6, 10, 12]),
    (dict(keep_best=1, best_mode='max', keep=2), [8, 10, 12]),
  )
  def test_each_rule_keeps_its_steps(self, options, expected):
    manager = self.manager(best_metric='loss', **options)
    for step, loss in zip(range(2, 14, 2), [math.nan, 5, 1, 9, 2, math.nan]):
      manager.save(step, {}, metrics={'loss': loss})
    self.assertEqual(manager.all_steps(), expected)

  def test_pinned_and_foreign_files_stay(self):
    foreign = support.reference() / 'checkpoints/flax_legacy/checkpoint_3'
    stores.copy(foreign, self.root / foreign.name)
    manager = self.manager(4, keep=1)
    checkpoint_utils.pin_checkpoint(self.root / 'checkpoint_4')
    manager.save(5, {})
    manager.wait()
    stores.write(notes := self.root / 'checkpoint_5/notes.txt', b'mine')
    manager.save(6, {})
    self.assertEqual(manager.all_steps(), [3, 4, 6])
    self.assertEqual(stores.read(notes), b'mine')
    with self.assertSays('is pinned', error=Error):
      manager.rewind(3)
    self.assertEqual(manager.all_steps(), [3, 4, 6])


@stores.everywhere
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

  def test_an_empty_or_half_copied_step_is_skipped(self):
    manager = self.manager(1, 2)
    self.storage.delete(self.root / 'checkpoint_2/manifest.json')
    self.storage.make_folder(self.root / 'checkpoint_3')
    self.assertEqual(manager.all_steps(), [1])
    with self.assertWarnsRegex(UserWarning, 'unfinished'):
      self.assertEqual(manager.restore(tree(0)).step, 1)
    with self.assertSays('unfinished', error=Error):
      checkpoints.load(self.root / 'checkpoint_2')

  def test_resume_raises_if_every_step_is_damaged(self):
    self.manager(1, 2)
    self.damage(1)
    self.damage(2)
    with (
      self.assertWarns(UserWarning),
      self.assertSays('Every step', error=Error),
    ):
      checkpoints.restore_or_init(self.root, tree, 0)
    for step in (1, 2):
      self.storage.delete(self.root / f'checkpoint_{step}/manifest.json')
    with self.assertWarnsRegex(UserWarning, 'Starting from scratch'):
      checkpoints.restore_or_init(self.root, tree, 0)

  def test_restore_or_init_says_whether_it_restored(self):
    fresh = checkpoints.restore_or_init(self.root / 'none', tree, 5)
    self.assertEqual(
      (fresh.restored, fresh.step, fresh.state['w'][0]), (False, None, 5)
    )
    self.manager(0)
    resumed = checkpoints.restore_or_init(self.root, tree, 5)
    self.assertEqual(
      (resumed.restored, resumed.step, resumed.state['w'][0]), (True, 0, 0)
    )
    with self.assertSays('does not exist', error=Error):
      checkpoints.restore(self.root / 'none', tree(0))

  def test_the_data_position_is_in_the_same_commit(self):
    def batches():
      return iter(grain.MapDataset.range(100).shuffle(0).to_iter_dataset())

    manager, first, second = self.manager(), batches(), batches()
    next(first)
    manager.save(1, tree(1), iterator=first)
    expected = list(first)
    manager.restore(tree(0), iterator=second)
    self.assertEqual(list(second), expected)
