"""Reading `.npz` files, and the advice for files that are not read."""

import errno
import io
import json
import os
import pickle
import struct
from unittest import mock
import warnings
import zipfile

from absl.testing import parameterized
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from tests import stores
from tests import support
from trainstate import checkpoints
from trainstate.checkpoints._formats import npz
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._storage import _local

Error = checkpoints.CheckpointError
WRITERS = [('plain', np.savez), ('compressed', np.savez_compressed)]


def arrays():
  x = np.random.default_rng(0).normal(size=(8, 6, 4)).astype(np.float32)
  return {
    'layer/kernel': x,
    'layer/fortran': np.asfortranarray(x),
    'big_endian': np.asfortranarray(x[0]).astype('>f4'),
    'bfloat16': x[0].astype(jnp.bfloat16),
    'complex': x[0, 0] * 1j,
    'mask': x[0] > 0,
    'scalar': np.int32(3),
    'empty': np.zeros((0, 2), np.int8),
    'größe.npy': np.arange(3, dtype=np.uint8),
  }


def saved(write, **tensors):
  stream = io.BytesIO()
  write(stream, **tensors)
  return stream.getvalue()


def npy(array):
  return saved(lambda stream: np.save(stream, array))


def zipped(members, method=zipfile.ZIP_DEFLATED):
  stream = io.BytesIO()
  quiet = warnings.catch_warnings(action='ignore')  # About repeated names.
  with quiet, zipfile.ZipFile(stream, 'w', method) as archive:
    for name, content in members:
      archive.writestr(name, content)
  return stream.getvalue()


def with_field(content, offset, value):
  """Returns an archive with one field of its last directory entry changed."""
  at = content.rindex(b'PK\x01\x02') + offset
  return content[:at] + struct.pack('<I', value) + content[at + 4 :]


def assert_holds(tree, expected):
  found = support.flat(jax.device_get(tree))
  assert found.keys() == expected.keys()
  for name, x in expected.items():
    assert found[name].dtype == x.dtype.newbyteorder('='), name
    assert found[name].shape == x.shape and (found[name] == x).all(), name


class RunsCode:
  def __init__(self, path):
    self.path = path

  def __reduce__(self):
    return os.mkdir, (self.path,)


@stores.everywhere
class ReadingTest(stores.TestCase):
  @parameterized.named_parameters(*WRITERS)
  def test_every_function_reads_every_kind_of_array(self, write):
    expected, file = arrays(), self.root / 'model.npz'
    stores.write(file, saved(write, **expected))
    info = checkpoints.inspect(file)
    self.assertEqual(info.format, 'npz')
    self.assertEqual(info.leaves['layer/fortran'].shape, (8, 6, 4))
    tree = checkpoints.load(file)
    assert_holds(tree, expected)
    target = jax.tree.map(np.zeros_like, tree)
    assert_holds(checkpoints.restore(file, target).state, expected)
    result = checkpoints.restore_or_init(
      file, lambda: jax.tree.map(jnp.asarray, target)
    )
    assert_holds(result.state, expected)
    self.assertEqual(checkpoints.verify(file)[0].status, 'intact')
    for to in ('trainstate', 'safetensors'):
      checkpoints.convert(file, self.root / to, to=to)
      assert_holds(checkpoints.load(self.root / to), expected)
      self.assertEqual(checkpoints.diff(file, self.root / to), {})


