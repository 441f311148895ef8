"""Set-ups and replies that the real services have, and a plain server lacks."""

import contextlib
import gzip
import json
import os
import threading
import time
from unittest import mock

from absl.testing import parameterized
import google.auth
import google.auth.credentials
import google.auth.exceptions
import numpy as np
import requests

from tests import stores
from tests.stores import runs_test
from tests.stores import storage_test
from trainstate import checkpoints
from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _requests

MIB = storage_test.MIB
Error = checkpoints.CheckpointError


class TestCase(stores.TestCase):
  def setUp(self):
    super().setUp()
    self.forget_clients()
    self.addCleanup(self.forget_clients)

  def forget_clients(self):
    """Forgets the clients, and what they have learnt, as a new process does."""
    _storage._bucket.cache_clear()

  def set_variables(self, **variables):
    self.enter_context(mock.patch.dict(os.environ, variables))


@stores.on_buckets
class ServicesTest(TestCase):
  def test_a_run_works_with_credentials_limited_to_a_prefix(self):
    name = self.root.name
    elsewhere = dict(match=f'^(?!.*({name}/|[?]delete))', do=403, times=-1)
    # S3 denies a read of a missing object, unless the whole bucket is listable.
    missing = dict(match='^HEAD /bkt/[^/]*/(one|run)$', do=403, times=-1)
    with stores.requests(elsewhere, missing):
      checkpoints.save(self.root / 'one', runs_test.tree(1))
      self.forget_clients()
      run = self.root / 'run'
      self.assertFalse(checkpoints.restore_or_init(run, dict).restored)
      runs_test.train(run, 1, 2)
      self.assertEqual(checkpoints.all_steps(run), [2])

  def test_a_run_works_if_its_own_folder_is_the_allowed_prefix(self):
    rule = dict(match=f'^(?!.*({self.root.name}/|[?]delete))', do=403, times=-1)
    with stores.requests(rule):
      self.assertFalse(checkpoints.restore_or_init(self.root, dict).restored)
      runs_test.train(self.root, 1)
      self.assertEqual(checkpoints.load(self.root)['w'][0], 1)

  @parameterized.parameters(1, 2, 3, 4, 5)
  def test_a_file_is_not_reported_absent_after_a_brief_denial(self, times):
    stores.write(file := self.root / 'file', b'content')
    with (
      stores.requests(dict(match='', do=403, times=times)),
      contextlib.suppress(PermissionError),
    ):
      self.assertEqual(self.storage.read(file), b'content')

  @parameterized.product(status=[304, 308, 404, 412], size=[10, MIB, 6 * MIB])
  def test_a_write_that_was_turned_away_is_not_acknowledged(self, status, size):
    for skip in range(4 if size > MIB else 1):
      self.forget_clients()
      file = self.root / str(skip)
      with (
        stores.requests(dict(match='^(PUT|POST) ', do=status, skip=skip)),
        contextlib.suppress(OSError),
      ):
        self.storage.write(file, (iter if size > MIB else list)([bytes(size)]))
        self.assertTrue(stores.read(file) == bytes(size))

  def test_a_redirect_is_not_taken_for_the_content(self):
    stores.write(file := self.root / 'file', b'content')
    with stores.requests(dict(match='', do=308, times=-1)):
      self.assertRaises(OSError, self.storage.read, file)

  @parameterized.parameters(
    '',
    '<html><body>Please log in.</body></html>',
    '<html><br>Please log in.</html>',
    '{"status": "ok"}',
    # The first page of a server that knows only the older form of listing.
    '<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>',
  )
  def test_resume_raises_if_the_reply_is_not_a_whole_listing(self, body):
    self.be_impatient()
    listing = dict(match='prefix=', do=[200, body], times=-1)
    with stores.requests(listing), self.assertSays('endpoint', error=Error):
      checkpoints.restore_or_init(self.root, dict)

  def test_resume_raises_if_a_listed_manifest_cannot_be_read(self):
    runs_test.train(self.root, 1)
    rule = dict(match=r'^(GET|HEAD) [^?]*manifest\.json', do=403, times=-1)
    with stores.requests(rule), self.assertSays('was denied', error=Error):
      checkpoints.restore_or_init(self.root, runs_test.tree, 0)

  @parameterized.parameters(429, 503, 'drop_request')
  def test_only_a_store_that_never_replies_is_given_up_on_early(self, fault):
    self.enter_context(
      mock.patch.object(_requests, 'FIRST_PATIENCE_SECONDS', 0)
    )
    with stores.requests(dict(match='', do=fault, times=3)):
      if fault == 'drop_request':
        self.assertRaises(OSError, self.storage.list, self.root)
      else:
        self.assertIsNone(self.storage.list(self.root))

  @parameterized.parameters(
    (100_000, list, None),
    (MIB, list, None),  # Through TensorStore.
    (11 * MIB, iter, None),
    (11 * MIB, iter, _base.ABSENT),
  )
  def test_an_upload_corrupted_in_transit_is_never_kept(
    self, size, kind, version
  ):
    file, content = self.root / 'file', storage_test.noise(size).tobytes()
    data = r'^(PUT |POST .*uploadType=(media|multipart))'
    self.be_impatient()
    with stores.requests(dict(match=data, do='flip_bit')) as rows:
      try:
        self.storage.write(file, kind([content]), version)
      except OSError as error:
        # GCS checks a resumable upload only at its end, when it is too late.
        self.assertEqual((self.store, version), ('gcs', _base.ABSENT), error)
        content = None
    self.assertIn('flip_bit', [row['fault'] for row in rows])
    self.assertTrue(stores.read(file) == content)

  def test_the_parts_of_an_upload_are_equal(self):
    with stores.requests() as rows:
      self.storage.write(
        self.root / 'file', (bytes(n * MIB) for n in (7, 1, 9))
      )
    sizes = [row['sent'] for row in rows if 'partNumber' in row['line']]
    self.assertEqual(sorted(sizes), [2 * MIB] + [5 * MIB] * 3)

  @parameterized.parameters((list, 2), (iter, 1))
  def test_an_upload_succeeds_after_a_409_at_its_completion(
    self, kind, uploads
  ):
    self.only_on('s3')
    self.enter_context(storage_test.small_blocks())
    file, content = self.root / 'file', storage_test.noise(6 * MIB).tobytes()
    with stores.requests(dict(match='^POST .*uploadId', do=409)) as rows:
      self.assertTrue(self.storage.write(file, kind([content]), _base.ABSENT))
    self.assertLen([x for x in rows if x['line'].endswith('?uploads')], uploads)
    self.assertTrue(stores.read(file) == content)

  def test_s3_gets_checksums_unless_they_are_switched_off(self):
    self.only_on('s3')
    for setting, expected in (
      ('when_supported', True),
      ('when_required', False),
    ):
      self.set_variables(AWS_REQUEST_CHECKSUM_CALCULATION=setting)
      with stores.requests() as rows:
        self.storage.write(self.root / 'small', [b'x'])
        self.storage.write(self.root / 'large', iter([bytes(6 * MIB)]))
      sent = [x['headers'] for x in rows if x['line'].startswith('PUT')]
      found = ['x-amz-checksum-crc32c' in headers for headers in sent]
      self.assertEqual(found, [expected] * 3)

  def test_saves_to_a_bucket_with_object_lock(self):
    self.only_on('s3')
    run = f's3://locked-{self.root.name}/run'
    storage = _storage.of(run)
    storage.request('create_bucket', ObjectLockEnabledForBucket=True)
    rule = {'DefaultRetention': {'Mode': 'GOVERNANCE', 'Days': 1}}
    storage.request(
      'put_object_lock_configuration',
      ObjectLockConfiguration={'ObjectLockEnabled': 'Enabled', 'Rule': rule},
    )
    # Amazon refuses uploads without a checksum, as from an old TensorStore.
    refusal = 400, '<Error><Code>InvalidRequest</Code></Error>'
    unchecked = dict(
      match='^PUT ', unless_header='x-amz-checksum-crc32c', do=refusal, times=-1
    )
    with stores.requests(unchecked):
      runs_test.train(run, 1, 2)
    self.assertEqual(checkpoints.all_steps(run), [2])
    self.assertEqual(checkpoints.load(run)['w'][0], 2)

  def test_both_clients_offer_to_pay_if_the_variable_is_set(self):
    stores.write(file := self.root / 'file', bytes(MIB))
    self.set_variables(
      AWS_REQUEST_PAYER='requester', GOOGLE_CLOUD_QUOTA_PROJECT='requester'
    )
    with stores.requests() as rows:
      self.storage.list(self.root)
      self.storage.read_into(file, 0, [np.empty(MIB, np.uint8)])
    self.assertEqual(['tensorstore' in x['agent'] for x in rows], [False, True])
    for row in rows:
      self.assertIn('requester', f'{row["line"]} {row["headers"]}')

  def write_gzipped(self, file):
    content = gzip.compress(stores.read(file))
    key = '/'.join(file.parts[3:])
    if self.store == 's3':
      self.storage.request(
        'put_object', Key=key, Body=content, ContentEncoding='gzip'
      )
      return
    url = f'{os.environ["STORAGE_EMULATOR_HOST"]}/upload/storage/v1/b/bkt/o'
    metadata = {'name': key, 'contentEncoding': 'gzip'}
    begun = requests.post(f'{url}?uploadType=resumable', json=metadata)
    span = {'Content-Range': f'bytes 0-{len(content) - 1}/{len(content)}'}
    requests.put(begun.headers['Location'], content, headers=span)

  @parameterized.parameters('export', 'save')
  def test_gzipped_objects_are_refused_and_not_taken_for_damage(self, write):
    if write == 'export':
      checkpoints.export(runs_test.tree(1), self.root)
    else:
      checkpoints.save(self.root, runs_test.tree(1))
    for file in stores.files(self.root):
      if file.name.startswith(('chunks.', 'model.')):
        self.write_gzipped(file)
    with self.assertSays('gzip', 'without compression', error=Error) as caught:
      checkpoints.load(self.root)
    self.assertNotIsInstance(caught.exception, _errors.DamagedError)

  def test_govcloud_keeps_its_region(self):
    self.only_on('s3')
    # Making a spec sends no request.
    client = self.storage._client
    for region, is_kept in (('us-gov-west-1', True), ('us-west-1', False)):
      url = f'https://s3.{region}.amazonaws.com'
      meta = mock.Mock(endpoint_url=url, region_name=region)
      with mock.patch.object(client, 'meta', meta):
        spec = self.storage.tensorstore_spec(self.root)
      self.assertEqual(spec.get('aws_region'), region if is_kept else None)

  def test_a_failed_credential_process_is_retried(self):
    self.only_on('s3')
    keys = {
      'Version': 1,
      'AccessKeyId': os.environ['AWS_ACCESS_KEY_ID'],
      'SecretAccessKey': os.environ['AWS_SECRET_ACCESS_KEY'],
    }
    (self.tmp / 'keys').write_text(json.dumps(keys))
    script = f'cd {self.tmp}; mkdir failed && exit 1; cat keys'
    config = self.tmp / 'config'
    config.write_text(f'[default]\ncredential_process = sh -c "{script}"\n')
    self.set_variables(AWS_CONFIG_FILE=str(config))
    del os.environ['AWS_ACCESS_KEY_ID'], os.environ['AWS_SECRET_ACCESS_KEY']
    self.assertIsNone(self.storage.list(self.root))
    self.assertTrue((self.tmp / 'failed').exists())


