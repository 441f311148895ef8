"""Reading and writing other libraries' formats, on a disk and in buckets."""

import atexit
import collections
import functools
import itertools
import json
import pathlib
import shutil
import tarfile
import tempfile
from unittest import mock

from absl.testing import parameterized
from etils import epath
from flax import serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors
import safetensors.numpy

from tests import stores
from tests import support
from trainstate import checkpoints
from trainstate import testing
from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats import flat_file
from trainstate.checkpoints._formats import safetensors as our_safetensors
from trainstate.checkpoints._storage import _local

Error = checkpoints.CheckpointError
FORMATS = ('trainstate', 'orbax', 'safetensors', 'msgpack')
CALLS = [
  'stat',
  'list',
  'read',
  'read_into',
  'write',
  'delete',
  'delete_folder',
  'make_folder',
]


class Watched(_local.LocalStorage):
  """A disk that calls `before(method, path, *args)` ahead of each request."""

  def __init__(self, before):
    disk = _local.LocalStorage()
    for name in CALLS:
      setattr(self, name, functools.partial(self._call, before, disk, name))

  @staticmethod
  def _call(before, disk, name, *args):
    before(name, *args)
    return getattr(disk, name)(*args)


def watching(folder, before):
  """Returns a patch that calls `before` ahead of each request in `folder`."""
  return mock.patch.dict(_storage.mounts, {str(folder): Watched(before)})


def at_call(number, action):
  """Returns a hook that calls `action` at one request, and counts `calls`."""

  def before(*_):
    before.calls += 1
    if before.calls == number + 1:
      action()

  before.calls = 0
  return before


def fail():
  raise OSError(5, 'Input/output error')


@functools.cache
def old_orbax():
  """Unpacks the checkpoints of old Orbax releases, and returns their folder."""
  folder = tempfile.mkdtemp()
  atexit.register(shutil.rmtree, folder)
  with tarfile.open(support.DATA / 'orbax_releases.tar.xz') as archive:
    archive.extractall(folder, filter='data')
  return pathlib.Path(folder)


def raw_safetensors(file, tensors):
  """Writes a safetensors file from `{name: (dtype, shape, bytes)}`."""
  header, end = {}, 0
  for name, (dtype, shape, data) in tensors.items():
    offsets = [end, end := end + len(data)]
    header[name] = dict(dtype=dtype, shape=shape, data_offsets=offsets)
  text = json.dumps(header).encode()
  data = b''.join(data for *_, data in tensors.values())
  file.write_bytes(len(text).to_bytes(8, 'little') + text + data)


def write_shards(folder, tree):
  folder.mkdir(exist_ok=True)
  for name, value in tree.items():
    safetensors.numpy.save_file({name: value}, folder / 'new')
    (folder / 'new').replace(folder / f'{name}.safetensors')
  index = folder / 'model.safetensors.index.json'
  if not index.exists():
    table = {name: f'{name}.safetensors' for name in tree}
    index.write_text(json.dumps({'weight_map': table}))


def random_region(rng, shape):
  ends = [sorted(rng.choice(n + 1, 2, replace=False).tolist()) for n in shape]
  return tuple(
    slice(*pair) if rng.random() < 0.7 else slice(0, n)
    for pair, n in zip(ends, shape)
  )


