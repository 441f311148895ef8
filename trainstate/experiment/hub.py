"""T5 models in Hugging Face's form: fetching, importing and exporting them."""

from collections.abc import Callable
import functools
import importlib
import json
import os
import re
import sys
from typing import Any

from etils import epath
from flax import traverse_util
import jax

from trainstate import checkpoints
from trainstate.checkpoints._storage import plain_files
from trainstate.experiment import t5

# The name of each size in `T5Config`, and in transformers' config.
_SIZES = {
  'vocab_size': 'vocab_size',
  'emb_dim': 'd_model',
  'num_heads': 'num_heads',
  'num_encoder_layers': 'num_layers',
  'num_decoder_layers': 'num_decoder_layers',
  'head_dim': 'd_kv',
  'mlp_dim': 'd_ff',
}
_MLPS = {'relu': ('relu',), 'gated-gelu': ('gelu', 'linear')}
_FIXED = {
  'model_type': 't5',
  'relative_attention_num_buckets': t5.BUCKETS,
  'relative_attention_max_distance': t5.MAX_DISTANCE,
  'layer_norm_epsilon': t5.EPSILON,
}
# The parts of a layer: its stack, its place there, its module's name in
# transformers and here, and its norm's name here.
_BLOCKS = (
  ('encoder', 0, 'SelfAttention', 'attention', 'attention'),
  ('encoder', 1, 'DenseReluDense', 'mlp', 'mlp'),
  ('decoder', 0, 'SelfAttention', 'self_attention', 'self_attention'),
  (
    'decoder',
    1,
    'EncDecAttention',
    'encoder_decoder_attention',
    'cross_attention',
  ),
  ('decoder', 2, 'DenseReluDense', 'mlp', 'mlp'),
)
# The patterns for a module's kernels in transformers, and here.
_KERNELS = {
  'attention': ('{k:q,k,v,o}', '{k:query,key,value,out}'),
  'mlp': ('{k:wi,wi_0,wi_1,wo}', '{k:wi,wi_0,wi_1,wo}'),
}
# Copies of the embedding, and a table that early releases stored and never use.
_REDUNDANT = re.compile(
  r'.*embed_tokens\.weight|lm_head\.weight|.*EncDecAttention\.relative_.*'
)


def _optional(module: str) -> Any:
  """Imports a module of the `hub` extra, or raises with how to install it."""
  try:
    return importlib.import_module(module)
  except ImportError:
    raise ValueError(
      f'Hugging Face models need the package {module}. Install trainstate with '
      "its `hub` extra: pip install '.[hub]'."
    ) from None


@functools.cache
def _folder(name: str, pattern: str) -> epath.Path:
  """Returns `name` if it is a folder, or else downloads files from the hub."""
  if os.path.isdir(name) or not plain_files.is_local(name):
    return plain_files.absolute(name)
  if not re.fullmatch(r'\w[\w.-]*(/\w[\w.-]*)?', name):
    raise ValueError(f'{name} is not a folder, or the name of a model.')
  client = _optional('huggingface_hub')
  if not sys.stderr.isatty():
    _optional('huggingface_hub.utils').disable_progress_bars()
  try:
    return epath.Path(client.snapshot_download(name, allow_patterns=[pattern]))
  except Exception as error:  # Its HTTP client raises types of its own.
    raise ValueError(
      f'{name} is not a folder, and cannot be fetched from the Hugging Face '
      f'hub: {str(error).strip().splitlines()[0]}'
    ) from error


def _read_json(file: epath.Path) -> dict[str, Any]:
  """Reads a file that holds a JSON object, or raises a `ValueError`."""
  try:
    if (data := plain_files.read(file)) is None:
      raise ValueError('there is no such file.')
    content = plain_files.parse_json(data)
  except (OSError, ValueError) as error:
    raise ValueError(f'Cannot read {file}: {error}') from error
  if not isinstance(content, dict):
    raise ValueError(f'{file} does not hold a JSON object.')
  return content


def tokenizer(name: str) -> Any:
  """Loads the tokenizer of a model, set to neither pad nor truncate.

  Args:
    name: A model on the hub, or a folder.

  Returns:
    A `tokenizers.Tokenizer`.

  Raises:
    ValueError: The model cannot be fetched, or has no `tokenizer.json`.
  """
  file = _folder(name, 'tokenizer.json') / 'tokenizer.json'
  text = json.dumps({**_read_json(file), 'truncation': None, 'padding': None})
  result = _optional('tokenizers').Tokenizer.from_str(text)
  # Version 1 needs this step, but transformers still requires version 0.
  return result.compile() if hasattr(result, 'compile') else result


