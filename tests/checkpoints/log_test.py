"""Tests `PytreeLog`, on a disk and in buckets."""

import jax.numpy as jnp

from tests import stores
from trainstate import checkpoints

Error = checkpoints.CheckpointError


class LogCase(stores.TestCase):
  @property
  def path(self):
    return self.root / 'log'

  def log(self, *steps, path=None):
    log = checkpoints.PytreeLog(path or self.path)
    for step in steps:
      log.append(step, {'x': jnp.full(2, step)})
    return log

  def steps(self, path=None):
    records = self.log(path=path).read()
    for step, tree in records:
      self.assertEqual(tree['x'].tolist(), [step, step])
    return [step for step, _ in records]


@stores.everywhere
class LogTest(LogCase):
  def test_records_keep_the_order_of_appending(self):
    self.assertEqual(self.steps(), [])
    self.log().truncate(0)
    self.log(5, -1, 5, *range(12))
    self.assertEqual(self.steps(), [5, -1, 5, *range(12)])

  def test_truncate_drops_the_records_after_a_step(self):
    self.log(1, 2, 1, 3).truncate(1)
    self.log(2)
    self.assertEqual(self.steps(), [1, 2])
    self.log().truncate(0)
    self.assertEqual(self.steps(), [])

  def test_two_objects_can_append_to_the_same_log(self):
    first = self.log(1)
    self.log(2)
    first.append(3, {'x': jnp.full(2, 3)})
    self.assertEqual(self.steps(), [1, 2, 3])
    self.log().truncate(1)
    first.append(4, {'x': jnp.full(2, 4)})
    self.assertEqual(self.steps(), [1, 4])

  def test_damage_before_the_last_record_raises(self):
    self.log(1, 2)
    file = (stores.files(self.path) or [self.path])[0]
    data = bytearray(stores.read(file))
    data[60] ^= 1
    stores.write(file, bytes(data))
    with self.assertSays('damaged', error=Error):
      self.steps()

  def test_other_files_are_left_alone(self):
    for path, file in (('file', 'file'), ('folder', 'folder/file')):
      stores.write(self.root / file, b'notes')
      with self.assertSays('not a PytreeLog', error=Error):
        self.log(1, path=self.root / path)
      self.assertEqual(stores.read(self.root / file), b'notes')
    self.assertLen(stores.files(self.root), 2)


class FileTest(LogCase):
  def test_half_written_last_record_is_ignored_and_replaced(self):
    self.log(1)
    first = len(self.path.read_bytes())
    self.log(2)
    content = self.path.read_bytes()
    for length in range(len(content)):
      self.path.write_bytes(content[:length])
      self.log(3)
      self.assertEqual(self.steps(), [1, 3] if length >= first else [3])


@stores.on_buckets
class BucketTest(LogCase):
  def test_an_append_costs_the_same_however_long_the_log(self):
    log, costs = self.log(0), []
    for _ in range(12):
      with stores.requests() as rows:
        log.append(1, {'x': jnp.ones(2)})
      costs.append((len(rows), sum(row['sent'] for row in rows)))
    self.assertEqual(set(costs), {(2, costs[0][1])})

  def test_a_lost_reply_adds_the_record_once(self):
    with stores.requests(dict(match='^(PUT|POST)', do='drop_reply', skip=1)):
      self.log(1, 2, 3)
    self.assertEqual(self.steps(), [1, 2, 3])

  def test_interrupted_truncate_is_finished_by_the_next_append(self):
    log = self.log(1, 2, 3, 4)
    with stores.requests(dict(match='^DELETE .*02$', do=403)):
      self.assertRaises(Error, log.truncate, 1)
    self.assertEqual(self.steps(), [1])
    self.log(5)
    self.assertEqual(self.steps(), [1, 5])
    self.assertLen(stores.files(self.path), 2)

  def test_a_missing_record_is_an_error(self):
    self.log(1, 2, 3)
    self.storage.delete(stores.files(self.path)[1])
    with self.assertSays('000000000001 is missing', error=Error):
      self.steps()

  def test_log_can_be_copied_between_disk_and_bucket(self):
    for source, target in ((self.tmp, self.root), (self.root, self.tmp)):
      self.log(1, 2, 3, path=source / source.name)
      copy = stores.copy(source / source.name, target / 'copy')
      self.log(path=copy).truncate(2)
      self.log(4, 5, path=copy)
      self.assertEqual(self.steps(copy), [1, 2, 4, 5])
