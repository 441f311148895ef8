"""Reads a stored array once, where several reads would fetch the same bytes."""

import collections
from collections.abc import Sequence
import dataclasses
import threading

import numpy as np

from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _feeds

_TOLERATED = 1.05


@dataclasses.dataclass
class _Shared:
  """A stored region that is cached until its last reader has used it."""

  region: _regions.Region
  readers: int
  data: np.ndarray | None = None
  lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class SharedReads(_source.Source):
  """A source that merges overlapping reads, which it is told of in advance.

  For example, layers stacked along an inner axis share blocks of storage, and
  reading them one at a time would fetch each block many times.
  """

  def __init__(
    self,
    source: _source.Source,
    reads: Sequence[tuple[_feeds.Feed, _regions.Region]],
  ):
    super().__init__(source.path)
    self._source, self.entries = source, source.entries
    uses = collections.Counter(path for feed, _ in reads for path in feed.paths)
    needs: dict[str, list[_regions.Region]] = collections.defaultdict(list)
    for feed, region in reads:
      if len(feed.paths) > 1 or uses[feed.paths[0]] > 1:
        for path, needed in feed.needs(region):
          if self.entries[path].is_array and _regions.size(needed):
            needs[path].append(needed)
    self._shared = {}
    for path, regions in needs.items():
      if len(regions) > 1:
        hull = _regions.hull(regions)
        apart = sum(source.cost(path, region) for region in regions)
        if apart > _TOLERATED * source.cost(path, hull):
          self._shared[path] = _Shared(hull, len(regions))

  def read(
    self, path: str, region: _regions.Region | None = None
  ) -> np.ndarray:
    shared = self._shared.get(path)
    if (
      shared is None
      or region is None
      or not _regions.size(region)
      or _regions.overlap(region, shared.region) != region
    ):
      return self._source.read(path, region)
    with shared.lock:
      data = shared.data
      if data is None:
        data = self._source.read(path, shared.region)
      shared.readers -= 1
      shared.data = data if shared.readers > 0 else None
    return data[_regions.within(region, shared.region)].copy()
