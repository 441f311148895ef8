"""A sharding that a user asks for is honoured, or refused by name."""

import functools
import gc

from absl.testing import parameterized
from flax import linen as nn
from flax import nnx
from flax import struct
from flax.training import train_state as flax_state
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import support
from tests import versions
from trainstate import TrainState
from trainstate import adafactor
from trainstate import checkpoints
from trainstate import memory
from trainstate import optimizers
from trainstate import partitioning
from trainstate import testing

P = jax.sharding.PartitionSpec
AXES = ('fsdp', 'tensor')
RULES = (('embed', 'fsdp'), ('mlp', 'tensor'))
NAMES = ('embed', 'mlp')


def mesh_of(*types, shape=(2, 4), names=AXES):
  types = [getattr(jax.sharding.AxisType, x) for x in types]
  return jax.make_mesh(shape, names, (types[0], types[-1]))


def ones():
  return jnp.ones((8, 8))


def shard_shape(x):
  return x.sharding.shard_shape(x.shape)


class Holder(nnx.Module):
  def __init__(self, value=None, **metadata):
    if 'out_sharding' in metadata:
      metadata |= versions.nnx_axes(metadata.pop('out_sharding'))
    self.w = nnx.Param(ones() if value is None else value, **metadata)


def create(model):
  model = model if isinstance(model, nnx.Module) else {'params': {'w': model}}
  return TrainState.create(optimizers.adam(0.1), model)


def with_optimizer(model):
  return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


def under_rules(make):
  with nnx.logical_axis_rules(RULES):
    return make()


def named(mesh):
  return jax.NamedSharding(mesh, P(*AXES))


# Each makes a tree whose 8 by 8 arrays should all be sharded over both axes.
WAYS = {
  'nnx_mesh_names': lambda _: create(Holder(out_sharding=AXES)),
  'nnx_spec': lambda _: create(Holder(out_sharding=P(*AXES))),
  'nnx_sharding': lambda mesh: create(Holder(out_sharding=named(mesh))),
  'nnx_own_rules': lambda _: create(
    Holder(out_sharding=NAMES, sharding_rules=RULES)
  ),
  'nnx_context': lambda _: under_rules(
    lambda: create(Holder(out_sharding=NAMES))
  ),
  'nnx_context_left': lambda _: create(
    under_rules(lambda: Holder(out_sharding=NAMES))
  ),
  'nnx_not_eager': lambda _: create(
    Holder(out_sharding=AXES, eager_sharding=False)
  ),
  'nnx_optimizer': lambda _: with_optimizer(Holder(out_sharding=AXES)),
  'nnx_optimizer_context': lambda _: under_rules(
    lambda: with_optimizer(Holder(out_sharding=NAMES))
  ),
  'nnx_module_in_extras': lambda _: create(
    Holder(out_sharding=AXES)
  ).replace_extras(
    teacher=nnx.List([nnx.Cache(ones(), **versions.nnx_axes(AXES))])
  ),
  'linen_mesh_names': lambda _: create(nn.Partitioned(ones(), AXES)),
  'linen_own_rules': lambda _: create(
    nn.LogicallyPartitioned(ones(), NAMES, rules=RULES)
  ),
  'linen_context': lambda _: under_rules(
    lambda: create(nn.LogicallyPartitioned(ones(), NAMES))
  ),
  'device_put': lambda mesh: create(jax.device_put(ones(), named(mesh))),
  'device_put_then_scale': lambda mesh: create(
    jax.device_put(ones(), named(mesh)).T.T * 2
  ),
  'jit_out_shardings': lambda mesh: create(
    jax.jit(ones, out_shardings=named(mesh))()
  ),
  'constraint': lambda _: create(
    partitioning.with_sharding_constraint(ones(), P(*AXES))
  ),
  'plain_tree': lambda mesh: {'w': jax.device_put(ones(), named(mesh))},
}


