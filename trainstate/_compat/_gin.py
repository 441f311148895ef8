"""Registers T5X's names for gin files without dynamic registration."""

from collections.abc import Callable
from typing import Any, TypeVar

import gin

T = TypeVar('T')


def configurable(module: str) -> Callable[[T], T]:
  """`gin.configurable` under a public module's name, even if gin is locked."""

  def register(x: Any) -> Any:
    x.__module__ = module  # A config that gin saves imports this module.
    with gin.unlock_config():
      return gin.configurable(x)

  return register
