"""Describes a data folder as an Orbax tree, so that stock Orbax can read it.

Our own reader uses none of this.
"""

import collections
from collections.abc import Mapping, Sequence
import itertools
import json
import math
from typing import Any

import numpy as np

from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._formats import ocdbt
from trainstate.checkpoints._formats import zarr
from trainstate.checkpoints._formats.native import chunks
from trainstate.checkpoints._formats.orbax import tree as orbax_tree

_ROOT_FILE = 'orbax.root'


class Index:
  """Builds one host's share of the Orbax index, for some of the arrays."""

  def __init__(
    self,
    arrays: Mapping[str, _leaves.Leaf],
    places: Mapping[str, Mapping[str, Any]],
    hosts: int,
    host: int,
  ):
    self._arrays, self._places = arrays, places
    self._file = f'orbax.{host}'
    self._keys = _tree_keys(_listed(arrays, places))
    self._names = {path: '.'.join(keys) for path, keys in self._keys.items()}
    groups: list[list[str]] = []
    count = orbax_tree.KEYS_IN_A_NODE
    for path in sorted(
      self._names, key=lambda p: ocdbt.sort_key(f'{self._names[p]}/')
    ):
      if count >= orbax_tree.KEYS_IN_A_NODE:
        groups.append([])
        count = 0
      groups[-1].append(path)
      count += 1 + math.prod(self._grid(path))
    self._groups = groups[host::hosts]
    self._covered = set(itertools.chain(*self._groups))
    self._tables: dict[str, np.ndarray] = {}

  def covers(self, path: str) -> bool:
    """Returns whether this host indexes the array at `path`."""
    return path in self._covered

  def add_table(self, path: str, table: np.ndarray) -> None:
    """Records the file and the offset of each chunk of an array."""
    self._tables[path] = table

  def _chunk(self, path: str) -> tuple[int, ...]:
    return self._places[path].get('chunks', self._arrays[path].data_shape)

  def _grid(self, path: str) -> tuple[int, ...]:
    return chunks.grid(self._arrays[path].data_shape, self._chunk(path))

  def own_files(self) -> tuple[dict[str, bytes], list[ocdbt.Subtree]]:
    """Returns this host's index file by name, if any, and the nodes in it."""
    content, subtrees = bytearray(), []
    for group in self._groups:
      values: dict[str, bytes | ocdbt.Location] = {}
      for path in group:
        values.update(self._values(path))
      node, subtree = ocdbt.leaf_node(values, self._file, len(content))
      content += node
      subtrees.append(subtree)
    return {self._file: bytes(content)} if content else {}, subtrees

  def _values(self, path: str) -> dict[str, bytes | ocdbt.Location]:
    """Returns an array's zarr header and its chunks' locations, by zarr key."""
    leaf, place = self._arrays[path], self._places[path]
    name = self._names[path]
    chunk = self._chunk(path)
    size = math.prod(chunk) * leaf.data_dtype.itemsize
    if 'pack' in place:
      starts = [(chunks.pack_file(place['pack'][0]), place['pack'][1])]
    else:
      starts = [
        (chunks.chunk_file(host, file), offset)
        for host, file, offset in self._tables[path].tolist()
      ]
    skip = chunks.header_bytes(size, place.get('block', size))
    cells = itertools.product(*map(range, self._grid(path)))
    return {
      f'{name}/.zarray': zarr.header(leaf.data_shape, chunk, leaf.data_dtype),
      **{
        zarr.chunk_key(name, cell): ocdbt.Location(file, offset + skip, size)
        for cell, (file, offset) in zip(cells, starts)
      },
    }

  def shared_files(self, subtrees: Sequence[Sequence[Any]]) -> dict[str, bytes]:
    """Returns the root, manifest and metadata that join all hosts' nodes.

    `subtrees` describes those nodes, as lists that were sent as JSON.
    """
    if not subtrees:
      return {}
    leaves = [
      ocdbt.Subtree(key, ocdbt.Location(*where), *counts)
      for key, where, *counts in subtrees
    ]
    root, manifest = ocdbt.root(leaves, _ROOT_FILE)
    # Orbax restores NumPy arrays on any devices, or on none.
    tree = [(keys, 'np.ndarray') for keys in self._keys.values()]
    return {
      _ROOT_FILE: root,
      ocdbt.MANIFEST: manifest,
      orbax_tree.FILE: json.dumps(orbax_tree.encode(tree)).encode(),
    }


def _listed(
  arrays: Mapping[str, _leaves.Leaf], places: Mapping[str, Mapping[str, Any]]
) -> dict[str, _leaves.Leaf]:
  """Returns the arrays to index: all but small ones that are not parameters."""
  return {
    path: leaf
    for path, leaf in arrays.items()
    if leaf.role in (None, 'parameter') or 'chunks' in places[path]
  }


def _tree_keys(
  arrays: Mapping[str, _leaves.Leaf],
) -> dict[str, tuple[str, ...]]:
  """Returns each array's keys in the Orbax tree, escaped if names clash."""
  keys = {path: tuple(map(str, leaf.keys)) for path, leaf in arrays.items()}
  uses = collections.Counter('.'.join(each) for each in keys.values())
  for path, each in keys.items():
    name = '.'.join(each)
    # Orbax joins keys with '.', so 'a.b' and ('a', 'b') would share one array,
    # and the chunks of 'a/b' would be among those of 'a'.
    parents = itertools.accumulate(name.split('/')[:-1], '{}/{}'.format)
    collides = (uses[name] > 1 and '.' in path) or any(map(uses.get, parents))
    if collides or not name or name.startswith('%') or name.endswith('/'):
      keys[path] = ('%' + path.replace('.', '%2E').replace('/', '%2f'),)
  return keys
