"""Optax wrappers, `MultiOptimizer` and schedules, and their parity with T5X."""

import math
import warnings

from absl.testing import parameterized
from flax import core
from flax import traverse_util
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import support
from tests import versions
import trainstate
from trainstate import adafactor
from trainstate import optimizers
from trainstate import partitioning
from trainstate import testing
from trainstate import utils

P = jax.sharding.PartitionSpec


def _adafactor(**options):
  rules = adafactor.standard_logical_factor_rules()
  return adafactor.Adafactor(
    min_dim_size_to_factor=4, logical_factor_rules=rules, **options
  )


def _containing(word):
  with warnings.catch_warnings():
    warnings.simplefilter('ignore', DeprecationWarning)
    return traverse_util.ModelParamTraversal(lambda path, _: word in path)


def _matrices(params):
  return jax.tree.map(lambda x: x.ndim > 1, params)


def _recorded_optimizers():
  """Returns the optimizers of T5X's recorded state dicts, by case name."""
  wrap, schedule = optimizers.OptaxWrapper, optax.linear_schedule(0.1, 0, 10)
  plain = (
    'adabelief adagrad adam adamw fromage lars lamb lion radam rmsprop sgd yogi'
  )
  return {
    **{name: getattr(optimizers, name)(0.1) for name in plain.split()},
    'noisy_sgd': optimizers.noisy_sgd(0.1, key=0),
    'dpsgd': optimizers.dpsgd(0.1, 1.0, 0.1, 0),
    'sgd_momentum': optimizers.sgd(0.1, momentum=0.9),
    'rmsprop_centered': optimizers.rmsprop(0.1, centered=True, momentum=0.9),
    'adamw_schedule_mask': optimizers.adamw(schedule, mask=_matrices),
    'adam_bf16_mu': optimizers.adam(0.1, mu_dtype=jnp.bfloat16),
    'chain': optimizers.chain(
      [
        optax.clip_by_global_norm(1.0),
        optax.scale_by_adam(),
        optax.add_decayed_weights(0.01),
        optax.scale_by_schedule(schedule),
        optax.scale(-1),
      ]
    ),
    'masked': wrap(optax.masked(optax.adam(0.1), _matrices)),
    'multi_transform': wrap(
      optax.multi_transform(
        {'matrix': optax.adam(0.1), 'vector': optax.sgd(0.1, momentum=0.9)},
        lambda params: jax.tree.map(
          lambda x: 'matrix' if x else 'vector', _matrices(params)
        ),
      )
    ),
    'multi_steps': wrap(optax.MultiSteps(optax.adam(0.1), 2)),
    'inject_hyperparams': wrap(optax.inject_hyperparams(optax.adam)(0.1)),
    'adafactor': _adafactor(),
    'adafactor_beta1': _adafactor(beta1=0.9),
    'adafactor_mutables': _adafactor(),
    'multi_adafactor': optimizers.MultiOptimizer(
      [
        (_containing('dense'), _adafactor()),
        (_containing('embedding'), _adafactor(beta1=0.9)),
      ]
    ),
    'multi_frozen': optimizers.MultiOptimizer(
      [(_containing('kernel'), _adafactor())]
    ),
    'inference': None,
    'inference_mutables': None,
  }


class T5xParityTest(support.TestCase):
  def test_every_recorded_case_is_covered(self):
    cases = support.reference_json('state_dict_keys.json')['cases']
    # Amos is left out, and T5X fails on a MultiOptimizer of optax members.
    self.assertCountEqual(
      cases, [*_recorded_optimizers(), 'amos', 'multi_optax']
    )

  @parameterized.parameters(*_recorded_optimizers())
  def test_state_dict_keys_shapes_and_axes_match_t5x(self, name):
    recorded = support.reference_json('state_dict_keys.json')
    case = recorded['cases'][name]
    variables = support.variables(
      {k: (v['shape'], v['axes']) for k, v in recorded['model'].items()}
    )
    if name.endswith('mutables'):
      variables['batch_stats'] = {'dense': {'mean': jnp.zeros(8)}}
      variables['batch_stats_axes'] = support.axes_collection(
        {'dense/mean': ['mlp']}
      )
    state = trainstate.TrainState.create(
      _recorded_optimizers()[name], variables
    )

    leaves = support.flat(state.state_dict())
    case['state_dict']['state/step'] = {'shape': [], 'dtype': 'int32'}
    self.assertEqual(
      {
        k: x if x is None else {'shape': list(x.shape), 'dtype': str(x.dtype)}
        for k, x in leaves.items()
      },
      case['state_dict'],
    )
    partitioner = support.partitioner(2, 4)
    for key, axes in (
      ('logical_axes', state.as_logical_axes()),
      ('mesh_axes', partitioner.get_mesh_axes(state)),
    ):
      if 'error' not in case:
        specs = support.flat(axes.state_dict())
        self.assertEqual(
          {k: x if x is None else list(x) for k, x in specs.items()}, case[key]
        )


