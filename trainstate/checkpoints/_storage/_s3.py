"""Amazon S3, and the stores that speak its protocol, through botocore."""

import base64
from collections.abc import Iterable, Iterator, Sequence
import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
from typing import Any

from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _bulk
from trainstate.checkpoints._storage import _objects
from trainstate.checkpoints._storage import _requests

try:
  import botocore
  import botocore.config
  import botocore.exceptions
  import botocore.session
except ImportError as _error:
  raise OSError(
    "s3:// paths need botocore. Install the `s3` extra: pip install '.[s3]'"
  ) from _error

# TensorStore finds a bucket's region by itself, but does not look in GovCloud.
_AMAZON = re.compile(r'https://s3(\.(?!us-gov-)[a-z0-9-]+)?\.amazonaws\.com')
_TRANSIENT = frozenset({
  'BadDigest',
  'ConditionalRequestConflict',
  'InternalError',
  'OperationAborted',
  'RequestTimeout',
  'ServiceUnavailable',
  'SlowDown',
  'XAmzContentChecksumMismatch',
  'XAmzContentSHA256Mismatch',
})  # fmt: skip
_DENIED = frozenset({'AccessDenied', 'ExpiredToken', 'InvalidToken'})


class S3Storage(_objects.BucketStorage[Any]):
  """An `s3://` bucket.

  A file's version is its ETag, so writing the same bytes again may keep it.
  """

  scheme = 's3'
  # MinIO ignores `If-Match` on a delete, and on a write if there is no object.
  checks_versions = False
  access_advice = (
    'Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or '
    'attach a role. It needs s3:ListBucket and s3:GetObject, and, to write, '
    's3:PutObject, s3:DeleteObject and s3:AbortMultipartUpload. A '
    'requester-pays bucket also needs AWS_REQUEST_PAYER=requester.'
  )

  #: Where botocore found the credentials.
  _found_in: str | None = None

  def __init__(self, bucket: str):
    super().__init__(bucket)
    self._pays = os.environ.get('AWS_REQUEST_PAYER', '').lower() == 'requester'
    # This is botocore's own variable, for stores that refuse checksums.
    setting = os.environ.get('AWS_REQUEST_CHECKSUM_CALCULATION', '')
    self._sends_checksums = setting.lower() != 'when_required'

  def _connect(self) -> tuple[Any, bool]:
    """Returns a new botocore client, and whether it has credentials."""
    with _failures():
      session = botocore.session.Session()
      credentials = session.get_credentials()
      signed = credentials is not None
      self._found_in = credentials.method if signed else None
      config = botocore.config.Config(
        signature_version=None if signed else botocore.UNSIGNED,
        connect_timeout=_requests.TIMEOUT_SECONDS,
        read_timeout=_requests.TIMEOUT_SECONDS,
        max_pool_connections=4 * self.concurrency,
        # A hidden retry would hide that a reply was lost.
        retries={'total_max_attempts': 1},
        # botocore would send its checksums in a trailer, which many other
        # stores refuse. Ours go into a header.
        request_checksum_calculation='when_required',
        response_checksum_validation='when_required',
      )
      try:
        client = session.create_client('s3', _region(), config=config)
      except ValueError as error:
        raise OSError(f'{error}. Check AWS_ENDPOINT_URL.') from error
    client.meta.events.register('before-sign.s3', _send_at_once)
    client.meta.events.register('before-sign.s3.DeleteObjects', _add_md5)
    if self._pays:
      client.meta.events.register('before-sign.s3', _agree_to_pay)
    return client, signed

  def _spec(self, prefix: str) -> dict[str, Any]:
    if not _tensorstore_reaches(prefix):
      raise OSError(
        f'This version of TensorStore cannot read s3://{self.bucket}/{prefix}, '
        'whose name has a space, %, ? or #. Upgrade to tensorstore>=0.1.86.'
      )
    meta, context = self._client.meta, _bulk.context('s3', self.concurrency)
    # Left to search, TensorStore logs an error for each file that it lacks.
    if kind := {None: 'anonymous', 'env': 'environment'}.get(self._found_in):
      context['aws_credentials'] = {'type': kind}
    spec: dict[str, Any] = {
      'driver': 's3',
      'bucket': self.bucket,
      'path': prefix,
      'context': context,
    }
    if self._pays:
      spec['requester_pays'] = True
    # TensorStore reads no endpoint from the environment.
    if not _AMAZON.fullmatch(meta.endpoint_url):
      spec['endpoint'] = meta.endpoint_url.rstrip('/')
      spec['aws_region'] = meta.region_name
    return spec

  def request(self, operation: str, **arguments: Any) -> dict[str, Any]:
    """Calls a botocore operation on this bucket once, and returns its reply."""
    with _failures():
      return getattr(self._client, operation)(Bucket=self.bucket, **arguments)

  def checksum(self, content: bytes) -> dict[str, str]:
    """Returns the request argument with an upload's CRC32C, unless disabled."""
    if not self._sends_checksums:
      return {}
    return {'ChecksumCRC32C': _requests.crc32c(content)}

  def _bulk_read(self, key: str, span: range) -> bytes | None:
    return super()._bulk_read(key, span) if _tensorstore_reaches(key) else None

  def _bulk_write(self, key: str, parts: Iterable[_base.Data]) -> bool:
    # TensorStore signs the SHA-256 of what it sends, which the store checks.
    return _tensorstore_reaches(key) and super()._bulk_write(key, parts)

  def _head(self, key: str) -> _base.Entry:
    head = self.request('head_object', Key=key)
    return _entry(head, head['ContentLength'])

  def _get(self, key: str, span: range | None) -> bytes:
    options = {'Range': f'bytes={span[0]}-{span[-1]}'} if span else {}
    reply = self.request('get_object', Key=key, **options)
    with _failures(), contextlib.closing(reply['Body']) as body:
      if 'gzip' in reply.get('ContentEncoding', ''):
        raise _requests.compressed(f's3://{self.bucket}/{key}')
      content = body.read()
    if span and 'ContentRange' not in reply:
      return content[span.start : span.stop]
    return content

  def _page(
    self, prefix: str, deep: bool, limit: int, token: str | None
  ) -> _objects.Page:
    options = {} if deep else {'Delimiter': '/'}
    if token:
      options['ContinuationToken'] = token
    page = self.request(
      'list_objects_v2', Prefix=prefix, MaxKeys=limit, **options
    )
    folders = [x['Prefix'] for x in page.get('CommonPrefixes', ())]
    entries = dict.fromkeys(folders, _base.Entry(is_folder=True))
    for item in page.get('Contents', ()):
      entries[item['Key']] = _entry(item, item['Size'])
    token = page.get('NextContinuationToken')
    if page.get('IsTruncated', True) and not token:
      raise _requests.Failure(200, 'The reply is no listing of ListObjectsV2')
    return entries, token

  def _put(self, key: str, content: bytes, version: str | None) -> None:
    options = {**_condition(version), **self.checksum(content)}
    self.request('put_object', Key=key, Body=content, **options)

  def _begin(self, key: str, version: str | None) -> _objects.Upload:
    options = {'ChecksumAlgorithm': 'CRC32C'} if self._sends_checksums else {}
    reply = self.request('create_multipart_upload', Key=key, **options)
    return _MultipartUpload(self, key, version, reply['UploadId'])

  def _delete(self, key: str, version: str | None) -> None:
    self.request('delete_object', Key=key, **_condition(version))

  def _delete_all(self, keys: Sequence[str]) -> None:
    def delete() -> None:
      batch = {'Objects': [{'Key': key} for key in keys], 'Quiet': True}
      reply = self.request('delete_objects', Delete=batch)
      for error in reply.get('Errors', ()):
        if error.get('Code') != 'NoSuchKey':
          raise _failure(400, error)

    self._retry(delete)


