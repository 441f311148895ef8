"""The one kind of error that checkpoint functions raise."""

from collections.abc import Iterator
import contextlib
from typing import Any


class CheckpointError(ValueError):
  """A checkpoint could not be written, found, read or fitted to its target.

  Attributes:
    report: If a checkpoint did not fit, the `Report` of the comparison.
  """

  report: Any = None


class DamagedError(CheckpointError):
  """The stored bytes are wrong or gone, so that an older step may stand in."""


class NothingThereError(CheckpointError):
  """The path holds no weights of any kind, so a run may start there."""


# TensorStore raises ValueError for everything, and starts it with a status.
_DAMAGE = (
  'DATA_LOSS',
  'FAILED_PRECONDITION',
  'INVALID_ARGUMENT',
  'NOT_FOUND',
  'OUT_OF_RANGE',
)


def _reason(error: Exception) -> str:
  text = str(error).split(' [source locations=')[0].split(' [tensorstore_')[0]
  plain = isinstance(error, ValueError | OSError) and text
  return text if plain else f'{type(error).__name__}: {text}'


@contextlib.contextmanager
def translated(action: str, subject: Any) -> Iterator[None]:
  """Turns whatever a library or the system raises into a `CheckpointError`."""
  try:
    yield
  except (CheckpointError, Warning):
    raise
  except Exception as error:
    reason = _reason(error)
    gone = isinstance(error, FileNotFoundError) or reason.startswith(_DAMAGE)
    kind = DamagedError if gone and action == 'read' else CheckpointError
    raise kind(f'Cannot {action} {subject}: {reason}') from error


@contextlib.contextmanager
def parsing(file: Any) -> Iterator[None]:
  """Reports a file whose content is not as its format prescribes."""
  try:
    yield
  except CheckpointError:
    raise
  except (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
  ) as error:
    raise DamagedError(
      f'{file} is damaged ({_reason(error)}). Use another step, or copy the '
      'checkpoint again.'
    ) from error
