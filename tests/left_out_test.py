"""Tests T5X's names in gin, and the errors for those that are left out."""

from absl.testing import parameterized
import gin

from tests import support
from trainstate import checkpoints
from trainstate import gin_utils
from trainstate import utils

DYNAMIC = (
  'from __gin__ import dynamic_registration\nfrom trainstate import utils\n'
)
STATIC = 'import trainstate.utils\n'
SAYS = ('leaves out `t5x.utils.DatasetConfig`', 'Grain')


class LeftOutTest(support.TestCase):
  def setUp(self):
    super().setUp()
    gin.clear_config()
    self.addCleanup(gin.clear_config)

  def test_attribute_access_and_import_explain_a_left_out_name(self):
    with self.assertSays(*SAYS, error=AttributeError):
      _ = utils.DatasetConfig
    with self.assertSays(*SAYS, error=ImportError):
      from trainstate.utils import DatasetConfig  # noqa: F401
    with self.assertSays('jestimator', error=ImportError):
      from trainstate.optimizers import amos  # noqa: F401
    with self.assertSays('`t5x.trainer`', error=ImportError):
      from trainstate import trainer  # noqa: F401
    with self.assertSays('`t5x.models`', error=ImportError):
      gin.parse_config(DYNAMIC + 'from trainstate import models')
    with self.assertSays("cannot import name 'typo'", error=ImportError):
      from trainstate.utils import typo  # noqa: F401

  def test_hasattr_returns_false_for_a_left_out_name(self):
    self.assertFalse(hasattr(utils, 'DatasetConfig'))
    self.assertIsNone(getattr(checkpoints, 'Dataset', None))

  @parameterized.product(
    header=[DYNAMIC, STATIC],
    line=[
      'train/utils.DatasetConfig.batch_size = 8',
      'utils.DatasetConfig:\n  batch_size = 8',
      'DATA = @train/utils.DatasetConfig()',
    ],
  )
  def test_gin_error_explains_a_left_out_name(self, header, line):
    with self.assertSays(*SAYS):
      gin_utils.parse_gin_flags([], [], [header + line])

  def test_skip_unknown_skips_a_left_out_name(self):
    gin.parse_config(STATIC + 'DatasetConfig.seed = 1', skip_unknown=True)
    self.assertNotIn('DatasetConfig', gin.config_str())
    with self.assertSays(*SAYS):
      gin_utils.parse_gin_flags([], [], ['DatasetConfig.seed = 1'])

  def test_t5x_names_work_without_dynamic_registration(self):
    gin.parse_config("""
      OrbaxCheckpointManagerInterface.checkpoint_steps = [3]
      gin_utils.get_gin_config_str.show_provenance = False
      SUMMARIZE = @summarize_gin_config
    """)
    self.assertIn('SUMMARIZE', gin_utils.get_gin_config_str())
    manager = utils.create_orbax_checkpoint_manager(
      save_cfg=utils.SaveCheckpointConfig(),
      train_state=support.make_state(),
      partitioner=None,
      model_dir=self.tmp,
    )
    self.assertEqual([n for n in range(5) if manager.should_save(n)], [3])

  def test_a_saved_config_has_no_private_name(self):
    gin.parse_config(f"""{DYNAMIC}
from trainstate import checkpoints
checkpoints.OrbaxCheckpointManagerInterface.keep = 3
utils.RestoreCheckpointConfig.path = 'run'
""")
    gin.get_configurable(utils.RestoreCheckpointConfig)()
    text = gin.config_str()
    self.assertNotRegex(text + gin.operative_config_str(), r'[ .]_[a-z]')
    gin.clear_config()
    gin.parse_config(text)
    self.assertEqual(gin.config_str(), text)

  def test_settings_that_gin_binds_reach_the_manager(self):
    gin.parse_config(f"""{DYNAMIC}
from trainstate import checkpoints
utils.SaveCheckpointConfig.checkpointer_cls = @checkpoints.SaveBestCheckpointer
checkpoints.SaveBestCheckpointer.keep = 1
checkpoints.SaveBestCheckpointer.metric_name_to_monitor = 'score'
""")
    state = support.make_state()
    manager = utils.create_orbax_checkpoint_manager(
      save_cfg=gin.get_configurable(utils.SaveCheckpointConfig)(),
      train_state=state,
      partitioner=None,
      model_dir=self.tmp,
    )
    for step, score in enumerate([1, 9, 2, 3]):
      manager.save(state.replace_step(step), metrics={'score': score})
    manager.close()
    self.assertEqual(manager.all_steps(), [1, 3])
