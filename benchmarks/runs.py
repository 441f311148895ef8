"""Times calls of `maybe_save` that do not save."""

import statistics
import tempfile
import time

from tests import hosts
from trainstate import checkpoints

CALLS = 200_000


def microseconds(index: int, folder: str) -> list[float]:
  """Returns the median, mean and 99.9th percentile of the time of a call."""
  times = []
  with checkpoints.CheckpointManager(
    folder, every_steps=10**9, every_seconds=3600
  ) as manager:
    for step in range(1, CALLS):
      began = time.perf_counter()
      saved = manager.maybe_save(step, {}, metadata={})
      times.append((time.perf_counter() - began) * 1e6)
      assert not saved
  rare = statistics.quantiles(times, n=1000)[-1]
  return [statistics.median(times), statistics.mean(times), rare]


def main() -> None:
  with tempfile.TemporaryDirectory() as folder:
    results = {'one host': microseconds(0, folder)}
    with hosts.Job(2) as job:
      results['the slower of two real processes'] = max(
        job.call(microseconds, folder)
      )
  for name, (median, mean, rare) in results.items():
    print(
      f'{name}: median {median:.1f} us, mean {mean:.1f}, 99.9% under {rare:.0f}'
    )


if __name__ == '__main__':
  main()
