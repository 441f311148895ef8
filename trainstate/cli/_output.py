"""Text, tables and progress bars that also read well through a pipe."""

from collections.abc import Callable, Iterable, Iterator, Sequence
import contextlib
import importlib.metadata
import json
import math
import re
import sys
from typing import Any, Self

from rich import console
from rich import progress
from rich import table
from rich import text

_UNPRINTABLE = re.compile('[\0-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]')


def _plain(value: Any) -> str:
  """Converts a value to text, with its control characters escaped.

  Names come from files, and must not reach the terminal as commands.
  """
  return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def version(package: str) -> str:
  """Returns the version of a package, or 'not installed'."""
  try:
    return importlib.metadata.version(package)
  except importlib.metadata.PackageNotFoundError:
    return 'not installed'


def say(line: str = '', file: Any = None) -> None:
  """Prints a line at once, with its control characters escaped."""
  print(_plain(line), file=file or sys.stdout, flush=True)


def say_json(document: Any) -> None:
  """Prints a document as JSON, with `null` for NaN and infinities."""

  def strict(x: Any) -> Any:
    if isinstance(x, dict):
      return {key: strict(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
      return [strict(value) for value in x]
    return None if isinstance(x, float) and not math.isfinite(x) else x

  say(json.dumps(strict(document), indent=2))


def say_table(
  header: Sequence[str],
  rows: Iterable[Sequence[Any]],
  right: Iterable[int] = (),
) -> None:
  """Prints a table, and right-aligns the columns whose index is in `right`."""
  grid = table.Table(*header, box=None, pad_edge=False)
  for column in right:
    grid.columns[column].justify = 'right'
  for row in rows:
    grid.add_row(*[text.Text(_plain(cell)) for cell in row])
  screen = console.Console(width=10_000, color_system=None)
  with screen.capture() as capture:
    screen.print(grid)
  say('\n'.join(line.rstrip() for line in capture.get().splitlines()))


@contextlib.contextmanager
def bar(
  label: str, total: int, *, enabled: bool = True
) -> Iterator[Callable[[int], None]]:
  """Shows a progress bar on a terminal, and yields a function to advance it."""
  with progress.Progress(
    console=console.Console(stderr=True),
    transient=True,
    redirect_stdout=sys.stdout.isatty(),
    disable=not (enabled and sys.stderr.isatty()),
  ) as display:
    task = display.add_task(label, total=total)
    yield lambda amount: display.advance(task, amount)


class ByteBar:
  """A progress bar for bytes, to pass as a checkpoint function's `progress`.

  Attributes:
    total: The bytes in all, as last reported.
  """

  def __init__(self, label: str):
    self.total = 0
    self._display = progress.Progress(
      progress.TextColumn(label),
      progress.BarColumn(),
      progress.DownloadColumn(binary_units=True),
      progress.TransferSpeedColumn(),
      progress.TimeRemainingColumn(),
      console=console.Console(stderr=True),
      transient=True,
      redirect_stdout=False,
      disable=not sys.stderr.isatty(),
    )
    self._task = self._display.add_task(label, total=None)

  def __call__(self, done: int, total: int) -> None:
    self.total = total
    self._display.update(self._task, completed=done, total=total)

  def __enter__(self) -> Self:
    self._display.start()
    return self

  def __exit__(self, *exc_info: object) -> None:
    if not self._display.disable:
      self._display.stop()
