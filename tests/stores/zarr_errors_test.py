"""An error of the service is never taken for damage to a zarr array."""

import json
import re
from unittest import mock

from absl.testing import parameterized
import numpy as np
import orbax.checkpoint as ocp

from tests import stores
from tests import support
from trainstate import checkpoints
from trainstate import testing
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._storage import _s3


@stores.on_buckets
class ServiceErrorsTest(stores.TestCase):
  def write_orbax(self, **options):
    handler = ocp.PyTreeCheckpointHandler(**options)
    with ocp.Checkpointer(handler) as checkpointer:
      checkpointer.save(self.tmp / 'c', {'w': np.arange(1.0, 1000.0)})
    # Older releases of Orbax left out chunks that hold only zeros.
    index = json.loads((file := self.tmp / 'c/_METADATA').read_text())
    index['store_array_data_equal_to_fill_value'] = False
    file.write_text(json.dumps(index))
    return self.tmp / 'c'

  @parameterized.parameters('zarr', 'sparse zarr 3', 'database', 'format 1')
  def test_a_refused_read_is_never_reported_as_damage(self, kind):
    if kind == 'format 1':
      local = support.DATA / 'format_1/checkpoint_7'
    else:
      local = self.write_orbax(
        use_ocdbt=kind == 'database', use_zarr3=kind == 'sparse zarr 3'
      )
    path = stores.copy(local, self.root / 'step')
    with stores.requests() as rows:
      expected = checkpoints.load(path)
    reads = {
      x['line'].split('?')[0] for x in rows if 'tensorstore' in x['agent']
    }
    self.assertNotEmpty(reads)
    for line in sorted(reads):
      # A 412 for a node of a database's index crashes TensorStore itself.
      for status in (302, 307, 410, *([] if '/d/' in line else [412])):
        for times in (1, -1):
          rule = dict(match=f'{re.escape(line)}($|[?])', do=status, times=times)
          with stores.requests(rule):
            try:
              found = checkpoints.load(path)
            except checkpoints.CheckpointError as error:
              self.assertNotIsInstance(error, _errors.DamagedError, rule)
            else:
              testing.assert_states_equal(found, expected)

  def test_a_chunk_that_is_really_missing_is_damage(self):
    path = stores.copy(self.write_orbax(use_ocdbt=False), self.root / 'step')
    self.storage.delete(path / 'w/0')
    with self.assertSays('w/0 is missing', error=_errors.DamagedError):
      checkpoints.load(path)

  def test_an_odd_name_is_read_or_asks_for_a_newer_tensorstore(self):
    local = self.write_orbax(use_ocdbt=False)
    for character in ' %?#+&=:,;@$!*()[]{}<>|^~`"\'\\é漢':
      with self.subTest(character):
        path = stores.copy(local, self.root / f'a{character}2F')
        try:
          self.assertLen(checkpoints.load(path)['w'], 999)
        except checkpoints.CheckpointError as error:
          self.assertIn('tensorstore>=0.1.86', str(error))
          self.assertLess(_s3._tensorstore_version(), (0, 1, 86))

  def test_an_old_tensorstore_is_not_given_names_it_cannot_escape(self):
    self.only_on('s3')
    self.enter_context(
      mock.patch.object(_s3, '_tensorstore_version', lambda: (0, 1, 82))
    )
    large = {'w': np.ones(1 << 18)}
    with stores.requests() as rows:
      checkpoints.save(self.root / 'a #1', large)
      testing.assert_states_equal(checkpoints.load(self.root / 'a #1'), large)
    self.assertEmpty([row for row in rows if 'tensorstore' in row['agent']])
    path = stores.copy(self.write_orbax(), self.root / 'b c')
    with self.assertSays(
      'tensorstore>=0.1.86', error=checkpoints.CheckpointError
    ):
      checkpoints.load(path)
