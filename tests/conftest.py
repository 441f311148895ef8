"""Runs the tests on eight CPU devices, with a temporary folder for absl."""

import os
import signal
import tempfile

from absl import flags
import pytest

# A job that a shell starts in the background would ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ['JAX_PLATFORMS'] = 'cpu'
os.environ['JAX_NUM_CPU_DEVICES'] = '8'
os.environ['JAX_DISABLE_MOST_OPTIMIZATIONS'] = '1'


@pytest.fixture(autouse=True, scope='session')
def _absl_flags():
  flags.FLAGS.mark_as_parsed()
  with tempfile.TemporaryDirectory() as folder:
    flags.FLAGS.test_tmpdir = folder
    yield
