"""`extras.apply_gradient` finds extras anywhere, and passes on the loss."""

import collections
import pickle

from absl.testing import parameterized
from flax import core
from flax import struct
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import support
import trainstate
from trainstate import adafactor
from trainstate import checkpoints
from trainstate import extras
from trainstate import optimizers
from trainstate import testing

PARAMS = {'w': np.zeros(2, np.float32)}
GRADS = {'w': -np.ones(2, np.float32)}
Pair = collections.namedtuple('Pair', 'first second')


class Box(struct.PyTreeNode):
  content: object


class Student(trainstate.FlaxOptimTrainState):
  teacher: object = None


def student(optimizer=None, params=PARAMS, **parts):
  optimizer = optimizer or optimizers.sgd(1.0)
  return Student.create(optimizer, {'params': params}, **parts)


def followers():
  return extras.Ema.create(PARAMS, 0.5), extras.Statistics.create(PARAMS)


class NestedTest(support.TestCase):
  @parameterized.product(
    contain=[list, Box, lambda x: Pair(*x), lambda x: core.freeze({'a': x})],
    compiled=[False, True],
  )
  def test_ema_and_statistics_are_updated_at_any_depth(self, contain, compiled):
    state = student(
      extras={'nested': contain(followers()), 'top': followers()[0]},
      teacher=contain(followers()),
    )
    step = jax.jit(extras.apply_gradient) if compiled else extras.apply_gradient
    for finite in (True, jnp.array(False), None):
      state = step(state, GRADS, finite=finite)
    self.assertEqual(state.extras['top'].params['w'][0], 1.25)
    for part in (state.extras['nested'], state.teacher):
      average, count, *_ = jax.tree.leaves(part)
      self.assertEqual((average[0], count), (1.25, 2))

  def test_a_nested_state_keeps_its_own_average(self):
    critic = student(extras={'ema': followers()[0]})
    state = extras.apply_gradient(student(teacher=critic), GRADS)
    testing.assert_states_equal(state.teacher, critic)

  def test_a_step_counts_once_if_the_program_also_updates_by_hand(self):
    def step(old):
      new = extras.apply_gradient(old, GRADS)
      ema, statistics = new.teacher
      statistics = statistics.update(old.params, new.params, GRADS)
      return new.replace(teacher=(ema.update(new.params), statistics))

    state = step(jax.jit(step)(step(student(teacher=followers()))))
    self.assertEqual(state.teacher[0].params['w'][0], 2.125)
    self.assertEqual(state.teacher[1].count, 3)

  @parameterized.parameters(extras.Ema.create, extras.Statistics.create)
  def test_extra_made_for_other_parameters_is_kept_with_a_warning(self, create):
    state = student(teacher=create({'other': jnp.ones(3)}))
    with self.assertWarnsRegex(UserWarning, '`teacher` is not updated'):
      after = extras.apply_gradient(state, GRADS)
    testing.assert_states_equal(after.teacher, state.teacher)

  def test_class_names_in_released_pickles_still_load(self):
    for name in ('Ema', 'Statistics'):
      data = f'ctrainstate.extras\n{name}\n.'.encode()
      self.assertIs(pickle.loads(data), getattr(extras, name))


