"""What every `Storage` promises."""

import os
import time
from unittest import mock

from absl.testing import parameterized
import numpy as np

from tests import stores
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._storage import _base
from trainstate.checkpoints._storage import _objects
from trainstate.checkpoints._storage import _s3

MIB = 1 << 20


def noise(size, seed=0):
  return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


def small_blocks():
  """Makes uploads use blocks of 5 MiB, the smallest that S3 takes."""
  return mock.patch.object(_objects, 'BLOCK_BYTES', 5 * MIB)


@stores.everywhere
class StorageTest(stores.TestCase):
  def version(self, file):
    return self.storage.stat(file).version

  def test_each_call_reports_a_missing_path_as_absent(self):
    storage, path = self.storage, self.root / 'no' / 'thing'
    self.assertIsNone(storage.stat(path))
    self.assertIsNone(storage.list(path))
    self.assertIsNone(storage.read(path))
    self.assertFalse(storage.is_file(path))
    for size in (0, 1, MIB):
      self.assertIsNone(storage.read_into(path, 0, [np.empty(size, 'u1')]))
    self.assertTrue(storage.delete(path))
    storage.delete_folder(path)

  def test_files_and_folders_are_listed_described_and_deleted(self):
    for name in ('a/b/c', 'a/d', 'ab'):
      stores.write(self.root / name, name.encode())
    listing = self.storage.list(self.root / 'a')
    self.assertCountEqual(listing, ['b', 'd'])
    self.assertTrue(listing['b'].is_folder)
    self.assertTrue(self.storage.stat(self.root / 'a').is_folder)
    self.assertFalse(self.storage.is_file(self.root / 'a'))
    self.assertTrue(self.storage.is_file(self.root / 'ab'))
    self.assertIsNone(self.storage.list(self.root / 'ab'))
    for entry in (listing['d'], self.storage.stat(self.root / 'a/d')):
      self.assertEqual((entry.is_folder, entry.size), (False, 3))
      self.assertEqual(entry.version, listing['d'].version)
      self.assertAlmostEqual(entry.modified, time.time(), delta=120)
    self.storage.delete_folder(self.root / 'a')
    self.assertEqual(stores.files(self.root), [self.root / 'ab'])

  @parameterized.parameters(
    'a b', 'a+b', '100%', '%2F', 'q?x=1&y', '#1', 'é漢', "<&'>", '[a]*', 'a:b'
  )
  def test_names_with_special_characters_work(self, name):
    file, content = self.root / name / name, noise(MIB).tobytes()
    stores.write(file, content)
    self.assertEqual(self.names(self.root), [name])
    self.assertEqual(self.names(file.parent), [name])
    self.assertEqual(self.storage.read(file), content)
    self.assertTrue(self.storage.write(file, [b'x'], self.version(file)))
    self.storage.delete_folder(file.parent)
    self.assertEqual(self.names(self.root), [])

  @parameterized.product(
    size=[0, 10, MIB, 10 * MIB, 11 * MIB + 1], kind=[list, iter]
  )
  def test_content_of_any_size_is_read_back(self, size, kind):
    self.enter_context(small_blocks())
    file, content = self.root / 'file', noise(size)
    first, second, third = np.split(content, [size // 7, size // 2])
    parts = kind([first, b'', second.tobytes(), third])
    self.assertTrue(self.storage.write(file, parts))
    self.assertEqual(self.storage.read(file), content.tobytes())
    start = size // 11
    read = np.zeros(size - start, np.uint8)
    buffers = np.split(read, [0, size // 3])
    self.assertTrue(self.storage.read_into(file, start, buffers))
    self.assertEqual(read.tobytes(), content[start:].tobytes())

  @parameterized.parameters(10, MIB)
  def test_read_into_returns_false_past_the_end(self, size):
    stores.write(file := self.root / 'file', bytes(size))
    for start in (1, size, 2 * size):
      buffers = [np.empty(size, np.uint8)]
      self.assertIs(self.storage.read_into(file, start, buffers), False)

  def test_a_stream_may_reuse_its_buffer(self):
    def parts(buffer):
      for value in range(3):
        buffer[:] = value
        yield buffer

    self.storage.write(self.root / 'file', parts(np.empty(2, np.uint8)))
    self.assertEqual(stores.read(self.root / 'file'), b'\0\0\1\1\2\2')

  @parameterized.parameters(1, 16 * MIB)
  def test_a_stream_that_fails_leaves_the_old_file(self, size):
    def parts():
      yield bytes(size)
      raise KeyboardInterrupt

    stores.write(file := self.root / 'file', b'old')
    with small_blocks(), self.assertRaises(KeyboardInterrupt):
      self.storage.write(file, parts())
    self.assertEqual(self.names(self.root), ['file'])
    self.assertEqual(stores.read(file), b'old')

  @parameterized.parameters(1, 6 * MIB)
  def test_write_is_refused_if_the_version_differs(self, size):
    self.enter_context(small_blocks())
    write, file = self.storage.write, self.root / 'file'
    self.assertTrue(write(file, [b'1' * size], _base.ABSENT))
    first = self.version(file)
    self.assertFalse(write(file, [b'1' * size], _base.ABSENT))
    self.assertTrue(write(file, [b'22' * size], first))
    second = self.version(file)
    self.assertFalse(write(file, [b'3' * size], first))
    self.assertEqual(stores.read(file), b'22' * size)
    self.storage.delete(file)
    self.assertFalse(write(file, [b'4' * size], second))
    self.assertFalse(self.exists(file))

  def test_delete_is_refused_if_the_version_differs(self):
    stores.write(file := self.root / 'file', b'1')
    first = self.version(file)
    stores.write(file, b'22')
    self.assertFalse(self.storage.delete(file, first))
    self.assertFalse(self.storage.delete(file, _base.ABSENT))
    second = self.version(file)
    self.assertTrue(self.storage.delete(file, second))
    self.assertFalse(self.exists(file))
    self.assertTrue(self.storage.delete(file, second))

  def test_one_of_many_creators_wins(self):
    def create(number):
      return self.storage.write(file, [bytes([number])], _base.ABSENT)

    file = self.root / 'file'
    won = _threads.map(create, range(16), 16)
    self.assertEqual(sum(won), 1)
    self.assertEqual(stores.read(file), bytes([won.index(True)]))

  def test_tensorstore_reads_the_same_files(self):
    import tensorstore as ts

    name = 'a b' if self.store != 's3' or _s3._tensorstore_reaches(' ') else 'a'
    stores.write(self.root / name / 'c', b'content')
    spec = self.storage.tensorstore_spec(self.root / name)
    if self.store == 's3':
      self.assertEqual(spec['endpoint'], os.environ['AWS_ENDPOINT_URL'])
    self.assertEqual(ts.KvStore.open(spec).result()['c'], b'content')