def model_config(
  name: str, dropout_rate: float = 0.1, dtype: str = 'float32'
) -> t5.T5Config:
  """Reads the architecture of a pretrained T5 from its `config.json`.

  Args:
    name: A model on the hub, or a folder.
    dropout_rate: The rate to train it with.
    dtype: The type to compute in.

  Returns:
    The configuration of the same model here.

  Raises:
    ValueError: The model cannot be fetched, or is no T5 that this one matches.
  """
  file = _folder(name, 'config.json') / 'config.json'
  theirs = {'feed_forward_proj': 'relu', **_FIXED, **_read_json(file)}
  if not theirs.get('num_decoder_layers'):
    theirs['num_decoder_layers'] = theirs.get('num_layers')
  choices = {key: [value] for key, value in _FIXED.items()}
  choices['feed_forward_proj'] = list(_MLPS)
  for key, allowed in choices.items():
    if theirs[key] not in allowed:
      raise ValueError(
        f'{file} has {key}={theirs[key]!r}; this T5 needs one of {allowed}.'
      )
  # From version 5 on, transformers calls every T5 tied, and notes this instead.
  tied = theirs.get(
    'scale_decoder_outputs', theirs.get('tie_word_embeddings', True)
  )
  return t5.T5Config(
    **{ours: theirs.get(key) for ours, key in _SIZES.items()},  # type: ignore[arg-type]
    mlp_activations=_MLPS[theirs['feed_forward_proj']],
    logits_via_embedding=tied,
    dropout_rate=dropout_rate,
    dtype=dtype,
  )


def weight_map(root: str = 'target') -> checkpoints.WeightMap:
  """Returns the map from the tensors of `transformers`'s T5 to our parameters.

  Args:
    root: The path of the parameters in the state.

  Returns:
    A table for every size and variant of T5.
  """
  stack = '{s:encoder,decoder}'
  scales = {f'{stack}.final_layer_norm': f'{stack}/{{s}}_norm/scale'}
  matrices = {
    'lm_head': 'decoder/logits_dense/kernel',
    f'{stack}.block.0.layer.0.SelfAttention.relative_attention_bias': (
      f'{stack}/relpos_bias/rel_embedding'
    ),
  }
  for name, number, their_module, module, norm in _BLOCKS:
    theirs, ours = f'{name}.block.{{l}}.layer.{number}', f'{name}/layers_{{l}}'
    their_kernels, kernels = _KERNELS['mlp' if module == 'mlp' else 'attention']
    scales[f'{theirs}.layer_norm'] = f'{ours}/pre_{norm}_layer_norm/scale'
    matrices[f'{theirs}.{their_module}.{their_kernels}'] = (
      f'{ours}/{module}/{kernels}/kernel'
    )
  plain = {'shared': 'token_embedder/embedding', **scales}
  return checkpoints.WeightMap(
    [
      (f'{theirs}.weight', f'{root}/{ours}', pattern)
      for names, pattern in ((plain, None), (matrices, 'out in -> in out'))
      for theirs, ours in names.items()
    ],
    ignore=_REDUNDANT,
  )


def weights(name: str) -> epath.Path:
  """Returns the folder with a model's safetensors, and downloads it if needed.

  Args:
    name: A model on the hub, or a folder.

  Returns:
    A path to restore from, with `weight_map()`.

  Raises:
    ValueError: There is no such folder, and the model cannot be fetched.
  """
  return _folder(name, 'model*.safetensors*')


def export(
  info: checkpoints.CheckpointInfo,
  folder: str | os.PathLike[str],
  *,
  ema: bool,
  dtype: str | None,
  overwrite: bool,
  progress: Callable[[int, int], None] | None = None,
) -> None:
  """Writes what `T5ForConditionalGeneration.from_pretrained` reads.

  Args:
    info: What `checkpoints.inspect` says of a step of `trainstate train`.
    folder: Where `model.safetensors` and `config.json` go.
    ema: Write the averaged parameters.
    dtype: The type to cast the parameters to, if any.
    overwrite: Replace a model that the folder holds.
    progress: As for `checkpoints.export`.

  Raises:
    ValueError: The step holds no T5 that `transformers` has, or the folder
      holds a model.
  """
  if not isinstance(info.metadata.get('model'), dict):
    raise ValueError(
      f'{info.path} was not written by `trainstate train`, so its model is '
      'not known. `trainstate convert` writes safetensors under its own names.'
    )
  config = t5.T5Config(**info.metadata['model'])
  root = 'extras/ema/params' if ema else 'target'
  if any(f'{root}/{path}' not in info.leaves for path in _param_paths(config)):
    raise ValueError(f'{info.path} has no complete model under {root}.')
  checkpoints.export(
    info.path,
    folder,
    weight_map=weight_map(root),
    dtype=dtype,
    max_shard_bytes=None,
    allow_unused='target/.*' if ema else (),
    config=_their_config(config),
    overwrite=overwrite,
    progress=progress,
  )


def _param_paths(config: t5.T5Config) -> list[str]:
  """Returns the paths of the parameters of a T5 with this config."""
  tokens = jax.ShapeDtypeStruct((1, 1), 'int32')
  batch = {'encoder_input_tokens': tokens, 'decoder_input_tokens': tokens}
  variables = jax.eval_shape(t5.T5(config).init, jax.random.key(0), batch)
  return list(traverse_util.flatten_dict(variables['params'], sep='/'))


def _their_config(config: t5.T5Config) -> dict[str, object]:
  """Returns the content of transformers' `config.json` for this model."""
  mlp = [name for name, x in _MLPS.items() if x == config.mlp_activations]
  if not mlp:
    raise ValueError(
      f'transformers has no T5 with the MLP {config.mlp_activations}.'
    )
  return {
    **_FIXED,
    **{key: getattr(config, ours) for ours, key in _SIZES.items()},
    'architectures': ['T5ForConditionalGeneration'],
    'feed_forward_proj': mlp[0],
    'tie_word_embeddings': config.logits_via_embedding,
    'dropout_rate': config.dropout_rate,
    'decoder_start_token_id': 0,
    'pad_token_id': 0,
    'eos_token_id': 1,
  }
