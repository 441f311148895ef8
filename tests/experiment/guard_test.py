"""The trainer skips bad steps, rolls back, and stops at its limit."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from tests import support
from tests.experiment import train_test
from trainstate import checkpoints
from trainstate import testing
from trainstate.checkpoints._t5x import _events
from trainstate.experiment import data
from trainstate.experiment import steps

OPTIONS = (
  'GUARD=True GUARD_PATIENCE=2 BATCH_SIZE=8 SAVE_EVERY=3 LOG_EVERY=1 '
  'EVAL_BATCHES=1 STATISTICS=True TENSORBOARD=True'
)


class GuardedTrainerTest(support.TestCase):
  def spoil(self, bad):
    """Patches the loss to be NaN for the batches with these numbers."""
    batch, token_loss = data.Dataset.batch, steps.token_loss

    def marked(dataset, seed, positions, held_out=False):
      result = batch(dataset, seed, positions, held_out)
      if not held_out and positions[0] // len(positions) in bad:
        result['encoder_input_tokens'][0, 0] = 0
      return result

    def loss(model, params, batch, *keys):
      result = token_loss(model, params, batch, *keys)
      factor = jnp.where(batch['encoder_input_tokens'][0, 0], 1, np.nan)
      return result.replace(total=result.total * factor)

    self.enter_context(mock.patch.object(data.Dataset, 'batch', marked))
    self.enter_context(mock.patch.object(steps, 'token_loss', loss))

  def train(self, name, *args):
    options = [f'--gin.{x}' for x in OPTIONS.split()]
    where = '--workdir', self.tmp / name, '--cpu_devices=8'
    return support.run_cli('train', *where, *train_test.SMALL, *options, *args)

  @pytest.mark.slow
  def test_a_rollback_rewinds_the_records_and_survives_a_resume(self):
    self.spoil({1, 5, 6, 7})
    status, output = self.train('whole', '--steps=7')
    self.assertEqual(status, 0, output)
    self.assertEqual(output.count('Skipped step'), 4)
    self.assertIn('Diverged at step 7. Rolled back to step 3.', output)
    rows = train_test.rows(whole := self.tmp / 'whole')
    self.assertEqual([x['step'] for x in rows], list(range(1, 8)))
    self.assertEqual([x['rollbacks'] for x in rows], [0, 0, 0, 1, 1, 1, 1])
    self.assertEqual([x['skipped'] for x in rows], [0, 1, 1, 2, 2, 2, 2])
    log = checkpoints.PytreeLog(whole / 'statistics.log')
    self.assertEqual([step for step, _ in log.read()], list(range(1, 8)))
    shown = _events.scalars(whole, 'tensorboard/rollbacks')
    self.assertEqual(shown, {x['step']: x['rollbacks'] for x in rows})

    parts = self.tmp / 'parts' / 'checkpoints'
    parts.mkdir(parents=True)
    (whole / 'checkpoints/checkpoint_3').rename(parts / 'checkpoint_3')
    status, output = self.train('parts', '--steps=7', '--gin.GUARD=False')
    self.assertIn('Keep GUARD = True', output)
    self.train('parts', '--steps=7')
    testing.assert_states_equal(*map(checkpoints.load, (parts, whole)))

  @pytest.mark.slow
  def test_too_many_rollbacks_stop_and_name_the_last_healthy_step(self):
    self.spoil(range(4, 99))
    status, output = self.train('run', '--gin.MAX_ROLLBACKS=2')
    self.assertEqual((status, output.count('Rolled back')), (1, 2))
    self.assertIn('The last healthy step is 3.', output)
    status, output = self.train('run', '--gin.ROLLBACK_MARGIN=9')
    self.assertEqual(status, 1)
    self.assertIn('Lower ROLLBACK_MARGIN', output)
