import json

from absl.testing import parameterized
import numpy as np

from tests import support
from trainstate import testing
from trainstate.experiment import data

PAIRS = [
  json.dumps({'input': f'größe {i}', 'target': str(i)}, ensure_ascii=False)
  for i in range(40)
]


def text_of(tokens):
  return bytes(int(x) - 3 for x in tokens if 3 <= x < 259)


class DataTest(support.TestCase):
  def dataset(self, content, name='data.txt', **options):
    (self.tmp / name).write_bytes(
      content.encode() if isinstance(content, str) else content
    )
    return data.Dataset(data.Task(str(self.tmp / name), **options))

  @parameterized.parameters((4, 4), (64, 16), (512, 114), (512, 8))
  def test_target_spans_complete_the_input_text(self, inputs, targets):
    text = ' '.join(map(str, range(999)))
    dataset = self.dataset(text, input_length=inputs, target_length=targets)
    batch = dataset.batch(0, range(20))
    for source, target in zip(
      batch['encoder_input_tokens'], batch['decoder_target_tokens']
    ):
      spans = np.split(target, np.flatnonzero(target > 258))[1:]
      fills = {span[0]: span for span in spans}
      window = b''.join(text_of(fills.get(token, [token])) for token in source)
      self.assertLen(window, inputs - 1)
      self.assertIn(window.decode(), 2 * text[: len(text) - len(text) // 20])
    later = dataset.batch(0, range(10, 20))
    testing.assert_states_equal(
      later, {name: x[10:] for name, x in batch.items()}
    )

  def test_an_epoch_has_each_pair_once_and_none_that_is_held_out(self):
    dataset = self.dataset('\n'.join(PAIRS), 'data.JSONL')

    def targets(*args):
      return sorted(
        int(text_of(x)) for x in dataset.batch(*args)['decoder_target_tokens']
      )

    self.assertEqual(targets(0, range(2), True), [19, 39])
    self.assertEqual(targets(0, range(38, 76)), [*range(19), *range(20, 39)])

  @parameterized.parameters('data.txt', 'data.jsonl')
  def test_bom_crlf_and_blank_lines_are_ignored(self, name):
    clean = self.dataset('\n'.join(PAIRS), name).batch(0, range(9))
    saved = self.dataset('\ufeff' + '\r\n\r\n'.join(PAIRS) + '\r\n \r\n', name)
    testing.assert_states_equal(saved.batch(0, range(9)), clean)

  @parameterized.parameters(
    (b'{"input": "a"', "Expecting ',' delimiter"),
    (
      b'{"Input": "a", "target": "b"}',
      "there is no \"input\", only ['Input', 'target']",
    ),
    (b'{"input": "a", "target": 3}', '"target" is 3'),
    (b'[1]', 'this is not an object'),
    (b'[' * 100_000, 'its JSON is nested too deep'),
    (
      b'{"input": "a", "target": "b", "target": "c"}',
      "the key 'target' occurs twice",
    ),
    (b'\xff\xfe{\0', 'this is binary'),
  )
  def test_a_bad_line_is_reported_with_its_number(self, line, message):
    with self.assertSays(f'data.jsonl, line 3: {message}'):
      self.dataset(PAIRS[0].encode() + b'\n\n' + line, 'data.jsonl')
