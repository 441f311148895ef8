"""Commits a snapshot as a step folder, and takes such folders away again."""

from collections.abc import Callable, Mapping
import contextlib
import json
import math
import secrets
from typing import Any

from etils import epath
import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats import _manifest
from trainstate.checkpoints._formats import _store
from trainstate.checkpoints._save import _layout
from trainstate.checkpoints._save import _snapshot
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts


def save(
  path: epath.PathLike,
  tree: Any,
  *,
  metadata: Mapping[str, Any] | None = None,
  select: _patterns.Patterns | None = None,
  overwrite: bool = False,
) -> None:
  """Writes one checkpoint, and returns once it is on the disk.

  In a job with several processes, every one of them has to call this.

  Args:
    path: The folder to make.
    tree: A state, a pytree, or anything registered with `flax.serialization`.
    metadata: JSON to keep beside the arrays.
    select: Regexes for the paths to save; by default all.
    overwrite: Replace a checkpoint at `path`, which stays readable until the
      new one is whole.
  """
  folder = _files.absolute(path)
  with _errors.translated('save', folder):
    snapshot = _snapshot.take(tree, metadata=metadata, select=select)
    commit(folder, snapshot, _hosts.Group(), overwrite=overwrite)


def commit(
  folder: epath.Path,
  snapshot: _snapshot.Snapshot,
  group: _hosts.Group,
  *,
  overwrite: bool,
  max_pending_bytes: int = 1 << 30,
  on_described: Callable[[], None] | None = None,
) -> None:
  """Writes the data into a new subfolder, then the manifest that names it.

  Orbax's description of the tree is made while the disk is busy, or else, if
  someone waits for it with `on_described`, first of all.
  """
  layout = _layout.plan(snapshot)
  records: dict[str, dict[str, Any]] = {}
  with contextlib.ExitStack() as stack:

    def begin() -> str:
      _check_destination(folder, overwrite)
      _files.make_folder(folder)
      stack.callback(_remove_if_empty, folder)
      stack.enter_context(_files.Lock(folder))
      _check_destination(folder, overwrite)
      stack.callback(_sweep, folder)
      _sweep(folder)
      data = folder / f'data-{secrets.token_hex(6)}'
      _files.make_folder(data)
      return data.name

    def describe() -> None:
      if layout.tree and group.index == 0:
        _store.describe(data, layout.tree, group.index)

    def write() -> dict[str, Any]:
      if on_described:
        describe()
        on_described()
      with _store.Writer(data, group.index, max_pending_bytes) as writer:
        checksums = _write_arrays(writer, snapshot, layout, group.index == 0)
        if not on_described:
          describe()
        records.update(
          {p: _manifest.encode_leaf(x) for p, x in snapshot.leaves.items()}
        )
      report: Any = {'checksums': checksums, 'iterator': snapshot.iterator}
      if group.size > 1:
        report['shared'] = _fingerprints(snapshot)
      return report

    def finish(reports: list[dict[str, Any]]) -> None:
      content = _content(snapshot, layout, records, reports)
      if layout.tree:
        _store.merge(data)
      _manifest.write(folder, {**content, 'data': data.name})

    data = folder / group.lead(begin)
    group.run(write, finish)


def _check_destination(folder: epath.Path, overwrite: bool) -> None:
  if _detect.is_ours(folder):
    if not overwrite:
      raise _errors.CheckpointError(
        f'{folder} already holds a checkpoint. Save to another path, or pass '
        'overwrite=True.'
      )
  elif _files.is_file(folder) or _detect.list_steps(folder):
    raise _errors.CheckpointError(
      f'{folder} is a file or a run folder. Save to a path of its own, or use '
      'a `CheckpointManager`.'
    )
  elif _detect.is_checkpoint(folder) and not (
    overwrite and _detect.is_damaged(folder)
  ):
    raise _errors.CheckpointError(
      f'{folder} holds a checkpoint in another format, which is never '
      'overwritten. Save to another path.'
    )


