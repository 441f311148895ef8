"""Tests the fingerprints of the parameters that `select` leaves out."""

import contextlib
import json
import warnings

from absl.testing import parameterized
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import hosts
from tests import support
from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import partitioning
from trainstate import utils
from trainstate.checkpoints._formats.native import fingerprints
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._storage import _hosts

ADAPTER = ['target/lora', 'state/.*']
DTYPES = (
  *('bool', 'int4', 'uint8', 'int16', 'int32', 'uint32', 'int64'),
  *('float4_e2m1fn', 'float8_e4m3fn', 'float8_e5m2', 'bfloat16', 'float16'),
  *('float32', 'float64', 'complex64', 'complex128'),
)


def of(*arrays):
  """Returns the fingerprint of each array."""
  named = {str(i): x for i, x in enumerate(arrays)}
  found = fingerprints.start(named, _hosts.Group('a test'))()
  return [found[name] for name in named]


def make_state(base):
  params = {'base': base, 'lora': jnp.ones(4)}
  return TrainState.create(optimizers.adam(0.1), {'params': params}, wrt='lora')


def base(shift=0):
  return jnp.arange(32.0).reshape(8, 4) + shift


class FingerprintTest(support.TestCase):
  def test_fingerprint_of_a_known_array_is_stable(self):
    self.assertEqual(
      of(np.arange(6, dtype='f').reshape(2, 3)), ['45506c2a823e1acc']
    )

  def test_devices_and_numpy_agree_on_every_dtype(self):
    numbers = np.random.default_rng(0).integers(-4, 5, (4, 6))
    arrays = [numbers.astype(jnp.dtype(name)) for name in DTYPES]
    arrays += [np.ones(()), np.ones((0, 3)), arrays[-1].T * 1j]
    arrays += [np.arange(150_000).reshape(3, -1)]
    for name in ('float8_e5m2', 'bfloat16', 'float16', 'float32'):
      tiny = float(jnp.finfo(name).smallest_subnormal)
      arrays.append(np.array([np.nan, -np.inf, -0.0, tiny], jnp.dtype(name)))
    with jax.enable_x64():
      self.assertEqual(of(*map(jnp.asarray, arrays)), of(*arrays))

  def test_changing_values_order_or_shape_changes_the_fingerprint(self):
    x = np.arange(1, 9, dtype='f').reshape(2, 4)
    one_bit = np.where(x == 8, np.nextafter(x, 9), x)
    arrays = x, -x, x[::-1], x[:, ::-1], x.T, x.reshape(4, 2), one_bit, 0 * x
    self.assertLen(set(of(*arrays)), len(arrays))

  @parameterized.parameters(*DTYPES)
  def test_fingerprint_depends_on_each_element_and_its_position(self, name):
    rows = np.vstack([np.zeros(8), np.eye(8)]).astype(jnp.dtype(name))
    self.assertLen(set(of(*rows)), len(rows))

  def test_lossless_cast_keeps_the_fingerprint(self):
    x = np.array([1.5, -2, 0])
    self.assertLen(set(of(*map(x.astype, ['>f4', 'f2', jnp.bfloat16]))), 1)

  @parameterized.parameters('Auto', 'Explicit')
  def test_the_sharding_and_the_current_mesh_do_not_matter(self, kind):
    types = (getattr(jax.sharding.AxisType, kind),) * 2
    mesh = jax.make_mesh((2, 4), ('x', 'y'), types)
    x, keys = np.asarray(base()), jax.random.split(jax.random.key(0), 8)
    specs = jax.P(), jax.P('x', 'y'), jax.P(('y', 'x')), jax.P(None, 'x')
    shardings = [jax.NamedSharding(mesh, spec) for spec in specs]
    # Older XLA cannot read an offloaded array along Explicit axes.
    if kind == 'Auto' or jax.__version_info__ >= (0, 10):
      shardings += [shardings[1].with_memory_kind('pinned_host')]
    arrays = [jax.device_put(x, to) for to in [*shardings, jax.devices()[5]]]
    sharded_keys = jax.device_put(keys, shardings[2])
    with jax.set_mesh(jax.make_mesh((2,), ('z',))):
      found = of(x, *arrays, keys, sharded_keys)
    self.assertLen(set(found[:-2]), 1)
    self.assertEqual(found[-2], found[-1])


