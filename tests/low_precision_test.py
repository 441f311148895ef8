"""`optimizers.low_precision`: its rounding, its slots and their placement."""

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import support
from tests import versions
import trainstate
from trainstate import adafactor
from trainstate import memory
from trainstate import optimizers
from trainstate import testing
from trainstate.optimizers import _rounding

P = jax.sharding.PartitionSpec
SPECS = {
  'kernel': ((64, 128), ('embed', 'mlp')),
  'square': ((64, 64), ('embed', 'heads')),
}
COUNT = 1 << 16


def make_state(optimizer, specs=SPECS, dtype=jnp.bfloat16, **options):
  variables = support.variables(specs)
  variables['params'] = optax.tree.cast(variables['params'], dtype)
  optimizer = optimizers.low_precision(optimizer, **options)
  return trainstate.TrainState.create(optimizer, variables)


def slots_of(state):
  leaves = support.flat(state.state_dict()['state']['param_states'])
  return {path: x for path, x in leaves.items() if x is not None}


def dtypes(state):
  return {path: str(x.dtype) for path, x in slots_of(state).items()}


class RoundingTest(support.TestCase):
  def assertUnbiased(self, samples, expected):
    """Asserts that each row has two values, and a mean near `expected`."""
    samples = np.asarray(samples, np.float64)
    low, high = samples.min(1), samples.max(1)
    self.assertEqual({len(np.unique(row)) for row in samples}, {2})
    sigma = np.sqrt((high - expected) * (expected - low) / samples.shape[1])
    np.testing.assert_array_less(abs(samples.mean(1) - expected), 5 * sigma)

  @parameterized.parameters('bfloat16', 'float16')
  def test_rounding_to_floats_is_unbiased(self, dtype):
    values = np.float32([1.0001, -1.0001, 0.99995, 3.14159, -777.7, 1.3e-6])
    x = np.tile(values[:, None], COUNT)
    bits = _rounding.noise(7, 'w', x.shape)
    self.assertUnbiased(_rounding.to_float(x, dtype, bits), values)

  def test_one_element_is_unbiased_over_steps(self):
    value = np.float32(1.001)

    def at(step):
      bits = _rounding.noise(step, 'w', (4,))
      return _rounding.to_float(jnp.full(4, value), 'bfloat16', bits)

    self.assertUnbiased(jax.vmap(at)(jnp.arange(COUNT)).T, value)

  def test_rounding_to_int8_is_unbiased(self):
    values = np.float32([0.9, -0.5, 1e-2, -1e-4, 1e-7])
    x = np.tile(values[:, None], COUNT)
    x[:, 0] = 2
    low = _rounding.to_int8(x, _rounding.noise(7, 'w', x.shape))
    full = _rounding.from_int8(low.int8_codes, low.int8_scales)
    self.assertUnbiased(full[:, 1:], values)

  def test_noise_is_uncorrelated(self):
    def noise(step, path):
      return np.ravel(_rounding.noise(step, path, (256, 256)))

    base = noise(0, 'a')
    others = [
      noise(1, 'a'),
      noise(0, 'b'),
      np.roll(base, 1),
      np.roll(base, 256),
    ]
    for mask in (0xFFFF, 0xFFFFFFFF):
      table = np.corrcoef([x & mask for x in (base, *others)])
      np.testing.assert_array_less(abs(table[0, 1:]), 5 / COUNT**0.5)

  @parameterized.parameters('bfloat16', 'float16')
  def test_representable_values_are_not_changed(self, dtype):
    info = jnp.finfo(dtype)
    x = np.array(
      [0, 1, -2.5, info.max, info.tiny, np.inf, -np.inf, np.nan], dtype
    )
    for bits in (0, 2**32 - 1):
      noise = np.full(x.shape, bits, np.uint32)
      rounded = _rounding.to_float(x.astype(np.float32), dtype, noise)
      np.testing.assert_array_equal(np.float32(rounded), np.float32(x))

  def test_int8_keeps_zeros_signs_and_non_finite_values(self):
    x = np.zeros((4, 32), np.float32)
    x[1, :3], x[2, 0], x[3, 0] = [1e3, 1e-30, -1e-30], np.nan, np.inf
    low = _rounding.to_int8(x, _rounding.noise(0, 'w', x.shape))
    full = _rounding.from_int8(low.int8_codes, low.int8_scales)
    np.testing.assert_array_equal(np.sign(full[:2]), np.sign(x[:2]))
    self.assertFalse(np.isfinite(full[2:, 0]).any())


