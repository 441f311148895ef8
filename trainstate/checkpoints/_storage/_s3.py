"""Amazon S3, and the stores that speak its protocol, through botocore."""

import base64
from collections.abc import Iterator, Sequence
import contextlib
import hashlib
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

_AMAZON = re.compile(r'https://s3(\.[a-z0-9-]+)?\.amazonaws\.com')
_PASSING = frozenset({
  'ConditionalRequestConflict',
  'InternalError',
  'OperationAborted',
  'RequestTimeout',
  'ServiceUnavailable',
  'SlowDown',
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
    's3:PutObject, s3:DeleteObject and s3:AbortMultipartUpload.'
  )

  #: Where botocore found the credentials.
  _found_in: str | None = None

  def _connect(self) -> tuple[Any, bool]:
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
        # Many other stores refuse the checksums that are sent by default.
        request_checksum_calculation='when_required',
        response_checksum_validation='when_required',
      )
      try:
        client = session.create_client('s3', _region(), config=config)
      except ValueError as error:
        raise OSError(f'{error}. Check AWS_ENDPOINT_URL.') from error
    client.meta.events.register('before-sign.s3', _send_at_once)
    client.meta.events.register('before-sign.s3.DeleteObjects', _add_md5)
    return client, signed

  def _spec(self, prefix: str) -> dict[str, Any]:
    meta, context = self._client.meta, _bulk.context('s3', self.concurrency)
    # Left to search, TensorStore logs an error for each file that it lacks.
    if kind := {None: 'anonymous', 'env': 'environment'}.get(self._found_in):
      context['aws_credentials'] = {'type': kind}
    spec = {
      'driver': 's3',
      'bucket': self.bucket,
      'path': prefix,
      'context': context,
    }
    # TensorStore reads no endpoint from the environment. At Amazon it finds
    # the bucket's region by itself.
    if not _AMAZON.fullmatch(meta.endpoint_url):
      spec['endpoint'] = meta.endpoint_url.rstrip('/')
      spec['aws_region'] = meta.region_name
    return spec

  def request(self, operation: str, **arguments: Any) -> dict[str, Any]:
    """Makes one request about this bucket."""
    with _failures():
      return getattr(self._client, operation)(Bucket=self.bucket, **arguments)

  def _head(self, key: str) -> _base.Entry:
    head = self.request('head_object', Key=key)
    return _entry(head, head['ContentLength'])

  def _get(self, key: str, span: range | None) -> bytes:
    options = {'Range': f'bytes={span[0]}-{span[-1]}'} if span else {}
    reply = self.request('get_object', Key=key, **options)
    with _failures(), contextlib.closing(reply['Body']) as body:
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
    return entries, page.get('NextContinuationToken')

  def _put(self, key: str, content: bytes, version: str | None) -> None:
    self.request('put_object', Key=key, Body=content, **_condition(version))

  def _begin(self, key: str, version: str | None) -> _objects.Upload:
    upload = self.request('create_multipart_upload', Key=key)['UploadId']
    return _MultipartUpload(self, key, version, upload)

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
  def __init__(
    self, storage: S3Storage, key: str, version: str | None, upload: str
  ):
    self._storage, self._key, self._version = storage, key, version
    self._upload = upload
    self._tags: dict[int, str] = {}

  def send(self, number: int, block: bytes) -> None:
    self._tags[number] = self._storage.request(
      'upload_part',
      Key=self._key,
      UploadId=self._upload,
      PartNumber=number + 1,
      Body=block,
    )['ETag']

  def finish(self, number: int, block: bytes) -> None:
    parts = [
      {'PartNumber': n + 1, 'ETag': self._tags[n]} for n in range(number + 1)
    ]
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
    raise _requests.Failure(401, str(error)) from error


def _failure(status: int, error: dict[str, str]) -> _requests.Failure:
  code = error.get('Code', '')
  text = error.get('Message') or code
  return _requests.Failure(
    403 if code in _DENIED else status, text, code in _PASSING
  )


def _condition(version: str | None) -> dict[str, str]:
  if version is None:
    return {}
  return {'IfMatch': version} if version else {'IfNoneMatch': '*'}


def _region() -> str | None:
  """The variable that every AWS tool but botocore reads."""
  return os.environ.get('AWS_REGION') or None


def _entry(item: dict[str, Any], size: int) -> _base.Entry:
  return _base.Entry(
    is_folder=False,
    size=size,
    version=item['ETag'],
    modified=item['LastModified'].timestamp(),
  )


def _send_at_once(request: Any, **_: Any) -> None:
  """Saves the round trip in which an upload asks whether it may go on."""
  del request.headers['Expect']


def _add_md5(request: Any, **_: Any) -> None:
  """Stores other than Amazon's may insist on this older checksum."""
  digest = hashlib.md5(request.body, usedforsecurity=False).digest()
  del request.headers['Content-MD5']
  request.headers['Content-MD5'] = base64.b64encode(digest).decode()
