"""Tests T5X's checkpointers, checkpoint functions and state initializer."""

import functools

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import tensorboardX

from tests import support
from trainstate import checkpoint_utils
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import state_utils
from trainstate import testing
from trainstate import utils

Error = checkpoints.CheckpointError
NEW = {**support.SPECS, 'head': ((8,), ('mlp',))}


class T5xCase(support.TestCase):
  def setUp(self):
    super().setUp()
    self.partitioner = support.partitioner(2, 4)
    self.state = support.stepped(support.make_state(seed=1))

  def checkpointer(
    self, *steps, cls=checkpoints.Checkpointer, state=None, **options
  ):
    result = cls(
      support.abstract(state or self.state),
      self.partitioner,
      str(self.tmp),
      **options,
    )
    for step in steps:
      result.save(self.state.replace_step(jnp.int32(step)))
    return result


class CheckpointerTest(T5xCase):
  def test_keeps_the_latest_steps_and_restores_them_sharded(self):
    checkpointer = self.checkpointer(0, 1, 5, keep=2)
    self.assertEqual(
      (checkpointer.all_steps(), checkpointer.latest_step()), ([1, 5], 5)
    )
    restored = checkpointer.restore(step=1)
    testing.assert_states_equal(restored, self.state)
    self.assertEqual(
      restored.params['mlp']['bias'].sharding.spec, jax.P('model')
    )
    self.assertEqual(
      checkpointer.restore(path=checkpoints.find_checkpoint(self.tmp)).step, 5
    )
    self.checkpointer(6)  # The first one holds no lock between its saves.
    with self.assertSays('At most one of `step` or `path`'):
      checkpointer.restore(step=1, path=self.tmp)

  def test_restores_numpy_arrays_if_params_are_not_on_devices(self):
    self.partitioner = support.partitioner(2, 4, params_on_devices=False)
    restored = self.checkpointer(1).restore()
    self.assertIsInstance(restored.params['mlp']['bias'], np.ndarray)
    testing.assert_states_equal(restored, self.state)

  @parameterized.parameters((None, 'bfloat16'), ('float32', 'float32'))
  def test_dtypes_apply_to_the_parameters(self, restore_dtype, expected):
    restored = self.checkpointer(
      1, save_dtype=jnp.bfloat16, restore_dtype=restore_dtype
    ).restore()
    params = jax.tree.map(
      lambda x: x.astype('bfloat16').astype(expected), self.state.params
    )
    testing.assert_states_equal(restored, self.state.replace_params(params))

  def test_fallback_state_fills_what_transformations_remove(self):
    def without_slots(state_dict, infos):
      self.assertEqual(infos['target']['mlp']['bias'].shape, (24,))
      return {
        **state_dict,
        'state': {'step': state_dict['state']['step']},
      }, infos

    self.checkpointer().save(self.state, [without_slots])
    fresh = support.make_state(specs=NEW)
    checkpointer = self.checkpointer(state=fresh)
    with self.assertSays('Not in the checkpoint', error=Error):
      checkpointer.restore()
    rename = functools.partial(
      state_utils.apply_assignment_map,
      assignment_map=[('target/mlp/bias', None)],
    )
    restored = checkpointer.restore(
      state_transformation_fns=[rename], fallback_state=fresh.state_dict()
    )
    params = {**fresh.params, 'embed': self.state.params['embed']}
    params['mlp'] = {
      **params['mlp'],
      'kernel': self.state.params['mlp']['kernel'],
    }
    testing.assert_states_equal(
      restored, fresh.replace_params(params).replace_step(self.state.step)
    )
    self.assertEqual(restored.params['head'].sharding.spec, jax.P('model'))

  def test_tensorflow_checkpoints_and_plain_iterators_raise(self):
    with self.assertSays('TensorFlow', error=Error):
      self.checkpointer().restore_from_tf_checkpoint('x')
    with self.assertSays('TensorFlow', error=Error):
      self.checkpointer(dataset_iterator=iter([]))

  @parameterized.parameters((True, [2, 3, 4, 6]), (False, [2, 4, 6]))
  def test_best_steps_are_ranked_by_tensorboard_files(
    self, keep_without_metrics, expected
  ):
    with tensorboardX.SummaryWriter(str(self.tmp / 'train')) as writer:
      for step, accuracy in {1: 0.2, 2: 0.9, 4: 0.1, 5: 0.3, 6: 0.1}.items():
        writer.add_scalar('accuracy', accuracy, step)
    checkpointer = self.checkpointer(
      *range(1, 7),
      cls=checkpoints.SaveBestCheckpointer,
      keep=1,
      force_keep_period=4,
      keep_checkpoints_without_metrics=keep_without_metrics,
    )
    self.assertEqual(checkpointer.all_steps(), expected)

  def test_manager_saves_once_in_each_period(self):
    manager = checkpoints.OrbaxCheckpointManagerInterface(
      self.tmp, self.state, self.partitioner, keep=2, period=2
    )
    saved = [
      manager.save(self.state.replace_step(n), force=False)
      for n in (1, 2, 2, 4, 6)
    ]
    self.assertEqual(saved, [False, True, False, True, True])
    self.assertEqual(manager.restore().step, 6)
    manager.close()
    self.assertEqual(manager.all_steps(), [4, 6])


