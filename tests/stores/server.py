"""One local address for both stores, which counts, delays and fails requests.

`python server.py BUCKET` prints its port, and serves until its input closes.
Requests for GCS go to the fake, and the others to MinIO, once `POST /_minio`
has started it. `POST /_proxy` replaces the settings that `stores.requests`
describes, and returns the requests that were made under the previous ones.
"""

import contextlib
import http.client
import http.server
import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.parse

import fake_gcs

_HOP_HEADERS = ('connection', 'transfer-encoding')


class Server(http.server.ThreadingHTTPServer):
  request_queue_size = 512

  def __init__(self, bucket, folder):
    super().__init__(('127.0.0.1', 0), Handler)
    self.gcs = fake_gcs.FakeGcs(bucket)
    self.folder = folder
    self.minio = self.minio_port = None
    self.lock = threading.Lock()
    self.settings, self.log, self.written = {}, [], {}

  def handle_error(self, *_):
    if not isinstance(sys.exception(), ConnectionError):
      super().handle_error(*_)

  def start_minio(self, program):
    with socket.create_server(('127.0.0.1', 0)) as listener:
      port = listener.getsockname()[1]
    self.minio = subprocess.Popen(
      [program, 'server', '--quiet', '--address', f'127.0.0.1:{port}', 'data'],
      cwd=self.folder,
      stdout=subprocess.DEVNULL,
      env={
        'PATH': os.environ['PATH'],
        'HOME': self.folder,
        'MINIO_ROOT_USER': os.environ['AWS_ACCESS_KEY_ID'],
        'MINIO_ROOT_PASSWORD': os.environ['AWS_SECRET_ACCESS_KEY'],
        'MINIO_BROWSER': 'off',
        'MINIO_CALLHOME_ENABLE': 'off',
        'MINIO_UPDATE': 'off',
      },
    )
    while self.minio.poll() is None:
      try:
        socket.create_connection(('127.0.0.1', port)).close()
      except ConnectionError:
        time.sleep(0.05)
      else:
        self.minio_port = port
        return

  def gather(self, size):
    """Holds a large request back until enough others have arrived."""
    count, least = self.settings.get('gather') or (0, 0)
    if count and size >= least:
      with self.lock:
        arrived = self.settings.setdefault('arrived', [])
        enough = self.settings.setdefault('enough', threading.Event())
        arrived.append(size)
      if len(arrived) < count:
        enough.wait(20)
      enough.set()

  def fault(self, line, headers):
    """Returns what the rules do to a request, or `None` to let it pass."""
    for rule in self.settings.get('rules', ()):
      if rule.get('unless_header', '') in headers:
        continue
      if rule.setdefault('times', 1) and re.search(rule['match'], line):
        if rule.get('skip'):
          rule['skip'] -= 1
          continue
        rule['times'] -= 1
        return rule['do']
    pause = self.settings.get('per_object')
    if pause and (name := re.match(r'POST /upload.*[?&]name=([^&]*)', line)):
      if time.time() - self.written.get(name[1], 0) < pause:
        return 429
      self.written[name[1]] = time.time()
    return None


