"""Tests that restores and exports treat slots as their optimizer declares."""

import warnings

from absl.testing import parameterized
from flax.training import train_state as flax_train_state
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import optax_catalogue
from tests import own_optimizers
from tests import support
import trainstate
from trainstate import adafactor
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import partitioning
from trainstate import testing
from trainstate import utils
from trainstate.optimizers import _rounding

wrap = optimizers.OptaxWrapper


def make(optimizer, value=1.0, shape=(2,), names=('w',)):
  params = {name: jnp.full(shape, value, jnp.float32) for name in names}
  axes = {name: [None] * len(shape) for name in names}
  variables = {'params': params, 'params_axes': support.axes_collection(axes)}
  return trainstate.TrainState.create(optimizer, variables)


@jax.jit
def step(state):
  return state.apply_gradient(jax.tree.map(jnp.ones_like, state.params))


class Case(support.TestCase):
  def saved(self, tree, name='step'):
    checkpoints.save(self.tmp / name, tree)
    return self.tmp / name


ANCHORS = {
  'copy': lambda p: p,
  'cast': lambda p: optax.tree.cast(p, jnp.bfloat16),
  'list': jax.tree.leaves,
  'negated': lambda p: optax.tree.scale(-1.0, p),
  'norm': optax.tree.norm,
}


class StartTest(Case):
  @parameterized.parameters(
    *[wrap(own_optimizers.pulled_to(x)) for x in ANCHORS.values()],
    own_optimizers.Adam(),
    optimizers.MultiOptimizer([('w', own_optimizers.Adam())]),
    wrap(optax.contrib.dog()),
  )
  def test_warm_start_equals_a_new_state_of_the_stored_weights(self, optimizer):
    path = self.saved(make(None, 7.0))
    restored = checkpoints.restore_or_init(
      path, lambda: make(optimizer), params_only=True
    )
    testing.assert_states_equal(restored.state, make(optimizer, 7.0))

  def test_flax_state_starts_its_copy_from_the_stored_weights(self):
    def flax_state(value):
      return flax_train_state.TrainState.create(
        apply_fn=None,
        params={'w': jnp.full(2, value, jnp.float32)},
        tx=own_optimizers.pulled_to(ANCHORS['copy']),
      )

    path = self.saved(flax_state(7.0))
    state = checkpoints.restore(path, flax_state(1.0), params_only=True).state
    np.testing.assert_array_equal(state.opt_state['home']['w'], 7.0)

  def test_new_counter_with_any_name_continues_from_the_updates(self):
    ticking = optax.GradientTransformation(
      lambda _: {'ticks': jnp.int32(0)},
      lambda g, state, _: (g, {'ticks': state['ticks'] + 1}),
    )

    def accumulating(*parts):
      return make(wrap(optax.MultiSteps(optax.chain(optax.sgd(1), *parts), 2)))

    path = self.saved(step(step(step(step(accumulating())))))
    with self.assertWarnsRegex(UserWarning, 'ticks` counts steps'):
      state = checkpoints.restore(
        path, accumulating(ticking), allow_missing='.*ticks'
      ).state
    self.assertEqual(state.param_states.inner_opt_state[1]['ticks'], 2)


class OldCountTest(Case):
  def add_head(self, optimizer, steps=2, **options):
    state = make(optimizer)
    for _ in range(steps):
      state = step(state)
    target = make(optimizer, names=('w', 'head'))
    return checkpoints.restore(
      self.saved(state), target, allow_missing='target/head', **options
    ).state

  @parameterized.parameters(
    optimizers.adam(0.1),
    wrap(optax.MultiSteps(optax.adamw(0.1), 2)),
    adafactor.Adafactor(0.1),
    own_optimizers.Adam(),
  )
  def test_added_parameter_warns(self, optimizer):
    with self.assertWarnsRegex(UserWarning, '`target/head` will train.*Warm'):
      self.add_head(optimizer)

  @parameterized.parameters(
    (optimizers.sgd(optax.exponential_decay(0.1, 9, 0.5), 0.9), {}),
    (optimizers.lion(0.1), {}),
    (optimizers.adam(0.1), dict(steps=0)),
    (optimizers.adam(0.1), dict(params_only=True)),
    (optimizers.adam(0.1), dict(assignment_map=[('state/param_.*', None)])),
  )
  def test_no_warning_without_an_old_bias_correction(self, optimizer, options):
    with self.assertNoWarnings():
      self.add_head(optimizer, **options)

  def test_advice_works_in_a_t5x_restore_config(self):
    adam = optimizers.adam(0.1)
    path = self.saved(step(make(adam)))
    target = make(adam, 5.0, names=('w', 'head'))
    partitioner = partitioning.PjitPartitioner(num_partitions=1)

    def restore(*rules):
      config = utils.RestoreCheckpointConfig(
        str(path), 'specific', rules, fallback_to_scratch=True
      )
      manager = utils.LegacyCheckpointManager(
        save_cfg=None,
        restore_cfg=config,
        train_state_shape=jax.eval_shape(lambda: target),
        partitioner=partitioner,
        model_dir=str(self.tmp / 'run'),
      )
      return manager.restore([str(path)], config, target.state_dict())

    with self.assertWarnsRegex(UserWarning, r"\('state/\.\*', None\)"):
      restore()
    with self.assertNoWarnings():
      state = restore(('state/.*', None))
    self.assertEqual(state.param_states[0].count, 0)
    np.testing.assert_allclose(state.params['w'], 0.9, rtol=1e-5)

  def test_resized_parameter_warns_only_if_it_grows(self):
    adam = optimizers.low_precision(optimizers.adam(0.1), slots='int8')
    path = self.saved(step(make(adam, shape=(70, 80))))
    options = dict(transforms=[checkpoints.resize('target/w')])
    with self.assertWarnsRegex(UserWarning, '`target/w` will train'):
      checkpoints.restore(path, make(adam, shape=(72, 80)), **options)
    with self.assertNoWarnings():
      checkpoints.restore(path, make(adam, shape=(68, 80)), **options)


