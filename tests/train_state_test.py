"""Tests how states are created, stepped, converted and restored."""

import dataclasses
import pickle
from typing import Any

from absl.testing import parameterized
from flax import core
from flax import linen as nn
from flax import serialization
from flax import struct
from flax.linen import fp8_ops
from flax.training import train_state as flax_state
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import support
from tests import versions
from trainstate import adafactor
from trainstate import extras
from trainstate import optimizers
from trainstate import state_utils
from trainstate import testing
from trainstate import train_state
from trainstate import utils

P = jax.sharding.PartitionSpec
TrainState = train_state.TrainState
RULES = adafactor.standard_logical_factor_rules()


def with_mutables():
  return {
    **support.variables(support.SPECS),
    'stats': {'mean': np.ones(24, np.float32)},
    'stats_axes': support.axes_collection({'mean': ('mlp',)}),
    'counter': np.zeros((), np.int32),
  }


class Counted(train_state.FlaxOptimTrainState):
  seen: Any = None
  label: str = struct.field(pytree_node=False, default='')


class CreateTest(support.TestCase):
  def test_create_gives_an_inference_state_without_an_optimizer(self):
    variables = support.variables(support.SPECS)
    training = TrainState.create(optimizers.sgd(0.1), variables)
    inference = TrainState.create(None, variables)
    self.assertIs(type(training), train_state.FlaxOptimTrainState)
    self.assertIs(type(inference), train_state.InferenceState)
    for state in (training, inference):
      self.assertIsInstance(state, TrainState)
      self.assertEqual((state.step, state.step.dtype), (0, jnp.int32))
      self.assertIs(state.flax_mutables, train_state.EMPTY_DICT)
      self.assertIsNone(state.flax_mutables_axes)
    self.assertNotIsInstance({}, TrainState)

  @parameterized.parameters(dict, core.freeze)
  def test_create_keeps_the_container_types(self, container):
    variables = container(with_mutables())
    optimizer = adafactor.Adafactor(logical_factor_rules=RULES)
    state = TrainState.create(optimizer, variables)
    kind = type(variables)
    self.assertIs(type(state.params), kind)
    self.assertIs(type(state.param_states), kind)
    self.assertIs(type(state.params_axes), kind)
    self.assertEqual(state.params_axes, variables['params_axes'])
    self.assertEqual(state.flax_mutables_axes['stats'], variables['stats_axes'])
    self.assertIsInstance(state.flax_mutables, core.FrozenDict)
    self.assertCountEqual(state.flax_mutables, ['stats', 'counter'])

  def test_reusing_an_optimizer_keeps_an_earlier_factor_map(self):
    optimizer = adafactor.Adafactor(logical_factor_rules=RULES)
    first = support.make_state(optimizer)
    stored = first._optimizer.optimizer_def
    self.assertEqual(stored, optimizer)
    dim = adafactor.FactorDim
    expected = {
      'embed/embedding': (dim.COLUMN, dim.ROW),
      'mlp/kernel': (dim.ROW, dim.COLUMN),
      'mlp/bias': (dim.NONE,),
    }
    support.make_state(optimizer, {'other': ((2,), ('mlp',))})
    self.assertEqual(stored.hyper_params.factor_map, expected)

  def test_missing_axis_names_raise_with_t5x_messages(self):
    params = {'dense': {'kernel': np.ones((2, 4)), 'bias': np.ones(4)}}
    with self.assertRaisesWithLiteralMatch(
      ValueError,
      'The optimizer supports params_axes for model-based partitioning, but '
      'the model is not emitting them.',
    ):
      TrainState.create(adafactor.Adafactor(), {'params': params})
    partial = support.axes_collection({'dense/bias': ('embed',)})
    for optimizer in (adafactor.Adafactor(), None):
      with self.assertRaisesWithLiteralMatch(
        ValueError, "Missing axis names for parameters: {'dense/kernel'}"
      ):
        TrainState.create(optimizer, {'params': params, 'params_axes': partial})

    class Plain(optimizers.OptimizerDef):
      def init_state(self, params):
        return optimizers.OptimizerState(0, None)

    with self.assertRaisesWithLiteralMatch(
      ValueError,
      "Optimizer 'Plain' requires a `derive_logical_axes` method to be used "
      'with named axis partitioning.',
    ):
      support.make_state(Plain(None)).as_logical_axes()

  def test_create_raises_for_bare_optax_or_without_params(self):
    with self.assertSays('OptaxWrapper', error=TypeError):
      support.make_state(optax.adam(0.1))
    with self.assertSays("no 'params' collection"):
      TrainState.create(None, {'dense': {}})

  def test_create_unboxes_variables_and_keeps_their_names(self):
    x = jnp.ones((2, 8))
    boxed = support.Mlp(boxes=True).init(jax.random.key(0), x)
    boxed['params']['unnamed'] = jnp.ones(3)
    state = TrainState.create(optimizers.adam(0.1), boxed)
    self.assertIsInstance(state.param_states[0].mu['wi'], jax.Array)
    axes = state.as_logical_axes().params
    self.assertEqual(
      (axes['wi'], axes['unnamed']), (P('embed', 'mlp'), P(None))
    )
    np.testing.assert_array_equal(
      support.Mlp(boxes=True).apply(state.variables(), x),
      support.Mlp(boxes=True).apply(nn.unbox(boxed), x),
    )

  def test_anything_can_stand_in_for_the_optimizer(self):
    calls = []

    class Optimizer:
      def apply_gradient(self, *args, **kwargs):
        calls.append((args, kwargs))
        return 'next'

    class Def:
      def create(self, params):
        return Optimizer()

    state = TrainState.create(Def(), {'params': {'w': np.ones(1)}})
    new = state.apply_gradient('grads', 0.1, flax_mutables={'a': 1})
    self.assertEqual(calls, [(('grads',), {'learning_rate': 0.1})])
    self.assertEqual(
      new, train_state.FlaxOptimTrainState('next', None, {'a': 1})
    )


