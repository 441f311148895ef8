"""Reads Orbax's checkpoints, from its first releases on."""

from collections.abc import Mapping
import dataclasses
import functools
from typing import Any

from etils import epath
import numpy as np

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _versions
from trainstate.checkpoints._formats import msgpack
from trainstate.checkpoints._formats import ocdbt
from trainstate.checkpoints._formats import zarr
from trainstate.checkpoints._formats.orbax import tree
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _files

#: The file that a recent Orbax writes at the top of each step.
STEP_FILE = '_CHECKPOINT_METADATA'
#: During an overwrite, this file holds the new manifest and JSON files. Once
#: the manifest on disk equals that one, readers take the JSON files from here.
PENDING_FILE = '_PENDING'
STRINGS_FILE = '_strings.json'

_WATCHED = (
  tree.FILE,
  ocdbt.MANIFEST,
  PENDING_FILE,
  STEP_FILE,
  STRINGS_FILE,
)

_Placed = tuple[_leaves.Keys, tuple[str, ...]]


def is_unfinished(folder: epath.Path, names: Mapping[str, _base.Entry]) -> bool:
  """Returns whether Orbax is still writing a step in place, as in a bucket."""
  if (
    _files.is_local(folder)
    or STEP_FILE not in names
    or 'commit_success.txt' in names
  ):
    return False
  try:
    document = _files.read_json(folder / STEP_FILE, names[STEP_FILE])
  except _errors.DamagedError:
    return False
  return isinstance(document, dict) and not document.get(
    'commit_timestamp_nsecs', True
  )


def pending_files(
  folder: epath.Path, names: Mapping[str, _base.Entry]
) -> dict[str, Any]:
  """Returns the JSON files that an interrupted overwrite has yet to write."""
  if PENDING_FILE not in names or ocdbt.MANIFEST not in names:
    return {}
  document = _read_json(folder, PENDING_FILE, names)
  manifest = _storage.of(folder).read(folder / ocdbt.MANIFEST)
  with _errors.parsing(folder / PENDING_FILE):
    is_current = manifest == bytes.fromhex(document['manifest'])
    files = dict(document['files']) if is_current else {}
  return {_files.check_name(k, folder / PENDING_FILE): files[k] for k in files}


def _read_json(
  folder: epath.Path, name: str, names: Mapping[str, _base.Entry]
) -> Any:
  """Reads a JSON file in `folder`, and refuses a link that leads out of it."""
  _files.check_link(folder / name, folder)
  return _files.read_json(folder / name, names.get(name))


