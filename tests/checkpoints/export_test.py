"""Tests the files that `export` writes, and the errors that it raises."""

import json

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import support
from tests.checkpoints import weight_map_test
import trainstate
from trainstate import checkpoints
from trainstate import optimizers
from trainstate.checkpoints._tools import _gather

Error = checkpoints.CheckpointError
TABLE = checkpoints.WeightMap([('h.{l}.w', 'target/w', 'o i -> l i o')])
assert_same_bits = weight_map_test.assert_same_bits
numbers = weight_map_test.numbers

HOST = """
import sys
import jax
import numpy as np

address, index, folder = sys.argv[1:]
jax.distributed.initialize(
  address, 2, int(index),
  cluster_detection_method='deactivate', coordinator_bind_address=address,
)
from trainstate import checkpoints

mesh = jax.make_mesh((2, 2), ('x', 'y'))
data = np.arange(3 * 4 * 6, dtype=np.float32).reshape(3, 4, 6)

def tree(data):
  sharding = jax.NamedSharding(mesh, jax.P(None, 'x', 'y'))
  w = jax.make_array_from_callback(data.shape, sharding, data.__getitem__)
  return {'w': w}

table = checkpoints.WeightMap([('h.{l}.w', 'w', 'o i -> l i o')])
with jax.set_mesh(mesh):
  checkpoints.export(
    tree(data), f'{folder}/out', weight_map=table, max_shard_bytes=100
  )
  back = checkpoints.restore(f'{folder}/out', tree(0 * data), weight_map=table)
for shard in back.state['w'].addressable_shards:
  np.testing.assert_array_equal(shard.data, data[shard.index])
try:
  checkpoints.export(
    tree(data * 2000), f'{folder}/bad', weight_map=table, dtype='float16'
  )
except checkpoints.CheckpointError as error:
  print(error)
"""


def make_state(scale=1.0, **more):
  variables = {
    'params': {'w': jnp.asarray(numbers(5, 2, 3) * scale), **more},
    'cache': {'k': jnp.ones(2)},
  }
  return trainstate.TrainState.create(
    optimizers.adam(0.1), variables, extras={'rng': jax.random.key(0)}
  )


def expected(scale=1.0, dtype=np.float32):
  layers = (numbers(5, 2, 3) * scale).astype(dtype)
  return {f'h.{n}.w': x.T for n, x in enumerate(layers)}


