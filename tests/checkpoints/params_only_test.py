"""Tests what `params_only` reads besides the parameters."""

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

from tests import support
from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers


def make_state(fill, **options):
  variables = {'params': {'w': jnp.full(3, fill)}}
  state = TrainState.create(optimizers.adam(0.1), variables, **options)
  return state.apply_gradient(state.params).replace_params(variables['params'])


def carry(fill):
  key = jax.random.PRNGKey(int(fill))
  return make_state(fill), {'buffer': jnp.full((2, 3), fill)}, key, int(fill)


class ParamsOnlyTest(support.TestCase):
  def restore(self, stored, target, *rules):
    checkpoints.save(self.tmp, stored, overwrite=True)
    return checkpoints.restore(
      self.tmp, target, params_only=True, assignment_map=rules
    )

  @parameterized.parameters(
    (tuple,), (list,), (lambda x: dict(zip('abcd', x)),)
  )
  def test_leaves_beside_a_state_keep_their_values(self, container):
    with self.assertWarnsRegex(UserWarning, 'not read (1|b)/buffer,'):
      report = self.restore(container(carry(7.0)), container(carry(1.0))).report
    self.assertRegex(' '.join(report.loaded), '^(0|a)/target/w$')

  @parameterized.parameters(('1/buffer', 7), (None, 1))
  def test_assignment_map_says_if_a_leaf_beside_a_state_is_read(
    self, source, expected
  ):
    with self.assertNoWarnings():
      result = self.restore(carry(7.0), carry(1.0), ('1/buffer', source)).state
    np.testing.assert_array_equal(result[1]['buffer'], expected)

  def test_stored_leaves_beside_a_state_need_not_be_in_the_target(self):
    with self.assertNoWarnings():
      (state,) = self.restore(carry(7.0), (make_state(1.0),)).state
    np.testing.assert_array_equal(state.params['w'], 7)

  def test_variables_beside_a_state_are_read(self):
    def tree(fill):
      x = jnp.full(2, fill)
      return make_state(fill), {'params': {'w': x}, 'batch_stats': {'mean': x}}

    with self.assertNoWarnings():
      _, variables = self.restore(tree(7.0), tree(1.0)).state
    np.testing.assert_array_equal(jax.tree.leaves(variables), 7)

  @parameterized.parameters(
    ('extras/reference/(.*)', r'target/\1'),
    ('(?:target|extras/reference)/(.*)', r'target/\1'),
    ('.*/w', 'target/w'),
  )
  def test_a_rule_fills_the_extra_that_it_names(self, *rule):
    target = make_state(1.0, extras={'reference': {'w': jnp.zeros(3)}})
    result = self.restore(make_state(7.0), target, rule)
    self.assertCountEqual(
      result.report.loaded, ['target/w', 'extras/reference/w']
    )
    np.testing.assert_array_equal(result.state.extras['reference']['w'], 7)

  def test_catch_all_rule_reads_no_slot_or_extra(self):
    def make(fill):
      return make_state(fill, extras={'seen': jnp.full(2, fill)})

    result = self.restore({'old': make(7.0)}, make(1.0), ('(.*)', r'old/\1'))
    self.assertEqual(result.report.loaded, ['target/w'])
