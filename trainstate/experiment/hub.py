"""T5 models in Hugging Face's form: fetching, importing and exporting them."""

import dataclasses
import functools
import importlib
import json
import os
import re
import sys
from typing import Any

from etils import epath
import numpy as np

from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._tools import _convert
from trainstate.experiment import t5

# Ours, and theirs.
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
# Copies of the embedding, and a table that early releases stored and never use.
_REDUNDANT = re.compile(
  r'.*embed_tokens\.weight|lm_head\.weight|.*EncDecAttention\.relative_.*'
)


def _optional(module: str) -> Any:
  try:
    return importlib.import_module(module)
  except ImportError:
    raise ValueError(
      f'Hugging Face models need the package {module}. Install trainstate with '
      "its `hub` extra: pip install '.[hub]'."
    ) from None


@functools.cache
def _folder(name: str, pattern: str) -> epath.Path:
  """A local folder as it is, or else these files of a model on the hub."""
  if os.path.isdir(name):
    return _files.absolute(name)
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


def tokenizer(name: str) -> Any:
  file = _folder(name, 'tokenizer.json') / 'tokenizer.json'
  text = json.dumps(
    {**_files.read_json(file), 'truncation': None, 'padding': None}
  )
  result = _optional('tokenizers').Tokenizer.from_str(text)
  # Version 1 needs this step, and transformers still holds users to version 0.
  return result.compile() if hasattr(result, 'compile') else result


def model_config(
  name: str, dropout_rate: float = 0.1, dtype: str = 'float32'
) -> t5.T5Config:
  """The architecture of a model on the hub, or in a local folder."""
  file = _folder(name, 'config.json') / 'config.json'
  theirs = {'feed_forward_proj': 'relu', **_FIXED, **_files.read_json(file)}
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


def _names(config: t5.T5Config) -> dict[str, str]:
  """Each parameter's path, and its name in `transformers`."""
  names = {'token_embedder/embedding': 'shared'}
  if not config.logits_via_embedding:
    names['decoder/logits_dense/kernel'] = 'lm_head'
  attention = {name: name[0] for name in ('query', 'key', 'value', 'out')}
  inner = ['wi'] if len(config.mlp_activations) == 1 else ['wi_0', 'wi_1']
  mlp = (
    'mlp',
    'mlp',
    'DenseReluDense',
    {name: name for name in [*inner, 'wo']},
  )
  encoder = [('attention', 'attention', 'SelfAttention', attention), mlp]
  decoder = [
    ('self_attention', 'self_attention', 'SelfAttention', attention),
    (
      'encoder_decoder_attention',
      'cross_attention',
      'EncDecAttention',
      attention,
    ),
    mlp,
  ]
  for stack, blocks in (('encoder', encoder), ('decoder', decoder)):
    names[f'{stack}/{stack}_norm/scale'] = f'{stack}.final_layer_norm'
    names[f'{stack}/relpos_bias/rel_embedding'] = (
      f'{stack}.block.0.layer.0.SelfAttention.relative_attention_bias'
    )
    for i in range(getattr(config, f'num_{stack}_layers')):
      for j, (module, norm, their_module, kernels) in enumerate(blocks):
        ours, theirs = f'{stack}/layers_{i}', f'{stack}.block.{i}.layer.{j}'
        names[f'{ours}/pre_{norm}_layer_norm/scale'] = f'{theirs}.layer_norm'
        for kernel, short in kernels.items():
          names[f'{ours}/{module}/{kernel}/kernel'] = (
            f'{theirs}.{their_module}.{short}'
          )
  return {path: f'{name}.weight' for path, name in names.items()}


class _Translated(_source.Source):
  """A checkpoint under other names, with all but the embedding transposed."""

  def __init__(self, source: _source.Source, names: dict[str, str]):
    super().__init__(source.path)
    self._source, self._names = source, names
    for path, stored in names.items():
      leaf, keys = source.entries[stored], tuple(path.split('/'))
      shape = leaf.shape[:: self._direction(path)]
      containers = ('dict',) * len(keys)
      self.add(
        dataclasses.replace(leaf, keys=keys, containers=containers, shape=shape)
      )

  def _direction(self, path: str) -> int:
    return 1 if 'shared.weight' in (path, self._names[path]) else -1

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    direction = self._direction(path)
    data = self._source.read(self._names[path], region[::direction])
    return data if direction == 1 else data.T


def weights(name: str, config: t5.T5Config) -> _source.Source:
  """A model's safetensors, as the parameters of a checkpoint."""
  source = _detect.open_one(_folder(name, 'model*.safetensors*'))
  paths = {theirs: f'target/{ours}' for ours, theirs in _names(config).items()}
  used = [
    x for x in source.entries if x in paths or not _REDUNDANT.fullmatch(x)
  ]
  return _Translated(source, {paths.get(x, x): x for x in used})


def export(
  source: _source.Source,
  folder: epath.Path,
  *,
  ema: bool,
  dtype: str | None,
  overwrite: bool,
) -> None:
  """Writes what `T5ForConditionalGeneration.from_pretrained` reads."""
  if not isinstance(source.metadata.get('model'), dict):
    raise ValueError(
      f'{source.path} was not written by `trainstate train`, so its model is '
      'not known. `trainstate convert` writes safetensors under its own names.'
    )
  config = t5.T5Config(**source.metadata['model'])
  root = 'extras/ema/params' if ema else 'target'
  names = {theirs: f'{root}/{ours}' for ours, theirs in _names(config).items()}
  mlp = [name for name, x in _MLPS.items() if x == config.mlp_activations]
  if not mlp:
    raise ValueError(
      f'transformers has no T5 with the MLP {config.mlp_activations}.'
    )
  if not set(names.values()) <= source.entries.keys():
    raise ValueError(f'{source.path} has no whole model under {root}.')
  if (folder / 'config.json').exists() and not overwrite:
    raise ValueError(
      f'{folder} holds a model. Choose another, or pass --overwrite.'
    )
  translated = _convert.View(_Translated(source, names), dtype=dtype)
  translated.metadata = {'format': 'pt'}
  _convert.convert(
    translated, folder / 'model.safetensors', 'safetensors', overwrite=overwrite
  )
  theirs = {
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
  (folder / 'config.json').write_text(json.dumps(theirs, indent=2) + '\n')
