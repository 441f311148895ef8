"""Saving at a step that the run already has."""

import os
import shutil
import signal
import warnings

from absl.testing import parameterized
from flax import serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests import hosts
from tests import stores
from tests import support
from trainstate import checkpoints

Error = checkpoints.CheckpointError


def tree(**changes):
  return {
    'large': np.arange(100_000, dtype='f'),
    'small': jnp.array([0.0, np.nan], jnp.bfloat16),
    'key': jax.random.key(0),
    'count': 3,
    'name': 'a',
    'later': None,
    **changes,
  }


def last_changed():
  return np.append(np.arange(99_999, dtype='f'), np.float32(0))


CHANGES = {
  'last_element': ('large', last_changed),
  'shape': ('large', lambda: np.arange(100_000, dtype='f').reshape(2, -1)),
  'dtype': ('small', lambda: jnp.array([0.0, np.nan])),
  'sign_of_zero': ('small', lambda: jnp.array([-0.0, np.nan], jnp.bfloat16)),
  'key': ('key', lambda: jax.random.key(1)),
  'number': ('count', lambda: 4),
  'string': ('name', lambda: 'b'),
  'added': ('more', lambda: 1),
  'filled': ('later', lambda: jnp.ones(1)),
  'emptied': ('count', lambda: None),
}


def by_save(manager, value, **options):
  manager.save(5, value, **options)


def by_maybe_save(manager, value, **options):
  assert not manager.maybe_save(5, value, **options)


def by_preemption(manager, value, **options):
  signal.raise_signal(signal.SIGTERM)
  assert manager.save_if_preempted(5, value, **options)


class SameStepCase(stores.TestCase):
  def manager(self, **options):
    return checkpoints.CheckpointManager(self.root, every_steps=5, **options)

  def saved(self, value, step=5, **options):
    with self.manager() as manager:
      manager.save(step, value, **options)

  def versions(self):
    return {x: self.storage.stat(x).version for x in stores.files(self.root)}


@stores.everywhere(slow=True)
class EveryStoreTest(SameStepCase):
  @parameterized.parameters(by_save, by_maybe_save, by_preemption)
  def test_only_the_same_tree_is_accepted(self, save):
    self.saved(tree())
    before = self.versions()
    with self.assertNoWarnings(), self.manager() as manager:
      save(manager, tree())
    with (
      self.assertSays('already exists', '`large`', 'rewind', error=Error),
      self.manager() as manager,
    ):
      save(manager, tree(large=last_changed()))
    self.assertEqual(self.versions(), before)

  def test_a_step_is_compared_even_if_its_save_is_pending(self):
    with self.manager(max_host_bytes=100_000) as manager:
      self.assertTrue(manager.maybe_save(5, tree()))
      manager.save(5, tree())
      manager.save(6, tree())
      with self.assertSays('`large`', error=Error):
        manager.save(6, tree(large=last_changed()))


