"""Muon, which finds a model's matrices by their axis names.

The update is that of `optax.contrib.muon`, whose Newton-Schulz iteration and
slots are used here. See https://kellerjordan.github.io/posts/muon.
"""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
import inspect
import math
import re
from typing import Any, Literal, TypeAlias

from absl import logging
import jax
import jax.numpy as jnp
import optax

from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _base
from trainstate.optimizers import _explicit
from trainstate.optimizers import _leaf_kinds
from trainstate.optimizers import _matrices
from trainstate.optimizers import _matrix_exchange
from trainstate.optimizers import _multi
from trainstate.optimizers import _optax
from trainstate.optimizers import _optax_factories
from trainstate.optimizers import _selection

#: A regex, a pattern or `None`, and perhaps the sizes of the pattern's axes.
MatrixRule: TypeAlias = (
  tuple[str | re.Pattern[str], str | None]
  | tuple[str | re.Pattern[str], str, Mapping[str, int]]
)
Views: TypeAlias = dict[_trees.Names, _matrices.View | None]

# Whether optax is new enough to have this argument, and its presets.
_PRECONDITIONS = (
  'preconditioning' in inspect.signature(optax.contrib.muon).parameters
)


def muon(
  learning_rate: optax.ScalarOrSchedule | None = None,
  ns_coeffs: Sequence[Any] | str = (3.4445, -4.775, 2.0315),
  ns_steps: int = 5,
  beta: float = 0.95,
  eps: float = 1e-8,
  weight_decay: float = 0.0,
  weight_decay_mask: PyTree | Callable[[PyTree], PyTree] = None,
  mu_dtype: jax.typing.DTypeLike | None = None,
  *,
  nesterov: bool = True,
  adaptive: bool = False,
  preconditioning: Literal[
    'frobenius', 'spectral', 'aol', 'schatten'
  ] = 'frobenius',
  adam_b1: float = 0.9,
  adam_b2: float = 0.999,
  adam_eps_root: float = 0.0,
  adam_weight_decay: float = 0.0,
  adam_learning_rate: optax.ScalarOrSchedule | None = None,
  muon_weight_dimension_numbers: PyTree | Callable[[PyTree], PyTree] = None,
  consistent_rms: float | None = None,
  matrices: Sequence[MatrixRule] = (),
) -> _optax.OptaxWrapper:
  """Muon for a model's matrices, and AdamW for its other parameters.

  Axis names say what is a matrix. Those named `layers`, `expert`, `stack`,
  `stage`, `block` or `repeat`, in the singular or plural, count separate
  matrices. A parameter with a `vocab` axis, or with fewer than two other axes,
  goes to AdamW. One with exactly two is a matrix. If there are more, they all
  need names, and the first or the last has to be `embed`: that is one side of
  the matrix, and the rest are the other. The log says what went where.

  On a mesh, each device orthogonalises whole matrices, and no two devices the
  same one. The results are those of `optax.contrib.muon`.

  Args:
    learning_rate: A rate or a schedule, or `None` to give one at each step.
    ns_coeffs: The three coefficients of the Newton-Schulz iteration, three for
      each iteration, or the name of one of optax's presets.
    ns_steps: The number of iterations.
    beta: The decay of the momentum.
    eps: Is added to denominators, in AdamW too.
    weight_decay: The decay of the matrices, which is multiplied by the rate.
    weight_decay_mask: The matrices that decay, as for `optax.adamw`.
    mu_dtype: The dtype of the momentum, and of AdamW's first moment.
    nesterov: Whether both parts use Nesterov's momentum.
    adaptive: Whether to scale an update by the momentum's dual norm. That is a
      sum over a whole parameter, and so takes an all-reduce of one number.
    preconditioning: How a matrix is scaled before the iteration.
    adam_b1: The decay of AdamW's first moment.
    adam_b2: The decay of its second moment.
    adam_eps_root: Is added to the second moment under the root.
    adam_weight_decay: The decay of the parameters that go to AdamW.
    adam_learning_rate: AdamW's rate, by default `learning_rate`.
    muon_weight_dimension_numbers: As for optax. It replaces the axis names.
    consistent_rms: The root mean square to scale each update to, such as 0.2.
      By default updates are scaled by `sqrt(max(1, outputs / inputs))`.
    matrices: `(regex, pattern)` pairs that come before everything else. The
      first regex that matches a parameter's whole path decides. The pattern is
      in einops's notation and its last two axes are the matrix, as in
      `'l i h d -> l i (h d)'`; `None` stands for AdamW. A pattern that splits
      an axis needs a third element with sizes, such as `{'h': 8}`.

  Returns:
    The optimizer. Creating a state with it raises `ValueError` if nothing
    decides about a parameter, or if a regex matches none.

  Raises:
    ValueError: If `matrices` is not a list of such pairs, or the installed
      optax lacks the preset or the preconditioning.

  Examples:
    >>> from flax import linen as nn
    >>> import jax.numpy as jnp
    >>> from trainstate import TrainState, optimizers
    >>> names = ('layers', 'embed', 'mlp')
    >>> params = {
    ...   'kernel': nn.Partitioned(jnp.ones((2, 4, 8)), names),
    ...   'conv': jnp.ones((3, 4, 8)),
    ... }
    >>> muon = optimizers.muon(0.02, matrices=[('conv', 'k i o -> (k i) o')])
    >>> state = TrainState.create(muon, {'params': params})
    >>> state.apply_gradient(state.params).step.item()
    1
  """
  options = dict(locals())
  for rule in matrices:
    if isinstance(rule, str) or len(rule) not in (2, 3):
      raise ValueError(
        f'`matrices` has the entry {rule!r}. Give a list of (regex, pattern) '
        "pairs, such as [('conv/kernel', 'h w i o -> (h w i) o')]."
      )
  if not _PRECONDITIONS and (
    preconditioning != 'frobenius' or isinstance(ns_coeffs, str)
  ):
    raise ValueError(
      f'optax {optax.__version__} has no `preconditioning` and no presets for '
      '`ns_coeffs`. Upgrade optax to use them.'
    )
  options.update(matrices=tuple(map(tuple, matrices)), model=_Model({}))
  if learning_rate is not None:
    return Muon(_transformation, (), options)
  del options[_optax.RATE]
  return MuonWithRatePerStep(_transformation, (), options)


