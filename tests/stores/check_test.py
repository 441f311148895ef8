"""`trainstate check` passes where all is well, and each check can fail."""

import contextlib
import errno
import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
from unittest import mock

from absl.testing import parameterized
import jax
import numpy as np
import pytest

from tests import hosts
from tests import stores
from tests import support
from tests import versions
from tests.checkpoints import failing
from trainstate import checkpoints
from trainstate import cli
from trainstate import partitioning
from trainstate.checkpoints._formats.native import chunks
from trainstate.checkpoints._save import _arrays
from trainstate.checkpoints._save import _write
from trainstate.checkpoints._storage import _local
from trainstate.cli import _check
from trainstate.optimizers import _rounding
from trainstate.partitioning import _replicas

NAMES = [*_check._CHECKS, 'cleanup']
RIGHTS = ('write', 'list', 'read', 'shared folder', 'delete')
STORAGE = (*RIGHTS, 'conditional write', 'second writer', 'flipped bit')
SPEED = ('blocking time', 'write rate', 'read rate')
# The checks that an older JAX skips on a CPU.
TOO_NEW = ['save beside offload'] if jax.__version_info__ < (0, 10) else []


def run_check(path, *names):
  """Returns the exit status and stdout. `names` limits it to those checks."""
  checks = {k: v for k, v in _check._CHECKS.items() if k in (names or NAMES)}
  with (
    mock.patch.object(_check, '_CHECKS', checks),
    contextlib.redirect_stdout(io.StringIO()) as output,
  ):
    status = cli.main(['check', os.fspath(path), '--size_mib=1', '--json'])
  return status, output.getvalue()


def rows_of(output):
  return {row['name']: row for row in json.loads(output)['checks']}


def having(ok, output):
  return [name for name, row in rows_of(output).items() if row['ok'] is ok]


class TestCase(stores.TestCase):
  def assertFails(self, result, expected):
    """Asserts that only the checks in `expected` fail, with those words."""
    status, output = result
    self.assertEqual(having(False, output), list(expected), output)
    self.assertEqual(status, 1)
    for name, words in expected.items():
      self.assertIn(words, rows_of(output)[name]['detail'])

  def patch(self, *args, **options):
    return self.enter_context(mock.patch.object(*args, **options))

  def mount(self, **methods):
    """Makes the root's storage differ from a good one in these methods."""
    storage = failing.Failing(self.storage)
    vars(storage).update(methods)
    self.enter_context(failing.mounted(self.root, storage))


@stores.everywhere
class StorageTest(TestCase):
  def test_storage_and_speed_pass_and_leave_the_rest_as_it_was(self):
    stores.write(self.root / 'mine', b'data')
    status, output = run_check(self.root / 'new/folder', *STORAGE, *SPEED)
    self.assertEqual(status, 0, output)
    self.assertEqual(having(None, output), ['shared folder'])
    self.assertRegex(rows_of(output)['write rate']['detail'], r'MiB/s: 1 MiB')
    self.assertEqual(self.names(self.root), ['mine'])
    self.assertEqual(stores.read(self.root / 'mine'), b'data')

  @parameterized.parameters('absent', 'version')
  def test_fails_if_a_condition_is_ignored(self, ignored):
    write = self.storage.write

    def careless(file, parts, version=None):
      is_ignored = bool(version) == (ignored == 'version')
      return write(file, parts, None if is_ignored else version)

    self.mount(write=careless)
    result = run_check(self.root, *STORAGE)
    self.assertFails(result, {'conditional write': 'Never let two jobs'})
    self.assertIn('flipped bit', having(True, result[1]))
    self.assertEmpty(self.names(self.root))

  def test_fails_if_a_writer_cannot_notice_another(self):
    read, write, first = self.storage.read, self.storage.write, {}

    def remember(file, parts, version=None):
      if file.name == '.writer':
        first.setdefault(file, parts[0])
      return write(file, parts, version)

    self.mount(
      lock=lambda _: None,
      write=remember,
      read=lambda file: first.get(file) or read(file),
    )
    result = run_check(self.root, *RIGHTS, 'second writer')
    self.assertFails(result, {'second writer': 'Two writers could use'})

  def test_fails_if_checksums_do_not_depend_on_the_data(self):
    real = chunks.checksums
    self.patch(chunks, 'checksums', lambda *args: real(*args) * 0)
    result = run_check(self.root, *RIGHTS, 'flipped bit')
    self.assertFails(result, {'flipped bit': 'went unnoticed'})


