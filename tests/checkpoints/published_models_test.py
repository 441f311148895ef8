"""Compares published models, loaded by weight maps, with `transformers`.

The expected values were recorded with transformers 5.27.1 on torch 2.13.0: each
model's `from_pretrained`, in float32 and in evaluation mode, on the same input.
For the tiny Llama it was `LlamaForCausalLM`, with the weights of `tiny_llama`.
"""

import contextlib
import importlib
import io
import json
import pathlib
import re

from flax import linen as nn
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from tests import support
from tests.checkpoints import weight_map_test
import trainstate
from trainstate import checkpoints

assert_same_bits = weight_map_test.assert_same_bits
tensors_in = weight_map_test.tensors_in


def fetch(name):
  return pathlib.Path(
    huggingface_hub.snapshot_download(
      name, allow_patterns=['model.safetensors', 'config.json']
    )
  )


def tiny_llama(folder, text):
  """Writes a model whose weights bfloat16 holds exactly."""
  config = dict(
    vocab_size=32,
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    rms_norm_eps=1e-5,
    rope_theta=100.0,
  )
  layer = {
    'input_layernorm': (16,),
    'post_attention_layernorm': (16,),
    **{f'self_attn.{c}_proj': (16, 16) for c in 'qo'},
    **{f'self_attn.{c}_proj': (8, 16) for c in 'kv'},
    **{f'mlp.{c}_proj': (24, 16) for c in ('gate', 'up')},
    'mlp.down_proj': (16, 24),
  }
  shapes = {
    'lm_head': (32, 16),
    'model.embed_tokens': (32, 16),
    'model.norm': (16,),
    **{f'model.layers.{n}.{k}': x for n in (0, 1) for k, x in layer.items()},
  }
  tensors = {}
  for n, (name, shape) in enumerate(sorted(shapes.items())):
    values = np.round(32 * np.sin(n + np.arange(np.prod(shape)) ** 2)) / 64
    tensors[f'{name}.weight'] = values.reshape(shape).astype(jnp.bfloat16)
  folder.mkdir()
  safetensors.numpy.save_file(tensors, folder / 'model.safetensors')
  (folder / 'config.json').write_text(json.dumps(config))
  words = {word: n for n, word in enumerate(dict.fromkeys(text.split()))}
  tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, 'The'))
  tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
  tokenizer.save(str(folder / 'tokenizer.json'))
  return folder


