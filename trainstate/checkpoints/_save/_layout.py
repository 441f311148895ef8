"""Decides under which name, and in which chunks, each array is stored."""

import collections
import dataclasses
from typing import Any

from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._formats import _store
from trainstate.checkpoints._save import _snapshot

_PACK_BYTES = 4 << 20
_PACKS = '%packed'


@dataclasses.dataclass
class Layout:
  """Where a snapshot's arrays go.

  Attributes:
    places: For each array that has data, the manifest's record of its place.
    packs: For each pack's name, the paths of the arrays in it, in order.
    tree: The keys of every array in the Orbax tree.
  """

  places: dict[str, dict[str, Any]]
  packs: dict[str, list[str]]
  tree: list[tuple[str, ...]]


def plan(snapshot: _snapshot.Snapshot) -> Layout:
  """Gives parameters and large arrays their own names, and packs the rest."""
  root = _leaves.params_root(snapshot.leaves)
  layout = Layout({}, {}, [])
  own: dict[str, _leaves.Leaf] = {}
  open_packs: dict[Any, tuple[str, int]] = {}
  for path, leaf in snapshot.leaves.items():
    size = leaf.nbytes
    if not size:
      continue
    small = size <= _snapshot.SMALL_BYTES and path not in snapshot.shard_shapes
    if not small or _leaves.is_under(path, root):
      own[path] = leaf
      continue
    # Sections are packed apart, so that reading the step reads no slots.
    section = leaf.keys[: 2 if leaf.keys[0] == 'state' else 1]
    name, offset = open_packs.get(section, ('', _PACK_BYTES))
    if offset + size > _PACK_BYTES:
      layout.tree.append((_PACKS, str(len(layout.packs))))
      name, offset = '.'.join(layout.tree[-1]), 0
    open_packs[section] = name, offset + size
    layout.packs.setdefault(name, []).append(path)
    layout.places[path] = {'name': name, 'offset': offset}

  keys = {path: tuple(map(str, leaf.keys)) for path, leaf in own.items()}
  uses = collections.Counter('.'.join(each) for each in keys.values())
  for path, leaf in own.items():
    name = '.'.join(keys[path])
    # Orbax joins keys with '.', so 'a.b' and ('a', 'b') would share one array.
    collides = uses[name] > 1 and '.' in path
    if collides or not name or name.startswith('%') or name.endswith('/'):
      name = '%' + path.replace('.', '%2E').replace('/', '%2f')
      keys[path] = (name,)
    shard = snapshot.shard_shapes.get(path, leaf.data_shape)
    chunks = _store.chunk_shape(shard, leaf.data_dtype.itemsize)
    layout.places[path] = {'name': name, 'chunks': chunks}
    layout.tree.append(keys[path])
  return layout