class PartialSaveTest(support.TestCase):
  def save(self, state, step=1, select=ADAPTER):
    with checkpoints.CheckpointManager(self.tmp / 'run') as manager:
      manager.save(step, state, select=select)

  @contextlib.contextmanager
  def warns_of(self, path):
    with self.assertWarnsRegex(UserWarning, f'other values of {path} than'):
      yield

  def by_restore(self, make, **options):
    return checkpoints.restore(self.tmp / 'run', make(), **options)

  def by_restore_or_init(self, make, **options):
    return checkpoints.restore_or_init(self.tmp / 'run', make, **options)

  def by_follow(self, make, **options):
    return next(checkpoints.follow(self.tmp / 'run', make(), **options))

  def by_average(self, make, **options):
    return checkpoints.average([self.tmp / 'run'] * 2, make(), **options)

  def by_convert(self, make, **options):
    checkpoints.convert(self.tmp / 'run', self.tmp / 'copy', overwrite=True)
    return checkpoints.restore(self.tmp / 'copy', make(), **options)

  def by_manager(self, make, **options):
    manager = checkpoints.CheckpointManager(self.tmp / 'run')
    return manager.restore(make(), **options)

  def by_checkpointer(self, make, functions=(), **_):
    partitioner = partitioning.PjitPartitioner(num_partitions=1)
    reader = checkpoints.Checkpointer(make(), partitioner, self.tmp / 'run')
    return reader.restore(
      state_transformation_fns=functions, fallback_state=make().state_dict()
    )

  def by_transformation(self, make, **_):
    return self.by_checkpointer(make, [lambda stored, target: stored])

  def by_config(self, make, **_):
    config = utils.RestoreCheckpointConfig(
      str(self.tmp / 'run'),
      mode='latest',
      assignment_map=(),
      fallback_to_scratch=True,
    )
    partitioner = partitioning.PjitPartitioner(num_partitions=1)
    manager = utils.LegacyCheckpointManager(
      save_cfg=None,
      restore_cfg=config,
      train_state_shape=jax.eval_shape(make),
      partitioner=partitioner,
    )
    return manager.restore([config.path], config, make().state_dict())

  @parameterized.parameters(
    *('restore', 'restore_or_init', 'manager', 'follow', 'average', 'convert'),
    *('checkpointer', 'transformation', 'config'),
  )
  def test_a_restore_over_another_base_warns(self, how):
    def make(seed):
      noise = jax.random.normal(jax.random.key(seed), (8, 64))
      return make_state(noise * 0.02 + 0.3)

    read = getattr(self, f'by_{how}')
    self.save(make(0))
    with self.assertNoWarnings():
      read(lambda: make(0), allow_missing='target/base')
    with self.warns_of('target/base'):
      read(lambda: make(1), allow_missing='target/base')

  @parameterized.parameters('restore', 'restore_or_init', 'manager')
  def test_the_warning_points_at_the_caller(self, how):
    self.save(make_state(base()))
    with self.assertWarns(UserWarning) as caught:
      read = getattr(self, f'by_{how}')
      read(lambda: make_state(base(1)), allow_missing='target/base')
    self.assertEqual(caught.filename, __file__)

  def test_a_partitioned_resume_makes_the_same_base_once(self):
    calls = []

    def make():
      calls.append(None)
      return make_state(jax.random.normal(jax.random.key(0), (8, 4)) / 3 + 1)

    def start(partitioner, **options):
      return self.by_restore_or_init(make, partitioner=partitioner, **options)

    self.save(start(support.partitioner(2, 4)).state)
    with self.assertNoWarnings():
      resumed = start(support.partitioner(4, 2), allow_missing='target/base')
    self.assertEqual((resumed.step, len(calls)), (1, 2))

  def test_each_of_several_partial_saves_checks_its_own_base(self):
    def tree(a, b, c):
      return {'a': base(a), 'b': base(b), 'c': base(c)}

    self.save(tree(1, 2, 0), 1, 'b')
    self.save(tree(1, 2, 3), 2, 'c')

    def restore(target, step):
      run = self.tmp / 'run'
      return checkpoints.restore(run, target, step=step, allow_missing='.*')

    with self.assertNoWarnings():
      restore(restore(tree(1, 0, 0), 1).state, 2)
    with self.warns_of('b'):
      restore(tree(1, 0, 0), 2)

  @parameterized.parameters(
    {'assignment_map': [('w/(.*)', r'target/\1')], 'params_only': True},
    {
      'weight_map': checkpoints.WeightMap(
        [(f'target/{x}', f'w/{x}') for x in ('base', 'lora')]
      )
    },
  )
  def test_a_renamed_base_is_checked(self, **options):
    def restore(shift):
      target = {'w': {'base': base(shift), 'lora': jnp.ones(4), 'new': base()}}
      self.by_restore(lambda: target, allow_missing='w/(base|new)', **options)

    self.save(make_state(base()))
    with self.assertNoWarnings():
      restore(0)
    with self.warns_of('w/base'):
      restore(1)

  def test_the_warning_says_that_a_rearranged_base_cannot_match(self):
    self.save({'base': base(), 'lora': jnp.ones(4)}, select='lora')
    table = [('base', 'base', 'i o -> o i'), ('lora', 'lora')]
    with self.assertWarnsRegex(UserWarning, 'values of base .* rearranges'):
      self.by_restore(
        lambda: {'base': base().T, 'lora': jnp.ones(4)},
        weight_map=checkpoints.WeightMap(table),
        allow_missing='base',
      )

  def test_average_of_adapters_over_different_bases_always_warns(self):
    steps = [self.tmp / f'run/checkpoint_{step}' for step in (0, 1)]
    for step in (0, 1):
      self.save(make_state(base(step)), step)
    for step in (0, 1):
      with self.warns_of('target/base'):
        checkpoints.average(
          steps, make_state(base(step)), allow_missing='target/base'
        )

  def test_float64_numpy_base_matches_its_float32_after_jit(self):
    def make(seed):
      return make_state(np.random.default_rng(seed).random(8))

    self.save(jax.jit(lambda x: x)(make(0)))
    with self.assertNoWarnings():
      self.by_restore(lambda: make(0), allow_missing='target/base')
    with self.warns_of('target/base'):
      self.by_restore(lambda: make(1), allow_missing='target/base')

  def test_the_frozen_parameters_of_an_nnx_model_are_checked(self):
    def make(seed):
      model = nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(seed))
      return TrainState.create(optimizers.adam(0.1), model, wrt=nnx.LoRAParam)

    self.save(make(0), select=['.*lora.*', 'state/.*'])
    with self.assertNoWarnings():
      self.by_restore(lambda: make(0), allow_missing='.*')
    with self.warns_of('target/kernel'):
      self.by_restore(lambda: make(1), allow_missing='.*')

  def test_manifest_without_fingerprints_restores_without_warning(self):
    self.save(make_state(base()))
    file = self.tmp / 'run/checkpoint_1/manifest.json'
    content = json.loads(file.read_text())
    self.assertEqual(content.pop('left_out'), {'target/base': of(base())[0]})
    file.write_bytes(manifest.encode(content))
    with self.assertNoWarnings():
      self.by_restore(lambda: make_state(base(1)), allow_missing='target/base')

  @parameterized.parameters((jnp.array,), (np.array,))
  def test_base_may_be_donated_or_changed_right_after_save(self, array):
    value = array(np.ones((512, 1024), 'f'))
    with checkpoints.CheckpointManager(self.tmp / 'run') as manager:
      manager.save(1, {'base': value, 'lora': 1}, select='lora')
      if isinstance(value, np.ndarray):
        value += 1
      else:
        value = jax.jit(lambda x: x + 1, donate_argnums=0)(value)
    with self.assertNoWarnings():
      self.by_restore(
        lambda: dict(base=value - 1, lora=0), allow_missing='base'
      )
    with self.warns_of('base'):
      self.by_restore(lambda: dict(base=value, lora=0), allow_missing='base')

  def test_only_parameters_with_values_are_checked(self):
    def tree(shift):
      state = make_state(base()).apply_gradient({'lora': jnp.full(4, shift)})
      return {'model': state, 'buffer': base(shift), 'other': None}

    self.save({**tree(1.0), 'other': object()}, 1, 'model/target/lora')
    with self.assertNoWarnings():
      self.by_restore(lambda: tree(2.0), allow_missing='.*')
    self.save({'base': support.abstract(base()), 'lora': 1}, 2, 'lora')
    with self.assertNoWarnings():
      self.by_restore(lambda: dict(base=base(), lora=0), allow_missing='base')

  def test_saving_a_step_again_over_another_base_raises(self):
    self.save(make_state(base()))
    self.save(make_state(base()))
    with self.assertSays('other values of `target/base`'):
      self.save(make_state(base(1)))


