"""Healthy steps, their retention, and rolling a run back to one of them."""

import functools
import warnings

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import hosts
from tests import stores
from tests import support
import trainstate
from trainstate import checkpoints
from trainstate import extras
from trainstate import optimizers
from trainstate import testing
from trainstate.checkpoints._formats.native import manifest

NAN = float('nan')
BAD = range(13, 16)


def make_state(guard=True):
  state = trainstate.TrainState.create(
    optimizers.adam(0.1), {'params': {'w': jnp.zeros(4)}}
  )
  if not guard:
    return state
  return state.replace_extras(guard=extras.Guard.create(patience=3))


@jax.jit
def train_step(state, target):
  def loss(params):
    return jnp.mean((params['w'] - target) ** 2)

  value, grads = jax.value_and_grad(loss)(state.params)
  return extras.apply_gradient(state, grads, value=value)


def train(manager, state, until, bad=BAD, margin=2, seen=None, **options):
  """Runs the manual's loop. With `margin=None` it stops at a divergence."""
  while state.step < until:
    guard = state.extras.get('guard')
    index = int(state.step) + (0 if guard is None else int(guard.offset))
    if seen is not None:
      seen.append(index)
    state = train_step(state, NAN if index in bad else 1 + index % 3 / 10)
    manager.maybe_save(int(state.step), state, **options)
    if guard is not None and state.extras['guard'].diverged:
      if margin is None:
        break
      state = manager.roll_back(state, margin).state
  return state


def diverged(run, **options):
  """Returns step 16 of a run that has even steps, and is healthy up to 13."""
  with checkpoints.CheckpointManager(run, every_steps=2) as manager:
    return train(manager, make_state(), 99, margin=None, **options)


def counts(state):
  guard = state.extras['guard']
  return int(state.step), int(guard.offset), int(guard.rollbacks)


def resume(run, **options):
  with warnings.catch_warnings():
    warnings.filterwarnings('ignore', '.*(unhealthy|unfinished)')
    return checkpoints.restore(run, make_state(), **options).state


class HealthTest(support.TestCase):
  def is_healthy(self, tree, **options):
    checkpoints.save(self.tmp / 'step', tree, overwrite=True, **options)
    return checkpoints.inspect(self.tmp / 'step').healthy

  @parameterized.parameters(
    'float16', 'bfloat16', 'float32', 'float64', 'complex64', 'float8_e5m2'
  )
  def test_one_nan_of_either_sign_is_found_and_infinity_is_not(self, dtype):
    for value, size in zip((NAN, -NAN, np.inf, -np.inf), (3, 300_000) * 2):
      x = np.ones(size, jnp.dtype(dtype))
      x[-2] = value
      self.assertEqual(self.is_healthy({'w': x}), not np.isnan(value))

  def test_only_parameters_slots_and_streaks_count(self):
    state, nan = make_state(), jnp.full(4, NAN)
    bad_slots = state.apply_gradient({'w': nan}).replace_params(state.params)
    slots = optax.adam(0.1).init({'w': nan})
    for tree, expected in (
      (state, True),
      (state.replace_params({'w': nan}), False),
      (bad_slots, False),
      ([train_step(state, NAN)], False),
      (train_step(train_step(state, NAN), 1.0), True),
      ({'state': state.replace_extras(best=nan), 'loss': nan}, True),
      ({'params': state.params, 'loss': nan}, True),
      ({'params': {'w': nan}, 'opt_state': slots}, False),
    ):
      self.assertIs(self.is_healthy(tree), expected)
    self.assertIs(self.is_healthy(bad_slots, select='target/.*'), True)

  def test_an_unhealthy_step_is_shown_copied_and_restored_as_such(self):
    state = diverged(run := self.tmp / 'run')
    self.assertIn('healthy: false', support.run_cli('inspect', run)[1])
    output = support.run_cli('inspect', run, '--step=12', '--json')[1]
    self.assertIn('"healthy": true', output)
    checkpoints.convert(run, self.tmp / 'copy')
    self.assertIs(checkpoints.inspect(self.tmp / 'copy').healthy, False)
    with self.assertWarnsRegex(UserWarning, 'checkpoint_16 is unhealthy'):
      checkpoints.restore(run, state)
    with warnings.catch_warnings(action='error'):
      checkpoints.restore(run, state, step=12)

  def test_steps_without_a_mark_are_pruned_as_before(self):
    checkpoints.save(folder := self.tmp / 'checkpoint_1', {'w': np.ones(2)})
    content = manifest.read(folder)
    del content['healthy']
    (folder / manifest.FILE).write_bytes(manifest.encode(content))
    self.assertIsNone(checkpoints.inspect(folder).healthy)
    with checkpoints.CheckpointManager(self.tmp, keep=1) as manager:
      self.assertIsNone(manager.last_healthy_step())
      manager.save(2, {'w': np.full(2, NAN)})
    self.assertEqual(manager.all_steps(), [2])

  def test_a_healthy_step_that_lacks_files_does_not_count(self):
    with checkpoints.CheckpointManager(self.tmp, keep=2) as manager:
      for step, value in enumerate([1, 1, NAN, NAN]):
        manager.save(step, {'w': np.full(2, value, np.float32)})
        manager.wait()
        if step == 1:
          next(self.tmp.glob('checkpoint_1/*/pack.*')).unlink()
      self.assertEqual(manager.last_healthy_step(), 0)

  def test_the_checkpointer_of_t5x_keeps_the_last_healthy_step(self):
    state = make_state(guard=False)
    checkpointer = checkpoints.Checkpointer(
      state, support.partitioner(1, 1), self.tmp, keep=1
    )
    for target in (1.0, NAN, NAN):
      checkpointer.save(state := train_step(state, target))
    self.assertEqual(checkpointer.all_steps(), [1, 3])