class ExportTest(support.TestCase):
  def test_progress_counts_the_bytes(self):
    calls = []
    checkpoints.export(
      make_state(), self.tmp, progress=lambda *x: calls.append(x)
    )
    self.assertEqual((calls[0], calls[-1]), ((0, 120), (120, 120)))

  def export(self, state, **options):
    checkpoints.export(state, self.tmp / 'out', weight_map=TABLE, **options)
    return self.written()

  def written(self):
    return weight_map_test.tensors_in(self.tmp / 'out')

  def files(self):
    return sorted(path.name for path in (self.tmp / 'out').iterdir())

  def test_large_model_is_written_as_shards_with_an_index(self):
    tensors = self.export(
      make_state(), dtype='bfloat16', max_shard_bytes=24, config={'n': 5}
    )
    assert_same_bits(tensors, expected(dtype=jnp.bfloat16))
    shards = [f'model-0000{n}-of-00003.safetensors' for n in (1, 2, 3)]
    self.assertEqual(
      self.files(), ['config.json', *shards, 'model.safetensors.index.json']
    )
    self.assertEqual(
      json.loads((self.tmp / 'out/model.safetensors.index.json').read_text()),
      {
        'metadata': {'total_size': 60},
        'weight_map': {f'h.{n}.w': shards[n // 2] for n in range(5)},
      },
    )
    assert_same_bits(checkpoints.load(self.tmp / 'out'), tensors)
    self.assertEqual(
      checkpoints.inspect(self.tmp / 'out').metadata, {'format': 'pt'}
    )

  @parameterized.product(old=(None, 24, 48), new=(None, 24))
  def test_overwrite_is_required_and_replaces_all_old_files(self, old, new):
    self.export(make_state(), max_shard_bytes=old)
    (self.tmp / 'out/README.md').write_text('Mine.')
    before = self.files()
    with self.assertSays('overwrite=True', error=Error):
      self.export(make_state(2), max_shard_bytes=new)
    with self.assertSays('do not fit in float16', error=Error):
      self.export(
        make_state(2500),
        dtype='float16',
        max_shard_bytes=new and 12,
        overwrite=True,
      )
    self.assertEqual(self.files(), before)
    assert_same_bits(checkpoints.load(self.tmp / 'out'), expected())
    self.export(make_state(2), max_shard_bytes=new, overwrite=True)
    assert_same_bits(checkpoints.load(self.tmp / 'out'), expected(2))
    self.assertLen(self.files(), 7 if new else 2)

  def test_parameter_without_a_rule_raises_unless_allowed(self):
    state = make_state(lora=jnp.ones(2))
    with self.assertSays(
      'No rule takes target/lora', 'allow_unused', error=Error
    ):
      self.export(state)
    with self.assertSays('Unused patterns', error=Error):
      self.export(state, allow_unused=['target/lora', 'lora'])
    self.assertFalse((self.tmp / 'out').exists())
    assert_same_bits(self.export(state, allow_unused='target/lora'), expected())

  def test_export_from_a_run_takes_the_given_or_latest_step(self):
    with checkpoints.CheckpointManager(self.tmp / 'run') as manager:
      for step in (1, 2):
        manager.save(step, make_state(step))
    assert_same_bits(self.export(self.tmp / 'run', step=1), expected(1))
    assert_same_bits(
      self.export(str(self.tmp / 'run'), overwrite=True), expected(2)
    )

  def test_without_a_map_the_model_keeps_its_paths(self):
    state = make_state(ids=jnp.arange(3))
    checkpoints.export(state, self.tmp / 'out', dtype='float16')
    assert_same_bits(
      self.written(),
      {'target/w': numbers(5, 2, 3, dtype='f2'), 'target/ids': jnp.arange(3)},
    )
    with self.assertSays('holds the source', error=Error):
      checkpoints.export(self.tmp / 'out', self.tmp / 'out', overwrite=True)

  def test_large_tensor_is_cast_down_correctly_in_parts(self):
    array = np.random.default_rng(0).normal(size=(1, 1030, 515)).astype('f4')
    tensors = self.export({'target': {'w': array}}, dtype='bfloat16')
    assert_same_bits(tensors, {'h.0.w': array[0].T.astype(jnp.bfloat16)})

  @parameterized.parameters(
    ({'dtype': 'int8'}, 'floats'),
    ({'dtype': 'bf16'}, 'floats'),
    ({'max_shard_bytes': '5GB'}, 'positive number'),
    ({'step': 1}, 'pass the path'),
    ({'config': {'a': {1}}}, 'JSON'),
  )
  def test_invalid_arguments_raise(self, options, cause):
    with self.assertSays(cause, error=Error):
      self.export(make_state(), **options)

  def test_abstract_state_raises(self):
    with self.assertSays('`target/w` is abstract', error=Error):
      self.export(jax.eval_shape(make_state))

  def test_tree_without_weights_raises_and_writes_nothing(self):
    for table in (None, TABLE):
      with self.assertRaises(Error):
        checkpoints.export({'step': 3}, self.tmp, weight_map=table)
    self.assertEmpty(list(self.tmp.iterdir()))

  def test_slicing_on_the_devices_returns_the_region(self):
    mesh, data = jax.make_mesh((2, 4), ('x', 'y')), numbers(2, 4, 8)
    region = slice(1, 2), slice(0, 3), slice(0, 8)
    for sharding in (
      jax.NamedSharding(mesh, jax.P('x', 'y')),
      jax.devices()[1],
    ):
      array = jax.device_put(data, sharding)
      with jax.set_mesh(mesh):
        part = _gather._through_devices(array, region)
      np.testing.assert_array_equal(part, data[region])

  @pytest.mark.slow
  def test_two_hosts_gather_and_fail_together(self):
    address = support.free_address()
    hosts = [
      support.start_script(HOST, address, index, self.tmp, devices=2)
      for index in range(2)
    ]
    for host in hosts:
      self.addCleanup(host.kill)
    for host in hosts:
      self.assertIn('do not fit in float16', support.finish(host))
    layers = {f'h.{n}.w': x.T for n, x in enumerate(numbers(3, 4, 6))}
    assert_same_bits(self.written(), layers)
    self.assertEmpty(list(self.tmp.glob('bad/*')))
