"""Registers T5X's names for gin files without dynamic registration."""

from collections.abc import Callable
from typing import Any, TypeVar

import gin

T = TypeVar('T')


def configurable(module: str) -> Callable[[T], T]:
  """Returns a decorator that registers with gin under a public module name."""

  def register(x: Any) -> Any:
    x.__module__ = module  # A config that gin saves imports this module.
    with gin.unlock_config():  # We may be imported after `gin.finalize`.
      return gin.configurable(x)

  return register