class LlamaTest(support.TestCase):
  def setUp(self):
    super().setUp()
    self.llama = importlib.import_module('examples.llama')
    self.enter_context(self.assertQuiet())

  def logits(self, folder, tokens, export=None):
    config = json.loads((folder / 'config.json').read_text())
    mesh = self.llama.make_mesh(config)
    with jax.set_mesh(mesh):
      state = self.llama.pretrained(folder, config)
      self.assertEqual(
        state.params['layers']['up'].sharding.spec,
        jax.P(None, 'fsdp', None, 'tensor'),
      )
      batch = jnp.array([tokens] * mesh.shape['fsdp'])
      logits = jax.jit(lambda x: x.to_module()(batch))(state)
      if export:
        checkpoints.export(
          state,
          export,
          weight_map=self.llama.LLAMA,
          allow_unused=self.llama.LORA,
        )
    return np.asarray(logits)[0]

  def test_tiny_llama_matches_transformers_and_exports_unchanged(self):
    folder = tiny_llama(self.tmp / 'model', self.llama.TEXT)
    logits = self.logits(folder, [1, 5, 9, 30, 2, 7], self.tmp / 'out')
    expected = [-0.87983, -0.38497, -0.87829, -0.38972, -0.73547, 0.32604]
    np.testing.assert_allclose(logits[:, 3], expected, atol=1e-4)
    assert_same_bits(tensors_in(self.tmp / 'out'), tensors_in(folder))

  @pytest.mark.slow
  def test_it_learns_resumes_exactly_and_exports_what_it_learned(self):
    folder = tiny_llama(self.tmp / 'model', self.llama.TEXT)

    def losses(run, steps):
      with contextlib.redirect_stdout(io.StringIO()) as output:
        self.llama.main(self.tmp / run, folder, steps)
      return [float(x) for x in re.findall(r'loss (\S+)', output.getvalue())]

    unbroken = losses('a', 61)
    self.assertEqual(losses('b', 20) + losses('b', 60), unbroken[:60])
    self.assertLess(unbroken[-1], 0.9 * unbroken[0])
    tokens = self.llama.tokenize(folder, self.llama.TEXT)
    logits = self.logits(self.tmp / 'b/export', tokens[:-1])
    merged = -jax.nn.log_softmax(logits)[np.arange(len(logits)), tokens[1:]]
    self.assertAlmostEqual(merged.mean(), unbroken[-1], delta=0.01)

  @pytest.mark.download
  def test_smollm2_matches_transformers_and_exports_unchanged(self):
    folder = fetch('HuggingFaceTB/SmolLM2-135M-Instruct')
    tokens = [504, 3575, 282, 4649, 314, 7042, 30]
    logits = self.logits(folder, tokens, self.tmp)
    expected = [
      12.03775,
      12.5882,
      6.20872,
      15.68648,
      15.96549,
      18.75893,
      17.22724,
    ]
    np.testing.assert_allclose(logits[:, 7042], expected, atol=1e-3)
    self.assertEqual(
      logits.argmax(-1).tolist(), [198, 282, 260, 28, 7042, 30, 7042]
    )
    assert_same_bits(tensors_in(self.tmp), tensors_in(folder))


class Gpt2(nn.Module):
  @nn.compact
  def __call__(self, tokens):
    embed = nn.Embed(50257, 768, name='wte')
    x = embed(tokens) + nn.Embed(1024, 768, name='wpe')(jnp.arange(len(tokens)))
    for n in range(12):
      y = nn.LayerNorm(1e-5, name=f'ln_1_{n}')(x)
      attention = nn.MultiHeadAttention(12, name=f'attn_{n}')
      x += attention(y, mask=nn.make_causal_mask(tokens))
      y = nn.LayerNorm(1e-5, name=f'ln_2_{n}')(x)
      y = nn.gelu(nn.Dense(3072, name=f'fc_{n}')(y))
      x += nn.Dense(768, name=f'proj_{n}')(y)
    return embed.attend(nn.LayerNorm(1e-5, name='ln_f')(x))


QKV = 'target/attn_{l}/{c:query,key,value}'
GPT2 = checkpoints.WeightMap(
  [
    ('{e:wte,wpe}.weight', 'target/{e:wte,wpe}/embedding'),
    ('ln_f.{p:weight,bias}', 'target/ln_f/{p:scale,bias}'),
    ('h.{l}.ln_{n}.{p:weight,bias}', 'target/ln_{n}_{l}/{p:scale,bias}'),
    ('h.{l}.attn.c_attn.weight', QKV + '/kernel', 'd (c n h) -> d n h'),
    ('h.{l}.attn.c_attn.bias', QKV + '/bias', '(c n h) -> n h'),
    (
      'h.{l}.attn.c_proj.weight',
      'target/attn_{l}/out/kernel',
      '(n h) d -> n h d',
    ),
    ('h.{l}.attn.c_proj.bias', 'target/attn_{l}/out/bias'),
    (
      'h.{l}.mlp.c_{m:fc,proj}.{p:weight,bias}',
      'target/{m:fc,proj}_{l}/{p:kernel,bias}',
    ),
  ],
  ignore=[r'h\.\d+\.attn\.bias'],  # The causal mask.
)


class Unit(nn.Module):
  features: int
  size: int = 1
  stride: int = 1

  @nn.compact
  def __call__(self, x):
    x = nn.Conv(
      self.features,
      (self.size, self.size),
      self.stride,
      self.size // 2,
      use_bias=False,
      name='conv',
    )(x)
    return nn.BatchNorm(use_running_average=True, name='norm')(x)


