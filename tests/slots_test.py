"""What optimizers declare about their slots, and how training uses that."""

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import optax_catalogue
from tests import own_optimizers
from tests import support
import trainstate
from trainstate import adafactor
from trainstate import extras
from trainstate import optimizers
from trainstate._tree import _trees
from trainstate.optimizers import _slots

Kind = _slots.Kind
create, wrap = trainstate.TrainState.create, optimizers.OptaxWrapper

# What optax's documentation says of the fields of its states.
FIELDS = {
  Kind.MOMENT: """mu nu e_g e_x v_row v_col v m n m1 m2 nu_max sum_of_squares
    trace ema step_sizes exp_avg exp_avg_sq grad_sum grad_sum_sq s scale reward
    subgradients cumulative_gradients""",
  Kind.ACCUMULATOR: 'acc_grads grad_acc',
  Kind.WEIGHTS: 'z x0 params params0 init_params init_particles cache',
  Kind.OTHER: 'g updates grad previous_gradient prev_updates projector',
}
COUNTS = 'count count_m2 t step step_count gradient_step total_notfinite'
# Fields with such a name that are set back to zero every few steps.
PERIODIC = {('reduce_on_plateau', '1'), ('nested_wrappers', 'every')}


def params():
  w, b = np.random.default_rng(0).normal(size=(2, 8, 16)).astype('float32')
  return {'w': jnp.asarray(w), 'b': jnp.asarray(b[:, 0])}


def kinds(optimizer, tree=None):
  declared = _slots.declare(optimizer, params() if tree is None else tree)
  return {'/'.join(n[1:]): (x.kind, x.parameter) for n, x in declared.items()}


