"""T5 (Raffel et al., 2020, arXiv:1910.10683), with T5X's names and axes."""

from collections.abc import Callable
import dataclasses
import math
from typing import Any

from flax import linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from trainstate.experiment import checks

BUCKETS, MAX_DISTANCE, EPSILON = 32, 128, 1e-6

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
  'gelu': nn.gelu,
  'linear': lambda x: x,
  'relu': nn.relu,
}


@dataclasses.dataclass(frozen=True)
class T5Config:
  """The sizes of a T5 model. The defaults are those of T5 1.1 base."""

  vocab_size: int = 32128
  dtype: str = 'float32'
  emb_dim: int = 768
  num_heads: int = 12
  num_encoder_layers: int = 12
  num_decoder_layers: int = 12
  head_dim: int = 64
  mlp_dim: int = 2048
  mlp_activations: Any = ('gelu', 'linear')
  dropout_rate: float = 0.0
  logits_via_embedding: bool = False

  def __post_init__(self) -> None:
    checks.check_fields(self)
    object.__setattr__(self, 'mlp_activations', tuple(self.mlp_activations))
    if not self.mlp_activations or set(self.mlp_activations) - set(
      _ACTIVATIONS
    ):
      raise ValueError(
        f'T5Config.mlp_activations is {self.mlp_activations}. Give a list out '
        f'of {list(_ACTIVATIONS)}.'
      )
    if self.dtype not in ('float32', 'bfloat16', 'float16'):
      raise ValueError(
        f'T5Config.dtype is {self.dtype!r}. Give float32, bfloat16 or float16.'
      )


class Dropout:
  """Dropout with a key for each example, so batching does not change it."""

  def __init__(self, rate: float, keys: jax.Array | None):
    self._rate, self._keys, self._calls = rate, keys, 0

  def __call__(self, x: jax.Array) -> jax.Array:
    if self._keys is None or not self._rate:
      return x
    self._calls += 1

    def mask(key: jax.Array) -> jax.Array:
      # One mask serves all positions of a sequence.
      shape = (*x.shape[1:-2], 1, x.shape[-1])
      key = jax.random.fold_in(key, self._calls)
      return jax.random.bernoulli(key, 1 - self._rate, shape)

    return jnp.where(jax.vmap(mask)(self._keys), x / (1 - self._rate), 0)


def _dense(
  x: jax.Array, size: int, axes: Any, name: str, gain: float = 1
) -> jax.Array:
  """Applies a linear layer without bias, with these logical kernel axes."""
  init = nn.initializers.variance_scaling(gain, 'fan_in', 'normal')
  y = nn.Dense(
    size,
    use_bias=False,
    dtype=x.dtype,
    kernel_init=nn.with_logical_partitioning(init, axes),
    name=name,
  )(x)
  return nn.with_logical_constraint(y, ('batch', 'length', axes[1]))


def _norm(x: jax.Array, name: str) -> jax.Array:
  """Applies T5's RMS normalisation, with a learned scale."""
  ones = nn.with_logical_partitioning(nn.initializers.ones, ('embed',))
  return nn.RMSNorm(EPSILON, dtype=x.dtype, scale_init=ones, name=name)(x)


def _buckets(length: int, two_sided: bool) -> np.ndarray:
  """Returns the relative position bucket for each pair of query and key.

  Small distances have a bucket each. Larger ones share buckets on a logarithmic
  scale.
  """
  offset = np.arange(length)[None, :] - np.arange(length)[:, None]
  count = BUCKETS // 2 if two_sided else BUCKETS
  distance = np.abs(offset) if two_sided else np.maximum(-offset, 0)
  near = count // 2
  share = np.log2(np.maximum(distance, 1) / near) / np.log2(MAX_DISTANCE / near)
  far = np.minimum(near + (share * near).astype(int), count - 1)
  buckets = np.where(distance < near, distance, far)
  if two_sided:  # Keys after the query use the second half of the buckets.
    return np.where(offset > 0, buckets + count, buckets)
  return buckets


class RelativeBias(nn.Module):
  """Computes the learned attention bias for each head and relative position."""

  config: T5Config

  @nn.compact
  def __call__(self, length: int, two_sided: bool) -> jax.Array:
    init = nn.initializers.variance_scaling(1, 'fan_avg', 'uniform')
    table = self.param(
      'rel_embedding',
      nn.with_logical_partitioning(init, ('heads', 'relpos_buckets')),
      (self.config.num_heads, BUCKETS),
    )
    # A product and not a lookup, whose gradient is a slow scatter on TPUs.
    which = jax.nn.one_hot(_buckets(length, two_sided), BUCKETS)
    return jnp.einsum('hb,qkb->hqk', table, which)


