"""Runs `through_gcsfuse.py` in a network that has nothing but loopback."""

import os
import shutil
import subprocess
import sys

from absl.testing import parameterized
import pytest

from tests import support
from tests.stores import through_gcsfuse


class MountTest(support.TestCase):
  @parameterized.parameters('LifeTest', 'TwoWritersTest')
  @pytest.mark.slow
  def test_through_the_real_gcsfuse(self, suite):
    gcsfuse = shutil.which(os.environ.get('GCSFUSE', 'gcsfuse'))
    if not gcsfuse:
      report = self.fail if 'GCSFUSE' in os.environ else self.skipTest
      report('gcsfuse is neither in $GCSFUSE nor on the PATH.')
    # With a mount namespace of its own, it cannot leave anything mounted.
    unshare = ['unshare', '--net', '--mount']
    if os.geteuid():
      unshare.append('--map-root-user')
    probe = [*unshare, 'setpriv', '--pdeathsig=KILL', 'true']
    try:
      subprocess.run(probe, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
      reason = getattr(error, 'stderr', b'').decode() or error
      self.skipTest(f'Cannot run a process in new namespaces: {reason}')
    result = subprocess.run(
      [*unshare, sys.executable, '-m', through_gcsfuse.__name__, suite],
      cwd=support.ROOT,
      env={**os.environ, 'GCSFUSE': os.path.abspath(gcsfuse)},
      capture_output=True,
      text=True,
      timeout=900,
    )
    if result.returncode == through_gcsfuse.CANNOT_MOUNT:
      self.skipTest(f'FUSE cannot mount here: {result.stdout}')
    self.assertEqual(result.returncode, 0, result.stderr)
    self.assertRegex(result.stderr, r'Ran [1-9]\d* tests')
