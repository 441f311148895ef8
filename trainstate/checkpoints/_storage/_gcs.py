"""Google Cloud Storage, through its JSON API.

Credentials come from google-auth. The `google-cloud-storage` client is not
used: it starts threads of its own, which a save at exit cannot do, and keeps
only ten connections.
"""

from collections.abc import Iterable
import contextlib
import datetime
import itertools
import math
import os
import threading
import time
from typing import Any
import urllib.parse

from etils import epath
import google.auth
import google.auth.credentials
import google.auth.exceptions
import google.auth.transport.requests
import requests

from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _blocks
from trainstate.checkpoints._storage import _bulk
from trainstate.checkpoints._storage import _gcs_uploads
from trainstate.checkpoints._storage import _objects
from trainstate.checkpoints._storage import _requests

_GOOGLE = 'https://storage.googleapis.com'
_SCOPE = 'https://www.googleapis.com/auth/devstorage.read_write'
_FIELDS = 'name,size,generation,updated'
# GCS throttles writes to one name, so no placeholder is written again sooner.
_PLACEHOLDER_SECONDS = 5.0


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
    self._payer = os.environ.get('GOOGLE_CLOUD_QUOTA_PROJECT')
    self._placeholders: dict[str, float] = {}  # When each was last written.

  def _connect(self) -> tuple[requests.Session, bool]:
    """Returns a new HTTP session, and whether it has Google credentials."""
    session, signed = requests.Session(), False
    if not self._emulator:
      try:
        credentials, _ = google.auth.default(scopes=[_SCOPE])
      except google.auth.exceptions.DefaultCredentialsError as error:
        if os.environ.get('GOOGLE_APPLICATION_CREDENTIALS'):
          raise _requests.CredentialsFailure(str(error)) from error
      else:
        session.auth, signed = _Signer(credentials), True
    if self._payer:
      session.headers['x-goog-user-project'] = self._payer
    pool = requests.adapters.HTTPAdapter(pool_maxsize=4 * self.concurrency)
    session.mount(self._url, pool)
    return session, signed

  def _spec(self, prefix: str) -> dict[str, Any]:
    if self._url != self._tensorstore_url:
      raise OSError(
        f'STORAGE_EMULATOR_HOST is {self._url}, but TensorStore would go to '
        f'{self._tensorstore_url}. Set TENSORSTORE_GCS_HTTP_URL to the same.'
      )
    context = _bulk.context('gcs', self.concurrency)
    if self._payer:
      context['gcs_user_project'] = {'project_id': self._payer}
    return {
      'driver': 'gcs',
      'bucket': self.bucket,
      'path': prefix,
      'context': context,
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
      # For a block of a resumable upload, a 308 is no redirect but a receipt.
      is_block = 'Content-Range' in response.request.headers
      status = response.status_code
      if status >= 300 and not (status == 308 and is_block):
        raise _failure(response)
      return response.json() if parse else response
    except requests.RequestException as error:
      raise _requests.Failure(None, str(error)) from error

  def make_folder(self, folder: epath.Path) -> None:
    """Writes an empty object `name/` for a folder and for each of its parents.

    By default, gcsfuse shows only the folders that have such a placeholder.
    """
    with self._key_of(folder) as key:
      keys, now = _placeholder_keys(key), time.monotonic()
      with self._connecting:
        recent = {
          name: then
          for name, then in self._placeholders.items()
          if now - then < _PLACEHOLDER_SECONDS
        }
        self._placeholders = {**dict.fromkeys(keys, now), **recent}
      keys = [name for name in keys if name not in recent]
      _threads.map(self._write_placeholder, keys, self.concurrency)

  def assume_folder(self, folder: epath.Path) -> None:
    with self._key_of(folder) as key, self._connecting:
      self._placeholders |= dict.fromkeys(_placeholder_keys(key), math.inf)

  def _write_placeholder(self, key: str) -> None:
    """Creates the empty object that makes a folder visible to gcsfuse."""
    try:
      self._retry(lambda: self._put(key, b'', _base.ABSENT))
    except _requests.Failure as failure:
      if failure.status != 412:  # It exists already.
        self._forget_placeholder(key)
      # A refusal is no error, since a parent may be outside of our rights.
      if failure.is_transient:
        raise

  def _forget_placeholder(self, key: str) -> None:
    """Makes the next `make_folder` write this placeholder object again."""
    with self._connecting:
      self._placeholders.pop(key, None)

  def delete_if_empty(self, folder: epath.Path) -> None:
    with contextlib.suppress(OSError), self._key_of(folder) as key:
      keys = (x for page in self._pages(f'{key}/', True, 2) for x in page)
      if list(itertools.islice(keys, 2)) == [f'{key}/']:
        self._delete_all([f'{key}/'])

  def _bulk_write(self, key: str, parts: Iterable[_base.Data]) -> bool:
    """Writes an object through TensorStore; returns whether it is intact.

    TensorStore sends no checksum, so the stored CRC32C is compared afterwards.
    """
    sent = ''

    def content() -> bytes:
      nonlocal sent
      joined = _blocks.join(parts)
      sent = _requests.crc32c(joined)
      return joined

    def stored() -> dict[str, str]:
      query = {'fields': 'crc32c'}
      return self.request('GET', self._object(key), parse=True, params=query)

    if not self._bulk.write(key, content, sum(map(len, parts))):
      return False
    found = self._fetch(key, stored)
    return found is not None and found.get('crc32c', sent) == sent

  def _object(self, key: str) -> str:
    """Returns the URL of an object, relative to the endpoint."""
    return f'{self._objects}/{_quote(key)}'

  def _head(self, key: str) -> _base.Entry:
    url, query = self._object(key), {'fields': _FIELDS}
    return _entry(self.request('GET', url, parse=True, params=query))

  def _get(self, key: str, span: range | None) -> bytes:
    headers = {'Range': f'bytes={span[0]}-{span[-1]}'} if span else {}

    def refuse_compressed(response: requests.Response, **_: Any) -> None:
      names = 'x-goog-stored-content-encoding', 'Content-Encoding'
      if response.ok and 'gzip' in map(response.headers.get, names):
        response.close()
        raise _requests.compressed(f'gs://{self.bucket}/{key}')

    response = self.request(
      'GET',
      self._object(key),
      params={'alt': 'media'},
      headers=headers,
      # A hook runs before the body is read, and a range of gzip is not valid.
      hooks={'response': [refuse_compressed] if span else []},
    )
    if span and response.status_code != 206:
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
      'fields': f'kind,items({_FIELDS}),prefixes,nextPageToken',
    }
    page = self.request('GET', self._objects, parse=True, params=query)
    if page.get('kind') != 'storage#objects':
      raise _requests.Failure(200, 'The reply is no listing of objects')
    entries = dict.fromkeys(page.get('prefixes', ()), _base.Entry(True))
    entries.update({x['name']: _entry(x) for x in page.get('items', ())})
    return entries, page.get('nextPageToken')

  def _insert(
    self, kind: str, key: str, version: str | None, **options: Any
  ) -> requests.Response:
    """Uploads an object in one request, or begins a resumable upload."""
    query = {'uploadType': kind, 'name': key, **_condition(version)}
    url = f'upload/{self._objects}'
    return self.request('POST', url, params=query, **options)

  def _put(self, key: str, content: bytes, version: str | None) -> None:
    body = _gcs_uploads.SingleRequest(key, content)
    self._insert('multipart', key, version, data=body, headers=body.headers)

  def _begin(self, key: str, version: str | None) -> _objects.Upload:
    if version is None:  # A multipart upload cannot have a condition.
      url = f'{_quote(self.bucket)}/{_quote(key)}'
      try:
        return _gcs_uploads.MultipartUpload(self.request, url)
      except _requests.Failure as failure:
        # Emulators lack that API, and an older role may lack the right to it.
        if failure.is_transient:
          raise
    metadata = _gcs_uploads.metadata(key)
    reply = self._insert('resumable', key, version, json=metadata)
    return _gcs_uploads.ResumableUpload(self.request, reply.headers['Location'])

  def _delete(self, key: str, version: str | None) -> None:
    self._forget_placeholder(key)
    self.request('DELETE', self._object(key), params=_condition(version))


