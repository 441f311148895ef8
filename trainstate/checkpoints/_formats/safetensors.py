"""Reads safetensors, from one file or from shards with an index.

The safetensors package maps a whole local file, and has no NumPy path for fp8.
"""

import itertools
import json
from typing import Any

from etils import epath
import jax.numpy as jnp
import numpy as np

from trainstate import _serialization
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import flat_file
from trainstate.checkpoints._formats import unsupported
from trainstate.checkpoints._storage import _files

INDEX_SUFFIX = '.safetensors.index.json'
MAX_HEADER_BYTES = 100_000_000

DTYPES: dict[str, np.dtype] = {
  'BOOL': np.dtype(bool),
  'BF16': np.dtype(jnp.bfloat16),
  'C64': np.dtype(np.complex64),
  'F8_E4M3': np.dtype(jnp.float8_e4m3fn),
  'F8_E5M2': np.dtype(jnp.float8_e5m2),
  'F8_E8M0': np.dtype(jnp.float8_e8m0fnu),
  **{f'F{bits}': np.dtype(f'float{bits}') for bits in (16, 32, 64)},
  **{f'I{bits}': np.dtype(f'int{bits}') for bits in (8, 16, 32, 64)},
  **{f'U{bits}': np.dtype(f'uint{bits}') for bits in (8, 16, 32, 64)},
}


def looks_like(file: epath.Path, start: bytes) -> bool:
  named = file.name.lower().endswith(('.safetensors', INDEX_SUFFIX))
  return named or start[8:10] == b'{"' or start[4:9] == b'\0\0\0\0{'


class SafetensorsSource(_source.Source):
  """Named tensors. A `/` in the names nests them."""

  format = 'safetensors'

  def __init__(self, file: epath.Path):
    super().__init__(file)
    if file.name.lower().endswith(INDEX_SUFFIX):
      tensors = self._shards(file)
    else:
      tensors = self._header(file)
    split = {name: tuple(name.split('/')) for name in tensors}
    parents = {keys[:n] for keys in split.values() for n in range(len(keys))}
    nested = parents.isdisjoint(split.values())
    self._places = {}
    for name, (shard, shape, dtype, span) in tensors.items():
      keys = (
        tuple(map(_serialization.unescape, split[name])) if nested else (name,)
      )
      leaf = _leaves.array_leaf(
        keys, ('dict',) * len(keys), shape, dtype, shard
      )
      if leaf.nbytes != span[1]:
        raise _errors.DamagedError(
          f'{shard} is damaged: it gives {name!r} {span[1]} bytes, and a shape '
          f'that needs {leaf.nbytes}. Download it again.'
        )
      self._places[self.add(leaf)] = shard, span

  def _shards(self, index: epath.Path) -> dict[str, Any]:
    headers: dict[str, Any] = {}
    tensors = {}
    with _errors.parsing(index):
      for name, stored in _files.read_json(index)['weight_map'].items():
        shard = index.parent / _files.check_name(stored, index)
        if stored not in headers:
          _files.check_link(shard, index.parent)
          headers[stored] = self._header(shard)
        if name not in headers[stored]:
          raise ValueError(f'it lists {name!r} in {stored}, which lacks it')
        tensors[name] = headers[stored][name]
    return tensors

  def _header(self, file: epath.Path) -> dict[str, Any]:
    size = file.stat().length
    stream: Any
    with file.open('rb') as stream, _errors.parsing(file):
      start = stream.read(64)
      unsupported.check_file(file, start)
      length = int.from_bytes(start[:8], 'little')
      if length > min(MAX_HEADER_BYTES, size - 8):
        raise ValueError(
          f'it claims a header of {length:,} of its {size} bytes'
        )
      stream.seek(8)
      header = json.loads(stream.read(length))
      self.metadata.update(header.pop('__metadata__', None) or {})
      tensors, position = {}, 0
      for name in sorted(header, key=lambda name: header[name]['data_offsets']):
        entry = header[name]
        if entry['dtype'] not in DTYPES:
          raise _errors.CheckpointError(
            f'{name!r} in {file} has the dtype {entry["dtype"]}, which cannot '
            f'be read. Convert it to one of {", ".join(DTYPES)}.'
          )
        begin, end = entry['data_offsets']
        if begin != position:
          raise ValueError(f'the data of {name!r} does not follow the last')
        span, position = (8 + length + begin, end - begin), end
        tensors[name] = file, list(entry['shape']), DTYPES[entry['dtype']], span
      if 8 + length + position != size:
        raise ValueError(
          f'its header accounts for {8 + length + position:,} bytes, and it '
          f'has {size:,}'
        )
    return tensors

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    file, span = self._places[path]
    return flat_file.read(file, [span], self.entries[path], region)


def write(source: _source.Source, file: epath.Path) -> None:
  """Writes the values as one file, holding one of them at a time."""
  codes = {dtype: code for code, dtype in DTYPES.items()}
  leaves = flat_file.arrays(
    source, 'safetensors', lambda x: x.data_dtype in codes
  )
  header: dict[str, Any] = {
    '__metadata__': {
      key: value if isinstance(value, str) else json.dumps(value)
      for key, value in source.metadata.items()
    }
  }
  # Widest first, so that every array is aligned.
  paths = sorted(leaves, key=lambda path: -leaves[path].data_dtype.itemsize)
  end = 0
  for path in paths:
    leaf = leaves[path]
    start, end = (
      end,
      end + (leaf.nbytes if leaf.is_array else leaf.dtype.itemsize),
    )
    header[path] = {
      'dtype': codes[leaf.data_dtype],
      'shape': leaf.data_shape,
      'data_offsets': [start, end],
    }
  text = json.dumps(header, separators=(',', ':')).encode()
  text += b' ' * (-len(text) % 8)
  data = (_leaves.as_bytes(source.read(path)) for path in paths)
  flat_file.write(
    file, itertools.chain([len(text).to_bytes(8, 'little') + text], data)
  )
