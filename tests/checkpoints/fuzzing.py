"""Feeds mutated files to every reader, under a cap on memory and time.

    python -m tests.checkpoints.fuzzing FIRST_SEED COUNT [TARGET...]

A mutation changes a file's parsed structure, or its bytes. Checksums are then
computed again, so that it reaches the code behind them. Any exception other
than a `CheckpointError` is a fault, and is printed with its target and seed.
"""

import base64
import contextlib
import copy
import io
import json
import pathlib
import random
import resource
import shutil
import signal
import struct
import sys
import tempfile
import traceback
import warnings
import zipfile

from flax import serialization
import jax
import msgpack
import numpy as np
from tensorboardX import record_writer
from tensorboardX.proto import event_pb2
import tensorstore as ts
import xxhash

from tests import support
from trainstate import checkpoints
from trainstate import cli
from trainstate import optimizers
from trainstate.checkpoints._formats import zarr
from trainstate.checkpoints._formats.native import records
from trainstate.checkpoints._formats.orbax import tree as orbax_tree

CPU_SECONDS, RESIDENT_BYTES, ADDRESS_BYTES = 10, 512 << 20, 4 << 30
FORMATS = ('trainstate', 'orbax', 'safetensors', 'msgpack')
NUMBERS = (0, 1, -1, 2, 3, 255, 2**31, 2**40, 2**63 - 1, -(2**63), 0.5, 1e300)
WORDS = (
  *('', '.', '..', '/', 'a/b', '%2F', '\0', 'é'),
  *('{', '{l}', '(', 'a{9999999999999}'),
  *('array', 'key', 'python', 'none', 'empty', 'list', 'slot', 'parameter'),
  *('F4', 'F64', 'O', 'V0', 'U9', 'f4,(', 'int4', 'bool', '>f8', 'a/' * 200),
)  # fmt: skip
TREE = {
  'target': {'w': np.arange(12, dtype='f').reshape(3, 4), 'b': np.ones(4, 'f')},
  'list': [np.int32(3), np.zeros(2, bool)],
}


def nested(depth):
  return json.loads('[' * depth + ']' * depth)


def places(node):
  """Yields every container in a document with each of its keys."""
  if isinstance(node, dict | list):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
      yield node, key
      yield from places(node[key])


def mutated(document, rng):
  """Returns a copy in which up to three values are changed, added or gone."""
  root = [copy.deepcopy(document)]
  everywhere = list(places(root))
  # Most places are in the many leaves, so the few at the top get more turns.
  top = [(node, key) for node, key in everywhere if node is root[0]]
  for _ in range(rng.choice([1, 1, 2, 3])):
    node, key = rng.choice(top if top and rng.random() < 0.25 else everywhere)
    other, other_key = rng.choice(everywhere)
    with contextlib.suppress(LookupError):  # An earlier change may remove it.
      old, action = node[key], rng.randrange(8)
      if action == 0 and node is not root:
        del node[key]
      elif action == 1 and isinstance(node, list):
        node.extend([copy.deepcopy(old)] * rng.choice([1, 1, 40]))
      elif action == 1:
        node[rng.choice([*WORDS, f'{key}/a'])] = copy.deepcopy(old)
      elif action == 2:
        node[key] = copy.deepcopy(other[other_key])
      elif action < 6 and isinstance(old, int | str):
        node[key] = rng.choice(NUMBERS if isinstance(old, int) else WORDS)
      else:
        odd = [None, True, [], {}, [old], {'a': old}, nested(150), float('nan')]
        node[key] = copy.deepcopy(rng.choice([*odd, *odd, *NUMBERS, *WORDS]))
  return root[0]


def scrambled(data, rng):
  """Returns the bytes with a few changed, or cut short."""
  data = bytearray(data)
  if rng.random() < 0.1:
    return bytes(data[: rng.randrange(len(data))])
  for _ in range(rng.choice([1, 1, 2, 4])):
    start, size = rng.randrange(len(data)), rng.choice([1, 1, 2, 4])
    choices = [rng.randbytes(size), b'\xff' * size, bytes(size)]
    data[start : start + size] = rng.choice(choices)
  return bytes(data)


