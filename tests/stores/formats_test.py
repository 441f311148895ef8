"""Other libraries' formats, T5X's functions and the commands, in buckets."""

import json

from absl.testing import parameterized
import gin
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import tensorboardX

from tests import stores
from tests import support
from tests.stores import storage_test
from trainstate import checkpoint_utils
from trainstate import checkpoints
from trainstate import gin_utils
from trainstate import testing
from trainstate.checkpoints._storage import plain_files
from trainstate.experiment import hub
from trainstate.experiment import texts

Error = checkpoints.CheckpointError
TREE = {'target': {'a': np.arange(6, dtype='f'), 'b': np.ones((2, 3), 'f')}}


def recorded(name):
  return support.reference() / 'checkpoints' / name


@stores.on_buckets
class ReadersTest(stores.TestCase):
  def assertReadsAsFromDisk(self, folder):
    copy = stores.copy(folder, self.root / folder.name)
    here, there = checkpoints.inspect(folder), checkpoints.inspect(copy)
    self.assertEqual((there.format, there.step), (here.format, here.step))
    testing.assert_states_equal(*map(checkpoints.load, (copy, folder)))

  @parameterized.parameters('flax_legacy', 't5x_orbax_ocdbt')
  @pytest.mark.filterwarnings('ignore:Reading only state')
  def test_recorded_checkpoint_reads_as_from_a_disk(self, name):
    self.assertReadsAsFromDisk(recorded(name))

  @parameterized.parameters(
    'native_adafactor',
    'native_variants/v0',
    'native_variants/v3_gcs',
    'native_variants/v3_inline_chunked',
    'orbax_pytree_2023/ckpt',
    't5x_orbax_2023',
  )
  @pytest.mark.slow
  @pytest.mark.filterwarnings('ignore:Reading only state')
  def test_recorded_checkpoint_of_many_files_reads_as_from_a_disk(self, name):
    self.assertReadsAsFromDisk(recorded(name))

  @parameterized.product(use_ocdbt=(False, True), use_zarr3=(False, True))
  def test_current_orbax_checkpoint_reads_as_from_a_disk(self, **options):
    handler = ocp.PyTreeCheckpointHandler(**options)
    ocp.Checkpointer(handler).save(self.tmp / 'c', TREE)
    self.assertReadsAsFromDisk(self.tmp / 'c')

  @parameterized.parameters(429, 503, 'drop_request', 'cut_reply')
  @pytest.mark.slow
  def test_orbax_checkpoint_loads_if_each_request_fails_once(self, fault):
    ocp.PyTreeCheckpointer().save(self.tmp / 'c', TREE)
    stores.copy(self.tmp / 'c', self.root)
    rules = [dict(match='', do=fault, skip=n) for n in range(100)]
    with stores.requests(*rules):
      testing.assert_states_equal(checkpoints.load(self.root), TREE)

  def test_a_denied_chunk_is_told_apart_from_a_missing_one(self):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
    ocp.Checkpointer(handler).save(self.tmp / 'c', TREE)
    stores.copy(self.tmp / 'c', self.root)
    rule = dict(match=r'target\.a/0', do=403, times=-1)
    with stores.requests(rule), self.assertRaises(Error) as caught:
      checkpoints.load(self.root)
    self.assertNotRegex(str(caught.exception), 'missing|damaged')
    self.storage.delete(self.root / 'target.a/0')
    with self.assertSays('target.a/0', 'missing', error=Error):
      checkpoints.load(self.root)


