"""Reads and writes `manifest.json`, which makes a folder a checkpoint."""

import base64
from collections.abc import Callable, Iterable, Iterator
import contextlib
import json
from typing import Any

from etils import epath
import numpy as np
import xxhash

from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _json
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _files

FILE = 'manifest.json'
FORMAT = 'trainstate'
VERSION = 2
ALGORITHM = 'xxh3_64'

_REQUIRED = {'data', 'step', 'optimizer', 'metadata', 'metrics', 'iterators'}
_EMPTY_KINDS = ('none', 'unused', 'empty', 'empty_mapping')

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
  """Returns the bytes that the checksum covers: the JSON in a fixed format.

  So a manifest stays valid if an editor reformats it.
  """
  content = {key: value for key, value in document.items() if key != 'checksum'}
  return json.dumps(content, sort_keys=True, separators=(',', ':')).encode()


def encode(content: dict[str, Any]) -> bytes:
  """Returns a manifest's bytes, or raises if they are too many for a reader."""
  text = _canonical(
    {
      'format': FORMAT,
      'version': VERSION,
      'checksum_algorithm': ALGORITHM,
      **content,
    }
  )
  text = b'{"checksum":"%s",' % checksum(text).encode() + text[1:]
  if len(text) > _files.MAX_JSON_BYTES:
    raise _errors.CheckpointError(
      f'The manifest would have {len(text):,} bytes, over the limit of '
      f'{_files.MAX_JSON_BYTES >> 20} MiB. Keep large metadata, strings and '
      'data positions in arrays.'
    )
  return text


def read(
  folder: epath.Path, entry: _base.Entry | None = None
) -> dict[str, Any]:
  """Reads and verifies a folder's manifest. Passing `entry` saves a `stat`."""
  file = folder / FILE
  _files.check_link(file, folder)
  document = _files.read_json(file, entry)
  with _errors.parsing(file):
    if document['version'] > VERSION:
      raise _errors.CheckpointError(
        f'{file} has format version {document["version"]}, which is newer than '
        f'version {VERSION} that this release reads. Upgrade trainstate.'
      )
    if document['checksum'] != checksum(_canonical(document)):
      raise ValueError('its content does not match its checksum')
  with interpreting(file):
    named = document['format'], document['checksum_algorithm']
    if named != (FORMAT, ALGORITHM):
      raise ValueError('it names an unknown format or checksum algorithm')
    _check_types(document)
  return document


def positions_by_name(entry: Any) -> dict[Any, Any]:
  """Returns one process's entry in `iterators` as a dict of data positions.

  The position of a single iterator has the name `None`.
  """
  return entry if isinstance(entry, dict) else {None: entry}


def _check_types(document: dict[str, Any]) -> None:
  """Raises a `ValueError` unless each key has the type that readers expect."""
  if absent := _REQUIRED - document.keys():
    raise ValueError(f'it lacks {sorted(absent)}')
  _json.check_types(
    document,
    data=str,
    step=int | None,
    optimizer=str | None,
    metadata=dict,
    metrics=dict,
    iterators=list,
    leaves=list,
    files=dict,
  )
  for entry in document['iterators']:
    for position in positions_by_name(entry).values():
      for file in [] if isinstance(position, str) else position:
        types = [type(file[x]) for x in ('name', 'file', 'size', 'checksum')]
        if types != [str, str, int, str]:
          raise ValueError('it lists the file of a data position wrongly')
      if not isinstance(position, str | list):
        raise ValueError('a data position is neither text nor a list of files')


@contextlib.contextmanager
def interpreting(file: object) -> Iterator[None]:
  """Reports errors in the block as a manifest that this release cannot read.

  The manifest has matched its checksum, so the error is not a `DamagedError`.
  """
  try:
    yield
  except _errors.MALFORMED as error:
    if type(error) is _errors.CheckpointError:
      raise
    raise _errors.CheckpointError(
      f'{file} is intact, but this process cannot interpret it '
      f'({_errors.reason(error).removesuffix(" The file is damaged.")}). '
      'Use the versions of trainstate and JAX that wrote it, or later ones.'
    ) from error


def metrics(manifest: dict[str, Any]) -> dict[str, float]:
  return {name: float(value) for name, value in manifest['metrics'].items()}


def check_readable(leaves: Iterable[_leaves.Leaf]) -> None:
  """Raises unless a reader would get each array's shape and dtype back."""
  # It is enough to check one leaf of each kind, shape, dtype and axis names.
  sorts = {(x.kind, x.shape, x.dtype, x.axes): x for x in leaves if x.is_array}
  for leaf in sorts.values():
    try:
      record = json.loads(json.dumps(encode_leaf(leaf)))
      if decode_leaf(record, 'It').dtype != leaf.dtype:
        raise ValueError(f'its type, {leaf.dtype}, has no name of its own')
    except _errors.MALFORMED as error:
      raise _errors.CheckpointError(
        f'`{_serialization.path_of(leaf.keys)}`, of type {leaf.dtype} and '
        f'shape {leaf.shape}, could not be read back. An array may have up to '
        f'32 dimensions and {_leaves.MAX_LEAF_BYTES >> 40} TiB, a type that '
        "NumPy knows by name or a PRNG key of JAX's own, and strings for axis "
        'names.'
      ) from error


def encode_leaf(leaf: _leaves.Leaf) -> dict[str, Any]:
  """Returns the JSON record that describes a leaf in a manifest."""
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
  """Checks a manifest's record of a leaf, and returns the `Leaf`."""
  keys, containers = tuple(record['keys']), tuple(record['containers'])
  kind, axes, value = record['kind'], record.get('axes'), record.get('type')
  if len(keys) > _serialization.MAX_DEPTH or not (
    set(map(type, keys)) <= {str, int}
    and list(map(type, containers)) == [str] * len(keys)
  ):
    raise ValueError(f'a leaf has the keys {keys!r:.200}')
  _json.check_types(record, type=str, role=str, owner=str, weak=bool)
  shape: tuple[int, ...] = ()
  dtype: Any = None
  if kind == 'python':
    _, decode = _CODECS[record['type']]
    value = decode(record['value'])
    dtype = np.dtype(type(value))
  elif kind in _leaves.ARRAY_KINDS:
    array = _leaves.array_leaf(
      keys, containers, record['shape'], record['dtype'], file
    )
    shape, value = array.shape, record.get('implementation')
    dtype = _trees.key_dtype(value) if kind == 'key' else array.dtype
  elif kind not in _EMPTY_KINDS:
    raise ValueError(f'a leaf is of the unknown kind {kind!r:.40}')
  if axes is not None:
    axes = tuple([tuple(x) if isinstance(x, list) else x for x in axes])
  weak, role = record.get('weak', False), record.get('role')
  return _leaves.Leaf(
    keys,
    containers,
    kind,
    shape,
    dtype,
    axes,
    value,
    weak,
    role,
    record.get('owner'),
  )
