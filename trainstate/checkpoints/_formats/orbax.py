"""Reads an Orbax tree that `_METADATA` describes."""

from typing import Any

from etils import epath
import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import zarr
from trainstate.checkpoints._storage import _files

_SEQUENCE = 1
_VOID = {
  'None': ('none', None),
  'Dict': ('empty_mapping', 'dict'),
  'List': ('empty', 'list'),
  'Tuple': ('empty', 'tuple'),
  'NamedTuple': ('empty', 'tuple'),
}


class OrbaxSource(_source.Source):
  """A folder of zarr arrays, or one OCDBT database of them."""

  format = 'orbax'

  def __init__(self, folder: epath.Path):
    super().__init__(folder)
    self._folder = folder
    file = folder / '_METADATA'
    document = self._json('_METADATA')
    arrays = {}
    with _errors.parsing(file):
      for item in document['tree_metadata'].values():
        path = item['key_metadata']
        listed = [key['key_type'] == _SEQUENCE for key in path]
        keys = tuple(
          int(key['key']) if in_list else str(key['key'])
          for key, in_list in zip(path, listed)
        )
        containers = tuple('list' if x else 'dict' for x in listed)
        name, kind = (
          '.'.join(map(str, keys)),
          item['value_metadata']['value_type'],
        )
        if kind in _VOID:
          kind, container = _VOID[kind]
          self.add(_leaves.Leaf(keys, containers, kind, value=container))
        elif kind == 'string':
          text = self._json('_strings.json')[name]
          self.add(_leaves.python_leaf(keys, containers, str(text)))
        elif name in arrays:
          raise ValueError(f'Orbax stored two leaves in the one array {name!r}')
        else:
          arrays[name] = keys, containers
      zarr3 = bool(document.get('use_zarr3'))
      dense = document.get('store_array_data_equal_to_fill_value')
      self.metadata = document.get('custom_metadata') or {}
    self._arrays = zarr.Arrays(folder, zarr3=zarr3, sparse=zarr3 and not dense)
    self._names = {}
    for name, header in zip(arrays, self._arrays.describe(list(arrays))):
      leaf = _leaves.array_leaf(*arrays[name], *header, folder / name)
      self._names[self.add(leaf)] = name

  def _json(self, name: str) -> Any:
    _files.check_link(self._folder / name, self._folder)
    return _files.read_json(self._folder / name)

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    return self._arrays.read(self._names[path], self.entries[path], region)