class WrapperTest(support.TestCase):
  def test_rate_at_each_step_equals_a_built_in_rate(self):
    given, built = (
      support.make_state(optimizers.adamw()),
      support.make_state(optimizers.adamw(0.1)),
    )
    with self.assertNoWarnings():
      testing.assert_states_equal(
        given.apply_gradient(given.params, 0.1),
        built.apply_gradient(built.params),
      )

  def test_step_rate_is_ignored_with_one_warning_if_built_in(self):
    state = support.make_state(optimizers.sgd(1.0))
    with self.assertWarnsRegex(UserWarning, 'is ignored'):
      result = state.apply_gradient(state.params, 5.0)
    self.assertFalse(result.params['mlp']['bias'].any())
    with self.assertNoWarnings():
      result.apply_gradient(state.params, 5.0)

  @parameterized.parameters(optimizers.adam, adafactor.Adafactor)
  def test_step_raises_if_there_is_no_learning_rate(self, factory):
    state = support.make_state(factory())
    with self.assertSays('has no learning rate'):
      state.apply_gradient(state.params)

  def test_factories_compare_by_their_arguments(self):
    self.assertEqual(optimizers.adamw(0.1), optimizers.adamw(learning_rate=0.1))
    self.assertNotEqual(optimizers.adamw(0.1), optimizers.adamw(0.2))
    self.assertNotEqual(optimizers.adamw(0.1), optimizers.adam(0.1))

  def test_wrong_step_arguments_warn_or_raise(self):
    state = support.make_state()
    with self.assertWarnsRegex(UserWarning, 'adam ignores lr, mutables'):
      state.apply_gradient(state.params, lr=1, mutables={})
    with self.assertSays('schedule(state.step)', error=TypeError):
      state.apply_gradient(state.params, optax.constant_schedule(0.1))

  def test_step_raises_if_a_gradient_is_missing(self):
    state = support.make_state()
    with self.assertSays('Without a gradient: embed/embedding'):
      state.apply_gradient({'mlp': state.params['mlp']})

  def test_dict_mask_works_with_parameters_in_a_frozen_dict(self):
    mask = {
      'embed': {'embedding': False},
      'mlp': {'kernel': True, 'bias': False},
    }
    results = []
    for container in (dict, core.freeze):
      variables = container(support.variables(support.SPECS))
      state = trainstate.TrainState.create(
        optimizers.adamw(0.1, mask=mask), variables
      )
      results.append(support.stepped(state))
      self.assertEqual(
        results[-1].as_logical_axes().param_states[0].mu['mlp']['bias'],
        P('mlp'),
      )
    testing.assert_states_equal(*results)

  def test_subclass_can_override_the_axes_of_slots(self):
    class Replicated(optimizers.OptaxWrapper):
      def derive_logical_axes(self, optimizer, param_logical_axes):
        state = jax.tree.map(lambda _: None, optimizer.state)
        return optimizer.replace(target=param_logical_axes, state=state)

    state = support.partitioner(2, 4).init(
      lambda: support.make_state(Replicated(optax.adam(0.1)))
    )
    self.assertTrue(
      state.param_states[0].mu['mlp']['kernel'].is_fully_replicated
    )
    self.assertFalse(state.params['mlp']['kernel'].is_fully_replicated)

  def test_t5x_partition_rules_give_the_same_axes_as_the_state(self):
    state = support.make_state()
    axes = state.as_logical_axes()
    rules = optimizers.OptaxStatePartitionRules
    self.assertEqual(
      rules.derive_optax_logical_axes(state.param_states, axes.params),
      axes.param_states,
    )
    self.assertEqual(
      rules.derive_params_axes(state.params, axes.params), axes.params
    )