@stores.everywhere
class EveryStoreTest(stores.TestCase):
  def test_the_last_healthy_step_outlives_unhealthy_ones(self):
    for step, value in enumerate([1, 1, NAN, NAN, NAN, 1]):
      with checkpoints.CheckpointManager(self.root, keep=1) as manager:
        manager.save(step, {'w': np.full(2, value, np.float32)})
      healthy = step if value == 1 else 1
      self.assertEqual(manager.all_steps(), sorted({healthy, step}))
      self.assertEqual(manager.last_healthy_step(), healthy)

  def test_a_run_that_rolled_back_resumes_exactly(self):
    seen, bad = [], [*BAD, *range(20, 23)]
    with checkpoints.CheckpointManager(self.root, every_steps=5) as manager:
      whole = train(manager, make_state(), 22, bad, seen=seen)
      self.assertEqual(counts(whole), (22, 13, 2))
      self.assertEqual(seen, list(range(35)))
      manager.rewind(10)
      self.assertEqual(counts(state := resume(self.root)), (10, 13, 2))
      testing.assert_states_equal(train(manager, state, 22, bad), whole)


class RollBackTest(support.TestCase):
  def manager(self):
    return self.enter_context(checkpoints.CheckpointManager(self.tmp))

  @parameterized.parameters((0, 12), (1, 12), (2, 10), (11, 2))
  def test_the_margin_counts_from_the_start_of_the_streak(self, margin, step):
    state = diverged(self.tmp, metadata={'a': 1}, metrics={'loss': 2})
    before = resume(self.tmp, step=step)
    restored = (manager := self.manager()).roll_back(state, margin)
    self.assertEqual((restored.step, manager.latest_step()), (step, step))
    self.assertEqual(counts(restored.state), (step, 16 - step, 1))
    testing.assert_states_equal(restored.state, resume(self.tmp))
    testing.assert_states_equal(restored.state.params, before.params)
    info = checkpoints.inspect(self.tmp)
    self.assertEqual((info.metadata, info.metrics), ({'a': 1}, {'loss': 2}))
    manager.save(step, restored.state)  # It is the same step, and so no error.

  @parameterized.parameters((1, -1), (1000, 0))
  def test_the_margin_counts_the_steps_of_the_state(self, factor, shift):
    manager, state = self.manager(), make_state()
    for step, target in enumerate([1, 1, 1, 1, NAN, NAN], 1):
      manager.save(step * factor + shift, state := train_step(state, target))
    restored = manager.roll_back(state, margin=2)
    self.assertEqual(restored.step, 2 * factor + shift)
    self.assertEqual(counts(restored.state), (2, 4, 1))

  def test_each_of_two_states_counts_its_own_steps(self):
    manager, slow, fast = self.manager(), make_state(), make_state()
    for step, target in enumerate([1, 1, 1, 1, NAN, NAN], 1):
      slow = train_step(slow, 1)
      fast = train_step(train_step(fast, target), target)
      manager.save(step, [slow, fast])
    states = manager.roll_back([slow, fast], margin=2).state
    self.assertEqual(list(map(counts, states)), [(3, 3, 1), (6, 6, 1)])

  def test_a_refusal_changes_nothing(self):
    state, manager = diverged(self.tmp), self.manager()
    (self.tmp / 'checkpoint_14' / 'PINNED').touch()
    (self.tmp / 'checkpoint_10').rename(self.tmp / 'elsewhere')
    (self.tmp / 'checkpoint_10').symlink_to(self.tmp / 'elsewhere')
    for margin, message in (
      (12, 'no healthy step up to step 1. To go back to step 12'),
      (-1, '`margin` is -1'),
      (0, 'checkpoint_14 is pinned'),
    ):
      with self.assertSays(message):
        manager.roll_back(state, margin)
    (self.tmp / 'checkpoint_14' / 'PINNED').unlink()
    with self.assertSays('it is a link'):
      manager.roll_back(state, 2)
    self.assertEqual(manager.all_steps(), list(range(2, 17, 2)))
    for step in (10, 12):
      self.assertEqual(counts(resume(self.tmp, step=step)), (step, 0, 0))

  def test_a_damaged_step_is_passed_over(self):
    state = diverged(self.tmp)
    file = next(self.tmp.glob('checkpoint_12/*/pack.*'))
    file.write_bytes(bytes(file.stat().st_size))
    with self.assertWarnsRegex(UserWarning, 'damaged'):
      self.assertEqual(self.manager().roll_back(state).step, 10)

  def test_rolls_back_to_a_step_from_before_the_guard_was_added(self):
    with checkpoints.CheckpointManager(self.tmp, every_steps=12) as manager:
      train(manager, make_state(guard=False), 12)
      manager.wait()
      state = resume(self.tmp, allow_missing='extras/guard/.*')
      state = train(manager, state, 99, margin=None)
      state = manager.roll_back(state).state
    fresh = make_state().extras['guard']
    expected = fresh.replace(offset=jnp.int32(4), rollbacks=jnp.int32(1))
    for result in (state, resume(self.tmp)):
      testing.assert_states_equal(result.extras['guard'], expected)

  def test_rolls_back_a_tree_without_a_guard(self):
    manager = self.manager()
    for step, value in enumerate([1, 2, 3, NAN, NAN]):
      manager.save(step, tree := {'w': np.full(1, value, np.float32)})
    self.assertEqual(manager.roll_back(tree, margin=3).state['w'], 2)
    self.assertEqual(manager.all_steps(), [0, 1])

  def test_what_the_step_left_out_stays_out(self):
    state = diverged(self.tmp, select='(?!state/param_states/).*')
    leaves = checkpoints.inspect(self.tmp).leaves.keys()
    self.manager().roll_back(state, allow_missing='state/param_states/.*')
    self.assertEqual(checkpoints.inspect(self.tmp).leaves.keys(), leaves)

  def test_the_iterator_is_not_rewound_even_after_a_resume(self):
    iterator, resumed = support.Position('early'), support.Position()
    state, manager = diverged(self.tmp, iterator=iterator), self.manager()
    with self.assertSays('Pass the iterator as `iterator`'):
      manager.roll_back(state)
    iterator.value = 'late'
    manager.maybe_save(17, state, iterator=iterator)
    manager.roll_back(state)
    resume(self.tmp, iterator=resumed)
    self.assertEqual((iterator.value, resumed.value), ('late', 'late'))


