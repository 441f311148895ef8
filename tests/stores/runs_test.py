"""Runs in buckets whose servers fail, and whose writers are killed."""

import itertools
import json
import random
import time

from absl.testing import parameterized
from etils import epath
import numpy as np
import pytest

from tests import hosts
from tests import stores
from tests import support
from tests.checkpoints import processes_test
from tests.experiment import train_test
from trainstate import checkpoints
from trainstate import testing
from trainstate.checkpoints._t5x import _events

Error = checkpoints.CheckpointError


def tree(step):
  return {'w': np.full(100_000, step, np.float32)}


def train(run, *steps):
  with checkpoints.CheckpointManager(run, keep=1) as manager:
    for step in steps:
      manager.save(step, tree(step))


CALLS = {
  'all_steps': checkpoints.all_steps,
  'latest_step': checkpoints.latest_step,
  'inspect': checkpoints.inspect,
  'load': checkpoints.load,
  'restore_or_init': lambda path: checkpoints.restore_or_init(path, tree, 0),
  'follow': lambda path: list(checkpoints.follow(path, tree(0), timeout=0.1)),
  'verify': checkpoints.verify,
  'save': lambda path: checkpoints.save(path, tree(0)),
  'export': lambda path: checkpoints.export(tree(0), path),
  'manager.all_steps': lambda x: checkpoints.CheckpointManager(x).all_steps(),
  'manager.save': lambda path: train(path, 1),
  'log.read': lambda path: checkpoints.PytreeLog(path).read(),
  'log.append': lambda path: checkpoints.PytreeLog(path).append(1, {}),
}