class FunctionsTest(T5xCase):
  def test_finds_checkpoint_paths_and_types(self):
    self.assertEqual(
      checkpoints.get_checkpoint_dir('run', 7, 3), 'run/checkpoint_007'
    )
    self.assertEqual(
      checkpoints.get_step_from_checkpoint_dir('run/checkpoint_7/'), ('run', 7)
    )
    self.assertIsNone(checkpoints.latest_step(self.tmp / 'none'))
    run = support.reference() / 'checkpoints/native_adafactor'
    self.assertEqual(
      checkpoints.find_checkpoint(run), f'{run}/checkpoint_3/checkpoint'
    )
    types = checkpoint_utils.CheckpointTypes
    with self.assertWarns(UserWarning):
      self.assertIs(
        checkpoint_utils.detect_checkpoint_type(run, types.ORBAX), types.T5X
      )
    (self.tmp / 'model.ckpt-1.index').touch()
    self.assertIs(
      checkpoint_utils.detect_checkpoint_type(self.tmp / 'model.ckpt-1'),
      types.T5X_TF,
    )
    (self.tmp / 'checkpoint').write_text(
      'model_checkpoint_path: "model.ckpt-1"'
    )
    self.assertIs(
      checkpoint_utils.detect_checkpoint_type(self.tmp / 'checkpoint'),
      types.T5X_TF,
    )
    self.assertIs(
      checkpoint_utils.detect_checkpoint_type(checkpoints.find_checkpoint(run)),
      types.T5X,
    )

  def test_get_local_data_returns_the_first_shard(self):
    array = jax.device_put(
      jnp.arange(8), jax.NamedSharding(self.partitioner.mesh, jax.P('model'))
    )
    self.assertEqual(checkpoints.get_local_data(array).tolist(), [0, 1])
    self.assertEqual(jax.jit(utils.get_local_data)(array).shape, (8,))
    self.assertEqual(utils.get_local_data('text'), 'text')
    self.assertIsInstance(jax.tree.structure([]), checkpoints.PyTreeDef)

  def test_load_applies_functions_and_dtype(self):
    self.checkpointer(1)
    tree = checkpoints.load_t5x_checkpoint(
      self.tmp,
      None,
      [lambda tree, _: {'target': tree['target']['mlp']}],
      restore_dtype='float16',
    )
    testing.assert_states_equal(
      tree['target'], jax.tree.map(jnp.float16, self.state.params['mlp'])
    )

  def test_pinned_step_is_not_removed(self):
    self.checkpointer(1)
    folder = self.tmp / 'checkpoint_1'
    (folder / 'train_ds-000-of-001').touch()
    checkpoint_utils.remove_dataset_checkpoint(folder, 'train_ds')
    self.assertEmpty(list(folder.glob('train_ds*')))
    checkpoint_utils.pin_checkpoint(folder)
    checkpoint_utils.remove_checkpoint_dir(folder)
    self.assertEqual(checkpoints.all_steps(self.tmp), [1])
    checkpoint_utils.unpin_checkpoint(folder)
    checkpoint_utils.remove_checkpoint_dir(folder)
    self.assertFalse(folder.exists())


class InitializerTest(T5xCase):
  def initializer(self, specs=support.SPECS):
    def init_fn(rng, input_shapes, input_types):
      self.assertEqual((input_shapes, input_types), ({'x': (1,)}, None))
      return support.variables(specs)

    return utils.TrainStateInitializer(
      optimizers.adam(0.1), init_fn, {'x': (1,)}, self.partitioner
    )

  def test_mode_selects_the_latest_step_or_all_steps(self):
    initializer, rng = self.initializer(), jax.random.PRNGKey(0)
    config = functools.partial(utils.RestoreCheckpointConfig, self.tmp)
    self.assertIsNone(initializer.from_checkpoint([config()]))
    testing.assert_states_equal(
      initializer.from_checkpoint_or_scratch([config()], init_rng=rng),
      support.make_state(),
    )
    self.checkpointer(0, 1)
    testing.assert_states_equal(
      initializer.from_checkpoint_or_scratch([config()], init_rng=rng),
      self.state,
    )
    self.assertEqual(
      [
        s.step
        for s, _ in initializer.from_checkpoints([config('all'), config()])
      ],
      [0, 1],
    )
    with self.assertSays('Expected at most 1 checkpoint'):
      initializer.from_checkpoint([config('all')])
    with self.assertSays("must be one of ('specific', 'latest', 'all')"):
      config('newest')

  def test_missing_folder_gives_a_warning_and_no_state(self):
    config = utils.RestoreCheckpointConfig(self.tmp / 'typo')
    with self.assertWarnsRegex(UserWarning, 'nothing to restore.*typo'):
      self.assertIsNone(self.initializer().from_checkpoint([config]))

  def test_fallback_to_scratch_initialises_new_leaves(self):
    self.checkpointer(1)
    config = utils.RestoreCheckpointConfig(
      self.tmp / 'checkpoint_1',
      'specific',
      [('state/.*', None)],
      fallback_to_scratch=True,
    )
    state = self.initializer(NEW).from_checkpoint(
      [config], init_rng=jax.random.PRNGKey(0)
    )
    fresh = support.make_state(specs=NEW)
    testing.assert_states_equal(
      state, fresh.replace_params({**fresh.params, **self.state.params})
    )
