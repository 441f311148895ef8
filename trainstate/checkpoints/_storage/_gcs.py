"""Google Cloud Storage, through its JSON API.

Credentials come from google-auth. The `google-cloud-storage` client is not
used: it starts threads of its own, which a save at exit cannot do, and keeps
only ten connections.
"""

import datetime
import os
from typing import Any
import urllib.parse
from xml.etree import ElementTree

import google.auth
import google.auth.exceptions
import google.auth.transport.requests
import requests

from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _bulk
from trainstate.checkpoints._storage import _objects
from trainstate.checkpoints._storage import _requests

_GOOGLE = 'https://storage.googleapis.com'
_SCOPE = 'https://www.googleapis.com/auth/devstorage.read_write'
_FIELDS = 'name,size,generation,updated'


class GcsStorage(_objects.BucketStorage[requests.Session]):
  """A `gs://` bucket. A file's version is its generation."""

  scheme = 'gs'
  access_advice = (
    'Run `gcloud auth application-default login` or set '
    'GOOGLE_APPLICATION_CREDENTIALS, and give that account '
    'roles/storage.objectUser on the bucket (objectViewer, to read only). A VM '
    'also needs an access scope that lets it write to storage.'
  )

  def __init__(self, bucket: str):
    super().__init__(bucket)
    self._emulator = _url('STORAGE_EMULATOR_HOST')
    self._tensorstore_url = _url('TENSORSTORE_GCS_HTTP_URL') or _GOOGLE
    self._url = self._emulator or self._tensorstore_url
    self._objects = f'storage/v1/b/{_quote(bucket)}/o'

  def _connect(self) -> tuple[requests.Session, bool]:
    session, signed = requests.Session(), False
    if not self._emulator:
      try:
        credentials, _ = google.auth.default(scopes=[_SCOPE])
      except google.auth.exceptions.DefaultCredentialsError as error:
        if os.environ.get('GOOGLE_APPLICATION_CREDENTIALS'):
          raise _requests.Failure(401, str(error)) from error
      else:
        session = google.auth.transport.requests.AuthorizedSession(credentials)
        signed = True
    pool = requests.adapters.HTTPAdapter(pool_maxsize=4 * self.concurrency)
    session.mount(self._url, pool)
    return session, signed

  def _spec(self, prefix: str) -> dict[str, Any]:
    if self._url != self._tensorstore_url:
      raise OSError(
        f'STORAGE_EMULATOR_HOST is {self._url}, but TensorStore would go to '
        f'{self._tensorstore_url}. Set TENSORSTORE_GCS_HTTP_URL to the same.'
      )
    return {
      'driver': 'gcs',
      'bucket': self.bucket,
      'path': prefix,
      'context': _bulk.context('gcs', self.concurrency),
    }

  def request(
    self, method: str, url: str, parse: bool = False, **options: Any
  ) -> Any:
    """Makes one request, and returns the response or its parsed JSON."""
    try:
      response = self._client.request(
        method,
        url if '://' in url else f'{self._url}/{url}',
        timeout=_requests.TIMEOUT_SECONDS,
        allow_redirects=False,
        **options,
      )
      status = response.status_code
      if status >= 300 and status != 308:
        raise _requests.Failure(status, _message(response))
      return response.json() if parse else response
    except (
      requests.RequestException,
      google.auth.exceptions.TransportError,
    ) as error:
      raise _requests.Failure(None, str(error)) from error
    except google.auth.exceptions.GoogleAuthError as error:
      raise _requests.Failure(401, str(error), error.retryable) from error

  def _object(self, key: str) -> str:
    return f'{self._objects}/{_quote(key)}'

  def _head(self, key: str) -> _base.Entry:
    url, query = self._object(key), {'fields': _FIELDS}
    return _entry(self.request('GET', url, parse=True, params=query))

  def _get(self, key: str, span: range | None) -> bytes:
    headers = {'Range': f'bytes={span[0]}-{span[-1]}'} if span else {}
    response = self.request(
      'GET', self._object(key), params={'alt': 'media'}, headers=headers
    )
    if span and response.status_code != 206:  # As for objects stored gzipped.
      return response.content[span.start : span.stop]
    return response.content

  def _page(
    self, prefix: str, deep: bool, limit: int, token: str | None
  ) -> _objects.Page:
    query = {
      'prefix': prefix,
      'delimiter': None if deep else '/',
      'maxResults': limit,
      'pageToken': token,
      'fields': f'items({_FIELDS}),prefixes,nextPageToken',
    }
    page = self.request('GET', self._objects, parse=True, params=query)
    entries = dict.fromkeys(page.get('prefixes', ()), _base.Entry(True))
    entries.update({x['name']: _entry(x) for x in page.get('items', ())})
    return entries, page.get('nextPageToken')

  def _insert(
    self, kind: str, key: str, content: bytes, version: str | None
  ) -> requests.Response:
    return self.request(
      'POST',
      f'upload/{self._objects}',
      params={'uploadType': kind, 'name': key, **_condition(version)},
      data=content,
      headers={'Content-Type': 'application/octet-stream'} if content else {},
    )

  def _put(self, key: str, content: bytes, version: str | None) -> None:
    self._insert('media', key, content, version)

  def _begin(self, key: str, version: str | None) -> _objects.Upload:
    if version is None:  # A multipart upload cannot have a condition.
      url = f'{_quote(self.bucket)}/{urllib.parse.quote(key)}'
      try:
        return _MultipartUpload(self, url)
      except _requests.Failure as failure:
        # Emulators lack that API, and an older role may lack the right to it.
        if failure.passing:
          raise
    response = self._insert('resumable', key, b'', version)
    return _ResumableUpload(self, response.headers['Location'])

  def _delete(self, key: str, version: str | None) -> None:
    self.request('DELETE', self._object(key), params=_condition(version))