class MultiOptimizerTest(support.TestCase):
  def test_members_step_as_they_do_alone(self):
    members = [
      ('mlp/kernel', optimizers.adamw(0.1)),
      (_containing('embed'), _adafactor(learning_rate=0.1)),
    ]
    partitioner = support.partitioner(2, 4)
    state = partitioner.init(
      lambda: support.make_state(optimizers.MultiOptimizer(members))
    )
    axes = partitioner.get_mesh_axes(state)
    result = partitioner.partition(support.stepped, (axes,), axes)(state)
    for (_, member), (a, b) in zip(
      members, [('mlp', 'kernel'), ('embed', 'embedding')]
    ):
      alone = support.stepped(support.make_state(member))
      np.testing.assert_allclose(
        result.params[a][b], alone.params[a][b], atol=1e-6
      )
    np.testing.assert_array_equal(
      result.params['mlp']['bias'], state.params['mlp']['bias']
    )
    slots = support.flat(result.state_dict()['state']['param_states'])
    self.assertIn('0/0/mu/mlp/kernel', slots)
    self.assertIn('1/embed/embedding/v_row', slots)
    self.assertEmpty([path for path in slots if 'bias' in path])
    testing.assert_round_trips(result)

  def test_members_see_integer_keys(self):
    member = optimizers.adamw(0.1, weight_decay=1.0, mask={0: True, 1: False})
    state = trainstate.TrainState.create(
      optimizers.MultiOptimizer([('.*', member)]),
      {'params': {0: jnp.ones(1), 1: jnp.ones(1)}},
    )
    result = state.apply_gradient({0: jnp.zeros(1), 1: jnp.zeros(1)})
    np.testing.assert_allclose(
      [result.params[0], result.params[1]], [[0.9], [1]]
    )

  def test_create_raises_if_members_overlap_or_match_nothing(self):
    adam = optimizers.adam(0.1)
    with self.assertSays('overlap', 'mlp/kernel'):
      support.make_state(
        optimizers.MultiOptimizer([('mlp/.*', adam), ('.*kernel', adam)])
      )
    with self.assertSays("'kernel', matches no parameter"):
      support.make_state(optimizers.MultiOptimizer([('kernel', adam)]))

  def test_optax_members_need_no_axis_names(self):
    optimizer = optimizers.MultiOptimizer([('a', optimizers.sgd())])
    params = {'a': jnp.ones(2), 'b': jnp.ones(2)}
    state = trainstate.TrainState.create(optimizer, {'params': params})
    testing.assert_states_equal(
      state.apply_gradient(params, 1.0).params,
      {'a': jnp.zeros(2), 'b': jnp.ones(2)},
    )


class LeafKindsTest(support.TestCase):
  @parameterized.parameters(
    optimizers.adamw(0.1, weight_decay=0.5),
    optimizers.noisy_sgd(0.1, key=0),
    optimizers.OptaxWrapper(optax.contrib.schedule_free_adamw(0.1)),
    adafactor.Adafactor(
      0.1, weight_decay_rate=0.5, global_norm_clip_threshold=1
    ),
    optimizers.low_precision(optimizers.lion(0.1), slots='int8'),
  )
  def test_integer_parameters_stay_and_do_not_affect_the_others(
    self, optimizer
  ):
    w, codes = jnp.arange(4.0), jnp.full(4, 100, jnp.int8)
    expected = optimizer.create({'w': w}).apply_gradient({'w': w}).target['w']
    fresh = optimizer.create({'w': w, 'codes': codes})
    for grad in (np.zeros(4, jax.dtypes.float0), jnp.ones(4)):
      new = fresh.apply_gradient({'w': w, 'codes': grad})
      testing.assert_states_equal(new.target, {'w': expected, 'codes': codes})
      self.assertEqual(support.abstract(new), support.abstract(fresh))

  def test_masks_may_have_entries_for_integer_parameters(self):
    params = {'w': jnp.ones(2), 'codes': jnp.ones(2, jnp.int8)}

    def by_path(params):
      return traverse_util.path_aware_map(
        lambda _, x: x.ndim == 1 and x.dtype == jnp.float32, params
      )

    for mask in (by_path, {'w': True, 'codes': False}):
      optimizer = optimizers.adamw(0.5, weight_decay=1.0, mask=mask)
      state = trainstate.TrainState.create(optimizer, {'params': params})
      state = state.apply_gradient(optax.tree.zeros_like(params))
      self.assertEqual([x[0] for x in jax.tree.leaves(state.params)], [1, 0.5])
    testing.assert_round_trips(state)
    self.assertEqual(len(jax.tree.leaves(state.param_states)), 3)

  def test_complex_parameters_step_as_in_optax_or_are_refused(self):
    params, tx = {'z': jnp.full(5000, 1 + 2j)}, optax.adam(0.1)
    expected = optax.apply_updates(
      params, tx.update(params, tx.init(params))[0]
    )
    adam = optimizers.adam(0.1)
    for optimizer in (adam, optimizers.low_precision(adam, slots='int8')):
      new = optimizer.create(params).apply_gradient(params)
      testing.assert_states_equal(new.target, expected)
    with self.assertSays('`z` is complex'):
      adafactor.Adafactor(0.1).create(params)

  @parameterized.parameters(optimizers.sgd, adafactor.Adafactor)
  def test_bfloat16_without_low_precision_warns_once(self, factory):
    params = {'w': jnp.ones(2, jnp.bfloat16), 'b': jnp.ones(2)}
    optimizer = factory(0.1).create(params)
    with self.assertWarnsRegex(UserWarning, 'optimizers.low_precision'):
      optimizer = optimizer.apply_gradient(params)
    self.assertEqual(optimizer.optimizer_def, factory(0.1))
    frozen = optimizers.MultiOptimizer([('b', factory(0.1))])
    with self.assertNoWarnings():
      optimizer.apply_gradient(params)
      frozen.create(params).apply_gradient(params)
      optimizers.low_precision(factory(0.1)).create(params).apply_gradient(
        params
      )

  def test_slots_that_start_as_the_parameters_can_be_donated(self):
    state = support.make_state(optimizers.OptaxWrapper(optax.contrib.dog()))
    self.assertEqual(jax.jit(lambda x: x, donate_argnums=0)(state).step, 0)


