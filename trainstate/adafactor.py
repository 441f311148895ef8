"""Adafactor and its factor rules, under T5X's module name."""

from collections.abc import Sequence

import jax

from trainstate.optimizers._adafactor import Adafactor
from trainstate.optimizers._adafactor import _AdafactorHyperParams
from trainstate.optimizers._adafactor import _AdafactorParamState
from trainstate.optimizers._factor_rules import HEURISTIC_RULE
from trainstate.optimizers._factor_rules import FactorDim
from trainstate.optimizers._factor_rules import HParamMap
from trainstate.optimizers._factor_rules import factor_name_to_factordim
from trainstate.optimizers._factor_rules import standard_logical_factor_rules

__all__ = [
  'HEURISTIC_RULE',
  'Adafactor',
  'FactorDim',
  'HParamMap',
  '_AdafactorHyperParams',
  '_AdafactorParamState',
  'factor_name_to_factordim',
  'standard_logical_factor_rules',
]

# T5X's type aliases.
Dtype = jax.typing.DTypeLike
HeuristicRule = type(HEURISTIC_RULE)
FactorRule = HeuristicRule | Sequence[FactorDim]
