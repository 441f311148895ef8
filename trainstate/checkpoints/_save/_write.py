"""Commits a snapshot as a step folder, with all hosts."""

from collections.abc import Callable, Mapping
import contextlib
import json
import secrets
import time
from typing import Any

from absl import logging
from etils import epath

from trainstate._state import _summary
from trainstate._tree import _types
from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._formats.native import iterator_files
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._formats.native import writer
from trainstate.checkpoints._save import _health
from trainstate.checkpoints._save import _snapshot
from trainstate.checkpoints._storage import _claim
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts

#: How long a network file system may take to show one host's files to another.
VISIBLE_SECONDS = 20.0

# Makes the draft of a save, on the first host. It may put contexts, such as a
# claim, on the stack, which is closed when the save ends.
Prepare = Callable[[contextlib.ExitStack], step_folder.Draft]


def save(
  path: epath.PathLike,
  tree: _types.PyTree,
  *,
  metadata: Mapping[str, Any] | None = None,
  select: _patterns.Patterns | None = None,
  overwrite: bool = False,
) -> None:
  """Writes one checkpoint, and returns once it is durable.

  In a job with several processes, every one of them has to call this.

  Args:
    path: The folder to make, on a disk or in a bucket.
    tree: A state, a pytree, or anything registered with `flax.serialization`.
    metadata: JSON to keep beside the arrays.
    select: Regexes for the paths to save; by default all. The parameters that
      are left out get a fingerprint, and a restore over other values warns.
    overwrite: Replace a checkpoint at `path`, which stays readable until the
      new one is complete.

  Raises:
    CheckpointError: The tree cannot be stored, `path` is taken, the storage
      failed, or the processes disagree.

  Examples:
    >>> import numpy as np
    >>> from trainstate import checkpoints
    >>> checkpoints.save('weights', {'w': np.ones(2)})
    >>> checkpoints.load('weights')
    {'w': array([1., 1.])}
  """
  began = time.monotonic()
  with _errors.translated('save', path), _hosts.Group('`save`') as group:
    folder = _files.absolute(path)
    snapshot = _snapshot.LiveSnapshot(
      tree,
      group,
      metadata=metadata,
      select=select,
      remote=not _files.is_local(folder),
    )
    group.operation = f'`save` of step {snapshot.header["step"]}'
    commit(folder, snapshot, group, alone(folder, overwrite))
  log(folder, snapshot, began, time.monotonic() - began)


def log(
  folder: epath.Path, snapshot: _snapshot.Snapshot, began: float, blocked: float
) -> None:
  """Logs a save's size and duration, and for how long it blocked the caller."""
  logging.info(
    'Saved %s: %s in %.2f s, of which the caller was blocked for %.2f s.',
    folder,
    _summary.format_bytes(sum(x.nbytes for x in snapshot.leaves.values())),
    time.monotonic() - began,
    blocked,
  )


def alone(folder: epath.Path, overwrite: bool) -> Prepare:
  """Returns a `Prepare` function for a save that has no manager.

  That function claims the folder, checks that it may be written, and deletes
  what killed writers left there.
  """

  def prepare(stack: contextlib.ExitStack) -> step_folder.Draft:
    check_destination(folder, overwrite)
    stack.callback(_storage.of(folder).delete_if_empty, folder)
    claim = stack.enter_context(_claim.Claim(folder))
    found = check_destination(folder, overwrite)
    found.entries.pop(_claim.FILE, None)  # Our own claim need not stop a sweep.
    found.sweep(claim)
    try:
      superseded = (
        found.data & {found.manifest['data']} if found.version else set()
      )
    except _errors.CheckpointError:
      superseded = found.data
    return step_folder.Draft(found, claim, superseded)

  return prepare


def check_destination(
  folder: epath.Path, overwrite: bool
) -> step_folder.StepFolder:
  """Lists a folder, and raises if a save there would harm what it holds."""
  entry, run = _files.stat(folder), _steps.Run(folder)
  found = step_folder.StepFolder(folder, run.entries)
  problem = way_out = ''
  if run.is_checkpoint:
    if not overwrite:
      problem = 'already holds a checkpoint'
      way_out = ', or pass overwrite=True'
  elif (entry and not entry.is_folder) or run.steps():
    problem = 'is a file or a run folder'
    way_out = ', or use a `CheckpointManager`'
  elif manifest.FILE in run.entries:
    problem = f'holds a {manifest.FILE} that trainstate did not write'
  elif found.is_pinned and found.data - found.marked:
    problem = 'is pinned, and holds a checkpoint that is not completely copied'
  elif _detect.is_checkpoint(folder, entry) and not (
    overwrite and _detect.is_damaged(folder)
  ):
    problem = 'holds a checkpoint in another format, which is never overwritten'
  if problem:
    raise _errors.CheckpointError(
      f'{folder} {problem}. Save to another path{way_out}.'
    )
  return found


