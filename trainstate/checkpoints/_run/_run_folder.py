"""Manages the step folders of a run, on behalf of its one writer."""

from collections.abc import Callable, Iterable, Mapping
import math
import time
from typing import Any, NamedTuple, TypeVar

from absl import logging
from etils import epath

from trainstate._state import _summary
from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._run import _retention
from trainstate.checkpoints._save import _write
from trainstate.checkpoints._storage import _claim
from trainstate.checkpoints._storage import _files

T = TypeVar('T')
U = TypeVar('U')
Ratings = dict[int, dict[str, float]]


class _Summary(NamedTuple):
  """The fields of a step's manifest that pruning needs, kept as a cache."""

  version: str
  identity: str
  metrics: dict[str, float]
  nbytes: int
  outline: dict[str, Any]
  healthy: bool


class RunFolder:
  """Checks, prunes and deletes a run's steps. Only process 0 writes with it.

  Attributes:
    path: The folder.
  """

  def __init__(self, path: epath.Path):
    self.path = path
    self._claim: _claim.Claim | None = None
    self._swept = False
    self._damaged: set[epath.Path] = set()
    self._summaries: dict[epath.Path, _Summary] = {}

  def _map(self, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Applies `function` to all items, as concurrently as suits the storage."""
    return _threads.map(function, items, _storage.of(self.path).concurrency)

  def claim(self) -> _claim.Claim:
    """Makes this process the run's writer, and returns its claim."""
    if self._claim is None:
      entry = _files.stat(self.path)
      if entry and (not entry.is_folder or _steps.Run(self.path).is_checkpoint):
        raise _errors.CheckpointError(
          f'{self.path} is a file or a single checkpoint. Give the manager the '
          'folder that should contain the steps.'
        )
      self._summaries.clear()
      self._claim = _claim.Claim(self.path)
    return self._claim

  def release(self) -> None:
    """Gives up the claim, so that another writer can have the run."""
    claim, self._claim, self._swept = self._claim, None, False
    self._damaged.clear()
    if claim is not None:
      claim.release()

  def admit(
    self, step: int, difference: str | None = None
  ) -> step_folder.StepFolder | epath.Path:
    """Checks that a step may be saved, and returns the folder to save it in.

    If the step exists and has not been compared yet, it returns its path
    instead.

    Args:
      step: The step.
      difference: How the step that is there differs, once that is known. It is
        then replaced if it is damaged, and refused if not.

    Raises:
      CheckpointError: An intact step is in the way.
    """
    self.claim()
    run, folder = _steps.Run(self.path), self.path / _steps.folder_name(step)
    found = step_folder.StepFolder(folder, {})
    if folder.name in run.entries:
      found = step_folder.StepFolder(folder)  # Only this version is replaced.
    self._damaged.discard(folder)
    steps = run.steps(step)
    if step in steps and difference is None:
      return steps[step]
    for other, path in steps.items():
      if path not in self._damaged and not _detect.is_damaged(path):
        which = f'is later than {step}.'
        if other == step:
          which = f'already exists, with other content. {difference}'
        raise _errors.with_advice(
          _errors.CheckpointError(f'Cannot save step {step}: {path} {which}'),
          {
            'rewind': 'To go back, first call `manager.rewind(step)`, which '
            'deletes the steps after that one; or use another folder.'
          },
        )
      self._damaged.add(path)
    if folder.name in run.entries:
      _write.check_destination(folder, overwrite=True)
      if found.data and (found.is_pinned or run.entries[folder.name].is_link):
        raise _errors.CheckpointError(
          f'Cannot save step {step}: {folder} is damaged or unfinished, but it '
          'is pinned or a link, so it is not replaced. Move it away yourself.'
        )
    self._damaged.discard(folder)
    self._summaries.pop(folder, None)
    return found

  def admit_again(self, step: int) -> step_folder.StepFolder:
    """Returns the folder of a step that a rollback is about to save again."""
    path = self.path / _steps.folder_name(step)
    if _steps.Run(self.path).own_folders().get(step) != path:
      raise _errors.CheckpointError(
        f'Cannot roll back to step {step}: it is a link or has been renamed, '
        f'and so the rollback cannot be recorded in it. Put a copy at {path}.'
      )
    self._summaries.pop(path, None)
    return step_folder.StepFolder(path)

  def draft(self, folder: step_folder.StepFolder) -> step_folder.Draft:
    """Returns the draft for a save, after deleting what killed saves left."""
    claim = self.claim()
    if not self._swept:
      folders = _steps.Run(self.path).own_folders().values()
      self._map(lambda path: step_folder.StepFolder(path).sweep(claim), folders)
    self._swept = False  # Until this save is known to have left nothing.
    return step_folder.Draft(folder, claim, folder.data)

  def committed(self) -> None:
    """Records that the last save succeeded, and so left nothing to clean up."""
    self._swept = True

  def holds(self, step: int, *, as_last: bool = False) -> bool:
    """Returns whether the run has this step, with all of its files.

    For a step in our own format, it reads no array data.

    Args:
      step: The step.
      as_last: Whether all later steps have to be damaged, too.
    """
    steps = _steps.Run(self.path).steps(step)
    path = steps.pop(step, None)
    if path is None or path in self._damaged:
      return False
    later = set(steps.values()) - self._damaged if as_last else ()
    if not all(map(_detect.is_damaged, later)):
      return False
    folder = step_folder.StepFolder(path)
    if folder.is_ours:
      return self._is_complete(folder)
    return not _detect.is_damaged(path)

  def _summary(self, folder: step_folder.StepFolder) -> _Summary | None:
    """Returns the summary of a step's manifest, from a cache if possible.

    It returns `None` unless the step is in our format and can be interpreted.
    """
    known = self._summaries.pop(folder.path, None)
    if known is None or known.version != folder.version:
      try:
        if not folder.is_ours:
          return None
        content = folder.manifest
        with manifest.interpreting(folder.path):
          nbytes = content.get('files', {}).get('bytes') or folder.open().nbytes
          known = _Summary(
            folder.version,
            content['checksum'],
            manifest.metrics(content),
            nbytes,
            {key: content.get(key) for key in ('data', 'files')},
            content.get('healthy') is True,
          )
      except _errors.CheckpointError:
        return None
    self._summaries[folder.path] = known
    return known

  def _is_complete(self, folder: step_folder.StepFolder) -> bool:
    """Returns whether a step has all its files, and no known damage."""
    summary = self._summary(folder)
    if summary is None or _read.was_found_damaged(
      folder.path, summary.identity
    ):
      return False
    try:
      return folder.path not in self._damaged and not folder.is_incomplete(
        summary.outline
      )
    except _errors.CheckpointError:
      return False

  def _ratings(self, folders: Mapping[int, epath.Path]) -> Ratings:
    """Returns the metrics by step, for the readable steps in our own format."""
    if self._claim is None:  # Others may have been writing.
      self._summaries.clear()
    unknown = [path for path in folders.values() if path not in self._summaries]
    self._map(lambda path: self._summary(step_folder.StepFolder(path)), unknown)
    known = {n: self._summaries.get(path) for n, path in folders.items()}
    return {n: x.metrics for n, x in known.items() if x is not None}

  def _without_incomplete(
    self,
    ratings: Ratings,
    folders: Mapping[int, epath.Path],
    counted: Callable[[Ratings], Iterable[int]],
  ) -> Ratings:
    """Returns `ratings` without the steps that turn out to lack files.

    To save requests, it checks only the steps that `counted` picks, and repeats
    that until all picked steps are complete.
    """
    ratings, checked = dict(ratings), set[int]()
    while steps := sorted(set(counted(ratings)) - checked):
      found = self._map(
        lambda n: self._is_complete(step_folder.StepFolder(folders[n])), steps
      )
      checked.update(steps)
      for step, is_complete in zip(steps, found):
        if not is_complete:
          del ratings[step]
    return ratings

  def best(self, policy: _retention.Policy) -> int | None:
    """Returns the complete step with the best metric, or `None`."""
    folders = dict(_steps.Run(self.path).numbered)
    ratings = self._without_incomplete(
      self._ratings(folders), folders, lambda steps: policy.ranked(steps)[:1]
    )
    return next(iter(policy.ranked(ratings)), None)

  def last_healthy(self, limit: float = math.inf) -> int | None:
    """Returns the newest complete step up to `limit` that is marked healthy."""
    folders = {n: x for n, x in _steps.Run(self.path).numbered if n <= limit}
    return self._last_healthy(self._ratings(folders), folders)

  def _last_healthy(
    self, steps: Iterable[int], folders: Mapping[int, epath.Path]
  ) -> int | None:
    """Returns the newest of `steps` that is complete and marked as healthy."""
    for step in sorted(steps, reverse=True):
      summary = self._summaries.get(path := folders[step])
      marked = summary is not None and summary.healthy
      if marked and self._is_complete(step_folder.StepFolder(path)):
        return step
    return None

  def prune(self, policy: _retention.Policy, latest: int) -> None:
    """Deletes what `policy` does not keep, except the last healthy step."""
    claim, own = self.claim(), _steps.Run(self.path).own_folders()
    folders = {step: path for step, path in own.items() if step <= latest}
    ratings = self._ratings(folders)
    unfinished = [step for step in folders if step not in ratings]
    if not unfinished and not policy.surplus(ratings):
      return
    complete = self._without_incomplete(ratings, folders, policy.counted)
    if latest not in complete:
      return
    # An incomplete step is deleted only if it would be were it complete.
    surplus = policy.surplus(complete)
    surplus += [
      step for step in policy.surplus(ratings) if step not in complete
    ]
    if not self._summaries[folders[latest]].healthy:
      spared = self._last_healthy(complete, folders)
      surplus = [step for step in surplus if step != spared]

    def now() -> float:
      entry = _files.stat(folders[latest] / manifest.FILE)
      return entry.modified if entry else 0.0

    self._map(lambda step: self._prune_one(folders[step], now), surplus)
    for step in unfinished:
      unwanted = not policy.keep_best and step in policy.surplus(
        {**complete, step: {}}
      )
      step_folder.StepFolder(folders[step]).sweep(claim, unmarked=unwanted)

  def _prune_one(self, path: epath.Path, now: Callable[[], float]) -> None:
    """Deletes a step, unless it is pinned, being read, or has been replaced.

    `now` returns the time by the storage's clock, to tell if a lease has
    expired.
    """
    began, summary = time.monotonic(), self._summaries.get(path)
    folder = step_folder.StepFolder(path)
    if summary is None or summary.version != folder.version:
      self._summaries.pop(path, None)
    elif not (folder.is_pinned or folder.is_leased(now)):
      del self._summaries[path]
      if folder.remove(self.claim()):
        logging.info(
          'Pruned %s: %s in %.2f s, in the background.',
          path,
          _summary.format_bytes(summary.nbytes),
          time.monotonic() - began,
        )

  def steps_after(self, step: int) -> list[step_folder.StepFolder]:
    """Returns the steps after `step`, and raises if one cannot be deleted."""
    run = _steps.Run(self.path)
    later = [path for n, path in run.numbered if n > step]
    finished = self._map(run.is_finished, later)
    later = [path for path, found in zip(later, finished) if found]
    folders = self._map(step_folder.StepFolder, later)
    for folder in folders:
      if (
        run.entries[folder.path.name].is_link
        or folder.is_pinned
        or not folder.is_ours
      ):
        raise _errors.CheckpointError(
          f'Cannot rewind to step {step}: {folder.path} is pinned or a link, '
          'or another library wrote it. Move it away yourself.'
        )
    return folders

  def rewind(self, step: int, *, oldest_first: bool = False) -> None:
    """Deletes the steps after `step`, or none if any of them has to stay."""
    claim, folders = self.claim(), self.steps_after(step)
    later, self._swept = [folder.path for folder in folders], False
    for folder in folders if oldest_first else reversed(folders):
      self._summaries.pop(folder.path, None)
      self._damaged.discard(folder.path)
      if not folder.remove(claim):
        raise _errors.CheckpointError(
          f'Cannot rewind to step {step}: another writer has just replaced '
          f'{folder.path}. Stop one of the two jobs.'
        )
    for path in self._map(
      lambda x: x if _detect.is_checkpoint(x, _files.stat(x)) else None, later
    ):
      if path is not None:
        raise _errors.CheckpointError(
          f'Deleted the steps after {step}, but {path} still holds weights, '
          'which would be taken for that step. Move them away yourself.'
        )
