"""Runs one test class on a local folder, on a fake GCS and on MinIO.

    @stores.everywhere
    class SavingTest(stores.TestCase):
      def test_something(self):
        checkpoints.save(self.root / 'step', tree)

The class itself runs on a local folder. The decorator adds `SavingTestOnGcs`
and `SavingTestOnS3` to its module, and `stores.on_buckets` adds only those.
The S3 class is marked `slow`; with `slow=True` the GCS one is too.

`self.root` is a fresh `epath.Path`, `self.storage` its `Storage`, and
`self.store` is 'local', 'gcs' or 's3'. Use a path only as a name, and reach the
files through `self.storage` or the helpers of `TestCase`. `stores.requests`
records, delays and fails the requests to either store.

The first use starts `server.py` on 127.0.0.1. From then on the environment of
this process, and so of its children, points every client there and holds only
made-up credentials. MinIO is found through `$MINIO` or the PATH
(`micromamba install -c conda-forge minio-server`). Without it the S3 tests are
skipped, or fail if `$CI` is set.
"""

import atexit
import contextlib
import functools
import http.client
import json
import os
import pathlib
import secrets
import shutil
import subprocess
import sys
import tempfile
import unittest
from unittest import mock

from etils import epath
import pytest

from tests import support
from trainstate.checkpoints import _storage
from trainstate.checkpoints._storage import _requests

BUCKET = 'bkt'
SCHEMES = {'gcs': 'gs', 's3': 's3'}

_CREDENTIALS = {
  'AWS_ACCESS_KEY_ID': 'dummykey',
  'AWS_SECRET_ACCESS_KEY': 'dummysecret',
}


def _redirect(host):
  """Points every storage client at `host`, with only made-up credentials."""
  url, nowhere = f'http://{host}', os.path.join(os.devnull, 'nothing')
  for name in list(os.environ):
    if name.startswith(('AWS_', 'GOOGLE_', 'GCE_', 'CLOUDSDK_', 'FSSPEC_')):
      del os.environ[name]
  direct = ','.join(filter(None, ['127.0.0.1', os.environ.get('no_proxy')]))
  os.environ.update(
    _CREDENTIALS,
    no_proxy=direct,
    TPU_SKIP_MDS_QUERY='1',
    # TensorStore.
    TENSORSTORE_GCS_HTTP_URL=url,
    TENSORSTORE_GCS_BACKEND='gcs',
    GOOGLE_AUTH_TOKEN_FOR_TESTING='dummy',
    GCE_METADATA_ROOT=host,
    # google-auth, which looks no further than a file that is not there.
    # Without credentials, Orbax cannot make its gRPC client.
    GOOGLE_APPLICATION_CREDENTIALS=nowhere,
    CLOUDSDK_CONFIG=nowhere,
    NO_GCE_CHECK='true',
    GCE_METADATA_HOST=host,
    GCE_METADATA_IP=host,
    # This library, gcsfs, epath and Orbax.
    STORAGE_EMULATOR_HOST=url,
    FSSPEC_GCS='{"token": "anon"}',
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT='false',
    GCSFS_NO_TELEMETRY='1',
    DO_NOT_TRACK='1',
    EPATH_USE_TF='0',
    # botocore, and the credentials of TensorStore's S3 driver.
    AWS_ENDPOINT_URL=url,
    AWS_REGION='us-east-1',
    AWS_DEFAULT_REGION='us-east-1',
    AWS_CONFIG_FILE=nowhere,
    AWS_SHARED_CREDENTIALS_FILE=nowhere,
    BOTO_CONFIG=nowhere,
    AWS_EC2_METADATA_DISABLED='true',
    AWS_EC2_METADATA_SERVICE_ENDPOINT=url,
  )
  if fsspec := sys.modules.get('fsspec'):  # It reads its settings on import.
    fsspec.config.set_conf_env(fsspec.config.conf)


@functools.cache
def _host():
  """Starts the local server once, and returns its address."""
  server = subprocess.Popen(
    [sys.executable, pathlib.Path(__file__).with_name('server.py'), BUCKET],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
    env={'PATH': os.environ['PATH'], **_CREDENTIALS},
  )
  atexit.register(server.communicate)
  host = f'127.0.0.1:{int(server.stdout.readline())}'
  _redirect(host)
  return host


def _control(path, argument):
  """Sends a command to the local server, and returns its answer."""
  with contextlib.closing(http.client.HTTPConnection(_host())) as connection:
    connection.request('POST', path, json.dumps(argument))
    return json.load(connection.getresponse())


@functools.cache
def _start_minio():
  program = os.environ.get('MINIO') or shutil.which('minio')
  if not program:
    problem = AssertionError if os.environ.get('CI') else unittest.SkipTest
    raise problem('MinIO is neither in $MINIO nor on the PATH.')
  assert _control('/_minio', os.path.abspath(program)), 'MinIO did not start.'
  storage = _storage.of(f's3://{BUCKET}')
  _requests.retry(lambda: storage.request('create_bucket'), lambda: 90)