class RegionsTest(support.TestCase):
  @parameterized.parameters('safetensors', 'msgpack')
  def test_cost_equals_the_bytes_read_for_a_region(self, kind):
    rng, file = np.random.default_rng(0), self.tmp / 'file'
    shapes = [(), (900,), (40, 50), (5, 6, 70), (3, 1, 4, 60)]
    tree = {f'x{i}': rng.random(shape) for i, shape in enumerate(shapes)}
    tree = jax.tree.map(np.asarray, tree)
    if kind == 'safetensors':
      safetensors.numpy.save_file(tree, file)
    else:
      with mock.patch.object(serialization, 'MAX_CHUNK_SIZE', 5000):
        file.write_bytes(serialization.msgpack_serialize(tree))
    sizes = []

    def count(method, *args):
      if method == 'read_into':
        sizes.extend(buffer.size for buffer in args[2])

    small = dict(_LOCAL_GAP_BYTES=200, _SLAB_BYTES=3000)
    with mock.patch.multiple(flat_file, **small), watching(self.tmp, count):
      source = _detect.open_one(epath.Path(file))
      self.assertLess(sum(sizes), file.stat().st_size / 10)
      for (name, array), _ in itertools.product(tree.items(), range(40)):
        region = random_region(rng, array.shape)
        sizes.clear()
        np.testing.assert_array_equal(source.read(name, region), array[region])
        self.assertEqual(source.cost(name, region), sum(sizes))
        if array[region].flags.c_contiguous:
          self.assertEqual(sum(sizes), array[region].nbytes)
      self.assertEqual(source.cost('x2', np.s_[0:40, 0:10]), 40 * 10 * 8)

  @parameterized.parameters(False, True)
  def test_zarr_cost_counts_the_chunks_that_a_region_touches(self, use_zarr3):
    array = np.arange(64 * 64, dtype='f').reshape(64, 64)
    mesh = jax.sharding.Mesh(jax.devices()[:4], ('x',))
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec('x'))
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=use_zarr3)
    ocp.Checkpointer(handler).save(
      self.tmp / 'c', {'w': jax.device_put(array, rows)}
    )
    source, region = (
      _detect.open_one(epath.Path(self.tmp / 'c')),
      np.s_[9:20, 3:5],
    )
    np.testing.assert_array_equal(source.read('w', region), array[region])
    self.assertEqual(source.cost('w', region), array.nbytes / 2)


class SafetensorsTest(support.TestCase):
  def test_dtypes_match_those_of_the_safetensors_package(self):
    raw_safetensors(self.tmp / 'x', {'x': ('?', [1], b'\0')})
    with self.assertRaises(safetensors.SafetensorError) as caught:
      safetensors.deserialize((self.tmp / 'x').read_bytes())
    theirs = set(str(caught.exception).split('`')[3::2])
    self.assertEqual(theirs, {*our_safetensors.DTYPES, 'F6_E2M3', 'F6_E3M2'})

  def test_every_dtype_comes_back_bit_for_bit(self):
    tensors = {
      code: (code, [2, 3], bytes([1, 0] * 3 * dtype.itemsize))
      for code, dtype in our_safetensors.DTYPES.items()
    }
    tensors['F4'] = ('F4', [2, 3], bytes([0x21, 0x73, 0xF0]))
    raw_safetensors(self.tmp / 'a', tensors)
    four = checkpoints.load(self.tmp / 'a')['F4']
    self.assertEqual(four.astype('f').tolist(), [[0.5, 1, 1.5], [6, 0, -6]])
    source = _detect.open_one(epath.Path(self.tmp / 'a'))
    self.assertEqual(source.read('F4', np.s_[1:2, 0:2]).tolist(), [[6, 0]])
    checkpoints.convert(self.tmp / 'a', self.tmp / 'ours')
    checkpoints.convert(self.tmp / 'ours', self.tmp / 'b', to='safetensors')
    written = safetensors.deserialize((self.tmp / 'b').read_bytes())
    self.assertEqual(
      {k: (x['dtype'], x['shape'], bytes(x['data'])) for k, x in written},
      tensors,
    )

  @parameterized.parameters('F6_E2M3', 'F3_NEW')
  def test_an_unreadable_dtype_fails_only_when_it_is_read(self, code):
    file = self.tmp / 'x.safetensors'
    raw_safetensors(file, {'a': (code, [4], b'abc'), 'b': ('U8', [1], b'\7')})
    self.assertEqual(checkpoints.inspect(file).leaves['a'].shape, (4,))
    self.assertEqual(checkpoints.load(file, select='b'), {'b': [7]})
    target = {'b': np.zeros(1, 'u1')}
    restored = checkpoints.restore(file, target, allow_unused='a')
    self.assertEqual(restored.state, {'b': [7]})
    with self.assertSays('`a`', code, error=Error):
      checkpoints.load(file)
    self.assertEqual(checkpoints.verify(file)[0].status, 'unsupported')

  def test_links_in_a_hub_cache_may_lead_only_to_its_blobs(self):
    model = self.tmp / 'hub/models--org--tiny'
    link, blob = model / 'snapshots/abc/model.safetensors', model / 'blobs/etag'
    places = {
      'hub/blobs/cc/cccc': True,
      'hub/models--org--tiny/blobs/other': True,
      'hub/models--org--private/blobs/etag': False,
      'hub/blobs-old/cccc': False,
      'hub/token': False,
    }
    for path in (link, blob, *[self.tmp / place for place in places]):
      path.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to('../../blobs/etag')
    for place, allowed in places.items():
      safetensors.numpy.save_file({'w': np.ones(1)}, self.tmp / place)
      blob.unlink(missing_ok=True)
      blob.symlink_to(self.tmp / 'hub/blobs/../..' / place)
      if allowed:
        self.assertEqual(checkpoints.load(link.parent), {'w': 1})
      else:
        with self.assertSays('outside the checkpoint', error=Error):
          checkpoints.load(link.parent)