class _MultipartUpload(_objects.Upload):
  """Sends blocks at once. Only the XML API can, and it works as S3's does."""

  def __init__(self, storage: GcsStorage, url: str):
    self._storage = storage
    kind = {'Content-Type': 'application/octet-stream'}
    reply = storage.request('POST', f'{url}?uploads', headers=kind).content
    try:
      upload = ElementTree.fromstring(reply).findtext('{*}UploadId')
    except ElementTree.ParseError:
      upload = None
    if not upload:
      raise _requests.Failure(501, 'The reply names no multipart upload')
    self._url = f'{url}?uploadId={_quote(upload)}'
    self._tags: dict[int, str] = {}

  def send(self, number: int, block: bytes) -> None:
    url = f'{self._url}&partNumber={number + 1}'
    response = self._storage.request('PUT', url, data=block)
    self._tags[number] = response.headers['ETag']

  def finish(self, number: int, block: bytes) -> None:
    parts = ElementTree.Element('CompleteMultipartUpload')
    for n in range(number + 1):
      part = ElementTree.SubElement(parts, 'Part')
      ElementTree.SubElement(part, 'PartNumber').text = str(n + 1)
      ElementTree.SubElement(part, 'ETag').text = self._tags[n]
    self._storage.request('POST', self._url, data=ElementTree.tostring(parts))

  def abort(self) -> None:
    self._storage.request('DELETE', self._url)


class _ResumableUpload(_objects.Upload):
  """Blocks go in order. The service skips bytes that it has already."""

  in_order = True

  def __init__(self, storage: GcsStorage, url: str):
    self._storage, self._url = storage, url
    self._start = 0  # Of the current block.
    self._stored = 0

  def send(self, number: int, block: bytes) -> None:
    end = self._start + len(block)
    while self._stored < end:
      self._put(block, '*')
    self._start = end

  def finish(self, number: int, block: bytes) -> None:
    while not self._put(block, str(self._start + len(block))):
      pass

  def abort(self) -> None:
    self._storage.request('DELETE', self._url)

  def _put(self, block: bytes, total: str) -> bool:
    """Sends what the service lacks of a block; true if the object is done."""
    rest = block[self._stored - self._start :]
    span = f'{self._stored}-{self._stored + len(rest) - 1}' if rest else '*'
    response = self._storage.request(
      'PUT',
      self._url,
      data=rest,
      headers={'Content-Range': f'bytes {span}/{total}'},
    )
    if response.status_code != 308:
      return True
    last = response.headers.get('Range', '').rpartition('-')[2]
    if not last or int(last) < self._stored:
      raise _requests.Failure(None, 'The upload made no progress')
    self._stored = int(last) + 1
    return False


def _url(variable: str) -> str:
  url = os.environ.get(variable, '').rstrip('/')
  return url if '://' in url or not url else f'http://{url}'


def _quote(name: str) -> str:
  return urllib.parse.quote(name, safe='')


def _condition(version: str | None) -> dict[str, str]:
  return {} if version is None else {'ifGenerationMatch': version or '0'}


def _entry(item: dict[str, str]) -> _base.Entry:
  return _base.Entry(
    is_folder=False,
    size=int(item['size']),
    version=item['generation'],
    modified=datetime.datetime.fromisoformat(item['updated']).timestamp(),
  )


def _message(response: requests.Response) -> str:
  try:
    return str(response.json()['error']['message'])
  except (ValueError, LookupError, TypeError):  # Downloads fail in plain text.
    return response.text or response.reason
