"""Tests through the real gcsfuse, which `mount_test.py` runs.

Each mount of the fake bucket stands for a machine: it has its own locks and its
own caches.
"""

import contextlib
import fcntl
import functools
import itertools
import os
import pathlib
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time
from unittest import mock

from absl.testing import absltest
from absl.testing import parameterized
import numpy as np

from tests import stores
from tests import support
from trainstate import checkpoints
from trainstate import testing

#: The exit status on a machine where FUSE cannot mount.
CANNOT_MOUNT = 77

OPTIONS = (
  '--foreground',
  '--anonymous-access',
  # Else it asks for the bucket's layout by gRPC, which the fake does not speak.
  '--enable-hns=false',
  # Else it asks a metadata server for the type of the machine.
  '--disable-autoconfig',
)
# Large machines get the first two by default. The others are more stale still.
ENDLESS_CACHES = (
  '--implicit-dirs',
  '--metadata-cache-ttl-secs=-1',
  '--metadata-cache-negative-ttl-secs=-1',
  '--kernel-list-cache-ttl-secs=-1',
)
CACHES = (('default', ()), ('endless', ENDLESS_CACHES))

Error = checkpoints.CheckpointError


class MountError(Exception):
  pass


def check_isolation():
  if [name for _, name in socket.if_nameindex()] != ['lo']:
    sys.exit('This needs a network of its own. Run mount_test.py.')


@contextlib.contextmanager
def mounted(*options):
  """Yields a new folder in which the fake bucket is mounted."""
  check_isolation()
  stores.fresh_root('gcs')  # It starts the fake.
  url = f'{os.environ["STORAGE_EMULATOR_HOST"]}/storage/v1/'
  with contextlib.ExitStack() as stack:
    log = stack.enter_context(tempfile.TemporaryFile('w+'))
    folder = tempfile.mkdtemp()
    stack.callback(os.rmdir, folder)
    unmount = ['umount', '--lazy', '--no-canonicalize', folder]
    stack.callback(subprocess.run, unmount, capture_output=True, timeout=20)
    gcsfuse = [os.environ['GCSFUSE'], *OPTIONS, f'--custom-endpoint={url}']
    child = subprocess.Popen(
      [
        'setpriv',
        '--pdeathsig=KILL',
        *gcsfuse,
        *options,
        stores.BUCKET,
        folder,
      ],
      stdout=log,
      stderr=log,
    )
    stack.callback(child.wait)
    stack.callback(child.kill)
    deadline = time.monotonic() + 60
    while not os.path.ismount(folder):
      if child.poll() is not None or time.monotonic() > deadline:
        log.seek(0)
        raise MountError(log.read()[-1000:])
      time.sleep(0.05)
    yield pathlib.Path(folder)


def tree(value):
  return {'big': np.full(100_000, value, np.float32), 'small': np.int32(value)}


def train(run, *steps, keep=None, offset=0):
  with checkpoints.CheckpointManager(run, keep=keep) as manager:
    for step in steps:
      manager.save(step, tree(step + offset))


class TestCase(support.TestCase):
  def machines(self, options=()):
    """Returns a new run's paths in two new mounts, and its URL."""
    url = stores.fresh_root('gcs') / 'project/run'
    return [
      self.enter_context(mounted(*options)).joinpath(*url.parts[-3:])
      for _ in range(2)
    ] + [url]

  def assertResumes(self, run, step, value):
    found = checkpoints.restore_or_init(run, tree, -1)
    self.assertEqual(found.step, step)
    testing.assert_states_equal(found.state, tree(value))

  def assertHoldsOnly(self, url, *steps):
    """Asserts that the bucket has these steps, and nothing left over."""
    names = [f'checkpoint_{step}' for step in steps]
    self.assertCountEqual(stores.names(url), names)
    for name in names:
      self.assertLen(stores.names(url / name), 2)
    statuses = [verdict.status for verdict in checkpoints.verify(url)]
    self.assertEqual(statuses, ['intact'] * len(steps))


