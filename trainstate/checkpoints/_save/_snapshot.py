"""Copies the values out of a live tree, so that training can go on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
import contextlib
import functools
import json
import threading
import time
from typing import Any

import jax
import numpy as np

from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _live
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _reading
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats.native import iterator_files
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._formats.native import layout as layout_lib
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._save import _arrays
from trainstate.checkpoints._save import _header
from trainstate.checkpoints._save import _health
from trainstate.checkpoints._save import _left_out
from trainstate.checkpoints._storage import _hosts

# Slices of device arrays take device memory until they are transferred.
_TRANSFER_BYTES = 256 << 20
# How much is being written at once, unless `max_host_bytes` allows less. A
# bucket's client holds a copy of it.
_PENDING_BYTES = 2 << 30


class Snapshot:
  """All that one process contributes to a checkpoint.

  Attributes:
    leaves: Every entry, by path.
    header: The step, metadata, metrics and optimizer name.
    iterator: This process's data position, encoded.
    iterator_files: The name and the content of each file that it lists.
    left_out: Returns the fingerprints of the parameters that are not saved. All
      processes have to call it.
    healthy: Whether the step is healthy, provided that its values hold no NaN.
      With `None`, its health is not recorded.
    max_pending_bytes: How much fetched data may be waiting to be written.
  """

  max_pending_bytes = _PENDING_BYTES

  def __init__(
    self, leaves: Mapping[str, _leaves.Leaf], header: dict[str, Any]
  ):
    manifest.check_readable(leaves.values())
    self.leaves, self.header = leaves, header
    self.healthy: bool | None = None
    self.iterator: Any = None
    self.left_out: Callable[[], dict[str, str]] = dict
    self.iterator_files: Iterable[tuple[str, Any]] = ()

  @functools.cached_property
  def layout(self) -> layout_lib.Layout:
    """Which files this process writes, and which chunks go into each."""
    return layout_lib.Layout(self.leaves, {})

  def fetch(self, name: str) -> list[np.ndarray]:
    """Returns the arrays that go into one file. Files are fetched in order."""
    raise NotImplementedError

  def digests(self) -> dict[str, str]:
    """Returns a hash of each thing that has to be the same on every process."""
    return {}


class SourceSnapshot(Snapshot):
  """A snapshot that reads another checkpoint piece by piece, to copy it."""

  def __init__(
    self,
    source: _source.Source,
    finished: Callable[[], None] = lambda: None,
    remote: bool = False,
  ):
    """Describes the checkpoint.

    Args:
      source: The checkpoint.
      finished: Is called after the last read, and may stop the commit.
      remote: Whether the files go to a bucket.
    """
    # On a disk, one file is written while the next is read.
    largest = max((x.nbytes for x in source.entries.values()), default=0)
    self.max_pending_bytes = min(max(largest // 4, 4 << 20), 64 << 20)
    if remote:
      self.max_pending_bytes = 128 << 20
    self._upload_bytes = self.max_pending_bytes if remote else None
    header = _header.make(
      source.step, source.optimizer, source.metadata, source.metrics
    )
    super().__init__(source.entries, {**header, 'iterators': source.iterators})
    self.healthy = source.healthy
    self.iterator_files = iterator_files.read_all(source)
    self.left_out = source.left_out.copy
    self._source, self._finished = source, finished
    # Making the layout takes time and memory for each chunk. So first read the
    # last element of each huge array, which fails if its shape is corrupt.
    for path, leaf in source.entries.items():
      if source.reads_parts and leaf.nbytes > 16 << 30:
        source.read(path, tuple(slice(n - 1, n) for n in leaf.data_shape))

  @functools.cached_property
  def layout(self) -> layout_lib.Layout:
    return layout_lib.Layout(
      self.leaves,
      {},
      max_file_bytes=self.max_pending_bytes,
      upload_bytes=self._upload_bytes,
    )

  @functools.cached_property
  def _data(self) -> _reading.Cursor:
    """A cursor over the source's bytes, in the order in which they are written.

    That works because the layout has each array's chunks in a row, in C order.
    """
    pieces = [x for file in self.layout.files.values() for x in file.pieces]
    paths = dict.fromkeys(piece.path for piece in pieces)
    return _reading.Cursor(self._source.scan(paths))

  def fetch(self, name: str) -> list[np.ndarray]:
    arrays = []
    for path, _, region in self.layout.files[name].pieces:
      dtype = self.leaves[path].data_dtype
      data = self._data.take(_regions.size(region) * dtype.itemsize)
      arrays.append(data.view(dtype).reshape(_regions.extent(region)))
    if name == next(reversed(self.layout.files)):
      self._finished()
    return arrays


class LiveSnapshot(Snapshot):
  """A snapshot of a tree that training is using.

  The tree may be donated or changed once the `borrowing_tree` block has ended.
  """

  @_trees.collector_paused()
  def __init__(
    self,
    tree: Any,
    group: _hosts.Group,
    *,
    step: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
    select: _patterns.Patterns | None = None,
    iterator: iterators.Iterators | None = None,
    max_host_bytes: int | None = None,
    remote: bool = False,
  ):
    flat = _serialization.FlatTree(tree)
    leaves, others = _left_out.split(flat, select)
    states = _live.states(flat)
    if step is None and () in states and 'state/step' in leaves:
      with contextlib.suppress(TypeError, ValueError):
        step = int(flat.entries['state/step'].value)
    optimizer = _live.optimizer_name(states)
    super().__init__(leaves, _header.make(step, optimizer, metadata, metrics))
    self.iterator, files = iterators.encode(iterator)
    self.iterator_files = files.items()
    self._hosts, self._limit = jax.process_count(), max_host_bytes
    self._arrays = {
      path: _arrays.LiveArray(path, flat.entries[path].value, leaf, self._hosts)
      for path, leaf in leaves.items()
      if leaf.is_array
    }
    self._shards = {p: x.shards for p, x in self._arrays.items() if x.shards}
    self._digests = {
      path: manifest.checksum(
        _leaves.as_bytes(array.read(_regions.entire(leaves[path].data_shape))())
      )
      for path, array in self._arrays.items()
      if self._hosts > 1 and array.nbytes and not array.is_global
    }
    self._copies: dict[tuple[str, int], np.ndarray] = {}
    # The last file whose data is still in the live tree, if there is any.
    self._last_live: str | None = None
    self._free, self._interrupted = threading.Event(), False
    self.freed_at = 0.0
    if max_host_bytes is not None:
      self.max_pending_bytes = min(self.max_pending_bytes, max_host_bytes // 4)
      if remote:  # The rest is for the client's copies of what it sends.
        self._limit = max_host_bytes - max_host_bytes // 3
    self._upload_bytes = self.max_pending_bytes if remote else None
    if self._limit is None or self._limit >= sum(
      x.nbytes for x in self._arrays.values()
    ):
      self._copy_all()
    else:
      self._copy_the_end(self._limit)
    self.healthy = not _health.longest_streak(flat)
    if select is not None:  # Last, so that the copies do not wait for it.
      self.left_out = _left_out.start(others, group)
    if self._last_live is None:
      self._free.set()

  @functools.cached_property
  def layout(self) -> layout_lib.Layout:
    return layout_lib.Layout(
      # Dicts that are equal may still be in another order on each host.
      dict(sorted(self.leaves.items())) if self._hosts > 1 else self.leaves,
      self._shards,
      hosts=self._hosts,
      host=jax.process_index(),
      max_file_bytes=self._limit and max(self._limit // 8, 64 << 10),
      upload_bytes=self._upload_bytes,
    )

  def _copy_all(self) -> None:
    """Copies all data that this host writes from the devices to host memory."""
    shared = {
      path
      for path, array in self._arrays.items()
      if array.is_shared
      and not layout_lib.is_small(self.leaves[path], self._hosts)
    }
    own = [array for path, array in self._arrays.items() if path not in shared]
    for array in own:
      array.start_copy()
    for array in own:
      array.finish_copy()
    if shared:
      files = self.layout.files.values()
      self._copy([x for file in files for x in file.pieces if x.path in shared])
      self._arrays = {p: x for p, x in self._arrays.items() if p not in shared}

  def _copy_the_end(self, limit: int) -> None:
    """Copies the data of the last files to the host, as far as `limit` allows.

    The earlier files are written straight from the live tree, while the caller
    of `save` waits.
    """
    files = self.layout.files
    room = limit // 4
    if sum(file.nbytes for file in files.values()) <= limit:
      room = limit
    pieces = []
    for name, file in reversed(files.items()):
      if (room := room - file.nbytes) < 0:
        self._last_live = name
        break
      pieces += file.pieces
    self._copy(pieces)
    if self._last_live is None:
      self._arrays = {}

  def _copy(self, pieces: list[layout_lib.Piece]) -> None:
    """Copies chunks of the live arrays to the host, in bounded batches."""
    started, size = {}, 0
    for i, (path, number, region) in enumerate(pieces, 1):
      started[path, number] = self._arrays[path].read(region)
      size += _regions.size(region) * self.leaves[path].data_dtype.itemsize
      if size >= _TRANSFER_BYTES or i == len(pieces):
        self._copies.update({key: finish() for key, finish in started.items()})
        started, size = {}, 0

  def fetch(self, name: str) -> list[np.ndarray]:
    pieces = self.layout.files[name].pieces
    self._copy([x for x in pieces if x[:2] not in self._copies])
    if self._interrupted:
      raise _errors.CheckpointError(
        'The save was interrupted before the state was copied. Save it again.'
      )
    if name == self._last_live:
      self._arrays, self.freed_at = {}, time.monotonic()
      self._free.set()
    return [self._copies.pop(piece[:2]) for piece in pieces]

  @contextlib.contextmanager
  def borrowing_tree(self) -> Iterator[None]:
    """Waits, at the block's end, until the tree is no longer needed.

    If Ctrl-C cuts that short the save fails, since the tree may then change.
    """
    try:
      yield
      self._free.wait()
    finally:
      self._interrupted = not self._free.is_set()

  def close(self) -> None:
    """Frees the copied data, and stops any wait for the tree to be released."""
    self._arrays, self._copies = {}, {}
    self._free.set()

  def digests(self) -> dict[str, str]:
    result = {'max_host_bytes': str(self._limit)}
    for path, leaf in self.leaves.items():
      known = [manifest.encode_leaf(leaf), self._digests.get(path)]
      if shards := self._shards.get(path):
        known += [shards.shape, manifest.checksum(shards.holders.tobytes())]  # type: ignore[list-item]
      result[f'/{path}'] = manifest.checksum(json.dumps(known).encode())
    return result