class Checks(support.TestCase):
  def assertSharded(self, tree, shape=(4, 2)):
    matrices = [x for x in jax.tree.leaves(tree) if x.shape == (8, 8)]
    self.assertEqual({shard_shape(x) for x in matrices}, {shape})

  def start_and_resume(self, make, partitioner=None):
    """Returns the state of a resumed run, after comparing it with the start."""

    def run():
      return checkpoints.restore_or_init(
        self.tmp, make, partitioner=partitioner
      )

    fresh = run().state
    checkpoints.save(self.tmp, fresh)
    resumed = run()
    self.assertTrue(resumed.restored)
    testing.assert_states_equal(resumed.state, fresh)
    for x, y in zip(jax.tree.leaves(fresh), jax.tree.leaves(resumed.state)):
      self.assertTrue(x.sharding.is_equivalent_to(y.sharding, x.ndim))
      self.assertEqual(x.committed, y.committed)
    return resumed.state


class WaysTest(Checks):
  # Flax takes a variable's own mesh only if there is no current mesh.
  @parameterized.product(
    way=[way for way in WAYS if way != 'nnx_sharding'],
    types=('Auto', 'Explicit'),
  )
  @pytest.mark.slow
  def test_state_starts_and_resumes_sharded_under_set_mesh(self, way, types):
    mesh = mesh_of(types)
    with jax.set_mesh(mesh), self.assertNoWarnings():
      self.assertSharded(self.start_and_resume(lambda: WAYS[way](mesh)))

  @parameterized.product(way=list(WAYS), types=('Auto', 'Explicit'))
  def test_partitioner_keeps_the_requested_sharding(self, way, types):
    mesh = mesh_of(types)
    partitioner = partitioning.PjitPartitioner(mesh=mesh, explicit=True)
    with self.assertNoWarnings():
      tree = partitioner.init(lambda: WAYS[way](mesh))
      self.assertSharded(tree)
      later = partitioner.get_shardings(tree)
    for x, sharding in zip(jax.tree.leaves(tree), jax.tree.leaves(later)):
      self.assertTrue(x.sharding.is_equivalent_to(sharding, x.ndim))

  @parameterized.product(
    way=('device_put', 'jit_out_shardings', 'nnx_sharding', 'plain_tree'),
    types=('Auto', 'Explicit'),
  )
  def test_own_sharding_is_kept_without_a_current_mesh(self, way, types):
    mesh = mesh_of(types)
    self.assertSharded(self.start_and_resume(lambda: WAYS[way](mesh)))

  @parameterized.product(
    way=(
      'nnx_mesh_names',
      'nnx_own_rules',
      'nnx_optimizer',
      'linen_mesh_names',
    ),
    types=('Auto', 'Explicit'),
  )
  def test_abstract_target_restores_onto_the_current_mesh(self, way, types):
    mesh = mesh_of(types)
    with jax.set_mesh(mesh):
      checkpoints.save(self.tmp, WAYS[way](mesh))
      target = jax.eval_shape(lambda: WAYS[way](mesh))
      self.assertSharded(checkpoints.restore(self.tmp, target).state)

  @parameterized.parameters('Auto', 'Explicit')
  def test_state_of_an_abstract_module_restores_sharded(self, types):
    def make():
      return Holder(out_sharding=AXES)

    with jax.set_mesh(mesh_of(types)):
      checkpoints.save(self.tmp, create(make()))
      target = create(nnx.eval_shape(make))
      self.assertSharded(checkpoints.restore(self.tmp, target).state)

  def test_abstract_target_raises_without_a_mesh_of_its_shape(self):
    checkpoints.save(self.tmp, {'w': ones()})
    sharding = named(mesh_of('Auto').abstract_mesh)
    target = {'w': jax.ShapeDtypeStruct((8, 8), 'float32', sharding=sharding)}
    error = checkpoints.CheckpointError
    with self.assertSays('current mesh is not set', error=error):
      checkpoints.restore(self.tmp, target)
    with (
      jax.set_mesh(mesh_of('Auto', shape=(4, 2))),
      self.assertSays("mesh is {'fsdp': 4, 'tensor': 2}", error=error),
    ):
      checkpoints.restore(self.tmp, target)

  def test_state_made_from_a_sharded_array_stays_sharded(self):
    w = jax.device_put(ones(), named(mesh_of('Auto')))
    self.assertSharded(self.start_and_resume(lambda: create(w + 1)))

  def test_host_memory_is_kept_or_the_partitioner_warns(self):
    mesh = mesh_of('Explicit')
    host = named(mesh).with_memory_kind('pinned_host')

    def make():
      return {'w': jax.device_put(ones(), host)}

    with jax.set_mesh(mesh):
      self.assertEqual(self.start_and_resume(make)['w'].sharding, host)
    versions.needs_jax((0, 10), 'cannot compile this move out of host memory')
    with self.assertWarnsRegex(UserWarning, 'does not keep .* `w`'):
      partitioning.PjitPartitioner(mesh=mesh, explicit=True).init(make)

  @parameterized.parameters('Auto', 'Explicit')
  def test_leaves_that_are_not_stored_start_sharded(self, types):
    with jax.set_mesh(mesh_of(types)):
      checkpoints.save(self.tmp, create(Holder(ones() * 3)))
      state = checkpoints.restore_or_init(
        self.tmp, lambda: create(Holder(out_sharding=AXES)), params_only=True
      ).state
    self.assertSharded(state)
    self.assertEqual(np.asarray(state.params['w'])[0, 0], 3)

  @parameterized.parameters('Auto', 'Explicit')
  def test_a_resume_holds_no_initial_arrays_while_it_reads(self, types):
    def live():
      return [x for x in jax.live_arrays() if x.shape == (8, 56)]

    class Iterator:  # It is set while the restore is under way.
      def get_state(self):
        return 0

      def set_state(self, _):
        self.seen = len(live())

    def make():
      return Holder(jnp.ones((8, 56)), out_sharding=AXES)

    with jax.set_mesh(mesh_of(types)):
      iterator = Iterator()
      with checkpoints.CheckpointManager(self.tmp) as manager:
        manager.save(0, make(), iterator=iterator)
      gc.collect()
      checkpoints.restore_or_init(self.tmp, make, iterator=iterator)
    self.assertEqual(iterator.seen, 1)