def changed_json(text, rng):
  if rng.random() < 0.1:
    return scrambled(text, rng)
  return json.dumps(mutated(json.loads(text), rng)).encode()


def changed_record(data, rng):
  header, _, body = data.partition(b'\n')
  return changed_json(header, rng) + b'\n' + body


def write_manifest(file, document):
  if isinstance(document, dict):
    document.pop('checksum', None)
    text = json.dumps(document, sort_keys=True, separators=(',', ':'))
    document['checksum'] = xxhash.xxh3_64_hexdigest(text.encode())
  file.write_text(json.dumps(document))


def log_bytes(body):
  fields = (1, len(body), xxhash.xxh3_64_intdigest(body))
  own = xxhash.xxh3_64_intdigest(struct.pack('<qQQQ', *fields, 0))
  return b'trainstate log 1\n' + struct.pack('<qQQQ', *fields, own) + body


def event_record(event):
  """Frames an event as TensorBoard's files do."""
  return b''.join(
    part + struct.pack('<I', record_writer.masked_crc32c(part))
    for part in (struct.pack('<Q', len(event)), event)
  )


def write_zarr3_tree(folder):
  """Writes what Orbax does with `use_zarr3=True` and `use_ocdbt=False`."""
  spec = {'driver': 'zarr3', 'kvstore': f'file://{folder}/target.w'}
  array = ts.open(spec, create=True, dtype='float32', shape=(3, 4)).result()
  array[...] = TREE['target']['w']
  document = orbax_tree.encode([(('target', 'w'), 'np.ndarray')])
  document.update(use_zarr3=True, store_array_data_equal_to_fill_value=False)
  (folder / '_METADATA').write_text(json.dumps(document))


class Iterator:
  def get_state(self):
    return {'seen': np.arange(3), 'epoch': 2, 'key': jax.random.key(0)}

  def set_state(self, state):
    del state


