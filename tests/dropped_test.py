"""What a step or a restore cannot keep is refused, or gets a warning."""

import warnings

from absl.testing import parameterized
from flax import linen as nn
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import support
from trainstate import TrainState
from trainstate import optimizers

X = np.ones((2, 2), np.float32)


class Layer(nnx.Module):
  def __init__(self, shift, writes):
    self.shift, self.writes = nnx.Param(shift), writes

  def __call__(self, x):
    if self.writes:
      self.shift[...] = self.shift[...] + 1
    return jnp.sin(x + self.shift[...])


def call(layer, x):
  return layer(x)


def scanned(fn, axis=0):
  return nnx.scan(fn, in_axes=(axis, nnx.Carry), out_axes=nnx.Carry)


CALLS = {
  'plain': call,
  'jit': nnx.jit(call),
  'remat': nnx.remat(call),
  'vmap': nnx.vmap(call),
  'scan': scanned(call),
  'scan_of_remat': scanned(nnx.remat(call)),
  'scan_of_remat_along_axis_1': scanned(nnx.remat(call), 1),
  'cond': lambda m, x: nnx.cond(x.sum() > 0, nnx.remat(call), call, m, x),
}


def make_state(writes=False):
  return TrainState.create(optimizers.sgd(0.1), Layer(jnp.eye(2), writes))


class WrittenParameterTest(support.TestCase):
  def assert_warns_if(self, writes, work):
    with warnings.catch_warnings(record=True) as caught:
      warnings.simplefilter('always')
      work()
    about = [w for w in caught if 'parameter `shift`' in str(w.message)]
    self.assertLen(about, int(writes))

  @parameterized.product(name=list(CALLS), writes=[False, True])
  def test_traced_step_warns_only_if_a_parameter_is_written(self, name, writes):
    grad = nnx.grad(lambda model: CALLS[name](model, jnp.array(X)).sum())

    def step(state, grad=grad):
      model = state.to_module()
      return state.apply_gradient(grad(model), flax_mutables=model)

    state = make_state(writes)
    stacked = jax.tree.map(lambda x: x[None], state)
    for fn, argument in [
      (step, state),
      (lambda state: step(state, nnx.jit(grad)), state),
      (jax.vmap(step), stacked),
    ]:
      self.assert_warns_if(writes, lambda: jax.eval_shape(fn, argument))  # noqa: B023

  @parameterized.product(name=['plain', 'jit'], writes=[False, True])
  def test_replace_flax_mutables_warns_only_after_a_write(self, name, writes):
    state = make_state(writes)
    model = state.to_module()
    CALLS[name](model, X)
    self.assert_warns_if(writes, lambda: state.replace_flax_mutables(model))
    newer = state.apply_gradient(state.params)
    self.assert_warns_if(False, lambda: newer.replace_flax_mutables(model))

  def test_step_warns_if_a_call_added_a_parameter(self):
    state = make_state()
    model = state.to_module()
    model.seen = nnx.BatchStat(jnp.ones(2))
    with self.assertNoWarnings():
      state.apply_gradient(state.params, flax_mutables=model)
    model.lazy = nnx.Param(jnp.ones(2))
    with self.assertWarnsRegex(UserWarning, 'gained the parameter `lazy`'):
      state.apply_gradient(state.params, flax_mutables=model)

  def test_following_the_warning_gives_the_result_of_nnx_optimizer(self):
    grad = nnx.grad(lambda model: model(X).sum())
    state, theirs = make_state(True), Layer(jnp.eye(2), True)
    optimizer = nnx.Optimizer(theirs, optax.sgd(0.1), wrt=nnx.Param)
    optimizer.update(theirs, grad(theirs))
    model = state.to_module()
    grads = grad(model)
    with self.assertNoWarnings():
      kept = state.replace_params(model).apply_gradient(
        grads, flax_mutables=model
      )
      others = nnx.state(model, nnx.Not(nnx.Param))
      state.apply_gradient(grads, flax_mutables=others)
    np.testing.assert_array_equal(kept.params['shift'], theirs.shift[...])

  @parameterized.parameters(
    (lambda x: x + 1,), (lambda x: x.astype('bfloat16'),)
  )
  def test_no_warning_for_parameters_passed_to_to_module(self, change):
    def step(state):
      def loss(params):
        model = state.to_module(jax.tree.map(change, params))
        return model(X).sum(), model

      grads, model = jax.grad(loss, has_aux=True)(state.params)
      return state.apply_gradient(grads, flax_mutables=model)

    with self.assertNoWarnings():
      step(jax.jit(step)(make_state()))

  @parameterized.parameters(False, True)
  def test_linen_call_warns_only_if_a_parameter_is_written(self, writes):
    class Model(nn.Module):
      @nn.compact
      def __call__(self):
        shift = self.param('shift', lambda _: jnp.ones(2))
        if writes:
          self.put_variable('params', 'shift', shift + 1)

    def step(state):
      _, new = Model().apply(state.variables(), mutable=True)
      return state.apply_gradient(state.params, flax_mutables=new)

    state = TrainState.create(optimizers.sgd(1), {'params': {'shift': X[0]}})
    self.assert_warns_if(writes, lambda: jax.eval_shape(step, state))

  def test_parameters_among_new_mutables_do_not_hide_later_ones(self):
    variables = {'params': {'w': X}, 'stats': {'mean': X}}
    state = TrainState.create(optimizers.sgd(1), variables)
    state = state.replace_flax_mutables(state.variables())
    self.assertCountEqual(state.flax_mutables, ['stats'])
    state = state.apply_gradient(state.params)
    np.testing.assert_array_equal(state.variables()['params']['w'], 0)


class GradientShapeTest(support.TestCase):
  def step(self, optimizer, grad):
    state = TrainState.create(optimizer, {'params': {'w': jnp.ones((2, 3))}})
    return jax.eval_shape(lambda: state.apply_gradient({'w': grad}))

  @parameterized.product(
    shape=[(8, 2, 3), (1, 2, 3), (3,), (2, 1), (3, 2), ()],
    optimizer=[
      optimizers.adam(0.1),
      optimizers.low_precision(optimizers.adam(0.1), slots='bfloat16'),
      optimizers.MultiOptimizer([('w', optimizers.sgd(0.1))]),
    ],
  )
  def test_gradient_of_another_shape_raises(self, shape, optimizer):
    with self.assertSays('`w`', str(shape), '(2, 3)'):
      self.step(optimizer, jnp.ones(shape))

  def test_gradient_for_each_example_raises_under_multi_steps(self):
    multi_steps = optax.MultiSteps(optax.sgd(0.1), 2)
    with self.assertSays('`w`', '(8, 2, 3)'):
      self.step(optimizers.OptaxWrapper(multi_steps), jnp.ones((8, 2, 3)))

  def test_an_optimizer_may_take_a_gradient_for_each_example(self):
    dpsgd = optimizers.OptaxWrapper(optax.contrib.dpsgd(0.1, 1.0, 0.1, 0))
    self.assertEqual(self.step(dpsgd, jnp.ones((8, 2, 3))).params['w'].ndim, 2)

  def test_python_number_as_a_gradient_warns(self):
    with self.assertWarnsRegex(UserWarning, 'gradient of `w`'):
      self.step(optimizers.sgd(0.1), 0.0)