@stores.on_buckets
class BucketTest(TestCase):
  def denying(self, right):
    pattern = {
      'write': r'^(PUT|POST /upload)',
      'list': r'^GET .*[?&]prefix=',
      'read': r'^GET (?!.*[?&]prefix=)(.*alt=media|/bkt/)',
      'delete': r'^(DELETE|POST .*[?]delete)',
    }[right]
    return stores.requests(dict(match=pattern, do=403, times=-1))

  @parameterized.parameters('write', 'list', 'read', 'delete')
  def test_fails_if_a_right_is_missing(self, right):
    with self.denying(right):
      status, output = run_check(self.root, *STORAGE, *SPEED)
    failed = having(False, output)
    self.assertEqual((status, failed[0]), (1, right), output)
    self.assertEqual(set(failed) & set(RIGHTS), {right})
    rows = rows_of(output)
    advice = 'objectUser' if self.store == 'gcs' else 's3:PutObject'
    self.assertIn(advice, rows[right]['detail'])
    self.assertEqual(
      rows['blocking time']['detail'], f'Needs `{right}` to pass.'
    )
    if right == 'delete':
      (left,) = self.names(self.root)
      self.assertIn(f'left of {self.root / left}.', rows['cleanup']['detail'])
    else:
      self.assertEmpty(self.names(self.root))

  def test_writes_and_deletes_only_inside_its_own_folder(self):
    with stores.requests() as requests:
      self.assertEqual(run_check(self.root / 'a/b', *STORAGE)[0], 0)
    changes = [
      row['line']
      for row in requests
      if not re.match(r'GET|HEAD|POST /bkt\?delete', row['line'])
    ]
    self.assertNotEmpty(changes)
    for line in changes:
      self.assertRegex(line, r'/a/b/trainstate-check-\w+/')
    self.assertFalse(self.exists(self.root))

  def test_hides_a_password_in_the_endpoint(self):
    self.be_impatient()
    names = 'AWS_ENDPOINT_URL STORAGE_EMULATOR_HOST TENSORSTORE_GCS_HTTP_URL'
    url = os.environ['AWS_ENDPOINT_URL'].replace('//', '//me:hunter2@')
    with (
      stores.requests(dict(match='.', do='drop_request', times=-1)),
      mock.patch.dict(os.environ, dict.fromkeys(names.split(), url)),
    ):
      result = run_check(self.root, *STORAGE)
    self.assertFails(result, {'write': 'endpoint', 'list': 'endpoint'})
    self.assertNotIn('hunter2', result[1])


def raising(error):
  return mock.Mock(side_effect=error)


