"""Runs work on threads, also while the interpreter shuts down.

`concurrent.futures` takes no work once the main thread has ended, and a save
may well be running then.
"""

import collections
from collections.abc import Callable, Generator, Iterable
import functools
import threading
from typing import Generic, TypeVar

T = TypeVar('T')
U = TypeVar('U')


class Future(Generic[T]):
  """Runs `work` at once on a new thread, and holds its result or its error."""

  def __init__(self, work: Callable[[], T], *, daemon: bool = True):
    self._work: Callable[[], T] | None = work
    self._done = threading.Event()
    self.error: BaseException | None = None
    try:
      threading.Thread(
        target=self._run, name='trainstate', daemon=daemon
      ).start()
    except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread at exit.
      self._run()

  def _run(self) -> None:
    try:
      assert self._work is not None
      self._value = self._work()
    except BaseException as error:
      self.error = error
    finally:
      self._work = None  # It may hold a copy of the state.
      self._done.set()

  def join(self) -> None:
    # If Ctrl-C cut off a `Thread.join`, the thread would count as ended.
    self._done.wait()

  def result(self) -> T:
    self.join()
    if self.error is not None:
      raise self.error
    return self._value


def ahead(
  tasks: Iterable[tuple[int, Callable[[], T]]],
  *,
  workers: int,
  max_bytes: int = 0,
  min_bytes: int = 0,
) -> Generator[T, None, None]:
  """Yields the results of tasks in order, while the next ones are running.

  No task outlives the iteration, even if one of them fails.

  Args:
    tasks: For each, the bytes that it holds until its result is taken, and the
      function to call.
    workers: How many may run at once.
    max_bytes: How much they may hold together. A larger one runs alone.
    min_bytes: Smaller tasks are not worth a thread, and run in the caller's.
  """
  pending: collections.deque[tuple[int, Future[T] | Callable[[], T]]]
  pending, held, running = collections.deque(), 0, 0

  def take() -> T:
    """Waits for the oldest pending task, and returns its result."""
    nonlocal held, running
    size, task = pending[0]
    result = task.result() if isinstance(task, Future) else task()
    pending.popleft()
    held, running = held - size, running - isinstance(task, Future)
    return result

  try:
    for size, work in tasks:
      while pending and (
        running >= workers
        or held + size > max_bytes
        or len(pending) >= 8 * workers  # Limit the queue of tiny tasks too.
      ):
        yield take()
      threaded = workers > 1 and size >= min_bytes
      pending.append((size, Future(work) if threaded else work))
      held, running = held + size, running + threaded
      del work
    while pending:
      yield take()
  finally:
    for _, task in pending:
      if isinstance(task, Future):
        task.join()


def map(
  function: Callable[[T], U], items: Iterable[T], workers: int
) -> list[U]:
  """Returns `function` of each item, running up to `workers` calls at once."""
  tasks = [(0, functools.partial(function, item)) for item in items]
  return list(ahead(tasks, workers=min(workers, len(tasks))))
