"""Calls every function, class and method in the list of T5X's public names.

Each call passes all of T5X's arguments by keyword, with real values. Other
tests check the results.
"""

import inspect
import re

from flax import core
import gin
import jax
import numpy as np
import optax
import pytest

from tests import support
from tests import t5x_names_test
from tests.checkpoints import t5x_runs_test
from trainstate import adafactor
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import train_state
from trainstate import utils

# These end or reconfigure the process, so they are tested in a child process.
IN_A_CHILD_PROCESS = {
  'gin_utils.run',
  'utils.run_main',
  'utils.set_hardware_rng_ops',
}
# T5X raises here too, or reads TensorFlow checkpoints.
RAISES = {
  'optimizers.OptimizerDef.apply_gradient': NotImplementedError,
  'optimizers.OptimizerDef.create': NotImplementedError,
  'optimizers.OptimizerDef.init_state': NotImplementedError,
  'partitioning.BasePartitioner.get_mesh_axes': NotImplementedError,
  'partitioning.BasePartitioner.partition': NotImplementedError,
  'train_state.InferenceState.apply_gradient': NotImplementedError,
  'train_state.InferenceState.param_states': NotImplementedError,
  'restore_from_tf_checkpoint': checkpoints.CheckpointError,
  'convert_from_tf_checkpoint': checkpoints.CheckpointError,
}


class Counter(t5x_runs_test.FlatCounter):
  def reset(self):
    self.position = 0


def init_fn(rng=None, input_shapes=None, input_types=None):
  return core.freeze(support.variables({'w': ((8, 8), ('embed', 'mlp'))}))