def _on_hosts(index, folder):
  mesh = jax.sharding.Mesh(jax.devices(), ('x',))
  shard = functools.partial(jax.sharding.NamedSharding, mesh)
  shardings = jax.tree.map(
    lambda x: shard(jax.P('x') if x.shape == (4,) else jax.P()),
    jax.eval_shape(make_state),
  )
  start = jax.jit(make_state, out_shardings=shardings)()
  with checkpoints.CheckpointManager(folder, every_steps=2, keep=4) as manager:
    state = train(manager, start, 18)
    same = manager.restore(state).state
    testing.assert_states_equal(
      *[jax.tree.map(lambda x: x.addressable_data(0), s) for s in (same, state)]
    )
    # Only the last host has the NaN, in its gradient and then in a parameter.
    spoilt = np.float32([1, 1, 1, NAN])
    streak = int(train_step(state, spoilt).extras['guard'].streak)
    params = jax.jit(lambda x: {'w': x['w'] * spoilt})(state.params)
    manager.save(19, state.replace_params(params))
    return *counts(same), streak, manager.last_healthy_step()


class HostsTest(support.TestCase):
  @pytest.mark.slow
  def test_hosts_skip_judge_and_roll_back_together(self):
    with hosts.Job(2) as job:
      self.assertEqual(job.call(_on_hosts, self.tmp), [[18, 6, 1, 1, 18]] * 2)
