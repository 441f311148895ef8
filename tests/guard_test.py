"""Which steps a `Guard` skips, and what a skipped step leaves as it was."""

import functools
import math

from absl.testing import parameterized
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import support
import trainstate
from trainstate import extras
from trainstate import optimizers
from trainstate import testing

NAN, INF = math.nan, math.inf
SGD = optimizers.sgd(1.0)


def guarded(optimizer=SGD, params=None, **options):
  params = {'w': jnp.zeros(())} if params is None else params
  return trainstate.TrainState.create(
    optimizer, {'params': params}, extras={'g': extras.Guard.create(**options)}
  )


@jax.jit
def scanned(state, losses, norms, finite):
  def step(state, x):
    state = extras.apply_gradient(state, {'w': x[1]}, value=x[0], finite=x[2])
    return state, state.extras['g']

  return jax.lax.scan(step, state, (losses, norms, finite))


def guards(losses=None, norms=None, finite=None, state=None, **options):
  """Runs these steps, and returns the guard after each, stacked on axis 0."""
  losses = None if losses is None else np.float32(losses)
  norms = np.ones_like(losses) if norms is None else np.float32(norms)
  finite = None if finite is None else np.bool_(finite)
  state = state or guarded(**options)
  return jax.device_get(scanned(state, losses, norms, finite)[1])


def skipped(guard):
  """Returns the indices of the skipped steps, given the result of `guards`."""
  return np.flatnonzero(np.diff(guard.skipped, prepend=0)).tolist()


def noise(seed=0, count=400):
  return np.random.default_rng(seed).normal(10, 1, count)


class DecisionTest(support.TestCase):
  @parameterized.product(
    bad=[NAN, INF, 1e4], where=['loss', 'norm', 'norm without a loss']
  )
  def test_bad_steps_are_skipped_and_do_not_hide_later_ones(self, bad, where):
    values = noise()
    values[[20, 30, 31]], values[40] = bad, 20
    guard = guards(
      {'loss': values, 'norm': noise(1)}.get(where),
      noise(1) if where == 'loss' else values,
    )
    self.assertEqual(skipped(guard), [20, 30, 31, 40])
    self.assertEqual(guard.streak[29:33].tolist(), [0, 1, 2, 0])
    self.assertTrue(all(np.isfinite(x).all() for x in jax.tree.leaves(guard)))

  def test_the_threshold_is_sigmas_above_the_mean_of_the_window(self):
    values = noise(count=60)
    values[:20] *= 100  # These have left the window.
    threshold = values[-32:].mean() + 4 * values[-32:].std()
    for last, expected in (
      (threshold - 0.01, []),
      (threshold + 0.01, [60]),
      (-1000, []),
      (-INF, [60]),
    ):
      guard = guards([*values, last], window=32, sigmas=4)
      self.assertEqual(skipped(guard), expected)

  @parameterized.product(rise=[7, 8, 9, 1000], patience=[1, 16])
  def test_a_new_level_costs_at_most_patience_steps(self, rise, patience):
    for seed in range(20):
      values = noise(seed)
      values[200:] += rise
      values[230] *= 100
      steps = skipped(guards(values, patience=patience))
      self.assertIn(230, steps)
      self.assertBetween(len(steps) - 1, 0, patience)

  def test_short_bursts_of_spikes_are_never_accepted(self):
    values = noise()
    bad = [i for i in range(100, 400) if i % 16]
    values[bad] = 1000
    self.assertEqual(skipped(guards(values)), bad)

  def test_only_a_run_of_non_finite_steps_is_divergence(self):
    guard = guards(
      [*noise(count=20), 99, NAN, NAN, 99, *[NAN] * 5, 10], patience=3
    )
    self.assertEqual(np.flatnonzero(guard.diverged).tolist(), [26, 27, 28])
    self.assertEqual(guard.streak[-2:].tolist(), [9, 0])

  def test_overflow_counts_as_skipped_only_if_the_loss_is_not_finite(self):
    overflows = dict(norms=[INF] * 40, finite=[False] * 40)
    for losses, count in ([1] * 40, 0), (None, 0), ([NAN] * 40, 40):
      guard = guards(losses, **overflows)
      self.assertEqual((guard.skipped[-1], guard.streak[-1]), (count, count))
      self.assertEqual(guard.diverged[-1], count > 0)

  def test_overflows_at_a_loss_scale_of_one_count_as_divergence(self):
    @jax.jit
    def step(state):
      differentiate = state.extras['scale'].value_and_grad
      scale, finite, loss, grads = differentiate(lambda p: jnp.sqrt(p['w']))(
        state.params
      )
      state = state.replace_extras(scale=scale)
      return extras.apply_gradient(state, grads, value=loss, finite=finite)

    state = guarded(patience=2).replace_extras(scale=extras.loss_scale(16.0))
    seen = [bool((state := step(state)).extras['g'].diverged) for _ in range(6)]
    self.assertEqual(seen, [False] * 4 + [True] * 2)

  def test_each_member_of_an_ensemble_decides_for_itself(self):
    states = jax.vmap(lambda _: guarded())(jnp.arange(2))
    losses = jnp.array([[1, 1, 1], [1, NAN, 1]])
    arguments = states, losses, jnp.ones((2, 3)), None
    with jax.transfer_guard_device_to_host('disallow'):
      states, _ = jax.vmap(scanned)(*arguments)
    self.assertEqual(states.params['w'].tolist(), [-3, -2])
    self.assertEqual(states.step.tolist(), [3, 3])

  def test_nan_gradient_of_a_frozen_parameter_is_ignored(self):
    params = {'w': jnp.zeros(()), 'frozen': jnp.zeros(())}
    state = guarded(optimizers.MultiOptimizer([('w', SGD)]), params)
    grads = {'w': jnp.ones(()), 'frozen': jnp.full((), NAN)}
    self.assertEqual(extras.apply_gradient(state, grads).params['w'], -1)

  def test_a_float16_norm_does_not_overflow(self):
    state = guarded(params={'w': jnp.zeros(4)})
    state = extras.apply_gradient(state, {'w': jnp.full(4, 6e4, jnp.float16)})
    self.assertEqual(state.extras['g'].skipped, 0)

  def test_bad_arguments_are_refused(self):
    for name, value in dict(window=1, patience=2.5, sigmas=NAN).items():
      with self.assertSays(f'`{name}` must be'):
        extras.Guard.create(**{name: value})
    with self.assertSays('Pass the loss as a scalar'):
      extras.apply_gradient(guarded(), {'w': 1.0}, value=jnp.ones(3))


