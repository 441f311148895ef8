"""Fine-tunes a Llama from Hugging Face with LoRA, and exports it again.

python examples/llama.py runs/llama [MODEL [STEPS]]

MODEL is a name on the hub or a local folder. Run it again with more steps to
resume. `transformers` loads the result from runs/llama/export.
"""

import functools
import json
import math
import pathlib
import shutil
import sys

from flax import nnx
import huggingface_hub
import jax
import jax.numpy as jnp
import optax
import tokenizers

from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers

TEXT = 'The keeper of the lighthouse on Mars is a patient goat named Orla.'
LORA = '.*/lora_.*'
RANK = 8

# l: layer. d: model width. k: key head. g: query in its group. h: head width.
IN, OUT = 'model.layers.{l}', 'target/layers'
LLAMA = checkpoints.WeightMap(
  [
    ('model.embed_tokens.weight', 'target/embed'),
    ('model.norm.weight', 'target/norm'),
    ('lm_head.weight', 'target/head'),
    (IN + '.input_layernorm.weight', OUT + '/norm', 'd -> l d'),
    (IN + '.self_attn.q_proj.weight', OUT + '/q', '(k g h) d -> l d k g h'),
    (
      IN + '.self_attn.{c:k,v}_proj.weight',
      OUT + '/kv',
      '(k h) d -> l d c k h',
    ),
    (IN + '.self_attn.o_proj.weight', OUT + '/o', 'd (k g h) -> l k g h d'),
    (IN + '.post_attention_layernorm.weight', OUT + '/mlp_norm', 'd -> l d'),
    (IN + '.mlp.{c:gate,up}_proj.weight', OUT + '/up', 'f d -> l d c f'),
    (IN + '.mlp.down_proj.weight', OUT + '/down', 'd f -> l f d'),
  ],
  ignore=['.*inv_freq', 'lm_head.weight'],  # A tied head is a copy.
)


# The mesh axis that shards each named axis. `optimizers.muon` reads the names.
RULES = {
  **dict.fromkeys(['vocab', 'heads', 'mlp'], 'tensor'),
  **dict.fromkeys(['layers', 'group', 'kv', 'pair', 'rank', 'scale']),
  'embed': 'fsdp',
}


def param(rngs, axes, scale=0.02, kind=nnx.Param):
  """Returns a random, sharded parameter with these named axes and sizes."""
  shape, spec = tuple(axes.values()), jax.P(*map(RULES.get, axes))
  value = scale * jax.random.normal(
    rngs(), shape, jnp.bfloat16, out_sharding=spec
  )
  rules = tuple(RULES.items())
  return kind(value, out_sharding=tuple(axes), sharding_rules=rules)


def einsum(spec, x, weight, *axes):
  """Computes an einsum in float32, with the batch sharded over `fsdp`."""
  weight = weight[...].astype(jnp.float32)
  return jnp.einsum(spec, x, weight, out_sharding=jax.P('fsdp', None, *axes))


def rms_norm(x, scale, epsilon):
  return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale


def rotate(x, theta):
  """Applies rotary position embeddings to (batch, time, ..., head width)."""
  half = x.shape[-1] // 2
  angle = jnp.arange(x.shape[1])[:, None] * theta ** (-jnp.arange(half) / half)
  angle = jnp.expand_dims(angle, (0, *range(2, x.ndim - 1)))
  a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angle), jnp.sin(angle)
  return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Layers(nnx.Module):
  """All layers' parameters, stacked. A scan calls it on one layer at a time."""

  def __init__(self, config, rngs):
    d, f = config['hidden_size'], config['intermediate_size']
    heads, k = config['num_attention_heads'], config['num_key_value_heads']
    g, h = heads // k, config.get('head_dim') or d // heads
    rope = config.get('rope_parameters') or config
    if (
      config.get('rope_scaling')
      or rope.get('rope_type', 'default') != 'default'
    ):
      raise ValueError('This example has only the plain rotary positions.')
    self.theta, self.epsilon = (
      rope.get('rope_theta', 1e4),
      config['rms_norm_eps'],
    )

    def stacked(axes, **options):
      count = config['num_hidden_layers']
      return param(rngs, dict(layers=count, **axes), **options)

    self.norm, self.mlp_norm = stacked(dict(scale=d)), stacked(dict(scale=d))
    self.q = stacked(dict(embed=d, heads=k, group=g, kv=h))
    self.kv = stacked(dict(embed=d, pair=2, heads=k, kv=h))
    self.o = stacked(dict(heads=k, group=g, kv=h, embed=d))
    self.up = stacked(dict(embed=d, pair=2, mlp=f))
    self.down = stacked(dict(mlp=f, embed=d))
    self.lora_a = stacked(dict(mlp=f, rank=RANK), kind=nnx.LoRAParam)
    self.lora_b = stacked(dict(rank=RANK, embed=d), kind=nnx.LoRAParam, scale=0)

  def __call__(self, x):
    y = rms_norm(x, self.norm[...], self.epsilon)
    q = einsum('btd,dkgh->btkgh', y, self.q, 'tensor')
    k, v = jnp.unstack(
      einsum('btd,dckh->btckh', y, self.kv, None, 'tensor'), axis=2
    )
    q, k = rotate(q, self.theta), rotate(k, self.theta)
    scores = jnp.einsum('btkgh,bskh->bkgts', q, k) / math.sqrt(q.shape[-1])
    weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1]), scores, -jnp.inf))
    y = jnp.einsum('bkgts,bskh->btkgh', weights, v)
    x += einsum('btkgh,kghd->btd', y, self.o)

    y = rms_norm(x, self.mlp_norm[...], self.epsilon)
    y = einsum('btd,dcf->btcf', y, self.up, None, 'tensor')
    y = jax.nn.silu(y[:, :, 0]) * y[:, :, 1]
    low = einsum('btf,fr->btr', y, self.lora_a)
    x += einsum('btf,fd->btd', y, self.down)
    return x + einsum('btr,rd->btd', low, self.lora_b)

  def merge_lora(self):
    """Adds the adapter's update to `down`, and zeroes the adapter."""
    down, a, b = self.down[...], self.lora_a[...], self.lora_b[...]
    sharding = jax.typeof(down).sharding
    update = jnp.matmul(
      a, b, preferred_element_type=jnp.float32, out_sharding=sharding
    )
    self.down[...] = (down + update).astype(down.dtype)
    self.lora_b[...] = jnp.zeros_like(b)