class MethodsTest(support.TestCase):
  def test_state_dict_holds_the_same_arrays(self):
    variables = with_mutables()
    state = TrainState.create(optimizers.adam(0.1), core.freeze(variables))
    result = state.state_dict()
    self.assertCountEqual(result, ['target', 'state', 'flax_mutables'])
    self.assertIs(type(result['target']['mlp']), dict)
    self.assertIs(
      result['flax_mutables']['stats']['mean'], variables['stats']['mean']
    )
    self.assertCountEqual(
      support.make_state().state_dict(), ['target', 'state']
    )

  def test_restore_state_takes_values_and_keeps_the_structure(self):
    fresh = TrainState.create(optimizers.adam(0.1), with_mutables())
    later = support.stepped(fresh)
    restored = fresh.restore_state(later.state_dict())
    testing.assert_states_equal(restored, later)
    self.assertEqual(jax.tree.structure(restored), jax.tree.structure(later))
    nones = jax.tree.map(lambda _: None, later.state_dict())
    self.assertEmpty(jax.tree.leaves(fresh.restore_state(nones)))

  def test_restore_state_raises_for_a_wrong_shape_or_key(self):
    state = support.make_state()
    wrong = state.state_dict()
    wrong['target']['mlp']['kernel'] = np.ones((2, 16))
    with self.assertSays(
      'Shape of `target/mlp/kernel` in checkpoint (2, 16) does not match '
      'expected (8, 24).'
    ):
      state.restore_state(wrong)
    surplus = state.state_dict()
    surplus['target']['new'] = np.ones(1)
    with self.assertSays('Unknown: target/new'):
      state.restore_state(surplus)

  def test_restore_state_refuses_an_unknown_mutable(self):
    state = TrainState.create(optimizers.adam(0.1), with_mutables())
    with self.assertSays('Unknown: flax_mutables/stats/typo'):
      state.restore_state(
        {**state.state_dict(), 'flax_mutables': {'stats': {'typo': 1}}}
      )

  def test_containers_and_boxes_may_be_mixed(self):
    state = support.make_state(adafactor.Adafactor(0.1))
    mixed = state.replace_params(core.freeze(state.params)).replace(
      flax_mutables={'stats': core.freeze({'mean': 1.0})}
    )
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, ()), state.params)
    result = mixed.apply_gradient(boxed, flax_mutables={'stats': {'mean': 2.0}})
    self.assertEqual(jax.tree.structure(result), jax.tree.structure(mixed))
    testing.assert_states_equal(
      result.params, state.apply_gradient(state.params).params
    )

  def test_a_state_among_the_extras_keeps_its_axes(self):
    inner = support.make_state(specs={'critic': ((8,), ('mlp',))})
    outer = support.partitioner(2, 4).init(
      lambda: support.make_state().replace_extras(inner=inner)
    )
    self.assertEqual(
      outer.extras['inner'].params['critic'].sharding.spec, P('model')
    )

  def test_inference_state_has_no_optimizer_and_adopts_any_params(self):
    state = (
      support.stepped(support.make_state()).replace_extras(a=1).for_inference()
    )
    self.assertEqual(state.step, 1)
    self.assertCountEqual(state.state_dict(), ['target', 'state'])
    self.assertRaises(NotImplementedError, lambda: state.param_states)
    self.assertRaises(NotImplementedError, state.apply_gradient, {}, 0.1)
    adopted = state.restore_state(
      {'target': {'x': {'y': 1}}, 'state': {'step': 7}}
    )
    self.assertEqual(
      (adopted.step, adopted.params), (7, core.freeze({'x': {'y': 1}}))
    )
    self.assertIsInstance(adopted.params, core.FrozenDict)

  def test_as_logical_axes_covers_mutables_and_extras(self):
    variables = core.freeze(with_mutables())
    state = TrainState.create(optimizers.adam(0.1), variables)
    state = state.replace_extras(copy=state.params, count=jnp.zeros(()))
    axes = state.as_logical_axes()
    self.assertIsInstance(axes.params, core.FrozenDict)
    self.assertEqual(
      axes.flax_mutables, core.freeze({'stats': {'mean': P('mlp')}})
    )
    self.assertEqual((axes.params_axes, axes.flax_mutables_axes), (None, None))
    self.assertEqual(axes.extras, {'copy': axes.params, 'count': None})

  def test_a_step_keeps_structure_and_compiles_once(self):
    state = TrainState.create(
      optimizers.adam(0.1), core.freeze(with_mutables())
    )
    traces = []

    @jax.jit
    def step(state):
      traces.append(state)
      mutables = core.unfreeze(state.flax_mutables)
      state = state.apply_gradient(core.unfreeze(state.params), None, mutables)
      return state.apply_gradient(state.params)

    result = step(step(state))
    self.assertLen(traces, 1)
    self.assertEqual(result.step, 4)
    self.assertCountEqual(result.flax_mutables, ['stats', 'counter'])

  def test_subclass_keeps_its_type_and_fields(self):
    state = Counted.create(
      optimizers.sgd(0.1),
      support.variables(support.SPECS),
      seen=jnp.ones(()),
      label='x',
    )
    for result in (
      support.stepped(state),
      state.replace_step(3),
      state.replace_params(state.params),
      state.restore_state(state.state_dict()),
      dataclasses.replace(state),
    ):
      self.assertEqual(
        (type(result), result.seen, result.label), (Counted, 1, 'x')
      )
    self.assertIs(type(state.as_logical_axes()), Counted)
    self.assertEqual(state.state_dict()['fields'], {'seen': 1})
    testing.assert_round_trips(state)

  def test_state_survives_flax_serialization_and_pickle(self):
    state = support.make_state(adafactor.Adafactor(0.1))
    later = support.stepped(state)
    restored = serialization.from_bytes(state, serialization.to_bytes(later))
    testing.assert_states_equal(restored, later)
    testing.assert_states_equal(pickle.loads(pickle.dumps(later)), later)

  def test_repr_is_a_summary_without_values(self):
    self.assertEqual(
      repr(support.make_state()),
      'FlaxOptimTrainState(step=0, optimizer=adam, params=<3 arrays, 344 '
      'values, 1.3 KiB>, param_states=<7 arrays, 689 values, 2.7 KiB>)',
    )


