"""Every optax optimizer, and how to step it, for tests that sweep them."""

import inspect

import jax
import optax


def _matrices(params):
  return jax.tree.map(lambda x: x.ndim > 1, params)


def _optimizers():
  """Returns a function that builds each of optax's optimizers, by name.

  Factories that need at most a learning rate are found by inspection. The rest,
  and the wrappers, are listed by hand.
  """
  found, adam, contrib = {}, optax.adam(0.01), optax.contrib
  for module in (optax, contrib):
    for name, factory in inspect.getmembers(module, callable):
      try:
        signature = inspect.signature(factory)
      except ValueError:
        continue
      required = {
        k for k, p in signature.parameters.items() if p.default is p.empty
      }
      if (
        'GradientTransformation' in str(signature.return_annotation)
        and 'learning_rate' in signature.parameters
        and required <= {'learning_rate'}
        and not name.startswith('scale_by')  # Each is part of an optimizer.
      ):
        found[name] = lambda f=factory, rate=0.01: f(learning_rate=rate)
  if 'galore' in found:  # optax 0.2.6 lacks it.
    found['galore'] = lambda: contrib.galore(0.01, rank=4)
  return found | {
    'noisy_sgd': lambda: optax.noisy_sgd(0.01, key=0),
    'polyak_sgd': optax.polyak_sgd,
    'lbfgs_line_search': lambda: optax.lbfgs(memory_size=3),
    'adafactor_factored': lambda: optax.adafactor(
      0.01, min_dim_size_to_factor=8, momentum=0.9
    ),
    'dog': contrib.dog,
    'dowg': contrib.dowg,
    'mechanize': lambda: contrib.mechanize(adam),
    'sam': lambda: contrib.sam(adam, optax.sgd(0.01)),
    'schedule_free': lambda: contrib.schedule_free(optax.sgd(0.01), 0.01),
    'reduce_on_plateau': lambda: optax.chain(adam, contrib.reduce_on_plateau()),
    'split_real_and_imaginary': lambda: contrib.split_real_and_imaginary(adam),
    'dpsgd': lambda: contrib.dpsgd(0.01, 1.0, 0.1, 0),
    'masked': lambda: optax.masked(adam, _matrices),
    'mask_on_sizes': lambda: optax.masked(
      optax.adafactor(0.01, min_dim_size_to_factor=8),
      lambda params: jax.tree.map(lambda x: x.shape[0] == 8, params),
    ),
    'partition': lambda: optax.partition(
      {True: optax.sm3(0.01), False: adam}, _matrices
    ),
    'multi_steps': lambda: optax.MultiSteps(adam, 2),
    'inject_hyperparams': lambda: optax.inject_hyperparams(optax.adamw)(0.01),
    'nested_wrappers': lambda: optax.apply_if_finite(
      optax.named_chain(
        ('clip', optax.clip_by_global_norm(1.0)),
        (
          'inner',
          optax.MultiSteps(
            optax.masked(adam, _matrices), 2
          ).gradient_transformation(),
        ),
        ('every', optax.apply_every(1)),
        ('ema', optax.ema(0.9)),
      ),
      3,
    ),
    'conditionally_transform': lambda: optax.conditionally_transform(
      adam, lambda step: step > 0
    ),
  }


OPTIMIZERS = _optimizers()


def step(name, state, loss, gradient_dtype=None):
  """Takes one step, with the extra arguments that optimizer `name` needs."""
  value, grads = jax.value_and_grad(loss, allow_int=True)(state.params)
  grads = optax.tree.cast(grads, gradient_dtype)
  extra = {} if name == '' else dict(value=value)
  if name.startswith('lbfgs'):
    extra.update(grad=grads, value_fn=loss)
  if name == 'sophia':
    extra.update(obj_fn=loss)
  if name == 'dpsgd':  # It takes a gradient for each example.
    grads = jax.tree.map(lambda x: x[None], grads)
  return state.apply_gradient(grads, **extra)