class OtherTreesTest(Checks):
  def test_flax_train_state_with_boxes_starts_and_resumes_sharded(self):
    def make():
      params = {'w': nn.LogicallyPartitioned(ones(), NAMES)}
      return flax_state.TrainState.create(
        apply_fn=None, params=params, tx=optax.adam(0.1)
      )

    options = dict(mesh=mesh_of('Auto'), logical_axis_rules=RULES)
    partitioner = partitioning.PjitPartitioner(**options)
    state = self.start_and_resume(make, partitioner)
    self.assertSharded(state)
    self.assertEqual(
      memory.per_device(state),
      {'params': 32, 'slots': 68, 'mutables': 0, 'extras': 4},
    )
    with self.assertWarnsRegex(UserWarning, '`shard_optimizer_state` cannot'):
      partitioning.PjitPartitioner(**options, shard_optimizer_state=True).init(
        make
      )

  @parameterized.product(partitioned=(False, True), ref=(False, True))
  def test_nnx_module_and_optimizer_train_after_a_resume(
    self, partitioned, ref
  ):
    def make():
      model = Holder(out_sharding=AXES, ref=ref)
      model.tied, model.table = model.w, jnp.arange(3.0)
      return (model,) if ref else with_optimizer(model)

    mesh = mesh_of('Explicit')
    partitioner = partitioning.PjitPartitioner(mesh=mesh, explicit=True)
    with jax.set_mesh(mesh):
      run = functools.partial(
        checkpoints.restore_or_init,
        self.tmp,
        make,
        partitioner=partitioner if partitioned else None,
      )
      fresh = run().state
      fresh[0].w[...] *= 3
      checkpoints.save(self.tmp, fresh)
      for model, *optimizer in (fresh, run().state):
        self.assertIs(model.tied, model.w)
        self.assertEqual(isinstance(model.w.get_raw_value(), jax.Ref), ref)
        self.assertSharded(model.w[...])
        self.assertEqual((model.w[...].mean(), model.table.sum()), (3, 3))
        for each in optimizer:
          each.update(model, nnx.grad(lambda m: m.w[...].sum())(model))
          self.assertLess(model.tied[...].mean(), 3)

  def test_refs_are_restored_as_sharded_refs(self):
    with jax.set_mesh(mesh := mesh_of('Explicit')):

      def make(value=1):
        return {'w': jax.new_ref(jax.device_put(ones() * value, named(mesh)))}

      checkpoints.save(self.tmp, make(3))
      for result in (
        checkpoints.restore(self.tmp, make()),
        checkpoints.restore_or_init(self.tmp, make),
      ):
        self.assertIsInstance(result.state['w'], jax.Ref)
        self.assertSharded(result.state['w'][...])
        self.assertEqual(result.state['w'][...].mean(), 3)

  def test_restore_into_an_abstract_module_makes_refs(self):
    checkpoints.save(self.tmp, Holder(ones() * 3, ref=True))
    target = support.partitioner(2, 4).abstract_init(lambda: Holder(ref=True))
    w = checkpoints.restore(self.tmp, target).state.w
    self.assertIsInstance(w.get_raw_value(), jax.Ref)
    self.assertEqual(w[0, 0], 3)

  def test_module_that_is_not_a_pytree_resumes(self):
    class Loose(nnx.Module, pytree=False):
      def __init__(self, value):
        self.layers = [nnx.Param(ones() * value)]

    checkpoints.save(self.tmp, Loose(3))
    restored = checkpoints.restore_or_init(self.tmp, lambda: Loose(1)).state
    self.assertEqual(restored.layers[0][0, 0], 3)


