"""Fills a state from a state dict, for `restore_state`."""

from collections.abc import Mapping
from typing import Any, TypeVar

from flax import core
import jax

from trainstate._state import _base
from trainstate._tree import _serialization
from trainstate._tree import _state_dicts
from trainstate._tree import _trees
from trainstate._tree._types import PyTree

State = TypeVar('State', bound=_base.StateBase)


def training_state(state: State, state_dict: Mapping[str, Any]) -> State:
  """Returns a training state like `state`, with the values of a state dict."""
  side = ('flax_mutables', 'extras', 'fields')
  main = {k: v for k, v in state_dict.items() if k not in side}
  if jax.tree.leaves(state.flax_mutables):
    known = _trees.flatten_specs(state.state_dict()['flax_mutables'])
    given = _trees.flatten(state_dict.get('flax_mutables'))
    unknown = [n for n in given if _trees.find_prefix(known, n) is None]
    _state_dicts.check_keys('flax_mutables', (), ['/'.join(n) for n in unknown])
  if state._static_params and 'target' in main:
    target = main['target']
    state = state.replace_params(
      _state_dicts.from_state_dict(state.params, target, 'target')
    )
    main['target'] = _state_dicts.to_state_dict(state._optimizer.target)
  state = state.replace(_optimizer=state._optimizer.restore_state(main))
  return _side_parts(state, state_dict)


def inference_state(state: State, state_dict: Mapping[str, Any]) -> State:
  """Returns an inference state like `state`, with a state dict's values."""
  if 'target' not in state_dict or 'step' not in state_dict.get('state', {}):
    raise ValueError(
      'A state dict needs `target` and `state/step`; this one has '
      f'{sorted(state_dict)}.'
    )
  # A training state's dict fits too: what only training needs is ignored.
  side = {'flax_mutables': state_dict.get('flax_mutables')}
  for name, own in state._side_parts().items():
    if name not in side:
      given = state_dict.get(name, {})
      side[name] = {key: given[key] for key in own if key in given}
  return _side_parts(state, side).replace(
    step=state_dict['state']['step'],
    params=_adopt(state.params, state_dict['target'], 'target'),
  )


def _side_parts(state: State, state_dict: Mapping[str, Any]) -> State:
  """Restores the mutables, the extras and the fields of a subclass."""
  own = state._side_parts()

  def restore(name: str) -> Any:
    like, given = own.get(name, {}), state_dict.get(name, {})
    if like is _serialization.UNUSED:
      return like
    _state_dicts.check_keys(name, like, given)
    return {
      key: _state_dicts.from_state_dict(
        value, given[key], f'{name}/{key}', adopt=not jax.tree.leaves(value)
      )
      for key, value in like.items()
    }

  mutables = state_dict.get('flax_mutables') or _base.EMPTY_DICT
  return state.replace(
    flax_mutables=_adopt(state.flax_mutables, mutables, 'flax_mutables'),
    extras=restore('extras'),
    **restore('fields'),
  )


def _adopt(like: PyTree, given: PyTree, path: str) -> PyTree:
  """Returns `given`, in the containers of `like` where their keys agree."""
  tree = _state_dicts.from_state_dict(like, given, path, adopt=True)
  return core.freeze(tree) if isinstance(tree, dict) else tree
