"""Writes a tree that stock Orbax restores.

The data goes into a subfolder with a new name, and then one small file commits
it: `_METADATA` in a new checkpoint, and the database's manifest in one that is
overwritten. So nothing has to be renamed, which a bucket cannot do.
"""

from collections.abc import Iterator
import contextlib
import itertools
import json
import math
import re
import secrets
from typing import Any

from etils import epath

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _reading
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _versions
from trainstate.checkpoints._formats import flat_file
from trainstate.checkpoints._formats import ocdbt
from trainstate.checkpoints._formats import zarr
from trainstate.checkpoints._formats.native import chunks
from trainstate.checkpoints._formats.orbax import reader
from trainstate.checkpoints._formats.orbax import tree
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _claim
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _local

_CHUNK_BYTES, _FILE_BYTES = 4 << 20, 1 << 30
_DATA = re.compile(r'ocdbt\.[0-9a-f]{12}')
_KEYS_FOLDER = 'array_metadatas'
_CLAIM_FILES = (_claim.FILE, _local.LOCK_FILE)
_TO = 'plain Orbax'

_Values = dict[str, bytes | ocdbt.Location]


def has_only_leftovers(names: set[str]) -> bool:
  """Returns whether a folder has only what an interrupted first write left."""
  ours = {
    ocdbt.MANIFEST,
    reader.PENDING_FILE,
    reader.STRINGS_FILE,
    _KEYS_FOLDER,
  }
  rest = {
    name
    for name in names
    if not (_local.PARTIAL.fullmatch(name) or name in _CLAIM_FILES)
  }
  data = set(filter(_DATA.fullmatch, rest))
  return rest - data <= (ours if data else set())


def write(source: _source.Source, folder: epath.Path) -> None:
  """Writes the tree one value at a time, in place of any Orbax tree there."""
  arrays = _arrays(source)
  files = _descriptions(source, arrays)
  storage, data = _storage.of(folder), f'ocdbt.{secrets.token_hex(6)}'
  _old_entries(folder)
  with contextlib.ExitStack() as stack:
    stack.callback(storage.delete_if_empty, folder)
    claim = stack.enter_context(_claim.Claim(folder))
    old = _old_entries(folder)
    _finish_overwrite(folder, old)
    try:
      storage.make_folder(folder / data)
      manifest = _write_database(source, arrays, folder, data)
      _versions.confirm_reads(source)
      claim.check()
    except BaseException:
      with contextlib.suppress(OSError):
        storage.delete_folder(folder / data)
      raise
    pending = {'manifest': manifest.hex(), 'files': files}
    storage.write(folder / reader.PENDING_FILE, [json.dumps(pending).encode()])
    storage.write(folder / ocdbt.MANIFEST, [manifest])
    claim.check()
    for name in old.keys() - {ocdbt.MANIFEST, tree.FILE, reader.PENDING_FILE}:
      delete = storage.delete_folder if old[name].is_folder else storage.delete
      delete(folder / name)
    _put_in_place(folder, files)


def _old_entries(folder: epath.Path) -> dict[str, _base.Entry]:
  """Lists what a write will replace, which has to be an Orbax checkpoint."""
  entry, old = _files.stat(folder), _files.children(folder)
  if (entry and not entry.is_folder) or not (
    tree.FILE in old or has_only_leftovers(set(old))
  ):
    raise _errors.CheckpointError(
      f'{folder} is not an Orbax checkpoint, so it is not replaced. Choose '
      'another path.'
    )
  return {name: x for name, x in old.items() if name not in _CLAIM_FILES}


def _finish_overwrite(folder: epath.Path, old: dict[str, _base.Entry]) -> None:
  """Completes an interrupted overwrite, before the next one begins."""
  if tree.FILE in old and (files := reader.pending_files(folder, old)):
    _storage.of(folder).delete(folder / 'checkpoint')
    _put_in_place(folder, files)
    old.update(_old_entries(folder))


def _put_in_place(folder: epath.Path, files: dict[str, Any]) -> None:
  """Writes the JSON files, `_METADATA` last, and deletes the pending record."""
  storage = _storage.of(folder)
  for name in sorted(files, key=lambda name: name == tree.FILE):
    _files.check_link((folder / name).parent, folder)
    storage.make_folder((folder / name).parent)
    storage.write(folder / name, [json.dumps(files[name]).encode()])
  storage.delete(folder / reader.PENDING_FILE)


def _arrays(source: _source.Source) -> dict[str, _leaves.Leaf]:
  """Returns the leaves to write as arrays, or raises for unsupported ones."""
  names: dict[str, str] = {}
  for path, leaf in source.entries.items():
    name = tree.array_name(leaf.keys)
    if not name or name.endswith('/'):
      raise flat_file.refusal(path, leaf, _TO, 'which has no usable name')
    # Orbax joins keys with '.', so 'a.b' and ('a', 'b') would share one array.
    if leaf.is_value and (other := names.setdefault(name, path)) != path:
      raise flat_file.refusal(path, leaf, _TO, f'which clashes with `{other}`')
  arrays = flat_file.arrays(
    {k: x for k, x in source.entries.items() if not _is_string(x)},
    _TO,
    lambda x: bool(zarr.dtype_code(x.data_dtype)) and 0 not in x.shape,
  )
  if not arrays:
    raise _errors.CheckpointError(
      f'{source.path} holds no array, and {_TO} needs one. Choose another '
      'format.'
    )
  return arrays


