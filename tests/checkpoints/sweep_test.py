"""Fails each storage call of each operation in turn, and checks what is left.

`sweep` works on any store. To print the number of cases:

    pytest -m slow -s tests/checkpoints/sweep_test.py
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import pathlib
import tempfile
from unittest import mock
import warnings

from absl.testing import parameterized
from etils import epath
import numpy as np
import pytest

from tests import support
from tests.checkpoints import failing
from tests.checkpoints import rollback_sweep
from trainstate import checkpoints
from trainstate.checkpoints import _storage
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._run import _run_folder
from trainstate.checkpoints._storage import _local

ERRORS = {
  'once': {},
  'once, after acting': dict(after=True),
  'for good': dict(lasting=True),
}
#: After a kill the program does nothing more, whatever it would like to.
KILL = 'kill'
POWER_CUTS = {'power cut': False, 'power cut, names survive': True}
MODES = (*ERRORS, KILL, *POWER_CUTS)


def tree(value):
  return {'big': np.full(70_000, value, np.float32), 'small': np.int32([value])}


def value_of(state):
  (value,) = {state['big'].min(), state['big'].max(), *state['small']}
  return value


@dataclasses.dataclass
class Promise:
  """What the run has to hold, given what has been acknowledged so far.

  Attributes:
    required: The steps that have to be there.
    allowed: The values that each step may have, if it is there.
    at_least: The latest step is no lower than this.
  """

  required: set
  allowed: dict
  at_least: int

  def copy(self):
    return Promise(set(self.required), dict(self.allowed), self.at_least)

  def acknowledge(self, step, value):
    self.required.add(step)
    self.allowed[step], self.at_least = {value}, step


def _save(manager, promise, step, value):
  promise.allowed[step] = promise.allowed.get(step, set()) | {value}
  manager.save(step, tree(value))
  manager.wait()
  promise.acknowledge(step, value)


def save(run, promise):
  with checkpoints.CheckpointManager(run) as manager:
    _save(manager, promise, 3, 3)


def prune(run, promise):
  promise.required.remove(1)
  with checkpoints.CheckpointManager(run, keep=2) as manager:
    _save(manager, promise, 3, 3)


def prune_to_one(run, promise):
  promise.required.clear()
  with checkpoints.CheckpointManager(run, keep=1) as manager:
    _save(manager, promise, 3, 3)


def overwrite(run, promise):
  promise.allowed[2] = {2, 20}
  checkpoints.save(run / 'checkpoint_2', tree(20), overwrite=True)
  promise.acknowledge(2, 20)


def rewind(run, promise):
  promise.required.remove(2)
  promise.at_least = 1
  with checkpoints.CheckpointManager(run) as manager:
    manager.rewind(1)
    promise.allowed[2] = set()
    _save(manager, promise, 2, 20)


def save_again(run, promise):
  """Saves other values at step 2, which no failure may get accepted."""
  with (
    checkpoints.CheckpointManager(run) as manager,
    contextlib.suppress(checkpoints.CheckpointError),
  ):
    manager.save(2, tree(20))


def claim(run, promise):
  with checkpoints.CheckpointManager(run, keep=1) as manager:
    manager.claim()


def restore(run, promise):
  result = checkpoints.restore_or_init(run, lambda: tree(0))
  assert (result.step, value_of(result.state)) == (2, 2), 'It fell back.'
  assert checkpoints.all_steps(run) == [1, 2], 'A step was not listed.'


OPERATIONS = (
  save,
  prune,
  prune_to_one,
  overwrite,
  rewind,
  save_again,
  claim,
  restore,
  rollback_sweep.roll_back,
)


@functools.cache
def _first_files(rolls_back):
  steps = (
    rollback_sweep.first_steps() if rolls_back else {1: tree(1), 2: tree(2)}
  )
  with tempfile.TemporaryDirectory() as run:
    with checkpoints.CheckpointManager(run) as manager:
      for step, content in steps.items():
        manager.save(step, content)
    files = [x for x in pathlib.Path(run).rglob('*') if x.is_file()]
    return {str(x.relative_to(run)): x.read_bytes() for x in files}


def _prepare(run, rolls_back):
  storage = _storage.of(run)
  for name, content in _first_files(rolls_back).items():
    storage.make_folder((run / name).parent)
    storage.write(run / name, [content])
  return Promise({1, 2}, {1: {1}, 2: {2}}, 2)


def _check(run, promise, tidy):
  steps = checkpoints.all_steps(run)
  assert promise.required <= set(steps), f'Lost a step: {steps}, {promise}'
  assert max(steps) >= promise.at_least, f'Went back: {steps}, {promise}'
  for step in steps:
    value = value_of(checkpoints.load(run, step=step))
    assert value in promise.allowed[step], f'Step {step} holds {value}.'
  assert checkpoints.restore_or_init(run, lambda: tree(0)).step == steps[-1]
  with checkpoints.CheckpointManager(run, keep=1) as manager:
    manager.save(9, tree(9))
  assert checkpoints.all_steps(run) == [9], 'The run could not go on.'
  if tidy:
    left = [x.name for x in run.iterdir() if x.name.startswith('checkpoint')]
    assert left == ['checkpoint_9'], f'Litter stayed: {left}'


def _case(root, operation, mode, at, locks):
  """Runs one case, and returns the number of calls that the operation made."""
  run, inner = root / 'run', _storage.of(root)
  rolls_back = operation is rollback_sweep.roll_back
  promise = _prepare(run, rolls_back)
  options = ERRORS.get(mode, dict(lasting=True))
  storage = failing.Failing(inner, at=at, locks=locks, **options)
  is_local, at_crash = isinstance(inner, _local.LocalStorage), []
  with contextlib.ExitStack() as stack:
    stack.enter_context(failing.mounted(root, storage))
    disk = None
    if mode in POWER_CUTS:
      disk = stack.enter_context(contextlib.closing(failing.Disk(root)))

    def fsync(descriptor):
      storage.call(lambda: disk and disk.fsync(descriptor))

    def crash():
      left = disk and disk.after_power_cut(names_survive=POWER_CUTS[mode])
      at_crash.extend([promise.copy(), left])

    stack.enter_context(mock.patch.object(os, 'fsync', fsync))
    if mode not in ERRORS:
      storage.on_failure = crash
    try:
      operation(run, promise)
    except checkpoints.CheckpointError as error:
      assert 'Failed on command' in str(error), error
    if mode not in ERRORS:
      if not at_crash:  # It comes just after the last call.
        crash()
      promise, left = at_crash
      if disk:
        disk.replace_by(left)
  if rolls_back:
    rollback_sweep.check(run, promise)
  else:
    tidy = is_local and locks and operation is not overwrite
    _check(run, promise, tidy)
  return storage.calls


def sweep(root, operation, mode, *, locks=True, stride=1):
  """Runs the cases of one operation and one mode, and returns their number."""
  root, count = epath.Path(root), 0
  storage = _storage.of(root)
  with warnings.catch_warnings(), mock.patch.object(os, 'fsync'):
    warnings.simplefilter('error', UserWarning)
    warnings.filterwarnings('ignore', '.*which is unfinished')
    first = (MODES.index(mode) + OPERATIONS.index(operation)) % stride
    for at in itertools.count(first, stride):
      folder = root / f'case{at}'
      try:
        calls = _case(folder, operation, mode, at, locks)
      except Exception as error:
        raise AssertionError(
          f'{operation.__name__}, call {at}, {mode}: {error!r}'
        ) from error
      storage.delete_folder(folder)
      count += 1
      if calls <= at:
        return count


class SweepTest(support.TestCase):
  @parameterized.parameters(*zip(OPERATIONS))
  def test_no_step_is_lost_if_one_of_a_sample_of_calls_fails(self, operation):
    for locks, mode in zip(itertools.cycle([True, False]), MODES):
      self.assertGreater(
        sweep(self.tmp, operation, mode, locks=locks, stride=41), 0
      )

  @parameterized.product(operation=OPERATIONS, locks=(True, False))
  @pytest.mark.slow
  def test_no_step_is_lost_whichever_call_fails(self, operation, locks):
    count = sum(sweep(self.tmp, operation, mode, locks=locks) for mode in MODES)
    print(f'{count} cases')
    self.assertGreater(count, 50)


class PlantedFaultsTest(support.TestCase):
  """Plants bugs in the library, to show that the sweep notices them."""

  def test_notices_a_folder_that_is_not_synced(self):
    with (
      mock.patch.object(_local, '_sync_folder'),
      self.assertRaisesRegex(AssertionError, 'Lost a step'),
    ):
      sweep(self.tmp, save, 'power cut', stride=10)

  def test_notices_an_error_that_is_taken_for_absence(self):
    real = failing.Failing.list

    def forgiving(storage, folder):
      with contextlib.suppress(OSError):
        return real(storage, folder)

    with (
      mock.patch.object(failing.Failing, 'list', forgiving),
      self.assertRaisesRegex(AssertionError, 'was not listed'),
    ):
      sweep(self.tmp, restore, 'for good')

  def test_notices_data_that_is_deleted_before_its_manifest(self):
    real = step_folder.StepFolder.remove

    def hasty(folder, claim):
      for name in folder.data:
        _storage.of(folder.path).delete_folder(folder.path / name)
      return real(folder, claim)

    with (
      mock.patch.object(step_folder.StepFolder, 'remove', hasty),
      self.assertRaisesRegex(AssertionError, 'DamagedError'),
    ):
      sweep(self.tmp, rewind, KILL, stride=2)

  def test_notices_a_rollback_that_deletes_the_newest_step_first(self):
    real = _run_folder.RunFolder.rewind
    with (
      mock.patch.object(
        _run_folder.RunFolder, 'rewind', lambda run, step, **_: real(run, step)
      ),
      self.assertRaisesRegex(AssertionError, r'Resumed \(3, 0, 0\)'),
    ):
      sweep(self.tmp, rollback_sweep.roll_back, KILL, stride=7)