class StepTest(Checks):
  @parameterized.parameters('named', 'placed', 'moved_later')
  def test_step_keeps_shardings_on_auto_axes(self, how):
    def step(state):
      model = state.to_module()
      grads = nnx.grad(lambda model: (model(ones()) ** 2).sum())(model)
      return state.apply_gradient(grads, flax_mutables=model)

    with jax.set_mesh(mesh_of('Auto')):
      rngs, names = nnx.Rngs(0), versions.nnx_axes((None, 'tensor'))
      linear = nnx.Linear(
        8, 8, rngs=rngs, kernel_metadata={} if how == 'placed' else names
      )
      linear.kernel.set_value(
        jax.device_put(linear.kernel[...], P(None, 'tensor'))
      )
      state = create(nnx.Sequential(linear, nnx.BatchNorm(8, rngs=rngs)))
      if how == 'moved_later':
        specs = [P(), P('fsdp'), P(*AXES)]
        state = jax.tree.map(lambda x: jax.device_put(x, specs[x.ndim]), state)
      stepped = jax.jit(step)(state)
    self.assertEqual(*(jax.tree.map(shard_shape, x) for x in (stepped, state)))

  def test_numpy_batch_is_resharded_on_explicit_axes(self):
    partitioner = partitioning.PjitPartitioner(2, explicit=True)
    fn = partitioner.partition(
      lambda n, x: x * n, (P('data'),), None, static_argnums=0
    )
    self.assertEqual(fn(2, np.ones(8)).sharding.spec, P('data'))


