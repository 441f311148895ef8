"""Times competing implementations in alternation, and reports their ratios."""

from collections.abc import Callable, Mapping, Sequence
import gc
import statistics
import time
from typing import Any

Times = Sequence[float]


def seconds(work: Callable[[], object], collect: bool = True) -> float:
  if collect:
    gc.collect()
  start = time.perf_counter()
  work()
  return time.perf_counter() - start


def allocated_bytes(memory: Any) -> int:
  """Returns the size of all buffers in a compiled `memory_analysis()`."""
  return (
    memory.argument_size_in_bytes
    + memory.output_size_in_bytes
    - memory.alias_size_in_bytes
    + memory.temp_size_in_bytes
  )


def in_turn(
  rivals: Mapping[str, Callable[[], float]], rounds: int
) -> dict[str, list[float]]:
  """Runs the timers alternately, and returns their times after a warm-up."""
  names = list(rivals)
  times: dict[str, list[float]] = {name: [] for name in names}
  for i in range(rounds + 1):
    for name in names[:: 1 if i % 2 else -1]:
      times[name].append(rivals[name]())
  return {name: each[1:] for name, each in times.items()}


def report(label: str, top: Times, bottom: Times, target: str = '') -> None:
  """Prints the median of the rounds' ratios, their quartiles, and the times."""
  ratios = [a / b for a, b in zip(top, bottom)]
  low, middle, high = statistics.quantiles(ratios, n=4, method='inclusive')
  both = ' / '.join(f'{statistics.median(x) * 1e3:.4g}' for x in (top, bottom))
  aim = target and f'  target {target}'
  figures = f'{middle:5.2f} ({low:.2f} to {high:.2f})  {both} ms{aim}'
  print(f'{label:<52} {figures}', flush=True)