class DiskTest(TestCase):
  @parameterized.parameters('write', 'list', 'read', 'delete')
  def test_fails_if_a_right_is_missing(self, name):
    # File modes would not stop a test that runs as root.
    self.mount(**{name: raising(PermissionError(errno.EACCES, 'Denied'))})
    result = run_check(self.root / 'new', *RIGHTS)
    self.assertFails(result, {name: 'Check the permissions'})
    self.assertEmpty(os.listdir(self.root))

  @parameterized.parameters(
    ('list', {}, {'list': 'misses a file'}),
    ('read', b'other', {'read': 'did not come back'}),
    ('delete', True, {'delete': 'still there'}),
  )
  def test_fails_if_a_call_succeeds_wrongly(self, method, answer, expected):
    self.mount(**{method: lambda *_: answer})
    self.assertFails(run_check(self.root, *RIGHTS), expected)

  def test_fails_if_the_path_is_a_file_and_keeps_it(self):
    stores.write(file := self.root / 'file', b'data')
    self.assertFails(run_check(file, *STORAGE), {'write': 'Not a folder'})
    self.assertEqual(stores.read(file), b'data')

  def test_write_rate_fails_if_the_disk_fills_up(self):
    write = self.storage.write

    def limited(file, parts, version=None):
      if sum(map(len, parts := list(parts))) > 100_000:
        raise OSError(errno.ENOSPC, 'No space left on device')
      return write(file, parts, version)

    self.mount(write=limited)
    result = run_check(self.root, *RIGHTS, *SPEED)
    self.assertFails(result, {'write rate': 'No space left'})
    self.assertEmpty(os.listdir(self.root))

  def test_read_rate_fails_if_large_reads_are_cut_short(self):
    self.mount(read_into=lambda *_: False)
    result = run_check(self.root, *RIGHTS, *SPEED)
    self.assertFails(result, {'read rate': 'lacks all or part'})

  def test_blocking_time_fails_if_the_copy_to_the_host_does(self):
    self.patch(_arrays.LiveArray, 'finish_copy', raising(MemoryError()))
    result = run_check(self.root, *RIGHTS, *SPEED)
    self.assertFails(result, {'blocking time': 'MemoryError'})

  @parameterized.product(
    number=(signal.SIGINT, signal.SIGTERM), name=('process-0', 'manifest.json')
  )
  def test_a_signal_stops_it_and_its_folder_is_deleted(self, number, name):
    write, before = self.storage.write, signal.getsignal(number)

    def interrupted(file, *args):
      if file.name == name:
        os.kill(os.getpid(), number)
      return write(file, *args)

    self.mount(write=interrupted)
    status, output = run_check(self.root / 'new', *RIGHTS, *SPEED)
    self.assertEqual(status, 128 + number)
    self.assertNotIn('read rate', rows_of(output))
    self.assertEmpty(os.listdir(self.root))
    self.assertEqual(signal.getsignal(number), before)

  def test_a_second_ctrl_c_stops_it_at_once_and_its_folder_is_deleted(self):
    self.mount(
      read=lambda _: [signal.raise_signal(signal.SIGINT) for _ in 'ab']
    )
    self.assertEqual(run_check(self.root / 'new', *RIGHTS), (130, ''))
    self.assertEmpty(os.listdir(self.root))

  @parameterized.parameters(
    ('Cannot reach https://me:p/w@rd@host/x', 'p/w'),
    ('url: /bkt/x?X-Amz-Signature=abc123&b=c failed', 'abc123'),
    ('Bad header: Bearer ya29.abcdef', 'abcdef'),
    ('AWS4-HMAC-SHA256 Credential=mykey/2026/s3, Signature=0f', 'mykey'),
    ('<AWSAccessKeyId>minioadmin</AWSAccessKeyId>', 'minioadmin'),
    ('{"access_token": "sesame"}', 'sesame'),
    ('x-amz-security-token: sesame', 'sesame'),
    ('No such id as AKIAMADEUPMADEUP1234', 'MADEUP'),
    ('Rejected wJalr/K7MDENG+madeUpMadeUp', 'madeUp'),
    ('Rejected from-the-environment', 'from-the'),
  )
  def test_hides_credentials_in_an_error_but_not_the_path(self, text, secret):
    def denied(file, *_):
      raise PermissionError(f'Access to {file} was denied ({text}). Ask.')

    self.mount(write=denied)
    path = self.root / 'Run2026WithAVeryLongName'
    with mock.patch.dict(os.environ, MY_SECRET='from-the-environment'):
      result = run_check(path, 'write')
    self.assertFails(result, {'write': f'Access to {path}/trainstate-check-'})
    self.assertNotIn(secret, result[1])

  @parameterized.parameters(
    ('https://me:sesame@host/x', 'credentials in the environment'),
    ('https://me:ses/sesame@host/x', 'credentials in the environment'),
    ('https://host/x?sig=sesame', 'credentials in the environment'),
    ('hdfs://host/x', 'Give a local path'),
    ('--size_mib=0', 'from 1 to'),
    ('--process_id=1', '--distributed'),
  )
  def test_refuses_bad_arguments(self, argument, words):
    path = [self.root] if argument.startswith('--') else []
    status, output = support.run_cli('check', *path, argument)
    self.assertEqual(status, 2)
    self.assertIn(words, output)
    self.assertNotIn('sesame', output)