class LifeTest(TestCase):
  @parameterized.named_parameters(*CACHES)
  def test_a_run_saves_prunes_rewinds_is_followed_and_resumes(self, options):
    here, there, url = self.machines(options)
    with self.assertNoWarnings():
      self.assertFalse(checkpoints.restore_or_init(here, tree, 0).restored)
      train(here, 1, 2, 3, 4, keep=3)
      self.assertHoldsOnly(url, 2, 3, 4)
      # The job moves to another machine, which goes back to step 2.
      self.assertResumes(there, 4, 4)
      followed = checkpoints.follow(there, tree(0), timeout=30)
      self.assertEqual(next(followed).step, 4)
      with checkpoints.CheckpointManager(there, keep=3) as manager:
        manager.rewind(2)
        self.assertEqual(checkpoints.all_steps(url), [2])
        for step in (3, 5):
          manager.save(step, tree(10 * step))
      testing.assert_states_equal(next(followed).state, tree(50))
      # It moves back to the first machine, whose cache has the old steps.
      self.assertResumes(here, 5, 50)
      train(here, 6, keep=3)
      self.assertHoldsOnly(url, 3, 5, 6)
      testing.assert_states_equal(checkpoints.load(here, step=3), tree(30))
      self.assertResumes(here, 6, 6)
      train(here, 7, keep=1)
      self.assertHoldsOnly(url, 7)

  def test_a_job_resumes_on_a_machine_that_has_cached_an_older_run(self):
    here, there, _ = self.machines(ENDLESS_CACHES)
    for _ in range(2):  # At first the folder is missing, and then empty.
      self.assertFalse(checkpoints.restore_or_init(here, tree, 0).restored)
      there.mkdir(parents=True, exist_ok=True)
    train(there, 1)
    self.assertResumes(here, 1, 1)
    train(there, 2)
    self.assertResumes(here, 2, 2)
    train(there, 3, keep=1)
    self.assertResumes(here, 3, 3)

  def test_a_follower_sees_the_steps_of_another_machine(self):
    here, there, _ = self.machines(ENDLESS_CACHES)
    followed = checkpoints.follow(there, tree(0), timeout=30)
    with checkpoints.CheckpointManager(here, keep=1) as manager:
      for step in (1, 2, 3):
        manager.save(step, tree(step))
        manager.wait()
        testing.assert_states_equal(next(followed).state, tree(step))

  def test_a_run_from_the_url_goes_on_through_a_default_mount(self):
    here, there, url = self.machines()
    train(url, 1, 2)
    self.assertResumes(here, 2, 2)
    train(here, 3, keep=2)
    self.assertHoldsOnly(url, 2, 3)
    train(url, 4, keep=1)
    self.assertHoldsOnly(url, 4)
    self.assertEqual(os.listdir(there), ['checkpoint_4'])

  def test_trainstate_check_passes_and_leaves_nothing(self):
    here, _, url = self.machines()
    status, output = support.run_cli('check', here, '--size_mib=1')
    self.assertEqual(status, 0, output)
    self.assertEmpty(stores.names(url))

  def test_other_files_from_the_url_show_through_a_default_mount(self):
    here, _, url = self.machines()
    checkpoints.save(url / 'a/step', tree(1))
    checkpoints.export(tree(1), url / 'b')
    checkpoints.convert(url / 'a/step', url / 'c/orbax', to='orbax')
    checkpoints.PytreeLog(url / 'd/log').append(1, {'loss': 0.5})
    for name in ('a/step', 'b/model.safetensors', 'c/orbax'):
      self.assertEqual(checkpoints.load(here / name)['big'].sum(), 100_000)
    self.assertLen(os.listdir(here / 'd/log'), 1)


@contextlib.contextmanager
def before_call(name, number, interruption):
  """Runs `interruption` before a call of `os.name`. Yields whether it has."""
  real, calls, happened = getattr(os, name), itertools.count(), []

  def call(*args):
    if next(calls) == number:
      happened.append(True)
      interruption()
    return real(*args)

  with mock.patch.object(os, name, call):
    yield happened


