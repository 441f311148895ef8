import jax
import jax.numpy as jnp
import numpy as np

from tests import support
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
  def test_shard_donate_and_checkpoint(self):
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

  def test_ema_owns_float32_buffers(self):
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

  def test_step_rng(self):
    state = make_state()
    keys = [
      jax.random.key_data(extras.step_rng(state.replace_step(n))).tolist()
      for n in (1, 1, 2)
    ]
    self.assertEqual(keys[0], keys[1])
    self.assertNotEqual(keys[0], keys[2])

  def test_statistics(self):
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

  def test_ema_is_switched_on_and_off_between_runs(self):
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
