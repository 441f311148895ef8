"""Checkpoints that other libraries wrote, and writing theirs."""

import json
import pickle
import shutil

from absl.testing import parameterized
from flax import serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

from tests import support
import trainstate
from trainstate import adafactor
from trainstate import checkpoints
from trainstate import testing

Error = checkpoints.CheckpointError
VARIANTS = (
  'v0 v1 v2_uint16 v3 v3_gcs v3_gfile v3_inline_chunked v3_top_level_path'
)
RECORDED = {
  'native_adafactor': 't5x',
  'native_adafactor/checkpoint_3': 't5x',
  'native_adafactor/checkpoint_3/checkpoint': 't5x',
  'native_adamw_bf16': 't5x',
  'native_scanned': 't5x',
  't5x_orbax_2023': 'orbax',
  't5x_orbax_ocdbt': 'orbax',
  't5x_orbax_ocdbt/checkpoint_3/state': 'orbax',
  'flax_legacy': 'msgpack',
  'orbax_pytree_2023/ckpt': 'orbax',
  **{f'native_variants/{name}': 't5x' for name in VARIANTS.split()},
}


def recorded(name):
  return support.reference() / 'checkpoints' / name


def expected_leaves(name):
  bfloat16_keys = support.reference_json(f'checkpoints/{name}/info.json')[
    'bfloat16_keys'
  ]
  arrays = support.reference_arrays(f'checkpoints/{name}/expected.npz')
  return {
    k: x.astype(jnp.bfloat16) if k in bfloat16_keys else x
    for k, x in arrays.items()
  }


def t5x_state(name):
  """Returns a new state with the shapes and axes of a recorded T5."""
  info = support.reference_json(f'checkpoints/{name}/info.json')
  params = support.reference_arrays(
    f'checkpoints/{name}/expected.npz', 'target/'
  )
  specs = {
    k: (x.shape, info['logical_axes'][f'target/{k}']) for k, x in params.items()
  }
  rules = adafactor.standard_logical_factor_rules()
  return support.make_state(
    adafactor.Adafactor(min_dim_size_to_factor=8, logical_factor_rules=rules),
    specs,
  )


class ReadersTest(support.TestCase):
  @parameterized.parameters(*RECORDED.items())
  def test_recorded_checkpoint_opens_bit_exactly(self, name, kind):
    path, expected = recorded(name), expected_leaves(name.partition('/')[0])
    info = checkpoints.inspect(path)
    self.assertEqual(info.format, kind)
    self.assertEqual(
      {k: x.shape for k, x in info.leaves.items()},
      {k: x.shape for k, x in expected.items()},
    )
    loaded = {
      k: np.asarray(x)
      for k, x in support.flat(checkpoints.load(path)).items()
      if x is not None
    }
    testing.assert_states_equal(loaded, expected)
    target = support.nested(jax.tree.map(np.zeros_like, expected))
    testing.assert_states_equal(
      checkpoints.restore(path, target).state, support.nested(expected)
    )

  @parameterized.parameters('native_adafactor', 'native_scanned')
  def test_resumed_t5x_run_takes_the_same_step_as_t5x(self, name):
    shutil.copytree(recorded(name) / 'checkpoint_3', self.tmp / 'checkpoint_3')
    partitioner = support.partitioner(1, 4)
    target = partitioner.abstract_init(lambda: t5x_state(name))
    axes = partitioner.get_mesh_axes(target)
    step = partitioner.partition(
      trainstate.FlaxOptimTrainState.apply_gradient, (axes, None, None), axes
    )
    file = f'checkpoints/{name}/next_grads.npz'
    grads, rate = (
      support.reference_arrays(file, 'grads/'),
      support.reference_arrays(file)['learning_rate'],
    )
    with checkpoints.CheckpointManager(self.tmp, keep=1) as manager:
      state = step(manager.restore(target).state, support.nested(grads), rate)
      manager.save(4, state)
    self.assertEqual(manager.all_steps(), [3, 4])
    expected = support.nested(
      support.reference_arrays(f'checkpoints/{name}/next_expected.npz')
    )
    testing.assert_states_equal(
      checkpoints.load(self.tmp), expected, rtol=1e-5, atol=1e-6
    )

  @parameterized.product(use_ocdbt=(False, True), use_zarr3=(False, True))
  def test_checkpoint_of_the_installed_orbax_loads(self, **options):
    tree = {
      'a': {'w': jnp.arange(6.0), 'zeros': jnp.zeros(3)},
      'b': [np.ones(2, 'bfloat16'), None],
      'text': 'x',
    }
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(
      self.tmp / 'c', tree
    )
    testing.assert_states_equal(checkpoints.load(self.tmp / 'c'), tree)

  def test_single_and_sharded_safetensors_load(self):
    tensors = {'a.weight': np.ones((2, 3), np.float16), 'b': np.arange(3)}
    for name, value in tensors.items():
      safetensors.numpy.save_file(
        {name: value}, self.tmp / f'{name}.safetensors'
      )
    testing.assert_states_equal(
      checkpoints.load(self.tmp / 'b.safetensors'), {'b': tensors['b']}
    )
    index = self.tmp / 'model.safetensors.index.json'
    index.write_text(
      json.dumps(
        {'weight_map': {name: f'{name}.safetensors' for name in tensors}}
      )
    )
    testing.assert_states_equal(checkpoints.load(self.tmp), tensors)
    index.write_text(json.dumps({'weight_map': {'b': '../b.safetensors'}}))
    with self.assertSays('not inside its folder', error=Error):
      checkpoints.load(self.tmp)