class OtherOptimizerTest(Case):
  def states(self, **named):
    return {name: make(optimizer) for name, optimizer in named.items()}

  def test_warns_only_for_states_whose_stored_optimizer_differs(self):
    adam, lamb = optimizers.adam(0.1), optimizers.lamb(0.1)
    multi = optimizers.MultiOptimizer([('w', adam)])
    path = self.saved(self.states(b=adam, m=multi, a=lamb))
    with self.assertNoWarnings():
      checkpoints.restore(path, self.states(a=lamb, b=adam, m=multi))
      checkpoints.restore(path, self.states(a=lamb), allow_unused='[bm]/.*')
    with self.assertWarnsRegex(UserWarning, 'made by lamb, .* into adam'):
      checkpoints.restore(path, self.states(a=adam, b=lamb, m=multi))


@pytest.mark.filterwarnings('ignore:Training bfloat16')
class DtypeTest(Case):
  def assertResumes(self, name, gradient_dtype):
    """Checks a resume. Returns False if optax refuses these dtypes."""
    optimizer = wrap(optax_catalogue.OPTIMIZERS[name]())

    def make_state():
      params = {'w': jnp.ones((8, 16), jnp.bfloat16), 'b': jnp.ones(8)}
      return trainstate.TrainState.create(optimizer, {'params': params})

    def loss(params):
      return optax.tree.norm(optax.tree.cast(params, jnp.float32))

    def train(state):
      for _ in range(2):
        state = optax_catalogue.step(name, state, loss, gradient_dtype)
      return state

    try:
      state = jax.jit(train)(make_state())
    except TypeError:  # optax itself refuses these dtypes.
      return False
    path = self.saved(state, f'{name}_{gradient_dtype}')
    restored = checkpoints.restore_or_init(path, make_state).state
    testing.assert_states_equal(restored, state)
    return True

  @parameterized.parameters('adam', 'lars', 'adan', 'schedule_free_adamw')
  def test_run_resumes_after_its_slots_were_promoted(self, name):
    self.assertTrue(self.assertResumes(name, 'float32'))

  @pytest.mark.slow
  def test_every_optimizer_resumes_with_mixed_dtypes(self):
    resumed = set()
    for name in optax_catalogue.OPTIMIZERS:
      for dtype in (None, 'float32', 'bfloat16'):
        with self.subTest(name=name, dtype=dtype):
          if self.assertResumes(name, dtype):
            resumed.add(name)
    # Plain optax cannot take a step with these either, if dtypes are mixed.
    self.assertContainsSubset(
      optax_catalogue.OPTIMIZERS.keys() - resumed,
      {'lbfgs', 'lbfgs_line_search', 'mechanize', 'sophia'},
    )

  def test_first_checkpoint_restores_into_promoted_slots(self):
    params = {'w': jnp.ones(2, jnp.bfloat16)}
    state = trainstate.TrainState.create(optimizers.adam(1), {'params': params})
    trained = state.apply_gradient({'w': jnp.ones(2)})
    restored = checkpoints.restore(self.saved(state), trained).state
    testing.assert_states_equal(restored, state)

  def test_extras_and_mutables_resume_in_the_dtype_that_a_step_gave_them(self):
    def new_state():
      variables = {
        'params': {'w': jnp.ones(2)},
        'batch_stats': {'mean': jnp.zeros(2, jnp.bfloat16)},
      }
      totals = {'python': 0, 'int': jnp.array(0), 'float': jnp.array(0.0)}
      return trainstate.TrainState.create(None, variables, extras=totals)

    state, mean = new_state(), np.full(2, 1.001, np.float32)
    state = state.replace_flax_mutables(
      {'batch_stats': {'mean': jnp.array(mean)}}
    )
    state = state.replace_extras(
      **{name: x + jnp.bfloat16(0.5) for name, x in state.extras.items()}
    )
    path = self.saved(state)
    for restored in (
      checkpoints.restore(path, new_state()).state,
      checkpoints.restore_or_init(path, new_state).state,
    ):
      self.assertEqual(restored.extras, dict.fromkeys(state.extras, 0.5))
      self.assertEqual(restored.extras['float'].dtype, jnp.bfloat16)
      np.testing.assert_array_equal(
        restored.flax_mutables['batch_stats']['mean'], mean
      )
    with self.assertSays('Dtype of `extras/int`'):
      checkpoints.restore(path, state.replace_extras(int=jnp.int32(0)))

  def test_dtype_that_the_optimizer_fixes_still_needs_a_cast(self):
    path = self.saved(make(optimizers.adam(0.1)))
    with self.assertSays('0/mu/w', 'cast=True'):
      checkpoints.restore(path, make(optimizers.adam(0.1, mu_dtype='bfloat16')))

  def test_accumulator_that_an_earlier_release_rounded_is_read(self):
    tx = wrap(optax.MultiSteps(optax.sgd(1.0), 2))
    state = make(optimizers.low_precision(tx, slots='int8'), shape=(70, 80))
    stored = state.state_dict()
    rounded = _rounding.to_int8(jnp.full((70, 80), 3.0))
    stored['state']['param_states']['acc_grads']['w'] = vars(rounded)
    restored = checkpoints.restore(self.saved(stored), state).state
    np.testing.assert_allclose(restored.param_states.acc_grads['w'], 3.0, 1e-6)