class FileTest(support.TestCase):
  def put(self, content, name='model.npz'):
    (self.tmp / name).write_bytes(content)
    return self.tmp / name

  @parameterized.named_parameters(*WRITERS)
  def test_regions_can_be_read_in_any_order(self, write):
    self.enter_context(mock.patch.object(npz, '_BLOCK_BYTES', 1000))
    rng = np.random.default_rng(0)
    x = rng.integers(0, 9, (40, 30, 20)).astype('>i4')
    expected = {'c': x, 'f': np.asfortranarray(x), 'zeros': x * 0}
    source = _read.open_source(self.put(saved(write, **expected)))
    for name in list(expected) * 20:
      region = tuple(slice(*sorted(rng.integers(0, n + 1, 2))) for n in x.shape)
      np.testing.assert_array_equal(
        source.read(name, region), expected[name][region]
      )

  @parameterized.named_parameters(*WRITERS)
  def test_damaged_archive_never_loads_wrong_values(self, write):
    expected = {'a': np.arange(9.0), 'b': np.eye(3, dtype=np.int8)}
    content = saved(write, **expected)
    for at in range(0, len(content), 2):
      flipped = bytearray(content)
      flipped[at] ^= 1 << at % 7
      for damaged in (flipped, content[:at]):
        try:
          tree = checkpoints.load(self.put(damaged))
        except Error:
          continue
        assert_holds(tree, expected)

  def test_failing_disk_is_not_reported_as_damage(self):
    file = self.put(saved(np.savez, w=np.zeros(20_000)))
    read_into = _local.LocalStorage.read_into

    def failing(storage, path, start, buffers):
      if start:
        raise OSError(errno.EIO, 'Input/output error')
      return read_into(storage, path, start, buffers)

    with mock.patch.object(_local.LocalStorage, 'read_into', failing):
      self.assertEqual(checkpoints.verify(file)[0].status, 'unreachable')

  @parameterized.named_parameters(*WRITERS)
  def test_objects_are_refused_and_not_unpickled(self, write):
    trap = RunsCode(str(self.tmp / 'ran'))
    for x in (np.array([trap]), np.array([(trap,)], [('field', object)])):
      with self.assertSays('Python objects', 'pickle', error=Error):
        checkpoints.load(self.put(saved(write, w=np.ones(2), x=x)))
    self.assertFalse((self.tmp / 'ran').exists())

  def test_arrays_of_other_types_can_be_left_out(self):
    others = {
      'text': np.array(['ab']),
      'fp8': np.ones(2, jnp.float8_e4m3fn),
      'time': np.ones(2, 'm8[s]'),
    }
    file = self.put(saved(np.savez, w=np.ones(2), **others))
    for name in others:
      with self.assertSays(f'`{name}`', 'Leave it out', error=Error):
        checkpoints.load(file, select=name)
    target = {'w': np.zeros(2)}
    result = checkpoints.restore(file, target, allow_unused=list(others))
    assert_holds(result.state, {'w': np.ones(2)})

  def test_bad_archives_are_refused_when_they_are_opened(self):
    one = npy(np.ones(2))
    two = zipped([('a.npy', one), ('b.npy', one)])
    huge = one.replace(b'(2,), }' + b' ' * 10, b'(99999999999,), }')
    cases = [
      ('occurs twice', zipped([('a.npy', one), ('a.npy', one)])),
      ('does not fit its shape', zipped([('a.npy', one + bytes(1 << 20))])),
      ('does not fit its shape', zipped([('a.npy', huge)])),
      ('unpacks to', with_field(two, 24, 3 << 30)),
      ('overlaps', with_field(two, 42, 0)),
      ('levels deep', zipped([('a/' * 30_000 + 'a.npy', one)])),
      ('NumPy does not use', zipped([('a.npy', one)], zipfile.ZIP_BZIP2)),
      ('no .npz file', zipped([('config.json', b'{}')])),
      (
        'is damaged',
        zipped(
          [
            ('a.npy', one.replace(b'(2,)', b'((((')),
          ]
        ),
      ),
      (
        'list of arrays',
        zipped([(f'{n:060000}.npy', b'') for n in range(300)]),
      ),
    ]
    for message, content in cases:
      with self.assertSays(message, error=Error):
        checkpoints.inspect(self.put(content))
    self.enter_context(mock.patch.object(npz, 'MAX_ARRAYS', 1))
    with self.assertSays('over 1 arrays', error=Error):
      checkpoints.inspect(self.put(two))

  def test_an_archive_that_was_packed_again_on_macos_reads(self):
    members = [
      ('a/', b''),
      ('a/w.npy', npy(np.ones(2))),
      ('__MACOSX/._a', b'.'),
    ]
    tree = checkpoints.load(self.put(zipped(members)))
    assert_holds(tree, {'a/w': np.ones(2)})

  def test_both_of_pytorchs_formats_get_the_same_advice(self):
    old = pickle.dumps({}, protocol=2)
    for content in (old, zipped([('model/data.pkl', old)])):
      for path in (self.put(content, 'model.pt'), self.tmp):
        with self.assertSays('weights_only=True', 'save_file', error=Error):
          checkpoints.load(path)

  def test_the_advice_for_an_equinox_file_works(self):
    model, other = (eqx.nn.Linear(2, 3, key=jax.random.key(n)) for n in (0, 1))
    file = self.tmp / 'model.eqx'
    eqx.tree_serialise_leaves(file, model)
    for path in (file, self.tmp):
      with self.assertRaises(Error) as caught:
        checkpoints.load(path)
      names = {'eqx': eqx, 'FILE': file, 'model': other}
      exec(str(caught.exception).splitlines()[1].strip(), names)
      self.assertTrue(eqx.tree_equal(names['model'], model))
    self.put(json.dumps({'size': 2}).encode() + file.read_bytes(), file.name)
    with self.assertSays('tree_deserialise_leaves', error=Error):
      checkpoints.load(file)
