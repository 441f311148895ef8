"""Runs of other libraries are resumed, and weights prevent a fresh start."""

import pickle
import shutil
import warnings

from absl.testing import parameterized
from flax import serialization
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from tests import support
from trainstate import checkpoints

Error = checkpoints.CheckpointError
STATE_DICT = serialization.msgpack_serialize({'w': np.ones(2)})


def tree(value):
  return {'w': np.full(1, value, 'f')}


class TestCase(support.TestCase):
  def put(self, name, content=b'some text, and nothing else'):
    (self.tmp / name).parent.mkdir(parents=True, exist_ok=True)
    (self.tmp / name).write_bytes(content)

  def flax_steps(self, prefix, steps):
    for step in steps:
      self.put(f'{prefix}{step}', serialization.msgpack_serialize(tree(step)))

  def orbax_step(self, step, prefix=None, **items):
    options = ocp.CheckpointManagerOptions(
      step_prefix=prefix, enable_async_checkpointing=False
    )
    args = {
      name: ocp.args.StandardSave(x) if 'w' in x else ocp.args.JsonSave(x)
      for name, x in items.items()
    }
    with ocp.CheckpointManager(self.tmp, options=options) as manager:
      manager.save(step, args=ocp.args.Composite(**args))

  def resume(self):
    return checkpoints.restore_or_init(self.tmp, lambda: {'w': jnp.zeros(1)})


class RunsTest(TestCase):
  @parameterized.parameters('ckpt', 'v1.5-model', 'step_2')
  def test_an_orbax_run_with_a_prefix_is_continued(self, prefix):
    for step in (9, 10):
      self.orbax_step(step, prefix, default=tree(step))
    shutil.copytree(
      self.tmp / f'{prefix}_9', self.tmp / f'{prefix}_11.orbax-checkpoint-tmp-5'
    )
    with self.assertNoWarnings():
      resumed = self.resume()
      self.assertEqual((resumed.step, resumed.state), (10, tree(10)))
      self.assertEqual(checkpoints.load(self.tmp, step=9), tree(9))
      with checkpoints.CheckpointManager(self.tmp, keep=1) as manager:
        for step in (11, 12):
          manager.save(step, tree(step))
      self.assertEqual(checkpoints.all_steps(self.tmp), [9, 10, 12])
      self.assertEqual(self.resume().state, tree(12))

  @parameterized.parameters(
    ('model_', [2, 10]),
    ('ckpt-', [0, 5]),
    ('model.v1.', [20, 100]),
    ('checkpoint_', [0.25, 0.5, 1, 1.5]),
    ('checkpoint_', [1e-05, 2.0, 10.0]),
    ('best_', [-2.5, -0.5]),
  )
  def test_flax_run_is_listed_and_resumed(self, prefix, steps):
    self.flax_steps(prefix, steps)
    self.put(f'{prefix}tmp', STATE_DICT)
    with self.assertNoWarnings():
      self.assertEqual(checkpoints.all_steps(self.tmp), steps)
      self.assertEqual(self.resume().state, tree(steps[-1]))

  def test_resume_skips_a_damaged_flax_step_with_a_warning(self):
    self.flax_steps('model_', [1, 2])
    self.put('model_3', b'')
    with self.assertWarnsRegex(UserWarning, 'DAMAGED.*model_3'):
      self.assertEqual(self.resume().step, 2)

  def test_run_with_two_prefixes_raises_and_names_both(self):
    self.flax_steps('best_', [3])
    self.orbax_step(7, 'ckpt', default=tree(7))
    for call in (self.resume, lambda: checkpoints.all_steps(self.tmp)):
      with self.assertSays('best_3', 'ckpt_7', error=Error):
        call()
    self.assertEqual(checkpoints.load(self.tmp / 'best_3'), tree(3))

  def test_the_usual_names_win_over_another_prefix(self):
    checkpoints.save(self.tmp / 'checkpoint_5', tree(5))
    self.flax_steps('export_', [5])
    with self.assertNoWarnings():
      self.assertEqual(self.resume().path.name, 'checkpoint_5')
    self.flax_steps('export_', [900])
    with self.assertWarnsRegex(UserWarning, 'export_900'):
      self.assertEqual(self.resume().step, 5)

  def test_orbax_step_with_several_items_loads_as_one_tree(self):
    self.orbax_step(7, model=tree(1), layer_1=tree(2), data={'position': 3})
    with self.assertWarnsRegex(UserWarning, 'and not data'):
      for path in (self.tmp, self.tmp / '7'):
        self.assertEqual(checkpoints.inspect(path).step, 7)
        self.assertEqual(
          checkpoints.load(path), {'model': tree(1), 'layer_1': tree(2)}
        )
    self.assertEqual(checkpoints.load(self.tmp / '7/model'), tree(1))

  def test_only_the_state_item_is_loaded_if_there_is_one(self):
    self.orbax_step(7, state=tree(1), ema=tree(2))
    with self.assertWarnsRegex(UserWarning, 'only state .* not ema'):
      self.assertEqual(checkpoints.load(self.tmp), tree(1))

  def test_separate_checkpoints_are_neither_steps_nor_items(self):
    checkpoints.save(self.tmp / 'seed_1', tree(1))
    checkpoints.save(self.tmp / 'seed_2', tree(2))
    with self.assertSays('several', 'seed_1, seed_2', error=Error):
      self.resume()
    saver = ocp.Checkpointer(ocp.PyTreeCheckpointHandler())
    for name in ('best', 'last'):
      saver.save(self.tmp / 'exp_3' / name, tree(1))
    with self.assertSays('several', 'best, last', error=Error):
      checkpoints.load(self.tmp / 'exp_3')


