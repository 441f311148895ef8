"""Helpers on top of `Storage` for paths, JSON, byte ranges and links."""

from collections.abc import Sequence
import os
from typing import Any

from etils import epath
import numpy as np

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _json
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._storage import _base

MAX_JSON_BYTES = 2**29


def is_local(path: epath.PathLike) -> bool:
  return '://' not in os.fspath(path)


def absolute(path: epath.PathLike) -> epath.Path:
  """Checks a user's path, and returns it as an absolute path or a URL."""
  if not isinstance(path, str | os.PathLike) or not os.fspath(path):
    raise _errors.CheckpointError(f'Expected a path, got {path!r:.80}.')
  name = os.fspath(path)
  scheme, remote, rest = name.partition('://')
  if name.startswith(('gs:/', 's3:/')) and not remote:
    raise _errors.CheckpointError(
      f'{name} has lost a slash, as URLs do in `pathlib.Path`. Pass a string '
      'or an `epath.Path`.'
    )
  if not remote:
    return epath.Path(os.path.abspath(os.path.expanduser(name)))
  if scheme.lower() not in ('gs', 's3') or rest[:1] in ('', '/'):
    raise _errors.CheckpointError(
      f'Cannot use {name}. Give a local path, gs://BUCKET/PATH or '
      's3://BUCKET/PATH.'
    )
  return epath.Path(f'{scheme.lower()}://{rest}')


def stat(path: epath.Path) -> _base.Entry | None:
  return _storage.of(path).stat(path)


def is_file(path: epath.Path) -> bool:
  return _storage.of(path).is_file(path)


def children(folder: epath.Path) -> dict[str, _base.Entry]:
  """Returns a folder's entries by name; none if the folder does not exist."""
  return _storage.of(folder).list(folder) or {}


def missing(file: epath.Path) -> _errors.DamagedError:
  """Returns the error for a file that a checkpoint needs and lacks."""
  return _errors.DamagedError(
    f'{file} is missing. Use another step, or copy the checkpoint again.'
  )


def read_json(file: epath.Path, entry: _base.Entry | None = None) -> Any:
  """Reads and parses a JSON file, and raises if it is missing or too large.

  Pass the file's `entry` if it is known, which saves a request.
  """
  entry = entry or stat(file)
  if entry is not None and entry.size > MAX_JSON_BYTES:
    raise _errors.CheckpointError(
      f'{file} is larger than the {MAX_JSON_BYTES >> 20} MiB allowed for an '
      'index. Is it the right file?'
    )
  data = _storage.of(file).read(file)
  if data is None:
    raise missing(file)
  with _errors.parsing(file):
    return _json.loads(data)


def read_spans(
  file: epath.Path, spans: Sequence[tuple[int, np.ndarray]]
) -> None:
  """Fills each `uint8` buffer from its offset in a file.

  Buffers that follow one another in the file are filled by one request.

  Raises:
    DamagedError: The file is missing, or too short.
  """
  storage, end = _storage.of(file), -1
  requests: list[tuple[int, list[np.ndarray]]] = []
  for start, buffer in spans:
    if start != end:
      requests.append((start, []))
    requests[-1][1].append(buffer)
    end = start + buffer.size
  answers = _threads.map(
    lambda request: storage.read_into(file, *request),
    requests,
    storage.concurrency,
  )
  if None in answers:
    raise missing(file)
  if not all(answers):
    raise _errors.DamagedError(
      f'{file} is cut short. Use another step, or copy the checkpoint again.'
    )


def check_name(name: Any, index: epath.Path) -> str:
  """Returns a file name from an index, and raises if it leaves the folder."""
  parts = name.rstrip('/').split('/') if isinstance(name, str) else ['']
  if {'', '.', '..'} & set(parts) or '\0' in name:
    raise _errors.CheckpointError(
      f'{index} refers to {name!r}, which is not inside its folder. A '
      'checkpoint may only use its own files.'
    )
  return '/'.join(parts)


def check_link(path: epath.Path, folder: epath.Path) -> None:
  """Refuses a symbolic link that leads out of `folder`."""
  storage = _storage.of(path)
  real, home = (os.fspath(storage.resolve(x)) for x in (path, folder))
  allowed = [home]
  # The Hugging Face cache links to a model's blobs, and those to shared ones.
  if '/snapshots/' in home:
    model = home.rpartition('/snapshots/')[0]
    allowed.append(f'{model}/blobs')
    if os.path.basename(model).startswith('models--'):
      allowed.append(f'{os.path.dirname(model)}/blobs')
  if not any(f'{real}/'.startswith(f'{x.rstrip("/")}/') for x in allowed):
    raise _errors.CheckpointError(
      f'{path} is a link to {real}, outside the checkpoint. If you trust it, '
      'copy the folder with `cp -rL` and open the copy.'
    )


def check_links(tree: epath.Path, folder: epath.Path) -> None:
  """Raises if `tree`, or anything below it, links to outside of `folder`."""
  if not is_local(tree):
    return
  check_link(tree, folder)
  storage = _storage.of(tree)
  pending, seen = [tree], set()
  while pending:
    if (parent := storage.resolve(pending.pop())) in seen:
      continue
    seen.add(parent)
    for name, entry in children(parent).items():
      if entry.is_link:
        check_link(parent / name, folder)
      if entry.is_folder:
        pending.append(parent / name)