def on_hosts(indices, value):
  """Returns a global array whose shards are only on the hosts in `indices`."""
  devices = [x for x in jax.devices() if x.process_index in indices]
  sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ('x',)), jax.P('x'))
  data = hosts.numbers(value, (12, 12))
  shards = sharding.addressable_devices_indices_map(data.shape).items()
  return jax.make_array_from_single_device_arrays(
    data.shape,
    sharding,
    [jax.device_put(data[index], device) for device, index in shards],
    dtype=data.dtype,
  )


def adapter(value, spec):
  return {
    'base': hosts.sharded(value, spec),
    'stage': on_hosts([1], value),
    'lora': hosts.sharded(0),
  }


def save_adapter(index, folder, selects):
  with checkpoints.CheckpointManager(folder) as manager:
    manager.save(1, adapter(1, ['x']), select=selects[index])


def restore_adapter(index, folder, value):
  with warnings.catch_warnings(record=True, action='always') as caught:
    target = adapter(value, [None, 'x'])
    checkpoints.restore(folder, target, allow_missing=['base', 'stage'])
  text = ' '.join(str(x.message) for x in caught)
  return [name for name in ('base', 'stage') if f' {name}' in text]


def single_host_tree(owner, value, beside_global):
  tree = {'stage': on_hosts([owner], value)}
  return tree | {'w': hosts.sharded(value)} if beside_global else tree