class OrbaxTest(support.TestCase):
  @parameterized.parameters('0.4.1', '0.4.8', '0.5.3', '0.5.20')
  def test_checkpoints_of_old_orbax_releases_open(self, version):
    params = {
      'w': np.arange(6, dtype='f').reshape(2, 3),
      'zeros': np.zeros(3, 'f'),
      'half': np.ones(2, 'bfloat16'),
    }
    tree = {'params': params, 'layers': [np.arange(2, dtype='i'), None]}
    tree.update(none=None, dict={}, list=[], step=7, rate=0.5, text='hello')
    for path in (old_orbax() / version).iterdir():
      if path.name != 'run':
        with self.subTest(path.name):
          self.assertEqual(checkpoints.inspect(path).format, 'orbax')
          blank = jax.tree.map(lambda x: x * 0, tree)
          restored = checkpoints.restore(path, blank).state
          testing.assert_states_equal(restored, tree)
    self.assertEqual(checkpoints.all_steps(old_orbax() / version / 'run'), [7])
    testing.assert_states_equal(
      checkpoints.load(old_orbax() / version / 'run'),
      {'model': {'w': np.ones(2, 'f')}, 'optimizer': {'mu': np.zeros(2, 'f')}},
    )

  def test_stock_orbax_restores_a_conversion_into_the_saved_tree(self):
    params = {'w': jnp.ones((2, 3), 'bfloat16')}
    tree = {
      'layers': [jnp.ones(2), (jnp.arange(3), None)],
      'optimizer': optax.adam(0.1).init(params),
      'empty': [{}, [], ()],
      'by_number': {1: np.ones(1), 5: np.arange(2)},
      'scalars': [3, 0.5, True],
      'a.b/c': np.arange(2_200_003, dtype='i2'),
      'key': jax.random.key(3),
    }
    checkpoints.save(self.tmp / 'a', tree)
    checkpoints.convert(self.tmp / 'a', self.tmp / 'b', to='orbax')
    restored = ocp.StandardCheckpointer().restore(self.tmp / 'b', tree)
    self.assertEqual(jax.tree.structure(restored), jax.tree.structure(tree))
    testing.assert_states_equal(restored, tree)
    self.assertEqual(checkpoints.diff(self.tmp / 'a', self.tmp / 'b'), {})
    checkpoints.save(self.tmp / 'c', other := {'text': 'é', 'w': np.ones(1)})
    checkpoints.convert(
      self.tmp / 'c', self.tmp / 'b', to='orbax', overwrite=True
    )
    self.assertEqual(ocp.PyTreeCheckpointer().restore(self.tmp / 'b'), other)
    self.assertEqual(checkpoints.load(self.tmp / 'b'), other)

  @parameterized.parameters(
    (2**32, 2**32, None),
    (2**32, 2**32, {'id': 'zstd', 'level': 1}),
    (2**32, 2**32, {'id': 'gzip', 'level': 1}),
    (2**28, 1, None),
  )
  def test_false_size_in_a_header_is_damage(self, size, chunk, compressor):
    self.write_array(shape=[size], chunks=[chunk], compressor=compressor)
    with self.assertRaises(_errors.DamagedError):
      checkpoints.load(self.tmp)

  def test_an_unknown_codec_is_not_damage(self):
    self.write_array(shape=[1], chunks=[1], compressor={'id': 'future'})
    self.assertEqual(checkpoints.verify(self.tmp)[0].status, 'unsupported')

  def write_array(self, **header):
    item = {
      'key_metadata': [{'key': 'w', 'key_type': 2}],
      'value_metadata': {'value_type': 'np.ndarray'},
    }
    header.update(zarr_format=2, dtype='<f4', order='C')
    header.update(fill_value=None, filters=None)
    (self.tmp / 'w').mkdir()
    (self.tmp / 'w/0').write_text('abcd')
    (self.tmp / 'w/.zarray').write_text(json.dumps(header))
    (self.tmp / '_METADATA').write_text(
      json.dumps({'tree_metadata': {'w': item}})
    )


