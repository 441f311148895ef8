"""Every reader refuses a repeated key, and a claim that is over its limits."""

import json
import struct
import tracemalloc

from absl.testing import parameterized
import msgpack
import numpy as np
from tensorboardX.proto import event_pb2

from tests import support
from tests.checkpoints import fuzzing
from trainstate import checkpoints
from trainstate.checkpoints._formats import zarr
from trainstate.checkpoints._formats.native import records
from trainstate.experiment import hub

Error = checkpoints.CheckpointError
TREE = {'v': np.ones(2, 'f'), 'w': np.ones(3, 'f'), 'text': 'a'}
ARRAYS = {name: TREE[name] for name in 'vw'}
DEEP = b'[' * 100_000 + b']' * 100_000


def with_key(text, key, value=b'0'):
  """Adds a key at the start of the first JSON object in the text."""
  return text.replace(b'{', b'{"%s":%s,' % (key.encode(), value), 1)


def safetensors_bytes(header, data=b''):
  return struct.pack('<Q', len(header)) + header + data


class JsonTest(support.TestCase):
  """Each `edit_` method changes a sample's JSON, and returns its reader."""

  def edit(self, pattern, change):
    (file,) = self.tmp.glob(pattern)
    file.write_bytes(change(file.read_bytes()))

  def converted(self, tree, to):
    checkpoints.save(self.tmp / 'step', tree)
    checkpoints.convert(self.tmp / 'step', self.tmp / to, to=to)
    return lambda: checkpoints.load(self.tmp / to)

  def edit_manifest(self, change):
    checkpoints.save(self.tmp, TREE)
    self.edit('manifest.json', change)
    return lambda: checkpoints.load(self.tmp)

  def edit_format_1(self, change):
    stored = support.DATA / 'format_1/checkpoint_7/manifest.json'
    (step := self.tmp / 'checkpoint_7').mkdir()
    (step / stored.name).write_bytes(change(stored.read_bytes()))
    return lambda: checkpoints.inspect(step)

  def edit_safetensors(self, change):
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    file = self.tmp / 'model.safetensors'
    file.write_bytes(safetensors_bytes(change(header), b'\0'))
    return lambda: checkpoints.load(file)

  def edit_safetensors_index(self, change):
    checkpoints.export(ARRAYS, self.tmp, max_shard_bytes=1)
    self.edit('*.index.json', change)
    return lambda: checkpoints.load(self.tmp)

  def edit_orbax(self, change):
    read = self.converted(TREE, 'orbax')
    self.edit('orbax/_METADATA', change)
    return read

  def edit_orbax_strings(self, change):
    read = self.converted(TREE, 'orbax')
    self.edit('orbax/_strings.json', change)
    return read

  def edit_zarr(self, change):
    header = zarr.header((1,), (1,), np.dtype('f'))
    spec = {'driver': 'zarr', 'kvstore': {'path': 'w'}}
    index = {'w': {**spec, 'metadata': json.loads(header)}}
    (self.tmp / 'checkpoint').write_bytes(msgpack.packb(index))
    (self.tmp / 'w').mkdir()
    (self.tmp / 'w/.zarray').write_bytes(change(header))
    (self.tmp / 'w/0').write_bytes(bytes(4))
    return lambda: checkpoints.load(self.tmp)

  def edit_zarr3(self, change):
    fuzzing.write_zarr3_tree(self.tmp)
    self.edit('target.w/zarr.json', change)
    return lambda: checkpoints.load(self.tmp)

  def edit_log(self, change):
    file = self.tmp / 'log'
    file.write_bytes(fuzzing.log_bytes(change(records.encode(TREE))))
    return checkpoints.PytreeLog(file).read

  def edit_weight_map(self, change):
    (file := self.tmp / 'map.json').write_bytes(change(b'{"rules": []}'))
    return lambda: checkpoints.WeightMap.from_json(file)

  READERS = tuple(name for name in list(vars()) if name.startswith('edit_'))

  @parameterized.parameters(*READERS)
  def test_repeated_key_is_refused(self, name):
    read = getattr(self, name)(lambda x: with_key(with_key(x, 'k'), 'k'))
    with self.assertSays("the key 'k' occurs twice", error=Error):
      read()

  @parameterized.parameters(*READERS)
  def test_deep_nesting_is_refused(self, name):
    read = getattr(self, name)(lambda x: with_key(x, 'k', DEEP))
    with self.assertSays('nested too deep', error=Error):
      read()

  def test_repeated_key_in_a_model_config_is_refused(self):
    (self.tmp / 'config.json').write_text('{"d_model": 4, "d_model": 8}')
    with self.assertSays('config.json', "the key 'd_model' occurs twice"):
      hub.model_config(str(self.tmp))

  @parameterized.product(
    key=['iterators', 'leaves', 'metadata', 'metrics', 'data', 'optimizer'],
    value=[5, [5]],
  )
  def test_manifest_key_of_another_type_is_refused(self, key, value):
    checkpoints.save(self.tmp, TREE)
    file = self.tmp / 'manifest.json'
    fuzzing.write_manifest(file, {**json.loads(file.read_text()), key: value})
    with self.assertSays('cannot interpret', error=Error):
      checkpoints.restore(self.tmp, TREE)