class SlotsTest(support.TestCase):
  def test_only_large_float_slots_are_stored_in_low_precision(self):
    small = {'0/count': 'int32', '0/mu/square': 'float32'}
    for slots, kernel in {
      None: {'0/mu/kernel': 'float32'},
      'bfloat16': {'0/mu/kernel': 'bfloat16'},
      'int8': {
        '0/mu/kernel/int8_codes': 'int8',
        '0/mu/kernel/int8_scales': 'float32',
      },
    }.items():
      state = jax.eval_shape(
        lambda slots=slots: make_state(optimizers.lion(0.1), slots=slots)
      )
      self.assertEqual(dtypes(state), small | kernel)
      self.assertEqual(jax.eval_shape(support.stepped, state), state)

  @parameterized.parameters(
    ('bfloat16', False, 'bfloat16'),
    ('bfloat16', True, 'float32'),
    ('float32', False, 'float32'),
  )
  def test_weight_copies_keep_the_precision_of_the_weights(
    self, dtype, master, z
  ):
    tx = optax.contrib.schedule_free_adamw(0.1)
    optimizer = optimizers.OptaxWrapper(tx._replace(init=jax.jit(tx.init)))
    found = dtypes(
      jax.eval_shape(
        lambda: make_state(
          optimizer, dtype=dtype, slots='int8', master_weights=master
        )
      )
    )
    self.assertEqual(found['z/kernel'], z)
    self.assertIn('int8', found.values())

  def test_an_optimizer_gets_its_slots_in_its_own_dtypes(self):
    tx = optax.MultiSteps(optax.adam(0.1, mu_dtype=jnp.bfloat16), 2)
    state = jax.eval_shape(
      lambda: make_state(optimizers.OptaxWrapper(tx), slots='int8')
    )
    self.assertEqual(jax.eval_shape(support.stepped, state), state)

  def test_master_weights_train_as_float32_does(self):
    low = make_state(optimizers.adamw(1e-4), master_weights=True)
    grads = optax.tree.cast(low.params, jnp.float32)
    full = trainstate.TrainState.create(
      optimizers.adamw(1e-4), {'params': grads}
    )
    step = jax.jit(lambda state: state.apply_gradient(grads))
    for _ in range(3):
      low, full = step(low), step(full)
    master = slots_of(low)['master_weights/kernel']
    np.testing.assert_allclose(master, full.params['kernel'], atol=1e-6)
    np.testing.assert_array_equal(
      low.params['kernel'], master.astype('bfloat16')
    )

  def test_replace_params_overrides_the_master_weights(self):
    state = make_state(optimizers.sgd(0.5), master_weights=True)
    ones = optax.tree.ones_like(state.params)
    state = state.replace_params(ones).apply_gradient(ones)
    np.testing.assert_allclose(
      np.float32(state.params['kernel']), 0.5, atol=4e-3
    )

  def test_frozen_parameters_are_unchanged_and_have_no_master(self):
    multi = optimizers.MultiOptimizer([('square', optimizers.sgd(0.1))])
    state = make_state(multi, master_weights=True)
    self.assertEqual(dtypes(state), {'master_weights/square': 'float32'})
    new = state.apply_gradient(state.params)
    self.assertIs(new.params['kernel'], state.params['kernel'])

  def test_a_member_steps_as_it_does_alone(self):
    inner = adafactor.Adafactor(beta1=0.9)
    alone = make_state(inner, slots='int8')
    member = optimizers.low_precision(inner, slots='int8')
    multi = optimizers.MultiOptimizer([('kernel', member)]).create(alone.params)
    step = jax.jit(lambda x: x.apply_gradient(alone.params, learning_rate=0.1))
    np.testing.assert_array_equal(
      step(multi).target['kernel'], step(alone).params['kernel']
    )

  def test_optimizers_are_equal_only_if_their_arguments_are(self):
    def make(rate=0.1, slots='int8'):
      return optimizers.low_precision(optimizers.adam(rate), slots=slots)

    self.assertEqual(make(), make())
    self.assertNotEqual(make(), make(rate=0.2))
    self.assertNotEqual(make(), make(slots=None))

  def test_invalid_arguments_raise(self):
    adam, wrap = optimizers.adam(0.1), optimizers.low_precision
    with self.assertSays('OptaxWrapper', error=TypeError):
      wrap(optax.adam(0.1))
    with self.assertSays("`slots` is 'int4'"):
      wrap(adam, slots='int4')
    with self.assertSays("`master_weights` is 'no'"):
      wrap(adam, master_weights='no')
    with self.assertSays('already'):
      wrap(optimizers.MultiOptimizer([('.*', wrap(adam))]))


