"""Lets all processes of a job succeed or fail together.

It talks through the key-value store of `jax.distributed`. Device collectives
would interleave with those of the training step, since saves run on a thread.
"""

from collections.abc import Callable
import contextlib
import itertools
import json
import os
import time
from typing import Any, Self, TypeVar

import jax
from jax._src import distributed  # JAX has no public name for the client.

from trainstate.checkpoints._core import _errors

T = TypeVar('T')
Message = dict[str, Any]

# This limits the wait for a slow process. A dead one ends the whole job sooner.
_TIMEOUT_SECONDS = 6 * 3600
# Python sees Ctrl-C only between two calls to the client.
_POLL_MS = 1000
# After these errors a reader may try another step. If hosts report both, the
# first one is raised.
_RECOVERABLE = ('ChangedError', 'DamagedError')
_operations = itertools.count()
_client_is_inherited = False


def _note_fork() -> None:
  """Records that this forked child cannot use `jax.distributed`'s client."""
  global _client_is_inherited
  _client_is_inherited = distributed.global_state.client is not None


os.register_at_fork(after_in_child=_note_fork)


def of_sharding(sharding: jax.sharding.Sharding) -> set[int]:
  """Returns the processes whose devices a sharding uses."""
  devices: set[Any] = sharding.device_set  # mypy cannot read JAX's `Device`.
  return {device.process_index for device in devices}


def client() -> Any:
  """Returns the client of the key-value store of `jax.distributed`."""
  if _client_is_inherited:  # Its threads are gone, so each call would hang.
    raise _errors.CheckpointError(
      'A forked process cannot take part in an operation of all hosts. Make '
      'this call in the process that called `jax.distributed.initialize()`.'
    )
  if distributed.global_state.client is None:
    raise _errors.CheckpointError(
      'Checkpoints on several hosts need `jax.distributed.initialize()`. Call '
      'it at the start of the program.'
    )
  return distributed.global_state.client


