"""Checks every interleaving of two writers whom no lock keeps apart.

A writer's next storage call depends only on the answers that it has had. So the
real manager is run once for each distinct history of answers, and the search
goes over the states (store, one history, the other history). Each state is
checked, which also covers either writer dying at any point.

A writer reaches the store directly, as a bucket's client does, or through a
mount. A mount grants every lock, and answers every read from the copy of the
store that it made at its first call. Its conditional writes and deletes are
atomic, which `tests/stores/mount_test.py` checks on the real gcsfuse.
"""

import contextlib
import functools
import itertools
import random
import secrets
import threading
import time
import types
from unittest import mock

from absl.testing import parameterized
import numpy as np
import pytest

from tests import support
from tests.checkpoints import failing
from trainstate import checkpoints
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _claim

RUN = '/in_memory/run'
NOW = time.time()
PROGRAMS = {
  'claim': (),
  'save': (('save', 3),),
  'save_later': (('save', 4),),
  'rewind': (('rewind', 1),),
  'rewind_and_save': (('rewind', 1), ('save', 2)),
}
# Two writers that both rewind and save again have too many states to visit.
PAIRS = list(itertools.combinations_with_replacement(PROGRAMS, 2))[:-1]
#: A mount updates its copy of a folder on `refresh`. A frozen one never does.
BUCKET, MOUNT, FROZEN = 'bucket', 'mount', 'frozen'
READS = ('stat', 'list', 'read')


def act(files, author, name, path, *args):
  """Applies a call to an in-memory store; returns its files and the answer."""
  found = files.get(path)
  version = found[0] if found else _base.ABSENT
  below = {k: v for k, v in files.items() if k.startswith(f'{path}/')}

  def entry(file):
    return _base.Entry(False, len(file[1]), file[0], NOW)

  if name == 'stat':
    return files, entry(found) if found else _base.Entry(
      True
    ) if below else None
  if name == 'list':
    parts = {k[len(path) + 1 :].partition('/')[:2]: v for k, v in below.items()}
    pairs = {
      (k, _base.Entry(True) if deep else entry(v))
      for (k, deep), v in parts.items()
    }
    return files, tuple(sorted(pairs))
  if name == 'read':
    return files, found and found[1]
  if name == 'delete_folder':
    return {k: v for k, v in files.items() if k not in below}, None
  if name == 'delete':
    if found and args[0] not in (None, version):
      return files, False
    return {k: v for k, v in files.items() if k != path}, True
  content, expected = args
  if expected not in (None, version):
    return files, False
  return {**files, path: (f'{author}:{hash(content)}', content)}, True


def refreshed(cache, files, folder):
  """Returns a mount's cache after it has listed `folder` anew."""

  def child(path):
    if path.startswith(f'{folder}/'):
      name, slash, _ = path[len(folder) + 1 :].partition('/')
      return name + slash
    return None

  # What is inside a subfolder stays as it was cached.
  subfolders = {*map(child, cache)} & {*map(child, files)} - {None}
  kept = {None, *(name for name in subfolders if name.endswith('/'))}
  return {k: v for k, v in cache.items() if child(k) in kept} | {
    k: v for k, v in files.items() if child(k) not in kept
  }


def act_through(kind, files, cache, author, name, path, *args):
  """Returns the files and the writer's cache after a call, and its answer."""
  if kind == BUCKET:
    files, result = act(files, author, name, path, *args)
    return files, None, result
  cache = files if cache is None else cache
  if name == 'refresh':
    cache = cache if kind == FROZEN else refreshed(cache, files, path)
    name = 'list'
  if name in READS:
    return files, cache, act(cache, author, name, path)[1]
  files, result = act(files, author, name, path, *args)
  if result is not False:
    unconditional = (*args[:-1], None) if args else ()
    cache, _ = act(cache, author, name, path, *unconditional)
  return files, cache, result


class Memory(_base.Storage):
  """A `Storage` that passes each call to the function `answer`."""

  def __init__(self, answer, author, kind):
    self._answer, self._author = answer, author
    self.may_be_stale = kind != BUCKET

  def lock(self, folder):
    if self.may_be_stale:
      identity = self._author.encode()
      return types.SimpleNamespace(identity=identity, release=lambda: None)
    return None

  def refresh(self, folder):
    return set(dict(self._answer('refresh', str(folder))))

  def stat(self, path):
    return self._answer('stat', str(path))

  def list(self, folder):
    return dict(self._answer('list', str(folder))) or None

  def read(self, file):
    return self._answer('read', str(file))

  def read_into(self, file, start, buffers):
    raise AssertionError('These checkpoints have only packs.')

  def write(self, file, parts, version=None):
    # Orbax's index is three more files that no writer ever looks at.
    if 'orbax' in file.name or file.name in ('manifest.ocdbt', '_METADATA'):
      return True
    return self._answer('write', str(file), b''.join(parts), version)

  def delete(self, file, version=None):
    return self._answer('delete', str(file), version)

  def delete_folder(self, folder):
    self._answer('delete_folder', str(folder))

  def tensorstore_spec(self, folder):
    raise AssertionError('Format 2 needs no TensorStore.')


