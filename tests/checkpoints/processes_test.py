"""Crashes, exits and several hosts, with real processes."""

import random
import time

import jax
import numpy as np
import pytest

from tests import support
from trainstate import checkpoints
from trainstate import testing

SAVE_FOREVER = """
  import sys
  import numpy as np
  from trainstate import checkpoints

  manager = checkpoints.CheckpointManager(sys.argv[1], keep=2)
  step = manager.latest_step() or 0
  while True:
    step += 1
    manager.save(step, {str(i): np.full(100_000, step) for i in range(4)})
    manager.wait()
    print('saved', step, flush=True)
"""

END_WITH_A_SAVE_PENDING = """
  import resource, signal, sys
  import numpy as np
  from trainstate import checkpoints

  if sys.argv[2] == 'full':
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
  checkpoints.CheckpointManager(sys.argv[1]).save(1, {'w': np.ones(5_000_000)})
"""

TWO_HOSTS = """
  import os, signal, sys, time
  import jax

  folder, address, index = sys.argv[1], sys.argv[2], int(sys.argv[3])
  jax.distributed.initialize(
    address, 2, index, cluster_detection_method='deactivate',
    coordinator_bind_address=address, heartbeat_timeout_seconds=10)

  from tests import support
  from tests.checkpoints import processes_test
  from trainstate import checkpoints, partitioning, testing

  partitioner = partitioning.PjitPartitioner(4)
  state = partitioner.init(processes_test.make_state)
  axes = partitioner.get_mesh_axes(state)
  step = partitioner.partition(support.stepped, (axes,), axes)
  state = step(state)
  manager = checkpoints.CheckpointManager(folder, keep=1)
  try:
    checkpoints.save(folder + '_other', {'mine': index})
  except checkpoints.CheckpointError as error:
    print(error)
  manager.save(1, state)

  target = partitioner.abstract_init(processes_test.make_state)
  manager.wait()
  before = support.bytes_read()
  restored = manager.restore(target).state
  total = sum(x.nbytes for x in jax.tree.leaves(state))
  share = (support.bytes_read() - before) / total
  assert share < 0.6, share

  def local(t):
    return [s.data for x in jax.tree.leaves(t) for s in x.addressable_shards]

  testing.assert_states_equal(local(restored), local(state))
  print('restored', flush=True)

  manager.save(2, step(state))
  if index == 1:
    os.kill(os.getpid(), signal.SIGKILL)
  manager.wait()
"""


def make_state():
  return support.make_state(
    specs={'big': ((1024, 1024), ('embed', 'mlp')), **support.SPECS}
  )


class ProcessesTest(support.TestCase):
  @pytest.mark.slow
  def test_acknowledged_steps_survive_a_kill_at_any_moment(self):
    rng = random.Random(0)
    for _ in range(6):
      process = support.start_script(SAVE_FOREVER, self.tmp, devices=1)
      self.addCleanup(process.kill)
      lines = [process.stdout.readline() for _ in range(3)]
      time.sleep(rng.uniform(0, 0.05))
      process.kill()
      lines += process.stdout.readlines()
      process.wait()
      steps = checkpoints.all_steps(self.tmp)
      self.assertGreaterEqual(steps[-1], int(lines[-1].split()[-1]))
      for step in steps:
        for value in checkpoints.load(self.tmp, step=step).values():
          np.testing.assert_array_equal(value, step)
    with checkpoints.CheckpointManager(self.tmp, keep=1) as manager:
      manager.save(10**6, {})
    self.assertEqual(
      [x.name for x in self.tmp.iterdir()], ['checkpoint_1000000']
    )

  def test_a_pending_save_finishes_or_fails_the_script(self):
    roomy, full = (
      support.start_script(END_WITH_A_SAVE_PENDING, self.tmp / x, x)
      for x in ('roomy', 'full')
    )
    support.finish(roomy)
    self.assertTrue(checkpoints.load(self.tmp / 'roomy')['w'].all())
    self.assertIn('A background save failed', support.finish(full, 1))
    self.assertEmpty(checkpoints.all_steps(self.tmp / 'full'))

  @pytest.mark.slow
  def test_two_hosts_keep_their_last_step_if_one_is_killed(self):
    address, run = support.free_address(), self.tmp / 'run'
    first, second = (
      support.start_script(TWO_HOSTS, run, address, i, devices=2)
      for i in (0, 1)
    )
    self.addCleanup(first.communicate)
    self.addCleanup(first.kill)
    output = support.finish(second, -9)
    self.assertIn('`mine` differs between processes', output)
    self.assertIn('restored', output)
    time.sleep(1)
    self.assertEqual(checkpoints.all_steps(run), [1])
    expected = support.stepped(make_state())
    restored = checkpoints.restore(run, jax.eval_shape(make_state), step=1)
    testing.assert_states_equal(restored.state, expected, atol=1e-6)