class Targets:
  """Each public method changes one sample, and returns the calls to try."""

  def __init__(self, root):
    self._root, self._state = root, support.make_state(optimizers.adam(0.1))
    self._tree = {
      **TREE,
      'large': np.ones((300, 300), 'f'),
      'text': 'a',
      'n': 1,
    }
    for name, tree in (('state', self._state), ('tree', self._tree)):
      with checkpoints.CheckpointManager(root / name) as manager:
        manager.save(7, tree, metrics={'loss': 1}, iterator=Iterator())
    checkpoints.save(root / 'plain', TREE)
    for to in ('safetensors', 'msgpack'):
      checkpoints.convert(root / 'plain', root / f'w.{to}', to=to)
    checkpoints.convert(root / 'tree', root / 'orbax', to='orbax')
    checkpoints.export(TREE, root / 'shards', max_shard_bytes=1)
    shutil.copytree(support.DATA / 'format_1', root / 'format_1')
    (root / 't5x/w').mkdir(parents=True)
    header = zarr.header((3, 4), (3, 4), np.dtype('f'))
    (root / 't5x/w/.zarray').write_bytes(header)
    (root / 't5x/w/0.0').write_bytes(bytes(48))
    spec = {'driver': 'zarr', 'kvstore': {'path': 'w'}}
    weights = {'w': {**spec, 'metadata': json.loads(header)}}
    index = {'version': 3, 'optimizer': {'target': weights, 'step': 1}}
    (root / 't5x/checkpoint').write_bytes(msgpack.packb(index))
    write_zarr3_tree(root / 'zarr3')
    # An overwrite that was cut off before its files were put in place.
    pending = shutil.copytree(root / 'orbax', root / 'pending')
    names = '_METADATA', '_strings.json'
    record = {
      'manifest': (pending / 'manifest.ocdbt').read_bytes().hex(),
      'files': {x: json.loads((pending / x).read_text()) for x in names},
    }
    (pending / '_PENDING').write_text(json.dumps(record))
    self.originals = {x: x.read_bytes() for x in root.rglob('*') if x.is_file()}
    self.changed = []

  def _file(self, name):
    self.changed.append(file := next(self._root.glob(name)))
    return file

  def _change(self, name, change, rng):
    file = self._file(name)
    file.write_bytes(change(file.read_bytes(), rng))

  def _reads(self, name, rng, target=TREE, **options):
    path, out = self._root / name, self._root / 'out'
    shutil.rmtree(out, ignore_errors=True)
    rarely = [
      lambda: checkpoints.verify(path),
      lambda: checkpoints.convert(path, out / 'a', to=rng.choice(FORMATS)),
      lambda: checkpoints.restore(path, target, params_only=True),
      lambda: cli.main(['inspect', str(path)]),
    ]
    return [
      lambda: checkpoints.load(path),
      lambda: checkpoints.restore(path, target, **options),
      rng.choice(rarely),
    ]

  def _manifest(self, name, rng, target, **options):
    file = self._file(f'{name}/checkpoint_7/manifest.json')
    write_manifest(file, mutated(json.loads(file.read_text()), rng))

    def list_steps():
      run = self._root / name
      manager = checkpoints.CheckpointManager(run)
      return manager.all_steps(), manager.latest_step()

    return [*self._reads(name, rng, target, **options), list_steps]

  def manifest_of_a_state(self, rng):
    return self._manifest('state', rng, self._state, iterator=Iterator())

  def manifest_of_a_tree(self, rng):
    return self._manifest('tree', rng, self._tree, iterator=Iterator())

  def manifest_of_format_1(self, rng):
    return self._manifest('format_1', rng, TREE)

  def table(self, rng):
    self._change('tree/checkpoint_7/*/table.0', scrambled, rng)
    return self._reads('tree', rng, self._tree)

  def data_position(self, rng):
    file = self._file('tree/checkpoint_7/manifest.json')
    document = json.loads(file.read_text())
    record = changed_record(base64.b64decode(document['iterators'][0]), rng)
    document['iterators'] = [base64.b64encode(record).decode()]
    write_manifest(file, document)
    return self._reads('tree', rng, self._tree, iterator=Iterator())[1:2]

  def log(self, rng):
    body = records.encode({**TREE, 'text': 'a', 'key': jax.random.key(0)})
    content = log_bytes(changed_record(body, rng))
    if rng.random() < 0.2:
      content = scrambled(content, rng)
    (self._root / 'log').write_bytes(content)
    log = checkpoints.PytreeLog(self._root / 'log')
    return [log.read, lambda: log.truncate(5)]

  def safetensors(self, rng):
    def change(data, rng):
      end = 8 + int.from_bytes(data[:8], 'little')
      header = changed_json(data[8:end], rng)
      return len(header).to_bytes(8, 'little') + header + data[end:]

    self._change('w.safetensors', change, rng)
    return self._reads('w.safetensors', rng)

  def safetensors_index(self, rng):
    self._change('shards/*.index.json', changed_json, rng)
    return self._reads('shards', rng)

  def orbax(self, rng):
    name = rng.choice(['_METADATA'] * 5 + ['_strings.json'])
    self._change(f'orbax/{name}', changed_json, rng)
    return self._reads('orbax', rng, self._tree)

  def zarr(self, rng):
    self._change('t5x/w/.zarray', changed_json, rng)
    return self._reads('t5x', rng)

  def zarr3(self, rng):
    self._change('zarr3/target.w/zarr.json', changed_json, rng)
    return self._reads('zarr3', rng, {'target': {'w': TREE['target']['w']}})

  def orbax_overwrite(self, rng):
    self._change('pending/_PENDING', changed_json, rng)
    return self._reads('pending', rng, self._tree)

  def events(self, rng):
    event = event_pb2.Event(step=1)
    event.summary.value.add(tag='loss', simple_value=0.5)
    event.summary.value.add(tag='loss').tensor.tensor_content = bytes(4)
    data = event_record(scrambled(event.SerializeToString(), rng)) * 2
    if rng.random() < 0.5:
      data = scrambled(data, rng)
    (self._root / 'out.tfevents').write_bytes(data)
    look_up = checkpoints.populate_metrics_for_steps
    return [lambda: look_up(self._root, 'loss', [1])]

  def t5x_index(self, rng):
    file = self._file('t5x/checkpoint')
    index = mutated(msgpack.unpackb(file.read_bytes()), rng)
    file.write_bytes(msgpack.packb(index))
    return self._reads('t5x', rng)

  def msgpack_bytes(self, rng):
    self._change('w.msgpack', scrambled, rng)
    return self._reads('w.msgpack', rng)

  def msgpack_arrays(self, rng):
    array = [[2], 'float32', bytes(8)]
    array = msgpack.ExtType(1, msgpack.packb(mutated(array, rng)))
    whole = msgpack.unpackb(serialization.msgpack_serialize(np.ones(2, 'f')))
    tree = {'target': {'w': array, 'b': whole}}
    if rng.random() < 0.5:
      chunks = {'shape': {'0': 4}, 'chunks': {'0': whole, '1': whole}}
      tree = mutated({'w': {'__msgpack_chunked_array__': True, **chunks}}, rng)
    self._file('w.msgpack').write_bytes(msgpack.packb(tree))
    return self._reads('w.msgpack', rng)

  def npz(self, rng):
    header = {'descr': '<f4', 'fortran_order': False, 'shape': [3, 4]}
    in_header, name = rng.random() < 0.5, 'target/w'
    if in_header:
      header, name = mutated(header, rng), rng.choice([name] * 30 + [*WORDS])
    if isinstance(header, dict) and isinstance(header.get('shape'), list):
      header['shape'] = tuple(header['shape'])
    text = repr(header).encode()[:60000] + b'\n'
    member = b'\x93NUMPY\1\0' + struct.pack('<H', len(text)) + text + bytes(48)
    compression = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    with zipfile.ZipFile(stream := io.BytesIO(), 'w') as archive:
      for each in (name, 'target/b'):
        archive.writestr(zipfile.ZipInfo(f'{each}.npy'), member, compression)
    data = stream.getvalue()
    data = data if in_header else scrambled(data, rng)
    (self._root / 'w.npz').write_bytes(data)
    return self._reads('w.npz', rng)

  def weight_map(self, rng):
    rule = {'stored': 'target/w', 'ours': 'w', 'pattern': 'a (b c) -> c b a'}
    rules = [{**rule, 'sizes': {'b': 2}}, ['target/{n:b}', '{n:b}']]
    text = json.dumps({'rules': rules, 'ignore': ['list.*']}).encode()
    (file := self._root / 'map.json').write_bytes(changed_json(text, rng))
    target = {'w': np.ones((2, 2, 3), 'f'), 'b': np.ones(4, 'f')}
    return [
      lambda: checkpoints.restore(
        self._root / 'w.safetensors',
        target,
        weight_map=checkpoints.WeightMap.from_json(file),
      )
    ]