@contextlib.contextmanager
def repeatable(author, answer, kind=BUCKET):
  """Mounts a `Memory` storage, with seeded tokens and without threads."""
  rng = random.Random(author)
  with (
    failing.mounted(RUN, Memory(answer, author, kind)),
    mock.patch.object(secrets, 'token_hex', lambda n: rng.randbytes(n).hex()),
    mock.patch.object(secrets, 'randbits', rng.getrandbits),
    mock.patch.object(threading.Thread, 'start', _no_thread),
  ):
    yield


def _no_thread(_):
  raise RuntimeError


def run_program(author, program, log):
  """Runs a writer's saves and rewinds, and records them in `log`.

  Only a writer that just claims releases the run. The others end as if killed.
  """
  manager = checkpoints.CheckpointManager(
    RUN, keep=2 if author == 'first' else 1
  )
  manager.claim()
  for action, step in program:
    log.append((action, step))
    if action == 'rewind':
      manager.rewind(step)
    else:
      manager.save(step, {'w': np.full(2, step), 'by': author})
      manager.wait()
      log.append(('acknowledged', step))
  if not program:
    manager.close()


def alone(files, work):
  """Runs `work` undisturbed, and gives the files afterwards and its result."""

  def answer(*call):
    nonlocal files
    files, result = act(files, 'first', *call)
    return result

  with repeatable('first', answer):
    result = work()
  return files, result


class Writer:
  """A point in a program, reached by a history of answers.

  Attributes:
    call: The storage call that comes next, or `None` at the end.
    log: What the program has begun and acknowledged so far.
    wrote: The files that it has written.
  """

  def __init__(self, author, kind, program, history=(), wrote=frozenset()):
    self.author, self.kind = author, kind
    self._program, self._history = program, history
    self.call, self.log, self.wrote, self._next = None, (), wrote, {}

  def _child(self, result):
    wrote = (
      self.wrote | {self.call[1]}
      if self.call[0] == 'write' and result
      else self.wrote
    )
    history = (*self._history, result)
    child = Writer(self.author, self.kind, self._program, history, wrote)
    self._next[result] = child
    return child

  def run(self, files, cache=None):
    """Replays the history, and goes on undisturbed to learn what comes next."""
    answers, log, point = iter(self._history), [], self

    def answer(*call):
      nonlocal files, cache, point
      for result in answers:
        return result
      point.call, point.log = call, tuple(log)
      files, cache, result = act_through(
        self.kind, files, cache, self.author, *call
      )
      point = point._child(result)
      return result

    with (
      repeatable(self.author, answer, self.kind),
      contextlib.suppress(checkpoints.CheckpointError),
    ):
      run_program(self.author, self._program, log)
    point.log = tuple(log)
    return self

  def advance(self, files, cache):
    """Makes the next call. Returns the files, the cache and the next point."""
    files, cache, result = act_through(
      self.kind, files, cache, self.author, *self.call
    )
    point = self._next.get(result) or self._child(result).run(files, cache)
    # Reading its own cache neither affects nor depends on the other writer.
    if self.kind != BUCKET and point.call and point.call[0] in READS:
      return point.advance(files, cache)
    return files, cache, point


def manifest(step):
  return f'{RUN}/checkpoint_{step}/manifest.json'


@functools.cache
def check_listed_steps(items):
  def load_all():
    for step in checkpoints.all_steps(RUN):
      assert checkpoints.load(RUN, step=step)['w'].tolist() == [step, step]

  alone(dict(items), load_all)


def check_move(writer, moved, before, after, claims):
  """Asserts that one storage call has lost no step.

  A step may be deleted only by a rewind or by pruning, and never by an older
  writer than the one that saved it.
  """
  for step in range(1, 5):
    old = before.get(manifest(step))
    if old and old != after.get(manifest(step)):
      author, (action, target) = old[0].partition(':')[0], writer.log[-1]
      is_newer = claims.index(author) > claims.index(writer.author)
      assert not is_newer, 'A newer step was lost.'
      assert (
        step > target
        if action == 'rewind'
        else (step < target and manifest(target) in writer.wrote)
      ), 'A step was lost.'
  for action, step in moved.log[len(writer.log) :]:
    assert action != 'acknowledged' or manifest(step) in moved.wrote
  if writer.call[0] == 'write' and writer.call[1].endswith('manifest.json'):
    assert claims[-1] == writer.author or any(
      name.endswith('.committing') for name in before
    ), 'An older writer committed unannounced.'