@dataclasses.dataclass(frozen=True)
class _Model:
  """The axis names of a model, as one setting that compares by value."""

  axes: _multi.ParamAxes = dataclasses.field(hash=False)


class Muon(_optax_factories._Built):
  """The optimizer that `muon` returns. See that function."""

  _has_logged = False

  @property
  def name(self) -> str:
    return 'muon'

  def _is_stock(self) -> bool:
    return True

  def _for_model(self, axes: _multi.ParamAxes) -> 'Muon':
    """Returns a copy of this optimizer that knows the model's axis names."""
    factory, args, options = self._call
    return type(self)(factory, args, {**options, 'model': _Model(axes)})

  def init_state(self, params: PyTree) -> _base.OptimizerState:
    if not self._has_logged:
      options = self._call[2]
      views = _views(
        _leaf_kinds.hide_integers(params, params),
        options['model'].axes,
        options['matrices'],
        options['muon_weight_dimension_numbers'],
      )
      lines = [
        f'{"/".join(names)}: {f"Muon, {view}" if view else "AdamW"}'
        for names, view in views.items()
      ]
      logging.info('Muon trains these parameters:\n  %s', '\n  '.join(lines))
      self._has_logged = True
    return super().init_state(params)


class MuonWithRatePerStep(Muon, _optax_factories._RatePerStep):
  """The optimizer that `muon` returns if it is given no learning rate."""


def _transformation(
  learning_rate: optax.ScalarOrSchedule,
  *,
  matrices: Sequence[MatrixRule],
  muon_weight_dimension_numbers: Any,
  weight_decay: float,
  weight_decay_mask: Any,
  adam_learning_rate: optax.ScalarOrSchedule | None,
  adam_b1: float,
  adam_b2: float,
  adam_eps_root: float,
  adam_weight_decay: float,
  model: _Model,
  **options: Any,
) -> optax.GradientTransformation:
  """Builds the optax transformation: Muon for matrices, and AdamW for the rest.

  Its slots have the same paths as those of `optax.contrib.muon`.
  """
  adamw = optax.adamw(
    learning_rate if adam_learning_rate is None else adam_learning_rate,
    b1=adam_b1,
    b2=adam_b2,
    eps_root=adam_eps_root,
    weight_decay=adam_weight_decay,
    **{name: options[name] for name in ('eps', 'mu_dtype', 'nesterov')},
  )
  scale_by_muon = _scale_by_muon(model.axes, **options)

  def for_params(params: PyTree) -> optax.GradientTransformation:
    views = _views(params, model.axes, matrices, muon_weight_dimension_numbers)
    labels = _trees.map_with_names(
      lambda names, _: 'muon' if views[names] else 'adam', params
    )
    chain = optax.chain(
      scale_by_muon(views),
      optax.identity(),  # Here optax scales by the shape, which has no slots.
      optax.add_decayed_weights(weight_decay, weight_decay_mask),
      optax.scale_by_learning_rate(learning_rate),
    )
    parts = {'muon': chain, 'adam': adamw}
    return optax.partition(parts, lambda _: labels)

  return optax.GradientTransformation(
    lambda params: for_params(params).init(params),
    lambda grads, state, params: for_params(params).update(
      grads, state, params
    ),
  )