class _Signer(requests.auth.AuthBase):
  """Adds the token to requests. Only one thread at a time refreshes it."""

  def __init__(self, credentials: google.auth.credentials.Credentials):
    self._credentials = credentials
    self._transport = google.auth.transport.requests.Request()
    self._lock = threading.Lock()

  def __call__(self, request: Any) -> Any:
    errors = google.auth.exceptions
    try:
      with self._lock:
        self._credentials.before_request(
          self._transport, request.method, request.url, request.headers
        )
    except errors.GoogleAuthError as error:
      # An outage of the metadata server comes wrapped in a `RefreshError`.
      causes = error, error.__cause__
      outage = any(isinstance(x, errors.TransportError) for x in causes)
      raise _requests.CredentialsFailure(
        str(error), is_transient=outage or error.retryable
      ) from error
    return request


def _url(variable: str) -> str:
  """Returns the endpoint in an environment variable as a URL; '' if unset."""
  url = os.environ.get(variable, '').rstrip('/')
  return url if '://' in url or not url else f'http://{url}'


def _placeholder_keys(key: str) -> list[str]:
  """Returns the names of the placeholders of a folder and of its parents."""
  names = key.split('/') if key else []
  return ['/'.join(names[: n + 1]) + '/' for n in range(len(names))]


def _quote(name: str) -> str:
  return urllib.parse.quote(name, safe='')


def _condition(version: str | None) -> dict[str, str]:
  """Returns the query that makes a request depend on an object's version."""
  return {} if version is None else {'ifGenerationMatch': version or '0'}


def _entry(item: dict[str, str]) -> _base.Entry:
  """Converts an object's metadata from the JSON API into an `Entry`."""
  return _base.Entry(
    is_folder=False,
    size=int(item.get('size', 0)),  # Google's emulator leaves out a zero.
    version=item['generation'],
    modified=datetime.datetime.fromisoformat(item['updated']).timestamp(),
  )


def _failure(response: requests.Response) -> _requests.Failure:
  """Converts an HTTP error response into a `Failure` with its message."""
  try:
    text = str(response.json()['error']['message'])
  except (ValueError, LookupError, TypeError):  # Downloads fail in plain text.
    text = response.text or response.reason
  if 'requester pays' in text.lower():
    text = f'Set GOOGLE_CLOUD_QUOTA_PROJECT to the project that pays. {text}'
  damaged_on_the_way = response.status_code == 400 and 'crc32c' in text.lower()
  return _requests.Failure(response.status_code, text, damaged_on_the_way)