class ConversionTest(support.TestCase):
  @parameterized.parameters(*FORMATS)
  def test_converted_tree_reads_back_or_is_refused(self, to):
    x = np.ones(3)
    trees = [
      x,
      {},
      {'': x},
      {'a': {'': x}, 'a/': x, '%2F': x, '..': x},
      {'__metadata__': x},
      {'_METADATA': x, 'a': {'.zarray': x}},
      {'version': 1, 'optimizer': {'m': x}},
      {'version': x, 'optimizer': x},
      {'a': {'driver': x, 'kvstore': x, 'metadata': x}},
      {'a': {'__msgpack_chunked_array__': True}},
      {'a': 'PLACEHOLDER://a', 'w': x},
      {'conf': '{"' + 'x' * 40, 'w': x},
      {'a.b': x, 'a': {'b': 2 * x}},
      {'a': x, 'a/0': 2 * x},
      {'n': 2**70, 'w': x},
      {'c': 1j, 'b': b'x\0', 'w': x},
      {'none': np.ones((0, 2)), 'i': jnp.arange(-2, 1, dtype='int4')},
      {'i': jnp.arange(-2, 1, dtype='int4')},
    ]
    for i, tree in enumerate(trees):
      with self.subTest(repr(tree)):
        source, dest = self.tmp / f'source{i}', self.tmp / f'dest{i}'
        checkpoints.save(source, tree)
        try:
          checkpoints.convert(source, dest, to=to)
        except Error as error:
          self.assertNotEqual(to, 'trainstate')
          self.assertIn('another format', str(error))
          self.assertFalse(dest.exists())
        else:
          self.assertEqual(checkpoints.diff(source, dest), {})

  @parameterized.parameters(
    *itertools.product(FORMATS, (False, True)), ('orbax', True, '0.4.8/folders')
  )
  def test_crash_keeps_old_or_new_tree(self, to, overwrite, theirs=None):
    trees = {'old': {'a': 1, 'b': 1}, 'new': {'b': 2, 'c': 2}}
    for name, tree in trees.items():
      checkpoints.save(self.tmp / name, jax.tree.map(np.asarray, tree))
    seen = collections.Counter()
    for number in itertools.count():
      dest, writes = self.tmp / f'out{number}' / 'dest', itertools.count()
      convert = functools.partial(checkpoints.convert, dest=dest, to=to)
      if theirs:
        shutil.copytree(old_orbax() / theirs, dest)
      elif overwrite:
        convert(self.tmp / 'old')

      def crash(method, *_, writes=writes, number=number):
        if method.startswith(('write', 'delete')) and next(writes) >= number:
          fail()

      try:
        with watching(dest.parent, crash):
          convert(self.tmp / 'new', overwrite=overwrite)
      except Error:
        pass
      else:
        break
      try:
        found = checkpoints.load(dest)
      except Error as error:
        self.assertFalse(overwrite)
        self.assertNotIsInstance(error, _errors.DamagedError)
        found = None
      if theirs and found != trees['new']:
        self.assertEqual(checkpoints.diff(dest, old_orbax() / theirs), {})
      else:
        self.assertIn(
          found, [trees['new'], trees['old'] if overwrite else None]
        )
      seen[found == trees['new']] += 1
      convert(self.tmp / 'old', overwrite=found is not None)
      self.assertEqual(checkpoints.load(dest), trees['old'])
    self.assertGreater(seen[False], 0)
    self.assertEqual(checkpoints.load(dest), trees['new'])

  def test_convert_applies_a_weight_map_from_json(self):
    weights = {f'h.{i}.w': np.arange(6.0).reshape(2, 3) + i for i in range(2)}
    safetensors.numpy.save_file(weights, self.tmp / 'x')
    (self.tmp / 'map').write_text('[["h.{l}.w", "target/w", "o i -> l i o"]]')
    paths = self.tmp / 'x', self.tmp / 'y', '--weight_map', self.tmp / 'map'
    status, output = support.run_cli('convert', *paths, '--to', 'trainstate')
    self.assertEqual(status, 0, output)
    testing.assert_states_equal(
      checkpoints.load(self.tmp / 'y'),
      {'target': {'w': np.stack([x.T for x in weights.values()])}},
    )


