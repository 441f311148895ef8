"""The sweep of failing storage calls, on both stores.

A case takes hundreds of requests, so only each `$SWEEP_STRIDE`th one is run.
"""

import os

from absl.testing import parameterized
import pytest

from tests import stores
from tests.checkpoints import sweep_test

STRIDE = int(os.environ.get('SWEEP_STRIDE', '23'))


@stores.on_buckets
class BucketSweepTest(stores.TestCase):
  def test_pruning_survives_a_kill_at_a_sample_of_calls(self):
    count = sweep_test.sweep(self.root, sweep_test.prune, 'kill', stride=13)
    self.assertGreater(count, 2)

  @parameterized.parameters(*zip(sweep_test.OPERATIONS))
  @pytest.mark.slow
  def test_no_step_is_lost_in_any_mode_of_failure(self, operation):
    modes = (*sweep_test.ERRORS, sweep_test.KILL)
    count = sum(
      sweep_test.sweep(self.root, operation, mode, stride=STRIDE)
      for mode in modes
    )
    print(f'{count} cases')
    self.assertGreaterEqual(count, len(modes))