def fresh_root(store):
  """Returns a new, empty folder on 'gcs' or 's3', and starts the servers."""
  _host()
  if store == 's3':
    _start_minio()
  return epath.Path(f'{SCHEMES[store]}://{BUCKET}/{secrets.token_hex(6)}')


@contextlib.contextmanager
def requests(*rules, latency=0, per_object=0, rate=0, gather=None):
  """Yields a list that holds a row for each request once the block has ended.

  Args:
    *rules: Dicts. `match` is a regex for 'METHOD url'. `do` is an HTTP status,
      a list of a status and a text, 'drop_request', 'drop_reply', 'cut_reply',
      or 'flip_bit' for the request's body. The rule lets `skip` requests pass,
      and then applies `times` times: by default once, and always if -1. It
      ignores requests that have the header `unless_header`.
    latency: Seconds added to each request.
    per_object: GCS answers 429 to writes of one object that are fewer than
      this many seconds apart.
    rate: The bytes per second that one connection carries; by default no cap.
    gather: A count and a size. Requests with a body of that size get no reply
      until that many of them are waiting, or for 20 seconds. So a test of
      concurrency does not depend on the speed of the machine. A rule can add
      requests of any size to them, with `do='gather'`.
  """
  settings = dict(latency=latency, per_object=per_object, rate=rate)
  _control('/_proxy', dict(settings, rules=rules, gather=gather))
  rows = []
  try:
    yield rows
  finally:
    rows += _control('/_proxy', {})


def serial(rows):
  """Counts the round trips: the longest chain of non-overlapping requests."""
  count = end = 0
  for row in sorted(rows, key=lambda row: row['end']):
    if row['start'] >= end:
      count, end = count + 1, row['end']
  return count


def streams(rows, min_bytes=1):
  """Returns the most requests of at least `min_bytes` in flight at once."""
  rows = [row for row in rows if max(row['sent'], row['received']) >= min_bytes]
  return max(
    sum(other['start'] <= row['start'] < other['end'] for other in rows)
    for row in rows
  )


def names(folder):
  """Returns a folder's sorted children; none if there is no such folder."""
  return sorted(_storage.of(folder).list(folder) or ())


def files(folder):
  """Returns the paths of all files below a folder."""
  found = []
  for name, entry in sorted((_storage.of(folder).list(folder) or {}).items()):
    found += files(folder / name) if entry.is_folder else [folder / name]
  return found


def read(file):
  return _storage.of(file).read(file)


def write(file, content):
  storage = _storage.of(file)
  storage.make_folder(file.parent)
  storage.write(file, [content])


def copy(source, target):
  """Copies a file or a folder from any store to any other; returns `target`."""
  source, target = epath.Path(source), epath.Path(target)
  for file in files(source) or [source]:
    write(target.joinpath(*file.parts[len(source.parts) :]), read(file))
  return target


class TestCase(support.TestCase):
  store = 'local'

  @functools.cached_property
  def root(self):
    if self.store == 'local':
      return epath.Path(self.enter_context(tempfile.TemporaryDirectory()))
    return fresh_root(self.store)

  @property
  def storage(self):
    return _storage.of(self.root)

  def setUp(self):
    super().setUp()
    # This also redirects the clients before the test can use one.
    self.addCleanup(self.storage.delete_folder, self.root)

  def only_on(self, *stores):
    if self.store not in stores:
      self.skipTest(f'Does not apply to {self.store}.')

  def exists(self, path):
    return self.storage.stat(path) is not None

  def names(self, folder):
    return names(folder)

  def be_impatient(self):
    """Makes a lasting failure an error at once, and not after minutes."""
    for name in ('PATIENCE_SECONDS', 'FIRST_PATIENCE_SECONDS'):
      self.enter_context(mock.patch.object(_requests, name, 0.3))


def everywhere(cls=None, *, slow=False):
  """Makes a `TestCase` run on both stores as well."""
  if cls is None:
    return functools.partial(everywhere, slow=slow)
  for store in SCHEMES:
    name = f'{cls.__name__}On{store.title()}'
    members = {'store': store, '__module__': cls.__module__, '__test__': True}
    variant = type(cls)(name, (cls,), members)
    if slow or store == 's3':
      variant = pytest.mark.slow(variant)
    setattr(sys.modules[cls.__module__], name, variant)
  return cls


def on_buckets(cls=None, *, slow=False):
  """Makes a `TestCase` run on both stores, and not on a local folder."""
  if cls is None:
    return functools.partial(on_buckets, slow=slow)
  cls.__test__ = False
  return everywhere(cls, slow=slow)
