"""Reads and writes files on disks and in buckets, and coordinates hosts."""

from collections.abc import Callable
import functools
import os

from etils import epath

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _bulk  # noqa: F401 - notes forks.
from trainstate.checkpoints._storage import _local

# The environment variables that choose a client's endpoint and credentials.
_SETTINGS = ('AWS_', 'GOOGLE_', 'STORAGE_EMULATOR_HOST', 'TENSORSTORE_')

#: Storages that take the place of the usual one below a path. Tests put failing
#: ones here.
mounts: dict[str, _base.Storage] = {}

_LOCAL = _local.LocalStorage()


def of(path: epath.PathLike) -> _base.Storage:
  """Returns the `Storage` for a path: the local file system, or its bucket."""
  name = os.fspath(path)
  for root, storage in mounts.items():
    if f'{name}/'.startswith(f'{root}/'):
      return storage
  scheme, found, rest = name.partition('://')
  if not found:
    return _LOCAL
  settings = [(k, os.environ[k]) for k in os.environ if k.startswith(_SETTINGS)]
  return _bucket(scheme, rest.partition('/')[0], tuple(settings))


@functools.lru_cache(64)
def _bucket(scheme: str, bucket: str, settings: object) -> _base.Storage:
  """Makes the `Storage` for a bucket, which later calls then share.

  `settings` is only a part of the cache's key, so that a change of endpoint or
  credentials in the environment gives a new client.
  """
  make: Callable[[str], _base.Storage]
  if scheme == 'gs':
    from trainstate.checkpoints._storage._gcs import GcsStorage as make
  elif scheme == 's3':
    from trainstate.checkpoints._storage._s3 import S3Storage as make
  else:
    raise _errors.CheckpointError(
      f'{scheme}:// is not supported. Use a local path, gs:// or s3://.'
    )
  return make(bucket)


# Connections must not be shared with a forked process.
os.register_at_fork(after_in_child=_bucket.cache_clear)
