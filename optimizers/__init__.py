"""Optimizers that a training state can hold, shard and checkpoint."""

from flax import core
import jax
import optax

from trainstate._compat import _left_out
from trainstate.optimizers._base import Optimizer
from trainstate.optimizers._base import OptimizerDef
from trainstate.optimizers._base import OptimizerState
from trainstate.optimizers._low_precision import low_precision
from trainstate.optimizers._multi import MultiOptimizer
from trainstate.optimizers._muon import muon
from trainstate.optimizers._optax import OptaxWrapper
from trainstate.optimizers._optax_axes import OptaxStatePartitionRules
from trainstate.optimizers._optax_factories import chain
from trainstate.optimizers._optax_factories import wrap_optax_optimizer

__all__ = [
  'MultiOptimizer',
  'OptaxStatePartitionRules',
  'OptaxWrapper',
  'Optimizer',
  'OptimizerDef',
  'OptimizerDefType',
  'OptimizerState',
  'OptimizerStateType',
  'OptimizerType',
  'adabelief',
  'adagrad',
  'adam',
  'adamw',
  'chain',
  'dpsgd',
  'fromage',
  'lamb',
  'lars',
  'lion',
  'low_precision',
  'muon',
  'noisy_sgd',
  'radam',
  'rmsprop',
  'sgd',
  'wrap_optax_optimizer',
  'yogi',
]

OptimizerDefType = OptimizerDef
OptimizerStateType = OptimizerState
OptimizerType = Optimizer
# The names that T5X has here for what other libraries define.
Dtype = jax.typing.DTypeLike
freeze, unfreeze = core.freeze, core.unfreeze

adabelief = wrap_optax_optimizer(optax.adabelief)
adagrad = wrap_optax_optimizer(optax.adagrad)
adam = wrap_optax_optimizer(optax.adam)
adamw = wrap_optax_optimizer(optax.adamw)
dpsgd = wrap_optax_optimizer(optax.contrib.dpsgd)
fromage = wrap_optax_optimizer(optax.fromage)
lamb = wrap_optax_optimizer(optax.lamb)
lars = wrap_optax_optimizer(optax.lars)
lion = wrap_optax_optimizer(optax.lion)
noisy_sgd = wrap_optax_optimizer(optax.noisy_sgd)
radam = wrap_optax_optimizer(optax.radam)
rmsprop = wrap_optax_optimizer(optax.rmsprop)
sgd = wrap_optax_optimizer(optax.sgd)
yogi = wrap_optax_optimizer(optax.yogi)

_left_out.explain(__name__)
