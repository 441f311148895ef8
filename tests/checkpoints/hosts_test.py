"""Several hosts, as real processes: what they do when they do not agree."""

import os
import pathlib
import signal
import time
from unittest import mock
import warnings

from absl.testing import parameterized
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

from tests import hosts
from tests import support
from trainstate import checkpoints
from trainstate import partitioning
from trainstate.checkpoints._save import _write


def tree(value):
  return {'w': hosts.sharded(value)}


def two_saves(index, folder, second):
  with checkpoints.CheckpointManager(folder, keep=1) as manager:
    manager.save(1, tree(1))
    globals()[second](index, manager)


def another_step(index, manager):
  manager.save(2 + index, tree(2))


def another_call(index, manager):
  manager.rewind(0) if index else manager.save(2, tree(2))


def a_bad_step(index, manager):
  manager.save([2, None][index], tree(2))


def a_donated_array(index, manager):
  state = tree(2)
  if index:
    state['w'].delete()
  manager.save(2, state)


def another_tree(index, manager):
  manager.save(2, {**tree(2), 'mine': np.full(2, index)})


def another_selection(index, manager):
  manager.save(2, {**tree(2), 'more': 1}, select=['w', '.*'][index])


def other_iterators(index, manager):
  manager.save(2, tree(2), iterator={f'name{index}': Position(0)})


def ctrl_c_on_the_first(index, manager):
  manager.save(2, tree(2), iterator=Position(0, interrupts=index == 0))


def ctrl_c_on_the_second(index, manager):
  manager.save(2, tree(2), iterator=Position(0, interrupts=index == 1))


def data_that_does_not_arrive(index, manager):
  manager.wait()
  with (
    mock.patch.object(_write, 'VISIBLE_SECONDS', 0.2),
    mock.patch.object(
      os, 'replace', os.replace if index == 0 else lambda *_: None
    ),
  ):
    manager.save(2, tree(2))
    manager.wait()


class Position:
  def __init__(self, value, interrupts=False):
    self.value, self._interrupts = value, interrupts

  def get_state(self):
    if self._interrupts:
      raise KeyboardInterrupt
    return self.value

  def set_state(self, value):
    self.value = value


def separate_disks(index, folder):
  os.makedirs(f'{folder}/disk{index}', exist_ok=True)
  with mock.patch.object(_write, 'VISIBLE_SECONDS', 0.2):
    checkpoints.save(f'{folder}/disk{index}/step', tree(1))


def through_own_mount(index, folder):
  run = f'{folder}/mount{index}/run'
  with checkpoints.CheckpointManager(run) as manager:
    manager.save(1, tree(1), iterator={'a': Position(index), 'b': Position(7)})
    positions = {'a': Position(None), 'b': Position(None)}
    state = manager.restore(tree(0), iterator=positions).state
  assert hosts.holds(state['w'], hosts.numbers(1, (12, 12)))
  return [x.value for x in positions.values()]


def keys_in_own_order(index, folder):
  state = {
    name: hosts.sharded(ord(name), (), (256, 256))
    for name in ['ab', 'ba'][index]
  }
  checkpoints.save(folder, state)
  restored = checkpoints.restore(folder, state).state
  return all(
    hosts.holds(x, hosts.numbers(ord(name), x.shape))
    for name, x in restored.items()
  )


def iterator_on_the_first(index, folder):
  with checkpoints.CheckpointManager(folder) as manager:
    manager.save(1, tree(1), iterator=None if index else Position(5))
    manager.restore(tree(0), iterator=(position := Position(None)))
  return position.value


def restore_own(index, paths):
  state = checkpoints.restore(paths[index], tree(0)).state
  return hosts.holds(state['w'], hosts.numbers(1, (12, 12)))


def resume_own(index, paths):
  partitioner = partitioning.PjitPartitioner(1)
  return checkpoints.restore_or_init(
    paths[index],
    lambda: {'w': jax.numpy.zeros((12, 12))},
    partitioner=partitioner,
  ).restored