class DeclarationTest(support.TestCase):
  @parameterized.parameters(*optax_catalogue.OPTIMIZERS)
  def test_declarations_match_optax_documentation(self, name):
    optimizer = wrap(optax_catalogue.OPTIMIZERS[name]())
    declared = _slots.declare(optimizer, params())
    slots = _trees.flatten(jax.eval_shape(optimizer.init_state, params()))
    self.assertEqual(declared.keys(), slots.keys())
    for names, slot in declared.items():
      param = next((x for x in names if x in params()), None)
      if param is None:
        counts = names[-1] in COUNTS.split()
        counts &= (name, *names[-2:-1]) not in PERIODIC
        self.assertEqual(slot.kind, Kind.COUNT if counts else Kind.OTHER, names)
        continue
      self.assertEqual(slot.parameter, (param,), names)
      field = names[names.index(param) - 1]
      if slots[names].shape == (1,):  # A placeholder in Adafactor's state.
        self.assertEqual(slot.kind, Kind.OTHER, names)
      elif not field.startswith('diff_'):  # L-BFGS's history is none of these.
        self.assertIn(field, FIELDS[slot.kind].split(), (names, slot))

  def test_a_users_def_is_declared_by_what_it_does_and_not_by_its_names(self):
    found = kinds(own_optimizers.Adam())
    self.assertEqual(found['z/w'], (Kind.MOMENT, ('w',)))
    self.assertEqual(found['acc_grads/b'], (Kind.MOMENT, ('b',)))
    self.assertEqual(found['mu/w'], (Kind.WEIGHTS, ('w',)))
    self.assertEqual(found['ticks'], (Kind.COUNT, None))

  @parameterized.parameters(*own_optimizers.STYLES)
  def test_a_users_accumulator_is_distinguished_from_moments(self, style):
    found = kinds(wrap(own_optimizers.accumulating(optax.adam(0.1), 3, style)))
    self.assertEqual(found['pile/w'], (Kind.ACCUMULATOR, ('w',)))
    self.assertEqual(found['rest/0/mu/w'], (Kind.MOMENT, ('w',)))
    self.assertEqual(found['rest/0/count'], (Kind.COUNT, None))

  def test_slots_in_a_list_belong_to_the_gradient_that_they_read(self):
    def update(grads, state, params=None):
      return grads, [0.9 * a + g for a, g in zip(state, jax.tree.leaves(grads))]

    listed = optax.GradientTransformation(
      lambda tree: jax.tree.leaves(optax.tree.zeros_like(tree)), update
    )
    tx = optax.chain(optax.clip_by_global_norm(1.0), listed)
    found = kinds(wrap(tx), {'a': jnp.ones(3), 'b': jnp.ones(3)})
    self.assertEqual(found['1/0'], (Kind.MOMENT, ('a',)))
    self.assertEqual(found['1/1'], (Kind.MOMENT, ('b',)))

  def test_members_and_master_weights_are_declared(self):
    factored = adafactor.Adafactor(0.1, min_dim_size_to_factor=4)
    members = [('w', factored), ('b', optimizers.adam())]
    optimizer = optimizers.low_precision(
      optimizers.MultiOptimizer(members), master_weights=True
    )
    found = kinds(optimizer, optax.tree.cast(params(), jnp.bfloat16))
    self.assertEqual(found['slots/0/w/v_row'], (Kind.MOMENT, ('w',)))
    self.assertEqual(found['slots/1/0/nu/b'], (Kind.MOMENT, ('b',)))
    self.assertEqual(found['master_weights/b'], (Kind.WEIGHTS, ('b',)))

  def test_muon_is_declared_like_any_other_optimizer(self):
    optimizer = create(optimizers.muon(0.1), {'params': params()})._optimizer
    declared = _slots.declare(optimizer.optimizer_def, params())
    found = {x[-2:]: slot[:2] for x, slot in declared.items() if x[-1] in 'wb'}
    expected = {
      ('mu', 'w'): (Kind.MOMENT, ('w',)),
      ('mu', 'b'): (Kind.MOMENT, ('b',)),
      ('nu', 'b'): (Kind.MOMENT, ('b',)),
    }
    self.assertEqual(found, expected)
    counts = {x.kind for names, x in declared.items() if names[-1] == 'count'}
    self.assertEqual(counts, {Kind.COUNT})

  def test_lookahead_declares_the_slots_of_its_fast_parameters(self):
    pair = optax.LookaheadParams.init_synced(params())
    found = kinds(wrap(optax.lookahead(optax.adam(0.1), 2, 0.5)), pair)
    self.assertEqual(found['fast_state/0/mu/w'][0], Kind.MOMENT)
    self.assertEqual(found['fast_state/0/count'], (Kind.COUNT, None))

  def test_equal_defs_share_one_declaration(self):
    first, second = optimizers.adam(0.1), optimizers.adam(0.1)
    declared = _slots.declare(first, params())
    self.assertIs(_slots.declare(second, params()), declared)
    self.assertIsNot(_slots.declare(optimizers.lion(0.1), params()), declared)


def needs_temperature():
  return optax.GradientTransformationExtraArgs(
    lambda _: (), lambda g, state, params, *, temperature: (g, state)
  )


