"""Reads and writes safetensors. It reads shards with an index too.

The safetensors package maps a whole local file, and has no NumPy path for fp8.
"""

from collections.abc import Collection, Iterator, Sequence
import dataclasses
import functools
import itertools
import json
import math
from typing import Any

from etils import epath
import numpy as np

from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _json
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _reading
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import _versions
from trainstate.checkpoints._formats import flat_file
from trainstate.checkpoints._formats import unsupported
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _files

INDEX_SUFFIX = '.safetensors.index.json'
MAX_HEADER_BYTES = 100_000_000

DTYPES: dict[str, np.dtype] = {
  'BOOL': np.dtype(bool),
  'BF16': np.dtype('bfloat16'),
  'C64': np.dtype(np.complex64),
  'F4': np.dtype('float4_e2m1fn'),
  'F8_E4M3': np.dtype('float8_e4m3fn'),
  'F8_E4M3FNUZ': np.dtype('float8_e4m3fnuz'),
  'F8_E5M2': np.dtype('float8_e5m2'),
  'F8_E5M2FNUZ': np.dtype('float8_e5m2fnuz'),
  'F8_E8M0': np.dtype('float8_e8m0fnu'),
  **{f'F{bits}': np.dtype(f'float{bits}') for bits in (16, 32, 64)},
  **{f'I{bits}': np.dtype(f'int{bits}') for bits in (8, 16, 32, 64)},
  **{f'U{bits}': np.dtype(f'uint{bits}') for bits in (8, 16, 32, 64)},
}
# These can be listed and not read: the format does not say how they are packed.
_SIX_BITS = {
  'F6_E2M3': np.dtype('float6_e2m3fn'),
  'F6_E3M2': np.dtype('float6_e3m2fn'),
}
_BYTE = np.dtype(np.uint8)
_METADATA = '__metadata__'
# Tensors up to this size are read together with their neighbours.
_SMALL_BYTES = 256 << 10


@dataclasses.dataclass(slots=True)
class _Tensor:
  """One tensor in a header: its dtype's code, its shape and its byte range."""

  file: flat_file.File
  code: str
  shape: tuple[int, ...]
  start: int
  size: int


def has_its_name(name: str) -> bool:
  """Returns whether a file name is that of a safetensors file or index."""
  return name.lower().endswith(('.safetensors', INDEX_SUFFIX))


def has_its_start(head: bytes) -> bool:
  """Returns whether a file's first bytes are those of a safetensors file."""
  return head[4:9] == b'\0\0\0\0{'


def looks_like(file: flat_file.File) -> bool:
  return has_its_name(file.path.name) or has_its_start(file.head)