class ResNet50(nn.Module):
  @nn.compact
  def __call__(self, x):
    x = nn.relu(Unit(64, 7, 2, name='stem')(x))
    x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)
    for stage, depth in enumerate((3, 4, 6, 3)):
      for block in range(depth):
        at, width = f'{stage}_{block}', 64 << stage
        stride = 2 if stage and not block else 1
        y = nn.relu(Unit(width, name=f'{at}_0')(x))
        y = nn.relu(Unit(width, 3, stride, name=f'{at}_1')(y))
        if not block:
          x = Unit(4 * width, 1, stride, name=f'{at}_shortcut')(x)
        x = nn.relu(x + Unit(4 * width, name=f'{at}_2')(y))
    return nn.Dense(1000, name='head')(x.mean((1, 2)))


def unit_rules(theirs, ours):
  norm, stats = f'{theirs}.normalization', f'flax_mutables/batch_stats/{ours}'
  return [
    (
      f'{theirs}.convolution.weight',
      f'target/{ours}/conv/kernel',
      'o i h w -> h w i o',
    ),
    (norm + '.{p:weight,bias}', f'target/{ours}/norm/{{p:scale,bias}}'),
    (norm + '.running_{p:mean,var}', stats + '/norm/{p:mean,var}'),
  ]


BLOCK = 'resnet.encoder.stages.{s}.layers.{b}'
RESNET = checkpoints.WeightMap(
  [
    *unit_rules('resnet.embedder.embedder', 'stem'),
    *unit_rules(BLOCK + '.layer.{n}', '{s}_{b}_{n}'),
    *unit_rules(BLOCK + '.shortcut', '{s}_{b}_shortcut'),
    ('classifier.1.weight', 'target/head/kernel', 'o i -> i o'),
    ('classifier.1.bias', 'target/head/bias'),
  ],
  ignore=['.*num_batches_tracked'],
)


@pytest.mark.download
class LinenTest(support.TestCase):
  def output(self, name, model, table, example):
    """Loads a model, checks its export, and returns its output."""
    folder = fetch(name)
    result = checkpoints.restore_or_init(
      folder,
      lambda: trainstate.TrainState.create(
        None, model.init(jax.random.key(0), example)
      ),
      weight_map=table,
    )
    checkpoints.export(
      result.state, self.tmp, weight_map=table, max_shard_bytes=50 << 20
    )
    original = tensors_in(folder)
    for ignored in result.report.dropped:
      del original[ignored]
    assert_same_bits(tensors_in(self.tmp), original)
    return jax.jit(model.apply)(result.state.variables(), example)

  def test_gpt2_with_fused_attention_matches_transformers(self):
    tokens = jnp.array([464, 3139, 286, 4881, 318, 6342, 13])
    logits = self.output('openai-community/gpt2', Gpt2(), GPT2, tokens)
    expected = [
      -37.199,
      -74.6905,
      -72.8265,
      -88.9791,
      -101.2143,
      -75.8128,
      -139.0569,
    ]
    np.testing.assert_allclose(logits[:, 6342], expected, atol=2e-3)
    self.assertEqual(
      logits.argmax(-1).tolist(), [198, 286, 262, 11, 262, 11, 383]
    )

  def test_resnet_with_batch_statistics_matches_transformers(self):
    image = np.sin(np.arange(64 * 64 * 3) / 7).reshape(1, 64, 64, 3)
    (logits,) = self.output(
      'microsoft/resnet-50', ResNet50(), RESNET, image.astype(np.float32)
    )
    expected = [
      -10.643,
      -9.9545,
      -6.1212,
      -9.5622,
      -9.8555,
      -10.2163,
      -4.7669,
      -8.5556,
    ]
    np.testing.assert_allclose(logits[::125], expected, atol=1e-3)
    self.assertEqual(logits.argmax(), 924)