def resume_with_a_bug(index, folder):
  def make_state():
    return {'w': jax.numpy.zeros((12, 12 // index))}

  checkpoints.restore_or_init(
    folder, make_state, partitioner=partitioning.PjitPartitioner(1)
  )


def restore_alone(index, folder):
  return index == 0 or float(
    checkpoints.restore(folder, {'w': np.zeros((12, 12), 'f')}).state['w'][0, 0]
  )


def save_steps(index, folder):
  with checkpoints.CheckpointManager(folder) as manager:
    for step in (1, 2):
      manager.save(step, tree(step))


def latest_intact(index, folder):
  with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter('always')
    step = checkpoints.CheckpointManager(folder).restore(tree(0)).step
  return step, sum('DAMAGED' in str(x.message) for x in seen)


def one_bit_differs(index, folder):
  data = hosts.numbers(0, (12, 12))
  data.view(np.uint32)[5, 5] ^= index
  sharding = hosts.sharded(0, ()).sharding
  shards = [jax.device_put(data, x) for x in sharding.addressable_devices]
  w = jax.make_array_from_single_device_arrays(data.shape, sharding, shards)
  with checkpoints.CheckpointManager(
    folder, keep=1, check_replicas=True
  ) as manager:
    manager.save(1, {'w': hosts.sharded(1, ())})
    manager.save(2, {'w': w})


def by_the_clock(index, folder):
  """Saves by time, with a far shorter interval on the second host."""
  saved = []
  with checkpoints.CheckpointManager(
    folder, every_seconds=[0.2, 1e-6][index]
  ) as manager:
    for step in range(7, 70_000, 7):
      if manager.maybe_save(step, tree(step)):
        saved.append(step)
      time.sleep([0.002, 0.005][index])
      if len(saved) == 3:
        return saved


class Signalling(Position):
  """Sends a signal from inside a save or a restore."""

  def __init__(self, send):
    self._send = send

  def get_state(self):
    self._send('save')
    return 0

  def set_state(self, value):
    self._send('restore')


def preempted(index, folder, phase, victim, number):
  def send(now):
    nonlocal phase
    if now == phase and index == victim:
      phase = None
      os.kill(os.getpid(), number)

  send('before the manager')
  options = dict(every_steps=100, signals=[signal.SIGUSR1])
  with checkpoints.CheckpointManager(folder, **options) as manager:
    manager.save(1, tree(1), iterator=Position(0))
    manager.restore(tree(0), iterator=Signalling(send))
    send('before the loop')
    for step in range(10, 100_000, 10):
      if manager.maybe_save(step, tree(step), iterator=Signalling(send)):
        send('background')
      if manager.preempted:
        return step
      if step == 50:
        send('step')
      time.sleep(0.01)


class HostsTest(support.TestCase):
  @classmethod
  def setUpClass(cls):
    super().setUpClass()
    cls.job = cls.enter_context(hosts.Job(2))

  def assertAllSay(self, results, *parts):
    for result in results:
      self.assertIsInstance(result, hosts.Raised)
      self.assertRegex(f'{result.kind}: {result.message}', '|'.join(parts))

  @parameterized.parameters(
    ('another_step', 'Process 0 is at .* step 2, and process 1 at .* step 3'),
    ('another_call', 'process 1 at `rewind` to step 0'),
    ('a_bad_step', 'A step is an integer'),
    ('a_donated_array', '`w` was donated'),
    ('another_tree', '`mine` differs between processes 0 and 1'),
    ('another_selection', '`more` differs'),
    ('other_iterators', '`iterator` differs'),
    ('ctrl_c_on_the_first', 'KeyboardInterrupt'),
    ('ctrl_c_on_the_second', 'KeyboardInterrupt'),
    ('data_that_does_not_arrive', 'Not all of the files'),
  )
  def test_a_save_fails_on_all_and_prunes_nothing(self, second, message):
    self.assertAllSay(self.job.run(two_saves, self.tmp, second), message)
    self.assertEqual(checkpoints.all_steps(self.tmp), [1])
    self.assertEqual(self.job.call(restore_own, [self.tmp] * 2), [True, True])

  def test_save_raises_if_the_hosts_do_not_share_the_folder(self):
    results = self.job.run(separate_disks, self.tmp)
    self.assertAllSay(results, 'not the folder in which process 0')
    self.assertEmpty(list(self.tmp.glob('*/*')))

  def test_hosts_may_reach_one_folder_by_different_paths(self):
    (self.tmp / 'mount0').mkdir()
    (self.tmp / 'mount1').symlink_to('mount0')
    self.assertEqual(
      self.job.call(through_own_mount, self.tmp), [[0, 7], [1, 7]]
    )

  @parameterized.parameters(
    (checkpoints.save, False),
    (lambda path, state: safetensors.numpy.save_file(state, path), True),
    (lambda path, state: ocp.PyTreeCheckpointer().save(path, state), True),
  )
  def test_restore_raises_if_hosts_open_different_checkpoints(
    self, save, twins_pass
  ):
    paths = {name: self.tmp / name for name in ('a', 'twin', 'b')}
    for name, path in paths.items():
      save(path, {'w': hosts.numbers(1 + (name == 'b'), (12, 12))})
    results = self.job.run(restore_own, [paths['a'], paths['b']])
    self.assertAllSay(results, 'have opened different checkpoints')
    if twins_pass:  # As when each host has downloaded the weights.
      results = self.job.call(restore_own, [paths['a'], paths['twin']])
      self.assertEqual(results, [True, True])

  @parameterized.parameters(0, 1)
  def test_no_host_starts_afresh_if_another_sees_a_run(self, blind):
    self.job.call(save_steps, self.tmp / 'run')
    paths = [self.tmp / ('none' if i == blind else 'run') for i in (0, 1)]
    self.assertAllSay(self.job.run(resume_own, paths), 'Error')
    self.assertEqual(
      self.job.call(resume_own, [self.tmp / 'none'] * 2), [False] * 2
    )

  def test_the_order_of_keys_does_not_matter(self):
    self.assertEqual(self.job.call(keys_in_own_order, self.tmp), [True, True])

  def test_a_bug_in_one_hosts_make_state_ends_all(self):
    self.assertAllSay(
      self.job.run(resume_with_a_bug, self.tmp), 'ZeroDivisionError'
    )

  def test_one_host_may_hold_the_iterator(self):
    self.assertEqual(self.job.call(iterator_on_the_first, self.tmp), [5, 5])

  def test_a_host_may_restore_by_itself(self):
    self.job.call(save_steps, self.tmp)
    self.assertEqual(self.job.call(restore_alone, self.tmp), [True, 2])

  def test_all_fall_back_if_one_finds_damage(self):
    self.job.call(save_steps, self.tmp)
    next(pathlib.Path(self.tmp).glob('checkpoint_2/*/chunks.1.0')).unlink()
    self.assertEqual(self.job.call(latest_intact, self.tmp), [[1, 1], [1, 1]])

  def test_replicas_that_differ_stop_the_commit(self):
    results = self.job.run(one_bit_differs, self.tmp)
    self.assertAllSay(results, 'replicas of `w` differ.* of process 1')
    self.assertEqual(checkpoints.all_steps(self.tmp), [1])

  def test_timed_saves_follow_the_clock_of_the_first_host(self):
    first, second = self.job.call(by_the_clock, self.tmp)
    self.assertEqual(first, second)
    self.assertEqual(checkpoints.all_steps(self.tmp), first)

  @pytest.mark.slow
  def test_hosts_save_one_step_after_a_signal_at_any_phase(self):
    # The first is one that `jax.distributed` catches, and the next one that
    # comes between two managers.
    cases = [('before the manager', i, signal.SIGTERM) for i in (1, 0)] + [
      (phase, victim, number)
      for phase in ('restore', 'before the loop', 'step', 'save', 'background')
      for victim, number in (
        (0, signal.SIGTERM),
        (1, signal.SIGTERM),
        (1, signal.SIGINT),
        (0, signal.SIGUSR1),
      )
    ]
    with hosts.Job(2) as job:
      for i, case in enumerate(cases):
        first, second = job.call(preempted, self.tmp / str(i), *case)
        self.assertEqual(first, second, case)
        self.assertEqual(checkpoints.load(self.tmp / str(i))['w'][0, 0], first)