class SlotsTest(Checks):
  @parameterized.product(types=('Auto', 'Explicit'), partitioned=(False, True))
  def test_optimizer_sharding_applies_only_to_slots(self, types, partitioned):
    def make():
      return create(
        Holder(
          out_sharding=(None, 'mlp'),
          optimizer_sharding=NAMES,
          sharding_rules=RULES,
        )
      )

    def step(state):
      return state.apply_gradient(state.params)

    mesh = mesh_of(types)
    if partitioned:
      partitioner = partitioning.PjitPartitioner(mesh=mesh, explicit=True)
      axes = partitioner.get_mesh_axes(state := partitioner.init(make))
      state = partitioner.partition(step, (axes,), axes)(state)
    else:
      with jax.set_mesh(mesh):
        state = jax.jit(step)(self.start_and_resume(make))
    self.assertSharded(state.params, (8, 2))
    self.assertSharded(state.param_states)

  def test_adafactor_shards_variables_that_have_their_own_rules(self):
    rules = adafactor.standard_logical_factor_rules()
    optimizer = adafactor.Adafactor(0.1, beta1=0.9, logical_factor_rules=rules)
    with jax.set_mesh(mesh_of('Auto')):
      state = TrainState.create(
        optimizer, Holder(out_sharding=NAMES, sharding_rules=RULES)
      )
    self.assertSharded(state)

  def test_optimizer_without_axes_raises_only_for_optimizer_sharding(self):
    class Plain(optimizers.OptimizerDef):
      def init_state(self, params):
        return optimizers.OptimizerState(0, None)

    with jax.set_mesh(mesh_of('Auto')):
      variables = {'params': nn.Partitioned(ones(), AXES)}
      self.assertSharded(TrainState.create(Plain(None), variables).params)
      with self.assertSays('derive_logical_axes'):
        TrainState.create(Plain(None), Holder(optimizer_sharding=AXES))


class Quantised(struct.PyTreeNode):
  codes: jax.Array
  scale: jax.Array


class NamesTest(Checks):
  def partitioner(self, **options):
    options = {'logical_axis_rules': RULES, **options}
    return partitioning.PjitPartitioner(mesh=mesh_of('Explicit'), **options)

  @parameterized.product(names=(NAMES, AXES), stack=('vmap', 'scan'))
  def test_stacked_layers_need_a_name_for_the_new_dimension(self, names, stack):
    def make(**options):
      transform = (
        nnx.vmap
        if stack == 'vmap'
        else functools.partial(nnx.scan, in_axes=0, out_axes=0)
      )
      return create(
        transform(lambda x: Holder(x, out_sharding=names), **options)(
          jnp.ones((4, 8, 8))
        )
      )

    with self.assertSays('`target/w`', 'rank 3', 'transform_metadata'):
      self.partitioner().init(make)
    metadata = {nnx.PARTITION_NAME: None}
    state = self.partitioner().init(lambda: make(transform_metadata=metadata))
    self.assertEqual(shard_shape(state.params['w']), (4, 4, 2))

  @parameterized.parameters('fsdp', 'embed')
  def test_too_few_nnx_names_apply_to_the_first_dimensions(self, name):
    state = self.partitioner().init(
      lambda: create(Holder(out_sharding=(name,)))
    )
    self.assertSharded(state, (4, 8))
    self.partitioner().get_mesh_axes(state)

  @parameterized.product(
    [
      dict(scale=(1, 8), shard=(1, 2)),
      dict(scale=(16, 1), shard=(8, 1)),
      dict(scale=(8,), shard=(2,)),
      dict(scale=(16,), shard=(8,)),
      dict(scale=(), shard=()),
      dict(scale=(4, 2), shard=(2, 2)),
    ],
    form=('box', 'nnx', 'collection'),
  )
  def test_scales_are_sharded_along_their_codes_dimensions(
    self, scale, shard, form
  ):
    def make():
      kernel = Quantised(jnp.ones((16, 8), jnp.int8), jnp.ones(scale))
      if form == 'nnx':
        return create(Holder(kernel, out_sharding=NAMES))
      if form == 'box':
        return create(nn.LogicallyPartitioned(kernel, NAMES))
      axes = support.axes_collection({'w': NAMES})
      variables = {'params': {'w': kernel}, 'params_axes': axes}
      return TrainState.create(optimizers.adam(0.1), variables)

    state = self.partitioner().abstract_init(make)
    self.assertEqual(shard_shape(state.params['w'].codes), (8, 2))
    self.assertEqual(shard_shape(state.params['w'].scale), shard)
    self.assertEqual(shard_shape(state.param_states[0].mu['w'].scale), shard)

  def test_names_without_a_rule_are_reported(self):
    def make():
      return create(nn.LogicallyPartitioned(ones(), (None, 'mlp')))

    with self.assertWarnsRegex(UserWarning, "'mlp' of `target/w`"):
      self.partitioner(logical_axis_rules=None).abstract_init(make)
    with (
      jax.set_mesh(mesh_of('Explicit')),
      self.assertWarnsRegex(UserWarning, "'mlp' of `target/w`"),
    ):
      make()

  def test_partitioner_warns_if_it_drops_a_requested_sharding(self):
    partitioner = self.partitioner()
    for value in (
      lambda x: nn.LogicallyPartitioned(x, NAMES[::-1]),
      lambda x: x.reshape(4, 16),
    ):
      with self.assertWarnsRegex(UserWarning, 'does not keep .* `target/w`'):
        partitioner.abstract_init(
          lambda value=value: create(value(jax.device_put(ones(), P(*AXES))))
        )

  def test_axis_names_override_the_existing_sharding(self):
    state = self.partitioner().init(lambda: create(Holder(out_sharding=NAMES)))
    other = self.partitioner(
      logical_axis_rules=[('embed', 'tensor'), ('mlp', None)]
    )
    with self.assertNoWarnings():
      self.assertSharded(other.init(lambda state: state, state), (2, 8))

  def test_error_suggests_explicit_true_for_code_that_needs_it(self):
    def make():
      return jnp.ones(8, out_sharding=P('fsdp'))

    partitioner = self.partitioner()
    for call in (
      lambda: partitioner.init(make),
      partitioner.partition(make, (), None),
    ):
      with self.assertRaises(ValueError) as caught:
        call()
      self.assertIn('explicit=True', ''.join(caught.exception.__notes__))
    self.assertEqual(
      shard_shape(self.partitioner(explicit=True).init(make)), (4,)
    )

  def test_linen_boxes_are_sharded_on_explicit_axes(self):
    dense = nn.Dense(
      8, kernel_init=nn.with_partitioning(nn.initializers.ones, AXES)
    )
    state = self.partitioner(explicit=True).init(
      lambda: TrainState.create(None, dense.init(jax.random.key(0), ones()))
    )
    self.assertSharded(state)
    self.assertEqual(jax.typeof(state.params['kernel']).sharding.spec, P(*AXES))