NAMES = [name for name in vars(Targets) if not name.startswith('_')]


class TookTooLong(BaseException):
  pass


def _time_out(*_):
  raise TookTooLong


def _status(name):
  lines = pathlib.Path('/proc/self/status').read_text().splitlines()
  return next(int(x.split()[1]) << 10 for x in lines if x.startswith(name))


def _try(call):
  """Returns whether the call succeeded, or raises if it shows a fault."""
  peak = _status('VmHWM')
  signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
  try:
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
      call()
  except checkpoints.CheckpointError:
    return False
  finally:
    signal.setitimer(signal.ITIMER_PROF, 0)
    if _status('VmHWM') > peak + RESIDENT_BYTES:
      raise MemoryError('It took too much memory.')
  return True


def main(first, count, names):
  warnings.simplefilter('ignore')
  signal.signal(signal.SIGPROF, _time_out)
  faults, accepted = 0, dict.fromkeys(names, 0)
  with tempfile.TemporaryDirectory() as root:
    targets = Targets(pathlib.Path(root))
    limit = _status('VmSize') + ADDRESS_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for seed in range(first, first + count):
      for name in names:
        calls = getattr(targets, name)(random.Random(f'{name} {seed}'))
        try:
          outcomes = [_try(call) for call in calls]
          accepted[name] += outcomes[0]
        except (Exception, TookTooLong):
          faults += 1
          print(f'FAULT: {name} {seed}\n{traceback.format_exc(-3)[-900:]}')
        while targets.changed:
          file = targets.changed.pop()
          file.write_bytes(targets.originals[file])
  print(f'{count * len(names)} cases, {faults} faults. Accepted: {accepted}')
  return 1 if faults else 0


if __name__ == '__main__':
  sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:] or NAMES))