def _write_arrays(
  writer: _store.Writer,
  snapshot: _snapshot.Snapshot,
  layout: _layout.Layout,
  is_first: bool,
) -> dict[str, list[tuple[int, str]]]:
  """Writes this process's share; what all have whole is left to the first."""
  checksums: dict[str, list[tuple[int, str]]] = {}
  for path, place in layout.places.items():
    if 'chunks' not in place:
      continue
    shape, chunks = snapshot.leaves[path].data_shape, place['chunks']
    if is_first or path in snapshot.shard_shapes:
      checksums[path] = [
        item
        for box, data in snapshot.pieces(path)
        for item in writer.put(place['name'], shape, chunks, box, data).items()
      ]
  for name, paths in layout.packs.items() if is_first else ():
    parts = [_leaves.as_bytes(snapshot.pieces(path)[0][1]) for path in paths]
    for path, part in zip(paths, parts):
      checksums[path] = [(0, _manifest.checksum(part))]
    pack = np.concatenate(parts)
    writer.put(name, pack.shape, pack.shape, _regions.entire(pack.shape), pack)
  return checksums


def _fingerprints(snapshot: _snapshot.Snapshot) -> dict[str, str]:
  """For each leaf, a digest of what has to be the same on every process."""
  result = {}
  for path, leaf in snapshot.leaves.items():
    known: Any = [_manifest.encode_leaf(leaf), snapshot.shard_shapes.get(path)]
    if leaf.nbytes and path not in snapshot.shard_shapes:
      data = _leaves.as_bytes(snapshot.pieces(path)[0][1])
      known.append(_manifest.checksum(data))
    result[path] = _manifest.checksum(json.dumps(known).encode())
  return result


def _content(
  snapshot: _snapshot.Snapshot,
  layout: _layout.Layout,
  records: dict[str, dict[str, Any]],
  reports: list[dict[str, Any]],
) -> dict[str, Any]:
  """The manifest, from what each process reported."""
  for index, report in enumerate(reports[1:], 1):
    if differing := report['shared'].items() ^ reports[0]['shared'].items():
      raise _errors.CheckpointError(
        f'`{min(differing)[0]}` differs between processes 0 and {index}, and a '
        'checkpoint has room for one value. Make it a global array, or the '
        'same everywhere.'
      )
  for path, place in layout.places.items():
    found: dict[int, str] = {}
    for report in reports:
      found.update(report['checksums'].get(path, ()))
    shape = snapshot.leaves[path].data_shape
    count = math.prod(shape) // math.prod(place.get('chunks', shape))
    records[path].update(place, checksums=[found[i] for i in range(count)])
  iterators = [r['iterator'] for r in reports if r['iterator'] is not None]
  return {
    'iterators': iterators,
    **snapshot.header,
    'leaves': list(records.values()),
  }


def _sweep(folder: epath.Path) -> None:
  """Removes the data that no manifest names. The caller holds the lock."""
  current = None
  if _detect.is_ours(folder):
    folders = [x for x in folder.iterdir() if _detect.DATA.fullmatch(x.name)]
    if len(folders) < 2:
      return
    try:
      current = _manifest.read(folder)['data']
    except _errors.CheckpointError:
      return  # Any of them may be the one that someone wants to salvage.
  for child in list(folder.iterdir()):
    if _detect.DATA.fullmatch(child.name) and child.name != current:
      child.rmtree()
  _files.partial_name(folder / _manifest.FILE).unlink(missing_ok=True)


def _remove_if_empty(folder: epath.Path) -> None:
  with contextlib.suppress(OSError):
    if not any(folder.iterdir()):
      folder.rmdir()


def remove(folder: epath.Path, *, if_unfinished: bool = False) -> None:
  """Deletes what we wrote into a step folder, and nothing else."""
  with _files.Lock(folder):
    if not if_unfinished:
      (folder / _manifest.FILE).unlink(missing_ok=True)
      _files.sync(folder)
    _sweep(folder)
  _remove_if_empty(folder)
