"""Failures and features that only the storage of a bucket has to handle."""

import json
import os
from unittest import mock

from absl.testing import parameterized
from etils import epath
import google.auth
import google.auth.credentials
import numpy as np
import pytest

from tests import stores
from tests import support
from tests.stores import storage_test
from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._storage import _base

MIB = storage_test.MIB
WRITES = '^(PUT|POST) '
FAULTS = (429, 503, 'drop_request', 'drop_reply')

CALLS = {
  'stat': lambda s, path: s.stat(path),
  'is_file': lambda s, path: s.is_file(path),
  'list': lambda s, path: s.list(path),
  'read': lambda s, path: s.read(path),
  'read_into': lambda s, path: s.read_into(path, 0, [np.empty(MIB, 'u1')]),
  'write': lambda s, path: s.write(path, [bytes(MIB)]),
  'create': lambda s, path: s.write(path, [b''], _base.ABSENT),
  'replace': lambda s, path: s.write(path, [b''], '1'),
  'delete': lambda s, path: s.delete(path),
  'delete_if': lambda s, path: s.delete(path, '1'),
  'delete_folder': lambda s, path: s.delete_folder(path),
}


@stores.on_buckets
class BucketTest(stores.TestCase):
  def new_storage(self, bucket=stores.BUCKET):
    return type(self.storage)(bucket)

  @parameterized.parameters(*CALLS)
  def test_each_call_raises_if_the_bucket_is_missing(self, call):
    bucket = f'{stores.SCHEMES[self.store]}://misspelt'
    with self.assertSays(bucket, 'does not exist', error=OSError) as caught:
      CALLS[call](self.new_storage('misspelt'), epath.Path(bucket) / 'a')
    self.assertNotIsInstance(caught.exception, FileNotFoundError)

  @parameterized.product(call=list(CALLS), status=[401, 403])
  def test_each_call_raises_if_access_is_denied(self, call, status):
    with (
      stores.requests(dict(match='', do=status, times=-1)),
      self.assertSays(f'{self.root}/a', 'denied', error=PermissionError),
    ):
      CALLS[call](self.new_storage(), self.root / 'a')

  @parameterized.parameters(503, 'drop_request')
  def test_a_lasting_failure_is_reported(self, fault):
    self.be_impatient()
    with (
      stores.requests(dict(match='', do=fault, times=-1)),
      self.assertSays(f'{self.root}/a', 'try again later', error=OSError),
    ):
      self.storage.stat(self.root / 'a')

  def exercise(self, folder):
    storage, file, buffer = self.storage, folder / 'file', np.empty(MIB, 'u1')
    self.assertTrue(storage.write(file, [b'one'], _base.ABSENT))
    self.assertTrue(storage.write(file, [b'two'], storage.stat(file).version))
    self.assertFalse(storage.write(file, [b'six'], _base.ABSENT))
    self.assertEqual(storage.read(file), b'two')
    self.assertTrue(storage.delete(file, storage.list(folder)['file'].version))
    storage.write(file, [b'\7' * MIB])
    self.assertTrue(storage.read_into(file, 0, [buffer]) and all(buffer == 7))
    storage.delete_folder(folder)
    self.assertIsNone(storage.stat(folder))

  @parameterized.parameters(*FAULTS, 'cut_reply')
  def test_each_request_is_retried_if_it_fails_once(self, fault):
    with stores.requests() as rows:
      self.exercise(self.root)
    # Each fails at its first attempt, and passes at its second.
    rules = [dict(match='', do=fault, skip=n) for n in range(len(rows))]
    with stores.requests(*rules) as seen:
      self.exercise(self.root)
    self.assertGreater(sum(r['fault'] == fault for r in seen), len(rows) / 2)

  @parameterized.product(size=[3, 11 * MIB], fault=FAULTS[1:])
  def test_conditional_write_succeeds_if_a_request_fails_once(
    self, size, fault
  ):
    self.enter_context(storage_test.small_blocks())
    content = storage_test.noise(size)
    for skip in range(9):
      file = self.root / str(skip)
      with stores.requests(dict(match=WRITES, do=fault, skip=skip)) as rows:
        self.assertTrue(self.storage.write(file, [content], _base.ABSENT))
      self.assertEqual(stores.read(file), content.tobytes())
      if not any(row['fault'] for row in rows):
        break
    self.assertBetween(skip, 1, 5)

  def test_conditional_write_is_refused_even_if_the_reply_is_lost(self):
    stores.write(file := self.root / 'file', b'theirs')
    with stores.requests(dict(match=WRITES, do='drop_reply')):
      self.assertFalse(self.storage.write(file, [b'ours..'], _base.ABSENT))
    self.assertEqual(stores.read(file), b'theirs')

  def test_large_transfers_go_through_tensorstore(self):
    storage, file = self.new_storage(), self.root / 'file'
    with stores.requests() as rows:
      storage.write(file, [bytes(MIB)])
      storage.read_into(file, 0, [np.empty(MIB, np.uint8)])
    large = [r for r in rows if r['sent'] + r['received'] >= MIB]
    self.assertEqual(['tensorstore' in r['agent'] for r in large], [True] * 2)

  def test_a_stream_is_sent_in_blocks_and_aborted_on_failure(self):
    def parts():
      yield from [bytes(MIB)] * 36
      raise ZeroDivisionError

    with (
      storage_test.small_blocks(),
      stores.requests() as rows,
      self.assertRaises(ZeroDivisionError),
    ):
      self.storage.write(self.root / 'file', parts())
    self.assertEqual(max(row['sent'] for row in rows), 5 * MIB)
    self.assertRegex(rows[-1]['line'], '^DELETE .*upload_?[iI]d')
    self.assertIn(rows[-1]['status'], (204, 499))

  def test_placeholder_objects_are_listed_as_folders(self):
    key = self.root.name
    for name in ('/', '/empty/', '/full/', '/full/file', '/full_$folder$'):
      self.storage._put(key + name, b'', None)
    listing = self.storage.list(self.root)
    self.assertEqual({k: v.is_folder for k, v in listing.items()},
                     {'empty': True, 'full': True})  # fmt: skip
    self.assertEqual(self.storage.list(self.root / 'empty'), {})
    self.assertTrue(self.storage.stat(self.root / 'empty').is_folder)
    self.assertEqual(self.names(self.root / 'full'), ['file'])
    self.storage.delete_folder(self.root)
    self.assertFalse(self.exists(self.root))

  def test_the_root_of_a_bucket_is_a_folder(self):
    top = self.root.parent
    self.assertTrue(self.storage.stat(top).is_folder)
    self.assertFalse(self.storage.is_file(top))
    stores.write(self.root / 'file', b'')
    self.assertIn(self.root.name, self.storage.list(top))
    with self.assertSays('is a bucket', error=OSError):
      self.storage.write(top, [b''])

  @pytest.mark.slow
  def test_lists_and_deletes_more_files_than_one_page_holds(self):
    names = [f'{n:04}' for n in range(1005)]
    _threads.map(lambda n: stores.write(self.root / n, b''), names, 4)
    self.assertEqual(self.names(self.root), names)
    self.storage.delete_folder(self.root)
    self.assertFalse(self.exists(self.root))

  def without_credentials(self):
    """Removes the credentials, and leaves all endpoints local."""
    drop = ('AWS_ACCESS', 'AWS_SECRET', 'GOOGLE_APP', 'STORAGE_EMULATOR_HOST')
    kept = {k: v for k, v in os.environ.items() if not k.startswith(drop)}
    return mock.patch.dict(os.environ, kept, clear=True)

  @pytest.mark.slow
  def test_a_denial_says_so_if_no_credentials_were_found(self):
    script = """
      import sys
      from etils import epath
      from trainstate.checkpoints import _storage
      _storage.of(sys.argv[1]).list(epath.Path(sys.argv[1]))
    """
    # MinIO refuses by itself. The fake lets anybody in.
    rule = dict(match='/storage/v1', do=401, times=-1)
    with self.without_credentials(), stores.requests(rule) as rows:
      output = support.finish(support.start_script(script, self.root), 1)
    self.assertIn('No credentials were found', output)
    # An old google-auth also asks our server whether it is the metadata server.
    listings = [row for row in rows if 'prefix=' in row['line']]
    self.assertEqual([row['signed'] for row in listings], [False])

  def test_a_public_bucket_is_read_without_credentials(self):
    self.only_on('s3')  # The fake lets anybody in.
    stores.write(file := self.root / 'file', b'\7' * MIB)
    statement = {
      'Effect': 'Allow',
      'Principal': '*',
      'Action': 's3:GetObject',
      'Resource': f'arn:aws:s3:::{stores.BUCKET}/{self.root.name}/*',
    }
    policy = json.dumps({'Version': '2012-10-17', 'Statement': [statement]})
    self.storage.request('put_bucket_policy', Policy=policy)
    self.addCleanup(self.storage.request, 'delete_bucket_policy')
    buffer = np.zeros(MIB, np.uint8)
    with self.without_credentials(), stores.requests() as rows:
      storage = self.new_storage()
      self.assertEqual(storage.stat(file).size, MIB)
      self.assertTrue(storage.read_into(file, 0, [buffer]) and all(buffer == 7))
    self.assertEqual([row['signed'] for row in rows], [False, False])

  def test_credentials_are_sent(self):
    class MadeUp(google.auth.credentials.Credentials):
      def refresh(self, request):
        self.token = 'made-up'

    self.only_on('gcs')  # MinIO checks each signature.
    found = mock.patch.object(
      google.auth, 'default', return_value=(MadeUp(), None)
    )
    with self.without_credentials(), found, stores.requests() as rows:
      self.new_storage().list(self.root)
    self.assertEqual([row['signed'] for row in rows], [True])

  @pytest.mark.slow
  def test_writes_work_after_a_fork_and_at_exit(self):
    script = """
      import os, sys, threading
      from etils import epath
      from trainstate.checkpoints import _storage

      root = epath.Path(sys.argv[1])
      storage = _storage.of(root)
      def write(name):
        storage.write(root / name, [bytes(1 << 20)])
        storage.write(root / 'scratch' / name, [b''], '')
        storage.delete_folder(root / 'scratch')

      write('parent')
      if not os.fork():
        write('child')
        os._exit(0)
      assert os.wait()[1] == 0
      def late():
        threading.main_thread().join()
        write('late')
      threading.Thread(target=late).start()
    """
    support.finish(support.start_script(script, self.root))
    self.assertEqual(self.names(self.root), ['child', 'late', 'parent'])

  def test_s3_without_botocore_names_the_extra(self):
    self.only_on('gcs')  # Once is enough, and it needs no server.
    with mock.patch.dict('sys.modules', botocore=None) as modules:
      modules.pop('trainstate.checkpoints._storage._s3', None)
      with self.assertSays("'.[s3]'", error=OSError):
        _storage.of('s3://another-bucket/run')

  def test_tensorstore_is_not_used_if_its_endpoint_differs(self):
    self.only_on('gcs')
    emulator = os.environ['STORAGE_EMULATOR_HOST']
    with mock.patch.dict(os.environ, TENSORSTORE_GCS_HTTP_URL=f'{emulator}/x'):
      storage = self.new_storage()
    with stores.requests() as rows:
      storage.write(self.root / 'file', [bytes(MIB)])
    self.assertNotIn('tensorstore', rows[0]['agent'])
    with self.assertSays('Set TENSORSTORE_GCS_HTTP_URL', error=OSError):
      storage.tensorstore_spec(self.root)