class MadeUpCredentials(google.auth.credentials.Credentials):
  """Raises the given errors in turn, and then gets a token."""

  def __init__(self, *errors):
    super().__init__()
    self.errors, self.refreshes = list(errors), 0

  def refresh(self, request):
    self.refreshes += 1
    time.sleep(0.05)
    if self.errors:
      raise self.errors.pop(0)
    self.token = 'made-up'


def metadata_outage():
  error = google.auth.exceptions.RefreshError('No reply')
  error.__cause__ = google.auth.exceptions.TransportError('No reply')
  return error


class GcsTest(TestCase):
  store = 'gcs'

  def find_credentials(self, *answers):
    """Sets what google-auth finds each time. All endpoints stay local."""
    self.set_variables()
    del os.environ['STORAGE_EMULATOR_HOST']
    del os.environ['GOOGLE_APPLICATION_CREDENTIALS']
    self.enter_context(
      mock.patch.object(google.auth, 'default', side_effect=answers)
    )

  def test_a_failed_credential_service_is_retried(self):
    busy = google.auth.exceptions.RefreshError('Busy', retryable=True)
    credentials = MadeUpCredentials(metadata_outage(), busy, metadata_outage())
    self.find_credentials((credentials, None))
    with stores.requests() as rows:
      self.storage.list(self.root)
    self.assertEqual([row['signed'] for row in rows], [True])

  def test_credentials_that_were_not_found_at_first_are_sought_again(self):
    missed = google.auth.exceptions.DefaultCredentialsError('No reply')
    self.find_credentials(missed, (MadeUpCredentials(), None))
    with stores.requests(dict(match='', do=401)) as rows:
      self.storage.list(self.root)
    self.assertEqual([row['signed'] for row in rows], [False, True])

  def test_revoked_credentials_fail_without_a_long_wait(self):
    revoked = google.auth.exceptions.RefreshError('invalid_grant')
    credentials = MadeUpCredentials(*[revoked] * 9)
    self.find_credentials(*[(credentials, None)] * 9)
    with self.assertSays('invalid_grant', 'gcloud auth', error=PermissionError):
      self.storage.list(self.root)
    self.assertEqual(credentials.refreshes, 2)

  def test_many_threads_refresh_the_token_once(self):
    self.find_credentials((credentials := MadeUpCredentials(), None))
    look = dict(target=self.storage.list, args=[self.root])
    threads = [threading.Thread(**look) for _ in range(16)]
    for action in (threading.Thread.start, threading.Thread.join):
      list(map(action, threads))
    self.assertEqual(credentials.refreshes, 1)

  def test_the_token_and_the_manifest_are_never_cached(self):
    with checkpoints.CheckpointManager(self.root) as manager:
      manager.save(1, {'w': 1})
      manager.wait()
      for name in ('.writer', 'checkpoint_1/manifest.json'):
        url = self.storage._object(f'{self.root.name}/{name}')
        about = self.storage.request('GET', url, parse=True)
        self.assertEqual(about['cacheControl'], 'no-store')

  def test_a_large_file_keeps_the_dots_in_its_name(self):
    file = self.root / 'a/../file'
    self.storage.write(file, iter([bytes(6 * MIB)]))
    self.assertTrue(self.storage.is_file(file))

  def test_an_object_without_a_size_is_empty(self):
    stores.write(self.root / 'file', b'')
    self.assertEqual(self.storage.stat(self.root / 'file').size, 0)
    self.assertEqual(self.storage.list(self.root)['file'].size, 0)

  def test_each_folder_of_a_run_has_a_placeholder_until_it_is_pruned(self):
    runs_test.train(self.root / 'run', 1, 2)
    [page] = self.storage._pages(f'{self.root.name}/', deep=True)
    parents = {key.rpartition('/')[0] + '/' for key in page}
    self.assertEqual({key for key in page if key.endswith('/')}, parents)
    self.assertLen(parents, 4)

  def test_placeholders_are_written_beside_the_other_requests(self):
    with checkpoints.CheckpointManager(self.root) as manager:
      manager.claim()
      # Neither placeholder is answered before the save's marker has arrived.
      first = '^POST .*name=.*checkpoint_1/([^/]*/|.*unfinished)?(&|$)'
      hold = dict(match=first, do='gather', times=-1)
      with stores.requests(hold, gather=(3, 1 << 30)) as rows:
        manager.save(1, {'w': 1})
        manager.wait()
    held = [row for row in rows if row['fault']]
    self.assertEqual((len(held), stores.serial(held)), (3, 1))

  def test_pruning_deletes_the_files_of_a_step_at_once(self):
    runs_test.train(self.root, 1)
    step = self.root / 'checkpoint_1'
    [data] = [step / x for x in self.names(step) if x.startswith('data-')]
    for number in range(20):
      stores.write(data / f'extra.{number}', b'')
    # No deletion in that folder is answered before 20 of them have arrived.
    hold = dict(match=f'^DELETE .*{data.name}/', do='gather', times=-1)
    with stores.requests(hold, gather=(20, 1 << 30)) as rows:
      runs_test.train(self.root, 2)
    held = [row for row in rows if row['fault']]
    self.assertGreaterEqual(stores.streams(held, min_bytes=0), 20)
    self.assertEqual(self.names(self.root), ['checkpoint_2'])