def _views(
  params: PyTree,
  axes: _multi.ParamAxes,
  rules: Sequence[MatrixRule],
  dimension_numbers: Any,
) -> Views:
  """Decides how to read each parameter as matrices, or `None` for AdamW.

  The user's `rules` come first, then optax's dimension numbers, and then the
  axis names.
  """
  leaves = _trees.flatten(params)
  ruled: dict[_trees.Names, Any] = {}
  for regex, *rule in rules:
    # The model also has the parameters that are frozen, or another member's.
    if not (paths := _selection.select(regex, {**axes, **leaves})):
      raise ValueError(
        f'The regex {regex!r} in `matrices` matches no parameter. It has to '
        f'match a whole path, such as {"/".join(next(iter(leaves), ()))!r}.'
      )
    ruled = dict.fromkeys(paths, rule) | ruled
  if callable(dimension_numbers):
    dimension_numbers = dimension_numbers(params)
  numbers = _trees.flatten(
    dimension_numbers,
    lambda x: x is None or isinstance(x, optax.contrib.MuonDimensionNumbers),
  )

  def view(names: _trees.Names, shape: Any) -> _matrices.View | None:
    path = '/'.join(names)
    if names in ruled:
      pattern, *sizes = ruled[names]
      if pattern is None:
        return None
      return _matrices.from_pattern(path, shape, pattern, dict(*sizes))
    found = _trees.find_prefix(numbers, names)
    if dimension_numbers is not None and found is not None:
      own = numbers[found]
      return own and _matrices.from_dimension_numbers(path, shape, own)
    named = axes.get(names)
    return _matrices.from_names(path, shape, named.names if named else ())

  return {names: view(names, jnp.shape(x)) for names, x in leaves.items()}


def _scale_by_muon(
  axes: _multi.ParamAxes,
  *,
  ns_coeffs: Any,
  ns_steps: int,
  beta: float,
  eps: float,
  mu_dtype: Any,
  nesterov: bool,
  adaptive: bool,
  preconditioning: str,
  consistent_rms: float | None,
) -> Callable[[Views], optax.GradientTransformation]:
  """Returns a factory for the transformation that orthogonalises momentum.

  The factory takes the `View` of each parameter, which says where its matrices
  are.
  """
  newer = {'preconditioning': preconditioning} if _PRECONDITIONS else {}
  # Without momentum, optax's step for a tall matrix is the iteration alone.
  iteration = optax.contrib.scale_by_muon(
    ns_steps=ns_steps,
    beta=0.0,
    eps=eps,
    nesterov=False,
    weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(),
    **newer,
  )

  def orthogonalise(matrix: jax.Array, coefficients: jax.Array) -> jax.Array:
    if matrix.shape[0] < matrix.shape[1]:
      return orthogonalise(matrix.T, coefficients).T
    state = iteration.init(matrix)._replace(ns_coeffs=coefficients)
    return iteration.update(matrix, state)[0].astype(matrix.dtype)

  def init(params: PyTree) -> optax.contrib.MuonState:
    reference = optax.contrib.muon(1.0, ns_coeffs, ns_steps).init({})
    return optax.contrib.MuonState(
      count=jnp.zeros((), jnp.int32),
      mu=optax.tree.zeros_like(params, dtype=mu_dtype),
      ns_coeffs=optax.tree.get(reference, 'ns_coeffs'),
    )

  def update(views: Any, grads: PyTree, state: Any, params: PyTree) -> Any:
    mu = optax.tree.update_moment(grads, state.mu, beta, 1)
    count = optax.safe_increment(state.count)
    if nesterov:
      direction = optax.tree.update_moment(
        optax.tree.bias_correction(grads, beta, count),
        optax.tree.bias_correction(mu, beta, optax.safe_increment(count)),
        beta,
        1,
      )
    else:
      direction = optax.tree.bias_correction(mu, beta, count)
    before = _trees.flatten(direction)
    mesh, specs = _shardings_of(params, axes)
    after = _matrix_exchange.map_matrices(
      orthogonalise, state.ns_coeffs, before, views, specs, mesh
    )

    def scaled(names: _trees.Names, _: Any) -> jax.Array:
      view, x = views[names], after[names]
      inputs, outputs = view.size_of(view.inputs), view.size_of(view.outputs)
      if adaptive:
        x = x * jnp.sum(before[names].conj() * x)
      if consistent_rms is None:
        return x * math.sqrt(max(1, outputs / inputs))
      return x * math.sqrt(max(inputs, outputs)) * consistent_rms

    new = state._replace(count=count, mu=optax.tree.cast(mu, mu_dtype))
    return _trees.map_with_names(scaled, direction), new

  return lambda views: optax.GradientTransformation(
    init, functools.partial(update, views)
  )


def _shardings_of(params: PyTree, axes: _multi.ParamAxes) -> tuple[Any, Any]:
  """Returns the mesh, and each parameter's `PartitionSpec` if it is known.

  A spec comes from the array itself, or else from the parameter's axis names.
  """
  leaves = _trees.flatten(params)
  shown = {names: _shardings.of(x) for names, x in leaves.items()}
  mesh = jax.sharding.get_abstract_mesh()
  if mesh.empty:
    meshes = {x.mesh.abstract_mesh for x in shown.values() if x}
    mesh = meshes.pop() if len(meshes) == 1 else mesh
  typed = _trees.flatten(_explicit.param_specs.get())

  def spec(names: _trees.Names) -> Any:
    own, named = shown[names], axes.get(names)
    found = typed.get(names, own and own.spec)
    if _shardings.is_sharded(found) or named is None or mesh.empty:
      return found
    return named.on_mesh(mesh, jnp.ndim(leaves[names]))

  return mesh, {names: spec(names) for names in leaves}