class ScheduleFreeTest(Case):
  def setUp(self):
    super().setUp()
    free = wrap(optax.contrib.schedule_free_sgd(1.0))
    members = [('w', free), ('b', optimizers.sgd(1.0))]
    state = make(optimizers.MultiOptimizer(members), names=('w', 'b'))
    self.earlier = step(step(state))
    self.state = step(step(self.earlier))
    self.expected = self.state.for_inference().params
    self.assertGreater(abs(self.expected['w'] - self.state.params['w'])[0], 0.1)

  def assertEvaluates(self, params, expected=None):
    for name, x in (expected or self.expected).items():
      np.testing.assert_allclose(params[name], x, rtol=1e-5)

  def test_export_writes_the_evaluation_weights(self):
    table = checkpoints.WeightMap([(x, f'run/target/{x}') for x in 'wb'])
    tree = {'run': self.state}
    checkpoints.convert(self.saved(tree), self.tmp / 'orbax', to='orbax')
    for index, source in enumerate(
      (tree, self.tmp / 'step', self.tmp / 'orbax')
    ):
      checkpoints.export(source, self.tmp / str(index), weight_map=table)
      self.assertEvaluates(checkpoints.load(self.tmp / str(index)))

  def test_convert_evaluates_only_if_it_drops_the_slots(self):
    path = self.saved(self.state)
    checkpoints.convert(path, self.tmp / 'model', params_only=True)
    self.assertEvaluates(checkpoints.load(self.tmp / 'model')['target'])
    checkpoints.convert(path, self.tmp / 'copy')
    copied = checkpoints.restore(self.tmp / 'copy', self.earlier).state
    testing.assert_states_equal(copied, self.state)

  def test_average_is_that_of_the_evaluation_weights(self):
    paths = [self.saved(self.earlier, 'a'), self.saved(self.state, 'b')]
    first = self.earlier.for_inference()
    mean = jax.tree.map(lambda a, b: (a + b) / 2, first.params, self.expected)
    with self.assertNoWarnings():
      model = checkpoints.average(paths, first, params_only=True).state
      whole = checkpoints.average(paths, self.state).state
      checkpoints.convert(paths, self.tmp / 'mean', params_only=True)
    self.assertEvaluates(model.params, mean)
    self.assertEvaluates(whole.for_inference().params, mean)
    self.assertEvaluates(checkpoints.load(self.tmp / 'mean')['target'], mean)

  def test_average_mixes_evaluated_files_with_training_checkpoints(self):
    first = self.earlier.for_inference()
    paths = [self.saved(first, 'a'), self.saved(self.state, 'b')]
    mean = jax.tree.map(lambda a, b: (a + b) / 2, first.params, self.expected)
    for order in (paths, paths[::-1]):
      with self.assertNoWarnings():
        model = checkpoints.average(order, first).state
      self.assertEvaluates(model.params, mean)

  def test_restore_for_inference_warns_and_a_warm_start_does_not(self):
    path = self.saved(self.state)
    with self.assertWarnsRegex(UserWarning, '`target/w`.*for_inference'):
      checkpoints.restore(path, self.state.for_inference())
    with warnings.catch_warnings(action='error'):
      checkpoints.restore(path, self.earlier, params_only=True)
