"""The life of a long run: when it saves, signals, threads, and evaluators."""

import json
import multiprocessing
import os
import shutil
import signal
import threading
import time
from unittest import mock
import warnings

from absl.testing import parameterized
import numpy as np
import pytest

from tests import stores
from tests import support
from tests.checkpoints import failing
from tests.checkpoints import manager_test
from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import testing
from trainstate.checkpoints import _storage
from trainstate.checkpoints._formats.native import manifest

Error = checkpoints.CheckpointError


def tree(step):
  return {'w': np.full(70_000, step, np.float32)}


def saved(run, *steps, **options):
  with checkpoints.CheckpointManager(run, **options) as manager:
    for step in steps:
      manager.save(step, tree(step), metrics={'loss': -step})


def before_reads(root, action):
  """Runs `action` before each read of array data below `root`."""
  inner = _storage.of(root)
  storage = failing.Failing(inner)

  def read_into(*args):
    action()
    return inner.read_into(*args)

  storage.read_into = read_into
  return failing.mounted(root, storage)


class MaybeSaveTest(support.TestCase):
  @parameterized.parameters(
    (range(1, 25), [10, 20]),
    (range(0, 25, 5), [0, 10, 20]),
    (range(1, 45, 7), [15, 22, 36, 43]),
    ([10, 10, 11], [10]),
  )
  def test_saves_at_or_after_each_multiple_of_every_steps(
    self, steps, expected
  ):
    with checkpoints.CheckpointManager(self.tmp, every_steps=10) as manager:
      reported = [
        step for step in steps if manager.maybe_save(step, tree(step))
      ]
    self.assertEqual((reported, manager.all_steps()), (expected, expected))

  def test_every_seconds_counts_from_the_last_save_of_any_kind(self):
    now = self.enter_context(
      mock.patch.object(time, 'monotonic', return_value=0)
    )
    with checkpoints.CheckpointManager(
      self.tmp, every_steps=8, every_seconds=50
    ) as manager:
      for step in range(1, 15):
        now.return_value = 10 * step
        manager.maybe_save(step, {}, metrics=lambda: {'time': now()})
    self.assertEqual(manager.all_steps(), [5, 8, 13])
    self.assertEqual(checkpoints.inspect(self.tmp).metrics, {'time': 130})

  @parameterized.parameters(
    dict(every_steps=0),
    dict(every_seconds=-1),
    dict(every_seconds='5'),
    dict(signals=[signal.SIGKILL]),
    dict(signals='USR1'),
    dict(max_host_bytes=1.5),
  )
  def test_raises_if_an_argument_is_invalid(self, **options):
    with self.assertSays(*options, error=Error):
      checkpoints.CheckpointManager(self.tmp, **options)

  @parameterized.parameters(([10], 1), ([10, 20], 10))
  def test_raises_if_the_step_is_there_from_another_run(self, there, first):
    saved(self.tmp, *there)
    with (
      checkpoints.CheckpointManager(self.tmp, every_steps=10) as manager,
      self.assertSays('rewind', error=Error),
    ):
      for step in range(first, 11):
        manager.maybe_save(step, tree(0))

  def test_a_misspelt_option_raises_even_if_no_save_is_due(self):
    with self.assertSays('metric', error=TypeError):
      checkpoints.CheckpointManager(self.tmp).maybe_save(1, {}, metric={})

  def test_an_adapter_run_resumes_on_its_base(self):
    def make(base):
      params = {'base': np.full(3, base, 'f'), 'lora': np.zeros(3, 'f')}
      return TrainState.create(
        optimizers.adam(0.1), {'params': params}, wrt='lora'
      )

    state = make(5).apply_gradient({'lora': np.ones(3, 'f')})
    with checkpoints.CheckpointManager(self.tmp) as manager:
      manager.save(1, state, select=['target/lora', 'state/.*'])
      resumed = manager.restore(make(5), allow_missing='target/base').state
    self.assertNotIn('target/base', checkpoints.inspect(self.tmp).leaves)
    testing.assert_states_equal(resumed, state)

  def test_several_iterators_are_restored_by_name(self):
    with checkpoints.CheckpointManager(self.tmp) as manager:
      manager.save(
        1,
        tree(1),
        iterator={
          'train': support.Position(3),
          'eval': support.Position({'at': 4}),
        },
      )
      both = {'train': support.Position(), 'eval': support.Position()}
      manager.restore(tree(0), iterator=both)
      self.assertEqual([x.value for x in both.values()], [3, {'at': 4}])
      for wrong in (support.Position(), {'test': support.Position()}):
        with self.assertSays("['eval', 'train']", error=Error):
          manager.restore(tree(0), iterator=wrong)

  def test_logs_one_line_for_each_save_pruning_and_restore(self):
    with self.assertLogs('absl', 'INFO') as logs:
      saved(self.tmp, 1, 2, keep=1)
      checkpoints.restore(self.tmp, tree(0))
    expected = [('Saved', 1), ('Saved', 2), ('Pruned', 1), ('Restored', 2)]
    self.assertLen(logs.output, len(expected))
    for line, (verb, step) in zip(logs.output, expected):
      self.assertRegex(
        line, rf'{verb} \S+checkpoint_{step}: 27\S+ KiB in [0-9.]+ s'
      )


