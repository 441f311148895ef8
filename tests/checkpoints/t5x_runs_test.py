"""Tests retention, repeated saves and data positions in T5X's classes."""

import functools
import json
import math
import shutil

from absl.testing import parameterized
import jax
import numpy as np
import optax
import pytest
import tensorboardX
from tensorboardX.proto import summary_pb2

from tests import support
from tests.checkpoints import file_iterators_test
import trainstate
from trainstate import checkpoint_utils
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import testing
from trainstate import utils
from trainstate.checkpoints._t5x import _keeping

Error = checkpoints.CheckpointError
Counter = file_iterators_test.Counter
RUNS = json.loads((support.DATA / 't5x_retention.json').read_text())
METRIC = 'train/accuracy'


@functools.cache
def at(step, value=1.0):
  variables = {'params': {'w': np.full(4, value, np.float32)}}
  state = trainstate.TrainState.create(optimizers.sgd(0.1), variables)
  return state.replace_step(np.int32(step))


def checkpointer(folder, cls=checkpoints.Checkpointer, **options):
  return cls(at(0), support.partitioner(1, 1), folder, **options)


class RetentionTest(support.TestCase):
  def kept(self, folder, saves, **options):
    saver = checkpointer(folder, checkpoints.SaveBestCheckpointer, **options)
    for step, metric in saves:
      saver.save(at(step), metrics=None if metric is None else {METRIC: metric})
    return saver.all_steps()

  def test_policy_keeps_the_same_steps_as_t5x_in_all_recorded_runs(self):
    self.assertLen(RUNS, 100)
    for run in RUNS:
      policy = _keeping.policy(
        self.tmp, metric_name_to_monitor=METRIC, **run['options']
      )
      steps = {}
      for step, metric in run['saves']:
        steps[step] = {} if metric is None else {METRIC: metric}
        for surplus in () if policy.keeps_all else policy.surplus(steps):
          del steps[surplus]
      self.assertEqual(list(steps), run['kept'], run)

  def check_runs(self, runs):
    for index, run in enumerate(runs):
      kept = self.kept(self.tmp / str(index), run['saves'], **run['options'])
      self.assertEqual(kept, run['kept'], run)

  def test_saves_leave_the_same_steps_as_t5x_in_some_recorded_runs(self):
    self.check_runs(RUNS[::14])

  @pytest.mark.slow
  def test_saves_leave_the_same_steps_as_t5x_in_all_recorded_runs(self):
    self.check_runs(RUNS)

  @parameterized.parameters('min', 'max')
  def test_nan_ranks_last_and_the_later_step_wins_a_tie(self, mode):
    saves = [(1, 0.5), (2, 0.5), (3, math.nan), (4, 0.5)]
    self.assertEqual(
      self.kept(self.tmp, saves, keep=1, metric_mode=mode), [2, 4]
    )

  def test_last_healthy_step_is_kept_in_addition_to_the_best(self):
    saver = checkpointer(self.tmp, checkpoints.SaveBestCheckpointer, keep=1)
    for step, value in {1: 1.0, 2: 1.0, 3: math.nan, 4: math.nan}.items():
      saver.save(at(step, value), metrics={METRIC: -step})
    self.assertEqual(saver.all_steps(), [1, 2, 4])

  def test_a_metric_that_is_logged_after_its_save_counts(self):
    saver = checkpointer(self.tmp, checkpoints.SaveBestCheckpointer, keep=1)
    for step, accuracy in {1: 0.25, 2: 0.75, 3: 0.5, 4: 1}.items():
      saver.save(at(step))
      folder = str(self.tmp / 'train')
      with tensorboardX.SummaryWriter(folder, filename_suffix=str(step)) as log:
        log.add_scalar('accuracy', accuracy, step)
    self.assertEqual(saver.all_steps(), [2, 4])
    self.assertEqual(
      checkpoints.populate_metrics_for_steps(self.tmp, METRIC, [1, 3, 9]),
      {1: 0.25, 3: 0.5},
    )

  def test_metric_is_read_from_a_tensor_as_tensorflow_2_logs_it(self):
    tensors = [
      dict(dtype='DT_FLOAT', tensor_content=np.float32(0.25).tobytes()),
      dict(dtype='DT_DOUBLE', tensor_content=np.float64(0.5).tobytes()),
      dict(dtype='DT_FLOAT', float_val=[0.75]),
    ]
    log = tensorboardX.FileWriter(str(self.tmp / 'eval/task'))
    for step, tensor in enumerate(tensors):
      value = dict(tag='text/bleu', tensor=tensor)
      log.add_summary(summary_pb2.Summary(value=[value]), step)
    log.close()
    found = checkpoints.populate_metrics_for_steps(
      self.tmp, 'eval/task/text/bleu', range(3)
    )
    self.assertEqual(found, {0: 0.25, 1: 0.5, 2: 0.75})

  def test_damaged_event_file_gives_a_warning_and_no_wrong_metric(self):
    with tensorboardX.SummaryWriter(str(self.tmp / 'train')) as log:
      log.add_scalar('accuracy', 0.25, 1)
      log.add_scalar('accuracy', 0.75, 2)
    (file,) = (self.tmp / 'train').iterdir()
    good, bad = np.float32(0.75).tobytes(), np.float32(0.125).tobytes()
    file.write_bytes(file.read_bytes().replace(good, bad))
    with self.assertWarnsRegex(UserWarning, 'is damaged'):
      found = checkpoints.populate_metrics_for_steps(self.tmp, METRIC, [1, 2])
    self.assertEqual(found, {1: 0.25})