class StepTest(support.TestCase):
  @parameterized.parameters(dict, core.freeze)
  def test_collections_that_are_not_given_are_kept(self, container):
    state = TrainState.create(optimizers.sgd(0.1), with_mutables())
    stats = {'mean': np.zeros(24, np.float32)}
    # With `mutable=True`, Flax gives the parameters back too.
    for given in ({'stats': stats}, {'stats': stats, 'params': state.params}):
      new = state.apply_gradient(state.params, flax_mutables=container(given))
      self.assertEqual(jax.tree.structure(new), jax.tree.structure(state))
      self.assertFalse(new.flax_mutables['stats']['mean'].any())
    kept = state.apply_gradient(state.params, flax_mutables={})
    self.assertIs(kept.flax_mutables, state.flax_mutables)
    self.assertEmpty(state.replace_flax_mutables({}).flax_mutables)

  def test_mutables_keep_their_explicit_sharding(self):
    with jax.set_mesh(versions.explicit_mesh((8,), ('data',))):
      variables = {'params': jnp.ones(8), 'stats': jnp.ones(8)}
      state = TrainState.create(optimizers.sgd(0.1), variables)
      sharded = jnp.ones(8, out_sharding=P('data'))
      new = state.apply_gradient(sharded, flax_mutables={'stats': sharded})
    for leaf in jax.tree.leaves(new):
      self.assertTrue(leaf.is_fully_replicated)

  def test_fp8_trains_as_in_flax(self):
    model = nn.Dense(4, dot_general_cls=fp8_ops.Fp8DirectDotGeneralOp)
    x = jax.random.normal(jax.random.key(0), (8, 4))
    variables = model.init(jax.random.key(0), x)
    grad = jax.jit(jax.grad(lambda v: (model.apply(v, x) ** 2).mean()))
    theirs = flax_state.TrainState.create(
      apply_fn=None, params=variables, tx=optax.sgd(0.1)
    )
    state = TrainState.create(optimizers.sgd(0.1), variables)
    for _ in range(2):
      theirs = theirs.apply_gradients(grads=grad(theirs.params))
      state = state.apply_gradient(grad(core.unfreeze(state.variables())))
    testing.assert_states_equal(state.variables(), theirs.params)
    with self.assertWarnsRegex(UserWarning, 'fp8 scales .* do not change'):
      state.apply_gradient(state.params)

  @parameterized.parameters('alone', 'member', 'wrt')
  def test_for_inference_gives_the_schedule_free_average(self, how):
    optimizer = optimizers.OptaxWrapper(optax.contrib.schedule_free_sgd(0.1))
    variables = support.variables(support.SPECS)
    expected = support.stepped(support.stepped(support.make_state(optimizer)))
    if how == 'member':
      optimizer = optimizers.MultiOptimizer([('mlp/.*', optimizer)])
    wrt = 'mlp/.*' if how == 'wrt' else None
    state = TrainState.create(optimizer, variables, wrt=wrt)
    state = support.stepped(support.stepped(state))
    testing.assert_states_equal(
      state.for_inference().params['mlp'],
      optax.contrib.schedule_free_eval_params(
        expected.param_states, expected.params
      )['mlp'],
      atol=1e-6,
    )
    shardings = support.partitioner(2, 4).get_shardings(state)
    for each in (support.abstract(state), state.as_logical_axes(), shardings):
      self.assertIs(each.for_inference().params, each.params)

  @parameterized.parameters('member', 'wrt')
  def test_statistics_skip_steps_on_which_a_member_accumulates(self, how):
    optimizer = optimizers.OptaxWrapper(optax.MultiSteps(optax.sgd(0.1), 2))
    if how == 'member':
      optimizer = optimizers.MultiOptimizer([('mlp/.*', optimizer)])
    state = TrainState.create(
      optimizer,
      support.variables(support.SPECS),
      wrt='mlp/.*' if how == 'wrt' else None,
    )
    state = state.replace_extras(seen=extras.Statistics.create(state.params))
    step = jax.jit(lambda s: extras.apply_gradient(s, {'mlp': s.params['mlp']}))
    counts = [
      int((state := step(state)).extras['seen'].count) for _ in range(4)
    ]
    self.assertEqual(counts, [0, 1, 1, 2])