def explore(one, other, kinds=(BUCKET, BUCKET)):
  """Checks all interleavings of two programs; counts the states and paths."""
  files, _ = alone(
    {}, lambda: run_program('first', [('save', 1), ('save', 2)], [])
  )
  seen = {}

  def visit(files, writers, caches, claims):
    places = [
      writer.call and (writer, cache and frozenset(cache.items()))
      for writer, cache in zip(writers, caches)
    ]
    key = (frozenset(files.items()), *places, claims)
    if key not in seen:
      listed = [
        x for x in files.items() if '/data-' not in x[0] or '/pack' in x[0]
      ]
      check_listed_steps(frozenset(x for x in listed if '/checkpoint_' in x[0]))
      total = 0
      for i, writer in enumerate(writers):
        if writer.call is not None:
          after, cache, moved = writer.advance(files, caches[i])
          order = claims
          if writer.call[:2] == ('write', f'{RUN}/{_claim.FILE}'):
            order = (*claims, writer.author)
          check_move(writer, moved, files, after, order)
          total += visit(
            after,
            (*writers[:i], moved, *writers[i + 1 :]),
            (*caches[:i], cache, *caches[i + 1 :]),
            order,
          )
      seen[key] = total or 1
    return seen[key]

  writers = (
    Writer('a', kinds[0], PROGRAMS[one]).run(files),
    Writer('b', kinds[1], PROGRAMS[other]).run(files),
  )
  interleavings = visit(files, writers, (None, None), ('first',))
  return len(seen), interleavings


class TwoWritersTest(support.TestCase):
  def setUp(self):
    super().setUp()
    # All tests write the same steps. If one with a planted bug left them marked
    # as damaged, the writers of later tests would not prune.
    self.enter_context(mock.patch.object(_read, '_found_damaged', set()))

  def test_no_step_is_lost_by_a_claim_at_any_point_of_a_save(self):
    self.assertGreater(explore('save', 'claim')[1], 10_000)

  def test_no_step_is_lost_by_a_claim_during_a_save_on_two_mounts(self):
    self.assertGreater(explore('save', 'claim', (MOUNT, MOUNT))[1], 1000)

  @parameterized.parameters(
    *[(*pair, (kind, kind)) for pair in PAIRS for kind in (MOUNT, FROZEN)],
    ('save', 'save_later', (MOUNT, BUCKET)),
    ('save', 'save_later', (BUCKET, MOUNT)),
    ('save', 'save', (BUCKET, MOUNT)),
    ('save', 'rewind', (MOUNT, BUCKET)),
  )
  @pytest.mark.slow
  def test_no_interleaving_loses_a_step_if_reads_are_stale(
    self, one, other, kinds
  ):
    states, interleavings = explore(one, other, kinds)
    print(f'{one} and {other} on {kinds}: {states} states')
    # Two writers that only claim make four calls each, and have the fewest.
    self.assertGreater(interleavings, 50 if one == other == 'claim' else 100)

  @pytest.mark.slow
  def test_it_notices_a_writer_that_trusts_its_lock_on_a_mount(self):
    with (
      mock.patch.object(_claim.Claim, 'is_exclusive', True),
      self.assertRaisesRegex(
        (AssertionError, checkpoints.CheckpointError), 'damaged|unannounced'
      ),
    ):
      explore('save', 'save_later', (MOUNT, MOUNT))

  @pytest.mark.slow
  def test_it_notices_unsigned_marks_if_the_cache_never_refreshes(self):
    with (
      mock.patch.object(_claim.Claim, 'signature', b''),
      self.assertRaisesRegex(checkpoints.CheckpointError, 'damaged'),
    ):
      explore('save', 'save_later', (FROZEN, FROZEN))

  @parameterized.parameters(*PAIRS)
  @pytest.mark.slow
  def test_no_interleaving_loses_a_step_in_a_bucket(self, one, other):
    states, interleavings = explore(one, other)
    print(
      f'{one} and {other}: {states} states, {interleavings:.1e} interleavings'
    )
    self.assertGreater(interleavings, 100)

  @pytest.mark.slow
  def test_it_notices_a_sweep_that_ignores_a_commit_in_flight(self):
    with (
      mock.patch.object(
        step_folder.StepFolder, '_settled', lambda _, names, claim: names
      ),
      self.assertRaisesRegex(checkpoints.CheckpointError, 'damaged'),
    ):
      explore('save', 'save_later')

  @pytest.mark.slow
  def test_it_notices_a_writer_that_never_checks_its_claim(self):
    with (
      mock.patch.object(_claim.Claim, 'check'),
      self.assertRaises((AssertionError, checkpoints.CheckpointError)),
    ):
      explore('save_later', 'rewind_and_save')
