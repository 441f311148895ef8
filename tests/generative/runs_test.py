"""Random training runs agree with plain optax, and survive interruptions.

A seed decides the optimizer, its wrappers, the model's library, the dtypes, the
mesh, the extras and the interruptions. A failure shows its seed and its case.
This runs other cases than the usual ones, here the seeds from 5000 to 6999:

    GENERATIVE_SEED=5000 GENERATIVE_CASES=2000 pytest -m slow tests/generative
"""

import os
import pprint
import warnings

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import support
from tests.generative import cases
from tests.generative import plain_optax
from tests.generative import programs
from trainstate import checkpoints
from trainstate import testing

QUICK = range(8)
FIRST = int(os.environ.get('GENERATIVE_SEED', QUICK.stop))
WIDE = range(FIRST, FIRST + int(os.environ.get('GENERATIVE_CASES', 100)))


class GeneratedRunsTest(support.TestCase):
  @parameterized.named_parameters((f'seed_{x}', x) for x in QUICK)
  def test_run_matches_optax_and_resumes_exactly(self, seed):
    _check_seed(seed, self.tmp)

  @parameterized.named_parameters((f'seed_{x}', x) for x in WIDE)
  @pytest.mark.slow
  def test_more_runs_match_optax_and_resume_exactly(self, seed):
    _check_seed(seed, self.tmp)


def _check_seed(seed, folder):
  case, expected = _case_that_optax_can_train(seed)
  try:
    with warnings.catch_warnings(action='error', category=UserWarning):
      if not case.low_precision:
        warnings.filterwarnings('ignore', 'Training bfloat16 parameters')
      if any(step + 1 in case.interruptions for step in case.bad_steps):
        warnings.filterwarnings('ignore', '.* is unhealthy')
      _check(case, expected, folder)
  except Exception as error:
    error.add_note(f'Seed {seed} drew this:\n{pprint.pformat(case)}')
    raise


def _case_that_optax_can_train(seed):
  """Returns a seed's case, and the result of training it with plain optax.

  It draws again if optax itself refuses the combination, or diverges.
  """
  for attempt in range(10):
    case = cases.draw(seed, attempt)
    try:
      expected = plain_optax.train(case)
    except (TypeError, ValueError):
      continue
    if all(np.abs(x).max() < 1e3 for x in expected['params'].values()):
      return case, expected
  raise AssertionError(f'optax can train none of the cases of seed {seed}.')


def _check(case, expected, folder):
  """Compares a run with optax's result, and then with an interrupted run."""
  optimizer = programs.optimizer(case)
  program = programs.Program(case, optimizer, case.layout)
  initial = program.restore_or_init(folder)
  with program.context():
    tree = jax.tree.map(_copy, initial)
  uninterrupted = program.train(initial, 0, cases.STEPS)
  _assert_matches_optax(case, program, uninterrupted, expected)

  start = 0
  for stop, way in case.interruptions.items():
    tree = program.train(tree, start, stop)
    if stop == max(case.interruptions) and case.last_layout != case.layout:
      program = programs.Program(case, optimizer, case.last_layout)
    tree, start = _resumed(program, tree, stop, way, folder), stop
  tree = program.train(tree, start, cases.STEPS)
  if case.last_layout == case.layout:
    testing.assert_states_equal(tree, uninterrupted)
  else:  # Another mesh adds numbers in another order.
    _assert_matches_optax(case, program, tree, expected)


def _copy(x):
  copy = jnp.copy(x)  # This moves an offloaded PRNG key to the device.
  moved = copy.sharding.memory_kind != x.sharding.memory_kind
  return jax.device_put(copy, x.sharding) if moved else copy


def _resumed(program, tree, step, way, folder):
  """Interrupts a run in the given way, and returns the restored state."""
  if way == 'state_dict':
    return program.through_state_dict(tree)
  with checkpoints.CheckpointManager(folder) as manager:
    manager.save(step, tree)
  restored = getattr(program, way)(folder)
  testing.assert_states_equal(restored, tree)
  return restored


def _assert_matches_optax(case, program, tree, expected):
  state = programs.state_in(case, tree)
  assert state.step == cases.STEPS
  total = state.flax_mutables['batch_stats']['total']
  np.testing.assert_allclose(total, expected['total'], rtol=1e-5)
  for path, x in case.initial_params().items():
    assert support.flat(state.params)[path].dtype == x.dtype, path
  with program.context():
    weights = {'params': state, 'evaluated': state.for_inference()}
  if 'ema' in case.extras:
    weights['ema'] = state.extras['ema']
  for name, holder in weights.items():
    _assert_close(case, name, support.flat(holder.params), expected[name])
  if 'guard' in case.extras:
    assert state.extras['guard'].skipped == len(case.bad_steps)
  if 'statistics' in case.extras:
    statistics = state.extras['statistics']
    assert statistics.count == expected['updates']
    for path, norm in expected['grad_norms'].items():
      found = support.flat(statistics.values)[f'{path}/grad_norm']
      np.testing.assert_allclose(found, norm, rtol=0.01, err_msg=path)


def _assert_close(case, name, actual, expected):
  """Compares the mean error with how far training has moved a parameter.

  The largest error would not do: optimizers such as Lion take a sign, which a
  rounding error flips for a few elements.
  """
  rounds_slots = case.low_precision and case.low_precision['slots']
  share = 0.05 if rounds_slots or case.dtypes != 'float32' else 1e-3
  for path, start in case.initial_params().items():
    moved = np.abs(expected[path] - start.astype(np.float32)).mean()
    spacing = float(jnp.finfo(start.dtype).eps) * np.abs(expected[path]).mean()
    error = np.abs(np.asarray(actual[path], np.float32) - expected[path]).mean()
    assert error <= share * moved + 2 * spacing, (
      f'{name} of {path}: the mean error is {error:.3g}, and training moved it '
      f'by {moved:.3g}.'
    )