class DoublePrecisionTest(support.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(jax.enable_x64(True))
    self.params = {'x': jnp.full(2, 1 + 1e-10), 'z': jnp.full(2, 1 + 1e-10j)}

  def test_small_updates_reach_the_average_and_the_statistics(self):
    params = {**self.params, 'half': jnp.ones(2, jnp.float32)}
    parts = extras.Ema.create(params, 0.5), extras.Statistics.create(params)
    before = student(params=params, teacher=parts)
    grads = jax.tree.map(lambda x: jnp.full_like(x, 2e-10), params)
    ema, statistics = (after := extras.apply_gradient(before, grads)).teacher
    dtypes = [[x.dtype for x in jax.tree.leaves(s)] for s in (before, after)]
    self.assertEqual(*dtypes)
    self.assertEqual(ema.params['half'].dtype, jnp.float32)
    for name in self.params:
      moved = ema.params[name] - params[name]
      np.testing.assert_allclose(moved, -1e-10, rtol=1e-4)
      norm = statistics.values[name]['update_norm']
      np.testing.assert_allclose(norm, 2e-10 * 2**0.5, rtol=1e-4)

  def test_an_average_that_was_stored_in_single_precision_restores(self):
    single = {'x': jnp.ones(2, jnp.float32), 'z': jnp.ones(2, jnp.complex64)}
    old = student(params=self.params, teacher=extras.Ema(single, 0.999))
    checkpoints.save(self.tmp / 'old', old)
    target = old.replace(teacher=extras.Ema.create(self.params))
    average = checkpoints.restore(self.tmp / 'old', target).state.teacher.params
    testing.assert_states_equal(
      average, jax.tree.map(jnp.ones_like, self.params)
    )


class Plain(optimizers.OptimizerDef):
  """Gradient descent, as a user writes it."""

  def init_state(self, params):
    return optimizers.OptimizerState(jnp.zeros((), jnp.int32), None)

  def apply_gradient(self, hyper_params, params, state, grads):
    rate = getattr(hyper_params, 'value', 1.0)
    params = jax.tree.map(lambda x, g: x - rate * g, params, grads)
    return params, state.replace(step=state.step + 1)


class Strict(Plain):
  def update_hyper_params(self, learning_rate=None):
    return None


def _without_extra_arguments():
  return optax.GradientTransformationExtraArgs(
    lambda _: (), lambda updates, state, params=None: (updates, state)
  )


class ValueTest(support.TestCase):
  @parameterized.parameters(
    Plain(None),
    Plain(Pair(1, 2)),
    Plain(Box(1)),
    Strict(None),
    adafactor.Adafactor(0.1, factored=False),
    optimizers.low_precision(adafactor.Adafactor(0.1, factored=False)),
    optimizers.low_precision(optimizers.adamw(0.1)),
    optimizers.MultiOptimizer([('w', Plain(Box(1)))]),
    optimizers.OptaxWrapper(optax.chain(_without_extra_arguments())),
  )
  def test_optimizers_that_do_not_use_the_loss_accept_it(self, optimizer):
    state = support.make_state(optimizer, {'w': ((2,), ('mlp',))})
    expected = state.apply_gradient(GRADS)
    for step in (type(state).apply_gradient, extras.apply_gradient):
      testing.assert_states_equal(step(state, GRADS, value=3.0), expected)

  def test_optimizers_that_use_the_loss_get_it(self):
    rule = Plain(collections.namedtuple('Rate', 'value')(1.0))
    plateau = optimizers.OptaxWrapper(optax.contrib.reduce_on_plateau())
    both = optimizers.MultiOptimizer([('w', rule), ('v', plateau)])
    params = {'w': jnp.zeros(2), 'v': jnp.zeros(2)}
    state = student(optimizers.low_precision(both), params)
    state = extras.apply_gradient(state, {**params, **GRADS}, value=3.0)
    self.assertEqual(state.params['w'][0], 3)
    self.assertEqual(optax.tree.get(state.param_states, 'best_value'), 3)

  def test_a_subclass_may_have_a_step_without_the_loss(self):
    class Own(trainstate.FlaxOptimTrainState):
      def apply_gradient(self, grads):
        return super().apply_gradient(grads)

    state = Own.create(optimizers.sgd(1.0), {'params': PARAMS})
    self.assertEqual(extras.apply_gradient(state, GRADS, value=1.0).step, 1)

  def test_other_unknown_arguments_are_still_refused(self):
    with self.assertSays('has no hyperparameter rate'):
      student(Plain(Box(1))).apply_gradient(GRADS, value=1.0, rate=2.0)
