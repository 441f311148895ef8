"""The committed checkpoint of format 2, which every later release must open."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from tests import support
import trainstate
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import testing

SAMPLE = support.DATA / 'format_2'


def released_tree():
  """Returns the tree that two hosts saved as the sample. Never change it."""
  params = {
    'rows': np.arange(48, dtype=np.float32).reshape(4, 12),
    'replicated': (np.arange(263 * 1009) % 251)
    .astype(np.uint8)
    .reshape(263, 1009),
    'a.b/c': np.arange(4).astype(jnp.bfloat16),
  }
  optimizer = optimizers.MultiOptimizer(
    [('rows', optimizers.sgd(0.1, momentum=0.9))]
  )
  state = trainstate.TrainState.create(optimizer, {'params': params})
  return {
    'train': jax.tree.map(np.asarray, state.replace_step(np.int32(7))),
    'other': [
      jax.random.wrap_key_data(np.uint32([1, 2])),
      np.zeros((0, 2)),
      None,
    ],
    'python': (True, 2**70, 0.1, 1j, 'größe', b'\xff'),
  }


class FormatTwoTest(support.TestCase):
  def test_sample_restores_with_its_metadata_and_data_position(self):
    tree, position = released_tree(), support.Position()
    result = checkpoints.restore(SAMPLE, tree, iterator={'train': position})
    self.assertLen(result.report.loaded, 13)
    testing.assert_states_equal(result.state, tree)
    self.assertEqual((result.step, result.metadata), (7, {'preemptions': 2}))
    self.assertEqual(position.value, {'index': 12})
    info = checkpoints.inspect(SAMPLE)
    self.assertEqual(info.metrics, {'loss': 0.5})
    slots = [x.owner for x in info.leaves.values() if x.role == 'slot']
    self.assertEqual(slots, ['train/target/rows'])

  def test_orbax_reads_the_parameters_of_the_sample(self):
    step = SAMPLE / 'checkpoint_7'
    data = step / json.loads((step / 'manifest.json').read_text())['data']
    theirs = ocp.PyTreeCheckpointer().restore(data)['train']['target']
    testing.assert_states_equal(theirs, released_tree()['train'].params)