class _MultipartUpload(_objects.Upload):
  """Uploads an object's blocks in parallel, as an S3 multipart upload."""

  def __init__(
    self, storage: S3Storage, key: str, version: str | None, upload: str
  ):
    self._storage, self._key, self._version = storage, key, version
    self._upload = upload
    self._parts: dict[int, dict[str, Any]] = {}

  def send(self, number: int, block: bytes) -> None:
    part = {'PartNumber': number + 1, **self._storage.checksum(block)}
    reply = self._storage.request(
      'upload_part', Key=self._key, UploadId=self._upload, Body=block, **part
    )
    self._parts[number] = {**part, 'ETag': reply['ETag']}

  def finish(self, number: int, block: bytes) -> None:
    parts = [self._parts[n] for n in range(number + 1)]
    self._storage.request(
      'complete_multipart_upload',
      Key=self._key,
      UploadId=self._upload,
      MultipartUpload={'Parts': parts},
      **_condition(self._version),
    )

  def abort(self) -> None:
    self._storage.request(
      'abort_multipart_upload', Key=self._key, UploadId=self._upload
    )


@contextlib.contextmanager
def _failures() -> Iterator[None]:
  """Converts botocore's exceptions in the `with` block into `Failure`s."""
  errors = botocore.exceptions
  try:
    yield
  except errors.ClientError as error:
    status = error.response['ResponseMetadata']['HTTPStatusCode']
    raise _failure(status, error.response.get('Error', {})) from error
  except (
    errors.ConnectionError,
    errors.HTTPClientError,
    errors.IncompleteReadError,
  ) as error:
    raise _requests.Failure(None, str(error)) from error
  except errors.ParamValidationError as error:
    raise _requests.Failure(400, str(error)) from error
  except errors.BotoCoreError as error:  # A profile, a token, a config file.
    outage = errors.CredentialRetrievalError, errors.MetadataRetrievalError
    is_transient = isinstance(error, outage)
    raise _requests.CredentialsFailure(str(error), is_transient) from error


