"""Each optax optimizer reaches its float32 loss in low precision, or raises.

The task is to predict a character of the licence from the two before it.
"""

import functools

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import optax_catalogue
from tests import support
import trainstate
from trainstate import adafactor
from trainstate import optimizers

SYMBOLS = 64
# Where the catalogue's rate hardly trains, or leaves the loss jumping.
RATES = {
  **dict.fromkeys(('sgd', 'momo', 'optimistic_gradient_descent'), 0.3),
  **dict.fromkeys(('adadelta', 'prodigy', 'lars'), 1.0),
  'dadapt_adamw': 0.3,
  'adagrad': 0.1,
  **dict.fromkeys(('sign_sgd', 'signum'), 0.003),
  **dict.fromkeys(('acprop', 'lion', 'sophia'), 0.001),
  'schedule_free_sgd': 0.3,
  'simplified_ademamix': 3e-5,
}
OPTIMIZERS = {
  **optax_catalogue.OPTIMIZERS,
  **{
    name: functools.partial(optax_catalogue.OPTIMIZERS[name], rate=rate)
    for name, rate in RATES.items()
    if name in optax_catalogue.OPTIMIZERS  # Older releases of optax have fewer.
  },
  'dpsgd': lambda: optax.contrib.dpsgd(0.3, 1.0, 0.01, 0),
  'noisy_sgd': lambda: optax.noisy_sgd(0.3, eta=1e-4, key=0),
  'schedule_free': lambda: optax.contrib.schedule_free(optax.sgd(0.3), 0.3),
}
# These step their unmasked parameters uphill.
del OPTIMIZERS['mask_on_sizes'], OPTIMIZERS['nested_wrappers']
REFUSED = {
  'lbfgs': 'lbfgs',
  'lbfgs_line_search': 'lbfgs',
  'rprop': 'rprop',
}
NOT_INT8 = ('acprop', 'ademamix', 'simplified_ademamix')
NEED_MASTER = ('dog', 'dowg', 'mechanize', 'prodigy')


@functools.cache
def task():
  """Returns the initial parameters, the symbols' features and the trigrams."""
  text = b' '.join((support.ROOT / 'LICENSE').read_bytes().lower().split())
  ids = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)[1]
  rng = np.random.default_rng(0)
  params = {
    'hidden': rng.normal(0, 0.125, (64, 80)),
    'bias': np.zeros(80),
    'out': rng.normal(0, 0.1, (80, SYMBOLS)),
  }
  features = rng.normal(size=(SYMBOLS, 32)).astype(np.float32)
  return params, features, np.lib.stride_tricks.sliding_window_view(ids, 3)


def loss(params, trigrams):
  x = jnp.asarray(task()[1])[trigrams[:, :2]].reshape(len(trigrams), -1)
  logits = jnp.tanh(x @ params['hidden'] + params['bias']) @ params['out']
  entropy = optax.softmax_cross_entropy_with_integer_labels
  return entropy(logits, trigrams[:, 2]).mean()


def final_loss(optimizer, dtype, name=''):
  params, _, trigrams = task()
  batches = trigrams[
    np.random.default_rng(1).integers(len(trigrams), size=(300, 64))
  ]

  def step(state, batch):
    of_batch = functools.partial(loss, trigrams=batch)
    return optax_catalogue.step(name, state, of_batch), None

  @jax.jit
  def train(params):
    axes = {name: [None] * x.ndim for name, x in params.items()}
    variables = {'params': params, 'params_axes': support.axes_collection(axes)}
    state = trainstate.TrainState.create(optimizer, variables)
    state = jax.lax.scan(step, state, batches)[0]
    return loss(state.for_inference().params, trigrams)

  start = {k: x.astype(jnp.bfloat16).astype(dtype) for k, x in params.items()}
  return float(train(start))


@pytest.mark.filterwarnings('ignore:Training bfloat16')
class SweepTest(support.TestCase):
  def assertKeepsItsLoss(self, optimizer, name='', **options):
    reference = final_loss(optimizer, np.float32, name)
    self.assertLess(reference, 3.0)  # It starts at over 4.
    wrapped = optimizers.low_precision(optimizer, **options)
    got = final_loss(wrapped, jnp.bfloat16, name)
    print(
      name, reference, f'{got / reference - 1:+.2%}'
    )  # Shown by `pytest -s`.
    self.assertAlmostEqual(got / reference, 1, delta=0.01)
    return reference

  def test_bfloat16_matches_float32_only_with_low_precision(self):
    adamw = optimizers.adamw(3e-4)
    reference = self.assertKeepsItsLoss(adamw, slots='int8')
    self.assertGreater(final_loss(adamw, jnp.bfloat16), 1.02 * reference)

  @parameterized.parameters(*REFUSED.items())
  def test_unsupported_optimizer_is_refused_by_name(self, case, name):
    optimizer = optimizers.OptaxWrapper(OPTIMIZERS[case]())
    wrapped = optimizers.low_precision(optimizer, master_weights=True)
    with self.assertSays(f'does not support {name}: it'):
      final_loss(wrapped, jnp.bfloat16)

  @parameterized.parameters(*NEED_MASTER)
  def test_distance_based_optimizers_need_master_weights(self, name):
    optimizer = optimizers.OptaxWrapper(OPTIMIZERS[name]())
    with self.assertSays(name, 'master_weights=True'):
      final_loss(optimizers.low_precision(optimizer), jnp.bfloat16)

  @parameterized.parameters(*NOT_INT8)
  def test_noise_sensitive_optimizers_are_refused_in_int8(self, name):
    optimizer = optimizers.OptaxWrapper(OPTIMIZERS[name]())
    with self.assertSays(name, "slots='bfloat16'"):
      final_loss(optimizers.low_precision(optimizer, slots='int8'), np.float32)

  def test_acprop_is_refused_in_int8_however_it_is_wrapped(self):
    acprop = optax.contrib.acprop
    for tx in (
      optax.MultiSteps(optax.chain(optax.clip(1), acprop(0.01)), 2),
      optax.inject_hyperparams(acprop)(0.01),
    ):
      member = optimizers.MultiOptimizer([('.*', optimizers.OptaxWrapper(tx))])
      with self.assertSays('acprop', "slots='bfloat16'"):
        final_loss(optimizers.low_precision(member, slots='int8'), np.float32)

  @pytest.mark.slow
  def test_every_supported_optax_optimizer_reaches_its_float32_loss(self):
    for name in sorted(OPTIMIZERS.keys() - REFUSED.keys()):
      with self.subTest(name):
        self.assertKeepsItsLoss(
          optimizers.OptaxWrapper(OPTIMIZERS[name]()),
          name,
          slots='bfloat16' if name in NOT_INT8 else 'int8',
          master_weights=name in NEED_MASTER,
        )

  @pytest.mark.slow
  def test_adafactor_reaches_its_float32_loss_with_each_option(self):
    optimizer = adafactor.Adafactor(0.01, beta1=0.9)
    for options in ({}, dict(slots='bfloat16'), dict(master_weights=True)):
      self.assertKeepsItsLoss(optimizer, **options)
