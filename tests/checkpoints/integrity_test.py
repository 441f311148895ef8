"""Damaged checkpoints are detected, and those of format 1 still open."""

import json
import random

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

from tests import stores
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
  """Returns the tree that `tests/data/format_1` holds. Never change it."""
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


@stores.everywhere(slow=True)
class IntegrityTest(stores.TestCase):
  @parameterized.parameters(flip, zero, truncate, delete)
  def test_damaged_file_never_restores_wrong_values(self, damage):
    specs = {'big': ((512, 256), ('embed', 'mlp')), **support.SPECS}
    state = support.partitioner(2, 4).init(
      lambda: support.stepped(support.make_state(specs=specs))
    )
    target = support.partitioner(4, 2).abstract_init(lambda: state)
    folder, rng, caught = self.root / 'c', random.Random(0), 0
    checkpoints.save(folder, state)
    for file in stores.files(folder):
      whole = stores.read(file)
      for _ in range(1 if damage is delete or self.store != 'local' else 6):
        data = damage(whole, rng)
        self.storage.delete(file) if data is None else stores.write(file, data)
        try:
          testing.assert_states_equal(
            checkpoints.restore(folder, target).state, state
          )
          status = 0
        except checkpoints.CheckpointError as error:
          self.assertRegex(str(error), r'`(target|state)/|manifest\.json')
          status, caught = 1, caught + 1
        self.assertEqual(support.run_cli('verify', folder)[0], status)
      stores.write(file, whole)
    self.assertGreater(caught, 2 if self.store == 'local' else 1)

  def test_change_to_any_byte_of_the_manifest_is_detected(self):
    tree = {'a': np.arange(3), 'b': 5}
    checkpoints.save(self.root, tree, metadata={'cost': 1})
    file = self.root / 'manifest.json'
    whole = stores.read(file)
    stride = 1 if self.store == 'local' else 19
    for at, byte in list(enumerate(whole))[::stride]:
      stores.write(file, whole[:at] + bytes([byte ^ 1]) + whole[at + 1 :])
      self.assertRaises(
        checkpoints.CheckpointError, checkpoints.inspect, self.root
      )

  def test_reformatted_manifest_still_loads(self):
    checkpoints.save(self.root, {'a': 5})
    file = self.root / 'manifest.json'
    text = json.dumps(json.loads(stores.read(file)), indent=2)
    stores.write(file, text.replace('\n', '\r\n').encode('utf-8-sig'))
    self.assertEqual(checkpoints.load(self.root), {'a': 5})

  def test_data_of_another_checkpoint_fails_its_checksum(self):
    for name, value in (('a', 1), ('b', -1)):
      checkpoints.save(self.root / name, {'w': np.full(9, value)})
    ours, theirs = (
      self.root / name / self.names(self.root / name)[0] for name in 'ab'
    )
    self.storage.delete_folder(ours)
    stores.copy(theirs, ours)
    with self.assertSays('`w`', 'does not match its checksum'):
      checkpoints.load(self.root / 'a')


@stores.everywhere
class FormatOneTest(stores.TestCase):
  def test_the_committed_checkpoint_opens(self):
    tree = released_tree()
    run = stores.copy(support.DATA / 'format_1', self.root)
    result = checkpoints.restore(run, tree)
    self.assertLen(result.report.loaded, 12)
    testing.assert_states_equal(result.state, tree)
    self.assertEqual((result.step, result.metadata), (7, {'preemptions': 2}))
    info = checkpoints.inspect(run)
    self.assertEqual(info.metrics, {'loss': 0.5})

  def test_the_committed_log_opens(self):
    file = stores.copy(support.DATA / 'format_1.log', self.root / 'log')
    records = checkpoints.PytreeLog(file).read()
    testing.assert_states_equal(records, [(7, released_tree())])

  def test_a_newer_version_is_refused(self):
    stores.copy(support.DATA / 'format_1/checkpoint_7', self.root / 'c')
    file = self.root / 'c/manifest.json'
    newer = {**json.loads(stores.read(file)), 'version': 3}
    stores.write(file, json.dumps(newer).encode())
    with self.assertSays('format version 3', 'Upgrade trainstate'):
      checkpoints.load(self.root / 'c')