class LowPrecisionTest(support.TestCase):
  @parameterized.product(
    tx=[
      optax.MultiSteps(optax.sgd(1.0, 0.9), 16),
      own_optimizers.accumulating(optax.sgd(1.0, 0.9), 16, 'where'),
      optax.chain(optax.apply_every(16), optax.sgd(1 / 16)),
    ],
    slots=['int8', 'bfloat16'],
  )
  def test_accumulated_gradients_are_not_rounded(self, tx, slots):
    grads = np.random.default_rng(0).normal(size=(16, 64, 80)).astype('float32')
    optimizer = optimizers.low_precision(wrap(tx), slots=slots)
    state = create(optimizer, {'params': {'w': jnp.zeros((64, 80))}})
    state, _ = jax.lax.scan(
      lambda state, g: (state.apply_gradient({'w': g}), None), state, grads
    )
    np.testing.assert_allclose(state.params['w'], -grads.mean(0), atol=1e-5)

  def test_moments_are_rounded_even_if_they_have_an_accumulators_name(self):
    optimizer = optimizers.low_precision(own_optimizers.Adam(), slots='int8')
    slots = optimizer.init_state({'w': jnp.ones((64, 80))}).param_states
    self.assertEqual(slots['acc_grads']['w'].int8_codes.dtype, jnp.int8)
    self.assertEqual(slots['mu']['w'].dtype, jnp.float32)

  def test_optax_accumulator_is_found_if_the_step_cannot_be_traced(self):
    tx = optax.MultiSteps(optax.chain(needs_temperature(), optax.adam(0.1)), 2)
    optimizer = optimizers.low_precision(wrap(tx), slots='bfloat16')
    slots = optimizer.init_state({'w': jnp.ones((64, 80))}).param_states
    self.assertEqual(slots.acc_grads['w'].dtype, jnp.float32)
    self.assertEqual(slots.inner_opt_state[1][0].mu['w'].dtype, jnp.bfloat16)

  @parameterized.parameters('acprop', 'ademamix', 'simplified_ademamix')
  def test_an_optimizer_inside_lambdas_is_refused_in_int8(self, name):
    tx = optax_catalogue.OPTIMIZERS[name]()
    hidden = optax.GradientTransformation(
      lambda p: tx.init(p), lambda g, s, p: tx.update(g, s, p)
    )
    with self.assertSays(name, "slots='bfloat16'"):
      optimizers.low_precision(wrap(hidden), slots='int8').init_state(params())

  def test_adabelief_is_not_taken_for_acprop(self):
    quantised = optimizers.low_precision(
      optimizers.adabelief(0.1), slots='int8'
    )
    slots = quantised.init_state({'w': jnp.ones((64, 80))}).param_states
    self.assertEqual(slots[0].nu['w'].int8_codes.dtype, jnp.int8)


SGD = optax.sgd(1.0)
ACCUMULATING = {  # The optimizer, and the gradient that it makes of 99 and 1.
  'mean': (wrap(optax.MultiSteps(optax.adam(1.0), 2)), 50),
  'sum': (wrap(optax.MultiSteps(SGD, 2, use_grad_mean=False)), 100),
  # These divide the accumulated gradient again, but not to take its mean.
  'nadam_of_mean': (wrap(optax.MultiSteps(optax.nadam(1.0), 2)), 50),
  'nadam_of_sum': (
    wrap(optax.MultiSteps(optax.nadam(1.0), 2, use_grad_mean=False)),
    100,
  ),
  'divided_mean': (
    wrap(
      optax.MultiSteps(optax.stateless_with_tree_map(lambda g, _: g / 4), 2)
    ),
    50,
  ),
  'clipped': (wrap(optax.chain(optax.clip(9), optax.MultiSteps(SGD, 2))), 5),
  'if_finite': (wrap(optax.apply_if_finite(optax.MultiSteps(SGD, 2), 3)), 50),
  'nested': (wrap(optax.MultiSteps(optax.MultiSteps(SGD, 2), 1)), 50),
  'apply_every': (wrap(optax.chain(optax.apply_every(2), SGD)), 100),
  # This sums updates, and the optimizer has seen each gradient by itself.
  'of_updates': (wrap(optax.chain(optax.sgd(0.1), optax.apply_every(2))), 1),
  'own_if_finite': (
    wrap(optax.apply_if_finite(own_optimizers.accumulating(SGD, 2, 'cond'), 3)),
    50,
  ),
  'member': (
    optimizers.MultiOptimizer([('w', wrap(optax.MultiSteps(SGD, 2)))]),
    50,
  ),
  'low_precision': (
    optimizers.low_precision(wrap(optax.MultiSteps(SGD, 2)), slots='int8'),
    50,
  ),
  **{
    style: (wrap(own_optimizers.accumulating(SGD, 2, style)), 50)
    for style in own_optimizers.STYLES
  },
}


