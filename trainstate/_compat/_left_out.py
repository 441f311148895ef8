"""Raises errors that explain the parts of T5X that trainstate leaves out."""

import re
import sys

_KEEP_YOURS = "Use T5X's own, or keep a copy of it in your trainer."
_DATA = (
  f'it belongs to SeqIO and tf.data, which need TensorFlow. {_KEEP_YOURS} Or '
  'build the input pipeline with Grain, and remove the gin bindings; '
  '`partitioner.get_data_layout` says what each host should read.'
)
TENSORFLOW = (
  'it is for TensorFlow checkpoints, which are not read. Convert them with T5X '
  'first, or use a T5X or safetensors release of the model.'
)

# For each module, groups of names, with the reason and what to use instead.
_GROUPS = {
  'trainstate': {
    'decoding eval infer interactive_model losses metrics models train '
    'trainer': f'it has no models, trainer or decoding. {_KEEP_YOURS}',
    'checkpoint_importer': TENSORFLOW,
  },
  'trainstate.utils': {
    'DatasetConfig GetDatasetCallable GetEvalDatasetCallable get_dataset '
    'get_dataset_inner get_training_eval_datasets get_vocabulary '
    'get_zeros_batch_like_dataset round_vocab_size_to_multiple '
    'verify_matching_vocabs': _DATA,
    'EvaluatorConstructor InferFnCallable InferStepCallable '
    'InferStepWithRngCallable InferStepWithoutRngCallable get_infer_fn': (
      f'it belongs to inference and evaluation with SeqIO. {_KEEP_YOURS}'
    ),
    'TensorBoardLogger': "it is SeqIO's. Use `seqio.TensorBoardLogger`.",
  },
  'trainstate.checkpoints': {
    'Dataset': (
      "it is a type that names TensorFlow's iterators. Use "
      '`clu.data.DatasetIterator`.'
    ),
  },
  'trainstate.optimizers': {
    'amos': (
      "it is jestimator's. Install that, and use "
      '`optimizers.wrap_optax_optimizer` on its factory.'
    ),
  },
}
# The keys are full names, such as `trainstate.utils.get_dataset`.
_MESSAGES = {
  f'{module}.{name}': (
    f'trainstate leaves out `{module.replace("trainstate", "t5x")}.{name}`: '
    f'{reason}'
  )
  for module, groups in _GROUPS.items()
  for names, reason in groups.items()
  for name in names.split()
}


def explain_gin_error(text: str) -> str | None:
  """Returns the explanation for a left-out name in a gin error, or `None`."""
  unknown = re.search(
    r"(?:selector |matching [^']*')[@\w/]*?([\w.]+)[;'(]", text
  )
  for name, message in _MESSAGES.items():
    if unknown and name.count('.') > 1 and name.endswith(f'.{unknown[1]}'):
      return message
  return None


def explain(module_name: str) -> None:
  """Gives a module a `__getattr__` that explains T5X's left-out names."""
  module = sys.modules[module_name]
  own = vars(module).get('__getattr__')

  def missing(name: str) -> object:
    message = f'module {module_name!r} has no attribute {name!r}'
    if reason := _MESSAGES.get(f'{module_name}.{name}'):
      message += f'. {reason}'
    elif own is not None:
      return own(name)
    raise AttributeError(message, name=name, obj=module)

  vars(module)['__getattr__'] = missing
  # Python asks `_Finder` for a submodule only if the module is a package.
  vars(module).setdefault('__path__', [])


class _Finder:
  """Explains a left-out name in an import statement.

  `from package import name` discards the text of an `AttributeError`. It then
  looks for a submodule of that name, and so calls this finder.
  """

  @staticmethod
  def find_spec(name: str, path: object, target: object = None) -> None:
    if name in _MESSAGES:
      # Python would discard this error too, if it had the module's `name`.
      raise ModuleNotFoundError(_MESSAGES[name])


sys.meta_path.append(_Finder())
