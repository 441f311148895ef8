"""`Ema`, `Statistics`, the loss scale and step keys, in a training state."""

from absl.testing import parameterized
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import support
import trainstate
from trainstate import checkpoints
from trainstate import extras
from trainstate import optimizers
from trainstate import testing


def make_state(seed=0):
  state = support.make_state(seed=seed).replace_flax_mutables(
    {'seen': jnp.zeros(())}
  )
  return state.replace_extras(
    ema=extras.Ema.create(state.params, 0.75),
    statistics=extras.Statistics.create(state.params),
    loss_scale=extras.loss_scale(1024.0),
    rng=jax.random.key(0),
  )


def step(state, factor):
  def loss(params):
    return factor * sum(jnp.sum(x * x) for x in jax.tree.leaves(params))

  scale, finite, _, grads = state.extras['loss_scale'].value_and_grad(loss)(
    state.params
  )
  mutables = {'seen': state.flax_mutables['seen'] + 1}
  state = state.replace_extras(loss_scale=scale)
  return extras.apply_gradient(
    state, grads, flax_mutables=mutables, finite=finite
  )


class ExtrasTest(support.TestCase):
  def test_extras_are_sharded_donated_and_saved_with_the_state(self):
    partitioner = support.partitioner(2, 4)
    state = partitioner.init(make_state)
    axes = partitioner.get_mesh_axes(state)
    before = jax.tree.map(np.array, state.params)
    state = partitioner.partition(step, (axes, None), axes, donate_argnums=0)(
      state, 1.0
    )
    ema = state.extras['ema']
    expected = jax.tree.map(
      lambda a, b: 0.75 * a + 0.25 * b, before, state.params
    )
    testing.assert_states_equal(
      ema.for_inference(state).params, expected, atol=1e-6
    )
    self.assertEqual(
      ema.params['mlp']['kernel'].sharding,
      state.params['mlp']['kernel'].sharding,
    )
    testing.assert_round_trips(state)

  def test_ema_raises_if_a_parameter_has_another_shape(self):
    ema = extras.Ema.create({'layer': {'w': jnp.zeros((3, 2))}})
    with self.assertSays('`layer/w`', '(2,)', '(3, 2)'):
      ema.update({'layer': {'w': jnp.ones(2)}})

  def test_ema_is_a_float32_copy_that_can_be_donated(self):
    self.assertEqual(jax.jit(step, donate_argnums=0)(make_state(), 1.0).step, 1)
    self.assertEqual(
      extras.Ema.create(jnp.ones(2, jnp.bfloat16)).params.dtype, jnp.float32
    )

  def test_overflow_changes_only_the_step_and_the_scale(self):
    before = jax.jit(step)(make_state(), 1.0)
    after = jax.jit(step)(before, 1e38)
    self.assertEqual((after.step, after.extras['loss_scale'].scale), (2, 512))
    after = after.replace_step(before.step).replace_extras(
      loss_scale=before.extras['loss_scale']
    )
    testing.assert_states_equal(after, before)

  def test_step_rng_differs_only_if_the_step_does(self):
    state = make_state()
    keys = [
      jax.random.key_data(extras.step_rng(state.replace_step(n))).tolist()
      for n in (1, 1, 2)
    ]
    self.assertEqual(keys[0], keys[1])
    self.assertNotEqual(keys[0], keys[2])

  def test_statistics_match_numpy(self):
    state = support.make_state(optimizers.sgd(0.5), {'w': ((50,), ('mlp',))})
    state = state.replace_extras(
      statistics=extras.Statistics.create(state.params, 0.5)
    )
    grads = (
      np.random.default_rng(1)
      .normal([[0], [3]], size=(2, 50))
      .astype(np.float32)
    )
    log = checkpoints.PytreeLog(self.tmp / 'log')
    for grad in grads:
      before = state.params['w']
      state = extras.apply_gradient(state, {'w': grad})
      log.append(state.step, state.extras['statistics'].values)
    values, weights = log.read()[-1][1]['w'], np.repeat([1, 2], 50)
    mean = np.average(grads.ravel(), weights=weights)
    variance = np.average((grads.ravel() - mean) ** 2, weights=weights)
    norm = np.linalg.norm
    for name, expected in dict(
      grad_mean=mean,
      grad_variance=variance,
      update_mean=-mean / 2,
      update_variance=variance / 4,
      grad_norm=norm(grads[1]),
      param_norm=norm(before),
      update_ratio=norm(grads[1]) / 2 / norm(before),
    ).items():
      np.testing.assert_allclose(
        values[name], expected, rtol=1e-5, err_msg=name
      )

  def test_ema_can_be_added_or_dropped_in_a_restore(self):
    def with_ema():
      state = support.make_state(seed=1)
      return state.replace_extras(ema=extras.Ema.create(state.params))

    trained = support.stepped(support.make_state())
    checkpoints.save(self.tmp / 'off', trained)
    on = checkpoints.restore_or_init(
      self.tmp / 'off', with_ema, allow_missing='extras/.*'
    ).state
    testing.assert_states_equal(on.extras['ema'].params, trained.params)
    on = jax.jit(lambda state: state, donate_argnums=0)(on)
    checkpoints.save(self.tmp / 'on', on)
    off = checkpoints.restore(
      self.tmp / 'on', support.abstract(trained), allow_unused='extras/.*'
    )
    testing.assert_states_equal(off.state, trained)


