"""Joint clipping, a rate for each member, and sharding inside an optimizer."""

import itertools

from absl.testing import parameterized
from flax import linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import support
from tests import versions
from trainstate import TrainState
from trainstate import adafactor
from trainstate import optimizers

PARAMS = {name: jnp.zeros(4) for name in 'abc'}


def _state(optimizer, params=PARAMS, **options):
  return TrainState.create(optimizer, {'params': params}, **options)


def _two_members(first, second, **options):
  return optimizers.MultiOptimizer([('a', first), ('b', second)], **options)


class ClippingTest(support.TestCase):
  @parameterized.parameters(0.01, 1.0, 100.0)
  def test_steps_equal_those_of_one_clipped_optimizer(self, size):
    adam = optimizers.adam(0.1)
    state = _state(_two_members(adam, adam, clip_by_global_norm=1.0))
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    params = {name: PARAMS[name] for name in 'ab'}
    slots, rng = tx.init(params), np.random.default_rng(0)
    for step in range(3):
      grads = {n: jnp.asarray(rng.normal(size=4) * size**step) for n in 'ab'}
      updates, slots = tx.update(grads, slots)
      params = optax.apply_updates(params, updates)
      state = state.apply_gradient(grads)
    for name in 'ab':
      np.testing.assert_allclose(state.params[name], params[name], rtol=1e-5)

  def test_joint_norm_ignores_frozen_and_integer_parameters(self):
    optimizer = optimizers.MultiOptimizer(
      [('a|n', optimizers.sgd(1.0))], clip_by_global_norm=1.0
    )
    params = {**PARAMS, 'n': jnp.arange(4)}
    state = _state(optimizer, params).apply_gradient(
      jax.tree.map(lambda x: jnp.full_like(x, 1000), params)
    )
    np.testing.assert_allclose(state.params['a'], -0.5)

  def test_float16_gradients_with_a_large_norm_are_clipped(self):
    sgd = optimizers.sgd(1.0)
    state = _state(_two_members(sgd, sgd, clip_by_global_norm=1.0))
    grads = {name: jnp.full(4, 1000, jnp.float16) for name in 'ab'}
    norm = optax.tree.norm(state.apply_gradient(grads).params)
    self.assertAlmostEqual(float(norm), 1.0, places=2)

  def test_without_the_option_each_member_clips_on_its_own(self):
    member = optimizers.chain([optax.clip_by_global_norm(1.0), optax.sgd(1.0)])
    grads = {name: jnp.full(4, 9.0) for name in 'ab'}
    state = _state(_two_members(member, member)).apply_gradient(grads)
    self.assertAlmostEqual(float(optax.tree.norm(state.params)), 2**0.5, 5)

  def test_optimizers_with_different_limits_are_not_equal(self):
    sgd = optimizers.sgd(1.0)
    one, again, two = (
      _two_members(sgd, sgd, clip_by_global_norm=x) for x in (1.0, 1.0, 2.0)
    )
    self.assertEqual(one, again)
    self.assertNotEqual(one, two)
    self.assertNotEqual(one, _two_members(sgd, sgd))

  def test_a_limit_that_is_not_positive_is_refused(self):
    with self.assertSays('Give a positive number'):
      _two_members(optimizers.sgd(1), optimizers.sgd(1), clip_by_global_norm=0)


class RatesTest(support.TestCase):
  grads = {name: jnp.ones(4) for name in 'ab'}

  @parameterized.parameters(
    {},
    {'wrt': 'a|b'},
    {'wrap': optimizers.low_precision},
  )
  def test_each_member_steps_at_its_rate(self, wrap=lambda x: x, **options):
    optimizer = wrap(_two_members(optimizers.sgd(), adafactor.Adafactor()))
    named = {n: nn.Partitioned(x, ('embed',)) for n, x in PARAMS.items()}
    state = _state(optimizer, named, **options)
    step = jax.jit(lambda rate: state.apply_gradient(self.grads, rate).params)
    mixed = step([0.5, 0.125])
    np.testing.assert_allclose(mixed['a'], step(0.5)['a'])
    np.testing.assert_allclose(mixed['b'], step(0.125)['b'])
    self.assertLess(mixed['b'][0], 0)

  def test_none_stands_for_a_member_with_its_own_rate(self):
    state = _state(_two_members(optimizers.sgd(2.0), optimizers.sgd()))
    with self.assertNoWarnings():
      state = state.apply_gradient(self.grads, learning_rate=(None, 3.0))
    self.assertEqual([state.params[n][0] for n in 'ab'], [-2, -3])

  def test_array_with_a_rate_for_each_member_warns(self):
    members = _two_members(optimizers.sgd(), optimizers.sgd())
    ones, rates = {'a': jnp.ones(2), 'b': jnp.ones(2)}, jnp.array([2.0, 3.0])
    optimizer = members.create(ones)
    with self.assertWarnsRegex(UserWarning, r'list\(learning_rate\)'):
      optimizer.apply_gradient(ones, learning_rate=rates)
    with self.assertNoWarnings():
      new = optimizer.apply_gradient(ones, learning_rate=list(rates)).target
    self.assertEqual([new[n].tolist() for n in 'ab'], [[-1, -1], [-2, -2]])

  def test_step_raises_if_there_are_more_rates_than_members(self):
    state = _state(_two_members(optimizers.sgd(), optimizers.sgd()))
    with self.assertSays('has 3 rates', '2 members'):
      state.apply_gradient(self.grads, learning_rate=[1, 2, 3])


class ShardingInsideTest(support.TestCase):
  @parameterized.parameters(
    itertools.product(['reshard', 'constraint'], [jax.P('x'), jax.P()])
  )
  def test_a_transformation_may_shard_its_arrays(self, how, spec):
    move = jax.lax.with_sharding_constraint
    if how == 'reshard':
      move = jax.sharding.reshard

    def columns(tree):
      return jax.tree.map(lambda x: move(x, jax.P(None, 'x')), tree)

    tx = optax.GradientTransformation(
      lambda params: columns(optax.tree.zeros_like(params)),
      lambda grads, total, params: (
        optax.tree.scale(-1, jax.tree.map(lambda x: move(x, spec), grads)),
        optax.tree.add(columns(total), columns(grads)),
      ),
    )
    with jax.set_mesh(versions.explicit_mesh((8,), ('x',))):
      params = {'w': 3 * jnp.ones((8, 8), out_sharding=spec)}
      state = _state(optimizers.OptaxWrapper(tx), params)
      stepped = jax.jit(lambda s: s.apply_gradient(s.params))(state)
    np.testing.assert_array_equal(stepped.params['w'], 0)
    np.testing.assert_array_equal(stepped.param_states['w'], 3)
    self.assertEqual(
      jax.tree.map(jax.typeof, (stepped.params, stepped.param_states)),
      jax.tree.map(jax.typeof, (state.params, state.param_states)),
    )
