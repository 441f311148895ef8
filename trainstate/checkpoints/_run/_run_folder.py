"""A run's folder, as its one writer sees it."""

import contextlib

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats import _manifest
from trainstate.checkpoints._run import _retention
from trainstate.checkpoints._save import _write
from trainstate.checkpoints._storage import _files


class RunFolder:
  """Admits, prunes and removes steps. Only the first process uses it."""

  def __init__(self, path: epath.Path):
    self.path = path
    self._lock: _files.Lock | None = None
    self._damaged: set[int] = set()
    self._metrics: dict[int, dict[str, float]] = {}

  def claim(self) -> None:
    """Becomes the writer, and clears away what a killed one left."""
    if self._lock is not None:
      return
    if _files.is_file(self.path) or _detect.is_ours(self.path):
      raise _errors.CheckpointError(
        f'{self.path} is a file or a single checkpoint. Give the manager the '
        'folder in which the steps should lie.'
      )
    _files.make_folder(self.path)
    self._lock = _files.Lock(self.path)
    for folder in _detect.list_unfinished(self.path).values():
      # It is in use if it is locked, and harmless if it cannot be removed.
      with contextlib.suppress(_errors.CheckpointError, OSError):
        _write.remove(folder, if_unfinished=True)

  def release(self) -> None:
    if self._lock is not None:
      self._lock.release()
    self._lock = None
    self._damaged.clear()
    self._metrics.clear()

  def admit(self, step: int) -> None:
    """Raises if a whole step stands at `step` or after it."""
    self.claim()
    for other, folder in _detect.list_steps(self.path).items():
      if other < step or other in self._damaged:
        continue
      if not _detect.is_damaged(folder):
        which = 'already exists' if other == step else f'is later than {step}'
        raise _errors.CheckpointError(
          f'Cannot save step {step}: {folder} {which}. To go back, first call '
          '`manager.rewind(step)`, which deletes the steps after that one; or '
          'use another folder.'
        )
      self._damaged.add(other)
    self._damaged.discard(step)
    self._metrics.pop(step, None)

  def holds(self, step: int) -> bool:
    """Whether this step is here and whole."""
    folder = _detect.list_steps(self.path).get(step)
    return folder is not None and not _detect.is_damaged(folder)

  def own_steps(self) -> dict[int, dict[str, float]]:
    """The metrics of each step that we wrote and can still read."""
    known, steps = self._metrics if self._lock else {}, {}
    for step, folder in _detect.list_steps(self.path).items():
      if step not in known and _detect.is_ours(folder):
        with contextlib.suppress(_errors.CheckpointError, FileNotFoundError):
          metrics = _manifest.read(folder)['metrics']
          known[step] = {name: float(x) for name, x in metrics.items()}
      if step in known and step not in self._damaged:
        steps[step] = known[step]
    return steps

  def prune(self, surplus: list[int]) -> None:
    folders = _detect.list_steps(self.path)
    for step in surplus:
      if not (folders[step] / _retention.PINNED).exists():
        _write.remove(folders[step])
        self._metrics.pop(step, None)

  def rewind(self, step: int) -> None:
    self.claim()
    steps = _detect.list_steps(self.path)
    later = [n for n in steps if n > step]
    for n in later:
      if (
        not _detect.is_ours(steps[n]) or (steps[n] / _retention.PINNED).exists()
      ):
        raise _errors.CheckpointError(
          f'Cannot rewind to step {step}: {steps[n]} is pinned, or another '
          'library wrote it. Move it away yourself.'
        )
    self.prune(later[::-1])
    self._damaged -= set(later)