class FreshStartTest(TestCase):
  def test_logs_configs_and_data_are_not_weights(self):
    for name in [
      'logs_1/events.out.tfevents.123.host',
      'events.out.tfevents.123',
      'config.gin',
      'manifest.json',
      'metrics.jsonl',
      'slurm-123.out',
      'log.1',
      'stdout',
      'version_0/hp.yaml',
      'model_config.json',
      'checkpoints/notes.txt',
      'wandb/run-1/run-1.wandb',
      'code.zip',
      'training_args.bin',
      'data/shard0.bin',
      'train.bin',
      'samples/step_100.npy',
      'metrics.npz',
      'tokenizer.model',
      'spiece.model',
      '.git/objects/model.pt',
      '3.orbax-checkpoint-tmp/default/_METADATA',
      'checkpoint_4.tmp-17/w/.zarray',
    ]:
      self.put(name)
    for name in ('config.pkl', 'model_config.pkl', 'hparams.pkl', 'logs/a.pkl'):
      self.put(name, pickle.dumps({'rate': 0.1}))
    (self.tmp / 'wandb/latest').symlink_to('gone')
    (self.tmp / 'wandb/circle').symlink_to(self.tmp)
    with self.assertNoWarnings():
      self.assertEqual(checkpoints.all_steps(self.tmp), [])
      self.assertFalse(self.resume().restored)

  @parameterized.parameters(
    'checkpoint-500/model.safetensors',
    'lightning_logs/version_0/checkpoints/epoch=1.ckpt',
    'out/pytorch_model-00001-of-00002.bin',
    'global_step5/mp_rank_00_model_states.pt',
    'step_5/__0_0.distcp',
    'tf/ckpt-5.data-00000-of-00001',
    'a/b/c/d/e/f/LAST.PTH',
    'checkpoint_5/target.kernel/.zarray',
    'checkpoint_5/weights.h5',
    'runs/a/5/default/_METADATA',
    'logs/model.eqx',
    'train/best.npz',
    'logs/train_state.pkl',
    'model_loss=0.3.npz',
    'ViT-B_16.npz',
    'checkpoint.tar.gz',
    'model.keras',
  )
  def test_weights_of_any_framework_prevent_a_fresh_start(self, name):
    self.put(name)
    with self.assertSays(name.split('/')[0], error=Error):
      self.resume()

  @parameterized.parameters('best', 'out/model_5', 'logs/a/checkpoint')
  def test_weights_without_a_suffix_prevent_a_fresh_start(self, name):
    for content in (STATE_DICT, pickle.dumps(tree(1))):
      self.put(name, content)
      with self.assertSays(name, error=Error):
        self.resume()

  def test_steps_in_a_subfolder_prevent_a_fresh_start(self):
    checkpoints.save(self.tmp / 'a/b/checkpoint_1', tree(1))
    with self.assertSays('a/b/checkpoint_1', error=Error):
      self.resume()

  def test_an_unfinished_save_only_warns_unless_it_is_pinned(self):
    checkpoints.save(self.tmp / 'checkpoint_1', tree(1))
    (self.tmp / 'checkpoint_1/manifest.json').unlink()
    with warnings.catch_warnings(record=True, action='always') as seen:
      self.assertFalse(self.resume().restored)
    self.assertIn('unfinished', str(seen[0].message))
    self.put('checkpoint_1/PINNED')
    with self.assertSays('checkpoint_1 is pinned', error=Error):
      self.resume()


class StepByNameTest(support.TestCase):
  def test_step_argument_follows_the_name_not_the_stored_step(self):
    for name in ('epoch0.5', 'epoch2'):
      data = serialization.to_bytes({'step': np.int32(700), 'name': name})
      (self.tmp / name).write_bytes(data)
    for step in (0.5, 2):
      self.assertEqual(checkpoints.inspect(self.tmp, step=step).step, step)
      self.assertEqual(
        checkpoints.load(self.tmp, step=step)['name'], f'epoch{step}'
      )