class StatisticsTest(support.TestCase):
  def statistics(self, optimizer, weights, step=extras.apply_gradient):
    tree = {'w': weights}
    made = {'statistics': extras.Statistics.create(tree)}
    state = create(optimizer, {'params': tree}, extras=made)
    for gradient in (99.0, 1.0):
      state = step(state, {'w': weights + gradient})
    self.assertEqual(state.extras['statistics'].count, 1)
    return state.extras['statistics'].values['w']

  @parameterized.parameters(*ACCUMULATING)
  def test_statistics_describe_the_applied_gradient(self, name):
    optimizer, expected = ACCUMULATING[name]
    step = jax.jit(extras.apply_gradient)
    values = self.statistics(optimizer, jnp.zeros(4), step)
    np.testing.assert_allclose(values['grad_mean'], expected, rtol=1e-6)
    np.testing.assert_allclose(values['grad_norm'], 2 * expected, rtol=1e-6)

  @parameterized.parameters('Explicit', 'Auto')
  def test_accumulated_gradient_is_found_in_a_sharded_state(self, kind):
    types = (getattr(jax.sharding.AxisType, kind),)
    with jax.set_mesh(jax.make_mesh((4,), ('x',), axis_types=types)):
      weights = jax.device_put(jnp.zeros(4), jax.sharding.PartitionSpec('x'))
      step = jax.jit(extras.apply_gradient)
      values = self.statistics(ACCUMULATING['clipped'][0], weights, step)
    np.testing.assert_allclose(values['grad_mean'], 5, rtol=1e-6)

  def test_master_weights_are_not_taken_for_an_accumulator(self):
    # Without a learning rate, they too are a plain sum of gradients.
    tx = optax.MultiSteps(optax.identity(), 2)
    optimizer = optimizers.low_precision(wrap(tx), master_weights=True)
    values = self.statistics(optimizer, jnp.full(4, 8, jnp.bfloat16))
    np.testing.assert_allclose(values['grad_mean'], 58, rtol=1e-5)

  def test_own_accumulation_counts_only_updates_that_change_a_parameter(self):
    tree = {'w': jnp.zeros(4)}
    optimizer = wrap(own_optimizers.accumulating(SGD, 2, 'where'))
    made = {'statistics': extras.Statistics.create(tree)}
    state = create(optimizer, {'params': tree}, extras=made)
    step, counts = jax.jit(extras.apply_gradient), []
    for gradient in (1.0, -1.0, 1.0, 1.0):
      state = step(state, {'w': tree['w'] + gradient})
      counts.append(state.extras['statistics'].count)
    self.assertEqual(counts, [0, 0, 0, 1])

  @parameterized.product(
    other=[
      (optax.set_to_zero(), 4),  # It updates at every step, by zero.
      (optax.chain(optax.MultiSteps(SGD, 2), optax.ema(0.5)), 2),
    ],
    outer=[lambda x: x, optimizers.low_precision],
  )
  def test_each_member_is_judged_alone_beside_own_accumulation(
    self, other, outer
  ):
    tx, updates = other
    own = own_optimizers.accumulating(SGD, 2, 'where')
    members = optimizers.MultiOptimizer([('w', wrap(own)), ('b', wrap(tx))])
    made = {'statistics': extras.Statistics.create(params())}
    state = create(outer(members), {'params': params()}, extras=made)
    step = jax.jit(extras.apply_gradient)
    for _ in range(4):
      state = step(state, params())
    self.assertEqual(state.extras['statistics'].count, updates)

  def test_accumulated_gradient_is_found_outside_jit(self):
    values = self.statistics(ACCUMULATING['sum'][0], jnp.zeros(4))
    np.testing.assert_allclose(values['grad_mean'], 100, rtol=1e-6)