class AttributesTest(support.TestCase):
  def test_setting_keep_folder_or_dtype_affects_later_calls(self):
    saver = checkpointer(self.tmp / 'a', keep=1)
    saver.save(at(1))
    saver.keep = 2
    saver.save(at(2))
    saver.save(at(3))
    self.assertEqual(saver.all_steps(), [2, 3])
    saver.checkpoints_dir, saver.restore_dtype = self.tmp / 'b', 'bfloat16'
    saver.save(at(1))
    self.assertEqual(checkpoints.all_steps(self.tmp / 'b'), [1])
    self.assertEqual(saver.restore().params['w'].dtype, 'bfloat16')
    saver.keep = -1
    with self.assertSays('`keep` is -1', error=Error):
      saver.save(at(2))

  def test_setting_the_metric_mode_affects_later_saves(self):
    saver = checkpointer(self.tmp, checkpoints.SaveBestCheckpointer)
    for step in (1, 2, 3):
      saver.save(at(step), metrics={METRIC: step})
    saver.keep, saver._metric_mode = 1, 'min'
    saver.save(at(4))
    self.assertEqual(saver.all_steps(), [1, 4])

  def test_keep_dataset_checkpoints_warns_if_there_is_an_iterator(self):
    with self.assertNoWarnings():
      checkpointer(self.tmp, keep_dataset_checkpoints=1).save(at(1))
    saver = checkpointer(self.tmp, dataset_iterator=Counter())
    saver.keep_dataset_checkpoints = 1
    with self.assertWarnsRegex(UserWarning, 'keep_dataset_checkpoints'):
      saver.save(at(2))
    self.assertEqual(saver.all_dataset_checkpoint_steps(), [2])

  @parameterized.parameters(0.125, None)
  @pytest.mark.filterwarnings('ignore:The `learning_rate` of this step')
  def test_setting_optax_optimizer_changes_a_jitted_step(self, rate):
    params = {'w': np.ones(1, np.float32)}
    step = jax.jit(lambda x: x.apply_gradient(params, learning_rate=0.125))
    old, new = optimizers.sgd(rate), optimizers.sgd(rate)
    new.optax_optimizer = optax.sgd(0.5)
    self.assertEqual(step(old.create(params)).target['w'], 0.875)
    self.assertEqual(step(new.create(params)).target['w'], 0.5)

  def test_from_scratch_uses_train_state_axes_that_were_set(self):
    initializer = utils.TrainStateInitializer(
      optimizers.sgd(0.1),
      lambda **_: support.variables({'w': ((8,), ('embed',))}),
      {},
      support.partitioner(2, 4),
    )
    axes = initializer.train_state_axes
    initializer.train_state_axes = axes.replace_params({'w': jax.P('model')})
    state = initializer.from_scratch(jax.random.PRNGKey(0))
    self.assertEqual(state.params['w'].sharding.shard_shape((8,)), (2,))


def legacy_manager(folder, dataset_iterator=None, **options):
  return utils.LegacyCheckpointManager(
    save_cfg=utils.SaveCheckpointConfig(save_dataset=True, **options),
    restore_cfg=utils.RestoreCheckpointConfig(folder, restore_dataset=True),
    train_state_shape=at(0),
    partitioner=support.partitioner(1, 1),
    ds_iter=dataset_iterator,
    model_dir=folder,
  )


def manager(folder, **options):
  return checkpoints.OrbaxCheckpointManagerInterface(
    folder, at(0), support.partitioner(1, 1), **options
  )


