"""The part of Google Cloud Storage's JSON API that the clients use, in memory.

It was written from the clients' source, and never compared with the service.
"""

import base64
import datetime
import gzip
import hashlib
import http
import itertools
import json
import re
import threading
import time
import urllib.parse
from xml.etree import ElementTree

import google_crc32c

_URL = re.compile(r'(/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)')
_COPY = re.compile(r'(.*)/(rewriteTo|copyTo|moveTo)/(?:b/[^/]+/)?o/(.*)')
_PAGE = 1000


def error(status, message=None):
  message = message or http.HTTPStatus(status).phrase
  return _json({'error': {'code': status, 'message': message}}, status)


def _json(value, status=200):
  headers = {'Content-Type': 'application/json'}
  return status, headers, json.dumps(value).encode()


def _crc32c(content):
  return base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode()


def _mismatch(content, headers, metadata=None):
  """Returns an error if the request gives a checksum that is wrong."""
  given = re.search('crc32c=([^,]*)', headers.get('x-goog-hash', ''))
  given = given[1] if given else (metadata or {}).get('crc32c')
  if given not in (None, _crc32c(content)):
    return error(400, "Provided CRC32C doesn't match calculated CRC32C.")
  return None


class FakeGcs:
  """One bucket. `serve` returns a status, headers and a body."""

  def __init__(self, bucket):
    self._bucket = bucket
    self._objects = {}
    self._uploads = {}
    self._lock = threading.Lock()
    self._generations = itertools.count(time.time_ns() // 1000)

  def serve(self, method, url, headers, body):
    url = urllib.parse.urlsplit(url)
    query = url.query
    if 'tensorstore' in headers.get('User-Agent', ''):
      query = query.replace('+', '%2B')
    query = dict(urllib.parse.parse_qsl(query))
    if url.query == 'uploads' or 'uploadId' in query:
      with self._lock:
        return self._multipart(method, url.path, query, headers, body)
    if url.path.startswith(f'/{self._bucket}/'):  # gcsfuse reads through XML.
      path = url.path.replace(self._bucket, f'storage/v1/b/{self._bucket}/o', 1)
      url, query['alt'] = url._replace(path=path), 'media'
    match = _URL.fullmatch(url.path)
    if not match or match[2] != self._bucket:
      return error(404)
    with self._lock:
      if not match[3]:
        return _json({'kind': 'storage#bucket', 'name': self._bucket})
      if 'upload_id' in query:
        return self._resume(method, query['upload_id'], headers, body)
      if match[1] == '/upload':
        return self._insert(url.path, query, headers, body)
      if not match[4]:
        return self._list(query)
      if copy := _COPY.fullmatch(match[4]):
        return self._copy(*map(urllib.parse.unquote, copy.groups()), query)
      name = urllib.parse.unquote(match[4])
      return self._access(method, name, query, headers, body)

  def _refusal(self, name, query):
    now = self._objects[name][0]['generation'] if name in self._objects else '0'
    if query.get('ifGenerationMatch', now) != now:
      return error(412)
    return (304, {}, b'') if query.get('ifGenerationNotMatch') == now else None

  def _store(self, name, content, metadata=None):
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec='milliseconds')
    now = now.replace('+00:00', 'Z')
    about = {
      **(metadata or {}),
      'kind': 'storage#object',
      'bucket': self._bucket,
      'name': name,
      # Google's emulator leaves out a size of zero.
      **({'size': str(len(content))} if content else {}),
      'crc32c': _crc32c(content),
      'generation': str(next(self._generations)),
      'metageneration': '1',
      'timeCreated': now,
      'updated': now,
      'md5Hash': base64.b64encode(hashlib.md5(content).digest()).decode(),
    }
    self._objects[name] = about, content
    return about

  def _insert(self, path, query, headers, body):
    name, metadata = query.get('name'), {}
    if query['uploadType'] == 'resumable':
      key, metadata = str(next(self._generations)), json.loads(body or '{}')
      name = name or metadata['name']
      self._uploads[key] = name, query, metadata, bytearray()
      url = f'http://{headers["Host"]}{path}?uploadType=resumable'
      return 200, {'Location': f'{url}&upload_id={key}'}, b''
    if query['uploadType'] == 'multipart':
      boundary = headers['Content-Type'].split('boundary=')[1].strip('"')
      about, body = (
        re.split(rb'\r?\n\r?\n', part, maxsplit=1)[1]
        for part in body.split(f'--{boundary}'.encode())[1:3]
      )
      metadata = json.loads(about)
      name = metadata['name']
      body = body[: -2 if about.endswith(b'\r\n') else -1]
    return self._finish(name, query, headers, metadata, body)

  def _finish(self, name, query, headers, metadata, content):
    return (
      _mismatch(content, headers, metadata)
      or self._refusal(name, query)
      or _json(self._store(name, content, metadata))
    )

  def _resume(self, method, key, headers, body):
    if key not in self._uploads:
      return error(404)
    name, query, metadata, content = self._uploads[key]
    if not isinstance(content, bytearray):  # It has ended, with this reply.
      return content
    if method == 'DELETE':
      del self._uploads[key]
      return 499, {}, b''
    span, total = headers['Content-Range'].removeprefix('bytes ').split('/')
    start = len(content) if span == '*' else int(span.split('-')[0])
    if start > len(content):
      return error(400)
    content += body[len(content) - start :]
    if total == '*' or len(content) < int(total):
      stored = {'Range': f'bytes=0-{len(content) - 1}'}
      if headers.get('X-GUploader-No-308'):
        return 200, {**stored, 'X-HTTP-Status-Code-Override': '308'}, b''
      return 308, stored, b''
    reply = self._finish(name, query, headers, metadata, bytes(content))
    self._uploads[key] = name, query, metadata, reply
    return reply

  def _multipart(self, method, path, query, headers, body):
    """The XML API's multipart uploads, as Google's client makes them."""
    bucket, _, name = urllib.parse.unquote(path[1:]).partition('/')
    key = query.get('uploadId')
    if bucket != self._bucket or (key and key not in self._uploads):
      return error(404)
    if not key:
      self._uploads[key := f'{next(self._generations)}/+'] = {}
      reply = (
        '<InitiateMultipartUploadResult xmlns="http://s3.amazonaws.com/doc/'
        f'2006-03-01/"><UploadId>{key}</UploadId></InitiateMultipartUploadResult>'
      )
      return 200, {}, reply.encode()
    if method == 'PUT':
      if mismatch := _mismatch(body, headers):
        return mismatch
      tag = f'"{next(self._generations)}"'
      self._uploads[key][query['partNumber']] = tag, body
      return 200, {'ETag': tag}, b''
    sent = self._uploads.pop(key)
    if method == 'DELETE':
      return 204, {}, b''
    blocks = []
    for part in ElementTree.fromstring(body):
      tag, block = sent.get(part.findtext('PartNumber'), (None, b''))
      if tag != part.findtext('ETag') or (blocks and len(blocks[-1]) < 5 << 20):
        return error(400)
      blocks.append(block)
    self._store(name, b''.join(blocks))
    return 200, {}, b''

  def _list(self, query):
    prefix, delimiter = query.get('prefix', ''), query.get('delimiter')
    first, end = query.get('startOffset', ''), query.get('endOffset')
    rows = {}
    for name in sorted(n for n in self._objects if n.startswith(prefix)):
      if name < first or (end and name >= end):
        continue
      if delimiter and delimiter in (rest := name[len(prefix) :]):
        rows[prefix + rest.partition(delimiter)[0] + delimiter] = None
      else:
        rows[name] = self._objects[name][0]
    after = bytes.fromhex(query.get('pageToken', '')).decode()
    keys = [key for key in rows if key > after]
    page = keys[: min(_PAGE, int(query.get('maxResults', _PAGE)))]
    own = query.get('includeTrailingDelimiter') == 'true'  # A folder's object.
    items = [x for x in page if rows[x] or (own and x in self._objects)]
    reply = {
      'kind': 'storage#objects',
      'items': [self._objects[key][0] for key in items],
      'prefixes': [key for key in page if not rows[key]],
      'nextPageToken': len(page) < len(keys) and page[-1].encode().hex(),
    }
    return _json({key: value for key, value in reply.items() if value})

  def _copy(self, source, verb, target, query):
    old, content = self._objects.get(source, ({}, b''))
    generation = old.get('generation')
    if not old or query.get('sourceGeneration', generation) != generation:
      return error(404)
    if refusal := self._refusal(target, query):
      return refusal
    about = self._store(target, content, old)
    if verb == 'moveTo':
      del self._objects[source]
    done = {'done': True, 'resource': about}
    return _json(done if verb == 'rewriteTo' else about)

  def _access(self, method, name, query, headers, body):
    about, content = self._objects.get(name, ({}, b''))
    generation = about.get('generation')
    if not about or query.get('generation') not in (None, '0', generation):
      return error(404)
    if refusal := self._refusal(name, query):
      return refusal
    if method == 'DELETE':
      del self._objects[name]
      return 204, {}, b''
    if method == 'PATCH':  # gcsfuse sets a file's time in this way.
      added = json.loads(body).get('metadata', {})
      about['metadata'] = {**about.get('metadata', {}), **added}
    if query.get('alt') != 'media':
      return _json(about)
    reply = {'x-goog-generation': generation, 'x-goog-metageneration': '1'}
    if about.get('contentEncoding') == 'gzip':
      reply['x-goog-stored-content-encoding'] = 'gzip'
      if 'gzip' not in headers.get('Accept-Encoding', ''):
        return 200, reply, gzip.decompress(content)  # It ignores any range.
      reply['Content-Encoding'] = 'gzip'
    span = re.fullmatch(r'bytes=(\d*)-(\d*)', headers.get('Range', ''))
    if not span:
      return 200, reply, content
    size = len(content)
    start = int(span[1]) if span[1] else max(0, size - int(span[2]))
    stop = min(size, int(span[2]) + 1) if span[1] and span[2] else size
    if start >= size:
      return error(416)
    reply['Content-Range'] = f'bytes {start}-{stop - 1}/{size}'
    return 206, reply, content[start:stop]
