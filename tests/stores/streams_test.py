"""Large transfers use many connections at once, in bounded memory."""

import tracemalloc
from unittest import mock

from absl.testing import parameterized
import numpy as np

from tests import stores
from tests.checkpoints import failing
from tests.stores import storage_test
from trainstate import checkpoints
from trainstate import testing
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._formats.native import layout
from trainstate.checkpoints._save import _snapshot
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _bulk

MIB, GIB = 1 << 20, 1 << 30
LARGE = 256 << 10


def weights(count, size):
  return {f'w{i}': storage_test.noise(size, i) for i in range(count)}


@stores.on_buckets
class StreamsTest(stores.TestCase):
  def setUp(self):
    super().setUp()
    # A client of its own, which remembers no other test's failure.
    storage = type(self.storage)(stores.BUCKET)
    self.enter_context(failing.mounted(self.root, storage))

  def streams(self, work, count, size=LARGE):
    """Runs `work`, and asserts that it has `count` large transfers at once."""
    with stores.requests(gather=(count, size)) as rows:
      result = work()
    self.assertGreaterEqual(stores.streams(rows, size), count)
    return result, rows

  @parameterized.parameters(False, True)
  def test_save_and_restore_use_64_streams(self, through_python):
    self.enter_context(mock.patch.object(_bulk, '_forked', through_python))
    tree = weights(2, 36 * MIB)
    self.streams(lambda: checkpoints.save(self.root, tree), 64)
    restored, _ = self.streams(lambda: checkpoints.restore(self.root, tree), 64)
    testing.assert_states_equal(restored.state, tree)

  @parameterized.parameters('trainstate', 'orbax', 'safetensors', 'msgpack')
  def test_convert_writes_and_reads_on_16_streams(self, to):
    tree, remote = weights(2, 44 * MIB), self.root / 'converted'
    checkpoints.save(self.tmp / 'step', tree)
    self.streams(
      lambda: checkpoints.convert(self.tmp / 'step', remote, to=to), 16
    )
    # The first MiB of a single file is read alone, since it has the header.
    size = 2 * MIB if to in ('safetensors', 'msgpack') else LARGE
    self.streams(
      lambda: checkpoints.convert(remote, self.tmp / 'back'), 16, size
    )
    testing.assert_states_equal(checkpoints.load(self.tmp / 'back'), tree)

  def test_export_writes_and_reads_on_16_streams(self):
    tree = weights(3, 44 * MIB)
    self.streams(lambda: checkpoints.export(tree, self.root), 16)
    self.streams(lambda: checkpoints.export(self.root, self.tmp), 16, 2 * MIB)
    testing.assert_states_equal(checkpoints.load(self.tmp), tree)

  def test_save_stays_within_max_host_bytes(self):
    # Python's client makes the copies, as tracemalloc cannot see TensorStore's.
    self.enter_context(mock.patch.object(_bulk, '_forked', True))
    tree, limit = weights(3, 32 * MIB), 32 * MIB
    with checkpoints.CheckpointManager(self.root, max_host_bytes=limit) as run:
      run.save(0, {'w': np.ones(2)})
      run.wait()
      tracemalloc.start()
      self.addCleanup(tracemalloc.stop)
      run.save(1, tree)
    self.assertLess(tracemalloc.get_traced_memory()[1], limit)
    testing.assert_states_equal(checkpoints.load(self.root), tree)

  def test_stream_is_sent_in_equal_parts_at_once(self):
    content, file = storage_test.noise(81 * MIB), self.root / 'file'
    parts = iter(np.array_split(content, 7))
    _, rows = self.streams(lambda: self.storage.write(file, parts), 16)
    sizes = sorted(row['sent'] for row in rows if row['sent'] > LARGE)
    self.assertEqual(sizes, [MIB] + [5 * MIB] * 16)
    self.assertTrue(stores.read(file) == content.tobytes())

  def test_parts_grow_if_the_stream_would_need_too_many(self):
    stream = _base.Stream([bytes(15 * MIB)], nbytes=50 * GIB)
    with stores.requests() as rows:
      self.storage.write(self.root / 'file', stream)
    self.assertEqual(max(row['sent'] for row in rows), 7 * MIB)

  @parameterized.parameters(403, 404)
  def test_gcs_uploads_in_order_if_multipart_is_refused(self, status):
    self.only_on('gcs')
    content, file = storage_test.noise(11 * MIB), self.root / 'file'
    with stores.requests(dict(match='[?]uploads', do=status)) as rows:
      self.storage.write(file, iter([content]))
    self.assertIn('uploadType=resumable', rows[-1]['line'])
    self.assertTrue(stores.read(file) == content.tobytes())

  @parameterized.parameters(503, 'drop_reply')
  def test_multipart_upload_succeeds_if_a_request_fails_once(self, fault):
    content = storage_test.noise(6 * MIB)
    for skip in range(4):
      file, rule = self.root / str(skip), dict(match='upload', do=fault)
      with stores.requests(dict(rule, skip=skip)) as rows:
        self.storage.write(file, iter([content]))
      self.assertIn(fault, [row['fault'] for row in rows])
      self.assertTrue(stores.read(file) == content.tobytes())

  @parameterized.parameters('read', 'write')
  def test_tensorstore_is_not_tried_again_after_it_failed(self, kind):
    file, buffer = self.root / 'file', np.empty(MIB, np.uint8)
    self.storage.write(file, [bytes(MIB)])
    transfer = {
      'read': lambda: self.storage.read_into(file, 0, [buffer]),
      'write': lambda: self.storage.write(file, [buffer]),
    }[kind]
    with stores.requests(dict(match='^(GET|PUT|POST)', do=403)) as rows:
      self.assertTrue(all(transfer() for _ in range(3)))
    self.assertEqual(
      ['tensorstore' in row['agent'] for row in rows][-4:], [True] + [False] * 3
    )

  def test_tensorstore_is_still_used_after_a_file_was_too_short(self):
    self.storage.write(file := self.root / 'file', [bytes(MIB)])
    self.assertFalse(self.storage.read_into(file, 1, [np.empty(MIB, 'u1')]))
    with stores.requests() as rows:
      self.assertTrue(self.storage.read_into(file, 0, [np.empty(MIB, 'u1')]))
    self.assertIn('tensorstore', rows[0]['agent'])


class BucketLayoutTest(parameterized.TestCase):
  @parameterized.product(
    share=[128 * MIB, GIB, 20 * GIB, 200 * GIB],
    count=[1, 160],
    room=[128 * MIB, _snapshot.Snapshot.max_pending_bytes],
  )
  def test_64_files_fit_in_the_memory_for_uploads(self, share, count, room):
    shape = (share // count // 4096, 1024)
    leaves = {
      f'w{i}': _leaves.array_leaf(
        (f'w{i}',), ('dict',), shape, np.dtype('f'), ''
      )
      for i in range(count)
    }
    files = layout.Layout(leaves, {}, upload_bytes=room).files.values()
    self.assertGreaterEqual(len(files), 64)
    if share < 65536 * room // 96:  # Beyond that, the files would be too many.
      self.assertLessEqual(64 * max(file.nbytes for file in files), room)
    self.assertLess(len(files), 2 * 65536)