KILLED_BEFORE_THE_COMMIT = """
  import os, sys
  from trainstate import checkpoints

  def replace(source, target, real=os.replace):
    if target.name == 'manifest.json':
      os._exit(9)
    real(source, target)

  os.replace = replace
  with checkpoints.CheckpointManager(sys.argv[1]) as manager:
    manager.save(1, {'w': 1})
"""


class TwoWritersTest(TestCase):
  def test_a_second_writer_on_one_machine_is_refused_at_once(self):
    here, _, _ = self.machines()
    with checkpoints.CheckpointManager(here) as manager:
      manager.claim()
      with self.assertSays('holds the lock', error=Error):
        checkpoints.CheckpointManager(here).claim()

  @parameterized.product(cache=CACHES, through_url=[False, True])
  def test_the_older_writer_is_stopped(self, cache, through_url):
    here, there, url = self.machines(cache[1])
    with checkpoints.CheckpointManager(here, keep=1) as older:
      older.save(1, tree(1))
      older.wait()
      train(url if through_url else there, 2)
      with self.assertSays('taken over', error=Error):
        older.rewind(0)
      with self.assertSays('taken over', error=Error):
        older.save(3, tree(3))
        older.wait()
    self.assertHoldsOnly(url, 1, 2)

  @parameterized.parameters(((), 2), (ENDLESS_CACHES, 1))
  def test_no_step_is_lost_if_a_writer_is_overtaken_at_any_rename(
    self, options, newer_step
  ):
    def save(acknowledged, run, step, value):
      with contextlib.suppress(Error):
        train(run, step, offset=value - step)
        self.assertNotIn(step, acknowledged)
        acknowledged[step] = value

    roots = self.machines(options)
    for number in itertools.count():
      here, there, url = (root / str(number) for root in roots)
      acknowledged = {}
      overtake = functools.partial(save, acknowledged, there, newer_step, 200)
      with before_call('replace', number, overtake) as happened:
        save(acknowledged, here, 1, 100)
      if not happened:
        break
      self.assertEqual(acknowledged[newer_step], 200)
      for step, value in acknowledged.items():
        found = checkpoints.load(url, step=step)
        testing.assert_states_equal(found, tree(value))
      statuses = {verdict.status for verdict in checkpoints.verify(url)}
      self.assertLessEqual(statuses, {'intact', 'unfinished'})
    self.assertGreater(number, 5)

  @parameterized.named_parameters(*CACHES)
  def test_a_late_delete_spares_a_step_that_was_saved_again(self, options):
    here, there, url = self.machines(options)
    train(here, 1, 2)

    def overtake():
      with checkpoints.CheckpointManager(there) as newer:
        newer.rewind(1)
        newer.save(2, tree(20))

    with (
      checkpoints.CheckpointManager(here) as older,
      before_call('rename', 0, overtake),
      self.assertRaises(Error),
    ):
      older.rewind(1)
    self.assertResumes(url, 2, 20)

  def test_only_its_own_machine_deletes_a_killed_writers_data_at_once(self):
    here, there, url = self.machines()
    for name, successor, is_left in (('a', here, False), ('b', there, True)):
      killed = support.start_script(KILLED_BEFORE_THE_COMMIT, here / name)
      support.finish(killed, 9)
      self.assertTrue(stores.files(url / name / 'checkpoint_1'))
      train(successor / name, 2)
      self.assertEqual(bool(stores.files(url / name / 'checkpoint_1')), is_left)
    with mock.patch.object(time, 'time', return_value=time.time() + 25 * 3600):
      train(there / 'b', 3)
    self.assertHoldsOnly(url / 'b', 2, 3)


def main():
  check_isolation()
  with socket.socket() as any_socket:  # SIOCSIFFLAGS, to bring loopback up.
    fcntl.ioctl(any_socket, 0x8914, struct.pack('16sH14x', b'lo', 0x41))
  try:
    with mounted():
      pass
  except MountError as error:
    if not re.search('fusermount|/dev/fuse|not permitted', str(error)):
      raise
    print(error)
    sys.exit(CANNOT_MOUNT)
  absltest.main()


if __name__ == '__main__':
  main()