class InterferenceTest(support.TestCase):
  """Replaces a checkpoint, or fails its disk, at each request of a reader."""

  def write(self, kind, value):
    tree = {name: np.full(5000, value) for name in 'ab'}
    if kind == 'shards':
      write_shards(self.tmp / 'in', tree)
      return
    if not (seed := self.tmp / f'seed{value}').exists():
      checkpoints.save(seed, tree)
    checkpoints.convert(seed, self.tmp / 'in', to=kind, overwrite=True)

  def readers(self):
    """Returns functions that read the checkpoint and return its values."""
    path, target = self.tmp / 'in', {k: np.zeros(5000) for k in 'ab'}
    checkpoints.save(self.tmp / 'zeros', target)

    def values(tree):
      return {int(x) for array in tree.values() for x in set(array)}

    def convert(to):
      out = pathlib.Path(tempfile.mkdtemp(dir=self.tmp), 'out')
      try:
        checkpoints.convert(path, out, to=to)
      except Error:
        self.assertFalse(out.exists())
        raise
      return values(checkpoints.load(out))

    def verify():
      (verdict,) = checkpoints.verify(path)
      errors = {'pruned': _errors.ChangedError, 'unreachable': Error}
      if verdict.status != 'intact':
        raise errors[verdict.status](verdict.problems[0])
      return {'intact'}

    return [
      lambda: values(checkpoints.load(path)),
      lambda: values(checkpoints.restore(path, target).state),
      lambda: values(checkpoints.average([path], target).state),
      lambda: set(checkpoints.diff(path, self.tmp / 'zeros').values()),
      verify,
      *[functools.partial(convert, to) for to in FORMATS],
    ]

  def test_read_of_replaced_safetensors_never_mixes_versions(self):
    self.check_replacements('safetensors')

  @pytest.mark.slow
  def test_read_of_other_replaced_formats_never_mixes_versions(self):
    for kind in ('shards', 'msgpack', 'orbax'):
      with self.subTest(kind), tempfile.TemporaryDirectory() as folder:
        self.tmp = pathlib.Path(folder)
        self.check_replacements(kind)

  def check_replacements(self, kind):
    noticed = 0
    for read in self.readers():
      for number in itertools.count():
        self.write(kind, 1.0)
        before = at_call(number, functools.partial(self.write, kind, 2.0))
        try:
          with watching(self.tmp / 'in', before):
            self.assertLen(read(), 1)
        except _errors.ChangedError:
          noticed += 1
        if before.calls <= number:
          break
    self.assertGreater(noticed, 5)

  @parameterized.parameters('safetensors', 'shards', 'msgpack', 'orbax')
  def test_io_error_is_not_reported_as_damage_or_absence(self, kind):
    self.write(kind, 1.0)
    for read in self.readers()[:6]:
      for number in itertools.count():
        before = at_call(number, fail)
        try:
          with watching(self.tmp / 'in', before):
            read()
        except Error as error:
          self.assertIs(type(error), Error)
          self.assertIn('Input/output error', str(error))
        else:
          self.assertLessEqual(before.calls, number)
          break