class SafetensorsSource(_source.Source):
  """An open safetensors file or index. A `/` in a tensor's name nests it."""

  format = 'safetensors'
  reads_parts = True

  @_trees.collector_paused()
  def __init__(self, file: flat_file.File):
    super().__init__(file.path)
    if file.path.name.lower().endswith(INDEX_SUFFIX):
      with _versions.damage_confirmed(self.path, self.watched):
        tensors = self._shards(file)
      # Hosts compare these, so their order must not depend on the threads.
      self.watched = dict(sorted(self.watched.items()))
    else:
      self.metadata, tensors = _header(file)
    self._tensors: dict[str, _Tensor] = {}
    dtypes: dict[tuple[Any, ...], np.dtype] = {}  # Most tensors are alike.
    with _errors.parsing(file.path):
      for keys, tensor in zip(keys_of(tensors).values(), tensors.values()):
        shape = tensor.shape
        form = (tensor.code, shape, tensor.size)
        if (dtype := dtypes.get(form)) is None:
          dtype = dtypes[form] = _checked_dtype(keys, tensor)
        leaf = _leaves.Leaf(keys, ('dict',) * len(keys), 'array', shape, dtype)
        self._tensors[self.add(leaf)] = tensor

  def _shards(self, index: flat_file.File) -> dict[str, _Tensor]:
    """Reads the header of each file in an index, and returns all tensors."""
    folder = index.path.parent

    def open_shard(name: str) -> tuple[dict[str, Any], dict[str, _Tensor]]:
      shard = folder / _files.check_name(name, index.path)
      _files.check_link(shard, folder)
      if (entry := _files.stat(shard)) is None:
        raise _files.missing(shard)
      self.watched[shard] = entry.version
      file = flat_file.File.open(shard, entry)
      unsupported.check_file(shard, file.head)
      return _header(file)

    with _errors.parsing(index.path):
      places = _files.read_json(index.path, index.entry)['weight_map']
      names = list(dict.fromkeys(places.values()))
    headers = _threads.map(open_shard, names, _storage.of(folder).concurrency)
    shards = {name: tensors for name, (_, tensors) in zip(names, headers)}
    for metadata, _ in headers:
      self.metadata.update(metadata)
    for name, shard in places.items():
      if name not in shards[shard]:
        raise _errors.DamagedError(
          f'{index.path} lists {name!r} in {shard}, which lacks it. Download '
          'the model again.'
        )
    return {name: shards[shard][name] for name, shard in places.items()}

  def _stored(
    self, path: str, region: _regions.Region
  ) -> tuple[flat_file.Array, _regions.Region]:
    """Returns a tensor's stored array, and the part that holds `region`."""
    tensor = self._tensors[path]
    file, shape, span = tensor.file, tensor.shape, (tensor.start, tensor.size)
    if tensor.code != 'F4':
      dtype = self.entries[path].dtype
      return flat_file.Array(file, [span], shape, dtype), region
    # Two values share a byte, and rows may too: read all of the touched rows.
    row = math.prod(shape[1:])
    side = slice(region[0].start * row // 2, -(-region[0].stop * row // 2))
    return flat_file.Array(file, [span], (tensor.size,), _BYTE), (side,)

  def cost(self, path: str, region: _regions.Region) -> int:
    array, stored = self._stored(path, region)
    return array.cost(stored)

  def read_many(self, paths: Sequence[str]) -> Iterator[np.ndarray]:
    reads = [
      (size, functools.partial(self._read_run, run))
      for size, run in self._runs(paths)
    ]
    return itertools.chain.from_iterable(
      _reading.ahead(reads, self.concurrency)
    )

  def _runs(self, paths: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Yields groups of paths to read in one request, each with its size.

    Small tensors that are adjacent in a file share a group.
    """
    run: list[str] = []
    size, file, end = 0, None, 0
    for path in paths:
      x = self._tensors[path]
      small = x.size <= _SMALL_BYTES and x.code in DTYPES and x.code != 'F4'
      joins = small and x.file is file and x.start == end
      if run and (not joins or size >= _reading.SLAB_BYTES):
        yield size, run
        run, size = [], 0
      run.append(path)
      size += x.size
      file, end = x.file if small else None, x.start + x.size
    if run:
      yield size, run

  def _read_run(self, paths: list[str]) -> list[np.ndarray]:
    """Reads tensors that follow one another in a file with one request."""
    if len(paths) == 1:
      return [self.read(paths[0])]
    tensors = [self._tensors[path] for path in paths]
    first, last = tensors[0], tensors[-1]
    with _errors.translated('read', f'`{paths[0]}` from {self.path}'):
      data = first.file.read(first.start, last.start + last.size - first.start)
      return [
        np.ndarray(x.shape, DTYPES[x.code], data, x.start - first.start).copy()
        for x in tensors
      ]

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    tensor = self._tensors[path]
    file, code, shape = tensor.file, tensor.code, tensor.shape
    if code not in DTYPES:
      raise _errors.CheckpointError(
        f'`{path}` in {file.path} has the dtype {code}, which cannot be read. '
        f'Leave it out, or convert it to one of {", ".join(DTYPES)}.'
      )
    array, stored = self._stored(path, region)
    data = array.read(stored)
    if code != 'F4':
      return data
    rows = (_regions.extent(region)[0], *shape[1:])
    skip = region[0].start * math.prod(shape[1:]) % 2
    values = np.stack([data & 0xF, data >> 4], -1).reshape(-1)[skip:]
    values = values[: math.prod(rows)].reshape(rows).view(DTYPES[code])
    return values[(slice(None), *region[1:])]


def _header(file: flat_file.File) -> tuple[dict[str, Any], dict[str, _Tensor]]:
  """Parses and checks a file's header, and returns its metadata and tensors."""
  size, length = file.entry.size, int.from_bytes(file.head[:8], 'little')
  with _errors.parsing(file.path):
    if length > min(MAX_HEADER_BYTES, size - 8):
      raise ValueError(f'it claims a header of {length:,} of its {size} bytes')
    header = _json.loads(file.read(8, length))
    metadata = dict(header.pop(_METADATA, None) or {})
    if len(file.head) < size:  # Free the head: there may be many shards.
      file = dataclasses.replace(file, head=b'')
    tensors, position = {}, 0
    for name in sorted(header, key=lambda name: header[name]['data_offsets']):
      entry = header[name]
      begin, end = entry['data_offsets']
      if type(begin) is not int or type(end) is not int:
        raise ValueError(f'the offsets of {name!r:.200} are not integers')
      if begin != position or end < begin:
        raise ValueError(f'the data of {name!r:.200} does not follow the last')
      code, shape = str(entry['dtype']), tuple(entry['shape'])
      for side in shape:
        if type(side) is not int:
          raise ValueError(f'the shape of {name!r:.200} is not of integers')
      start = 8 + length + begin
      tensors[name] = _Tensor(file, code, shape, start, end - begin)
      position = end
    if 8 + length + position != size:
      raise ValueError(
        f'its header accounts for {8 + length + position:,} bytes, and it has '
        f'{size:,}'
      )
  return metadata, tensors


def keys_of(names: Collection[str]) -> dict[str, tuple[str, ...]]:
  """Returns each name's keys: nested at each `/`, unless that would clash."""
  split = {}
  for name in names:
    # A name that nests too deep keeps one key too many, and `add` refuses it.
    keys = name.split('/', _serialization.MAX_DEPTH)
    split[name] = tuple(
      map(_serialization.unescape, keys) if '%' in name else keys
    )
  if _leaves.first_clash(split.values()):
    return {name: (name,) for name in names}
  return split


def _checked_dtype(keys: tuple[str, ...], tensor: _Tensor) -> np.dtype:
  """Returns a tensor's dtype, if its shape is valid and fits its length."""
  file, code = tensor.file, tensor.code
  shape, length = tensor.shape, tensor.size
  _leaves.array_leaf(keys, (), shape, DTYPES.get(code, _BYTE), file.path)
  dtype = DTYPES.get(code, _SIX_BITS.get(code))
  if dtype is None:
    return np.dtype('V1')
  if math.prod(shape) * _bits(code) != 8 * length:
    raise _errors.DamagedError(
      f'{file.path} is damaged: it gives {"/".join(keys)!r:.200} {length} '
      f'bytes, which do not fit {code} of shape {shape}. Download it again.'
    )
  return dtype


def _bits(code: str) -> int:
  """Returns the bits in one element of the dtype with this safetensors code."""
  if code in _SIX_BITS:
    return 6
  return 4 if code == 'F4' else 8 * DTYPES[code].itemsize


def write(source: _source.Source, file: epath.Path) -> None:
  """Writes the values as one file, holding little of them at a time."""
  codes = {dtype: code for code, dtype in DTYPES.items()}

  def bits(leaf: _leaves.Leaf) -> int:
    return math.prod(leaf.data_shape) * _bits(codes[leaf.data_dtype])

  leaves = flat_file.arrays(
    source.entries,
    'safetensors',
    lambda leaf: leaf.data_dtype in codes and bits(leaf) % 8 == 0,
  )
  if _METADATA in leaves:
    why = 'whose name is reserved'
    raise flat_file.refusal(_METADATA, leaves[_METADATA], 'safetensors', why)
  header: dict[str, Any] = {
    _METADATA: {
      key: value if isinstance(value, str) else json.dumps(value)
      for key, value in source.metadata.items()
    }
  }
  # The largest item size comes first, so that every array is aligned.
  paths = sorted(leaves, key=lambda path: -leaves[path].data_dtype.itemsize)
  end = 0
  for path in paths:
    leaf = leaves[path]
    start, end = end, end + bits(leaf) // 8
    header[path] = {
      'dtype': codes[leaf.data_dtype],
      'shape': leaf.data_shape,
      'data_offsets': [start, end],
    }
  text = json.dumps(header, separators=(',', ':')).encode()
  text += b' ' * (-len(text) % 8)
  if len(text) > MAX_HEADER_BYTES:
    raise _errors.CheckpointError(
      f'The names and the metadata take {len(text):,} bytes, and safetensors '
      f'allows {MAX_HEADER_BYTES:,}. Choose another format.'
    )

  def parts() -> Iterator[_base.Data]:
    yield len(text).to_bytes(8, 'little') + text
    data = _reading.Cursor(source.scan(x for x in paths if bits(leaves[x])))
    for path in paths:
      shape, dtype = leaves[path].data_shape, leaves[path].data_dtype
      for part in data.parts(math.prod(shape) * dtype.itemsize):
        is_packed = dtype == DTYPES['F4']
        yield part[::2] & 0xF | part[1::2] << 4 if is_packed else part

  flat_file.write(source, file, parts())
