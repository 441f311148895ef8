"""Eight CPU devices, quick compilation, and nothing left in the checkout."""

import os
import tempfile

from absl import flags
import pytest

os.environ['JAX_PLATFORMS'] = 'cpu'
os.environ['JAX_NUM_CPU_DEVICES'] = '8'
os.environ['JAX_DISABLE_MOST_OPTIMIZATIONS'] = '1'


@pytest.fixture(autouse=True, scope='session')
def _absl_flags():
  flags.FLAGS.mark_as_parsed()
  with tempfile.TemporaryDirectory() as folder:
    flags.FLAGS.test_tmpdir = folder
    yield