class DevicesTest(TestCase):
  def break_compiled_code(self, *args):
    """Patches a function that JAX may have traced already."""
    jax.clear_caches()
    self.addCleanup(jax.clear_caches)
    self.patch(*args)

  def test_every_check_passes_and_has_a_row_in_the_table(self):
    status, output = support.run_cli('check', self.root, '--size_mib=1')
    self.assertEqual(status, 0, output)
    for name in NAMES:
      verdict = 'skipped' if name in ('shared folder', *TOO_NEW) else 'ok'
      self.assertRegex(output, rf'(?m)^{name} +{verdict} +\S')
    self.assertIn(f'jax {jax.__version__}', output)

  def test_sharded_step_fails_if_a_device_gets_a_wrong_example(self):
    real = jax.make_array_from_process_local_data

    def wrong(sharding, data):
      return real(sharding, np.concatenate([data[:-1], data[:1]]))

    self.patch(jax, 'make_array_from_process_local_data', wrong)
    result = run_check(self.root, 'sharded step')
    self.assertFails(result, {'sharded step': 'differs from one on a single'})

  def test_resume_and_read_rate_fail_if_a_copy_from_a_device_is_wrong(self):
    real = _arrays.LiveArray.read

    def read(array, region):
      data = np.array(real(array, region)())
      if data.size > 1:
        data.reshape(-1).view(np.uint32)[0] ^= 1
      return lambda: data

    self.patch(_arrays.LiveArray, 'read', read)
    result = run_check(self.root, *RIGHTS, 'resume on another mesh', *SPEED)
    self.assertFails(
      result,
      {'resume on another mesh': 'has changed', 'read rate': 'not the saved'},
    )

  @parameterized.parameters(
    ('device', ['save beside donation', 'save beside offload']),
    ('pinned_host', ['save beside offload']),
  )
  def test_save_fails_if_it_reads_memory_that_a_step_reuses(self, kind, names):
    versions.needs_jax((0, 10), 'cannot offload on a CPU')
    copy, commit = _arrays.LiveArray.finish_copy, _write.commit
    block, stepped = jax.block_until_ready, threading.Semaphore(0)

    def no_copy(array):
      parts = array._parts.values()
      if any(part.sharding.memory_kind != kind for part in parts):
        copy(array)

    def late_commit(*args):
      stepped.acquire(timeout=120)
      commit(*args)

    self.patch(_arrays.LiveArray, 'finish_copy', no_copy)
    self.patch(_write, 'commit', late_commit)
    self.patch(
      jax, 'block_until_ready', lambda x: (block(x), stepped.release())
    )
    both = 'save beside donation', 'save beside offload'
    result = run_check(self.root, *RIGHTS, *both)
    self.assertFails(result, dict.fromkeys(names, 'deleted'))

  def test_save_fails_if_it_stores_other_values_without_an_error(self):
    real = _arrays.LiveArray.read
    self.patch(
      _arrays.LiveArray,
      'read',
      lambda *args: lambda: np.zeros_like(real(*args)()),
    )
    result = run_check(self.root, *RIGHTS, 'save beside donation')
    self.assertFails(result, {'save beside donation': 'changed what it stored'})

  def test_offload_does_not_apply_without_pinned_memory(self):
    device = mock.Mock(wraps=jax.local_devices()[0], device_kind='other')
    device.addressable_memories.return_value = [device.default_memory()]
    device.client = jax.local_devices()[0].client
    self.patch(jax, 'local_devices', return_value=[device])
    status, output = run_check(self.root, *RIGHTS, 'save beside offload')
    self.assertEqual(status, 0)
    self.assertIn('save beside offload', having(None, output))

  @parameterized.parameters(
    (lambda x: np.zeros(1, np.uint32), 'differ in one bit passed'),
    (lambda x: jax.lax.axis_index('model').reshape(1), 'A chip may be faulty'),
  )
  def test_check_replicas_fails_if_the_hash_is_wrong(self, hashed, words):
    _replicas._hasher.cache_clear()
    self.addCleanup(_replicas._hasher.cache_clear)
    self.patch(_replicas, '_hash', hashed)
    result = run_check(self.root, 'check_replicas')
    self.assertFails(result, {'check_replicas': words})

  def test_rounding_fails_if_the_noise_is_biased(self):
    real = _rounding.noise
    self.break_compiled_code(
      _rounding, 'noise', lambda *args: real(*args) >> 17
    )
    result = run_check(self.root, 'stochastic rounding')
    self.assertFails(result, {'stochastic rounding': 'round down'})

  def test_rounding_fails_if_the_noise_depends_on_the_mesh(self):
    real = _rounding.noise

    def noise(step, path, shape):
      return real(step + jax.sharding.get_abstract_mesh().size, path, shape)

    self.break_compiled_code(_rounding, 'noise', noise)
    result = run_check(self.root, 'stochastic rounding')
    self.assertFails(result, {'stochastic rounding': 'rounds differently'})


