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

#: T5X's name for `OptimizerDef` in annotations.
OptimizerDefType = OptimizerDef
#: T5X's name for `OptimizerState` in annotations.
OptimizerStateType = OptimizerState
#: T5X's name for `Optimizer` in annotations.
OptimizerType = Optimizer
# The names that T5X has here for what other libraries define.
Dtype = jax.typing.DTypeLike
freeze, unfreeze = core.freeze, core.unfreeze

#: `optax.adabelief`, wrapped by `wrap_optax_optimizer`.
adabelief = wrap_optax_optimizer(optax.adabelief)
#: `optax.adagrad`, wrapped by `wrap_optax_optimizer`.
adagrad = wrap_optax_optimizer(optax.adagrad)
#: `optax.adam`, wrapped by `wrap_optax_optimizer`.
adam = wrap_optax_optimizer(optax.adam)
#: `optax.adamw`, wrapped by `wrap_optax_optimizer`.
adamw = wrap_optax_optimizer(optax.adamw)
#: `optax.contrib.dpsgd`, wrapped by `wrap_optax_optimizer`.
dpsgd = wrap_optax_optimizer(optax.contrib.dpsgd)
#: `optax.fromage`, wrapped by `wrap_optax_optimizer`.
fromage = wrap_optax_optimizer(optax.fromage)
#: `optax.lamb`, wrapped by `wrap_optax_optimizer`.
lamb = wrap_optax_optimizer(optax.lamb)
#: `optax.lars`, wrapped by `wrap_optax_optimizer`.
lars = wrap_optax_optimizer(optax.lars)
#: `optax.lion`, wrapped by `wrap_optax_optimizer`.
lion = wrap_optax_optimizer(optax.lion)
#: `optax.noisy_sgd`, wrapped by `wrap_optax_optimizer`.
noisy_sgd = wrap_optax_optimizer(optax.noisy_sgd)
#: `optax.radam`, wrapped by `wrap_optax_optimizer`.
radam = wrap_optax_optimizer(optax.radam)
#: `optax.rmsprop`, wrapped by `wrap_optax_optimizer`.
rmsprop = wrap_optax_optimizer(optax.rmsprop)
#: `optax.sgd`, wrapped by `wrap_optax_optimizer`.
sgd = wrap_optax_optimizer(optax.sgd)
#: `optax.yogi`, wrapped by `wrap_optax_optimizer`.
yogi = wrap_optax_optimizer(optax.yogi)

_left_out.explain(__name__)
