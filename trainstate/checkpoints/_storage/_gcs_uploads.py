"""The three kinds of upload to Google Cloud Storage. Each sends a CRC32C."""

from collections.abc import Callable, Iterator
import json
import secrets
import urllib.parse
from xml.etree import ElementTree

import requests

from trainstate.checkpoints._storage import _objects
from trainstate.checkpoints._storage import _requests

_Request = Callable[..., requests.Response]

_TYPE = 'application/octet-stream'
# GCS would otherwise serve a public object's old content for up to an hour.
_CACHING = 'no-store'


def metadata(key: str) -> dict[str, str]:
  """Returns the metadata with which an object is uploaded."""
  return {'name': key, 'contentType': _TYPE, 'cacheControl': _CACHING}


class SingleRequest:
  """A request's body with an object's metadata and content, without a copy."""

  def __init__(self, key: str, content: bytes):
    boundary = secrets.token_hex(16)
    self.headers = {'Content-Type': f'multipart/related; boundary={boundary}'}
    about = json.dumps({**metadata(key), 'crc32c': _requests.crc32c(content)})
    head = (
      f'--{boundary}\r\nContent-Type: application/json\r\n\r\n{about}\r\n'
      f'--{boundary}\r\nContent-Type: {_TYPE}\r\n\r\n'
    )
    self._parts = head.encode(), content, f'\r\n--{boundary}--'.encode()

  def __len__(self) -> int:
    return sum(map(len, self._parts))

  def __iter__(self) -> Iterator[bytes]:
    return iter(self._parts)


class MultipartUpload(_objects.Upload):
  """Uploads an object's blocks in parallel, through the S3-like XML API."""

  def __init__(self, request: _Request, url: str):
    self._request = request
    kind = {'Content-Type': _TYPE, 'Cache-Control': _CACHING}
    reply = request('POST', f'{url}?uploads', headers=kind).content
    try:
      upload = ElementTree.fromstring(reply).findtext('{*}UploadId')
    except ElementTree.ParseError:
      upload = None
    if not upload:
      raise _requests.Failure(501, 'The reply names no multipart upload')
    self._url = f'{url}?uploadId={urllib.parse.quote(upload, safe="")}'
    self._tags: dict[int, str] = {}

  def send(self, number: int, block: bytes) -> None:
    url = f'{self._url}&partNumber={number + 1}'
    checksum = {'x-goog-hash': f'crc32c={_requests.crc32c(block)}'}
    response = self._request('PUT', url, data=block, headers=checksum)
    self._tags[number] = response.headers['ETag']

  def finish(self, number: int, block: bytes) -> None:
    parts = ElementTree.Element('CompleteMultipartUpload')
    for n in range(number + 1):
      part = ElementTree.SubElement(parts, 'Part')
      ElementTree.SubElement(part, 'PartNumber').text = str(n + 1)
      ElementTree.SubElement(part, 'ETag').text = self._tags[n]
    self._request('POST', self._url, data=ElementTree.tostring(parts))

  def abort(self) -> None:
    self._request('DELETE', self._url)


class ResumableUpload(_objects.Upload):
  """Uploads an object's blocks in order, through the JSON API.

  It is slower than a multipart upload, but can depend on the object's version.
  """

  in_order = True

  def __init__(self, request: _Request, url: str):
    self._request, self._url = request, url
    self._start = 0  # The offset of the current block.
    self._stored = 0  # How many bytes the service has confirmed.
    self._checksum = ''  # The CRC32C of the blocks before the current one.

  def send(self, number: int, block: bytes) -> None:
    end = self._start + len(block)
    while self._stored < end:
      self._put(block, '*')
    self._start, self._checksum = end, _requests.crc32c(block, self._checksum)

  def finish(self, number: int, block: bytes) -> None:
    while not self._put(block, str(self._start + len(block))):
      pass

  def abort(self) -> None:
    self._request('DELETE', self._url)

  def _put(self, block: bytes, total: str) -> bool:
    """Sends the rest of a block, and returns whether the object is complete.

    `total` is the size of the object with its last block, and '*' before that.
    """
    rest = block[self._stored - self._start :]
    span = f'{self._stored}-{self._stored + len(rest) - 1}' if rest else '*'
    headers = {'Content-Range': f'bytes {span}/{total}'}
    if total != '*':
      checksum = _requests.crc32c(block, self._checksum)
      headers['x-goog-hash'] = f'crc32c={checksum}'
    response = self._request('PUT', self._url, data=rest, headers=headers)
    if response.status_code != 308:
      return True
    last = response.headers.get('Range', '').rpartition('-')[2]
    if not last or int(last) < self._stored:
      raise _requests.Failure(None, 'The upload made no progress')
    self._stored = int(last) + 1
    return False