class PlacementTest(support.TestCase):
  def test_every_mesh_rounds_alike_with_zero_1_and_donation(self):
    def make():
      return make_state(optimizers.sgd(1e-3, momentum=0.5), slots='int8')

    def step(state):
      return state.apply_gradient(state.params)

    partitioner = support.partitioner(2, 4, shard_optimizer_state=True)
    single, sharded = make(), partitioner.init(make)
    axes = partitioner.get_mesh_axes(sharded)
    for _ in range(2):
      old = sharded
      single = jax.jit(step)(single)
      sharded = partitioner.partition(step, (axes,), axes, donate_argnums=0)(
        old
      )
    testing.assert_states_equal(sharded, single)
    self.assertTrue(all(x.is_deleted() for x in jax.tree.leaves(old)))
    specs = slots_of(axes)
    self.assertEqual(specs['0/trace/kernel/int8_codes'], P('data', 'model'))
    self.assertEqual(specs['0/trace/kernel/int8_scales'], P('data', None))

  def test_scales_lack_the_axis_of_their_rows(self):
    specs = {
      'stack': ((4, 64, 32), ('layers', 'mlp', 'embed')),
      'thin': ((1024, 8), ('mlp', 'embed')),
    }
    state = jax.eval_shape(
      lambda: make_state(
        optimizers.lion(0.1), specs, slots='int8', master_weights=True
      )
    )
    self.assertEqual(
      slots_of(state.as_logical_axes()),
      {
        '0/mu/stack/int8_codes': P('layers', 'mlp', 'embed'),
        '0/mu/stack/int8_scales': P('layers', 'mlp', None),
        '0/mu/thin/int8_codes': P('mlp', 'embed'),
        '0/mu/thin/int8_scales': P(None, 'embed'),
        'master_weights/stack': P('layers', 'mlp', 'embed'),
        'master_weights/thin': P('mlp', 'embed'),
      },
    )

  def test_int8_step_works_inside_shard_map(self):
    optimizer = optimizers.low_precision(optimizers.adam(0.1), slots='int8')

    def step(w):
      return optimizer.create({'w': w}).apply_gradient({'w': w}).target['w']

    mesh = support.partitioner(2, 1).mesh
    mapped = jax.shard_map(
      step, mesh=mesh, in_specs=P('data'), out_specs=P('data')
    )
    result = jax.jit(mapped)(np.ones((128, 128), jnp.bfloat16))
    self.assertAlmostEqual(np.float32(result).mean(), 0.9, places=3)

  def test_int8_slots_and_master_weights_can_be_offloaded(self):
    versions.needs_jax((0, 10), 'cannot offload on several CPU devices')
    partitioner = support.partitioner(2, 4, offload_optimizer_state=True)
    state = partitioner.abstract_init(
      lambda: make_state(
        optimizers.adam(0.1), slots='int8', master_weights=True
      )
    )
    axes = partitioner.get_mesh_axes(state)
    step = partitioner.partition(support.stepped, (axes,), axes)
    self.assertIn('pinned_host', step.lower(state).as_text())
    kinds = {
      x.sharding.memory_kind for x in jax.tree.leaves(state.param_states)
    }
    self.assertEqual(kinds, {'pinned_host'})

  def test_no_float32_copy_of_int8_slots_is_allocated(self):
    versions.needs_jax((0, 10), 'does not fuse reductions on a CPU')
    optimizer = optimizers.low_precision(optimizers.adamw(0.1), slots='int8')
    params = {'w': jax.ShapeDtypeStruct((8192, 4096), jnp.bfloat16)}
    create = jax.jit(optimizer.create)
    step = jax.jit(optimizers.Optimizer.apply_gradient, donate_argnums=0)
    for lowered in (
      create.lower(params),
      step.lower(create.eval_shape(params), params),
    ):
      temporaries = lowered.compile().memory_analysis().temp_size_in_bytes
      self.assertLess(temporaries, params['w'].size / 10)

  def test_memory_plan_counts_four_bytes_and_the_scales(self):
    specs = {'kernel': SPECS['kernel']}
    state = jax.eval_shape(
      lambda: make_state(optimizers.adamw(0.1), specs, slots='int8')
    )
    layout = memory.plan(state, 1)[0]
    self.assertEqual(
      layout.params + layout.slots, 4 * 64 * 128 + 2 * 4 * 64 + 4
    )
