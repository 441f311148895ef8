"""An open checkpoint of any format: its description, and reads of its data."""

import collections
from collections.abc import Iterable, Iterator, Sequence
import dataclasses
import functools
import itertools
from typing import Any

from etils import epath
import jax
import numpy as np

from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _json
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _reading
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _threads

# How many slabs (contiguous parts of an array) `scan` reads at once.
_LOCAL_SLABS, _REMOTE_SLABS = 3, 32


@dataclasses.dataclass(frozen=True)
class CheckpointInfo:
  """What a checkpoint holds, found without reading its arrays.

  Attributes:
    path: The step folder or the file.
    format: `trainstate`, `t5x`, `orbax`, `msgpack`, `safetensors` or `npz`.
    step: The step, if the checkpoint or its name tells.
    metadata: The JSON metadata that was saved with it.
    metrics: The metrics that were saved with it.
    optimizer: The optimizer's name, if it is known.
    leaves: Each value by path, with its `shape`, `dtype` and `axes`.
    healthy: Whether its parameters and slots hold no NaN, and no guard was in a
      streak of skipped steps; `None` if that was not recorded.
  """

  path: epath.Path
  format: str
  step: int | None
  metadata: dict[str, Any]
  metrics: dict[str, float]
  optimizer: str | None
  leaves: dict[str, _leaves.Leaf] = dataclasses.field(repr=False)
  healthy: bool | None = None


class Source:
  """An open checkpoint. Each format fills `entries` and implements `_read`.

  Attributes:
    left_out: The fingerprint of each parameter that `select` left out.
    iterators: Each process's encoded data position, or its positions by name.
    iterator_folder: The folder with the files that those positions list.
    identity: A checksum that covers all of it, if the format has one.
    watched: The version that each index file had when it was opened. If one of
      them changes, the checkpoint has been replaced or pruned.
    concurrency: How many small reads are worth making at once.
    reads_parts: Whether `cost` is accurate, and a part of an array is verified
      as well as the whole, so that the tools may read arrays in parts.
    is_evaluated: Whether a schedule-free optimizer's parameters have been
      replaced by its evaluation weights.
  """

  format = ''
  reads_parts = False
  is_evaluated = False

  def __init__(self, path: epath.Path):
    self.path = path
    self.entries: dict[str, _leaves.Leaf] = {}
    self.step: int | None = None
    self.metadata: dict[str, Any] = {}
    self.metrics: dict[str, float] = {}
    self.optimizer: str | None = None
    self.healthy: bool | None = None
    self.left_out: dict[str, str] = {}
    self.iterators: list[Any] = []
    self.iterator_folder = path
    self.identity: str | None = None
    self.watched: dict[epath.Path, str] = {}
    self.concurrency = 1

  def add(self, leaf: _leaves.Leaf) -> str:
    """Adds a leaf to `entries` and returns its path, which has to be new."""
    path = _serialization.path_of(leaf.keys)
    if path in self.entries or len(leaf.keys) > _serialization.MAX_DEPTH:
      raise _errors.DamagedError(
        f'{self.path} is damaged: `{path:.200}` occurs twice, or is over '
        f'{_serialization.MAX_DEPTH} levels deep.'
      )
    self.entries[path] = leaf
    return path

  def check_tree(self) -> None:
    """Raises a `ValueError` unless the entries and metadata form trees."""
    clash = _leaves.first_clash([x.keys for x in self.entries.values()])
    if clash is not None:
      raise ValueError(f'`{"/".join(clash):.200}` is a value and a container')
    _json.check_types(vars(self), metadata=dict)
    _json.check_depth(self.metadata)

  @property
  def nbytes(self) -> int:
    return sum(leaf.nbytes for leaf in self.entries.values())

  def info(self) -> CheckpointInfo:
    return CheckpointInfo(
      self.path,
      self.format,
      self.step,
      self.metadata,
      self.metrics,
      self.optimizer,
      {path: leaf for path, leaf in self.entries.items() if leaf.is_value},
      self.healthy,
    )

  def read(
    self, path: str, region: _regions.Region | None = None
  ) -> np.ndarray:
    """Reads a value, or a region of it. The result may be read-only."""
    leaf = self.entries[path]
    if leaf.kind == 'python':
      return np.asarray(leaf.value)
    region = _regions.entire(leaf.data_shape) if region is None else region
    if 0 in _regions.extent(region):
      return np.zeros(_regions.extent(region), leaf.data_dtype)
    try:
      return np.asarray(self._read(path, region))
    except Exception:  # Building the message first would slow small reads.
      with _errors.translated('read', f'`{path}` from {self.path}'):
        raise

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    """Reads a non-empty region of an array. Each format implements this."""
    raise NotImplementedError

  def cost(self, path: str, region: _regions.Region) -> int:
    """Returns how many bytes `read` fetches from storage for a region."""
    return _regions.size(region) * self.entries[path].data_dtype.itemsize

  def read_many(self, paths: Sequence[str]) -> Iterator[np.ndarray]:
    """Yields whole values, in order. A format may read small ones together."""
    reads = [
      (self.entries[x].nbytes, functools.partial(self.read, x)) for x in paths
    ]
    return _reading.ahead(reads, self.concurrency)

  def scan(self, paths: Iterable[str]) -> Iterator[np.ndarray]:
    """Yields the data of values in slabs, in C order and in bounded memory."""
    remote = self.concurrency > 1
    slabs = _REMOTE_SLABS if remote else _LOCAL_SLABS
    if remote and not self.reads_parts:
      slabs *= 2  # Whole arrays may leave up to half of the limit unused.
    reads = (
      (
        _regions.size(slab) * self.entries[path].data_dtype.itemsize,
        functools.partial(_reading.into_scratch, self.read, path, slab),
      )
      for path in paths
      for slab in self._slabs(path)
    )
    return _threads.ahead(
      reads,
      # A live state has to be read in one order on all hosts.
      workers=max(self.concurrency, slabs if self.reads_parts else 1),
      max_bytes=slabs * _reading.SLAB_BYTES,
      min_bytes=0 if remote else _reading.THREAD_BYTES,
    )

  def _slabs(self, path: str) -> Iterable[_regions.Region]:
    """Splits an array into contiguous regions for `scan` to read.

    They are as small as they can be without fetching much more from storage
    than one read of the whole array would.
    """
    leaf, size = self.entries[path], _reading.SLAB_BYTES
    whole = _regions.entire(leaf.data_shape)
    while self.reads_parts and size < leaf.nbytes:
      count = size // leaf.data_dtype.itemsize
      # The first slab always begins where a chunk does, so try a few more.
      sample = list(itertools.islice(_regions.slabs(whole, count), 4))
      share = sum(map(_regions.size, sample)) / _regions.size(whole)
      cost = sum(self.cost(path, slab) for slab in sample)
      if cost <= 1.15 * share * self.cost(path, whole):
        return _regions.slabs(whole, count)
      size *= 2
    return [whole]

  def check(self, path: str) -> None:
    """Reads a value and discards it, which raises if its data is damaged."""
    collections.deque(self.scan([path]), maxlen=0)


class MemorySource(Source):
  """Presents a tree in memory through the interface of a checkpoint."""

  def __init__(self, path: epath.Path, tree: Any):
    super().__init__(path)
    self._values = _serialization.FlatTree(tree).entries
    self.entries = {k: _leaves.describe(k, v) for k, v in self._values.items()}

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    value = self._values[path].value
    data = jax.random.key_data(value) if _trees.is_key(value) else value
    return np.asarray(data)[region]
