"""The op set, one module for each family. Call an op on arrays, or on values while tracing.

`__all__` holds the public names. The modules' other functions are here for graphferry's own use.
"""

from typing import TYPE_CHECKING

from graphferry.graph import Op
from graphferry.graph import constant as constant
from graphferry.graph import core as _core
from graphferry.ops.activations import *
from graphferry.ops.attention import *
from graphferry.ops.audio import *
from graphferry.ops.bits import *
from graphferry.ops.blocks import *
from graphferry.ops.complex_numbers import *
from graphferry.ops.compression import *
from graphferry.ops.conditions import *
from graphferry.ops.contraction import *
from graphferry.ops.control_flow import *
from graphferry.ops.convolution import *
from graphferry.ops.ctc import *
from graphferry.ops.detection import *
from graphferry.ops.distances import *
from graphferry.ops.elementwise import *
from graphferry.ops.encodings import *
from graphferry.ops.examples import *
from graphferry.ops.hashing import *
from graphferry.ops.image_decoding import *
from graphferry.ops.image_encoding import *
from graphferry.ops.images import *
from graphferry.ops.indexing import *
from graphferry.ops.jpeg_windows import *
from graphferry.ops.late_binding import *
from graphferry.ops.linalg import *
from graphferry.ops.linear_quantization import *
from graphferry.ops.matrices import *
from graphferry.ops.normalization import *
from graphferry.ops.optionals import *
from graphferry.ops.ordering import *
from graphferry.ops.pooling import *
from graphferry.ops.printing import *
from graphferry.ops.products import *
from graphferry.ops.quantization import *
from graphferry.ops.random import *
from graphferry.ops.recurrent import *
from graphferry.ops.reductions import *
from graphferry.ops.resampling import *
from graphferry.ops.scans import *
from graphferry.ops.segments import *
from graphferry.ops.sequence_gradients import dense_gradient as dense_gradient
from graphferry.ops.sequence_gradients import gradient_type as gradient_type
from graphferry.ops.sequence_gradients import zero_gradient as zero_gradient
from graphferry.ops.sequences import *
from graphferry.ops.serialization import *
from graphferry.ops.shapes import *
from graphferry.ops.signal import *
from graphferry.ops.sparse import *
from graphferry.ops.special import *
from graphferry.ops.statistics import *
from graphferry.ops.strings import *
from graphferry.ops.tokens import *

_core.SYNTAX.update(subscript=subscript, list=integers)

_HELPERS = ("constant", "cond", "while_loop", "scan", "size_of", "stack", "split", "zeros_like")

# A type checker would take a computed `__all__` for an empty one, and would read the
# decompositions before it has the types of the ops that they name.
if not TYPE_CHECKING:
    from graphferry.ops import decompositions as decompositions

    __all__ = sorted({*_HELPERS, *(name for name, x in globals().items() if isinstance(x, Op))})
    # The star imports have also brought what the modules import, such as `np`.
    for _name, _item in list(globals().items()):
        _home = getattr(_item, "__module__", getattr(_item, "__name__", __name__))
        if not (_name in __all__ or _name.startswith("_") or _home.startswith(__name__)):
            del globals()[_name]

    def __dir__() -> list[str]:
        return __all__
