"""Format 2 on many hosts: which host writes and reads which bytes."""

import json
import math
import pathlib
import random
import tracemalloc

from absl.testing import parameterized
from etils import epath
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

from tests import hosts
from tests import support
from trainstate import checkpoints
from trainstate import partitioning
from trainstate import testing
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._formats.native import chunks
from trainstate.checkpoints._formats.native import layout
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._formats.native import writer
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._save import _arrays


def data_folder(step):
  return step / json.loads((step / 'manifest.json').read_text())['data']


def random_region(rng, shape):
  return tuple(slice(*sorted(rng.sample(range(n + 1), 2))) for n in shape)


def save_as_pod(folder, arrays, shards, count, max_file_bytes=None):
  """Writes the shares of `count` simulated hosts, one after another."""
  leaves = {
    name: _leaves.array_leaf((name,), ('dict',), x.shape, x.dtype, '')
    for name, x in arrays.items()
  }
  data, subtrees = epath.Path(folder / 'data-000000000000'), []
  data.mkdir(parents=True)
  for host in range(count):
    plan = layout.Layout(
      leaves, shards, hosts=count, host=host, max_file_bytes=max_file_bytes
    )

    def fetch(name, plan=plan, host=host):
      for path, _, region in plan.files[name].pieces:
        if path in shards:
          cells = _regions.cells(region, shards[path].shape)
          assert (
            _regions.size(cells) == 1 and host in shards[path].holders[cells]
          )
      return [arrays[x.path][(*x.region, ...)] for x in plan.files[name].pieces]

    subtrees += writer.write_share(
      data, plan, leaves, fetch, seed=1, max_pending_bytes=0
    )
  writer.write_files(data, plan.index.shared_files(subtrees))
  assert step_folder.file_totals(data) == plan.totals
  records = [
    {**manifest.encode_leaf(x), **plan.places[p]} for p, x in leaves.items()
  ]
  content = dict(
    step=None, optimizer=None, metadata={}, metrics={}, iterators=[]
  )
  content.update(data=data.name, seed='1', files=plan.totals, leaves=records)
  (folder / 'manifest.json').write_bytes(manifest.encode(content))


class LayoutTest(support.TestCase):
  @parameterized.parameters(range(4))
  def test_random_shardings_on_many_hosts_are_read_back(self, seed):
    rng, count = random.Random(seed), [2, 3, 4, 6][seed]
    arrays, shards = {}, {}
    for i in range(12):
      shard = tuple(
        rng.choice([1, 3, 16, 67, 131]) for _ in range(rng.randrange(4))
      )
      grid = tuple(rng.choice([1, 1, 2, 3]) for _ in shard)
      shape = tuple(np.multiply(shard, grid).tolist())
      if math.prod(shape) > 500_000:
        continue
      dtype = rng.choice(['float32', 'bfloat16', 'int8'])
      arrays[f'a{i}'] = hosts.numbers(i, shape).astype(dtype)
      if replicas := rng.randrange(count):
        rows = [
          rng.sample(range(count), replicas) for _ in range(math.prod(grid))
        ]
        shards[f'a{i}'] = layout.Shards(
          shard, np.reshape(rows, (*grid, replicas))
        )
    save_as_pod(self.tmp, arrays, shards, count, rng.choice([None, 20_000]))
    testing.assert_states_equal(checkpoints.load(self.tmp), arrays)
    testing.assert_states_equal(
      ocp.PyTreeCheckpointer().restore(data_folder(self.tmp)), arrays
    )
    source = _read.open_source(self.tmp)
    for name, array in arrays.items():
      for _ in range(5):
        region = random_region(rng, array.shape)
        np.testing.assert_array_equal(source.read(name, region), array[region])

  def test_a_few_rows_of_many_chunks_are_read_without_the_rest(self):
    arrays = {name: hosts.numbers(i, (5000, 2)) for i, name in enumerate('abc')}
    spread = layout.Shards((1, 2), (np.arange(5000) % 2).reshape(5000, 1, 1))
    save_as_pod(self.tmp, arrays, dict.fromkeys(arrays, spread), 2)
    testing.assert_states_equal(
      ocp.PyTreeCheckpointer().restore(data_folder(self.tmp)), arrays
    )
    source, before = _read.open_source(self.tmp), support.bytes_read()
    rows = source.read('b', (slice(70, 72), slice(0, 2)))
    self.assertLess(support.bytes_read() - before, 2000)
    np.testing.assert_array_equal(rows, arrays['b'][70:72])

  @parameterized.parameters(50257, 50261, 50304, 2**31 - 1)
  def test_an_array_of_any_length_is_cut_into_few_chunks(self, rows):
    for copies in (1, 4):
      shape = (rows * copies, 768)
      count = math.prod(chunks.grid(shape, chunks.cut(shape, (rows, 768), 5)))
      self.assertLessEqual(count, 80 * copies)

  def test_cut_makes_about_as_many_chunks_as_asked_for(self):
    rng = random.Random(0)
    for _ in range(2000):
      shape = [
        rng.choice([3, 24, 1600, 4096, 11008]) for _ in range(rng.randint(1, 3))
      ]
      count = rng.randint(1, min(1024, math.prod(shape)))
      made = math.prod(chunks.grid(shape, chunks.cut(shape, shape, count)))
      self.assertBetween(made, count / 3, max(8 * count, 128), (shape, count))

  def test_an_array_of_many_terabytes_is_laid_out(self):
    leaf = _leaves.array_leaf(
      ('w',), ('dict',), (80, 2**17, 2**18), 'float32', ''
    )
    manifest.check_readable([leaf])
    spread = layout.Shards(
      (80, 2**12, 2**13), np.arange(1024).reshape(1, 32, 32, 1)
    )
    plan = layout.Layout({'w': leaf}, {'w': spread}, hosts=1024, host=5)
    own = sum(
      _regions.size(x.region)
      for file in plan.files.values()
      for x in file.pieces
    )
    self.assertEqual(own, math.prod(spread.shape))
    self.assertLess(len(json.dumps(plan.places)), 100)

  def test_byte_spans_cover_their_region_once(self):
    rng = random.Random(0)
    for _ in range(300):
      shape = [rng.randint(1, 9) for _ in range(rng.randrange(4))]
      region, block = random_region(rng, shape), rng.choice([1, 4, 32])
      numbers, read = (
        np.arange(math.prod(shape)),
        np.zeros(2 * math.prod(shape), int),
      )
      for start, stop in _regions.spans(shape, region, 2, block):
        self.assertEqual(start % block, 0)
        read[start:stop] += 1
      needed = numbers.reshape(shape)[region].reshape(-1)
      np.testing.assert_array_equal(read.reshape(-1, 2)[needed], 1)
      if block == 1:
        self.assertEqual(read.sum(), 2 * needed.size)


