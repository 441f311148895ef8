"""Detects that a checkpoint was replaced or pruned while it was being read."""

from collections.abc import Iterator, Mapping
import contextlib

from etils import epath

from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._storage import _files


def check(path: epath.Path, watched: Mapping[epath.Path, str]) -> None:
  """Raises `ChangedError` unless each file of `path` still has its version."""
  with _errors.translated('read', path):
    entries = _threads.map(_files.stat, watched, _storage.of(path).concurrency)
  for entry, version in zip(entries, watched.values()):
    if entry is None or entry.version != version:
      how = 'pruned' if entry is None else 'replaced'
      raise _errors.ChangedError(
        f'{path} was {how} while it was being read. Read it again, or another '
        'step.'
      )


def confirm(source: _source.Source) -> None:
  """Raises `ChangedError` if a checkpoint has changed since it was opened.

  If this returns, all earlier reads were of one version, and any damage that
  they found is real and was not caused by pruning.
  """
  check(source.path, source.watched)


def confirm_reads(source: _source.Source) -> None:
  """Calls `confirm`, unless checksums have already verified every read."""
  if source.identity is None:
    confirm(source)


@contextlib.contextmanager
def damage_confirmed(
  path: epath.Path, watched: Mapping[epath.Path, str]
) -> Iterator[None]:
  """Turns a `DamagedError` into a `ChangedError` if a watched file changed."""
  try:
    yield
  except _errors.DamagedError:
    check(path, watched)
    raise
