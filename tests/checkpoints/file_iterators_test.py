"""Tests data iterators that keep their position in files, as CLU's do."""

import json
import pathlib

from absl.testing import parameterized
from clu import data as clu_data
import jax
import numpy as np
import pytest

from tests import hosts
from tests import stores
from tests import support
from trainstate import checkpoints
from trainstate import utils
from trainstate.checkpoints._formats.native import manifest

Error = checkpoints.CheckpointError
TREE = {'w': np.arange(4.0)}


class Counter(clu_data.DatasetIterator):
  """An iterator that saves several files, as TensorFlow's do."""

  SUFFIXES = ('.index', '.data-00000-of-00001', '/shards/0')

  def __init__(self, position=0, rows=8):
    self.position, self._rows = position, rows

  def __next__(self):
    self.position += 1
    return {'x': np.full((self._rows, 2), self.position, np.int32)}

  @property
  def element_spec(self):
    return {'x': clu_data.ArraySpec(np.int32, (self._rows, None))}

  def save(self, filename):
    (filename / 'shards').mkdir(parents=True)
    pathlib.Path(f'{filename}.empty').touch()
    for suffix in self.SUFFIXES:
      pathlib.Path(f'{filename}{suffix}').write_text(f'at {self.position}')

  def restore(self, filename):
    assert pathlib.Path(f'{filename}.empty').read_bytes() == b''
    (text,) = {
      pathlib.Path(f'{filename}{x}').read_text() for x in self.SUFFIXES
    }
    self.position = int(text.removeprefix('at '))


def save(run, *steps):
  with checkpoints.CheckpointManager(run) as manager:
    for step in steps:
      manager.save(step, TREE, iterator=Counter(10 * step))


def position(path, **options):
  counter = Counter()
  checkpoints.restore(path, TREE, iterator=counter, **options)
  return counter.position


@stores.everywhere(slow=True)
class RoundTripTest(stores.TestCase):
  def test_background_save_keeps_the_position_at_the_call(self):
    counter, other = Counter(41), support.Position(7)
    with checkpoints.CheckpointManager(self.root / 'run', keep=1) as manager:
      for step in (1, 2):
        manager.save(step, TREE, iterator={'a': counter, 'b': other})
        next(counter)
      again = {'a': Counter(), 'b': support.Position()}
      manager.restore(TREE, iterator=again)
      self.assertEqual(manager.all_steps(), [2])
    self.assertEqual((again['a'].position, again['b'].value), (42, 7))

  def test_convert_and_average_keep_the_files(self):
    run, copy = self.root / 'run', self.root / 'copy'
    save(run, 1, 2)
    for source in (run, [run / 'checkpoint_1', run / 'checkpoint_2']):
      checkpoints.convert(source, copy, overwrite=True)
      self.assertEqual(position(copy), 20)
      self.assertEqual(checkpoints.verify(copy)[0].status, 'intact')


