"""Maps the three top-level source folders into the one installed package."""

import setuptools

setuptools.setup(
  packages=[
    'trainstate',
    'trainstate._compat',
    'trainstate._flax',
    'trainstate._state',
    'trainstate._tree',
    'trainstate.checkpoints',
    *[
      f'trainstate.checkpoints.{name}'
      for name in setuptools.find_packages('trainstate/checkpoints')
    ],
    'trainstate.cli',
    'trainstate.cli._check',
    'trainstate.configs',
    'trainstate.experiment',
    'trainstate.extras',
    'trainstate.optimizers',
    'trainstate.partitioning',
  ],
  package_dir={
    'trainstate': 'trainstate',
    'trainstate.configs': 'configs',
    'trainstate.optimizers': 'optimizers',
    'trainstate.partitioning': 'partitioning',
  },
  package_data={'trainstate': ['py.typed'], 'trainstate.configs': ['*.gin']},
  include_package_data=False,
)
