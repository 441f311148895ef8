"""Replaces the advice in errors, so that it names T5X's arguments.

The core's advice names arguments such as `allow_missing`, which a user of T5X's
classes does not pass. The tables have the keys of `CheckpointError.advice`.
"""

from collections.abc import Iterator, Mapping
import contextlib
import functools

from trainstate.checkpoints._core import _errors

_CHECKPOINTER = {
  'allow_missing': 'To fill what the checkpoint lacks, pass a '
  '`fallback_state`, such as the state dict of a new state.',
  'assignment_map': 'To load a leaf from another path, give that as its source '
  'in `assignment_map`.',
  'iterator': 'Restore without `dataset_iterator`, and set it from the step.',
  'iterator names': 'Pass `dataset_iterator` as it was passed for the save.',
  'params_only': 'To start a new optimizer, pass params_only=True and a '
  '`fallback_state`.',
  'restore_or_init': 'Pass a `fallback_state` that has them.',
  'rewind': 'To go back, first delete this step and later ones with '
  '`checkpoint_utils.remove_checkpoint_dir`; or use another folder.',
}

_FALLBACK = 'set fallback_to_scratch=True in the `RestoreCheckpointConfig`'
_CONFIG = {
  'allow_missing': f'To initialise what the checkpoint lacks, {_FALLBACK}, '
  'with an `assignment_map`, which may be ().',
  'allow_unused': 'To ignore the extra stored leaves, set strict=False in the '
  '`RestoreCheckpointConfig`.',
  'cast': 'To cast between float types, set `dtype` in the '
  '`RestoreCheckpointConfig`.',
  'iterator': 'Restore with restore_dataset=False, and set the iterator from '
  'the step.',
  'iterator names': 'Pass `ds_iter` as it was passed for the save.',
  'params_only': "To start a new optimizer, add ('state/.*', None) to "
  f'`assignment_map`, and {_FALLBACK}.',
  'restore_or_init': f'To initialise them, {_FALLBACK}.',
  'transforms': 'To initialise an array instead, map it to None in '
  f'`assignment_map`, and {_FALLBACK}. To cut or grow it, use '
  '`state_transformation_fns`.',
  'weight_map': 'To transpose an array, use `state_transformation_fns`.',
}


@contextlib.contextmanager
def _replacing_advice(wording: Mapping[str, str]) -> Iterator[None]:
  """Replaces the advice of errors in the block with that from `wording`."""
  try:
    yield
  except _errors.CheckpointError as error:
    if own := {key: wording[key] for key in error.advice if key in wording}:
      _errors.with_advice(error, {**error.advice, **own})
      if error.report is not None:
        error.report.advice.update(own)
    raise


#: Makes errors name the arguments of a checkpointer.
for_checkpointer = functools.partial(_replacing_advice, _CHECKPOINTER)
#: Makes errors name the fields of a `RestoreCheckpointConfig`.
for_config = functools.partial(_replacing_advice, _CONFIG)