class Llama(nnx.Module):
  def __init__(self, config, rngs):
    axes = dict(vocab=config['vocab_size'], embed=config['hidden_size'])
    self.embed = param(rngs, axes)
    self.layers = Layers(config, rngs)
    self.norm = param(rngs, dict(scale=axes['embed']))
    if not config.get('tie_word_embeddings'):
      self.head = param(rngs, axes)

  def __call__(self, tokens):
    x = self.embed[...].at[tokens].get(out_sharding=jax.P('fsdp'))
    x, _ = jax.lax.scan(
      lambda x, layer: (layer(x), None), x.astype(jnp.float32), self.layers
    )
    x = rms_norm(x, self.norm[...], self.layers.epsilon)
    return einsum('btd,vd->btv', x, getattr(self, 'head', self.embed))


def make_state(config):
  optimizer = optimizers.low_precision(optimizers.adamw(3e-3), slots='bfloat16')
  model = Llama(config, nnx.Rngs(0))
  return TrainState.create(optimizer, model, wrt=nnx.LoRAParam)


def make_mesh(config):
  tensor = math.gcd(jax.device_count(), config['num_key_value_heads'])
  shape = jax.device_count() // tensor, tensor
  return jax.make_mesh(
    shape, ('fsdp', 'tensor'), (jax.sharding.AxisType.Explicit,) * 2
  )


def pretrained(folder, config):
  """Returns a state with the published weights, and a new adapter."""
  return checkpoints.restore_or_init(
    folder,
    lambda: make_state(config),
    required=True,
    weight_map=LLAMA,
    allow_missing=LORA,
    cast=True,
  ).state


def loss_fn(model, tokens):
  logits = model(tokens[:, :-1])
  labels = jax.nn.one_hot(tokens[:, 1:], logits.shape[-1])
  return optax.softmax_cross_entropy(logits, labels).mean()


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, tokens):
  adapter = nnx.DiffState(0, nnx.LoRAParam)
  loss, grads = nnx.value_and_grad(loss_fn, argnums=adapter)(
    state.to_module(), tokens
  )
  return state.apply_gradient(grads), loss


def fetch(name):
  """Returns the model's local folder, after downloading it if necessary."""
  if pathlib.Path(name).is_dir():
    return pathlib.Path(name)
  patterns = ['model*.safetensors*', 'config.json', 'tokenizer*.json']
  return pathlib.Path(
    huggingface_hub.snapshot_download(name, allow_patterns=patterns)
  )


def tokenize(folder, text):
  tokenizer = tokenizers.Tokenizer.from_file(str(folder / 'tokenizer.json'))
  if hasattr(tokenizer, 'compile'):  # From version 1 on.
    tokenizer = tokenizer.compile()
  return tokenizer.encode(text).ids


def main(directory, name='HuggingFaceTB/SmolLM2-135M-Instruct', steps=12):
  source, export = fetch(name), pathlib.Path(directory, 'export')
  config = json.loads((source / 'config.json').read_bytes())
  mesh = make_mesh(config)
  with (
    jax.set_mesh(mesh),
    checkpoints.CheckpointManager(directory, keep=1) as manager,
  ):
    if manager.latest_step() is None:
      state = pretrained(source, config)
    else:
      state = checkpoints.restore_or_init(
        directory, lambda: make_state(config)
      ).state
    batch = jnp.array([tokenize(source, TEXT)] * mesh.shape['fsdp'])
    batch = jax.device_put(batch, jax.P('fsdp'))
    for step in range(int(state.step) + 1, int(steps) + 1):
      state, loss = train_step(state, batch)
      print(f'step {step} loss {loss:.4f}')
      if step % 100 == 0 or step == int(steps):
        manager.save(step, state)

    model = state.to_module()
    model.layers.merge_lora()
    checkpoints.export(
      TrainState.create(None, model),
      export,
      weight_map=LLAMA,
      allow_unused=LORA,
      config=config,
      overwrite=True,
    )
  for file in source.glob('tokenizer*.json'):
    shutil.copyfile(file, export / file.name)


if __name__ == '__main__':
  # Unused with an accelerator. The default model has three key heads.
  jax.config.update('jax_num_cpu_devices', 6)
  main(*sys.argv[1:])