def commit(
  folder: epath.Path,
  snapshot: _snapshot.Snapshot,
  group: _hosts.Group,
  prepare: Prepare,
) -> None:
  """Writes the data into a new subfolder, then the manifest that names it."""
  check_same(snapshot, group)
  if left_out := snapshot.left_out():
    snapshot.header['left_out'] = left_out
  layout = snapshot.layout
  judge = _health.Judge(snapshot.leaves, snapshot.healthy)
  with contextlib.ExitStack() as stack:
    draft: step_folder.Draft
    content: bytes
    positions: list[Any]
    totals: dict[str, int]

    def begin(iterators: list[Any]) -> tuple[str, int]:
      nonlocal draft, content, positions, totals
      positions = iterators
      totals = iterator_files.add_totals(layout.totals, iterators)
      draft, seed = prepare(stack), secrets.randbits(64)
      content = encode_manifest(snapshot, iterators, draft.name, seed)
      stack.enter_context(draft).begin()
      return draft.name, seed

    def write() -> tuple[list[Any], bool | None]:
      mark = name + step_folder.UNFINISHED
      if group.index and not soon(lambda: mark in _files.children(folder)):
        raise _errors.CheckpointError(
          f'{folder} is not the folder in which process 0 is saving. All '
          'processes need the same folder, on a shared disk or in a bucket.'
        )
      iterator_files.write(folder / name, snapshot.iterator_files)
      share = writer.write_share(
        folder / name,
        layout,
        snapshot.leaves,
        snapshot.fetch,
        seed=seed,
        max_pending_bytes=snapshot.max_pending_bytes,
        look_at=judge.look_at,
      )
      return share, judge.healthy

    def finish(reports: list[Any]) -> None:
      nonlocal content
      shares, verdicts = zip(*reports)
      if snapshot.healthy and not all(verdicts):
        snapshot.healthy = False
        content = encode_manifest(snapshot, positions, name, seed)
      data = folder / name
      writer.write_files(
        data, layout.index.shared_files([x for share in shares for x in share])
      )
      if group.size > 1 and not soon(
        lambda: step_folder.file_totals(data) == totals
      ):
        raise _errors.CheckpointError(
          f'Not all of the files that the processes wrote show in {data}. All '
          'need the same folder, on a shared disk or in a bucket.'
        )
      draft.commit(content)

    name, seed = group.run(lambda: snapshot.iterator, begin)
    group.run(write, finish)


def encode_manifest(
  snapshot: _snapshot.Snapshot, iterators: list[Any], data: str, seed: int
) -> bytes:
  """Returns the bytes of the manifest that describes a snapshot."""
  places, given = (
    snapshot.layout.places,
    [x for x in iterators if x is not None],
  )
  if len({isinstance(x, dict) and frozenset(x) for x in given}) > 1:
    raise _errors.CheckpointError(
      '`iterator` differs between processes. Give its iterators the same names '
      'everywhere.'
    )
  header = {'iterators': given, **snapshot.header}
  if snapshot.healthy is not None:
    header['healthy'] = snapshot.healthy
  totals = snapshot.layout.totals
  return manifest.encode(
    {
      **header,
      'data': data,
      'seed': f'{seed:016x}',
      'files': iterator_files.add_totals(totals, header['iterators']),
      'leaves': [
        {**manifest.encode_leaf(leaf), **places.get(path, {})}
        for path, leaf in snapshot.leaves.items()
      ],
    }
  )


def check_same(snapshot: _snapshot.Snapshot, group: _hosts.Group) -> None:
  """Raises unless all processes are saving the same tree in the same way."""
  if group.size == 1:
    return
  own = snapshot.digests()
  other = group.first_other(
    lambda: manifest.checksum(json.dumps(own, sort_keys=True).encode())
  )
  if not other:
    return

  def raise_difference(reports: list[Any]) -> None:
    differing = reports[0].items() ^ reports[other].items()
    name, _ = min(differing)
    raise _errors.CheckpointError(
      f'`{name.removeprefix("/")}` differs between processes 0 and {other}, '
      'and a checkpoint has room for one value. Make it a global array, or the '
      'same everywhere. An array that is on only one process cannot be saved.'
    )

  group.run(
    lambda: own if group.index in (0, other) else None, raise_difference
  )


def soon(condition: Callable[[], bool]) -> bool:
  """Polls `condition` for `VISIBLE_SECONDS`, and returns whether it held."""
  deadline, pause = time.monotonic() + VISIBLE_SECONDS, 0.05
  while not condition():
    if time.monotonic() > deadline:
      return False
    time.sleep(pause := min(pause * 2, 2.0))
  return True
