import json
import random
import shutil

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

from tests import support
from trainstate import checkpoints
from trainstate import testing


def flip(data, rng):
  at = rng.randrange(len(data))
  return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def zero(data, rng):
  at = rng.randrange(len(data))
  return (data[:at] + bytes(4096) + data[at + 4096 :])[: len(data)]


def truncate(data, rng):
  return data[: rng.randrange(len(data))]


def delete(data, rng):
  return None


def released_tree():
  """What `tests/data/format_1` holds. Neither may ever change."""
  return {
    'target': {
      'dense': {'kernel': np.arange(32, dtype=np.float32).reshape(4, 8)},
      'a.b/c': jnp.arange(4, dtype=jnp.bfloat16),
    },
    'state': {
      'step': jnp.int32(7),
      'param_states': ({3: np.int64(2**40)}, None, []),
    },
    'extras': {
      'rng': jax.random.wrap_key_data(np.uint32([1, 2])),
      'empty': np.zeros((0, 2)),
    },
    'python': [True, 2**70, 0.1, 1j, 'größe', b'\xff'],
  }


class IntegrityTest(support.TestCase):
  @parameterized.parameters(flip, zero, truncate, delete)
  def test_damage_is_an_error_or_harmless(self, damage):
    specs = {'big': ((512, 256), ('embed', 'mlp')), **support.SPECS}
    state = support.partitioner(2, 4).init(
      lambda: support.stepped(support.make_state(specs=specs))
    )
    target = support.partitioner(4, 2).abstract_init(lambda: state)
    folder, rng, caught = self.tmp / 'c', random.Random(0), 0
    checkpoints.save(folder, state)
    for file in sorted(x for x in folder.rglob('*') if x.is_file()):
      whole = file.read_bytes()
      for _ in range(1 if damage is delete else 6):
        data = damage(whole, rng)
        file.unlink() if data is None else file.write_bytes(data)
        try:
          testing.assert_states_equal(
            checkpoints.restore(folder, target).state, state
          )
          status = 0
        except checkpoints.CheckpointError as error:
          self.assertRegex(str(error), r'`(target|state)/|manifest\.json')
          status, caught = 1, caught + 1
        self.assertEqual(support.run_cli('verify', folder)[0], status)
      file.write_bytes(whole)
    self.assertGreater(caught, 2)

  def test_every_byte_of_the_manifest_counts(self):
    tree = {'a': np.arange(3), 'b': 5}
    checkpoints.save(self.tmp, tree, metadata={'cost': 1})
    file = self.tmp / 'manifest.json'
    whole = file.read_bytes()
    for at, byte in enumerate(whole):
      file.write_bytes(whole[:at] + bytes([byte ^ 1]) + whole[at + 1 :])
      self.assertRaises(
        checkpoints.CheckpointError, checkpoints.inspect, self.tmp
      )

  def test_a_reformatted_manifest_is_the_same(self):
    checkpoints.save(self.tmp, {'a': 5})
    file = self.tmp / 'manifest.json'
    text = json.dumps(json.loads(file.read_text()), indent=2)
    file.write_text(text, 'utf-8-sig', newline='\r\n')
    self.assertEqual(checkpoints.load(self.tmp), {'a': 5})

  def test_data_of_another_checkpoint(self):
    for name, value in (('a', 1), ('b', -1)):
      checkpoints.save(self.tmp / name, {'w': np.full(9, value)})
    ours, theirs = (next((self.tmp / name).glob('data-*')) for name in 'ab')
    shutil.rmtree(ours)
    theirs.rename(ours)
    with self.assertSays('`w`', 'does not match its checksum'):
      checkpoints.load(self.tmp / 'a')


class FormatOneTest(support.TestCase):
  def test_the_committed_checkpoint_opens(self):
    tree = released_tree()
    result = checkpoints.restore(support.DATA / 'format_1', tree)
    self.assertLen(result.report.loaded, 12)
    testing.assert_states_equal(result.state, tree)
    self.assertEqual((result.step, result.metadata), (7, {'preemptions': 2}))
    info = checkpoints.inspect(support.DATA / 'format_1')
    self.assertEqual(info.metrics, {'loss': 0.5})

  def test_the_committed_log_opens(self):
    records = checkpoints.PytreeLog(support.DATA / 'format_1.log').read()
    testing.assert_states_equal(records, [(7, released_tree())])

  def test_a_newer_version_is_refused(self):
    shutil.copytree(support.DATA / 'format_1/checkpoint_7', self.tmp / 'c')
    file = self.tmp / 'c/manifest.json'
    file.write_text(json.dumps({**json.loads(file.read_text()), 'version': 3}))
    with self.assertSays('format version 3', 'Upgrade trainstate'):
      checkpoints.load(self.tmp / 'c')
