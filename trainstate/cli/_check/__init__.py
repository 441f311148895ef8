"""`trainstate check`, which tries the library on a user's own hardware."""

import argparse
from collections.abc import Iterator
import contextlib
import logging
import os
import platform
import re
import signal
import sys

import jax

from trainstate.checkpoints._storage import plain_files
from trainstate.cli import _launch
from trainstate.cli import _output
from trainstate.cli._check import _devices
from trainstate.cli._check import _job
from trainstate.cli._check import _speed
from trainstate.cli._check import _store

_MAX_SIZE_MIB = 65536
_PACKAGES = 'trainstate jax jaxlib flax optax tensorstore numpy'.split()  # noqa: SIM905
_VERDICTS = {True: 'ok', False: 'FAILED', None: 'skipped'}
_TO_SAVE = ('write', 'list', 'read', 'shared folder')

# Each check, and the earlier ones without which it cannot run.
_CHECKS: dict[str, tuple[_job.Check, tuple[str, ...]]] = {
  'write': (_store.write, ()),
  'list': (_store.list_folder, ()),
  'read': (_store.read, ('write',)),
  'shared folder': (_store.shared_folder, ('write', 'list')),
  'delete': (_store.delete, ('write',)),
  'conditional write': (_store.conditional_write, ('write', 'list', 'read')),
  'second writer': (_store.second_writer, _TO_SAVE),
  'flipped bit': (_store.flipped_bit, _TO_SAVE),
  'sharded step': (_devices.sharded_step, ()),
  'resume on another mesh': (_devices.resume, _TO_SAVE),
  'save beside donation': (_devices.donation, _TO_SAVE),
  'save beside offload': (_devices.offload, _TO_SAVE),
  'check_replicas': (_devices.replicas, ()),
  'stochastic rounding': (_devices.rounding, ()),
  # Nothing large is written where it could not be deleted.
  'blocking time': (_speed.blocking_time, (*_TO_SAVE, 'delete')),
  'write rate': (_speed.write_rate, ('blocking time',)),
  'read rate': (_speed.read_rate, ('write rate',)),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
  """Adds the arguments of `trainstate check` to its parser."""
  add = parser.add_argument
  add('path', help='a folder, or a gs:// or s3:// path, to work below')
  add(
    '--size_mib',
    type=int,
    default=256,
    metavar='N',
    help='how much each host writes and reads, to measure the speed (256)',
  )
  add('--json', action='store_true', help='print JSON, for a bug report')
  _launch.add_arguments(parser)
  if (configured := jax.config.values['jax_num_cpu_devices']) > 0:
    parser.set_defaults(cpu_devices=configured)


def check(args: argparse.Namespace) -> int:
  """Test that training and checkpoints work on these devices and this path."""
  if not 0 < args.size_mib <= _MAX_SIZE_MIB:
    raise ValueError(f'--size_mib has to be from 1 to {_MAX_SIZE_MIB}.')
  if re.search(r':/.*(:.*@|\?.*=)|://[^/]*@', args.path):
    raise ValueError(
      'PATH has a user name or a query. Give a local path, gs://BUCKET/PATH or '
      's3://BUCKET/PATH, and keep the credentials in the environment.'
    )
  path = plain_files.absolute(args.path)
  with _libraries_kept_out_of_output():
    _launch.start_jax(args)
    with _signals_noted() as signals:
      job = _job.Job(path, args.size_mib)
      try:
        stopped_by = _run_checks(job, signals)
      except BaseException:  # As at a second Ctrl-C, which waits for no host.
        with contextlib.suppress(OSError):
          job.remove_folder()
        raise
      job.run('cleanup', _store.cleanup)
  if job.is_first:
    _report(job, args.json)
  if stopped_by:
    return 128 + stopped_by
  return int(any(row['ok'] is False for row in job.rows.values()))


def _run_checks(job: _job.Job, signals: list[int]) -> int:
  """Runs the checks in order, and stops early if any host receives a signal.

  Returns the number of that signal, or 0 if there was none.
  """
  for number, (name, (function, needs)) in enumerate(_CHECKS.items(), 1):
    if stopped_by := job.largest(max(signals, default=0)):
      return stopped_by
    if job.is_first:
      _output.say(f'[{number}/{len(_CHECKS)}] {name}', file=sys.stderr)
    job.run(name, function, needs)
  return job.largest(max(signals, default=0))


def _report(job: _job.Job, as_json: bool) -> None:
  """Prints the results and the libraries' versions, as a table or JSON."""
  device = jax.local_devices()[0]
  versions = {
    **{name: _output.version(name) for name in _PACKAGES},
    'python': platform.python_version(),
    'backend': ' '.join(device.client.platform_version.split()),
    'devices': f'{jax.device_count()} x {device.device_kind}',
    'hosts': str(jax.process_count()),
  }
  rows = list(job.rows.values())
  if as_json:
    _output.say_json({'checks': rows, 'versions': versions})
    return
  _output.say_table(
    ['Check', 'Result', 'Detail'],
    [(row['name'], _VERDICTS[row['ok']], row['detail']) for row in rows],
  )
  _output.say('\n' + ', '.join(f'{k} {v}' for k, v in versions.items()))


@contextlib.contextmanager
def _signals_noted() -> Iterator[list[int]]:
  """Records the first Ctrl-C or SIGTERM, so that the hosts stop together."""
  signals: list[int] = []

  def note(number: int, _: object) -> None:
    if signals:
      raise KeyboardInterrupt
    signals.append(number)
    os.write(2, b'Stopping after this check, or at a second Ctrl-C.\n')

  with contextlib.ExitStack() as stack:
    for number in (signal.SIGINT, signal.SIGTERM):
      stack.callback(signal.signal, number, signal.signal(number, note))
    yield signals


@contextlib.contextmanager
def _libraries_kept_out_of_output() -> Iterator[None]:
  """Sends what C++ prints to stderr, and drops logs, which quote raw errors."""
  stdout = os.dup(1)
  os.dup2(2, 1)
  logging.disable()
  try:
    yield
  finally:
    logging.disable(logging.NOTSET)
    os.dup2(stdout, 1)
    os.close(stdout)
