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


class SaveRequest(NamedTuple):
  """The reasons for which a host asks all hosts to save.

  Attributes:
    preempted: Whether it has received a signal to stop.
    overdue: If a timed save is due, the number of saves so far, by which a
      request is known to be outdated once another save has happened.
  """

  preempted: bool = False
  overdue: int | None = None


class Schedule:
  """Decides when to save, from `every_steps`, `every_seconds` and `signals`.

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
    self._ask: Callable[[], SaveRequest | None] | None = None
    self._meeting: _Meeting | None = None
    self._last_step: int | None = None
    self._saves, self._last_save = 0, time.monotonic()
    self._ticked: int | None = None
    self._overdue = self._stopping = self.preempted = False
    if every_steps or every_seconds or signals:
      self._catcher = _signals.Catcher(self._numbers)

  def tick(self, step: int) -> None:
    """Records any pending signal, and checks whether a timed save is due.

    All hosts have to call this equally often.
    """
    if self._ask is None:
      self._start()
    assert self._ask is not None
    if request := self._ask():
      self._overdue |= request.overdue == self._saves
      if request.preempted:
        for schedule in list(_started):
          schedule._stopping = True
    # A loop with several managers has to save all of them at one step. If
    # another manager has passed this step already, all save at the next one.
    if self._stopping and (
      self._ticked == step or all(x._ticked != step for x in list(_started))
    ):
      for schedule in list(_started):
        schedule.preempted = schedule._stopping
    self._ticked = step

  def _start(self) -> None:
    """Starts to catch signals, and to listen for other hosts' requests."""
    self._catcher = self._catcher or _signals.Catcher(self._numbers)
    self._ask = self._own_request
    _started.add(self)
    if jax.process_count() > 1:
      self._meeting = _Meeting(self._own_request)
      self._ask = self._meeting.arrive

  def _own_request(self) -> SaveRequest | None:
    """Returns this host's request for a save, or `None` if it needs none."""
    catcher, saves = self._catcher, self._saves
    signalled = catcher is not None and catcher.signalled and not self._stopping
    late = time.monotonic() - self._last_save >= self._every_seconds
    # The first host's clock is the one that counts.
    late = late and not self._overdue and jax.process_index() == 0
    return (
      SaveRequest(signalled, saves if late else None)
      if signalled or late
      else None
    )

  def is_due(self, step: int) -> bool:
    """Returns whether a save is due, by the time or by `every_steps`.

    By steps it is due once `step` reaches or passes the next multiple.
    """
    last, self._last_step, every = self._last_step, step, self._every_steps
    if last is None or last > step:
      last = step - 1
    return self._overdue or (
      every is not None and step // every > last // every
    )

  def resumed(self, step: int | None) -> None:
    """Records the restored step, from which `every_steps` goes on counting."""
    self._last_step = step

  def saved(self) -> None:
    """Records a save, which restarts the timer of `every_seconds`."""
    self._last_save, self._overdue = time.monotonic(), False
    self._saves += 1

  def close(self) -> list[int]:
    """Stops catching signals, and returns those that led to no save."""
    if self._meeting is not None:
      self._meeting.close()
    catcher = self._catcher
    self._catcher = self._ask = self._meeting = self._last_step = None
    self._ticked, self._stopping, self.preempted = None, False, False
    _started.discard(self)
    return catcher.close() if catcher else []


class _Meeting:
  """Lets all hosts agree on a future step at which to act on a `SaveRequest`.

  A thread on each host watches for a request, its own or another host's. Then
  all post how often their loops have called `arrive`, and block those loops
  until they know the highest count. The call after that one returns the
  request. `arrive` itself never uses the network.
  """

  def __init__(self, own_request: Callable[[], SaveRequest | None]):
    self._own_request, self._client = own_request, _hosts.client()
    self._name = f'trainstate/meeting/{next(_meetings)}'
    self._size, self._index = jax.process_count(), jax.process_index()
    # The coordinator gets about the same number of requests from any job.
    self._pause = max(0.05, self._size / 1000)
    self._lock, self._closed = threading.Lock(), threading.Event()
    self._calls, self._process = 0, os.getpid()
    self._agreed: tuple[int, SaveRequest] | None = None
    self._thread = _threads.Future(self._watch)
    atexit.register(self.close)

  def arrive(self) -> SaveRequest | None:
    """Counts a step of the loop, and returns any request agreed on for it."""
    with self._lock:
      if self._thread.error is not None:
        raise _errors.CheckpointError(
          f'Lost touch with the other processes: {self._thread.error}'
        )
      self._calls += 1
      if self._agreed is None or self._agreed[0] != self._calls:
        return None
      request, self._agreed = self._agreed[1], None
      return request

  def close(self) -> None:
    """Stops the thread that listens to the other hosts."""
    atexit.unregister(self.close)
    if os.getpid() == self._process:  # A forked child does not have the thread.
      self._closed.set()
      self._thread.join()

  def _watch(self) -> None:
    """Waits for any host's request, agrees on a step for it, and repeats."""
    for number in itertools.count():
      key = f'{self._name}/{number}'
      while not self._closed.wait(self._pause) and not self._is_requested(key):
        pass
      with self._lock:
        # A host that has left the loop answers too, or the others would wait.
        reply = json.dumps(
          [self._calls, *(self._own_request() or SaveRequest())]
        )
        self._client.key_value_set(f'{key}/from/{self._index}', reply)
        while (
          len(replies := self._client.key_value_dir_get(f'{key}/from'))
          < self._size
        ):
          if self._closed.wait(self._pause / 5):
            return
        calls, preempted, overdue = zip(*[json.loads(x) for _, x in replies])
        saves = next((x for x in overdue if x is not None), None)
        self._agreed = max(calls) + 1, SaveRequest(any(preempted), saves)
      if number and self._index == 0:
        self._client.key_value_delete(f'{self._name}/{number - 1}')
      while self._agreed is not None:
        if self._closed.wait(self._pause):
          if self._agreed is not None:
            return
          break

  def _is_requested(self, key: str) -> bool:
    """Returns whether any host wants a save, and announces our own request."""
    global _notice_seen
    if self._index == 0 and not _notice_seen and self._has(_NOTICE):
      _notice_seen = True
      _signals.note(signal.SIGTERM)
    if self._own_request() is None:
      return self._has(f'{key}/called')
    self._client.key_value_set(f'{key}/called', 'yes', allow_overwrite=True)
    return True

  def _has(self, key: str) -> bool:
    """Returns whether the hosts' key-value store has a key, without waiting."""
    try:
      self._client.key_value_try_get(key)
    except jax.errors.JaxRuntimeError as error:
      if 'NOT_FOUND' not in str(error):
        raise
      return False
    return True