class OneHostTest(support.TestCase):
  def test_unstacking_an_inner_axis_reads_once(self):
    stack = hosts.numbers(0, (256, 24, 64))
    checkpoints.save(self.tmp, {'layers': stack})
    target = {
      f'layer_{i}': jax.ShapeDtypeStruct((256, 64), 'float32')
      for i in range(24)
    }
    unstack, before = (
      checkpoints.unstack('layer_{i}', 'layers', axis=1),
      support.bytes_read(),
    )
    state = checkpoints.restore(self.tmp, target, transforms=[unstack]).state
    self.assertLess(support.bytes_read() - before, 1.25 * stack.nbytes)
    testing.assert_states_equal(
      state, {f'layer_{i}': stack[:, i] for i in range(24)}
    )

  @parameterized.parameters(np.array, jnp.array)
  def test_save_stays_within_max_host_bytes(self, kind):
    state = {f'w{i}': kind(hosts.numbers(i, (1021, 1024))) for i in range(8)}
    limit = 4 << 20
    with checkpoints.CheckpointManager(
      self.tmp, max_host_bytes=limit
    ) as manager:
      manager.save(0, {'w': np.ones(2)})
      tracemalloc.start()
      self.addCleanup(tracemalloc.stop)
      manager.save(1, state)
      for x in state.values():
        x.fill(0) if kind is np.array else x.delete()
    self.assertLess(tracemalloc.get_traced_memory()[1], limit)
    expected = {f'w{i}': hosts.numbers(i, (1021, 1024)) for i in range(8)}
    testing.assert_states_equal(checkpoints.load(self.tmp), expected)

  def test_slicing_on_the_device_works_under_another_mesh(self):
    array = hosts.sharded(0, shape=(16, 6))
    with jax.set_mesh(jax.make_mesh((8,), ('other',))):
      part = _arrays.sliced_on_device(
        array.addressable_data(1), (slice(1, 2), slice(0, 6))
      )
    np.testing.assert_array_equal(part(), hosts.numbers(0, (16, 6))[3:4])

  def test_pinned_host_memory_is_copied_and_not_viewed(self):
    sharding = hosts.sharded(0, shape=(8,)).sharding.with_memory_kind(
      'pinned_host'
    )
    slots = jax.device_put(hosts.numbers(0, (8, 1 << 16)), sharding)
    leaf = _leaves.array_leaf((), (), slots.shape, slots.dtype, '')
    array = _arrays.LiveArray('slots', slots, leaf, 1)
    array.finish_copy()
    copy = array.read((slice(0, 1), slice(0, 1 << 16)))()
    self.assertFalse(
      np.shares_memory(copy, np.asarray(slots.addressable_data(0)))
    )
    np.testing.assert_array_equal(copy[0], hosts.numbers(0, (1 << 16,)))