def arguments(run):
  """Returns values by `argument`, or by `name:argument` where it matters."""
  partitioner = support.partitioner(4, 2)
  variables, rng = init_fn(), jax.random.PRNGKey(0)
  params, mesh = variables['params'], partitioner.mesh
  factored = adafactor.Adafactor(0.1)
  state = train_state.FlaxOptimTrainState.create(factored, variables)
  optimizer, state_dict = state._optimizer, state.state_dict()
  axes, step = core.freeze({'w': jax.P('embed', 'mlp')}), run / 'checkpoint_0'
  saver = checkpoints.Checkpointer(state, partitioner, run)
  data = Counter()
  checkpoints.Checkpointer(state, partitioner, run, data).save(state)
  config = utils.RestoreCheckpointConfig(str(run))
  save_config = utils.SaveCheckpointConfig(period=1)
  values = {
    'activation_partitioning_dims parameter_partitioning_dims keep period '
    'force_keep_period num_partitions maxsplit var1 var2 batch_size '
    'warmup_steps steps_per_decay steps_per_cycle inner_num_steps '
    'epoch_end_step checkpoint_period concurrent_gb Adafactor:step_offset': 2,
    'index step step_offset first_step host_step checkpoint_steps_index': 0,
    'learning_rate beta1 decay_rate clipping_threshold weight_decay_rate '
    'epsilon1 epsilon2 weight_decay_rate_lr_exponent max_parameter_scale '
    'global_norm_clip_threshold base_learning_rate decay_factor '
    'min_learning_rate': 0.5,
    'factored multiply_by_parameter_scale skip_nan_updates remap force strict '
    'keep_checkpoints_without_metrics should_write_dataset_ckpt overwrite '
    'show_provenance skip_unknown tile_by_host_if_needed params_on_devices '
    'keep_empty_nodes require_all_rules_match is_checkpoint_step': True,
    'lazy_parameters finalize_config is_resuming use_orbax': False,
    'translator expected summary_writer host_index ici_mesh_shape '
    'dcn_mesh_shape keep_dataset_checkpoints dataset_iterator ds_iter _ '
    'input_types in_axis_resources out_axis_resources custom_metadata '
    'factor_map maybe_tspec': None,
    'state_transformation_fns gin_search_paths gin_files gin_bindings '
    'static_argnums donate_argnums input_devices input_local_devices': (),
    'checkpoints_dir directory model_dir path_or_dir': str(run),
    # This manager keeps other writers out of its folder.
    'OrbaxCheckpointManagerInterface:directory': str(run / 'own'),
    'ckpt_dir checkpoint_path path restore_path': str(step),
    'remove_checkpoint_dir:ckpt_dir': str(run / 'checkpoint_9'),
    'name': 'row',
    'txt text separator fail_message train_ds_prefix checkpoint_filename '
    'metric_name metric_name_to_monitor init_param_state:path '
    'apply_param_gradient:path': 'w',
    'dtype_momentum save_dtype restore_dtype': np.float32,
    'params target grads opt_target structure input_tree '
    'flatten_dict_string_keys:x': params,
    'param grad x value': params['w'],
    'state opt_state': optimizer.state,
    'optimizer optimizer_state': optimizer,
    'param_logical_axes params_axes': axes,
    'state_dict fallback_state intersect_state_dict from_scratch_state '
    'ckpt_optimizer_state apply_assignment_map:optimizer_state '
    'restore_state:state': state_dict,
    'train_state train_state_shape full_train_state item': state,
    'checkpoint_steps steps': [0, 4],
    'restore_cfg restore_checkpoint_cfg': config,
    'restore_cfgs ckpt_cfgs': [config],
    'save_cfg save_checkpoint_cfg': save_config,
    'save_checkpointer restore_checkpointer': saver,
    'init_rng fallback_init_rng': rng,
    'mesh global_mesh partition_mesh': mesh,
    'device last_device': jax.devices()[-1],
    'iterator train_iter': data,
    'mesh_axes axis_resources pspecs': jax.P('data'),
    'logical_axis_rules additional_rules': [('mlp', 'model')],
    'rules assignment_map': [('target/w', 'target/w')],
    'params_axes_names_override': [('w', ('mlp', 'embed'))],
    'logical_factor_rules': adafactor.standard_logical_factor_rules(),
    'min_dim_size_to_factor': 4,
    'apply_param_gradient:state': optimizer.state.param_states['w'],
    'hyper_params': factored.hyper_params,
    'metric_mode': 'min',
    'args': checkpoints.DatasetArgs(data),
    'rewrite_gin_args:args': ['--gin.A=1'],
    'optax_optimizer': optax.adam(0.1),
    'wrap_optax_optimizer:optax_optimizer': optax.adam,
    'optax_state': optax.adam(0.1).init(params),
    'optax_params': params,
    'transformations': [optax.clip(1.0)],
    'traversals_and_optimizers': [('w', adafactor.Adafactor(0.1))],
    'model_parallel_submesh': (1, 2),
    'backend': 'cpu',
    'global_shape': (8,),
    'sharded_mesh_axes': ['data'],
    'partitioner': partitioner,
    'train_state_axes': partitioner.get_mesh_axes(state),
    'fn': lambda: 1,
    'pjitted_fn': jax.jit(lambda: 1),
    'partitioned_fn': partitioner.partition(lambda: 1, None, None),
    'arr_tree': {'x': np.ones(8)},
    'optimizer_def': factored,
    'model_variables': variables,
    'flax_mutables': core.freeze({'cache': {'n': np.ones(1)}}),
    'paths': [str(step)],
    'checkpoint_manager': checkpoints.OrbaxCheckpointManagerInterface(
      run, state, partitioner
    ),
    'global_shapes': {'x': (8, 2)},
    'filename': run / 'position',
    'checkpoint_cfg': utils.CheckpointConfig(save_config, config),
    'data_layout': partitioner.get_data_layout(8),
    'batch_spec': {'x': jax.ShapeDtypeStruct((2,), np.int32)},
    'factors': 'constant * linear_warmup * cosine_decay',
    'init_fn': init_fn,
    'input_shapes': {},
    'train_state_initializer': utils.TrainStateInitializer(
      factored, init_fn, {}, partitioner
    ),
    'log_file': str(run / 'model-info.txt'),
    'module': 'json',
    'Checkpointer.restore:path OrbaxCheckpointManagerInterface.restore:path '
    'find_checkpoint:step load_t5x_checkpoint:step': None,
    'get_data_layout:batch_size': 8,
  }
  values = {key: x for keys, x in values.items() for key in keys.split()}
  # The methods of an optimizer take the state that the same optimizer made.
  for cls, other in {
    'OptaxWrapper': optimizers.adam(0.1),
    'MultiOptimizer': optimizers.MultiOptimizer([('w', factored)]),
  }.items():
    made = other.create(params)
    values |= {
      f'{cls}.apply_gradient:hyper_params': other.update_hyper_params(),
      f'{cls}.apply_gradient:state': made.state,
      f'{cls}.derive_logical_axes:optimizer': made,
      f'{cls}.state_dict:state': made.state,
      f'{cls}.restore_state:opt_state': made.state,
      f'{cls}.restore_state:state_dict': made.state_dict(),
    }
  instances = {
    'optimizers.Optimizer': optimizer,
    'partitioning.BasePjitPartitioner': partitioner,
    'train_state.TrainState': state,
    'train_state.FlaxOptimTrainState': state,
    'train_state.InferenceState': train_state.InferenceState.create(variables),
    'optimizers.OptaxStatePartitionRules': optimizers.OptaxStatePartitionRules,
  }
  return values, instances


@pytest.mark.slow
class CallsTest(support.TestCase):
  def test_each_name_can_be_called_with_all_of_its_t5x_arguments(self):
    self.addCleanup(gin.clear_config)
    values, instances = arguments(self.tmp)

    def value(name, argument):
      short = name.split('.', 1)[1]
      keys = f'{short}:{argument}', f'{name.split(".")[-1]}:{argument}'
      return values[next((key for key in keys if key in values), argument)]

    def use(name, parameters):
      owner, _, attribute = name.rpartition('.')
      if owner in instances:
        found = getattr(instances[owner], attribute)
      else:
        found = t5x_names_test.look_up(name)
      if parameters is None:
        return
      names = re.findall(r'(?<![*\w])\w+', parameters)
      result = found(**{each: value(name, each) for each in names})
      if inspect.isgenerator(result):
        list(result)
      if inspect.isclass(found):
        instances[name] = result
        self.addCleanup(getattr(result, 'close', int))

    skipped = t5x_names_test.LEFT_OUT | IN_A_CHILD_PROCESS
    for line in t5x_names_test.LINES:
      name, called, parameters = line.removesuffix(')').partition('(')
      error = RAISES.get(name) or RAISES.get(name.split('.')[-1])
      with self.subTest(name):
        if error is not None:
          with self.assertRaises(error):
            use(name, parameters if called else None)
        elif name not in skipped:
          use(name, parameters if called else None)
