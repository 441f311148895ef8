import dataclasses
import functools
import json

from absl.testing import parameterized
import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from tests import support
from trainstate import checkpoints
from trainstate import testing
from trainstate.experiment import config
from trainstate.experiment import hub
from trainstate.experiment import start
from trainstate.experiment import steps
from trainstate.experiment import t5

ONE_LAYER = [
  'T5Config.num_encoder_layers = 1',
  'T5Config.num_decoder_layers = 1',
]


class ModelTest(support.TestCase):
  def test_logits_and_axis_names_match_t5x(self):
    folder = 'checkpoints/native_adafactor'
    model = t5.T5Config(**support.reference_json(f'{folder}/config.json'))
    batch = support.reference_arrays(f'{folder}/forward.npz')
    params = support.nested(
      support.reference_arrays(f'{folder}/expected.npz', 'target/')
    )
    logits = jax.jit(t5.T5(model).apply)({'params': params}, batch)
    real = batch['decoder_target_tokens'] > 0
    np.testing.assert_allclose(logits[real], batch['logits'][real], atol=1e-5)

    experiment = dataclasses.replace(config.load(), model=model)
    axes = jax.eval_shape(
      lambda: steps.make_state(experiment)
    ).as_logical_axes()
    recorded = support.reference_json(f'{folder}/info.json')['logical_axes']
    self.assertEqual(
      {f'target/{k}': list(x) for k, x in support.flat(axes.params).items()},
      {k: x for k, x in recorded.items() if k.startswith('target/')},
    )

  def test_accumulation_equals_the_large_batch(self):
    sgd = ['from trainstate import optimizers', 'OPTIMIZER = @optimizers.sgd()']
    file = self.tmp / 'sgd.gin'
    file.write_text(
      '\n'.join(['from __gin__ import dynamic_registration', *sgd])
    )
    whole = config.load(
      [str(file)], [*ONE_LAYER, 'LOSS_SCALE = True', 'BATCH_SIZE = 6']
    )
    whole = dataclasses.replace(whole, learning_rate=0.5)
    state = jax.jit(functools.partial(steps.make_state, whole))()
    batch = whole.task.pack(
      [(range(5, 20), range(5, 6 + 2 * i)) for i in range(6)]
    )
    results = [
      jax.jit(functools.partial(steps.train_step, x))(state, batch)
      for x in (whole, dataclasses.replace(whole, microbatches=3))
    ]
    testing.assert_states_equal(*results, atol=1e-5, rtol=1e-5)
    self.assertGreater(results[0][1]['gradient_norm'], 0.1)


class HuggingFaceTest(support.TestCase):
  def test_exported_model_can_be_fine_tuned(self):
    experiment = config.load([], ONE_LAYER)
    state = jax.jit(functools.partial(steps.make_state, experiment))()
    checkpoints.save(
      self.tmp / 'c',
      state,
      metadata={'model': dataclasses.asdict(experiment.model)},
    )
    export = ['export', self.tmp / 'c', self.tmp / 'model']
    self.assertEqual([support.run_cli(*export)[0] for _ in range(2)], [0, 2])
    tensors = safetensors.numpy.load_file(self.tmp / 'model/model.safetensors')
    np.testing.assert_array_equal(
      tensors['decoder.block.0.layer.2.DenseReluDense.wi_1.weight'],
      state.params['decoder']['layers_0']['mlp']['wi_1']['kernel'].T,
    )

    words = tokenizers.models.WordLevel(
      {'<pad>': 0, '</s>': 1, '?': 2, 'a': 3}, unk_token='?'
    )
    tokenizers.Tokenizer(words).save(str(self.tmp / 'model/tokenizer.json'))
    (self.tmp / 'pairs').write_text(
      20 * (json.dumps({'input': 'a', 'target': 'b'}) + '\n')
    )
    status, output = support.run_cli(
      'train',
      f'--workdir={self.tmp}/run',
      f'--data={self.tmp}/pairs',
      '--steps=1',
      '--cpu_devices=8',
      '--gin_file=finetune_t5_small',
      '--gin_file=frozen_encoder',
      f"--gin.PRETRAINED='{self.tmp}/model'",
    )
    self.assertEqual(status, 0, output)
    tuned = checkpoints.load(self.tmp / 'run')['target']
    testing.assert_states_equal(tuned['encoder'], state.params['encoder'])
    with self.assertRaises(AssertionError):
      testing.assert_states_equal(tuned['decoder'], state.params['decoder'])

  def test_weights_of_another_model_get_advice_in_gins_terms(self):
    checkpoints.save(self.tmp / 'c', {'target': {'w': np.ones(2)}})
    experiment = dataclasses.replace(
      config.load([], ONE_LAYER), init_checkpoint=str(self.tmp / 'c')
    )
    with (
      checkpoints.CheckpointManager(self.tmp / 'run') as manager,
      self.assertSays(
        'Not in the target: target/w', 'INIT_CHECKPOINT'
      ) as caught,
    ):
      start.first_state(experiment, manager)
    self.assertNotIn('allow_', str(caught.exception))


@pytest.mark.download
class RealWeightsTest(support.TestCase):
  # From transformers 5.27.1: the logit of token 644 at each position.
  @parameterized.parameters(
    (
      'google-t5/t5-small',
      [0.197469, -11.241100, -13.188730, -14.087534, -16.942574, -12.062840],
    ),
    (
      'google/flan-t5-small',
      [9.356040, 1.825415, -2.005673, 0.339116, -6.187966, -1.436310],
    ),
  )
  def test_logits_match_transformers(self, name, expected):
    text = 'translate English to German: The house is wonderful.'
    tokens = hub.tokenizer(name).encode(text, add_special_tokens=False).ids
    self.assertEqual(tokens, [13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5])
    model = hub.model_config(name)
    batch = {
      'encoder_input_tokens': np.array([[*tokens, 1, 0, 0]]),
      'decoder_input_tokens': np.array([[0, 644, 4598, 229, 19250, 5]]),
    }
    abstract = jax.eval_shape(t5.T5(model).init, jax.random.key(0), batch)
    variables = checkpoints.restore(
      hub.weights(name),
      {'params': abstract['params']},
      weight_map=hub.weight_map('params'),
    ).state
    logits = jax.jit(t5.T5(model).apply)(variables, batch)
    np.testing.assert_allclose(logits[0, :, 644], expected, atol=1e-4)
