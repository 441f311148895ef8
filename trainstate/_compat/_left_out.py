"""Explains the parts of T5X that trainstate leaves out, where they are used."""

import dis
import sys
import types

_KEEP_YOURS = 'Keep that code in your own trainer, and refer to it there.'
_DATA = (
  'it belongs to SeqIO and tf.data, which need TensorFlow. Build the input '
  'pipeline in your own trainer, for example with Grain, and remove its gin '
  'bindings; `partitioner.get_data_layout` says what each host should read.'
)
_TENSORFLOW = (
  'it is for TensorFlow checkpoints, which are not read. Convert them with T5X '
  'first, or use a T5X or safetensors release of the model.'
)

# For each module, groups of names with the reason and the way out.
_GROUPS = {
  'trainstate': {
    'decoding eval infer interactive_model losses metrics models train '
    'trainer': f'it has no models, trainer or decoding. {_KEEP_YOURS}',
    'checkpoint_importer': _TENSORFLOW,
  },
  'trainstate.utils': {
    'DatasetConfig GetDatasetCallable GetEvalDatasetCallable '
    'ShardedDatasetIterator get_dataset get_dataset_inner '
    'get_training_eval_datasets get_vocabulary get_zeros_batch_like_dataset '
    'get_zeros_batch_like_spec prepare_train_iter '
    'round_vocab_size_to_multiple verify_matching_vocabs': _DATA,
    'EvaluatorConstructor InferFnCallable InferStepCallable '
    'InferStepWithRngCallable get_infer_fn': (
      f'it belongs to inference and evaluation with SeqIO. {_KEEP_YOURS}'
    ),
    'LegacyCheckpointManager LegacyCheckpointer': (
      'one manager serves for both. Use '
      '`utils.create_checkpoint_manager_and_restore`, with use_orbax=False for '
      'saves that block.'
    ),
    'import_module': 'use `importlib.import_module`.',
    'set_hardware_rng_ops': (
      "use `jax.config.update('jax_default_prng_impl', 'unsafe_rbg')`."
    ),
  },
  'trainstate.checkpoints': {
    'DatasetCheckpointHandler': _DATA,
    'CheckpointManagerConstructor CheckpointerConstructor': (
      'it is only a type. Annotate with `collections.abc.Callable`.'
    ),
    'LazyArray LazyAwaitableArray LazyThreadPoolArray': (
      'lazy arrays have no public class. The leaves that lazy_parameters=True '
      'gives have `shape`, `dtype`, `astype` and `get`.'
    ),
  },
  'trainstate.optimizers': {
    'amos': (
      'it needs jestimator. Install that, and pass its factory to '
      '`optimizers.wrap_optax_optimizer`.'
    ),
  },
}
_REASONS = {
  (module, name): reason
  for module, groups in _GROUPS.items()
  for names, reason in groups.items()
  for name in names.split()
}


def advice(selector: str) -> str | None:
  """What to say of a name, such as `utils.DatasetConfig`, that is left out."""
  for (module, name), reason in _REASONS.items():
    if f'.{module}.{name}'.endswith(f'.{selector}') and module != 'trainstate':
      return _sentence(module, name, reason)
  return None


def _sentence(module: str, name: str, reason: str) -> str:
  original = module.replace('trainstate', 't5x')
  return f'trainstate leaves out `{original}.{name}`: {reason}'


def explain(module_name: str) -> None:
  """Has a module explain the names of T5X's that it lacks."""
  module = sys.modules[module_name]
  own = vars(module).get('__getattr__')

  def missing(name: str) -> object:
    message = f'module {module_name!r} has no attribute {name!r}'
    if reason := _REASONS.get((module_name, name)):
      message += f'. {_sentence(module_name, name, reason)}'
    elif own is not None:
      return own(name)
    elif module_name == 'trainstate.utils' and not name.startswith('_'):
      message += (
        ". Of T5X's `utils`, trainstate has what makes, saves and restores a "
        f'state, and leaves out the rest. {_KEEP_YOURS}'
      )
    else:
      raise AttributeError(message, name=name, obj=module)
    if _discards_attribute_errors(sys._getframe(1)):
      raise ImportError(message, name=module_name)
    raise AttributeError(message, name=name, obj=module)

  vars(module)['__getattr__'] = missing


def _discards_attribute_errors(caller: types.FrameType) -> bool:
  """Whether the caller is `from ... import`, or gin's dynamic registration.

  Both replace an `AttributeError` by an error without its text. Every other
  caller has to get one, or `hasattr` would raise.
  """
  code = caller.f_code
  return dis.opname[code.co_code[caller.f_lasti]] == 'IMPORT_FROM' or (
    caller.f_globals.get('__name__') == 'gin.config'
    and code.co_name == '_resolve_selector'
  )