@stores.on_buckets
class WritersTest(stores.TestCase):
  def run_cli(self, *args, status=0):
    found, output = support.run_cli(*args)
    self.assertEqual(found, status, output)
    return output

  @parameterized.parameters('trainstate', 'orbax', 'safetensors', 'msgpack')
  def test_convert_verify_diff_and_inspect_commands_work(self, to):
    source, out = self.root / 'source', self.root / 'out'
    checkpoints.save(source, TREE)
    convert = ['convert', source, out, '--to', to]
    self.run_cli(*convert)
    self.run_cli('verify', out)
    self.run_cli('diff', source, stores.copy(out, self.tmp / 'out'))
    self.run_cli(*convert, '--dtype', 'float16', status=2)
    self.run_cli('diff', source, out)
    self.run_cli(*convert, '--dtype', 'float16', '--overwrite')
    self.run_cli('diff', source, out, status=1)
    leaves = json.loads(self.run_cli('inspect', out, '--json'))['leaves']
    self.assertEqual(leaves['target/a']['dtype'], 'float16')
    self.assertEqual(self.names(self.root), ['out', 'source'])

  def test_a_large_export_is_sent_in_blocks(self):
    size = 3 * storage_test.MIB
    params = {f'w{i}': storage_test.noise(size, i) for i in range(5)}
    with storage_test.small_blocks(), stores.requests() as rows:
      checkpoints.export(
        {'target': params}, self.root, max_shard_bytes=4 * size
      )
    self.assertEqual(max(row['sent'] for row in rows), 5 * storage_test.MIB)
    tensors = {}
    for file in stores.files(self.root):
      if file.suffix == '.safetensors':
        tensors |= safetensors.numpy.load(stores.read(file))
    self.assertCountEqual(
      map(bytes, tensors.values()), map(bytes, params.values())
    )
    testing.assert_states_equal(
      support.flat(checkpoints.load(self.root)), tensors
    )

  def test_steps_can_be_averaged_converted_and_verified(self):
    steps = [self.root / f'run/checkpoint_{n}' for n in (1, 2)]
    for value, step in enumerate(steps):
      checkpoints.save(step, {'w': np.full(2, value, 'f')})
    mean = checkpoints.average(steps, {'w': np.zeros(2, 'f')}).state
    self.assertEqual(mean['w'].tolist(), [0.5, 0.5])
    checkpoints.save(self.tmp / 'mean', mean)
    checkpoints.convert(steps, self.root / 'mean', to='msgpack')
    self.assertEqual(
      checkpoints.diff(self.tmp / 'mean', self.root / 'mean'), {}
    )
    self.storage.delete_folder(steps[0] / self.names(steps[0])[0])
    verdicts = checkpoints.verify(self.root / 'run')
    self.assertEqual([x.status for x in verdicts], ['damaged', 'intact'])

  def test_follow_yields_each_new_step(self):
    with checkpoints.CheckpointManager(self.root, keep=1) as manager:
      manager.save(1, TREE)
      manager.wait()
      steps = checkpoints.follow(self.root, TREE, timeout=0.1)
      self.assertEqual(next(steps).step, 1)
      manager.save(2, TREE)
    self.assertEqual([x.step for x in steps], [2])

  def test_t5x_functions_save_pin_find_and_remove_steps(self):
    state, run = support.make_state(), str(self.root)
    checkpointer = checkpoints.Checkpointer(
      support.abstract(state), support.partitioner(2, 4), run, keep=1
    )
    checkpointer.save(state.replace_step(jnp.int32(1)))
    first = checkpoints.get_checkpoint_dir(run, 1)
    checkpoint_utils.pin_checkpoint(first)
    self.assertTrue(checkpoint_utils.is_pinned_checkpoint(first))
    for step in (2, 3):
      checkpointer.save(state.replace_step(jnp.int32(step)))
    self.assertEqual(checkpoints.all_steps(run), [1, 3])
    self.assertEqual(checkpointer.restore(step=1).step, 1)
    self.assertStartsWith(
      checkpoints.find_checkpoint(run), f'{run}/checkpoint_3'
    )
    loaded = checkpoints.load_t5x_checkpoint(run)
    testing.assert_states_equal(loaded['target'], state.params)
    checkpoint_utils.unpin_checkpoint(first)
    checkpoint_utils.remove_checkpoint_dir(first)
    self.assertEqual(self.names(self.root), ['checkpoint_3'])
    self.assertEqual(checkpoints.latest_step(run), 3)

  def test_the_best_step_is_found_from_tensorboard_files(self):
    with tensorboardX.SummaryWriter(str(self.tmp / 'eval')) as writer:
      for step, value in {1: 0.1, 2: 0.9, 3: 0.2, 4: 0.3}.items():
        writer.add_scalar('accuracy', value, step)
    stores.copy(self.tmp, self.root)
    state = support.make_state()
    checkpointer = checkpoints.SaveBestCheckpointer(
      support.abstract(state),
      support.partitioner(2, 4),
      str(self.root),
      keep=1,
      metric_name_to_monitor='eval/accuracy',
    )
    for step in (1, 2, 3, 4):
      checkpointer.save(state.replace_step(jnp.int32(step)))
    self.assertEqual(checkpointer.all_steps(), [2, 4])

  def test_gin_files_are_read_included_and_written(self):
    self.addCleanup(gin.clear_config)
    gin.clear_config()
    stores.write(
      self.root / 'a.gin', f"\ufeffinclude '{self.root}/b.gin'".encode()
    )
    stores.write(self.root / 'b.gin', b'sum_fn.var1 = 5\r\n')
    gin_utils.parse_gin_flags([], [self.root / 'a.gin'], ['sum_fn.var2 = 2'])
    self.assertEqual(gin_utils.sum_fn(), 7)
    gin_utils.summarize_gin_config(str(self.root), None, 0)
    self.assertIn(b'sum_fn.var1 = 5', stores.read(self.root / 'config.gin'))


@stores.on_buckets
class InputsTest(stores.TestCase):
  def test_text_data_and_a_model_config_are_read(self):
    plain_files.write(self.root / 'data.txt', b'\xef\xbb\xbfone\r\n\r\ntwo\r\n')
    self.assertEqual(texts.read_text(str(self.root / 'data.txt')), 'one\ntwo')
    sizes = ['vocab_size', 'd_model', 'num_heads', 'num_layers', 'd_kv', 'd_ff']
    config = json.dumps(dict.fromkeys(sizes, 4)).encode()
    plain_files.write(self.root / 'config.json', config)
    self.assertEqual(hub.model_config(str(self.root)).emb_dim, 4)

  def test_convert_reads_its_weight_map_from_the_bucket(self):
    checkpoints.save(self.root / 'old', {'a': np.ones(2)})
    table = self.root / 'table.json'
    command = [
      'convert',
      self.root / 'old',
      self.root / 'new',
      '--to',
      'trainstate',
      '--weight_map',
      table,
    ]
    self.assertEqual(support.run_cli(*command)[0], 2)
    plain_files.write(table, b'[["a", "b"]]')
    self.assertEqual(support.run_cli(*command)[0], 0)
    self.assertEqual(list(checkpoints.load(self.root / 'new')), ['b'])
