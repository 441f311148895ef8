"""Decides which host writes each chunk, and where in which file.

Every host works this out from the same description and gets the same answer, so
none has to be told. Each keeps only its own share of the answer.
"""

from collections.abc import Mapping
import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._formats.native import chunks
from trainstate.checkpoints._formats.native import orbax_index

_PACK_BYTES = 4 << 20
# Small enough that one file is being synced while the next is written.
_FILE_BYTES = 32 << 20
_MAX_FILE_BYTES = 256 << 20
_MIN_SHARE_BYTES = 128 << 10
# A file goes to a bucket on one connection, so a host needs many small ones.
_BUCKET_STREAMS, _MIN_BUCKET_FILE_BYTES = 96, 1 << 20
# A job that would exceed this has enough connections among all its hosts, and
# more files would only take longer to list and to delete.
_MAX_BUCKET_FILES = 1 << 16


def is_small(leaf: _leaves.Leaf, hosts: int) -> bool:
  """Returns whether a leaf is small enough to share a pack file with others.

  The limit is lower for several hosts, since each of them reads every pack.
  """
  return leaf.nbytes <= (256 << 10 if hosts == 1 else 32 << 10)


class Shards(NamedTuple):
  """How an array is spread over the hosts.

  Attributes:
    shape: The shape of one shard.
    holders: For each shard's position in the array, the hosts that have it.
  """

  shape: tuple[int, ...]
  holders: np.ndarray


class Piece(NamedTuple):
  """A chunk that this host writes: its array, its number and its region."""

  path: str
  number: int
  region: _regions.Region


@dataclasses.dataclass
class File:
  """A file that this host writes."""

  pieces: list[Piece] = dataclasses.field(default_factory=list)
  nbytes: int = 0