class SignalsTest(support.TestCase):
  def setUp(self):
    super().setUp()
    self.usual = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
      old = signal.signal(number, lambda number, _: self.usual.append(number))
      self.addCleanup(signal.signal, number, old)

  @parameterized.parameters(signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
  def test_a_signal_before_the_first_step_leads_to_a_save(self, number):
    with checkpoints.CheckpointManager(
      self.tmp, signals=[signal.SIGUSR1]
    ) as manager:
      signal.raise_signal(number)
      self.assertFalse(manager.preempted)
      self.assertTrue(manager.maybe_save(7, tree(7)))
      self.assertEqual(checkpoints.all_steps(self.tmp), [7])
    self.assertEqual((manager.preempted, self.usual), (True, []))

  def test_a_signal_after_the_last_step_takes_its_usual_effect(self):
    with checkpoints.CheckpointManager(self.tmp, every_steps=1) as manager:
      manager.maybe_save(1, tree(1))
      signal.raise_signal(signal.SIGTERM)
      self.assertEmpty(self.usual)
    self.assertEqual((manager.all_steps(), self.usual), ([1], [signal.SIGTERM]))

  @parameterized.parameters(object(), None)
  def test_a_signal_hides_no_error(self, unsavable):
    with (
      self.assertRaises(ValueError),
      checkpoints.CheckpointManager(self.tmp, every_steps=9) as manager,
    ):
      signal.raise_signal(signal.SIGTERM)
      manager.maybe_save(1, unsavable) if unsavable else int('a bug')
    self.assertEmpty(self.usual)

  @parameterized.parameters(0, 1)
  def test_two_managers_stop_at_one_step(self, before):
    managers = [
      self.enter_context(checkpoints.CheckpointManager(self.tmp / x))
      for x in 'ab'
    ]
    for step in range(9):
      for i, manager in enumerate(managers):
        if (step, i) == (3, before):
          signal.raise_signal(signal.SIGTERM)
        manager.save_if_preempted(step, {})
      if managers[1].preempted:
        break
    self.assertEqual([x.all_steps() for x in managers], [[3 + before]] * 2)

  def test_a_garbage_collected_manager_catches_no_signal(self):
    checkpoints.CheckpointManager(self.tmp, every_steps=1)
    signal.raise_signal(signal.SIGTERM)
    self.assertEqual(self.usual, [signal.SIGTERM])
    self.assertRaises(KeyboardInterrupt, signal.raise_signal, signal.SIGINT)

  @pytest.mark.filterwarnings('ignore:.*fork')
  def test_a_forked_worker_can_be_ended(self):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with checkpoints.CheckpointManager(self.tmp, every_steps=5):
      worker = multiprocessing.get_context('fork').Process(
        target=time.sleep, args=(60,)
      )
      worker.start()
      self.addCleanup(worker.kill)
      worker.terminate()
      worker.join(30)
    self.assertEqual(worker.exitcode, -signal.SIGTERM)


ENDINGS = """
  import atexit, resource, signal, sys, threading, time
  atexit.register(print, 'an earlier exit handler ran')
  import numpy as np
  from trainstate import checkpoints

  def save(name, size):
    manager = checkpoints.CheckpointManager(f'{sys.argv[1]}/{name}')
    manager.save(1, {'w': np.ones(size)})

  def outlive():
    threading.main_thread().join()
    save('late', 1000)
    checkpoints.restore(f'{sys.argv[1]}/late', {'w': np.zeros(1000)})

  signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
  resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
  threading.Thread(target=outlive).start()
  atexit.register(save, 'at_exit', 1000)
  save('too_large', 1_000_000)
"""


class ThreadsTest(support.TestCase):
  def test_saves_work_after_the_main_thread_has_ended(self):
    output = support.finish(support.start_script(ENDINGS, self.tmp), 1)
    self.assertIn('A background save failed', output)
    self.assertIn('an earlier exit handler ran', output)
    self.assertNotIn('Traceback', output)
    for name in ('late', 'at_exit'):
      self.assertEqual(checkpoints.all_steps(self.tmp / name), [1])

  def test_of_two_threads_with_one_manager_one_saves_each_step(self):
    accepted = []

    def work(manager, thread):
      for step in range(12):
        try:
          # Saving the same values twice would be no error.
          manager.save(step, tree(step + thread))
          accepted.append((step, step + thread))
        except Error as error:
          assert 'rewind' in str(error), error

    with checkpoints.CheckpointManager(self.tmp) as manager:
      threads = [
        threading.Thread(target=work, args=(manager, x)) for x in (0, 100)
      ]
      for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    self.assertCountEqual([step for step, _ in accepted], range(12))
    for step, value in accepted:
      testing.assert_states_equal(
        checkpoints.load(self.tmp, step=step), tree(value)
      )

  @parameterized.parameters(None, 1 << 16)
  def test_ctrl_c_leaves_no_lock_and_no_wrong_step(self, max_host_bytes):
    """Ctrl-C comes while `close` waits or, with a limit, while `save` does."""
    storage, go_on = failing.Failing(_storage.of(self.tmp)), threading.Event()
    real = storage.write

    def write(file, *args):
      if file.name.endswith('.unfinished'):
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        go_on.wait()
      return real(file, *args)

    storage.write, state = write, tree(1)
    manager = checkpoints.CheckpointManager(
      self.tmp, max_host_bytes=max_host_bytes
    )
    with failing.mounted(self.tmp, storage):
      with self.assertRaises(KeyboardInterrupt):
        manager.save(1, state)
        manager.close()
      state['w'][:] = -1
      go_on.set()
      if max_host_bytes:
        with self.assertSays('interrupted', error=Error):
          manager.close()
      manager.wait()
    saved(self.tmp, 2)
    self.assertEqual(manager.all_steps(), [2] if max_host_bytes else [1, 2])
    for step in manager.all_steps():
      testing.assert_states_equal(
        checkpoints.load(self.tmp, step=step), tree(step)
      )


class ProofTest(support.TestCase):
  """Nothing is deleted, skipped or called damaged without proof."""

  def edit_manifest(self, step, edit):
    file = self.tmp / f'checkpoint_{step}/manifest.json'
    content = json.loads(file.read_text())
    edit(content)
    file.write_bytes(manifest.encode(content))

  @parameterized.parameters(
    (lambda content: content['leaves'][0].update(dtype='float3'),),
    (
      lambda content: content['leaves'][0].update(
        kind='key', implementation='new'
      ),
    ),
    (lambda content: content['leaves'][0].update(shape=[1] * 40),),
    (lambda content: content.update(checksum_algorithm='new'),),
    (lambda content: content.update(version=99),),
  )
  def test_an_intact_step_of_a_newer_release_is_not_called_damaged(self, edit):
    saved(self.tmp, 1, 2)
    self.edit_manifest(2, edit)
    for use in (lambda: checkpoints.load(self.tmp), lambda: saved(self.tmp, 2)):
      with (
        self.assertNoWarnings(),
        self.assertRaisesRegex(Error, 'is intact|Upgrade'),
      ):
        use()

  def test_what_a_reader_would_refuse_is_not_saved(self):
    with checkpoints.CheckpointManager(self.tmp, keep=1) as manager:
      manager.save(1, tree(1))
      with self.assertSays('`w`', 'could not be read back', error=Error):
        manager.save(2, {'w': np.ones((1,) * 33)})
      with mock.patch.object(_storage._files, 'MAX_JSON_BYTES', 10_000):
        manager.save(2, {}, metadata={'notes': 'x' * 10_000})
        with self.assertSays('over the limit', error=Error):
          manager.wait()
    self.assertEqual([x.name for x in self.tmp.iterdir()], ['checkpoint_1'])

  @parameterized.parameters('removed', 'cut', 'flipped', 'verified')
  def test_incomplete_steps_do_not_count_towards_keep(self, how):
    options = dict(keep=2, keep_best=1, best_metric='loss')
    with checkpoints.CheckpointManager(self.tmp, **options) as manager:
      for step in (1, 2):
        manager.save(step, tree(step), metrics={'loss': -step})
      manager.wait()
      file = next(self.tmp.glob('checkpoint_2/*/chunks.*'))
      data = file.read_bytes()
      file.unlink()
      if how != 'removed':
        file.write_bytes(data[:-1] if how == 'cut' else data[:-1] + b'!')
      if how == 'verified':
        checkpoints.verify(self.tmp)
      if how == 'flipped':  # Only a read shows it.
        with self.assertWarnsRegex(UserWarning, 'DAMAGED'):
          checkpoints.restore(self.tmp, tree(0))
      manager.save(3, tree(3), metrics={'loss': 9})
      self.assertEqual(
        (manager.all_steps(), manager.best_step()), ([1, 2, 3], 1)
      )

  def test_a_save_deletes_only_what_it_replaces(self):
    mine = self.tmp / 'data-202401011200/train.csv'
    mine.parent.mkdir()
    mine.write_text('mine')
    for step in (1, 2):
      checkpoints.save(self.tmp, tree(step), overwrite=True)
    self.assertEqual((mine.read_text(), len(os.listdir(self.tmp))), ('mine', 3))
    (self.tmp / 'manifest.json').rename(self.tmp / 'PINNED')
    with self.assertSays('is pinned', error=Error):
      checkpoints.save(self.tmp, tree(3))

  @parameterized.parameters('disk', 'disk/run')
  def test_resume_raises_if_the_path_links_to_a_missing_disk(self, path):
    (self.tmp / 'disk').symlink_to(self.tmp / 'not_mounted')
    with self.assertSays('disk', error=Error):
      checkpoints.restore_or_init(self.tmp / path, lambda: tree(0))

  def test_a_looping_link_in_the_run_is_ignored(self):
    (self.tmp / 'latest').symlink_to('latest')
    saved(self.tmp, 1, 2, keep=1)
    self.assertEqual(checkpoints.restore(self.tmp, tree(0)).step, 2)

  def test_a_step_with_linked_data_does_not_count_towards_keep(self):
    saved(self.tmp, 1, 2)
    data = next(self.tmp.glob('checkpoint_2/data-*'))
    data.symlink_to(data.rename(self.tmp / 'cold'))
    saved(self.tmp, 3, keep=2)
    self.assertEqual(checkpoints.all_steps(self.tmp), [1, 2, 3])

  def test_rewinding_frees_a_full_disk(self):
    saved(self.tmp, 1, 2)
    with (
      manager_test.no_room(0),
      checkpoints.CheckpointManager(self.tmp) as manager,
    ):
      manager.rewind(1)
    self.assertEqual(os.listdir(self.tmp), ['checkpoint_1'])

  def test_rewind_raises_if_an_export_stays_in_a_deleted_step(self):
    saved(self.tmp, 1, 2)
    checkpoints.export(tree(2), self.tmp / 'checkpoint_2')
    with (
      checkpoints.CheckpointManager(self.tmp) as manager,
      self.assertSays('checkpoint_2 still holds'),
    ):
      manager.rewind(1)

  def test_a_linked_step_stays(self):
    saved(self.tmp / 'base', 5)
    (self.tmp / 'fork').mkdir()
    (self.tmp / 'fork/checkpoint_5').symlink_to(self.tmp / 'base/checkpoint_5')
    saved(self.tmp / 'fork', 6, 7, keep=1)
    with (
      checkpoints.CheckpointManager(self.tmp / 'fork') as manager,
      self.assertSays('a link', error=Error),
    ):
      manager.rewind(0)
    self.assertEqual(manager.all_steps(), [5, 7])
    testing.assert_states_equal(checkpoints.load(self.tmp / 'base'), tree(5))

  @parameterized.parameters((None, False), (3, False), (1, True))
  def test_a_step_that_is_being_copied_in_stays(self, keep, pinned):
    saved(self.tmp, 1, 2)
    file = self.tmp / 'checkpoint_1/manifest.json'
    if pinned:
      file.with_name('PINNED').touch()
    content = file.read_bytes()
    file.unlink()
    saved(self.tmp, 3, keep=keep)
    file.write_bytes(content)
    testing.assert_states_equal(checkpoints.load(self.tmp, step=1), tree(1))

  @parameterized.parameters('{"experiment": "baseline"}', '[]', 'not JSON')
  def test_a_manifest_of_the_user_is_ignored_and_never_replaced(self, text):
    for folder in (self.tmp, self.tmp / 'other'):
      folder.mkdir(exist_ok=True)
      (folder / 'manifest.json').write_text(text)
    saved(self.tmp, 1, 2, keep=1)
    self.assertEqual(checkpoints.restore(self.tmp, tree(0)).step, 2)
    with self.assertSays('did not write', error=Error):
      checkpoints.save(self.tmp / 'other', {}, overwrite=True)
    self.assertEqual((self.tmp / 'other/manifest.json').read_text(), text)

  @parameterized.parameters(38, 37, 524)
  def test_without_flock_the_newest_writer_wins(self, number):
    self.enter_context(
      mock.patch('fcntl.flock', side_effect=OSError(number, 'No'))
    )
    with checkpoints.CheckpointManager(self.tmp) as older:
      older.save(1, tree(1))
      older.wait()
      saved(self.tmp, 2)
      older.save(3, tree(3))
      with self.assertSays('taken over', error=Error):
        older.wait()
    self.assertEqual(older.all_steps(), [1, 2])

  @parameterized.parameters(3, 100)
  def test_a_reader_tries_the_next_step_if_its_step_is_pruned(self, times):
    saved(self.tmp, 0)
    steps = iter(range(1, times + 1))

    def overtake():
      for step in steps:
        return saved(self.tmp, step, keep=1)

    with before_reads(self.tmp, overtake), self.assertNoWarnings():
      if times == 3:
        testing.assert_states_equal(checkpoints.load(self.tmp), tree(3))
      else:
        with self.assertSays('Gave up', 'pruned', error=Error):
          checkpoints.restore_or_init(self.tmp, lambda: tree(0))

  @parameterized.parameters(False, True)
  def test_a_format_1_run_goes_on_and_is_pruned(self, lacks_data):
    shutil.copytree(support.DATA / 'format_1', self.tmp, dirs_exist_ok=True)
    shutil.copytree(self.tmp / 'checkpoint_7', self.tmp / 'checkpoint_8')
    if lacks_data:
      shutil.rmtree(next(self.tmp.glob('checkpoint_8/data-*')))
    saved(self.tmp, 9, keep=2)
    expected = [7, 8, 9] if lacks_data else [8, 9]
    self.assertEqual(checkpoints.all_steps(self.tmp), expected)
    saved(self.tmp, 10, keep=2)
    self.assertCountEqual(
      os.listdir(self.tmp), ['checkpoint_9', 'checkpoint_10']
    )


TRAINER = """
  import sys
  import numpy as np
  from trainstate import checkpoints

  with checkpoints.CheckpointManager(sys.argv[1], keep=1) as manager:
    for step in range(10**6):
      manager.save(step, {'w': np.full(70_000, step, np.float32)})
"""

STUCK_EVALUATOR = """
  import sys, time
  import numpy as np
  from trainstate import checkpoints
  from trainstate.checkpoints._run import _follow

  class Stuck:
    def get_state(self): ...
    def set_state(self, state):
      print('reading', flush=True)
      time.sleep(600)

  _follow.LEASE_SECONDS = 4
  target = {'w': np.zeros(70_000, 'f')}
  next(checkpoints.follow(sys.argv[1], target, iterator=Stuck()))
"""


@stores.everywhere
class FollowTest(stores.TestCase):
  def follow(self, **options):
    return checkpoints.follow(self.root, tree(0), **options)

  def test_yields_the_newest_step_and_then_each_later_one(self):
    self.assertEmpty(list(self.follow(timeout=0.1)))
    saved(self.root, 1, 2)
    steps = self.follow(timeout=0.1)
    self.assertEqual(next(steps).step, 2)
    saved(self.root, 3, 4, 5, keep=2)
    self.assertEqual(
      [(x.step, x.state['w'][0]) for x in steps], [(4, 4), (5, 5)]
    )

  def test_yields_a_damaged_step_once_it_is_saved_again(self):
    saved(self.root, 1)
    steps = self.follow(timeout=30)
    next(steps)
    saved(self.root, 2)
    self.storage.write(self.root / 'checkpoint_2/manifest.json', [b'{'])
    with mock.patch.object(
      warnings, 'warn', lambda *_, **__: saved(self.root, 2)
    ):
      self.assertEqual(next(steps).step, 2)

  def test_a_step_is_not_pruned_while_it_is_read(self):
    saved(self.root, 1)
    later = iter([2])
    with before_reads(self.root, lambda: saved(self.root, *later, keep=1)):
      self.assertEqual([x.step for x in self.follow(timeout=0)], [1, 2])
    saved(self.root, 3, keep=1)
    self.assertEqual(list(self.storage.list(self.root)), ['checkpoint_3'])

  def test_a_reader_that_cannot_write_skips_what_is_pruned(self):
    saved(self.root, 1)
    later = iter([2])
    with before_reads(
      self.root, lambda: saved(self.root, *later, keep=1)
    ) as storage:
      real = storage.write

      def write(file, *args):
        if 'lease' in file.name:
          raise PermissionError
        return real(file, *args)

      storage.write = write
      with self.assertNoWarnings():
        self.assertEqual([x.step for x in self.follow(timeout=0)], [2])

  @pytest.mark.slow
  def test_yields_intact_steps_in_order_beside_a_real_trainer(self):
    trainer = support.start_script(TRAINER, self.root, devices=1)
    self.addCleanup(trainer.communicate)
    self.addCleanup(trainer.kill)
    seen = []
    with self.assertNoWarnings():
      for restored, _ in zip(self.follow(timeout=120), range(25)):
        testing.assert_states_equal(restored.state, tree(restored.step))
        seen.append(restored.step)
    self.assertLen(seen, 25)
    self.assertEqual(seen, sorted(set(seen)))

  @pytest.mark.slow
  def test_the_lease_of_a_killed_evaluator_expires(self):
    with checkpoints.CheckpointManager(self.root, keep=1) as manager:
      manager.save(1, tree(1), iterator=support.Position(0))
      manager.wait()
      evaluator = support.start_script(STUCK_EVALUATOR, self.root, devices=1)
      self.addCleanup(evaluator.kill)
      self.assertIn('reading\n', evaluator.stdout)
      for step, left in ((2, [1, 2]), (3, [3])):
        time.sleep(5.5)  # Longer than the lease, unless it is renewed.
        manager.save(step, tree(step))
        self.assertEqual(manager.all_steps(), left)
        evaluator.kill()
    evaluator.communicate()
    self.assertEqual(list(self.storage.list(self.root)), ['checkpoint_3'])
