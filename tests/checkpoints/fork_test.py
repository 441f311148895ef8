"""Managers in forked children and in the workers of `multiprocessing`."""

import contextlib
import os
import signal

from absl.testing import parameterized
import pytest

from tests import hosts
from tests import stores
from tests import support
from trainstate import checkpoints

# The children are forked from a new interpreter, which has no threads of tests.
INHERITED = """
import atexit, os, signal, sys, threading, warnings
import jax
import numpy as np

# XLA's own teardown hangs or crashes in a forked child. So the child ends after
# our exit handlers have run, and before those of JAX.
passed = []
atexit.register(lambda: passed and os._exit(0))

from trainstate import checkpoints
from trainstate.checkpoints._save import _write

warnings.simplefilter('ignore')
go, commit = threading.Event(), _write.commit
tree = {'w': np.ones(1 << 17)}  # In a bucket, the parent uses TensorStore.

def child(manager):
  signal.alarm(60)
  assert manager.all_steps() == [1] and manager.best_step() is None
  assert manager.last_healthy_step() == 1
  assert manager.restore(tree).step == manager.latest_step() == 1
  manager.wait()
  for write in (
    lambda: manager.save(3, tree),
    lambda: manager.maybe_save(3, tree),
    lambda: manager.save_if_preempted(3, tree),
    lambda: manager.rewind(0),
    lambda: manager.roll_back(tree),
    manager.claim,
  ):
    try:
      write()
    except checkpoints.CheckpointError as error:
      assert 'forked' in str(error), error
    else:
      sys.exit('The child wrote.')
  passed.append(True)
  sys.exit(0)  # This closes the manager, and runs the exit handlers.

with checkpoints.CheckpointManager(sys.argv[1], every_steps=1) as manager:
  manager.save(1, tree)
  manager.wait()
  _write.commit = lambda *args: go.wait() and commit(*args)
  manager.save(2, tree)
  threading.Thread(target=manager.wait).start()  # It holds the manager's lock.
  if not (pid := os.fork()):
    child(manager)
  status = os.waitpid(pid, 0)[1]
  go.set()
  assert status == 0, status
  manager.save(3, tree)
assert manager.all_steps() == [1, 2, 3]
"""

WORKERS = """
import multiprocessing, resource, sys
import numpy as np
from trainstate import checkpoints

def work(folder, room):
  resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
  checkpoints.CheckpointManager(folder).save(1, {'w': np.ones(1 << 18)})

if __name__ == '__main__':
  for room, status, steps in (1 << 20, 1, []), (1 << 30, 0, [1]):
    folder = f'{sys.argv[1]}/{room}'
    context = multiprocessing.get_context(sys.argv[2])
    worker = context.Process(target=work, args=(folder, room))
    worker.start()
    worker.join()
    assert worker.exitcode == status, worker.exitcode
    assert checkpoints.CheckpointManager(folder).all_steps() == steps
"""


def fork_during_a_save(index, folder):
  """Returns the exit status of a child that uses the manager, and the steps."""
  tree = {'w': hosts.sharded(1)}
  with checkpoints.CheckpointManager(folder, every_steps=1) as manager:
    manager.maybe_save(1, tree)
    if not (pid := os.fork()):
      signal.alarm(60)
      refused = []
      with contextlib.suppress(BaseException):
        for call in lambda: manager.save(2, tree), lambda: manager.restore({}):
          try:
            call()
          except checkpoints.CheckpointError as error:
            refused.append('forked' in str(error))
        manager.close()
        os._exit(0 if refused == [True, True] else 1)
      os._exit(2)
    status = os.waitpid(pid, 0)[1]
    manager.maybe_save(3, tree)
  return [status, manager.all_steps()]


@stores.everywhere(slow=True)
class InheritedManagerTest(stores.TestCase):
  def test_a_child_reads_with_an_inherited_manager_and_never_writes(self):
    support.finish(support.start_script(INHERITED, self.root))


class ForkTest(support.TestCase):
  @pytest.mark.slow
  def test_a_child_of_one_of_several_hosts_does_not_wait_for_the_others(self):
    with hosts.Job(2) as job:
      self.assertEqual(
        job.call(fork_during_a_save, self.tmp), [[0, [1, 3]]] * 2
      )

  @parameterized.parameters('fork', 'forkserver', 'spawn')
  @pytest.mark.slow
  def test_a_worker_fails_if_its_pending_save_does(self, method):
    (script := self.tmp / 'workers.py').write_text(WORKERS)
    support.finish(support.start(script, self.tmp, method))


class InterruptTest(support.TestCase):
  @pytest.fixture(autouse=True)
  def capture(self, capsys):
    self.capsys = capsys

  def test_the_first_ctrl_c_says_what_it_waits_for(self):
    with checkpoints.CheckpointManager(self.tmp, every_steps=5) as manager:
      signal.raise_signal(signal.SIGINT)
      self.assertRegex(
        self.capsys.readouterr().err, 'Waiting for.*Ctrl-C again'
      )
      self.assertTrue(manager.maybe_save(1, {}))
