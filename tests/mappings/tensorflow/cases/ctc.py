import numpy as np

from tests.arrays import floats
from tests.mappings.tensorflow.harness import raw


def search(logits, lengths, width, paths=1, merge=False):
    settings = {"beam_width": width, "top_paths": paths, "merge_repeated": merge}
    return raw("CTCBeamSearchDecoder", inputs=logits, sequence_length=np.int32(lengths), **settings)


CASES = [
    search(floats(12, 3, 5), [12, 7, 3], 4, 3),
    search(floats(12, 3, 3), [12, 0, 1], 100, merge=True),
    # Narrow beams over many steps, where prefixes leave the beam and come back.
    *(search(floats(25, 12, 4, seed=width), [25] * 12, width, width) for width in (1, 2, 3, 6)),
    # TensorFlow adds probabilities in float32 even here.
    search(floats(6, 2, 4, dtype=np.float64), [6, 5], 8, 2).using(tolerance=1e-6),
    search(floats(4, 1, 3), [5], 4).using(fails="do not fit"),
    search(floats(4, 1, 3), [4], 2, 3).using(fails="cannot give 3 paths"),
    search(floats(4, 1, 3), [0], 4, 2).using(fails="found 1 paths"),
]
