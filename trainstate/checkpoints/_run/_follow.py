"""Restores each new step of a run while its trainer goes on."""

from collections.abc import Iterator
import contextlib
import math
import secrets
import threading
import time
from typing import Any, TypeVar, Unpack
import warnings

from etils import epath

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._restore import _restore
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts

T = TypeVar('T')
# A step's number, its path relative to the root, and its manifest's version.
_Step = tuple[int, str, str]

#: How long a step is safe from pruning after its reader last renewed the lease.
LEASE_SECONDS = 20
_MAX_PAUSE_SECONDS = 5.0


def follow(
  path: epath.PathLike,
  target: T,
  *,
  timeout: float | None = None,
  **options: Unpack[_restore.StepOptions],
) -> Iterator[_restore.Restored[T]]:
  """Yields the newest step of a run, and then each later one that still exists.

  While it reads a step, a lease keeps the trainer from pruning it. A reader
  that may not write to the run has no lease, and skips what was pruned. A
  damaged step is skipped with a warning. The run need not exist yet.

  Args:
    path: A run folder, or a trainer's working folder.
    target: As for `restore`.
    timeout: End after waiting this many seconds for a step; by default never.
    **options: The other arguments of `restore`, but not `step`.

  Returns:
    An iterator over the restored steps, in order.

  Raises:
    CheckpointError: The storage failed, or a step does not fit the target.

  Examples:
    >>> from trainstate import checkpoints
    >>> with checkpoints.CheckpointManager('run') as manager:
    ...   manager.save(1, {'count': 1})
    >>> [x.step for x in checkpoints.follow('run', {'count': 0}, timeout=0)]
    [1]
  """
  if timeout is not None and not (
    isinstance(timeout, int | float) and timeout >= 0
  ):
    raise _errors.CheckpointError(
      f'`timeout` is {timeout!r}. Give seconds, or None.'
    )
  if 'step' in options:
    raise _errors.CheckpointError(
      '`follow` takes no `step`. To read one, use `restore`.'
    )
  rules: dict[str, Any] = {k: x for k, x in options.items() if k != 'iterator'}
  _rules.Rules(**rules)
  root = _files.absolute(path)
  return _follow(
    root, target, math.inf if timeout is None else timeout, options
  )


def _follow(
  root: epath.Path, target: T, timeout: float, options: _restore.StepOptions
) -> Iterator[_restore.Restored[T]]:
  """Waits for each new step of a run, and yields it once it is restored.

  It skips steps that turn out to be damaged or pruned.
  """
  joint = _restore.spans_hosts(target)
  last: int | None = None
  skipped: dict[int, str] = {}  # With the version of each one's manifest.
  while True:
    with _hosts.Group('`follow`', joint=joint) as group:
      found = _wait(group, root, last, skipped, timeout)
    if found is None:
      return
    step, name, version = found
    try:
      with (
        _leased(root / name) if group.index == 0 else contextlib.nullcontext()
      ):
        restored = _restore.restore(root / name, target, **options)
    except _errors.DamagedError as error:
      warnings.warn(
        f'Passing over the DAMAGED step {step}. {error}', stacklevel=2
      )
      skipped[step] = version
    except (_errors.ChangedError, _errors.NothingThereError):  # It was pruned.
      skipped[step] = version
    else:
      last = step
      yield restored


def _wait(
  group: _hosts.Group,
  root: epath.Path,
  last: int | None,
  skipped: dict[int, str],
  timeout: float,
) -> _Step | None:
  """Polls a run until it has a step to read; returns `None` on a timeout.

  That is the first step after `last`, or the newest if `last` is `None`. The
  steps in `skipped` count only if they have been saved again.
  """
  deadline, pause = time.monotonic() + timeout, 0.02

  def choose(run: _steps.Run) -> _Step | None:
    steps = run.newest_first() if last is None else run.steps(last + 1).items()
    for step, folder in steps:
      with _errors.translated('list', folder):
        entry = _files.stat(folder / manifest.FILE)
      version = entry.version if entry else ''
      if skipped.get(step) != version:
        return step, folder.relative_to(root).as_posix(), version
    return None

  def look() -> tuple[_Step | None, float]:
    if last is None and _steps.Run(root).is_checkpoint:
      raise _errors.CheckpointError(
        f'{root} is one checkpoint. Give `follow` the run folder that holds it.'
      )
    left = deadline - time.monotonic()
    return _steps.settled(root, choose), min(left, _MAX_PAUSE_SECONDS)

  while True:
    found, left = group.lead(look)
    if found is not None or left <= 0:
      return found
    time.sleep(min(pause := pause * 1.2, left))


@contextlib.contextmanager
def _leased(folder: epath.Path) -> Iterator[None]:
  """Keeps the trainer from pruning a step during the `with` block.

  It writes a lease file into the step's folder, and renews it on a thread. If
  this process may not write there, it does nothing.
  """
  storage, done = _storage.of(folder), threading.Event()
  file = folder / f'.lease-{secrets.token_hex(6)}-{LEASE_SECONDS}'

  def renew() -> bool:
    try:
      return storage.write(file, [])
    except OSError:
      return False

  def keep_renewing() -> None:
    while not done.wait(LEASE_SECONDS / 4):
      renew()

  with _errors.translated('read', folder):
    is_ours = storage.is_file(folder / manifest.FILE)  # Nothing else is pruned.
  if not (is_ours and renew()):
    yield
    return
  thread = (
    _threads.Future(keep_renewing)
    if threading.main_thread().is_alive()
    else None
  )
  try:
    yield
  finally:
    done.set()
    if thread is not None:
      thread.join()
    with contextlib.suppress(OSError):  # It expires anyway.
      storage.delete(file)
      storage.delete_if_empty(folder)
