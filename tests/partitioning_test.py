"""Tests the partitioner on Linen and NNX models, and the memory planner."""

from absl.testing import parameterized
from flax import linen as nn
from flax import nnx
from flax.linen import partitioning as flax_partitioning
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import support
import trainstate
from trainstate import adafactor
from trainstate import extras
from trainstate import memory
from trainstate import optimizers
from trainstate import partitioning
from trainstate import testing

P = jax.sharding.PartitionSpec
X = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)


class Scanned(nn.Module):
  @nn.compact
  def __call__(self, x):
    return nn.scan(
      lambda layer, x, _: (x + layer(x), None),
      variable_axes={'params': 0},
      split_rngs={'params': True},
      length=3,
      metadata_params={nn.PARTITION_NAME: 'layers'},
    )(support.Mlp(boxes=True, name='layers'), x, None)[0]


class Normed(nn.Module):
  @nn.compact
  def __call__(self, x):
    return nn.BatchNorm(use_running_average=False)(
      nn.Dense(8, use_bias=False)(x)
    )


class ModelsTest(support.TestCase):
  def train(self, make_state, step):
    """Compares three sharded steps with plain ones, and returns the state."""
    partitioner = partitioning.PjitPartitioner(
      num_partitions=4, strict_axes=True
    )
    state = partitioner.init(make_state)
    plain = jax.device_put(jax.tree.map(jnp.copy, state), jax.devices()[0])
    axes = partitioner.get_mesh_axes(state)
    sharded = partitioner.partition(
      step, (axes, partitioner.data_partition_spec), axes, donate_argnums=0
    )
    for _ in range(3):
      state = sharded(state, partitioner.make_global_batch(X))
      plain = jax.jit(step)(plain, X)
    testing.assert_states_equal(state, plain, atol=1e-5, rtol=1e-4)
    testing.assert_round_trips(state)
    return state

  @parameterized.parameters(
    (support.Mlp(), 'wi', P(None, 'model')),
    (support.Mlp(boxes=True), 'wo', P('model', None)),
    (Scanned(), 'layers/wi', P(None, None, 'model')),
    (Normed(), 'Dense_0/kernel', P()),
  )
  def test_sharded_linen_model_trains_as_on_one_device(self, model, path, spec):
    def step(state, x):
      def loss(params):
        y, new = model.apply(state.variables(params), x, mutable='batch_stats')
        return jnp.mean((y - 1) ** 2), new

      grads, mutables = jax.grad(loss, has_aux=True)(state.params)
      return state.apply_gradient(grads, 0.01, mutables)

    optimizer = optimizers.sgd(momentum=0.9)
    state = self.train(
      lambda: trainstate.TrainState.create(
        optimizer, model.init(jax.random.key(0), X)
      ),
      step,
    )
    self.assertEqual(support.flat(state.params)[path].sharding.spec, spec)
    if isinstance(model, Normed):
      self.assertTrue(
        state.flax_mutables['batch_stats']['BatchNorm_0']['mean'].any()
      )

  def test_sharded_nnx_model_trains_as_on_one_device(self):
    def build():
      rngs = nnx.Rngs(0)
      init = nnx.with_partitioning(
        nnx.initializers.lecun_normal(), ('embed', 'mlp')
      )
      return nnx.Sequential(
        nnx.Linear(8, 16, kernel_init=init, use_bias=False, rngs=rngs),
        nnx.BatchNorm(16, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
      )

    with nnx.use_eager_sharding(False):
      graph, like = nnx.split(nnx.eval_shape(build))

    def step(state, x):
      model = nnx.merge(graph, state.to_nnx(like))
      grads = nnx.grad(lambda model: jnp.mean((model(x) - 1) ** 2))(model)
      return state.apply_gradient(grads, 0.01, nnx.state(model))

    optimizer = optimizers.sgd(momentum=0.9)
    state = self.train(
      lambda: trainstate.TrainState.create(optimizer, nnx.state(build())), step
    )
    model = nnx.merge(graph, state.to_nnx(like))
    self.assertEqual(
      model.layers[0].kernel[...].sharding.spec, P(None, 'model')
    )
    self.assertTrue(model.layers[1].mean[...].any())
    self.assertEqual(model.layers[2].rngs.count[...], 3)


class PartitionTest(support.TestCase):
  @parameterized.parameters(
    (nn.with_logical_constraint, ('batch', 'mlp')),
    (flax_partitioning.with_sharding_constraint, ('batch', 'mlp')),
    (partitioning.with_sharding_constraint, P('data', 'model')),
  )
  def test_constraints_reach_the_compiled_program(self, constrain, axes):
    partitioner = support.partitioner(2, 4)
    fn = partitioner.partition(lambda x: constrain(x * 2, axes), (P(),), None)
    compiled = partitioner.compile(fn, X)
    self.assertEqual(compiled.output_shardings.shard_shape(X.shape), (4, 2))
    self.assertFalse(partitioning.global_mesh_defined())
    self.assertIs(partitioning.with_sharding_constraint(X, P('data')), X)

  def test_states_from_separate_inits_fit_one_partitioned_step(self):
    partitioner, traces = support.partitioner(2, 4), []

    def make_state():
      traces.append(1)
      return support.make_state(optimizers.OptaxWrapper(optax.adam(0.1)))

    first = partitioner.init(make_state)
    self.assertLen(traces, 1)
    axes = partitioner.get_mesh_axes(partitioner.abstract_init(make_state))
    step = partitioner.partition(support.stepped, (axes,), axes)
    testing.assert_states_equal(step(first), step(partitioner.init(make_state)))

  def test_abstract_init_has_the_shapes_and_shardings_of_init(self):
    partitioner = support.partitioner(2, 4, shard_optimizer_state=True)
    real, abstract = (
      f(support.make_state)
      for f in (partitioner.init, partitioner.abstract_init)
    )
    for x, y in zip(
      jax.tree.leaves(real), jax.tree.leaves(abstract), strict=True
    ):
      self.assertIsInstance(y, jax.ShapeDtypeStruct)
      self.assertEqual(
        (x.shape, x.dtype, x.sharding), (y.shape, y.dtype, y.sharding)
      )

  def test_partition_supports_static_and_donated_arguments(self):
    partitioner = support.partitioner(2, 4)
    state = support.make_state()
    axes = partitioner.get_mesh_axes(state)
    state = partitioner.move_params_to_devices(state, axes)
    fn = partitioner.partition(
      lambda n, s: s.replace_step(s.step + len(n)),
      (axes,),
      axes,
      static_argnums=0,
      donate_argnums=1,
    )
    self.assertEqual(fn('abc', fn('a', state)).step, 4)
    self.assertTrue(state.params['mlp']['kernel'].is_deleted())

  @parameterized.product(zero=(False, True), offload=(False, True))
  def test_zero_and_offload_move_slots_and_keep_results(self, zero, offload):
    if offload and jax.__version_info__ < (0, 10):
      with self.assertSays('needs JAX 0.10', 'offload_optimizer_state'):
        support.partitioner(4, 2, offload_optimizer_state=True)
      return

    def run(**options):
      partitioner = support.partitioner(4, 2, **options)
      state = partitioner.init(support.make_state)
      axes = partitioner.get_mesh_axes(state)
      step = partitioner.partition(
        support.stepped, (axes,), axes, donate_argnums=0
      )
      return step(step(state))

    plain, state = (
      run(),
      run(shard_optimizer_state=zero, offload_optimizer_state=offload),
    )
    testing.assert_states_equal(state, plain, atol=1e-6)
    self.assertEqual(
      *(jax.tree.map(lambda x: x.sharding, s.params) for s in (state, plain))
    )
    mu, plain_mu = state.param_states[0].mu, plain.param_states[0].mu
    self.assertEqual(
      support.device_bytes(mu) * (4 if zero else 1),
      support.device_bytes(plain_mu),
    )
    self.assertEqual(
      mu['mlp']['bias'].sharding.memory_kind == 'pinned_host', offload
    )
    testing.assert_round_trips(state)

  def test_t5x_type_names_are_defined(self):
    fn = support.partitioner(2, 4).partition(jnp.sin, None, None)
    self.assertIsInstance(fn, partitioning.PjittedFnWithContext)
    names = ['HardwareMesh', 'LogicalAxisRules', 'PartitionedCallable']
    self.assertContainsSubset(names, vars(partitioning))


class ErrorsTest(support.TestCase):
  def axes(self, shape, names, **options):
    state = support.make_state(specs={'mlp/w': (shape, names)})
    return support.partitioner(2, 4, **options).get_mesh_axes(state)

  def test_raises_if_the_mesh_does_not_divide_an_axis(self):
    with self.assertSays("'mlp' of `target/mlp/w` has size 6", 'Pad it to 8'):
      self.axes((6,), ('mlp',))

  def test_raises_if_the_names_do_not_match_the_rank(self):
    with self.assertSays('`target/mlp/w` has shape (4, 4)', "('mlp',)"):
      self.axes((4, 4), ('mlp',))

  def test_misspelt_axis_warns_or_raises_if_strict(self):
    with self.assertWarnsRegex(
      UserWarning, "'vocabb' of `target/mlp/w`.*'vocab'"
    ):
      self.assertEqual(self.axes((4,), ('vocabb',)).params['mlp']['w'], P(None))
    with self.assertSays("'vocabb' of `target/mlp/w`"):
      self.axes((4,), ('vocabb',), strict_axes=True)

  def test_raises_if_the_mesh_does_not_divide_the_batch(self):
    with self.assertSays('Batch size (3) must be divisible'):
      support.partitioner(2, 4).make_global_batch(X[:3])


class MemoryPlanTest(support.TestCase):
  @parameterized.parameters(optimizers.adamw, adafactor.Adafactor)
  def test_planned_sizes_equal_the_real_shard_sizes(self, optimizer):
    def make_state():
      state = support.make_state(optimizer(0.1))
      return state.replace_extras(
        ema=extras.Ema.create(state.params), rng=jax.random.key(0)
      )

    state = make_state()
    layouts = memory.plan(support.abstract(state), 8)
    self.assertLen(layouts, 16)
    for layout in layouts:
      partitioner = support.partitioner(
        layout.data,
        layout.model,
        logical_axis_rules=partitioning.standard_logical_axis_rules(
          1, layout.parameter_partitioning_dims
        ),
        shard_optimizer_state=layout.shard_optimizer_state,
      )
      real = jax.device_put(state, partitioner.get_shardings(state))
      parts = (
        real.params,
        real.param_states,
        real.params,
        (real.extras, real.step),
      )
      self.assertEqual(
        [layout.params, layout.slots, layout.gradients, layout.extras],
        [support.device_bytes(part) for part in parts],
      )

  def test_plan_reports_impossible_layouts_and_replicated_leaves(self):
    params = {'big': jax.ShapeDtypeStruct((6, 1 << 20), jnp.float32)}
    axes = support.axes_collection({'big': ('heads', 'kv')})
    layouts = memory.plan(
      trainstate.TrainState.create(
        None, {'params': params, 'params_axes': axes}
      ),
      4,
    )
    whole, halved, impossible = layouts[::4]
    self.assertEqual(
      (whole.replicated, halved.replicated), ({'params/big': 24 << 20}, {})
    )
    self.assertEqual([x.fits(0.02) for x in layouts[::4]], [False, True, False])
    self.assertIn('size 6', impossible.problem)

  @parameterized.parameters(False, True)
  def test_plan_for_a_custom_mesh_equals_the_real_sizes(self, zero):
    sizes = {'fsdp': 2, 'tensor': 4}
    rules = [
      ('batch', 'fsdp'),
      ('embed', None),
      ('vocab', 'tensor'),
      ('mlp', 'tensor'),
    ]
    abstract = jax.eval_shape(support.make_state)
    layout = memory.plan(abstract, mesh=sizes, additional_rules=rules)[zero]
    self.assertEqual(
      (layout.data, layout.model, layout.shard_optimizer_state), (2, 4, zero)
    )
    mesh = jax.make_mesh((2, 4), tuple(sizes))
    real, described = (
      getattr(
        partitioning.PjitPartitioner(
          mesh=each, logical_axis_rules=rules, shard_optimizer_state=zero
        ),
        method,
      )(support.make_state)
      for each, method in [
        (mesh, 'init'),
        (mesh.abstract_mesh, 'abstract_init'),
      ]
    )
    expected = {
      'params': support.device_bytes(real.params),
      'slots': support.device_bytes(real.param_states),
      'mutables': 0,
      'extras': 4,
    }
    self.assertEqual(memory.per_device(real), expected)
    self.assertEqual(memory.per_device(described), expected)
    self.assertEqual(
      (layout.params, layout.slots), (expected['params'], expected['slots'])
    )
    self.assertEqual(memory.per_device(real.for_inference())['slots'], 0)

  def test_frozen_parameters_have_no_gradients(self):
    state = trainstate.TrainState.create(
      optimizers.sgd(0.1), support.variables(support.SPECS), wrt='mlp/bias'
    )
    self.assertEqual(memory.plan(state, 1)[0].gradients, 24 * 4)

  def test_plan_and_per_device_raise_for_invalid_arguments(self):
    state = support.make_state()
    for options in (
      {},
      {'mesh': {}},
      {'mesh': {'a': 0}},
      {'mesh': (2, 4)},
      {'mesh': {'a': 2}, 'devices': 4},
    ):
      with self.assertSays('mesh'):
        memory.plan(state, **options)
    with self.assertSays('Expected a state', error=TypeError):
      memory.per_device(state.params)
