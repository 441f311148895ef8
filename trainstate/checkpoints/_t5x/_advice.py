"""Words an error's advice in the arguments that T5X's API has."""

from collections.abc import Iterator, Mapping
import contextlib
import contextvars
from typing import NamedTuple

from trainstate.checkpoints._core import _errors


class _Wording(NamedTuple):
  """Advice for one API.

  Attributes:
    differences: For a checkpoint that does not fit, the sentence that replaces
      the advice on each argument of `checkpoints.restore`.
    phrases: For other errors, what replaces each phrase of their text.
  """

  differences: Mapping[str, str]
  phrases: Mapping[str, str]


_ABSTRACT = (
  'Use `restore_or_init`, which makes just those, or pass a real target.'
)
_FALLBACK = 'set fallback_to_scratch=True'

_CHECKPOINTER = _Wording(
  {
    'allow_missing': 'To fill what the checkpoint lacks, pass a '
    '`fallback_state`, such as the state dict of a new state.',
    'params_only': 'To start a new optimizer, pass params_only=True and a '
    '`fallback_state`.',
  },
  {
    _ABSTRACT: 'Pass a `fallback_state` that has them.',
    'let `allow_missing` match': 'let `fallback_state` have',
    '`iterator`': '`dataset_iterator`',
    'call `manager.rewind(step)`, which deletes the steps after that one': (
      'delete the steps in the way with '
      '`checkpoint_utils.remove_checkpoint_dir`'
    ),
    'The call is `manager.save(int(state.step), state)`.': (
      'Set it with `state.replace_step`.'
    ),
  },
)
_CONFIG = _Wording(
  {
    'allow_missing': f'To initialise what the checkpoint lacks, {_FALLBACK} in '
    'the `RestoreCheckpointConfig`, with an `assignment_map`, which may be ().',
    'allow_unused': 'To leave the stored ones unread, set strict=False in the '
    '`RestoreCheckpointConfig`.',
    'assignment_map': 'To load a leaf from another path, give that as its '
    'source in `assignment_map`.',
    'cast': 'To convert among floats, set `dtype` in the '
    '`RestoreCheckpointConfig`.',
    'params_only': "To start a new optimizer, add ('state/.*', None) to "
    f'`assignment_map`, and {_FALLBACK}.',
    'transforms': 'To start an array afresh, map it to None in '
    f'`assignment_map`, and {_FALLBACK}. To cut or grow it, use '
    '`state_transformation_fns`.',
    'weight_map': 'To transpose an array, use `state_transformation_fns`.',
  },
  {
    _ABSTRACT: f'To initialise them, {_FALLBACK} in the '
    '`RestoreCheckpointConfig`.',
    'without `iterator`': 'with restore_dataset=False',
    '`iterator`': '`ds_iter`',
  },
)

# A config reaches the restore through `restore` methods that users override, so
# it cannot be an argument.
_current = contextvars.ContextVar[_Wording | None]('wording', default=None)


def on_differences() -> Mapping[str, str]:
  """The `advice` for a `Restorer`, for the API that the user has called."""
  return (_current.get() or _CHECKPOINTER).differences


def for_checkpointer() -> contextlib.AbstractContextManager[None]:
  """Advises the caller of a checkpointer, unless a config is in use."""
  return _worded(_current.get() or _CHECKPOINTER)


def for_config() -> contextlib.AbstractContextManager[None]:
  """Advises the writer of a `RestoreCheckpointConfig`."""
  return _worded(_CONFIG)


@contextlib.contextmanager
def _worded(wording: _Wording) -> Iterator[None]:
  token = _current.set(wording)
  try:
    yield
  except _errors.CheckpointError as error:
    text = str(error)
    for ours, theirs in wording.phrases.items():
      text = text.replace(ours, theirs)
    error.args = (text,)
    raise
  finally:
    _current.reset(token)