class OrbaxSource(_source.Source):
  """An open Orbax tree, with arrays in zarr folders or an OCDBT database."""

  format = 'orbax'
  reads_parts = True

  def __init__(
    self,
    folder: epath.Path,
    names: Mapping[str, _base.Entry],
    aggregate: msgpack.MsgpackSource | None = None,
  ):
    """Opens a tree.

    Args:
      folder: The tree's folder.
      names: The listing of that folder.
      aggregate: The file in which Orbax up to 0.5 kept the tree's structure,
        and some of its values.
    """
    super().__init__(folder if aggregate is None else aggregate.path)
    self._folder, self._files = folder, names
    self.watched = {
      folder / x: names[x].version for x in _WATCHED if x in names
    }
    self._names: dict[str, str] = {}
    with _versions.damage_confirmed(folder, self.watched):
      self._pending = pending_files(folder, names)
      self._aggregate = None if self._pending else aggregate
      self._open()

  def _open(self) -> None:
    """Reads the tree's metadata and array headers, and fills `entries`."""
    described = tree.FILE in self._files or self._aggregate is None
    document = self._json(tree.FILE) if described else {}
    with _errors.parsing(self._folder / tree.FILE):
      items = list(tree.decode(document)) if described else []
      arrays = self._add_all_but_arrays(items)
      zarr3 = bool(document.get('use_zarr3'))
      dense = document.get('store_array_data_equal_to_fill_value')
      self.metadata = document.get('custom_metadata') or {}
    self._arrays = zarr.Arrays(
      self._folder,
      list(arrays),
      ocdbt=ocdbt.MANIFEST in self._files,
      zarr3=zarr3,
      sparse=zarr3 and not dense,
    )
    try:
      headers = self._arrays.describe()
    except _errors.DamagedError as error:
      # The handler of a custom type may keep its data anywhere.
      if custom := {item.type for item in items} - tree.TYPES:
        raise _errors.CheckpointError(
          f'{self._folder} holds values of the custom types {sorted(custom)}, '
          'which only their own handlers read. Save them as arrays.'
        ) from error
      raise
    for name, header in zip(arrays, headers):
      leaf = _leaves.array_leaf(*arrays[name], *header, self._folder / name)
      self._names[self.add(leaf)] = name

  def _add_all_but_arrays(self, items: list[tree.Item]) -> dict[str, _Placed]:
    """Adds the strings and empty entries, and returns the arrays by name."""
    types = {tuple(map(str, item.keys)): item.type for item in items}
    if self._aggregate is None:
      stored = [
        (x.keys, _containers(x.keys), tree.array_name(x.keys)) for x in items
      ]
    else:
      stored = self._aggregate.placeholders
      self.entries.update(self._aggregate.entries)
      self.step = self._aggregate.step
    arrays: dict[str, _Placed] = {}
    for keys, containers, name in stored:
      kind = types.get(tuple(map(str, keys)))
      if kind in tree.EMPTY_TYPES:
        kind, container = tree.EMPTY_TYPES[kind]
        self.add(_leaves.Leaf(keys, containers, kind, value=container))
      elif kind == 'string' or (kind is None and name in self._strings):
        self.add(_leaves.python_leaf(keys, containers, self._string(name)))
      elif name in arrays:
        raise ValueError(f'Orbax stored two leaves in the one array {name!r}')
      else:
        arrays[name] = keys, containers
    return arrays

  @functools.cached_property
  def _strings(self) -> dict[str, str]:
    found = STRINGS_FILE in (self._pending or self._files)
    with _errors.parsing(self._folder / STRINGS_FILE):
      return dict(self._json(STRINGS_FILE)) if found else {}

  def _string(self, name: str) -> str:
    """Returns a stored string, or raises `DamagedError` if it is missing."""
    if name not in self._strings:
      raise _errors.DamagedError(
        f'{self._folder / STRINGS_FILE} is missing, or lacks {name!r}. Copy '
        'the checkpoint again.'
      )
    return str(self._strings[name])

  def _json(self, name: str) -> Any:
    """Returns a parsed JSON file, from a pending overwrite if there is one."""
    if self._pending:
      return self._pending[name]
    return _read_json(self._folder, name, self._files)

  def cost(self, path: str, region: _regions.Region) -> int:
    if path in self._names:
      return self._arrays.cost(self._names[path], region)
    return self._aggregate.cost(path, region) if self._aggregate else 0

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    if self._aggregate is not None and path not in self._names:
      return self._aggregate.read(path, region)
    return self._arrays.read(self._names[path], self.entries[path], region)


def _containers(keys: _leaves.Keys) -> tuple[str, ...]:
  """Returns `dict` for each string key, and `list` for each integer key."""
  return tuple('dict' if isinstance(key, str) else 'list' for key in keys)


class ItemsSource(_source.Source):
  """Presents an Orbax step with several items as one tree, keyed by item."""

  format = 'orbax'
  reads_parts = True

  def __init__(self, folder: epath.Path, items: Mapping[str, _source.Source]):
    super().__init__(folder)
    self._places: dict[str, tuple[_source.Source, str]] = {}
    for name, item in items.items():
      self.watched.update(item.watched)
      self.metadata.update(item.metadata)
      for path, leaf in item.entries.items():
        nested = dataclasses.replace(
          leaf, keys=(name, *leaf.keys), containers=('dict', *leaf.containers)
        )
        self._places[self.add(nested)] = item, path

  def cost(self, path: str, region: _regions.Region) -> int:
    item, inner = self._places[path]
    return item.cost(inner, region)

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    item, inner = self._places[path]
    return item.read(inner, region)