class UtilitiesTest(support.TestCase):
  def test_state_dicts_flatten_to_paths_with_slashes(self):
    spec = {'driver': 'zarr', 'kvstore': {}, 'metadata': {}}
    tree = {'a': {'b': 1, 'spec': spec}, 'empty': {}}
    self.assertEqual(
      state_utils.flatten_state_dict(tree), {'a/b': 1, 'a/spec': spec}
    )
    self.assertIn(
      'empty', state_utils.flatten_state_dict(tree, keep_empty_nodes=True)
    )
    self.assertEqual(
      state_utils.get_name_tree(tree), {'a': {'b': 'a/b', 'spec': 'a/spec'}}
    )
    self.assertEqual(
      utils.flatten_dict_string_keys({'a': {'b': 1}}), {'a/b': 1}
    )

  def test_intersect_drops_keys_and_merge_adds_them(self):
    one, other = {'a': {'b': 1, 'c': 2}}, {'a': {'b': 3}, 'd': 4}
    self.assertEqual(state_utils.intersect_state(one, other), {'a': {'b': 1}})
    self.assertEqual(
      state_utils.merge_state(one, other), {'a': {'b': 1, 'c': 2}, 'd': 4}
    )
    self.assertEqual(
      state_utils.merge_state(one, other, True)['a'], {'b': 3, 'c': 2}
    )

  def test_assignment_map_renames_drops_and_checks_its_rules(self):
    stored = {'target': {'old': {'w': 1}, 'gone': 2, 'same': 3}}
    wanted = {'target': {'new': {'w': 0}, 'gone': 0, 'same': 0}}

    def apply(rules, **options):
      return state_utils.apply_assignment_map(stored, wanted, rules, **options)

    rules = [('target/new/(.*)', r'target/old/\1'), ('target/gone', None)]
    self.assertEqual(apply(rules), {'target': {'new': {'w': 1}, 'same': 3}})
    self.assertIs(apply(rules, is_resuming=True), stored)
    with self.assertSays("Unused patterns in `assignment_map`: {'x'}"):
      apply([('x', None)])
    with self.assertSays("Parameter 'x' does not exist in restore checkpoint."):
      apply([('target/same', 'x')])

  def test_override_replaces_axis_names_and_checks_the_rank(self):
    variables = support.variables(support.SPECS)
    changed = utils.override_params_axes_names(
      variables, [('mlp/k.*', ('a', 'b'))]
    )
    self.assertIsInstance(changed, core.FrozenDict)
    axes = TrainState.create(None, changed).as_logical_axes().params
    self.assertEqual(axes['mlp'], {'kernel': P('a', 'b'), 'bias': P('mlp')})
    with self.assertRaisesWithLiteralMatch(
      ValueError,
      'Provided axis name override for mlp/kernel does not match param rank '
      "(2): ('embed',)",
    ):
      utils.override_params_axes_names(variables, [('mlp/kernel', ('embed',))])

  def test_log_model_info_writes_shapes_and_the_total(self):
    utils.log_model_info(
      self.tmp / 'info', support.make_state(), support.partitioner(2, 2)
    )
    text = (self.tmp / 'info').read_text()
    self.assertIn('Variable target/mlp/kernel size 192 shape (8, 24)', text)
    self.assertIn('Total number of parameters: 344', text)

  def test_assert_states_equal_lists_the_paths_that_differ(self):
    state = support.make_state()
    other = support.stepped(state).replace_extras(x=1)
    with self.assertSays(
      'target/mlp/bias: 24 of 24 values differ, by up to 0.1',
      'extras/x: only in expected',
      error=AssertionError,
    ):
      testing.assert_states_equal(state, other)
    with self.assertSays('float32[1] against int32[1]', error=AssertionError):
      testing.assert_states_equal([jnp.ones(1)], [jnp.ones(1, int)])