class SavingAgainTest(support.TestCase):
  @parameterized.named_parameters(
    ('checkpointer', functools.partial(checkpointer, save_dtype='bfloat16')),
    (
      'best',
      functools.partial(checkpointer, cls=checkpoints.SaveBestCheckpointer),
    ),
    ('manager', manager),
    ('legacy', legacy_manager),
    (
      'legacy_with_a_class',
      functools.partial(
        legacy_manager, checkpointer_cls=checkpoints.SaveBestCheckpointer
      ),
    ),
  )
  def test_same_state_changes_nothing_and_another_state_raises(self, make):
    saver = make(self.tmp, dataset_iterator=Counter(3))
    self.addCleanup(getattr(saver, 'close', int))
    saver.save(at(1))
    getattr(saver, 'wait_until_finished', int)()
    files = sorted(self.tmp.glob('checkpoint_1/**/*'))
    with self.assertNoWarnings():
      self.assertFalse(saver.save(jax.tree.map(np.copy, at(1))))
    with self.assertSays('other content', 'remove_checkpoint_dir', error=Error):
      saver.save(at(1, 2.0))
    self.assertEqual(sorted(self.tmp.glob('checkpoint_1/**/*')), files)

  def test_unforced_save_raises_if_a_due_step_holds_another_state(
    self,
  ):
    checkpointer(self.tmp).save(at(4))
    saver = manager(self.tmp, period=2)
    self.addCleanup(saver.close)
    for state in (at(2), at(3), at(4)):
      self.assertFalse(saver.save(state, force=False))
    with self.assertSays('other content', error=Error):
      saver.save(at(4, 2.0), force=False)

  def test_state_restored_in_another_dtype_is_not_saved_again(self):
    checkpointer(self.tmp).save(at(1, 0.1))
    resumed = manager(self.tmp, restore_dtype='bfloat16')
    self.assertFalse(resumed.save(resumed.restore()))


class LegacyTest(support.TestCase):
  def test_manager_saves_and_restores_the_state_and_the_data(self):
    legacy_manager(self.tmp, Counter(7), dtype='bfloat16').save(at(1))
    data, config = Counter(), utils.RestoreCheckpointConfig(self.tmp)
    reader = legacy_manager(self.tmp, data)
    state = reader.restore([self.tmp / 'checkpoint_1'], config)
    self.assertEqual((state.params['w'].dtype, data.position), ('bfloat16', 7))
    self.assertIsNone(reader.restore([], config))

  def test_checkpointer_saves_and_restores_with_metadata(self):
    inner = checkpointer(self.tmp)
    both = utils.LegacyCheckpointer(
      save_checkpointer=inner, restore_checkpointer=inner
    )
    both.save('unused', at(1, 3.0), custom_metadata={'a': 1})
    testing.assert_states_equal(both.restore(self.tmp), at(1, 3.0))
    self.assertEqual(checkpoints.inspect(self.tmp).metadata, {'a': 1})
    with self.assertSays('`save_checkpointer`', error=Error):
      utils.LegacyCheckpointer(restore_checkpointer=inner).save('', at(2))


class FlatCounter(Counter):
  def save(self, filename):
    filename.with_name(f'{filename.name}.index').write_text(str(self.position))

  def restore(self, filename):
    self.position = int(
      filename.with_name(f'{filename.name}.index').read_text()
    )


class T5xFolderTest(support.TestCase):
  def copy(self, name):
    step = support.reference() / 'checkpoints' / name / 'checkpoint_3'
    return shutil.copytree(step, self.tmp / step.name)

  @parameterized.parameters(
    ('native_adafactor', '.'),
    ('t5x_orbax_2023', 'dataset'),
    ('t5x_orbax_ocdbt', 'dataset'),
  )
  def test_the_data_resumes_from_the_files_of_t5x(self, name, item):
    step, data = self.copy(name), FlatCounter()
    variables = {'params': checkpoints.load(step)['target']}
    state = trainstate.InferenceState.create(variables)
    reader = checkpoints.Checkpointer(
      state, support.partitioner(1, 1), self.tmp, data
    )
    self.assertEqual(reader.all_dataset_checkpoint_steps(), [])
    (step / item).mkdir(exist_ok=True)
    (step / item / 'train_ds-000-of-002.index').write_text('1')
    with self.assertSays('train_ds-000-of-001', '`dataset_iterator`'):
      reader.restore()
    handler = checkpoints.DatasetCheckpointHandler('train_ds-000-of-001', True)
    handler.save(step / item, checkpoints.DatasetArgs(FlatCounter(41)))
    self.assertEqual(reader.all_dataset_checkpoint_steps(), [3])
    with self.assertNoWarnings():
      reader.restore()
    self.assertEqual(data.position, 41)
    args = checkpoints.DatasetArgs(FlatCounter())
    self.assertEqual(handler.restore(step / item, args).position, 41)

  @parameterized.parameters(
    ('native_adafactor', 'T5X', 'checkpoint', ['checkpoint']),
    ('t5x_orbax_2023', 'ORBAX', 'state/checkpoint', ['checkpoint']),
    (
      't5x_orbax_2023',
      'ORBAX',
      'state/checkpoint',
      ['checkpoint', '_METADATA'],
    ),
    ('t5x_orbax_ocdbt', 'ORBAX', 'checkpoint', ['_METADATA']),
  )
  def test_type_is_detected_if_the_arrays_are_missing(
    self, name, kind, index, keep
  ):
    step = self.copy(name)
    for file in list(step.rglob('*')):
      if file.is_file() and file.name not in keep:
        file.unlink()
    for path in (self.tmp, step, step / index):
      self.assertEqual(checkpoint_utils.detect_checkpoint_type(path).name, kind)