class Handler(http.server.BaseHTTPRequestHandler):
  protocol_version = 'HTTP/1.1'
  disable_nagle_algorithm = True

  def serve(self):
    start, size = time.time(), int(self.headers.get('Content-Length', 0))
    body = self.receive(size)
    if self.headers.get('Transfer-Encoding') == 'chunked':  # As from gcsfuse.
      while length := int(self.rfile.readline(), 16):
        body += self.rfile.read(length + 2)[:length]
      self.rfile.readline()
    if len(body) < size:  # A client that was killed stores nothing.
      self.close_connection = True
    elif self.path.startswith('/_'):
      self.reply(200, {}, json.dumps(self.control(json.loads(body))).encode())
    else:
      self.relay(start, body)

  do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = serve

  def receive(self, size):
    """Reads a request's body, no faster than the set rate allows."""
    if not (rate := self.server.settings.get('rate')):
      return self.rfile.read(size)
    # TensorStore starts again if an upload makes no progress for 30 seconds, so
    # a large body must not be read at once and then be held back.
    pieces, began = [], time.monotonic()
    for start in range(0, size, rate):
      stop = min(start + rate, size)
      pieces.append(self.rfile.read(stop - start))
      time.sleep(max(began + stop / rate - time.monotonic(), 0))
    return b''.join(pieces)

  def throttle(self, size):
    """Takes the time that a connection of the set rate needs for a body."""
    if rate := self.server.settings.get('rate'):
      time.sleep(size / rate)

  def control(self, argument):
    server = self.server
    if self.path == '/_minio':
      server.start_minio(argument)
      return server.minio_port
    with server.lock:
      log, server.log, server.settings = server.log, [], argument
    return log

  def relay(self, start, body):
    """Answers a request from its store or with a fault, and logs it."""
    line = f'{self.command} {urllib.parse.unquote(self.path)}'
    with self.server.lock:
      fault = self.server.fault(line, self.headers)
    time.sleep(self.server.settings.get('latency', 0))
    # Google's XML API has S3's URLs, and only S3's are signed in this way.
    is_gcs = '/storage/v1/' in self.path or (
      re.search('[?]upload(s|Id=)', self.path)
      and not self.headers.get('Authorization', '').startswith('AWS')
    )
    is_gcs = is_gcs or 'x-goog-api-client' in self.headers  # As from gcsfuse.
    if fault == 'flip_bit':
      middle = len(body) // 2
      body = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]
    if isinstance(fault, int):
      reply = fake_gcs.error(fault) if is_gcs else (fault, {}, b'')
    elif isinstance(fault, list):
      reply = fault[0], {}, fault[1].encode()
    elif fault == 'drop_request':
      reply = None, {}, b''
    elif is_gcs:
      reply = self.server.gcs.serve(self.command, self.path, self.headers, body)
    else:
      reply = self.forward(body)
    self.throttle(len(reply[2]))
    size = max(len(body), len(reply[2]))
    self.server.gather(math.inf if fault == 'gather' else size)
    row = {
      'line': line,
      'status': reply[0],
      'fault': fault,
      'start': start,
      'end': time.time(),
      'sent': len(body),
      'received': len(reply[2]),
      'agent': self.headers.get('User-Agent', ''),
      'signed': 'Authorization' in self.headers,
      'headers': {k.lower(): v for k, v in self.headers.items()},
    }
    with self.server.lock:
      self.server.log.append(row)
    if fault in ('drop_request', 'drop_reply', 'cut_reply'):
      self.close_connection = True
    if fault not in ('drop_request', 'drop_reply'):
      self.reply(*reply, cut=fault == 'cut_reply')

  def forward(self, body):
    if not self.server.minio_port:
      return 404, {}, b''
    # `Host` is kept, so that the signature holds.
    headers = {k: v for k, v in self.headers.items() if k.lower() != 'expect'}
    # Each request has its own connection, because MinIO closes one that has
    # been idle for 30 seconds. A request that failed on it would use up its
    # fault, and would be missing from the log.
    minio = http.client.HTTPConnection('127.0.0.1', self.server.minio_port)
    with contextlib.closing(minio):
      minio.request(self.command, self.path, body, headers)
      response = minio.getresponse()
      return response.status, dict(response.getheaders()), response.read()

  def reply(self, status, headers, body, cut=False):
    self.send_response_only(status)
    for name, value in {'Content-Length': len(body), **headers}.items():
      if name.lower() not in _HOP_HEADERS:
        self.send_header(name, value)
    self.end_headers()
    if self.command != 'HEAD':
      self.wfile.write(body[: len(body) // 2] if cut else body)

  def log_message(self, *_):
    pass


def main():
  with tempfile.TemporaryDirectory() as folder:
    server = Server(sys.argv[1], folder)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_address[1], flush=True)
    try:
      sys.stdin.read()
    finally:
      if server.minio:
        server.minio.kill()
        server.minio.wait()


if __name__ == '__main__':
  main()