def squares(params):
  return sum(jnp.sum(jnp.float32(x) ** 2) for x in jax.tree.leaves(params))


def scaled_step(state, factor):
  loss, grads = jax.value_and_grad(lambda p: factor * squares(p))(state.params)
  return extras.apply_gradient(state, grads, value=loss)


class SkippedStepTest(support.TestCase):
  def assert_only_counted(self, after, before):
    self.assertEqual(after.step, before.step + 1)
    self.assertEqual(after.extras['g'].skipped, 1)
    after = after.replace_step(before.step).replace_extras(g=before.extras['g'])
    testing.assert_states_equal(after, before)

  @parameterized.parameters(
    (optimizers.adamw(0.1), jnp.float32, False),
    (optimizers.OptaxWrapper(optax.MultiSteps(optax.adam(0.1), 2)), 'f', True),
    (
      optimizers.low_precision(optimizers.adam(0.1), slots='int8'),
      'bfloat16',
      True,
    ),
  )
  def test_a_skipped_step_changes_nothing_else(self, optimizer, dtype, jit):
    step = jax.jit(scaled_step) if jit else scaled_step
    params = {'w': jnp.ones((128, 64), dtype)}
    state = guarded(optimizer, params).replace_extras(
      ema=extras.Ema.create(params), statistics=extras.Statistics.create(params)
    )
    state = step(state, 1.0)
    self.assert_only_counted(step(state, NAN), state)
    moved = step(step(state, NAN), 1.0)
    self.assertLess(squares(moved.params), squares(state.params))
    self.assertLess(squares(moved.extras['ema'].params), squares(params))

  def test_skipped_step_keeps_nnx_batch_statistics(self):
    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    state = trainstate.TrainState.create(
      SGD, model, extras={'g': extras.Guard.create()}
    )

    @jax.jit
    def step(state, x):
      def loss(params):
        model = state.to_module(params)
        return model(x).sum(), model

      (value, model), grads = jax.value_and_grad(loss, has_aux=True)(
        state.params
      )
      return extras.apply_gradient(
        state, grads, flax_mutables=model, value=value
      )

    state = step(state, jnp.ones((3, 2)))
    self.assertGreater(state.to_module().mean[0], 0)
    self.assert_only_counted(step(state, jnp.full((3, 2), NAN)), state)

  def test_step_that_adds_a_mutable_collection_can_be_skipped(self):
    step = functools.partial(extras.apply_gradient, flax_mutables={'new': 1.0})
    state = jax.jit(step)(guarded(), {'w': NAN})
    self.assertEqual((state.params['w'], state.extras['g'].skipped), (0, 1))

  def test_a_guard_in_a_container_is_used(self):
    state = guarded().replace(extras={'all': [extras.Guard.create()]})
    state = extras.apply_gradient(state, {'w': NAN})
    self.assertEqual(
      (state.params['w'], state.extras['all'][0].skipped), (0, 1)
    )

  @parameterized.parameters('Auto', 'Explicit')
  def test_a_sharded_state_keeps_its_shardings(self, kind):
    kinds = (getattr(jax.sharding.AxisType, kind),)
    with jax.set_mesh(jax.make_mesh((4,), ('x',), axis_types=kinds)):
      params = {
        'w': jax.device_put(jnp.ones((8, 4)), jax.P('x')),
        'b': jax.device_put(jnp.ones(4), jax.P()),
      }
      state = guarded(optimizers.adam(0.1), params)
      step = jax.jit(scaled_step)
      after = step(stepped := step(state, 1.0), NAN)
      self.assert_only_counted(after, stepped)
    for x, y in zip(jax.tree.leaves(state), jax.tree.leaves(after)):
      self.assertTrue(x.sharding.is_equivalent_to(y.sharding, x.ndim))

  def test_a_donated_state_is_not_copied(self):
    params = {str(i): jnp.ones((128, 128)) for i in range(8)}
    state = guarded(optimizers.adamw(0.1), params)

    def temporaries(function, *args):
      compiled = jax.jit(function, donate_argnums=0).lower(*args).compile()
      return compiled.memory_analysis().temp_size_in_bytes

    # On a CPU, JAX 0.8 stores the squares of the gradients to take their norm.
    of_norm = temporaries(lambda _, x: optax.tree.norm(x), None, params)
    self.assertLess(
      temporaries(extras.apply_gradient, state, params),
      of_norm + 2 * params['0'].nbytes,
    )