def check_on_a_host(index, folder, fault):
  """Runs the storage checks and one on the devices, with a fault on host 1."""
  write, save = _local.LocalStorage.write, checkpoints.CheckpointManager.save

  def interrupted(*args):
    signal.raise_signal(signal.SIGINT)
    return save(*args)

  def unconditional(storage, file, parts, version=None):
    return write(storage, file, parts)

  patches = {
    'no right': (_local.LocalStorage, 'read', raising(PermissionError('No.'))),
    'conditions': (_local.LocalStorage, 'write', unconditional),
    'no lock': (_local.LocalStorage, 'lock', lambda *_: None),
    'compile': (
      partitioning.PjitPartitioner,
      'compile',
      raising(MemoryError()),
    ),
    'copy': (_arrays.LiveArray, 'start_copy', raising(MemoryError())),
    'ctrl-c': (checkpoints.CheckpointManager, 'save', interrupted),
  }
  jobs, real = [], _check._job.Job
  with contextlib.ExitStack() as stack:

    def patch(*args):
      stack.enter_context(mock.patch.object(*args))

    patch(_write, 'VISIBLE_SECONDS', 1 if fault == 'own folder' else 20)
    patch(_check._job, 'Job', lambda *x: jobs.append(real(*x)) or jobs[0])
    if index and fault in patches:
      patch(*patches[fault])
    path = f'{folder}/{index if fault == "own folder" else 0}'
    status, _ = run_check(path, *STORAGE, 'save beside donation', *SPEED)
  return status, jobs[0].rows


def start_command(*args):
  return subprocess.Popen(
    [sys.executable, '-m', 'trainstate', 'check', '--json', *map(str, args)],
    stdout=subprocess.PIPE,
    stderr=subprocess.PIPE,
    text=True,
    cwd=support.ROOT,
  )


@pytest.mark.slow
class HostsTest(TestCase):
  @classmethod
  def setUpClass(cls):
    super().setUpClass()
    cls.job = cls.enter_context(hosts.Job(2))

  @parameterized.parameters(
    ('own folder', 1, ['shared folder']),
    ('no right', 1, ['read']),
    ('conditions', 1, ['conditional write']),
    ('no lock', 0, []),
    ('compile', 1, ['save beside donation']),
    ('copy', 1, ['flipped bit', 'save beside donation', 'blocking time']),
    ('ctrl-c', 130, []),
  )
  def test_hosts_agree_if_one_has_a_fault(self, fault, status, failed):
    first, second = self.job.call(check_on_a_host, self.root, fault)
    self.assertEqual(first, second)
    rows = first[1]
    self.assertEqual([k for k in rows if rows[k]['ok'] is False], failed, rows)
    self.assertEqual(first[0], status)
    self.assertEmpty(os.listdir(self.root))


@stores.everywhere
@pytest.mark.slow
class CommandTest(TestCase):
  def finish(self, process):
    self.addCleanup(process.kill)
    output, progress = process.communicate(timeout=400)
    self.assertEqual(process.returncode, 0, output + progress)
    return output, progress

  def test_two_hosts_pass_and_the_first_prints_only_json(self):
    flags = ['--distributed', '--coordinator', support.free_address()]
    flags += ['--num_processes=2', '--cpu_devices=2', '--size_mib=2']
    processes = [
      start_command(self.root, *flags, f'--process_id={i}') for i in (0, 1)
    ]
    self.addCleanup(processes[1].kill)
    (output, progress), (other, _) = map(self.finish, processes)
    self.assertEqual(list(rows_of(output)), NAMES)
    self.assertEqual(having(None, output), TOO_NEW)
    self.assertEqual(json.loads(output)['versions']['devices'], '4 x cpu')
    self.assertIn('] read rate', progress)
    self.assertEqual(other, '')
    self.assertEmpty(self.names(self.root))

  @parameterized.parameters(
    (1, ['sharded step', 'resume on another mesh', 'check_replicas']),
    (3, []),
  )
  def test_passes_on_any_number_of_devices(self, count, skipped):
    self.only_on('local')
    process = start_command(self.root, f'--cpu_devices={count}', '--size_mib=1')
    output, _ = self.finish(process)
    expected = ['shared folder', *skipped, *TOO_NEW]
    self.assertCountEqual(having(None, output), expected)
