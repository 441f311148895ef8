"""An absltest suite for a model's state, which needs no accelerator.

python examples/state_test.py
"""

from absl.testing import absltest
from flax import linen as nn
import jax
import jax.numpy as jnp

from trainstate import TrainState
from trainstate import memory
from trainstate import optimizers
from trainstate import partitioning
from trainstate import testing


def make_state():
  init = nn.with_logical_partitioning(nn.initializers.ones, ('embed', 'mlp'))
  variables = nn.Dense(64, kernel_init=init).init(
    jax.random.key(0), jnp.ones(16)
  )
  return TrainState.create(optimizers.adamw(1e-3), variables)


class StateTest(absltest.TestCase):
  def test_sharding_changes_no_value(self):
    partitioner = partitioning.PjitPartitioner(4, strict_axes=True)
    testing.assert_states_equal(partitioner.init(make_state), make_state())

  def test_survives_a_checkpoint(self):
    testing.assert_round_trips(partitioning.PjitPartitioner(4).init(make_state))

  def test_each_host_of_the_pod_reads_a_quarter_of_the_batch(self):
    with testing.use_devices(
      testing.fake_tpu_devices('v5e:4x4'), process_index=3
    ):
      layout = partitioning.PjitPartitioner(4).get_data_layout(256)
    self.assertEqual((layout.shard_id, layout.num_shards), (3, 4))

  def test_every_layout_fits_the_pod(self):
    for layout in memory.plan(jax.eval_shape(make_state), devices=16):
      self.assertTrue(layout.fits(hbm_gb=16), layout)


if __name__ == '__main__':
  jax.config.update('jax_num_cpu_devices', 8)
  absltest.main()