class BatchTest(support.TestCase):
  @parameterized.parameters(
    (('data', 'fsdp'), ('data', 'fsdp'), 8),
    (('data', 'fsdp'), 'fsdp', 4),
    (('data', 'fsdp'), None, 1),
    (('replica', 'data'), 'data', 8),
    (('x', 'y'), ('y', 'x'), 8),
  )
  def test_batch_rule_shards_batches_and_slots(self, names, rule, parts):
    partitioner = partitioning.PjitPartitioner(
      mesh=mesh_of('Auto', names=names),
      logical_axis_rules=[('batch', rule)],
      shard_optimizer_state=parts > 1,
    )
    self.assertEqual(partitioner.data_mesh_size, parts)
    batch = partitioner.make_global_batch(np.arange(8))
    self.assertEqual(shard_shape(batch), (8 // parts,))
    np.testing.assert_array_equal(batch, np.arange(8))
    state = partitioner.abstract_init(lambda: create(ones()))
    self.assertEqual(memory.per_device(state)['slots'], 4 + 2 * 256 // parts)

  def test_misspelt_batch_rule_raises_and_a_missing_one_warns(self):
    make = functools.partial(partitioning.PjitPartitioner, mesh=mesh_of('Auto'))
    with self.assertSays("'batch' maps to 'fspd'"):
      make(logical_axis_rules=[('batch', 'fspd')]).make_global_batch(ones())
    with self.assertWarnsRegex(UserWarning, 'Add a rule for `batch`'):
      make(shard_optimizer_state=True).get_mesh_axes(create(ones()))