@stores.on_buckets
class FaultsTest(stores.TestCase):
  def assertHoldsOnly(self, run, step):
    result = checkpoints.restore_or_init(run, tree, 0)
    testing.assert_states_equal(result.state, tree(step))
    self.assertEqual(self.names(run), [f'checkpoint_{step}'])
    self.assertLen(self.names(run / f'checkpoint_{step}'), 2)

  @parameterized.parameters(*CALLS)
  def test_each_call_raises_if_the_bucket_is_missing(self, call):
    bucket = f'{stores.SCHEMES[self.store]}://misspelt'
    with self.assertSays(f'The bucket {bucket} does not exist', error=Error):
      CALLS[call](f'{bucket}/run')

  @parameterized.parameters(*CALLS)
  def test_each_call_raises_if_access_is_denied(self, call):
    with (
      stores.requests(dict(match='', do=403, times=-1)),
      self.assertSays('was denied', 'HTTP 403', error=Error),
    ):
      CALLS[call](self.root)

  @parameterized.parameters('drop_reply', 'drop_request', 503)
  def test_save_succeeds_if_the_manifest_upload_fails_once(self, fault):
    train(self.root, 1)
    rule = dict(match=r'^(PUT|POST) .*/manifest\.json', do=fault)
    with stores.requests(rule) as rows:
      train(self.root, 2)
    self.assertIn(fault, [row['fault'] for row in rows])
    self.assertHoldsOnly(self.root, 2)

  @parameterized.parameters(429, 503, 'drop_reply', 'drop_request')
  @pytest.mark.slow
  def test_save_succeeds_if_every_request_fails_once(self, fault):
    train(self.root, 1)
    rules = [dict(match='', do=fault, skip=n) for n in range(300)]
    with stores.requests(*rules) as rows:
      train(self.root, 2)
      self.assertHoldsOnly(self.root, 2)
    self.assertGreaterEqual(sum(bool(x['fault']) for x in rows), len(rows) // 2)

  def test_save_succeeds_with_one_write_a_second_to_an_object(self):
    self.only_on('gcs')
    with stores.requests(per_object=1) as rows:
      train(self.root, 1, 2, 3)
    self.assertHoldsOnly(self.root, 3)
    # No data file is written twice, so none of them is throttled.
    slowed = [row['line'] for row in rows if row['fault']]
    self.assertEmpty([x for x in slowed if '.unfinished' not in x])

  def test_a_reader_needs_no_right_to_write(self):
    train(self.root, 1)
    with stores.requests(dict(match='^(PUT|POST|DELETE)', do=403, times=-1)):
      self.assertHoldsOnly(self.root, 1)
      followed = checkpoints.follow(self.root, tree(0), timeout=0.1)
      self.assertEqual([x.step for x in followed], [1])


def save_on_hosts(index, run, *steps):
  with checkpoints.CheckpointManager(run, keep=1) as manager:
    for step in steps:
      manager.save(step, {'w': hosts.sharded(step, shape=(512, 512))})


def restore_on_hosts(index, run):
  target = {'w': hosts.sharded(0, (None, 'x'), (512, 512))}
  result = checkpoints.CheckpointManager(run).restore(target)
  expected = hosts.numbers(result.step, (512, 512))
  return [result.step, hosts.holds(result.state['w'], expected)]


@stores.on_buckets(slow=True)
class ProcessesTest(stores.TestCase):
  def test_acknowledged_steps_survive_a_kill_at_any_moment(self):
    rng = random.Random(0)
    for _ in range(3):
      process = support.start_script(
        processes_test.SAVE_FOREVER, self.root, devices=1
      )
      self.addCleanup(process.kill)
      lines = (line for line in process.stdout if line.startswith('saved'))
      saved = list(itertools.islice(lines, 3))
      time.sleep(rng.uniform(0, 0.2))
      process.kill()
      saved += lines
      process.communicate()
      steps = checkpoints.all_steps(self.root)
      self.assertGreaterEqual(steps[-1], int(saved[-1].split()[-1]))
      for step in steps:
        for value in checkpoints.load(self.root, step=step).values():
          np.testing.assert_array_equal(value, step)
    train(self.root, 10**6)
    self.assertEqual(checkpoints.all_steps(self.root), [10**6])

  def test_a_pending_save_finishes_at_exit(self):
    script = processes_test.END_WITH_A_SAVE_PENDING
    support.finish(support.start_script(script, self.root, 'roomy', devices=1))
    self.assertTrue(checkpoints.load(self.root)['w'].all())

  def test_two_hosts_keep_their_last_step_if_one_fails_or_dies(self):
    with hosts.Job(2) as job:
      job.call(save_on_hosts, self.root, 1, 2)
      self.assertEqual(job.call(restore_on_hosts, self.root), [[2, True]] * 2)
      # One host's data is refused, and both hear of it.
      data = dict(match='^(PUT|POST) .*/data-[0-9a-f]+/', do=403, times=-1)
      with stores.requests({**data, 'skip': 1}):
        for result in job.run(save_on_hosts, self.root, 3):
          self.assertIn('was denied', result.message)
      self.assertEqual(job.call(restore_on_hosts, self.root), [[2, True]] * 2)
      job.call(save_on_hosts, self.root, 3)
      # The second host dies while its data is on the way.
      with stores.requests({**data, 'do': 503}):
        job.start(save_on_hosts, self.root, 4)
        support.wait_for(
          lambda: self.exists(self.root / 'checkpoint_4'), job.processes[1]
        )
        job.processes[1].kill()
        job.processes[1].wait()
      time.sleep(2)
    self.assertEqual(checkpoints.all_steps(self.root), [3])
    loaded = checkpoints.load(self.root, step=3)['w']
    np.testing.assert_array_equal(loaded, hosts.numbers(3, (512, 512)))


def logged(workdir):
  content = stores.read(epath.Path(workdir) / 'metrics.jsonl') or b''
  return [json.loads(line) for line in content.splitlines()]


@stores.on_buckets(slow=True)
class TrainTest(stores.TestCase):
  def test_a_killed_run_resumes_with_all_its_records(self):
    def start(steps):
      process = support.start(
        *['-m', 'trainstate', 'train', '--workdir', self.root],
        *[*train_test.SMALL, '--cpu_devices=1', f'--steps={steps}'],
        *['--gin.SAVE_EVERY=4', '--gin.LOG_EVERY=2'],
        *['--gin.STATISTICS=True', '--gin.TENSORBOARD=True'],
        JAX_COMPILATION_CACHE_DIR=f'{self.tmp}/compiled',
        cwd=self.tmp,
      )
      self.addCleanup(process.communicate)
      self.addCleanup(process.kill)
      return process

    process = start(10_000)
    manifest = self.root / 'checkpoints/checkpoint_4/manifest.json'
    support.wait_for(
      lambda: time.sleep(0.1) or self.storage.is_file(manifest), process
    )
    process.kill()
    process.wait()
    first = checkpoints.latest_step(self.root)
    last = first + 4
    self.assertIn(f'Resuming from step {first}', support.finish(start(last)))

    steps, rows = [1, *range(2, last + 1, 2)], logged(self.root)
    self.assertEqual([row['step'] for row in rows], steps)
    statistics = checkpoints.PytreeLog(self.root / 'statistics.log').read()
    self.assertEqual([step for step, _ in statistics], steps)
    losses = _events.scalars(self.root, 'tensorboard/loss')
    self.assertAlmostEqual(losses[last], rows[-1]['loss'], places=5)
    self.assertIn(b'SAVE_EVERY = 4', stores.read(self.root / 'config.gin'))
    self.assertEqual(support.run_cli('verify', self.root)[0], 0)
    self.assertEqual([x.name for x in self.tmp.iterdir()], ['compiled'])
