"""Optimizers on a mesh with Explicit axes, with no partitioner."""

import functools

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import optax_catalogue
from tests import support
import trainstate
from trainstate import adafactor
from trainstate import extras
from trainstate import optimizers
from trainstate import testing

P = jax.sharding.PartitionSpec
LEAVES = {
  'wide': ((64, 96), P('x', 'y')),
  'square': ((8, 8), P(None, ('x', 'y'))),
  'bias': ((96,), P('y')),
}


def _optax(name):
  return optimizers.OptaxWrapper(optax_catalogue.OPTIMIZERS[name]())


def _adafactor():
  return adafactor.Adafactor(0.01, beta1=0.9, min_dim_size_to_factor=8)


def make_state(optimizer, dtype=np.float32):
  """Returns a state with one integer leaf, sharded on the current mesh."""
  rng = np.random.default_rng(0)
  sharded = not jax.sharding.get_abstract_mesh().empty
  params = {
    name: jax.device_put(
      rng.normal(size=shape).astype(dtype), spec if sharded else None
    )
    for name, (shape, spec) in LEAVES.items()
  }
  params['ids'] = jax.device_put(np.arange(8), P('x') if sharded else None)
  axes = support.axes_collection(
    {k: [None] * x.ndim for k, x in params.items()}
  )
  variables = {'params': params, 'params_axes': axes}
  return trainstate.TrainState.create(optimizer, variables)


def loss(params):
  floats = [params[name].astype(jnp.float32) for name in LEAVES]
  return sum(jnp.sum(jnp.sin(x) + x * x) for x in floats) / 1000


def types(tree):
  return [(path, jax.typeof(x)) for path, x in jax.tree.leaves_with_path(tree)]


class ExplicitTest(support.TestCase):
  def setUp(self):
    super().setUp()
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    self.mesh = jax.make_mesh((2, 4), ('x', 'y'), axis_types=explicit)

  @parameterized.parameters(
    ('muon', _optax('muon'), np.float32),
    ('', _adafactor(), np.float32),
    (
      '',
      optimizers.low_precision(
        optimizers.adamw(0.01), slots='int8', master_weights=True
      ),
      jnp.bfloat16,
    ),
  )
  def test_steps_match_single_device(self, name, optimizer, dtype):
    step = functools.partial(optax_catalogue.step, name, loss=loss)
    expected = jax.jit(step)(make_state(optimizer, dtype))
    with jax.set_mesh(self.mesh):
      state = make_state(optimizer, dtype)
      fresh = types(state), jax.tree.map(lambda x: x.sharding, state)
      state = jax.jit(step, donate_argnums=0)(state)
    self.assertEqual(types(state), fresh[0])
    for x, sharding in zip(*map(jax.tree.leaves, (state, fresh[1]))):
      self.assertTrue(x.sharding.is_equivalent_to(sharding, x.ndim))
    testing.assert_states_equal(
      state.params, expected.params, rtol=2e-3, atol=2e-4
    )

  def test_step_keeps_array_types_for_some_optax_optimizers(self):
    for name in ['lbfgs_line_search', 'adafactor_factored', 'sophia']:
      self.check_types(name)

  @pytest.mark.slow
  def test_step_keeps_array_types_for_every_optax_optimizer(self):
    for name in optax_catalogue.OPTIMIZERS:
      with self.subTest(name):
        self.check_types(name)

  def check_types(self, name):
    with jax.set_mesh(self.mesh):
      params = make_state(None).params
      create = functools.partial(trainstate.TrainState.create, _optax(name))
      state = jax.eval_shape(create, {'params': params})
      step = functools.partial(optax_catalogue.step, name, loss=loss)
      self.assertEqual(types(jax.eval_shape(step, state)), types(state))
    for path, slot in jax.tree.leaves_with_path(state.param_states):
      self.assertNotIn('ids', jax.tree_util.keystr(path))
      if slot.shape[-2:] == (64, 96):
        self.assertEqual(slot.sharding.spec[-2:], ('x', 'y'))

  def test_int8_scales_and_factors_are_sharded_like_their_dimension(self):
    with jax.set_mesh(self.mesh):
      quantised = optimizers.low_precision(_adafactor(), slots='int8')
      slots = jax.eval_shape(lambda: make_state(quantised)).param_states['wide']
    self.assertEqual(
      [x.sharding.spec for x in jax.tree.leaves(slots)],
      [P('x'), P('y'), P(None), P('x', 'y'), P('x', None)],
    )

  def test_types_are_kept_with_extras_and_in_an_eager_step(self):
    with jax.set_mesh(self.mesh):
      state = make_state(optimizers.sgd(momentum=0.9))
      state = state.replace_extras(
        ema=extras.Ema.create(state.params),
        statistics=extras.Statistics.create(state.params),
      )
      rate = jnp.asarray(1.0)
      new = jax.jit(extras.apply_gradient)(state, state.params, rate)
      eager = state.apply_gradient(state.params, rate)
    self.assertEqual(types(new), types(state))
    self.assertEqual(types(eager), types(state))
    self.assertFalse(np.any(new.params['wide']) or np.any(eager.params['wide']))