@jax.jit
def trained(state, inputs, targets):
  """Returns the state after these batches, and its loss on the last 100."""

  def loss(params, x, y):
    return jnp.mean((jnp.tanh(x @ params['a']) @ params['b'] - y) ** 2)

  def step(state, batch):
    value, grads = jax.value_and_grad(loss)(state.params, *batch)
    return extras.apply_gradient(state, grads, value=value), None

  state, _ = jax.lax.scan(step, state, (inputs[:-100], targets[:-100]))
  return state, loss(state.params, inputs[-100:], targets[-100:])


class TrainingTest(support.TestCase):
  @parameterized.parameters(range(3))
  def test_a_model_learns_despite_bad_batches_and_a_new_level(self, seed):
    rng = np.random.default_rng(seed)

    def normal(*shape):
      return rng.standard_normal(shape, np.float32)

    x = normal(1600, 32, 8)
    y = np.tanh(x @ normal(8, 4) / 3) @ normal(4, 1) + normal(1600, 32, 1) / 10
    params = {'a': normal(8, 16) / 3, 'b': normal(16, 1) / 4}
    rate = optax.cosine_decay_schedule(0.02, 1500)
    start = guarded(optimizers.adam(rate), params)
    clean, clean_loss = trained(start, x, y)
    self.assertLessEqual(clean.extras['g'].skipped, 5)

    spoilt = y.copy()
    spoilt[50:1500:100] *= 1000
    self.assertGreater(
      trained(start.replace(extras={}), x, spoilt)[1], 2 * clean_loss
    )
    spoilt[777] = NAN
    state, loss = trained(start, x, spoilt)
    self.assertBetween(state.extras['g'].skipped, 16, 21)
    np.testing.assert_allclose(loss, clean_loss, rtol=0.03)

    y[700:] *= 2
    state, loss = trained(start, x, y)
    self.assertLessEqual(
      state.extras['g'].skipped, 16 + clean.extras['g'].skipped
    )
    self.assertLess(loss, 1.2 * 4 * clean_loss)