class Layout:
  """Assigns the chunks of a checkpoint's arrays to hosts, files and offsets.

  Attributes:
    host: The host whose share this is.
    places: For each array that has data, the manifest's record of its place.
    files: This host's chunk files and packs, by name.
    tables: The parts of this host's table file.
    index: This host's share of the index through which Orbax reads.
    totals: The number and the size of the files of all hosts.
  """

  def __init__(
    self,
    leaves: Mapping[str, _leaves.Leaf],
    shards: Mapping[str, Shards],
    *,
    hosts: int = 1,
    host: int = 0,
    max_file_bytes: int | None = None,
    upload_bytes: int | None = None,
  ):
    """Lays the arrays out.

    Args:
      leaves: All entries of the checkpoint.
      shards: The arrays that come in shards. Every host has all of the others.
      hosts: The number of hosts.
      host: The index of the host whose share is kept.
      max_file_bytes: Keeps files small, for a host with little memory.
      upload_bytes: For a bucket, how much a host may be uploading at once.
    """
    self._hosts, self.host = hosts, host
    arrays = {path: leaf for path, leaf in leaves.items() if leaf.nbytes}
    share = sum(leaf.nbytes for leaf in arrays.values()) // hosts
    limit = max_file_bytes or _MAX_FILE_BYTES
    wanted = max(share // 16, _FILE_BYTES)
    if upload_bytes is not None:
      wanted = max(
        min(share, upload_bytes) // _BUCKET_STREAMS,
        share * hosts // _MAX_BUCKET_FILES,
        _MIN_BUCKET_FILE_BYTES,
      )
    self._file_bytes = min(wanted, _MAX_FILE_BYTES, limit)
    self._chunk_bytes = min(_FILE_BYTES, self._file_bytes)
    self._pack_bytes = min(
      _PACK_BYTES, limit, share // 16 if hosts > 1 else limit
    )
    self.places: dict[str, dict[str, Any]] = {}
    self.files: dict[str, File] = {}
    self.tables: list[np.ndarray] = []
    # For each host: its bytes so far, its open file, and the bytes in that.
    self._load, self._file, self._filled = np.zeros((3, hosts), np.int64)
    self._table_bytes = [0] * hosts

    small = {
      path: leaf
      for path, leaf in arrays.items()
      if path not in shards and is_small(leaf, hosts)
    }
    packs = self._pack(small)
    large = {
      path: self._cut(path, leaf, shards.get(path))
      for path, leaf in arrays.items()
      if path not in small
    }
    self.index = orbax_index.Index(arrays, self.places, hosts, host)
    for number, (path, spread) in enumerate(large.items()):
      self._place(path, arrays[path], spread, number % hosts)
    others = (self._file + (self._filled > 0)).sum() + np.count_nonzero(
      self._table_bytes
    )
    self.totals = {
      'count': packs + int(others),
      'bytes': int(self._load.sum()) + sum(self._table_bytes),
    }

  def _pack(self, leaves: Mapping[str, _leaves.Leaf]) -> int:
    """Groups small arrays into pack files, and returns the number of packs."""
    packs: list[File] = []
    open_packs: dict[_leaves.Keys, int] = {}
    for path, leaf in leaves.items():
      size = chunks.CHECKSUM.itemsize + leaf.nbytes
      # Sections are packed apart, so that reading the step reads no slots.
      section = leaf.keys[:-1][: 2 if leaf.keys[:1] == ('state',) else 1]
      number = open_packs.get(section)
      if number is None or packs[number].nbytes + size > self._pack_bytes:
        number = open_packs[section] = len(packs)
        packs.append(File())
      pack = packs[number]
      self.places[path] = {'pack': [number, pack.nbytes]}
      pack.pieces.append(Piece(path, 0, _regions.entire(leaf.data_shape)))
      pack.nbytes += size
    for number, pack in enumerate(packs):
      writer = self._load.argmin()
      self._load[writer] += pack.nbytes
      if writer == self.host:
        self.files[chunks.pack_file(number)] = pack
    return len(packs)

  def _cut(
    self, path: str, leaf: _leaves.Leaf, shards: Shards | None
  ) -> Shards:
    """Chooses an array's chunk shape, so that replicas share the writing."""
    shape, itemsize = leaf.data_shape, leaf.data_dtype.itemsize
    if shards is None:
      everywhere = np.arange(self._hosts).reshape(*[1] * len(shape), -1)
      shards = Shards(shape, everywhere)
    size = math.prod(shards.shape) * itemsize
    sharers = max(min(shards.holders.shape[-1], size // _MIN_SHARE_BYTES), 1)
    count = sharers * -(-size // (sharers * self._chunk_bytes))
    chunk = chunks.cut(shape, shards.shape, count)
    block = chunks.block_bytes(math.prod(chunk) * itemsize)
    self.places[path] = {'chunks': chunk, 'block': block}
    return shards

  def _writers(self, shards: Shards, chunk: tuple[int, ...]) -> np.ndarray:
    """Returns the host that writes each chunk, preferring the least loaded."""
    holders, inner = shards.holders, chunks.grid(shards.shape, chunk)
    replicas = holders.reshape(-1, holders.shape[-1])
    order = self._load[replicas].max(axis=0).argsort(kind='stable')
    turns = order[np.arange(math.prod(inner)) % len(order)]
    writers = replicas[:, turns].reshape((*holders.shape[:-1], *inner))
    # From (shard, chunk within it) for all axes, to one position for each axis.
    rank = len(inner)
    axes = [axis + half for axis in range(rank) for half in (0, rank)]
    return writers.transpose(axes).reshape(-1)

  def _place(
    self, path: str, leaf: _leaves.Leaf, shards: Shards, table_host: int
  ) -> None:
    """Appends an array's chunks to their hosts' files."""
    place, shape = self.places[path], leaf.data_shape
    chunk = place['chunks']
    nbytes = math.prod(chunk) * leaf.data_dtype.itemsize
    size = chunks.header_bytes(nbytes, place['block']) + nbytes
    writers = self._writers(shards, chunk)
    per_file = max(self._file_bytes // size, 1)
    fit = np.maximum(
      (self._file_bytes - self._filled) // size, self._filled == 0
    )

    def locate(hosts: Any, turn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
      """Returns the file and offset of the n-th chunk of each host."""
      further, position = np.divmod(turn - fit[hosts], per_file)
      stays = turn < fit[hosts]
      return (
        self._file[hosts] + np.where(stays, 0, further + 1),
        np.where(stays, self._filled[hosts] + turn * size, position * size),
      )

    mine = np.flatnonzero(writers == self.host)
    files, _ = locate(self.host, np.arange(mine.size))
    cells = np.transpose(np.unravel_index(mine, chunks.grid(shape, chunk) or 1))
    for number, cell, in_file in zip(
      mine.tolist(), cells.tolist(), files.tolist()
    ):
      region = tuple(
        [
          slice(i * n, min(i * n + n, end))
          for i, n, end in zip(cell, chunk, shape)
        ]
      )
      file = self.files.setdefault(
        chunks.chunk_file(self.host, in_file), File()
      )
      file.pieces.append(Piece(path, number, region))
      file.nbytes += size

    place['table'] = [table_host, self._table_bytes[table_host]]
    self._table_bytes[table_host] += writers.size * chunks.PLACE.itemsize
    if table_host == self.host or self.index.covers(path):
      table = np.empty(writers.size, chunks.PLACE)
      table['host'] = writers
      table['file'], table['offset'] = locate(writers, _turns(writers))
      self.index.add_table(path, table)
      if table_host == self.host:
        self.tables.append(table.view(np.uint8))

    counts = np.bincount(writers, minlength=self._hosts)
    busy = np.flatnonzero(counts)
    last_file, last_offset = locate(busy, counts[busy] - 1)
    self._file[busy], self._filled[busy] = last_file, last_offset + size
    self._load += counts * size


def _turns(writers: np.ndarray) -> np.ndarray:
  """Returns, for each chunk, how many earlier chunks the same host writes."""
  order = writers.argsort(kind='stable')
  ranked = writers[order]
  turns = np.empty(writers.size, np.int64)
  turns[order] = np.arange(writers.size) - ranked.searchsorted(ranked)
  return turns
