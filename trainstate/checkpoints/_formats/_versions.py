"""Makes sure that all that was read comes from one version of a checkpoint."""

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
  """Raises `ChangedError` if what was opened is no longer what lies there.

  What was read before this returns is all of one version. Damage that was found
  before it returns is real, and not the trace of a step being pruned.
  """
  check(source.path, source.watched)


def confirm_reads(source: _source.Source) -> None:
  """`confirm`, unless checksums have vouched for each read already."""
  if source.identity is None:
    confirm(source)


@contextlib.contextmanager
def damage_confirmed(
  path: epath.Path, watched: Mapping[epath.Path, str]
) -> Iterator[None]:
  """Lets a `DamagedError` out only if no watched file has changed."""
  try:
    yield
  except _errors.DamagedError:
    check(path, watched)
    raise