class SameStepTest(SameStepCase):
  @parameterized.named_parameters((k, *v) for k, v in CHANGES.items())
  def test_any_difference_is_named(self, name, value):
    self.saved(tree())
    with self.assertSays('other content', name, error=Error):
      self.saved(tree(**{name: value()}))

  def test_a_tree_that_lacks_a_stored_leaf_is_refused(self):
    self.saved({'a': 1, 'b': 2})
    with self.assertSays('other content', 'Not in the target: b', error=Error):
      self.saved({'a': 1})

  def test_the_mesh_does_not_matter(self):
    def on(data, model, state):
      shardings = support.partitioner(data, model).get_shardings(state)
      return jax.device_put(state, shardings)

    state = support.stepped(support.make_state())
    self.saved(on(2, 4, state))
    with self.assertNoWarnings():
      self.saved(on(8, 1, state))
    with self.assertSays('other content', error=Error):
      self.saved(on(8, 1, support.stepped(support.make_state(seed=1))))

  def test_select_needs_its_leaves_stored_and_all_stored_leaves_equal(self):
    self.saved(tree(), select=['small', 'count'])
    self.saved(tree(), select=['small', 'count'])
    self.saved(tree(), select='small')
    with self.assertSays('`count` is 3 there', error=Error):
      self.saved(tree(count=4), select='small')
    with self.assertSays('large', error=Error):
      self.saved(tree())

  @parameterized.product(
    save=[by_save, by_maybe_save],
    case=[
      (dict(metadata={'seconds': 2}), r"metadata\['seconds'\]"),
      (dict(metrics={'loss': 1.0}), r"metrics\['loss'\]"),
      (dict(metrics={'score': 1.0}), r"metrics\['score'\]"),
      (dict(iterator={'a': support.Position(2)}), 'iterator'),
      (dict(iterator=support.Position(1)), 'iterator'),
    ],
  )
  def test_warns_of_what_is_not_stored_beside_the_same_tree(self, save, case):
    first = dict(
      metadata={'seconds': 1, 'pair': (1, 2)},
      metrics={'loss': np.nan},
      iterator={'a': support.Position(1), 'b': support.Position(1)},
    )
    self.saved({'w': 1}, **first)
    with self.assertNoWarnings():
      self.saved({'w': 1}, **first)
      self.saved({'w': 1}, iterator={'b': support.Position(1)})
    with self.assertWarnsRegex(UserWarning, case[1]), self.manager() as manager:
      save(manager, {'w': 1}, **case[0])

  def test_functions_are_not_called_for_a_saved_step(self):
    self.saved(tree())
    with self.manager() as manager:
      by_maybe_save(manager, tree(), metadata=self.fail, metrics=self.fail)

  def test_a_damaged_step_is_saved_again(self):
    self.saved(tree())
    (file,) = self.root.glob('checkpoint_5/data-*/chunks.*')
    file.write_bytes(file.read_bytes()[:-1] + b'\1')
    with self.manager() as manager:
      self.assertTrue(manager.maybe_save(5, tree()))
    self.assertEqual(checkpoints.load(self.root)['large'][-1], 99_999)

  def test_a_preemption_at_a_saved_step_raises_if_later_ones_exist(self):
    self.saved(tree())
    self.saved(tree(count=4), step=10)
    self.saved(tree())
    with self.assertSays('later steps', error=Error), self.manager() as manager:
      by_preemption(manager, tree())

  @parameterized.parameters('format_1', 'format_2')
  def test_a_step_of_an_earlier_release_is_compared(self, name):
    shutil.copytree(support.DATA / name, self.root, dirs_exist_ok=True)
    stored = checkpoints.load(self.root)
    self.saved(stored, step=7)
    with self.assertSays('other content', error=Error):
      self.saved({**stored, 'more': 1}, step=7)

  @parameterized.parameters('orbax', 'msgpack')
  def test_a_step_of_another_library_is_compared(self, library):
    value = {'w': np.arange(6, dtype='f'), 'pair': (np.ones(2, 'f'), 3)}
    if library == 'orbax':
      with ocp.CheckpointManager(os.fspath(self.root)) as manager:
        manager.save(5, args=ocp.args.StandardSave(value))
    else:
      stores.write(self.root / 'checkpoint_5', serialization.to_bytes(value))
    before = self.versions()
    self.saved(value)
    with self.assertSays('`w` has other values', error=Error):
      self.saved({**value, 'w': -value['w']})
    self.assertEqual(self.versions(), before)


def save_step(index, folder, spec, bump, position):
  """Saves step 1, with `bump` added to the array's very last element."""
  data = hosts.numbers(0, (256, 256))
  data[-1, -1] += bump
  sharding = jax.NamedSharding(jax.make_mesh((2,), ('x',)), jax.P(*spec))
  value = jax.make_array_from_callback(data.shape, sharding, data.__getitem__)
  with (
    warnings.catch_warnings(record=True, action='always') as caught,
    checkpoints.CheckpointManager(folder, every_steps=1) as manager,
  ):
    iterator = support.Position(position * index)
    saved = manager.maybe_save(1, {'w': value}, iterator=iterator)
  return [saved, sum('iterator' in str(x.message) for x in caught)]


class SeveralHostsTest(support.TestCase):
  @pytest.mark.slow
  def test_all_hosts_get_one_answer(self):
    with hosts.Job(2) as job:
      first = job.call(save_step, self.tmp, ['x'], 0, 1)
      self.assertEqual(first, [[True, 0]] * 2)
      for spec in (['x'], [None, 'x'], []):
        again = job.call(save_step, self.tmp, spec, 0, 1)
        self.assertEqual(again, [[False, 0]] * 2)
        for result in job.run(save_step, self.tmp, spec, 1, 1):
          self.assertIn('`w` has other values', result.message)
      moved = job.call(save_step, self.tmp, ['x'], 0, 2)
      self.assertEqual(moved, [[False, 1]] * 2)