class RefusalsTest(support.TestCase):
  def copy(self):
    shutil.copytree(recorded('native_adafactor/checkpoint_3'), self.tmp / 'c')
    return self.tmp / 'c'

  def edit_spec(self, folder, edit):
    index = serialization.msgpack_restore((folder / 'checkpoint').read_bytes())
    edit(index['optimizer']['target']['token_embedder']['embedding'])
    (folder / 'checkpoint').write_bytes(serialization.msgpack_serialize(index))

  def test_load_raises_if_a_chunk_is_missing(self):
    folder = self.copy()
    (folder / 'target.token_embedder.embedding/1.0').unlink()
    with self.assertSays(
      'target.token_embedder.embedding/1.0 is missing', error=Error
    ):
      checkpoints.load(folder)

  def test_paths_and_links_cannot_leave_the_folder(self):
    folder = self.copy()
    (folder / 'target.token_embedder.embedding').rename(self.tmp / 'outside')
    (folder / 'target.token_embedder.embedding').symlink_to(
      self.tmp / 'outside'
    )
    with self.assertSays('outside the checkpoint', error=Error):
      checkpoints.load(folder)
    for path in ('../outside', str(self.tmp / 'outside')):
      self.edit_spec(
        folder, lambda spec, path=path: spec['kvstore'].update(path=path)
      )
      with self.assertSays('not inside its folder', error=Error):
        checkpoints.load(folder)

  def test_inspect_raises_if_a_claimed_size_is_absurd(self):
    folder = self.copy()
    self.edit_spec(
      folder, lambda spec: spec['metadata'].update(shape=[2**30, 2**30])
    )
    with self.assertSays('over the limit', error=Error):
      checkpoints.inspect(folder)
    file = self.tmp / 'x.safetensors'
    file.write_bytes((2**60).to_bytes(8, 'little') + b'{}')
    with self.assertSays('claims a header', error=Error):
      checkpoints.inspect(file)

  @parameterized.parameters(
    ('checkpoint', b'model_checkpoint_path: "model.ckpt-1"', 'TensorFlow'),
    ('model.ckpt-1.index', b'x', 'TensorFlow'),
    ('model.pkl', pickle.dumps({'a': 1}), 'pickle'),
    (
      'model.safetensors',
      b'version https://git-lfs.github.com/spec/v1\n',
      'git lfs pull',
    ),
    ('checkpoint', b'', 'is empty'),
    ('checkpoint', b'\x91' * 5000, 'nested over 100 deep'),
  )
  def test_error_says_what_an_unreadable_file_is(self, name, content, message):
    with self.assertSays('empty folder', error=Error):
      checkpoints.load(self.tmp)
    (self.tmp / name).write_bytes(content)
    for path in (self.tmp, self.tmp / name):
      with self.assertSays(message, error=Error):
        checkpoints.load(path)


