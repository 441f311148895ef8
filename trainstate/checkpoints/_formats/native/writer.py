"""Writes one host's files of a checkpoint in format 2."""

from collections.abc import Callable, Iterator, Mapping
import functools
import math

from etils import epath
import numpy as np

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import ocdbt
from trainstate.checkpoints._formats.native import chunks
from trainstate.checkpoints._formats.native import layout as layout_lib
from trainstate.checkpoints._storage import _base

#: Returns the data of a file's pieces. It is called once per file, in order.
Fetch = Callable[[str], list[np.ndarray]]

_WORKERS = 8


def write_share(
  folder: epath.Path,
  layout: layout_lib.Layout,
  leaves: Mapping[str, _leaves.Leaf],
  fetch: Fetch,
  *,
  seed: int,
  max_pending_bytes: int,
  look_at: Callable[[str, np.ndarray], None] = lambda path, piece: None,
) -> list[ocdbt.Subtree]:
  """Writes this host's files, and describes its share of Orbax's index.

  The threads that write pass each piece, with its leaf's path, to `look_at`.
  """
  storage = _storage.of(folder)
  subtrees: list[ocdbt.Subtree] = []

  def write_file(name: str, arrays: list[np.ndarray]) -> None:
    parts = []
    for (path, number, _), array in zip(layout.files[name].pieces, arrays):
      look_at(path, array)
      place = layout.places[path]
      shape = place.get('chunks', array.shape)
      size = math.prod(shape) * leaves[path].data_dtype.itemsize
      parts += _encoded(
        array, size, place.get('block', size), chunks.seed(seed, path, number)
      )
    arrays.clear()
    storage.write(folder / name, parts)

  def write_index() -> None:
    files, subtrees[:] = layout.index.own_files()
    write_files(folder, files)

  def tasks() -> Iterator[tuple[int, Callable[[], object]]]:
    for name, file in layout.files.items():
      yield file.nbytes, functools.partial(write_file, name, fetch(name))
    if layout.tables:
      table = folder / chunks.table_file(layout.host)
      yield 0, functools.partial(storage.write, table, layout.tables)
    yield 0, write_index

  workers = max(_WORKERS, storage.concurrency)
  for _ in _threads.ahead(
    tasks(), workers=workers, max_bytes=max_pending_bytes
  ):
    pass
  return subtrees


def write_files(folder: epath.Path, files: Mapping[str, bytes]) -> None:
  """Writes several small files into a folder at once."""
  storage = _storage.of(folder)
  _threads.map(
    lambda name: storage.write(folder / name, [files[name]]), files, _WORKERS
  )


def _encoded(
  array: np.ndarray, size: int, block: int, seed: int
) -> list[_base.Data]:
  """Returns a chunk's checksums and data, padded to a full chunk's size."""
  data = _leaves.as_bytes(array)
  header = chunks.checksums(data, block, seed).tobytes()
  header = header.ljust(chunks.header_bytes(size, block), b'\0')
  return [header, data, bytes(size - data.size)]
