"""What gin files without dynamic registration need to know of T5X's names."""

from collections.abc import Callable
import functools
from typing import Any, TypeVar

import gin

from trainstate._compat import _left_out

T = TypeVar('T')


def configurable(module: str) -> Callable[[T], T]:
  """`gin.configurable` under a public module's name, at any time of import."""

  # Without this, a saved config would import a private module.
  nowhere = gin.config_parser.Location(None, 0, None, '')
  source = gin.config_parser.ImportStatement(module, True, None, nowhere)

  def register(x: Any) -> Any:
    with gin.unlock_config():
      return gin.config._make_configurable(
        x, module=module, import_source=(source, x.__name__)
      )

  return register


def _add_advice(name: str) -> None:
  """Extends the error that one of gin's functions raises for an unknown name.

  Registering stand-ins would need no private name, but they would clash with a
  trainer's own `DatasetConfig`, and defeat `skip_unknown`.
  """
  refuse = getattr(gin.config, name)

  @functools.wraps(refuse)
  def with_advice(subject: Any, *args: Any, **kwargs: Any) -> None:
    try:
      refuse(subject, *args, **kwargs)
    except ValueError as error:
      if advice := _left_out.advice(getattr(subject, 'selector', subject)):
        error.args = (f'{error} {advice}',)
      raise

  setattr(gin.config, name, with_advice)


_add_advice('_raise_unknown_configurable_error')
_add_advice('_raise_unknown_reference_error')