def save_single_host(index, folder, owner, beside_global, by_manager):
  tree = single_host_tree(owner, 1, beside_global)
  if not by_manager:
    return checkpoints.save(folder, tree)
  with checkpoints.CheckpointManager(folder, check_replicas=True) as manager:
    return manager.save(1, tree)


def restore_single_host(index, folder, owner, beside_global, how):
  def make():
    return single_host_tree(owner, 0, beside_global)

  if how == 'restore':
    result = checkpoints.restore(folder, make(), allow_unused='w')
  elif how == 'manager':
    manager = checkpoints.CheckpointManager(folder)
    result = manager.restore(make(), allow_unused='w')
  else:
    result = checkpoints.restore_or_init(folder, make, allow_unused='w')
  stage = result.state['stage']
  assert hosts.holds(stage, hosts.numbers(1, (12, 12)))
  return len(stage.addressable_shards)


@pytest.mark.slow
class SeveralHostsTest(support.TestCase):
  @classmethod
  def setUpClass(cls):
    super().setUpClass()
    cls.job = cls.enter_context(hosts.Job(2))

  def test_the_hosts_fingerprint_a_sharded_base_together(self):
    for other in (['lora', 'base'], None):
      for selects in (['lora', other], [other, 'lora']):
        for result in self.job.run(save_adapter, self.tmp, selects):
          self.assertEqual(result.kind, 'CheckpointError', result.trace)
          self.assertRegex(result.message, 'differs between|the same calls')
    self.job.call(save_adapter, self.tmp, ['lora', 'lora'])
    one_host = {
      'base': hosts.numbers(1, (12, 12)),
      'stage': hosts.numbers(1, (12, 12)),
    }
    with self.assertNoWarnings():
      target = {**one_host, 'lora': hosts.numbers(0, (12, 12))}
      checkpoints.restore(self.tmp, target, allow_missing=['base', 'stage'])
    self.assertEqual(self.job.call(restore_adapter, self.tmp, 1), [[], []])
    self.assertEqual(
      self.job.call(restore_adapter, self.tmp, 2), [['base'], ['base', 'stage']]
    )

  @parameterized.product(owner=[0, 1], beside_global=[False, True])
  def test_single_host_array_cannot_be_saved_but_can_be_restored(self, **case):
    args = self.tmp, case['owner'], case['beside_global']
    for by_manager in (False, True):
      for result in self.job.run(save_single_host, *args, by_manager):
        self.assertEqual(result.kind, 'CheckpointError', result.trace)
        self.assertRegex(result.message, '`stage`.*only one process')
    data = hosts.numbers(1, (12, 12))
    checkpoints.save(self.tmp / 'checkpoint_1', {'stage': data, 'w': data})
    for how in ('restore', 'manager', 'restore_or_init'):
      shards = self.job.call(restore_single_host, *args, how)
      self.assertEqual(shards, [1 - case['owner'], case['owner']])