class Group:
  """An operation that all processes carry out together, in the same order.

  In each round, all report to the first process, which answers. Use it in a
  `with` block, so that an exception between two rounds reaches the others too.

  Attributes:
    operation: What this process is doing, in words that have to be the same on
      all of them.
    size: The number of processes.
    index: The number of this one.
  """

  def __init__(self, operation: str, *, joint: bool = True):
    self.operation = operation
    self.size = jax.process_count() if joint else 1
    self.index = jax.process_index() if joint else 0
    self._round = self._depth = 0
    self._ended: Message | None = None
    if self.size > 1:
      self._name = f'trainstate/{next(_operations)}'
      self._client = client()

  def lead(self, work: Callable[[], T]) -> T:
    """Runs `work` on the first process only, and returns its result on all.

    The result has to be JSON.
    """
    return self.run(lambda: None, lambda _: work())

  def each(self, work: Callable[[], T]) -> T:
    """Runs `work` on every process, and raises on all if it fails on any.

    Each process gets its own result.
    """
    results = []
    self.run(lambda: results.append(work()), lambda _: None)
    return results[0]

  def first_other(self, work: Callable[[], object]) -> int:
    """Runs `work` on every process, to find one that disagrees with the first.

    Returns the lowest index of a process with another result than process 0, or
    0 if all results are equal.
    """
    return self.run(
      work,
      lambda results: next(
        (i for i, x in enumerate(results) if x != results[0]), 0
      ),
    )

  def run(self, work: Callable[[], Any], finish: Callable[[list[Any]], T]) -> T:
    """Runs `work` everywhere, then `finish` with all results on the first.

    Returns:
      What `finish` returned. An error on any process is raised on all.
    """
    if self.size == 1:
      return finish([work()])
    return self._exchange(self.operation, work, finish)

  def __enter__(self) -> Self:
    self._depth += 1
    return self

  def __exit__(
    self, kind: object, error: BaseException | None, _: object
  ) -> None:
    self._depth -= 1
    if self.size == 1 or self._ended or (self._depth and error is None):
      return
    if error is None:
      self._exchange(
        f'the end of {self.operation}', lambda: None, lambda _: None
      )
    else:
      self.abandon(error)

  def _exchange(
    self, doing: str, work: Callable[[], Any], finish: Callable[[list[Any]], T]
  ) -> T:
    """Runs one round: all processes report, and the first sends the outcome.

    Each process posts the result of `work` or its error. The first passes the
    results to `finish`. All return what that returns, or raise the same error.
    """
    if self._ended:
      raise _errors.CheckpointError(self._ended['error'])
    key = f'{self._name}/{self._round}'
    try:
      report, own = self._attempt(work)
      self._post(f'{key}/from/{self.index}', {**report, 'doing': doing})
      if self.index == 0:
        # Hear from all before acting on an error: they may still be writing.
        reports = [self._wait(f'{key}/from/{i}') for i in range(self.size)]
        self._client.key_value_delete(f'{key}/from')
        self._client.key_value_delete(f'{self._name}/{self._round - 1}')
        verdict = _failure(reports)
        if verdict is None:
          results = [report['result'] for report in reports]
          verdict, own = self._attempt(lambda: finish(results))
        self._post(f'{key}/verdict', verdict)
      else:
        verdict = self._wait(f'{key}/verdict')
      self._round += 1
    except BaseException as error:
      self.abandon(error)
      raise
    if 'error' not in verdict:
      return verdict['result']
    if verdict.get('final'):
      self._ended = verdict
    failure = vars(_errors)[verdict['kind']](verdict['error'])
    if 'advice' in verdict:
      _errors.with_advice(failure, verdict['advice'])
    raise failure from own

  def _attempt(
    self, work: Callable[[], Any]
  ) -> tuple[Message, Exception | None]:
    """Calls `work`, and returns a message with its result or with its error.

    The exception itself is returned too, or `None` if there was none.
    """
    try:
      return {'result': work()}, None
    except Exception as error:
      ours = type(error).__name__ in (*_RECOVERABLE, 'NothingThereError')
      kind = type(error).__name__ if ours else 'CheckpointError'
      report: Message = {'error': self._describe(error), 'kind': kind}
      if isinstance(error, _errors.CheckpointError) and error.advice:
        problem = self._describe(_errors.CheckpointError(error.problem))
        report.update(error=problem, advice=error.advice)
      return report, error

  def _describe(self, error: BaseException) -> str:
    """Returns an error's text, beginning with the process where it happened."""
    text = _errors.reason(error)
    return (
      text
      if text.startswith('On process')
      else f'On process {self.index}: {text}'
    )

  def abandon(self, error: BaseException) -> None:
    """Tells the other processes that this one has failed, so that none waits.

    The error is posted in the first round that has no message from us yet.
    """
    if self.size == 1:
      return
    self._ended = {
      'error': self._describe(error),
      'kind': 'CheckpointError',
      'final': True,
    }
    mine = 'verdict' if self.index == 0 else f'from/{self.index}'
    for number in (self._round, self._round + 1):
      with contextlib.suppress(jax.errors.JaxRuntimeError):  # Already posted.
        self._post(f'{self._name}/{number}/{mine}', self._ended)

  def _post(self, key: str, message: Message) -> None:
    """Stores a message under a key, for the other processes to read."""
    self._client.key_value_set(key, json.dumps(message))

  def _wait(self, key: str) -> Message:
    """Waits for another process's message under `key`, and returns it."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
      try:
        return json.loads(self._client.blocking_key_value_get(key, _POLL_MS))
      except jax.errors.JaxRuntimeError as error:
        if 'DEADLINE_EXCEEDED' not in str(error) or time.monotonic() > deadline:
          raise


def _failure(reports: list[Message]) -> Message | None:
  """Picks the error that all processes raise from their reports, or `None`."""
  for report in reports:
    if report.get('final'):
      return report
  for index, report in enumerate(reports):
    if report['doing'] != reports[0]['doing']:
      return {
        'error': f'Process 0 is at {reports[0]["doing"]}, and process {index} '
        f'at {report["doing"]}. All have to make the same calls, in the same '
        'order, with the same step.',
        'kind': 'CheckpointError',
        'final': True,
      }
  errors = [report for report in reports if 'error' in report]
  kinds = [report.get('kind') for report in reports]
  if not errors or len(set(kinds)) == 1:
    return errors[0] if errors else None
  for report in errors:
    if report['kind'] not in _RECOVERABLE:
      # If only some hosts find no checkpoint, the run must not start afresh.
      return {**report, 'kind': 'CheckpointError'}
  return min(errors, key=lambda report: _RECOVERABLE.index(report['kind']))
