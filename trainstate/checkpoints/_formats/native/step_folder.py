"""Commits and deletes a step in a way that is safe if the process crashes.

A step exists when its manifest does. Each save writes into a data folder of a
new name. Small files beside it, its marks, say what is being done to it:

* `<data>.unfinished`: it is being written or deleted, so it is a leftover
  unless the manifest names it. The file holds its writer's `Claim.signature`.
* `<data>.committing`: its writer may put the manifest in place at any moment,
  even if another writer has taken the run over since.
"""

from collections.abc import Callable, Iterable, Mapping
import contextlib
import operator
import re
import secrets
import time
from typing import Any

from absl import logging
from etils import epath

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats.native import chunks
from trainstate.checkpoints._formats.native import format_1
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import reader
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _claim
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _local

PINNED = 'PINNED'
DATA = re.compile(r'data-[0-9a-f]{12}')
UNFINISHED, _COMMITTING = '.unfinished', '.committing'
#: A reader's hold on a step, which lasts that many seconds from its last write.
LEASE = re.compile(r'\.lease-[0-9a-f]+-([0-9]+)')

_MARKED = re.compile(rf'({DATA.pattern})(|\{UNFINISHED}|\{_COMMITTING})')
# A writer that has been silent for this long is taken to be dead.
_ABANDONED_SECONDS = 24 * 3600


class StepFolder:
  """A listing of a step folder, with methods to open and to delete the step.

  Attributes:
    path: The folder.
    entries: Its children.
  """

  def __init__(
    self, path: epath.Path, entries: dict[str, _base.Entry] | None = None
  ):
    self.path, self._storage = path, _storage.of(path)
    self.entries = _files.children(path) if entries is None else entries
    self._manifest: dict[str, Any] | None = None

  @property
  def version(self) -> str:
    """The version of the manifest, which may be `ABSENT`."""
    entry = self.entries.get(manifest.FILE)
    return entry.version if entry else _base.ABSENT

  @property
  def is_pinned(self) -> bool:
    return PINNED in self.entries

  @property
  def data(self) -> set[str]:
    """The names of the data folders that exist in it or have a mark."""
    return {m[1] for m in map(_MARKED.fullmatch, self.entries) if m}

  @property
  def marked(self) -> set[str]:
    """The names in `data` that a writer has marked as unfinished."""
    return {name for name in self.data if name + UNFINISHED in self.entries}

  @property
  def is_ours(self) -> bool:
    """Whether it holds a trainstate manifest, even a damaged one."""
    entry = self.entries.get(manifest.FILE)
    if entry is None or entry.is_folder or self.data:
      return entry is not None and not entry.is_folder
    try:
      _files.check_link(self.path / manifest.FILE, self.path)
      document = _files.read_json(self.path / manifest.FILE, entry)
    except _errors.DamagedError:
      return re.fullmatch(r'checkpoint_[0-9]+', self.path.name) is not None
    return isinstance(document, dict) and (
      document.get('format') == manifest.FORMAT
      or 'checksum_algorithm' in document
    )

  @property
  def manifest(self) -> dict[str, Any]:
    # Python 3.11's `cached_property` would make all folders wait for one lock.
    if self._manifest is None:
      self._manifest = manifest.read(self.path, self.entries.get(manifest.FILE))
    return self._manifest

  def open(self) -> reader.ManifestSource:
    """Opens the step with the reader for its format version."""
    older = self.manifest['version'] == 1
    kind = format_1.Format1Source if older else reader.NativeSource
    return kind(self.path, self.manifest)

  def is_incomplete(self, outline: Mapping[str, Any]) -> bool:
    """Returns whether files are missing or truncated, as after a broken copy.

    Args:
      outline: The manifest's `data` and `files`, from when it was last read.
    """
    if outline['files'] is None:
      return format_1.Format1Source(self.path, self.manifest).is_incomplete()
    folder = self.path / _files.check_name(outline['data'], self.path)
    _files.check_links(folder, self.path)  # Readers would refuse it too.
    return file_totals(folder) != outline['files']

  def is_leased(self, now: Callable[[], float]) -> bool:
    """Returns whether a reader has a lease. `now` is the storage's clock."""
    return any(
      entry.modified + int(match[1]) > now()
      for name, entry in self.entries.items()
      if (match := LEASE.fullmatch(name))
    )

  def remove(self, claim: _claim.Claim) -> bool:
    """Deletes the step unless it was replaced, and returns whether it did."""
    claim.check()
    if self._is_out_of_date(claim):
      return False
    doomed = self._settled(self.data, claim)
    self._each(claim.sign, [name + UNFINISHED for name in doomed])
    if not self._storage.delete(self.path / manifest.FILE, self.version):
      return False
    self._delete(doomed)
    return True

  def sweep(self, claim: _claim.Claim, *, unmarked: bool = False) -> None:
    """Deletes what killed writers left behind.

    Args:
      claim: The claim on this folder, or on its run.
      unmarked: Also delete data that has neither a manifest nor a mark. It may
        be a step that is being copied here, so this is only for one that
        retention would not keep.
    """
    if self.is_pinned or self._is_recent(_claim.FILE):
      return
    current = None
    if self.version:
      if not self.marked:
        return
      try:
        current = self.manifest['data']
      except _errors.CheckpointError:
        return  # Any of them may be the one that someone wants to salvage.
    elif _files.is_file(self.path / manifest.FILE):
      return  # It was committed while the folder was being listed.
    doomed = self.data if unmarked and not current else self.marked
    if doomed or self._leftovers or (unmarked and not self.entries):
      claim.check()
      if not self._is_out_of_date(claim):
        self._delete(self._settled(doomed - {current}, claim), keep=current)

  def _is_out_of_date(self, claim: _claim.Claim) -> bool:
    """Returns whether the listing, perhaps cached, missed a commit or a pin."""
    if not claim.may_read_stale:
      return False
    # A cache may go on saying that a file is absent after it has been listed.
    unseen = self._storage.refresh(self.path) - self.entries.keys()
    if unseen & {manifest.FILE, PINNED}:
      return True
    return StepFolder(self.path).version != self.version

  def _is_recent(self, name: str) -> bool:
    """Returns whether a file exists and is too new to count as abandoned."""
    entry = self.entries.get(name)
    return (
      entry is not None and time.time() - entry.modified < _ABANDONED_SECONDS
    )

  def _settled(self, names: set[str], claim: _claim.Claim) -> set[str]:
    """Returns those data folders that no other writer can commit any more."""
    return {name for name in names if not self._may_be_committed(name, claim)}

  def _may_be_committed(self, name: str, claim: _claim.Claim) -> bool:
    """Returns whether another writer might still commit this data folder."""
    mark = name + UNFINISHED
    if self._is_recent(mark) and (self.entries[mark].size or claim.signature):
      # One of the two writers may read from a cache. The other writer could
      # then miss our claim, or we could miss its commit, so we leave its data.
      return self._storage.read(self.path / mark) != claim.signature
    # A writer announces its commit before the last check of its claim.
    return not claim.is_exclusive and self._is_recent(name + _COMMITTING)

  @property
  def _leftovers(self) -> list[str]:
    """The names of half-written files and of readers' leases."""
    return [
      x
      for x in self.entries
      if _local.PARTIAL.fullmatch(x) or LEASE.fullmatch(x)
    ]

  def _delete(self, names: set[str], keep: str | None = None) -> None:
    """Deletes data folders, and then their marks and those of `keep`."""
    self._each(self._storage.delete_folder, names & self.entries.keys())
    marks = {name + UNFINISHED for name in names} | (
      {
        f'{x}{mark}'
        for x in (*names, keep)
        for mark in (UNFINISHED, _COMMITTING)
      }
      & self.entries.keys()
    )
    leftovers = [
      x for x in self._leftovers if not (keep and LEASE.fullmatch(x))
    ]
    self._each(self._storage.delete, [*marks, *leftovers])
    if keep is None:
      self._storage.delete_if_empty(self.path)

  def _each(
    self, action: Callable[[epath.Path], object], names: Iterable[str]
  ) -> None:
    """Calls `action` on the path of each named child; in a bucket, at once."""
    paths = [self.path / name for name in sorted(names)]
    _threads.map(action, paths, self._storage.concurrency)