class LocalTest(support.TestCase):
  def files(self, step):
    return sorted(self.tmp.glob(f'checkpoint_{step}/*/iterator.*'))

  @parameterized.named_parameters(
    ('changed', lambda file: file.write_text('at 21')),
    ('longer', lambda file: file.write_text('at 200')),
    ('deleted', pathlib.Path.unlink),
  )
  def test_damage_to_any_file_is_found(self, damage):
    save(self.tmp, 1, 2)
    self.assertLen(self.files(2), 4)
    for index in range(4):
      damage(self.files(2)[index])
      verdicts = checkpoints.verify(self.tmp)
      self.assertEqual([x.status for x in verdicts], ['intact', 'damaged'])
      with self.assertSays('data position', 'damaged', error=Error):
        position(self.tmp, step=2)
      with self.assertSays('data position', error=Error):
        checkpoints.convert(self.tmp / 'checkpoint_2', self.tmp / 'copy')
      with self.assertWarnsRegex(UserWarning, 'DAMAGED'):
        self.assertEqual(position(self.tmp), 10)
      save(self.tmp, 2)
      self.assertEqual(position(self.tmp), 20)

  @parameterized.parameters('name', 'file')
  def test_manifest_cannot_name_a_file_outside_its_folder(self, key):
    save(self.tmp, 1)
    file = self.tmp / 'checkpoint_1' / manifest.FILE
    content = json.loads(file.read_text())
    content['iterators'][0][0][key] = '../outside'
    file.write_bytes(manifest.encode(content))
    with self.assertSays('not inside its folder', error=Error):
      position(self.tmp)

  def test_iterator_may_write_no_file(self):
    class Stateless:
      restored = False

      def save(self, filename):
        pass

      def restore(self, filename):
        self.restored = not filename.exists()

    iterator = Stateless()
    with checkpoints.CheckpointManager(self.tmp) as manager:
      manager.save(1, TREE, iterator=iterator)
      manager.restore(TREE, iterator=iterator)
    self.assertTrue(iterator.restored)

  def test_restore_raises_for_another_kind_of_iterator(self):
    save(self.tmp, 1)
    with self.assertSays('with `restore`', 'Position lacks', error=Error):
      checkpoints.restore(self.tmp, TREE, iterator=support.Position())

  def test_prepared_iterator_gives_global_batches_and_resumes(self):
    partitioner = support.partitioner(4, 2)

    def prepared():
      return utils.prepare_train_iter(
        Counter(),
        partitioner=partitioner,
        checkpoint_cfg=None,
        data_layout=partitioner.get_data_layout(8),
      )

    first, second, state = prepared(), prepared(), support.make_state()
    self.assertEqual(next(first)['x'].sharding.shard_shape((8, 2)), (2, 2))
    checkpoints.Checkpointer(state, partitioner, self.tmp, first).save(state)
    checkpoints.Checkpointer(state, partitioner, self.tmp, second).restore()
    np.testing.assert_array_equal(second.peek()['x'], np.full((8, 2), 2))
    spec = {'x': jax.ShapeDtypeStruct((2,), np.int32)}
    self.assertEqual(
      utils.get_zeros_batch_like_spec(spec)['x'].tolist(), [0, 0]
    )


def saves_own_positions(index, run):
  with checkpoints.CheckpointManager(run) as manager:
    for step, at in ((1, 5), (2, 20 + index), (3, 30 + index)):
      manager.save(step, {'w': hosts.sharded(step)}, iterator=Counter(at))


def restores_own_position(index, run):
  counter = Counter()
  found = checkpoints.restore(run, {'w': hosts.sharded(0)}, iterator=counter)
  return [found.step, counter.position]


def joins_batches(index):
  partitioner = support.partitioner(2, 1)
  layout = partitioner.get_data_layout(8)
  batches = utils.prepare_train_iter(
    Counter(layout.shard_id, rows=4),
    partitioner=partitioner,
    checkpoint_cfg=None,
    data_layout=layout,
  )
  batch = next(batches)['x']
  return [batch.shape, int(batch.sum())]


def resumes_with_t5x_manager(index, run):
  partitioner, counter = support.partitioner(2, 1), Counter(20 + index)
  state = partitioner.init(support.make_state)
  manager = checkpoints.OrbaxCheckpointManagerInterface(
    run, state, partitioner, counter
  )
  saved = [manager.save(state), manager.save(state, force=False)]
  next(counter)
  manager.restore()
  manager.close()
  return [saved, counter.position]


@pytest.mark.slow
class HostsTest(support.TestCase):
  def test_each_host_resumes_its_own_position_from_a_bucket(self):
    run = stores.fresh_root('gcs')
    with hosts.Job(2) as job:
      self.assertEqual(
        job.call(resumes_with_t5x_manager, run),
        [[[True, False], 20], [[True, False], 21]],
      )

  def test_each_host_has_its_own_files(self):
    with hosts.Job(2) as job:
      job.call(saves_own_positions, self.tmp)
      self.assertEqual(
        job.call(restores_own_position, self.tmp), [[3, 30], [3, 31]]
      )
      next(self.tmp.glob('checkpoint_3/*/iterator.1.0')).write_text('at 99')
      self.assertEqual(
        job.call(restores_own_position, self.tmp), [[2, 20], [2, 21]]
      )
      self.assertEqual(job.call(joins_batches), [[[8, 2], 24]] * 2)
    counter, target = Counter(), {'w': hosts.numbers(0, (12, 12))}
    checkpoints.restore(self.tmp, target, step=1, iterator=counter)
    self.assertEqual(counter.position, 5)
    with self.assertSays('positions for 2 processes', error=Error):
      checkpoints.restore(self.tmp, target, step=2, iterator=counter)