def _failure(status: int, error: dict[str, str]) -> _requests.Failure:
  """Converts the status and the error of an S3 reply into a `Failure`."""
  code = error.get('Code', '')
  text = error.get('Message') or code
  if code not in _TRANSIENT and 'checksum' in text.lower():
    text += '. To send none, set AWS_REQUEST_CHECKSUM_CALCULATION=when_required'
  return _requests.Failure(
    403 if code in _DENIED else status, text, code in _TRANSIENT
  )


def _condition(version: str | None) -> dict[str, str]:
  """Returns the arguments that make a request depend on an object's ETag."""
  if version is None:
    return {}
  return {'IfMatch': version} if version else {'IfNoneMatch': '*'}


def _region() -> str | None:
  """Returns `$AWS_REGION`, which botocore ignores unlike other AWS tools."""
  return os.environ.get('AWS_REGION') or None


def _entry(item: dict[str, Any], size: int) -> _base.Entry:
  """Converts an object's metadata from an S3 reply into an `Entry`."""
  return _base.Entry(
    is_folder=False,
    size=size,
    version=item['ETag'],
    modified=item['LastModified'].timestamp(),
  )


def _tensorstore_reaches(key: str) -> bool:
  """Returns whether the installed TensorStore can access this S3 key.

  Versions before 0.1.86 put some characters into the URL without escaping them.
  """
  return not re.search('[ %?#]', key) or _tensorstore_version() >= (0, 1, 86)


@functools.cache
def _tensorstore_version() -> tuple[int, ...]:
  version = importlib.metadata.version('tensorstore')
  return tuple(map(int, re.findall('[0-9]+', version)))


def _agree_to_pay(request: Any, **_: Any) -> None:
  """Adds the header that a requester-pays bucket demands to a request."""
  del request.headers['x-amz-request-payer']
  request.headers['x-amz-request-payer'] = 'requester'


def _send_at_once(request: Any, **_: Any) -> None:
  """Removes `Expect: 100-continue` from an upload, to save a round trip."""
  del request.headers['Expect']


def _add_md5(request: Any, **_: Any) -> None:
  """Adds a `Content-MD5` header, on which some S3-compatible stores insist."""
  digest = hashlib.md5(request.body, usedforsecurity=False).digest()
  del request.headers['Content-MD5']
  request.headers['Content-MD5'] = base64.b64encode(digest).decode()