@stores.on_buckets
class BucketTest(stores.TestCase):
  def test_a_t5x_checkpoint_takes_few_round_trips(self):
    local = support.reference() / 'checkpoints/native_adafactor'
    stores.copy(local, self.root / 'run')
    with stores.requests(latency=0.2) as rows:
      loaded = checkpoints.load(self.root / 'run')
    testing.assert_states_equal(loaded, checkpoints.load(local))
    self.assertLessEqual(stores.serial(rows), 40)
    reads = [row['line'] for row in rows if '.zarray' in row['line']]
    self.assertCountEqual(reads, set(reads))

  @parameterized.parameters(*FORMATS)
  def test_convert_writes_and_overwrites_in_a_bucket(self, to):
    for value in (1, 2):
      tree = {f'w{value}': np.full((300, 500), value), 'b': np.ones(value)}
      checkpoints.save(self.root / 'in', tree, overwrite=True)
      checkpoints.convert(
        self.root / 'in', self.root / 'out', to=to, overwrite=value == 2
      )
      testing.assert_states_equal(checkpoints.load(self.root / 'out'), tree)
    self.assertEqual(checkpoints.verify(self.root / 'out')[0].status, 'intact')
    sizes = [len(stores.read(x)) for x in stores.files(self.root)]
    self.assertLess(sum(sizes), 2.1 * tree['w2'].nbytes)

  @parameterized.parameters(
    ('0.5.20/zarr3', '/d/|%2Fd%2F'),
    ('0.5.20/zarr3', 'manifest.ocdbt'),
    ('0.4.8/folders', 'params.w/0'),
    ('0.4.8/folders', 'zarray'),
  )
  def test_denied_request_is_not_reported_as_damage(self, name, match):
    path = stores.copy(old_orbax() / name, self.root / 'c')
    self.assertEqual(checkpoints.diff(path, old_orbax() / name), {})
    with stores.requests(dict(match=match, do=403, times=-1)):
      self.assertEqual(checkpoints.verify(path)[0].status, 'unreachable')

  def test_a_fresh_start_needs_a_folder_without_weights(self):
    def resume():
      return checkpoints.restore_or_init(self.root, lambda: jnp.zeros(1))

    stores.write(self.root / 'logs_1/a/log.txt', b'Started.')
    self.assertFalse(resume().restored)
    stores.write(self.root / 'logs_1/a/model.eqx', b'Weights.')
    with self.assertSays('logs_1/a/model.eqx', error=Error):
      resume()

  def test_a_step_that_orbax_is_still_writing_is_not_listed(self):
    for step in (7, 8):
      stores.copy(old_orbax() / '0.5.20/run/ckpt_7', self.root / f'ckpt_{step}')
    record = json.dumps({'commit_timestamp_nsecs': None}).encode()
    stores.write(self.root / 'ckpt_8/_CHECKPOINT_METADATA', record)
    self.assertEqual(checkpoints.all_steps(self.root), [7])