def deep_name():
  entry = {'dtype': 'U8', 'shape': [1], 'data_offsets': [0, 1]}
  return safetensors_bytes(json.dumps({'a/' * 10_000: entry}).encode(), b'\0')


class LimitsTest(support.TestCase):
  @parameterized.named_parameters(
    ('deep_name', deep_name, 'over 100 levels'),
    ('repeated_key', lambda: b'\x82\xa1k\x01\xa1k\x02', 'occurs twice'),
    ('equal_paths', lambda: msgpack.packb({1: 1, '1': 2}), 'occurs twice'),
    ('false_count', lambda: b'\xdd\xff\xff\xff\xff\x00', 'cut short'),
    ('false_length', lambda: b'\x91\xdb\xff\xff\xff\xff', 'cut short'),
    (
      'many_entries',
      lambda: b'\xdd' + struct.pack('>I', 3_000_000) + bytes(3_000_000),
      'over the limits for msgpack',
    ),
    (
      'long_key_above_many_entries',
      lambda: msgpack.packb({'k' * 100_000: [0] * 10_000}),
      'over the limits for msgpack',
    ),
    (
      'many_deep_entries',
      lambda: b'\x91' * 95 + msgpack.packb([0] * 400_000),
      'over the limits for msgpack',
    ),
  )
  def test_small_file_is_refused_in_little_memory(self, content, message):
    (file := self.tmp / 'weights').write_bytes(content())
    tracemalloc.start()
    self.addCleanup(tracemalloc.stop)
    with self.assertSays(message, error=Error):
      checkpoints.load(file)
    self.assertLess(tracemalloc.get_traced_memory()[1], 8 << 20)

  def test_false_length_in_an_event_file_gives_a_warning(self):
    event = event_pb2.Event(step=1)
    event.summary.value.add(tag='loss', simple_value=0.5)
    record = fuzzing.event_record(event.SerializeToString())
    file, look_up = (
      self.tmp / 'tfevents',
      checkpoints.populate_metrics_for_steps,
    )
    file.write_bytes(record + record[:-1])  # The writer has not finished.
    with self.assertNoWarnings():
      self.assertEqual(look_up(self.tmp, 'loss', [1]), {1: 0.5})
    file.write_bytes(record + b'\xff' + record[1:])
    with self.assertWarnsRegex(UserWarning, 'is damaged'):
      self.assertEqual(look_up(self.tmp, 'loss', [1]), {1: 0.5})


class FuzzingTest(support.TestCase):
  def test_mutated_files_raise_only_checkpoint_errors(self):
    seeds = 10
    # It needs its own process, because it limits the process's memory.
    process = support.start('-m', fuzzing.__name__, 0, seeds, devices=1)
    cases = seeds * len(fuzzing.NAMES)
    self.assertIn(f'{cases} cases, 0 faults', support.finish(process))