class CommandsTest(support.TestCase):
  @parameterized.parameters(
    ('trainstate', checkpoints.load),
    ('orbax', lambda path: ocp.PyTreeCheckpointer().restore(path)),
    (
      'safetensors',
      lambda path: support.nested(safetensors.numpy.load_file(path)),
    ),
    ('msgpack', lambda path: serialization.msgpack_restore(path.read_bytes())),
  )
  def test_convert_is_read_by_the_formats_own_library(self, to, read):
    source, out = recorded('native_adamw_bf16'), self.tmp / 'out'
    convert = ['convert', source, out, '--to', to]
    self.assertEqual(support.run_cli(*convert)[0], 0)
    testing.assert_states_equal(
      read(out), support.nested(expected_leaves('native_adamw_bf16'))
    )
    self.assertEqual(support.run_cli('diff', source, out)[0], 0)
    to_float16 = [*convert, '--params_only', '--dtype', 'float16']
    self.assertEqual(support.run_cli(*to_float16)[0], 2)
    self.assertEqual(support.run_cli('diff', source, out)[0], 0)
    self.assertEqual(support.run_cli(*to_float16, '--overwrite')[0], 0)
    leaves = checkpoints.inspect(out).leaves
    self.assertEqual(
      {(k.partition('/')[0], x.dtype.name) for k, x in leaves.items()},
      {('target', 'float16')},
    )

  def test_convert_never_replaces_its_source(self):
    checkpoints.save(self.tmp / 'c', {'text': 'x'})
    for dest, to, message in (
      ('c', 'orbax', 'the source'),
      ('d', 'safetensors', '`text`'),
    ):
      status, output = support.run_cli(
        'convert', self.tmp / 'c', self.tmp / dest, '--to', to, '--overwrite'
      )
      self.assertEqual(status, 2)
      self.assertIn(message, output)
    self.assertEqual([x.name for x in self.tmp.iterdir()], ['c'])

  def test_diff_prints_a_line_for_each_leaf_that_differs(self):
    same = {'nan': np.array([np.nan]), 'text': 'x'}
    checkpoints.save(
      self.tmp / 'a',
      {**same, 'v': np.zeros(4), 's': np.ones(1), 'd': np.ones(1), 'only': 1},
    )
    checkpoints.save(
      self.tmp / 'b',
      {**same, 'v': np.eye(4)[0] / 2, 's': np.ones(2), 'd': np.ones(1, 'f')},
    )
    status, output = support.run_cli('diff', self.tmp / 'a', self.tmp / 'b')
    self.assertEqual(status, 1)
    self.assertEqual(
      output.splitlines()[:-1],
      [
        'v: 1 of 4 values differ, by up to 0.5',
        's: shape (1,) against (2,)',
        'd: dtype float64 against float32; the same values',
        'only: only in the first',
      ],
    )

  def test_inspect_prints_leaves_and_escapes_control_characters(self):
    with checkpoints.CheckpointManager(self.tmp) as manager:
      for step in (1, 2):
        manager.save(
          step, support.make_state().replace_extras(**{'[red]\x1b': 1})
        )
    _, output = support.run_cli('inspect', self.tmp)
    self.assertRegex(
      output, r'\n    kernel +\(8, 24\) +float32 +768 B  embed, mlp\n'
    )
    self.assertIn('steps: [1, 2]', output)
    self.assertIn('[red]\\x1b', output)
    document = json.loads(support.run_cli('inspect', self.tmp, '--json')[1])
    self.assertEqual(
      document['totals']['target/'], {'leaves': 3, 'values': 344, 'bytes': 1376}
    )
    self.assertEqual(document['leaves']['target/mlp/bias']['axes'], ['mlp'])
