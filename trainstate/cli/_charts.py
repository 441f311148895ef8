"""Charts in ASCII, which read the same on a terminal and in a file."""

from collections.abc import Mapping, Sequence
import math

from trainstate._state import _summary

_CURVE_WIDTH, _CURVE_HEIGHT = 60, 7
_BAR_WIDTH = 44
_FILLS = '#=+.'


def curve(name: str, values: Mapping[int, float]) -> list[str]:
  """Plots a metric over two or more steps, and returns the lines of text."""
  points = {step: x for step, x in values.items() if math.isfinite(x)}
  others = [step for step in values if step not in points]
  note = f'not finite at {len(others)} of {len(values)} steps (!)'
  if not points:
    return [f'{name}: {note.removesuffix(" (!)")}']
  low, high = (pick(points, key=points.__getitem__) for pick in (min, max))
  first, last = min(values), max(values)
  height = _CURVE_HEIGHT if points[high] > points[low] else 1
  grid = [[' '] * _CURVE_WIDTH for _ in range(height)]
  for step, value in values.items():
    column = _scaled(step, first, last, _CURVE_WIDTH)
    if step in points:
      grid[_scaled(value, points[low], points[high], height)][column] = '*'
    else:
      grid[-1][column] = '!'
  labels = {0: f'{points[low]:.4g}', height - 1: f'{points[high]:.4g}'}
  margin = max(map(len, labels.values()))
  facts = [
    f'lowest {points[low]:.6g} at step {low}',
    f'highest {points[high]:.6g} at step {high}',
  ]
  if others:
    facts.append(note)
  return [
    f'{name}: {", ".join(facts)}',
    *[
      f'{labels.get(row, ""):>{margin}} |{"".join(grid[row])}'.rstrip()
      for row in reversed(range(height))
    ],
    f'{"":{margin}} +{"-" * _CURVE_WIDTH}',
    f'{"":{margin}}  {first:<{_CURVE_WIDTH // 2}}{last:>{_CURVE_WIDTH // 2}}',
  ]


def _scaled(value: float, low: float, high: float, count: int) -> int:
  """Maps a value from `low` to `high` to the nearest index below `count`."""
  span = high / 2 - low / 2  # Halved, so that no difference overflows.
  return round((value / 2 - low / 2) / span * (count - 1)) if span else 0


def bars(
  rows: Sequence[tuple[str, Sequence[int]]],
  parts: Sequence[str],
  limit: float | None,
) -> list[str]:
  """Draws stacked bars of sizes in bytes, and returns the lines of text.

  Args:
    rows: For each bar, its label and the bytes of each part.
    parts: The names of up to four parts.
    limit: Where the mark goes. Bars are cut off at twice as much.
  """
  largest = max(sum(sizes) for _, sizes in rows)
  if limit is not None and math.isinf(limit):
    limit = None
  full = largest if limit is None else min(max(largest, limit), 2 * limit)
  cell = (full or 1) / _BAR_WIDTH
  margin = max(len(label) for label, _ in rows)
  lines = []
  for label, sizes in rows:
    total, bar = sum(sizes), ''
    for fill, size in zip(_FILLS, sizes):
      bar += fill * round(min(size / cell, _BAR_WIDTH))
    bar = bar[:_BAR_WIDTH]
    if total and not bar:
      bar = _FILLS[0]
    if limit is not None:
      mark = round(limit / cell)
      # Whatever the rounding, a bar passes the mark only if it does not fit.
      beyond = (bar[mark:] or bar[-1]) if total > limit else ''
      inside = bar[:mark].ljust(mark, bar[-1] if beyond else ' ')
      bar = f'{inside}|{beyond}' + ('>' if total > full else '')
    shown = _summary.format_bytes(total)
    lines.append(f'{label:{margin}}  {bar:{_BAR_WIDTH + 2}} {shown:>10}')
  legend = [f'{fill} {part}' for fill, part in zip(_FILLS, parts)]
  if limit is not None:
    legend.append(f'| {limit / 2**30:g} GiB')
  return [*lines, f'{"":{margin}}  {"   ".join(legend)}']