def _is_string(leaf: _leaves.Leaf) -> bool:
  return leaf.kind == 'python' and isinstance(leaf.value, str)


def _descriptions(
  source: _source.Source, arrays: dict[str, _leaves.Leaf]
) -> dict[str, Any]:
  """Returns the JSON documents that describe the tree, by file name."""
  leaves = source.entries.values()
  files = {tree.FILE: tree.encode((_keys(x), _type(x)) for x in leaves)}
  if strings := list(filter(_is_string, leaves)):
    files[reader.STRINGS_FILE] = {
      tree.array_name(leaf.keys): leaf.value for leaf in strings
    }
  if any(leaf.kind == 'key' for leaf in leaves):
    files[f'{_KEYS_FOLDER}/process_0'] = {
      'array_metadatas': list(map(_array_metadata, arrays.values()))
    }
  return files


def _keys(leaf: _leaves.Leaf) -> _leaves.Keys:
  """Returns a leaf's keys for Orbax: strings, or indices in sequences."""
  return tuple(
    key if container in ('list', 'tuple') else str(key)
    for key, container in zip(leaf.keys, leaf.containers)
  )


def _type(leaf: _leaves.Leaf) -> str:
  """Returns Orbax's name for the type of a leaf."""
  if leaf.is_array:  # Orbax restores NumPy arrays on any devices, or on none.
    return 'np.ndarray'
  if leaf.kind == 'python':
    return 'string' if _is_string(leaf) else 'scalar'
  if leaf.kind == 'empty_mapping':
    return 'Dict'
  return {'list': 'List', 'tuple': 'Tuple'}.get(leaf.value, 'None')


def _array_metadata(leaf: _leaves.Leaf) -> dict[str, Any]:
  """Returns Orbax's record of an array, which says whether it is a PRNG key."""
  return {
    'array_metadata': {
      'param_name': tree.array_name(leaf.keys),
      'write_shape': leaf.data_shape,
      'chunk_shape': _chunk_shape(leaf),
      'ext_metadata': (
        {'random_key_impl': leaf.value} if leaf.kind == 'key' else None
      ),
    }
  }


def _chunk_shape(leaf: _leaves.Leaf) -> tuple[int, ...]:
  """Returns a shape that cuts an array into contiguous chunks of a few MiB."""
  count = max(-(-leaf.nbytes // _CHUNK_BYTES), 1)
  return chunks.cut(leaf.data_shape, leaf.data_shape, count)


def _write_database(
  source: _source.Source,
  arrays: dict[str, _leaves.Leaf],
  folder: epath.Path,
  data: str,
) -> bytes:
  """Writes the chunks and their index into `data`, and returns the manifest."""
  storage, leaves = _storage.of(folder), list(reversed(arrays.values()))
  contents = _reading.Cursor(source.scan(arrays))
  largest = max(leaf.nbytes for leaf in leaves)
  values: _Values = {}

  def parts(file: str) -> Iterator[_base.Data]:
    """Yields the chunks of the next data file, and records their locations."""
    offset = 0
    while leaves and offset < _FILE_BYTES:
      leaf = leaves.pop()
      name, chunk = tree.array_name(leaf.keys), _chunk_shape(leaf)
      shape, dtype = leaf.data_shape, leaf.data_dtype
      size, whole = math.prod(chunk) * dtype.itemsize, _regions.entire(shape)
      values[f'{name}/.zarray'] = zarr.header(shape, chunk, dtype)
      for cell, region in _regions.chunks_in(whole, chunk):
        values[zarr.chunk_key(name, cell)] = ocdbt.Location(file, offset, size)
        filled = _regions.size(_regions.overlap(region, whole)) * dtype.itemsize
        yield from contents.parts(filled)
        yield bytes(size - filled)
        offset += size

  for number in itertools.count():
    if not leaves:
      break
    content = _base.Stream(parts(f'{data}/{number}'), _FILE_BYTES + largest)
    storage.write(folder / data / str(number), content)
  keys, nodes, subtrees = sorted(values, key=ocdbt.sort_key), bytearray(), []
  for start in range(0, len(keys), tree.KEYS_IN_A_NODE):
    some = {key: values[key] for key in keys[start:][: tree.KEYS_IN_A_NODE]}
    node, subtree = ocdbt.leaf_node(some, f'{data}/nodes', len(nodes))
    nodes += node
    subtrees.append(subtree)
  root, manifest = ocdbt.root(subtrees, f'{data}/root')
  storage.write(folder / data / 'nodes', [bytes(nodes)])
  storage.write(folder / data / 'root', [root])
  return manifest
