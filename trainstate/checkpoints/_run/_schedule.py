"""Says when a save is due, with the same answer on every host."""

import atexit
from collections.abc import Callable
import itertools
import json
import math
import os
import signal
import threading
import time
from typing import Any, NamedTuple
import weakref

import jax

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._run import _signals
from trainstate.checkpoints._storage import _hosts

# `jax.distributed` catches SIGTERM from the job's start, and notes it here.
_NOTICE = 'RECEIVED_PREEMPTION_NOTICE'
_notice_seen = False
_meetings = itertools.count()
_started: weakref.WeakSet['Schedule'] = weakref.WeakSet()


class Wish(NamedTuple):
  """Why a host wants a save.

  Attributes:
    preempted: It has had a signal.
    overdue: If its clock says so, the number of saves that it has seen.
  """

  preempted: bool = False
  overdue: int | None = None


class Schedule:
  """A manager's `every_steps`, `every_seconds` and `signals`.

  Attributes:
    preempted: Whether the hosts have agreed to stop.
  """

  def __init__(
    self, every_steps: int | None, every_seconds: float | None, signals: Any
  ):
    if every_seconds is not None and not (
      isinstance(every_seconds, int | float) and every_seconds > 0
    ):
      raise _errors.CheckpointError(
        f'`every_seconds` is {every_seconds!r}. Give a number above 0, or None.'
      )
    self._every_steps = every_steps
    self._every_seconds = every_seconds or math.inf
    self._numbers = _signals.with_defaults(signals)
    self._catcher: _signals.Catcher | None = None
    self._ask: Callable[[], Wish | None] | None = None
    self._meeting: _Meeting | None = None
    self._last_step: int | None = None
    self._saves, self._last_save = 0, time.monotonic()
    self._ticked: int | None = None
    self._overdue = self._stopping = self.preempted = False
    if every_steps or every_seconds or signals:
      self._catcher = _signals.Catcher(self._numbers)

  def tick(self, step: int) -> None:
    """Takes in signals and the time. All hosts call this equally often."""
    if self._ask is None:
      self._start()
    assert self._ask is not None
    if wish := self._ask():
      self._overdue |= wish.overdue == self._saves
      for schedule in list(_started) if wish.preempted else ():
        schedule._stopping = True
    # A loop with several managers has to save all of them at one step. If
    # another has been asked at this step already, that is the next one.
    if self._stopping and (
      self._ticked == step or all(x._ticked != step for x in list(_started))
    ):
      for schedule in list(_started):
        schedule.preempted = schedule._stopping
    self._ticked = step

  def _start(self) -> None:
    self._catcher = self._catcher or _signals.Catcher(self._numbers)
    self._ask = self._wish
    _started.add(self)
    if jax.process_count() > 1:
      self._meeting = _Meeting(self._wish)
      self._ask = self._meeting.arrive

  def _wish(self) -> Wish | None:
    catcher, saves = self._catcher, self._saves
    signalled = catcher is not None and catcher.signalled and not self._stopping
    late = time.monotonic() - self._last_save >= self._every_seconds
    # The first host's clock is the one that counts.
    late = late and not self._overdue and jax.process_index() == 0
    return (
      Wish(signalled, saves if late else None) if signalled or late else None
    )

  def is_due(self, step: int) -> bool:
    """Whether it is time, or `step` has reached or passed another multiple."""
    last, self._last_step, every = self._last_step, step, self._every_steps
    if last is None or last > step:
      last = step - 1
    return self._overdue or (
      every is not None and step // every > last // every
    )

  def resumed(self, step: int | None) -> None:
    self._last_step = step

  def saved(self) -> None:
    self._last_save, self._overdue = time.monotonic(), False
    self._saves += 1

  def close(self) -> list[int]:
    """Stops watching, and returns the signals that no save has answered."""
    if self._meeting is not None:
      self._meeting.close()
    catcher = self._catcher
    self._catcher = self._ask = self._meeting = self._last_step = None
    self._ticked, self._stopping, self.preempted = None, False, False
    _started.discard(self)
    return catcher.close() if catcher else []


class _Meeting:
  """Picks a call of the training loop that no host has passed yet.

  A thread on each host watches for a wish, its own or another's. Then all post
  how many calls they have seen, and hold their loops until they know the
  highest count. The call after that one gets the wish. The calls themselves
  never use the network.
  """

  def __init__(self, wish: Callable[[], Wish | None]):
    self._wish, self._client = wish, _hosts.client()
    self._name = f'trainstate/meeting/{next(_meetings)}'
    self._size, self._index = jax.process_count(), jax.process_index()
    # The coordinator gets about the same number of requests from any job.
    self._pause = max(0.05, self._size / 1000)
    self._lock, self._closed = threading.Lock(), threading.Event()
    self._calls, self._process = 0, os.getpid()
    self._agreed: tuple[int, Wish] | None = None
    self._thread = _threads.Future(self._watch)
    atexit.register(self.close)

  def arrive(self) -> Wish | None:
    with self._lock:
      if self._thread.error is not None:
        raise _errors.CheckpointError(
          f'Lost touch with the other processes: {self._thread.error}'
        )
      self._calls += 1
      if self._agreed is None or self._agreed[0] != self._calls:
        return None
      wish, self._agreed = self._agreed[1], None
      return wish

  def close(self) -> None:
    atexit.unregister(self.close)
    if os.getpid() == self._process:  # A forked child does not have the thread.
      self._closed.set()
      self._thread.join()

  def _watch(self) -> None:
    for number in itertools.count():
      key = f'{self._name}/{number}'
      while not self._closed.wait(self._pause) and not self._is_called(key):
        pass
      with self._lock:
        # A host that has left the loop answers too, or the others would wait.
        reply = json.dumps([self._calls, *(self._wish() or Wish())])
        self._client.key_value_set(f'{key}/from/{self._index}', reply)
        while (
          len(replies := self._client.key_value_dir_get(f'{key}/from'))
          < self._size
        ):
          if self._closed.wait(self._pause / 5):
            return
        calls, preempted, overdue = zip(*[json.loads(x) for _, x in replies])
        saves = next((x for x in overdue if x is not None), None)
        self._agreed = max(calls) + 1, Wish(any(preempted), saves)
      if number and self._index == 0:
        self._client.key_value_delete(f'{self._name}/{number - 1}')
      while self._agreed is not None:
        if self._closed.wait(self._pause):
          if self._agreed is not None:
            return
          break

  def _is_called(self, key: str) -> bool:
    global _notice_seen
    if self._index == 0 and not _notice_seen and self._has(_NOTICE):
      _notice_seen = True
      _signals.note(signal.SIGTERM)
    if self._wish() is None:
      return self._has(f'{key}/called')
    self._client.key_value_set(f'{key}/called', 'yes', allow_overwrite=True)
    return True

  def _has(self, key: str) -> bool:
    try:
      self._client.key_value_try_get(key)
    except jax.errors.JaxRuntimeError as error:
      if 'NOT_FOUND' not in str(error):
        raise
      return False
    return True
