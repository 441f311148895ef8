"""Lets all processes of a job succeed or fail together.

It talks through the key-value store of `jax.distributed`. Device collectives
would interleave with those of the training step, since saves run on a thread.
"""

from collections.abc import Callable
import itertools
import json
from typing import Any

import jax
from jax._src import distributed  # JAX has no public name for the client.

from trainstate.checkpoints._core import _errors

# Only a slow peer is waited for this long: a dead one ends the whole job.
_TIMEOUT_MS = 6 * 3600 * 1000
_groups = itertools.count()


class Group:
  """One operation on all processes, which each must begin in the same order."""

  def __init__(self, collective: bool = True):
    self.size = jax.process_count() if collective else 1
    self.index = jax.process_index() if collective else 0
    self._rounds = itertools.count()
    if self.size > 1:
      self._name = f'trainstate/{next(_groups)}'
      self._client: Any = distributed.global_state.client
      if self._client is None:
        raise _errors.CheckpointError(
          'Checkpoints on several hosts need `jax.distributed.initialize()`. '
          'Call it at the start of the program.'
        )

  def lead(self, work: Callable[[], Any]) -> Any:
    """Runs `work` on the first process, and gives all its result, as JSON."""
    return self.run(lambda: None, lambda _: work())

  def each(self, work: Callable[[], Any]) -> Any:
    """Runs `work` everywhere, and gives each process its own result."""
    results = []
    self.run(lambda: results.append(work()), lambda _: None)
    return results[0]

  def run(
    self, work: Callable[[], Any], finish: Callable[[list[Any]], Any]
  ) -> Any:
    """Runs `work` everywhere, then `finish` with all results on the first.

    Returns:
      What `finish` returned. An error on any process is raised on all.
    """
    if self.size == 1:
      return finish([work()])
    key = f'{self._name}/{next(self._rounds)}'
    self._post(f'{key}/from/{self.index}', work)
    if self.index == 0:

      def conclude() -> Any:
        # Hear from all before acting on an error: they may still be writing.
        replies = [self._wait(f'{key}/from/{i}') for i in range(self.size)]
        self._client.key_value_delete(f'{key}/from')
        return finish([_result(reply) for reply in replies])

      self._post(f'{key}/verdict', conclude)
    return _result(self._wait(f'{key}/verdict'))

  def _post(self, key: str, work: Callable[[], Any]) -> None:
    try:
      reply = {'result': work()}
    except Exception as error:
      text = str(error)
      if not text.startswith('On process'):
        text = f'On process {self.index}: {text}'
      reply = {'error': text, 'kind': type(error).__name__}
    self._client.key_value_set(key, json.dumps(reply))

  def _wait(self, key: str) -> dict[str, Any]:
    return json.loads(self._client.blocking_key_value_get(key, _TIMEOUT_MS))


def _result(reply: dict[str, Any]) -> Any:
  if 'error' in reply:
    kind = vars(_errors).get(reply['kind'], _errors.CheckpointError)
    raise kind(reply['error'])
  return reply['result']
