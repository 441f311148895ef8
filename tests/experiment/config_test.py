import functools
import json

from absl.testing import parameterized
import gin
import jax

from tests import support
from trainstate import gin_utils
from trainstate import optimizers
from trainstate.experiment import config
from trainstate.experiment import steps

# The number of parameters. The fine-tuning config is run in `model_test`.
SHIPPED = {
  'defaults': 345_088,
  'demo': 345_088,
  'adamw': 345_088,
  'muon': 345_088,
  'frozen_encoder': 345_088,
  't5_1_1_small': 76_961_152,
  't5_1_1_base': 247_577_856,
  't5_1_1_large': 783_150_080,
  't5_1_1_xl': 2_849_757_184,
  't5_1_1_xxl': 11_135_332_352,
}


class ConfigTest(support.TestCase):
  def test_every_shipped_config_is_tested(self):
    files = [x.stem for x in support.ROOT.glob('configs/*.gin')]
    self.assertCountEqual(files, [*SHIPPED, 'finetune_t5_small'])

  @parameterized.parameters(*SHIPPED.items())
  def test_shipped_config_has_the_expected_parameter_count(self, name, count):
    with self.assertNoWarnings():
      experiment = config.load([f'{name}.gin'])
      state = jax.eval_shape(functools.partial(steps.make_state, experiment))
      experiment.partitioner.get_mesh_axes(state)
    self.assertEqual(sum(x.size for x in jax.tree.leaves(state.params)), count)

  def test_config_can_use_includes_search_paths_and_optax(self):
    (self.tmp / 'chain.gin').write_text(
      """
from __gin__ import dynamic_registration
import optax
from trainstate import gin_utils
from trainstate import optimizers
include 't5_1_1_small.gin'
OPTIMIZER = @optimizers.chain()
optimizers.chain.transformations = [@optax.clip(), @optax.lion()]
optax.clip.max_delta = 1.0
optax.lion.learning_rate = 0.1
SEED = @gin_utils.sum_fn()
gin_utils.sum_fn.var1 = 2
gin_utils.sum_fn.var2 = 3
""",
      'utf-8-sig',
      newline='\r\n',
    )
    bindings = [
      'BATCH_SIZE = 8',
      'partitioning.PjitPartitioner.num_partitions = 4',
    ]
    experiment = config.load(['chain.gin'], bindings, [str(self.tmp)])
    self.assertEqual(
      (experiment.seed, experiment.batch_size, experiment.model.emb_dim),
      (5, 8, 512),
    )
    self.assertEqual(
      (experiment.optimizer.name, experiment.partitioner.mesh.shape['model']),
      ('chain', 4),
    )
    gin_utils.summarize_gin_config(self.tmp / 'run', None, 0)
    self.assertEqual(
      config.load([str(self.tmp / 'run/config.gin')]).model, experiment.model
    )

  def test_the_rate_that_is_reported_is_the_one_applied(self):
    fixed = optimizers.adamw(0.5)
    for optimizer, expected in (
      (optimizers.adamw(), 0.1),
      (fixed, 0.5),
      (optimizers.adamw(lambda step: step / 10), 0.7),
      (
        optimizers.MultiOptimizer([('a', fixed), ('b', optimizers.sgd())]),
        None,
      ),
    ):
      self.assertEqual(optimizer._applied_rate(0.1, 7), expected)

  def test_precision_macros_set_the_dtypes_of_the_state(self):
    experiment = config.load(
      ['adamw'],
      [
        "PARAM_DTYPE = 'bfloat16'",
        "SLOTS = 'int8'",
        'MASTER_WEIGHTS = True',
        'MICROBATCHES = 2',
      ],
    )
    state = jax.eval_shape(functools.partial(steps.make_state, experiment))
    batch = experiment.task.pack([((), ())] * experiment.batch_size)
    with self.assertNoWarnings():
      step = functools.partial(steps.train_step, experiment)
      stepped, report = jax.eval_shape(step, state, batch)
    self.assertEqual(stepped, state)
    self.assertEqual(report['gradient_norm'].dtype, 'float32')
    leaves, name = support.flat(state.state_dict()), 'token_embedder/embedding'
    for path, dtype in {
      f'target/{name}': 'bfloat16',
      f'state/param_states/0/nu/{name}/int8_codes': 'int8',
      f'state/param_states/master_weights/{name}': 'float32',
    }.items():
      self.assertEqual(leaves[path].dtype, dtype)

  @parameterized.parameters(
    ("PARAM_DTYPE = 'int8'", "Give 'float32' or 'bfloat16'"),
    ("SLOTS = 'int4'", "Give None, 'bfloat16' or 'int8'"),
    ('MASTER_WEIGHTS = True', "Set PARAM_DTYPE = 'bfloat16'"),
  )
  def test_invalid_precision_raises_with_advice(self, binding, message):
    with self.assertSays(message):
      config.load([], [binding])

  def test_gin_utils_rewrite_flags_and_compute_values(self):
    gin.clear_config()
    self.assertEqual(
      gin_utils.rewrite_gin_args(['-x', '--gin.a.b=c=d']),
      ['-x', '--gin_bindings=a.b = c=d'],
    )
    with self.assertRaisesWithLiteralMatch(
      ValueError,
      "Gin bindings must be of the form '--gin.<param>=<value>', got: "
      '--gin.test',
    ):
      gin_utils.rewrite_gin_args(['--gin.test'])
    self.assertEqual(gin_utils.string_split_fn('a/b/c', '/', 1, index=1), 'b/c')
    self.assertIs(gin_utils.bool_fn(0), False)

  def test_plan_reports_layouts_and_their_memory(self):
    arguments = ['plan', '--devices=8', '--gin_file=adamw', '--hbm_gb=0.0001']
    status, output = support.run_cli(*arguments)
    self.assertEqual(status, 0)
    for part in (
      '0 of 12 layouts fit',
      'Not possible, 1 x 8',
      'Activations are not counted',
    ):
      self.assertIn(part, output)
    first = json.loads(support.run_cli(*arguments, '--json')[1])['layouts'][0]
    self.assertEqual(
      (first['params'], first['slots']), (4 * 345_088, 8 * 345_088 + 4)
    )