def with_extras(optimizer, params):
  """Returns a state with an `Ema` and `Statistics`."""
  state = trainstate.TrainState.create(optimizer, {'params': params})
  return state.replace_extras(
    ema=extras.Ema.create(state.params, 0.5),
    statistics=extras.Statistics.create(state.params),
  )


SGD, wrap = optax.sgd(1.0), optimizers.OptaxWrapper


class RealUpdatesTest(support.TestCase):
  @parameterized.parameters(
    (3, wrap(optax.MultiSteps(SGD, 3))),
    (2, wrap(optax.chain(optax.scale(0.5), optax.apply_every(2), SGD))),
    (4, wrap(optax.MultiSteps(optax.MultiSteps(SGD, 2), 2))),
    (2, wrap(optax.apply_if_finite(optax.MultiSteps(SGD, 2), 1))),
    (2, wrap(optax.contrib.sam(SGD, optax.sgd(0.25)))),
    (2, optimizers.low_precision(wrap(optax.MultiSteps(SGD, 2)))),
    (
      2,
      wrap(
        optax.partition(
          {'on': optax.MultiSteps(SGD, 2), 'off': optax.set_to_zero()},
          {'w': 'on'},
        )
      ),
    ),
  )
  def test_extras_ignore_steps_that_only_accumulate(self, period, optimizer):
    state, step = (
      with_extras(optimizer, {'w': jnp.zeros(())}),
      jax.jit(extras.apply_gradient),
    )
    for _ in range(2 * period):
      state = step(state, {'w': -jnp.ones(())})
    statistics = state.extras['statistics']
    self.assertEqual(state.params['w'], 2)
    self.assertEqual(state.extras['ema'].params['w'], 1.25)
    self.assertEqual(
      (statistics.count, statistics.values['w']['grad_norm']), (2, 1)
    )

  def test_extras_ignore_a_step_that_optax_skips(self):
    state = with_extras(
      wrap(optax.apply_if_finite(SGD, 3)), {'w': jnp.zeros(())}
    )
    state = extras.apply_gradient(state, {'w': -jnp.ones(())})
    after = extras.apply_gradient(state, {'w': jnp.full((), jnp.nan)})
    testing.assert_states_equal(after.extras, state.extras)


class LeafKindsTest(support.TestCase):
  def test_ema_copies_integers_booleans_and_keys(self):
    fixed = {
      'ids': jnp.array([1, 2**24 + 1]),
      'mask': jnp.array([True, False]),
      'key': jax.random.key(3),
    }
    params = {'w': jnp.ones(2), **fixed}
    grads = jax.grad(lambda p: p['w'].sum(), allow_int=True)(params)
    state = extras.apply_gradient(
      with_extras(optimizers.adamw(0.1), params), grads
    )
    averaged = state.extras['ema'].for_inference(state).params
    testing.assert_states_equal({name: averaged[name] for name in fixed}, fixed)
    values = state.extras['statistics'].values['ids']
    self.assertEqual((values['grad_norm'], values['update_norm']), (0, 0))
    jax.jit(lambda state: state, donate_argnums=0)(state)

  def test_complex_numbers_keep_their_imaginary_part(self):
    state = with_extras(optimizers.sgd(1.0), {'z': jnp.array([3 + 4j])})
    state = extras.apply_gradient(state, {'z': jnp.array([2j])})
    self.assertEqual(state.extras['ema'].params['z'], 3 + 3j)
    values = state.extras['statistics'].values['z']
    self.assertEqual((values['param_norm'], values['update_norm']), (5, 2))

  def test_statistics_take_gradients_in_every_form(self):
    params, grads = {'a': jnp.ones(4), 'b': jnp.ones(4)}, {'a': jnp.ones(4)}
    statistics = extras.Statistics.create(params)
    fp8 = {'params': grads, '_overwrite_with_gradient': {'scale': jnp.ones(1)}}
    for given in (grads, {**grads, 'b': None}, fp8):
      values = statistics.update(params, params, given).values
      self.assertEqual([values[k]['grad_norm'] for k in 'ab'], [2, 0])
    with self.assertSays('belong to no parameter: c'):
      statistics.update(params, params, {'c': jnp.ones(4)})

  def test_statistics_take_nnx_gradients_of_some_parameters(self):
    params = {'a': jnp.ones(4), 'b': jnp.ones(4)}
    grads = nnx.State({'a': nnx.LoRAParam(jnp.ones(4))})
    values = (
      extras.Statistics.create(params).update(params, params, grads).values
    )
    self.assertEqual([values[k]['grad_norm'] for k in 'ab'], [2, 0])

  def test_statistics_give_lookahead_gradients_to_the_fast_weights(self):
    params = optax.LookaheadParams.init_synced({'w': jnp.ones(4)})
    state = with_extras(wrap(optax.lookahead(SGD, 2, 0.5)), params)
    state = extras.apply_gradient(state, {'w': jnp.ones(4)})
    self.assertEqual(
      state.extras['statistics'].values.fast['w']['grad_norm'], 2
    )