class ReplicasTest(support.TestCase):
  @parameterized.parameters(
    ('float32', (), 'device'),
    ('bfloat16', ('model',), 'device'),
    ('float32', (None, 'data'), 'pinned_host'),
    ('bool', ('data',), 'device'),
    ('int4', (), 'device'),
    ('complex64', ('model',), 'device'),
  )
  def test_one_changed_bit_is_named(self, dtype, spec, memory_kind):
    mesh = jax.make_mesh((2, 4), ('data', 'model'))
    sharding = jax.NamedSharding(mesh, jax.P(*spec), memory_kind=memory_kind)
    good = jax.device_put(np.zeros((8, 6), dtype), sharding)
    partitioning.check_replicas(
      {
        'w': good,
        'key': jax.device_put(
          jax.random.key(0), sharding.update(spec=jax.P(), memory_kind='device')
        ),
      }
    )
    shards = [x.data for x in good.addressable_shards]
    data = np.array(shards[5])
    data.view(np.uint8)[1, 2] ^= 1
    shards[5] = jax.device_put(data, shards[5].sharding)
    bad = jax.make_array_from_single_device_arrays(good.shape, sharding, shards)
    with self.assertSays('replicas of `b/w` differ', 'device 5 of process 0'):
      partitioning.check_replicas({'a': good, 'b': {'w': bad}})


def on_mesh(spec, kind='device', explicit=False):
  types = [
    jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
  ] * 2
  mesh = jax.sharding.Mesh(
    np.reshape(jax.devices(), (-1, 2)), ('x', 'y'), axis_types=tuple(types)
  )
  spec = [tuple(x) if isinstance(x, list) else x for x in spec]
  return jax.NamedSharding(mesh, jax.P(*spec), memory_kind=kind)


def bits(shape, dtype):
  """Returns an array of random bytes, with NaNs and negative zeros in it."""
  size = math.prod(shape) * np.dtype(dtype).itemsize
  raw = np.random.default_rng(0).choice(
    np.uint8([0, 0x80, 0x7F, 0xFF, 0x3C]), size
  )
  return raw.view(dtype).reshape(shape)


def save_and_count(index, folder, spec, shape, dtype):
  data = bits(shape, dtype)
  array = jax.make_array_from_callback(
    data.shape, on_mesh(spec), lambda i: data[i]
  )
  checkpoints.save(folder, {'w': array})
  return sum(
    x.stat().st_size for x in pathlib.Path(folder).glob(f'*/chunks.{index}.*')
  )


def restore_and_count(index, path, spec, shape, dtype, kind, explicit):
  sharding = on_mesh(spec, kind, explicit)
  target = {'w': jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)}
  with jax.set_mesh(sharding.mesh):
    checkpoints.restore(path, target)  # Compiling reads files too.
    before = support.bytes_read()
    array = checkpoints.restore(path, target).state['w']
  count = support.bytes_read() - before
  assert array.sharding == sharding and hosts.holds(array, bits(shape, dtype))
  return count


class TwoHostsTest(support.TestCase):
  HOSTS = 2

  @classmethod
  def setUpClass(cls):
    super().setUpClass()
    cls.job = cls.enter_context(hosts.Job(cls.HOSTS, devices=2))

  @parameterized.parameters(
    ([], [], (1021, 509), 'float32', 'device', False),
    ([['x', 'y']], [None, ['x', 'y']], (1024, 512), 'bfloat16', 'device', True),
    (['y'], [None, None, 'y'], (6, 131, 512), 'float32', 'pinned_host', False),
    ([None, 'x'], ['x', 'y'], (1024, 512), 'float32', 'device', False),
  )
  def test_each_byte_is_written_and_read_once(
    self, saved, wanted, shape, dtype, *place
  ):
    data = bits(shape, dtype)
    written = self.job.call(save_and_count, self.tmp / 'c', saved, shape, dtype)
    self.assertLess(max(written), 1.2 * data.nbytes / self.HOSTS)
    theirs = ocp.PyTreeCheckpointer().restore(data_folder(self.tmp / 'c'))
    self.assertEqual(theirs['w'].tobytes(), data.tobytes())
    safetensors.numpy.save_file({'w': data}, self.tmp / 'w.safetensors')
    for path in (self.tmp / 'c', self.tmp / 'w.safetensors'):
      read = self.job.call(
        restore_and_count, path, wanted, shape, dtype, *place
      )
      self.assertLess(sum(read), 1.25 * data.nbytes, path)


@pytest.mark.slow
class FourHostsTest(TwoHostsTest):
  HOSTS = 4