def file_totals(data: epath.Path) -> dict[str, int]:
  """Returns the count and the total size of a data folder's essential files."""
  found = _files.children(data)
  sizes = [x.size for name, x in found.items() if chunks.FILE.fullmatch(name)]
  return {'count': len(sizes), 'bytes': sum(sizes)}


class Draft:
  """A save in progress. Leaving its `with` block uncommitted deletes its data.

  Attributes:
    name: The name of its data folder.
  """

  def __init__(
    self, folder: StepFolder, claim: _claim.Claim, superseded: set[str]
  ):
    """Prepares to replace whatever manifest `folder` had when it was listed.

    Args:
      folder: The step folder.
      claim: The claim on it, or on its run.
      superseded: The data folders in it that the commit deletes.
    """
    self._before, self._superseded = folder, superseded
    self._path, self._replaces = folder.path, folder.version
    self._storage, self._claim = _storage.of(folder.path), claim
    self._may_be_committed = False
    self.name = f'data-{secrets.token_hex(6)}'

  def begin(self) -> None:
    """Makes the data folder and its mark."""
    steps = [
      self._claim.check,
      lambda: self._storage.make_folder(self._path),
      lambda: self._claim.sign(self._path / (self.name + UNFINISHED)),
      lambda: self._storage.make_folder(self._path / self.name),
    ]
    # On a disk they run in this order. A bucket needs no order.
    _threads.map(operator.call, steps, self._storage.concurrency)

  def commit(self, content: bytes) -> None:
    """Puts the manifest in place, and deletes the data that it supersedes."""
    superseded = self._superseded - self._before.marked
    self._before._each(self._claim.sign, [x + UNFINISHED for x in superseded])
    if not self._claim.is_exclusive:
      self._storage.write(self._path / (self.name + _COMMITTING), [])
    self._claim.check()
    self._may_be_committed = True  # Even if the write then reports a failure.
    if not self._storage.write(
      self._path / manifest.FILE, [content], self._replaces
    ):
      self._may_be_committed = False
      raise _errors.CheckpointError(
        f'Another writer has saved to {self._path} meanwhile, and its '
        'checkpoint stays. Stop one of the two jobs, or give each a folder of '
        'its own.'
      )
    # A folder that was empty before has only our own marks to be deleted.
    marks = [self.name + UNFINISHED, self.name + _COMMITTING]
    known = dict.fromkeys(marks, _base.Entry(is_folder=False))
    folder = StepFolder(self._path, None if self._before.entries else known)
    self._claim.check()
    try:
      others = folder._settled(folder.marked - {self.name}, self._claim)
      folder._delete(others, keep=self.name)
    except OSError as error:
      logging.warning('Saved %s, but could not clean up: %s', self._path, error)

  def __enter__(self) -> 'Draft':
    return self

  def __exit__(self, *exc_info: object) -> None:
    if not self._may_be_committed:
      with contextlib.suppress(OSError):  # Its mark lets a later writer do it.
        self._storage.delete_folder(self._path / self.name)
        for mark in (_COMMITTING, UNFINISHED):
          self._storage.delete(self._path / (self.name + mark))
        self._storage.delete_if_empty(self._path)
