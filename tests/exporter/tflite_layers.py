"""What the tests of float and of int8 layers share."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import graphferry as gf
from graphferry import ops
from tests.arrays import floats

RESOLVERS = (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)


def exporter(tmp_path):
    """Checks the file of `function`, in LiteRT and read back, and gives its operators."""

    def export(function, x, *, open_sizes=False, atol=1e-4, **options):
        shape = [*[None] * (x.ndim - 1), x.shape[-1]] if open_sizes else x.shape
        model, path = gf.trace(function, x=gf.TensorType(x.dtype, shape)), tmp_path / "m.tflite"
        model.save(path, **options)
        expected = model(x)
        for resolver in RESOLVERS:
            interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver)
            (actual,) = interpreter.get_signature_runner()(x=x).values()
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(actual.astype(float), expected, rtol=1e-5, atol=atol)
        np.testing.assert_allclose(gf.load(path)(x).astype(float), expected, rtol=1e-5, atol=atol)
        dtypes = {t["index"]: np.dtype(t["dtype"]).name for t in interpreter.get_tensor_details()}
        return [
            op["op_name"] + ":int8" * (dtypes[op["outputs"][0]] == "int8")
            for op in interpreter._get_ops_details()
        ]

    return export


def image(rank, channels):
    return floats(2, *(7, 6, 5)[:rank], channels)


W, DENSE, BIAS = floats(3, 3, 4, 4), floats(4, 4), floats(4)


def conv(x, w=W, **attrs):
    return ops.conv(x, w, **{"padding": [(1, 1)] * 2} | attrs)
