"""Meshes and data layouts match T5X's, and suit TPUs that T5X does not know."""

import dataclasses
import math

from absl.testing import parameterized
from flax import linen as nn
import numpy as np

from tests import support
from trainstate import partitioning
from trainstate import testing

RECORDED = support.reference_json('partitioning.json')
ARGUMENTS = (
  'num_partitions',
  'model_parallel_submesh',
  'ici_mesh_shape',
  'dcn_mesh_shape',
)


@dataclasses.dataclass(frozen=True)
class Gpu:
  id: int
  process_index: int
  platform: str
  device_kind: str
  client: None = None


def devices_of(name):
  topology = next(t for t in RECORDED['topologies'] if t['name'] == name)
  kind = {key: topology[key] for key in ('platform', 'device_kind')}
  if kind['platform'] != 'tpu':
    return [Gpu(**device, **kind) for device in topology['devices']]
  return [
    testing.FakeDevice(**{**d, 'coords': tuple(d['coords'])}, **kind)
    for d in topology['devices']
  ]


def cases(key):
  return [
    (f'{i}_{case["topology"]}', case)
    for i, case in enumerate(RECORDED[key])
    if 'error' not in case and not case['topology'].startswith('cpu')
  ]


class T5xParityTest(support.TestCase):
  def test_standard_rules_match_t5x(self):
    def rules(case):
      dims = (
        case[f'{x}_partitioning_dims'] for x in ('activation', 'parameter')
      )
      return partitioning.standard_logical_axis_rules(*dims)

    for case in RECORDED['standard_logical_axis_rules']:
      self.assertEqual(rules(case), [tuple(rule) for rule in case['rules']])
    for case in RECORDED['logical_to_mesh']:
      if 'error' in case:
        continue
      spec = nn.logical_to_mesh_axes(tuple(case['logical']), rules(case))
      self.assertEqual(list(spec), case['mesh'])

  @parameterized.named_parameters(*cases('default_mesh'))
  def test_default_mesh_and_host_layouts_match_t5x(self, case):
    devices = devices_of(case['topology'])
    arguments = {key: case[key] for key in ARGUMENTS if key in case}
    with testing.use_devices(devices):
      mesh = partitioning.PjitPartitioner(**arguments).mesh
    self.assertEqual(list(mesh.axis_names), case['axis_names'])
    self.assertEqual(mesh.device_ids.tolist(), case['device_ids'])
    for host in case.get('hosts', ()):
      if 'error' not in host:
        with testing.use_devices(devices, host['process_index']):
          self.check_host(partitioning.PjitPartitioner(**arguments), host)

  def check_host(self, partitioner, host):
    chunker = partitioning.LocalChunker(partitioner.mesh)
    self.assertEqual(chunker.num_chunks, host['num_chunks'])
    self.assertEqual(chunker.chunk_ids, host['chunk_ids'])
    self.assertEqual(
      vars(partitioner.get_data_layout(256)), host['data_layout']
    )
    self.assertEqual(
      partitioner.get_data_layout().batch_size, host['default_batch_size']
    )
    queries = RECORDED['chunk_queries']
    for spec, (slices, replica) in zip(
      queries['mesh_axes'], host['chunks'], strict=True
    ):
      self.assertEqual(
        partitioner.get_local_chunk_info(queries['global_shape'], spec),
        partitioning.LocalChunkInfo(
          tuple(slice(*x or [None]) for x in slices), replica
        ),
      )

  @parameterized.named_parameters(*cases('get_mesh'))
  def test_mesh_without_tiling_by_host_matches_t5x(self, case):
    mesh = partitioning.get_mesh(
      case['model_parallel_submesh'],
      devices_of(case['topology']),
      tile_by_host_if_needed=False,
    )
    self.assertEqual(mesh.device_ids.tolist(), case['device_ids'])


class NewHardwareTest(support.TestCase):
  @parameterized.parameters(
    'v5e:2x2',
    'v5e:4x4',
    'v5e:8x16',
    'v6e:2x4',
    'v5p:2x2x4',
    'v5p:4x4x12',
    'v4:2x2x2',
    'v4:2x4x4',
  )
  def test_each_model_replica_is_on_a_contiguous_block(self, topology):
    devices = testing.fake_tpu_devices(topology)
    for count in [n for n in range(1, 65) if len(devices) % n == 0]:
      with testing.use_devices(devices, devices[-1].process_index):
        partitioner = partitioning.PjitPartitioner(count)
        layout = partitioner.get_data_layout()
      self.assertCountEqual(partitioner.mesh.devices.flat, devices)
      self.assertEqual(layout.shard_id, layout.num_shards - 1)
      for row in partitioner.mesh.devices:
        self.assertEqual(
          math.prod(np.ptp([d.coords for d in row], axis=0) + 1), count
        )
        if count in (2, 4) and not topology.startswith('v4'):
          self.assertLen({d.process_index for d in row}, 1)

  def test_the_model_stays_inside_a_slice(self):
    with testing.use_devices(testing.fake_tpu_devices('v5e:2x2', num_slices=2)):
      mesh = partitioning.default_mesh(4)
    self.assertEqual(
      [{d.slice_index for d in row} for row in mesh.devices], [{0}, {1}]
    )

  def test_cpu_mesh_is_built_only_if_partitions_divide_devices(self):
    self.assertEqual(
      dict(partitioning.default_mesh(2).shape), {'data': 4, 'model': 2}
    )
    self.assertEqual(
      dict(partitioning.get_cpu_mesh().shape), {'data': 1, 'model': 8}
    )
    with self.assertSays(
      'num_partitions=3 does not divide the 8 devices', '[1, 2, 4, 8]'
    ):
      partitioning.default_mesh(3)

  def test_last_device_gives_its_coordinates_and_the_bounds(self):
    last = testing.fake_tpu_devices('v3:4x2')[-1]
    self.assertEqual(partitioning.get_coords(last), (3, 1, 0, 1))
    self.assertEqual(partitioning.bounds_from_last_device(last), (4, 2, 1, 2))
