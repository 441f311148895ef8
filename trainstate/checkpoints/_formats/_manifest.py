"""`manifest.json`, the file that makes a folder a checkpoint of format 1."""

import base64
from collections.abc import Callable
import dataclasses
import json
from typing import Any

from etils import epath
import jax
import xxhash

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._storage import _files

FILE = 'manifest.json'
VERSION = 1
ALGORITHM = 'xxh3_64'

# JSON has no NaN, no bytes, and in most readers no long integers.
_CODECS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
  'bool': (bool, bool),
  'int': (hex, lambda text: int(text, 16)),
  'float': (repr, float),
  'complex': (repr, complex),
  'str': (str, str),
  'bytes': (lambda x: base64.b64encode(x).decode(), base64.b64decode),
}


def checksum(data: Any) -> str:
  return xxhash.xxh3_64_hexdigest(data)


def _canonical(document: dict[str, Any]) -> bytes:
  """What the checksum covers: not the file, which an editor may reformat."""
  content = {key: value for key, value in document.items() if key != 'checksum'}
  return json.dumps(content, sort_keys=True, separators=(',', ':')).encode()


def write(folder: epath.Path, content: dict[str, Any]) -> None:
  document = {
    'format': 'trainstate',
    'version': VERSION,
    'checksum_algorithm': ALGORITHM,
    **content,
  }
  text = _canonical(document)
  with _files.replacing(folder / FILE) as stream:
    stream.write(b'{"checksum":"%s",' % checksum(text).encode() + text[1:])


def read(folder: epath.Path) -> dict[str, Any]:
  """The manifest, verified."""
  file = folder / FILE
  _files.check_link(file, folder)
  document = _files.read_json(file)
  with _errors.parsing(file):
    if document['version'] > VERSION:
      raise _errors.CheckpointError(
        f'{file} has format version {document["version"]}, which is newer than '
        f'version {VERSION} that this release reads. Upgrade trainstate.'
      )
    if document['checksum'] != checksum(_canonical(document)):
      raise ValueError('its content does not match its checksum')
    if document['checksum_algorithm'] != ALGORITHM:
      raise ValueError('it names an unknown checksum algorithm')
  return document


def encode_leaf(leaf: _leaves.Leaf) -> dict[str, Any]:
  record: dict[str, Any] = {
    'keys': leaf.keys,
    'containers': leaf.containers,
    'kind': leaf.kind,
  }
  if leaf.kind == 'python':
    encode, _ = _CODECS[leaf.type_name]
    record.update(type=leaf.type_name, value=encode(leaf.value))
  elif leaf.is_array:
    record.update(shape=leaf.shape, dtype=leaf.data_dtype.name, axes=leaf.axes)
    if leaf.kind == 'key':
      record['implementation'] = leaf.value
    if leaf.weak:
      record['weak'] = True
  elif leaf.value is not None:
    record['type'] = leaf.value
  if leaf.role is not None:
    record['role'] = leaf.role
  if leaf.owner is not None:
    record['owner'] = leaf.owner
  return record


def decode_leaf(record: dict[str, Any], file: Any) -> _leaves.Leaf:
  leaf = _decode_value(record, file)
  if 'role' not in record:
    return leaf
  return dataclasses.replace(
    leaf, role=record['role'], owner=record.get('owner')
  )


def _decode_value(record: dict[str, Any], file: Any) -> _leaves.Leaf:
  keys, containers = tuple(record['keys']), tuple(record['containers'])
  kind = record['kind']
  if kind == 'python':
    _, decode = _CODECS[record['type']]
    return _leaves.python_leaf(keys, containers, decode(record['value']))
  if 'shape' not in record:
    return _leaves.Leaf(keys, containers, kind, value=record.get('type'))
  leaf = _leaves.array_leaf(
    keys, containers, record['shape'], record['dtype'], file
  )
  axes, impl = record['axes'], record.get('implementation')
  if axes is not None:
    axes = tuple([tuple(x) if isinstance(x, list) else x for x in axes])
  return dataclasses.replace(
    leaf,
    kind=kind,
    dtype=jax.random.key_dtype(impl) if kind == 'key' else leaf.dtype,
    axes=axes,
    value=impl,
    weak=record.get('weak', False),
  )