class Attention(nn.Module):
  """Multi-head attention from `x` to `memory`."""

  config: T5Config

  @nn.compact
  def __call__(
    self, x: jax.Array, memory: jax.Array, bias: jax.Array, drop: Dropout
  ) -> jax.Array:
    c = self.config

    def heads(y: jax.Array, name: str, gain: float = 1) -> jax.Array:
      y = _dense(
        y, c.num_heads * c.head_dim, ('embed', 'joined_kv'), name, gain
      )
      return y.reshape(*y.shape[:2], c.num_heads, c.head_dim)

    # T5 does not scale the scores; it starts with smaller queries instead.
    query, key = heads(x, 'query', 1 / c.head_dim), heads(memory, 'key')
    scores = jnp.einsum('bqhd,bkhd->bhqk', query, key) + bias
    weights = drop(nn.softmax(scores).astype(x.dtype))
    mixed = jnp.einsum('bhqk,bkhd->bqhd', weights, heads(memory, 'value'))
    joined = mixed.reshape(*x.shape[:2], -1)
    return _dense(joined, c.emb_dim, ('joined_kv', 'embed'), 'out')


class Mlp(nn.Module):
  """The feed-forward block, which is gated if it has several activations."""

  config: T5Config

  @nn.compact
  def __call__(self, x: jax.Array, drop: Dropout) -> jax.Array:
    c = self.config
    gated = len(c.mlp_activations) > 1
    hidden: Any = math.prod(
      _ACTIVATIONS[name](
        _dense(x, c.mlp_dim, ('embed', 'mlp'), f'wi_{i}' if gated else 'wi')
      )
      for i, name in enumerate(c.mlp_activations)
    )
    return _dense(drop(hidden), c.emb_dim, ('mlp', 'embed'), 'wo')


class Layer(nn.Module):
  """A layer of the encoder or, given the encoder's output, of the decoder."""

  config: T5Config

  @nn.compact
  def __call__(
    self, x: jax.Array, bias: jax.Array, encoded: Any, drop: Dropout
  ) -> jax.Array:
    name = 'attention' if encoded is None else 'self_attention'
    y = _norm(x, f'pre_{name}_layer_norm')
    x += drop(Attention(self.config, name=name)(y, y, bias, drop))
    if encoded is not None:
      y = _norm(x, 'pre_cross_attention_layer_norm')
      memory, padding = encoded
      attend = Attention(self.config, name='encoder_decoder_attention')
      x += drop(attend(y, memory, padding, drop))
    y = _norm(x, 'pre_mlp_layer_norm')
    return x + drop(Mlp(self.config, name='mlp')(y, drop))


class Stack(nn.Module):
  """The encoder or, given the encoder's output, the decoder."""

  config: T5Config

  @nn.compact
  def __call__(
    self, x: jax.Array, mask: jax.Array, encoded: Any, drop: Dropout
  ) -> jax.Array:
    c, encodes = self.config, encoded is None
    bias = mask + RelativeBias(c, name='relpos_bias')(x.shape[1], encodes)
    x = drop(nn.with_logical_constraint(x, ('batch', 'length', 'embed')))
    for i in range(c.num_encoder_layers if encodes else c.num_decoder_layers):
      x = Layer(c, name=f'layers_{i}')(x, bias, encoded, drop)
    x = drop(_norm(x, f'{self.name}_norm'))
    if encodes or c.logits_via_embedding:
      return x
    x = x.astype(jnp.float32)
    return _dense(x, c.vocab_size, ('embed', 'vocab'), 'logits_dense')


class T5(nn.Module):
  """The whole model, which returns a batch's logits. Token 0 is padding."""

  config: T5Config

  @nn.compact
  def __call__(
    self, batch: Any, dropout_keys: jax.Array | None = None
  ) -> jax.Array:
    c = self.config
    drop = Dropout(c.dropout_rate, dropout_keys)
    init = nn.with_logical_partitioning(
      nn.initializers.normal(1), ('vocab', 'embed')
    )
    embed = nn.Embed(
      c.vocab_size,
      c.emb_dim,
      c.dtype,
      embedding_init=init,
      name='token_embedder',
    )
    inputs = batch['encoder_input_tokens']
    previous = batch['decoder_input_tokens']
    padding = jnp.where(inputs > 0, 0, -1e10)[:, None, None, :]
    future = jnp.where(jnp.tri(previous.shape[1]), 0, -1e10)
    memory = Stack(c, name='encoder')(embed(inputs), padding, None, drop)
    y = Stack(c, name='decoder')(
      embed(previous), future, (memory, padding), drop
    )
    if c.logits_via_embedding:
      return embed.attend(y / math.sqrt(c.emb_dim)).astype(jnp.float32)
    return y
