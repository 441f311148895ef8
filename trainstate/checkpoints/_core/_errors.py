"""`CheckpointError` and its subclasses, and helpers that raise them."""

from collections.abc import Iterator, Mapping
import contextlib
from typing import Any


class CheckpointError(ValueError):
  """A checkpoint could not be written, found, read or fitted to its target.

  Attributes:
    report: If a checkpoint did not fit, the `Report` of the comparison.
    problem: If the error has `advice`, its message without that.
    advice: The sentences that end its message, by the argument or the method
      that each is about. A program with options of its own can word its own.
  """

  report: Any = None
  problem: str = ''
  advice: Mapping[str, str] = {}


class DamagedError(CheckpointError):
  """Stored data is wrong or missing, so an older step may be used instead.

  A failure of the storage never raises this, since the data may be intact.
  """


class ChangedError(CheckpointError):
  """A checkpoint was pruned or replaced while it was being read."""


class NothingThereError(CheckpointError):
  """The path holds no weights of any kind, so a run may start there."""


def with_advice(
  error: CheckpointError, advice: Mapping[str, str]
) -> CheckpointError:
  """Sets the advice that ends an error's message, and returns the error."""
  error.problem, error.advice = error.problem or str(error), advice
  separator = '\n' if '\n' in error.problem else ' '
  sentences = dict.fromkeys(filter(None, advice.values()))
  error.args = (separator.join([error.problem, *sentences]),)
  return error


#: What code raises when it meets data of a form that it does not expect.
MALFORMED = (
  ArithmeticError,
  AttributeError,
  LookupError,
  RecursionError,
  TypeError,
  ValueError,
)


def reason(error: BaseException) -> str:
  """Returns an error's text, without the debugging details of TensorStore."""
  text = str(error).split(' [source locations=')[0].split(' [tensorstore_')[0]
  if isinstance(error, ValueError | OSError) and text:
    return text
  return f'{type(error).__name__}: {text}'.removesuffix(': ')


@contextlib.contextmanager
def translated(action: str, subject: object) -> Iterator[None]:
  """Turns whatever a library or the system raises into a `CheckpointError`."""
  try:
    yield
  except (CheckpointError, Warning):
    raise
  except Exception as error:
    message = f'Cannot {action} {subject}: {reason(error)}'
    raise CheckpointError(message) from error


@contextlib.contextmanager
def parsing(file: object) -> Iterator[None]:
  """Turns errors from parsing a malformed file into a `DamagedError`."""
  try:
    yield
  except CheckpointError:
    raise
  except MALFORMED as error:
    raise DamagedError(
      f'{file} is damaged ({reason(error)}). Use another step, or copy the '
      'checkpoint again.'
    ) from error
