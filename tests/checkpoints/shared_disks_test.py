"""Writers on file systems whose locks cannot be trusted across machines."""

import errno
import os
import time
from unittest import mock

from absl.testing import parameterized
from etils import epath

from tests import support
from trainstate import checkpoints
from trainstate.checkpoints import _storage
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _claim
from trainstate.checkpoints._storage import _locks

Error = checkpoints.CheckpointError


def train(run, *steps, keep=None):
  with checkpoints.CheckpointManager(run, keep=keep) as manager:
    for step in steps:
      manager.save(step, {'w': step})


class SharedDisksTest(support.TestCase):
  def pretend_to_be_shared(self):
    self.enter_context(
      mock.patch.object(_locks, 'is_local_disk', return_value=False)
    )

  def fail_with(self, name, number):
    self.enter_context(
      mock.patch.object(os, name, side_effect=OSError(number, 'No'))
    )

  def leave_unfinished_data(self, signature):
    data = self.tmp / 'checkpoint_1/data-0123456789ab'
    data.mkdir(parents=True)
    (data / 'pack.0').write_bytes(b'data')
    data.with_suffix('.unfinished').write_bytes(signature)
    return data

  def test_only_a_known_type_of_file_system_is_a_local_disk(self):
    device = os.stat(self.tmp).st_dev
    line = f'7 1 {os.major(device)}:{os.minor(device)} / /a rw shared:1 - '
    for kind, expected in (('xfs', True), ('nfs4', False), ('fuse.x', False)):
      mounts = f'6 1 999:9 / / rw - ext4 b rw\n{line}{kind} b rw\n'
      with mock.patch.object(_locks, '_kernel_file', return_value=mounts):
        self.assertEqual(_locks.is_local_disk(str(self.tmp)), expected)

  def test_a_second_writer_on_this_machine_is_refused(self):
    self.pretend_to_be_shared()
    with checkpoints.CheckpointManager(self.tmp) as manager:
      manager.claim()
      with self.assertSays('holds the lock', error=Error):
        train(self.tmp, 1)

  def test_a_lock_that_excludes_nobody_is_not_trusted(self):
    self.enter_context(mock.patch('fcntl.flock'))
    real, overtaken = os.link, []

    def overtake(*args):  # The first writer is about to commit.
      if not overtaken:
        overtaken.append(True)
        train(self.tmp, 2)
      real(*args)

    with mock.patch.object(os, 'link', overtake), self.assertRaises(Error):
      train(self.tmp, 1)
    self.assertTrue(any(self.tmp.glob('checkpoint_1/data-*/')))
    self.assertEqual(checkpoints.load(self.tmp), {'w': 2})

  # Earlier releases left empty marks.
  @parameterized.parameters(
    (b'', False, False),
    (b'', True, True),
    (b'another machine', False, True),
    (b'another machine', True, True),
  )
  def test_data_of_a_writer_that_may_be_alive_stays_for_a_day(
    self, signature, is_shared, stays
  ):
    self.enter_context(
      mock.patch.object(_locks, 'is_local_disk', return_value=not is_shared)
    )
    data = self.leave_unfinished_data(signature)
    train(self.tmp, 2, keep=1)
    self.assertEqual(data.exists(), stays)
    with mock.patch.object(time, 'time', return_value=time.time() + 25 * 3600):
      train(self.tmp, 3, keep=1)
    self.assertEqual(os.listdir(self.tmp), ['checkpoint_3'])

  def test_a_step_is_not_swept_if_a_cache_denies_its_manifest(self):
    self.pretend_to_be_shared()
    train(self.tmp, 1)
    folder = epath.Path(self.tmp / 'checkpoint_1')

    def lstat(path, real=os.lstat, **options):
      if os.fspath(path).endswith('manifest.json'):
        raise FileNotFoundError(path)
      return real(path, **options)

    with (
      _claim.Claim(folder.parent) as claim,
      mock.patch.object(os, 'lstat', lstat),
    ):
      step_folder.StepFolder(folder).sweep(claim, unmarked=True)
    self.assertEqual(checkpoints.load(self.tmp), {'w': 1})

  def test_a_step_is_saved_beside_another_machines_unfinished_data(self):
    self.pretend_to_be_shared()
    data = self.leave_unfinished_data(b'another machine')
    train(self.tmp, 1)
    self.assertEqual(checkpoints.load(self.tmp), {'w': 1})
    self.assertEqual(
      data.with_suffix('.unfinished').read_bytes(), b'another machine'
    )

  @parameterized.parameters(True, False)
  def test_pruning_and_overwriting_leave_nothing_behind(self, has_locks):
    self.pretend_to_be_shared()
    if not has_locks:
      self.enter_context(mock.patch('fcntl.flock'))
    train(self.tmp, 1, 2, keep=1)
    checkpoints.save(self.tmp / 'checkpoint_2', {'w': 3}, overwrite=True)
    self.assertEqual(os.listdir(self.tmp), ['checkpoint_2'])
    self.assertLen(os.listdir(self.tmp / 'checkpoint_2'), 2)

  def test_one_of_two_creators_wins_without_hard_links(self):
    self.pretend_to_be_shared()
    self.fail_with('link', errno.EPERM)
    file, real = epath.Path(self.tmp / 'file'), os.replace
    storage = _storage.of(file)

    def overtake(*args):
      with mock.patch.object(os, 'replace', real):
        self.assertTrue(storage.write(file, [b'second'], _base.ABSENT))
      real(*args)

    with mock.patch.object(os, 'replace', overtake), self.assertRaises(OSError):
      storage.write(file, [b'first'], _base.ABSENT)
    self.assertEqual(storage.read(file), b'second')

  def test_a_mount_that_cannot_rename_names_the_way_out(self):
    self.fail_with('replace', errno.ENOSYS)
    with self.assertSays('cannot rename', 's3://', error=Error):
      train(self.tmp, 1)
