import pytest

import graphferry as gf
from tests.arrays import floats
from tests.mappings.tensorflow.harness import case, tf


@pytest.mark.exhaustive
def test_the_reference_rounds_as_tensorflow_does_without_onednn(tmp_path):
    def build(x):
        levels = tf.quantization.quantize(x, -2.0, 2.0, tf.quint8, "MIN_FIRST")
        activations = tf.raw_ops.QuantizedRelu(
            features=levels[0], min_features=levels[1], max_features=levels[2]
        )
        return tf.quantization.dequantize(*activations, "MIN_FIRST")

    graph, outputs = case("eight bits", build, floats(2, 6, 6, 2)).graph()
    (path := tmp_path / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert gf.verify(path, outputs=outputs).ok