class ScheduleFreeTest(support.TestCase):
  @parameterized.parameters(
    lambda tx: optimizers.OptaxWrapper(tx),
    lambda tx: optimizers.chain([optax.clip(9.0), optax.masked(tx, True)]),
    lambda tx: optimizers.low_precision(optimizers.OptaxWrapper(tx)),
    lambda tx: optimizers.MultiOptimizer([('.*', optimizers.OptaxWrapper(tx))]),
  )
  def test_for_inference_gives_the_evaluation_weights(self, wrap):
    tx = optax.contrib.schedule_free_sgd(0.5)
    state = support.make_state(wrap(tx))
    params, slots = state.params, tx.init(state.params)
    for _ in range(3):
      state = support.stepped(state)
      updates, slots = tx.update(jax.tree.map(jnp.sin, params), slots, params)
      params = optax.apply_updates(params, updates)
    expected = optax.contrib.schedule_free_eval_params(slots, params)
    self.assertGreater(optax.tree.norm(optax.tree.sub(expected, params)), 0.1)
    testing.assert_states_equal(
      state.for_inference().params, expected, atol=1e-5
    )

  @parameterized.parameters(False, True)
  def test_slots_that_a_step_has_offloaded_can_be_read(self, explicit):
    versions.needs_jax((0, 10), 'cannot offload on several CPU devices')
    optimizer = optimizers.OptaxWrapper(optax.contrib.schedule_free_sgd(0.5))
    partitioner = support.partitioner(
      2,
      2,
      explicit=explicit,
      offload_optimizer_state=True,
    )
    state = partitioner.init(lambda: support.make_state(optimizer))
    axes = partitioner.get_mesh_axes(state)
    step = partitioner.partition(
      support.stepped, (axes,), axes, donate_argnums=0
    )
    state = step(step(state))
    partitioning.check_replicas(state)
    plain = support.stepped(support.stepped(support.make_state(optimizer)))
    testing.assert_states_equal(
      state.for_inference().params,
      plain.for_inference().params,
      atol=1e-5,
    )

  def test_for_inference_raises_if_slots_are_flattened(self):
    tx = optax.flatten(optax.contrib.schedule_free_sgd(0.5))
    with self.assertSays('Cannot find the evaluation weights'):
      support.make_state(optimizers.OptaxWrapper(tx)).for_inference()


class ScheduleTest(support.TestCase):
  @parameterized.parameters(
    ('constant', 7, 0.5),
    ('linear_warmup', 5, 0.5),
    ('linear_decay', 5, 0.25),
    ('linear_decay', 11, 0.25),
    ('linear_decay', 100, 1e-8),
    ('rsqrt_decay', 2, 10**-0.5),
    ('constant * rsqrt_decay', 100, 0.05),
    ('rsqrt_normalized_decay', 40, 0.5),
    ('decay_every', 45, 0.25),
    ('cosine_decay', 10 + 125, (1 + math.cos(math.pi / 4)) / 2),
  )
  def test_each_factor_has_its_expected_value(self, factors, step, expected):
    schedule = utils.create_learning_rate_scheduler(
      factors,
      warmup_steps=10,
      steps_per_decay=20,
      steps_per_cycle=100,
      step_offset=3,
    )
    np.testing.assert_allclose(schedule(step + 3), expected, rtol=1e-6)
    self.assertEqual(schedule(0).dtype, jnp.float32)

  def test_unknown_factor_raises_at_the_first_call(self):
    schedule = utils.create_learning_rate_scheduler('linear')
    with self.assertSays('Unknown factor linear'):
      schedule(0)
