import pytest

from graphferry.mappings import tensorflow_table
from tests.mappings.tensorflow.harness import all_cases, tf
from tests.refusals import NEEDS_RANK, by_name, refused

REFUSED_WITHOUT_RANKS = by_name(
    {
        NEEDS_RANK: """
            control_flow-truth-1,2,3,5 indexing-GatherV2-3 indexing-OneHot-2,3,4 indexing-Roll-2
            indexing-ReverseSequence-1,2 linalg-Einsum-4,5 linalg-MatrixInverse-5
            linalg-MatrixSolve-3 linalg-MatrixTriangularSolve-4,5 normalization-FusedBatchNorm-2,4
            normalization-FusedBatchNormV2-2,4 normalization-FusedBatchNormV3-3,7,9
            quantization-QuantizeAndDequantizeV4-3,4 quantization-QuantizeV2-20,21
            random-RandomShuffle-1,2,3 resampling-ScaleAndTranslate-1,2,3,4,5,6,7,8,9
            segments-SegmentMax-1,2,3 segments-SegmentMin-1,2 segments-SegmentMean-1,2
            segments-SparseSegmentMean-1,2 segments-SparseSegmentMeanWithNumSegments-1
            segments-SparseSegmentSqrtN-1 segments-SparseSegmentSqrtNWithNumSegments-1
            signal-RFFT-1,2,4 signal-RFFT2D-1 signal-RFFT3D-1
            signal-IRFFT-1,3 signal-IRFFT2D-1 signal-IRFFT3D-1
        """,
        "the axes to reverse, in a tensor of unknown rank, must be": "indexing-ReverseV2-2,3",
        "the length of begin must be constant": "shapes-Slice-2",
    }
)
"""The cases that are refused when the ranks of their inputs are unknown."""
RANK_REFUSALS = {
    f"{stem}-{number}": reason
    for names, reason in REFUSED_WITHOUT_RANKS.items()
    for stem, numbers in [names.rsplit("-", 1)]
    for number in numbers.split(",")
}


def marked(name):
    """Of the ops on data, whose mappings are long, `make test` runs the first case of each."""
    family, *_, number = name.split("-")
    is_long = family in ("encodings", "features", "sparse_arithmetic", "tables") and number != "1"
    is_long |= family == "variants" and name != "variants-mapped_rows-1"
    return pytest.param(name, marks=[pytest.mark.exhaustive] if is_long else [])


@pytest.mark.parametrize("name", list(map(marked, all_cases())))
def test_agrees_with_tensorflow(name):
    all_cases()[name].check(RANK_REFUSALS.get(name))


def test_listed_refusals_are_of_cases_that_run_without_ranks():
    cases = [all_cases()[name] for name in RANK_REFUSALS]
    assert all("unknown rank" in case.shapes and not case.fails for case in cases)


def test_a_feed_for_a_placeholder_with_a_computed_default_is_never_ignored():
    case, name = all_cases()["shapes-PlaceholderWithDefault-2"], "PlaceholderWithDefault:0"
    with refused(name):
        case.load().run({**case.feeds, name: case.inputs[0] + 1})


def test_printing_to_a_file_is_refused(tmp_path):
    def build(x):
        with tf.control_dependencies([tf.print("text", output_stream=f"file://{tmp_path}/log")]):
            return x + 1

    with refused("output_stream='file:"):
        all_cases()["uncommon-PrintV2-1"].using(build=build).load()


def test_every_mapped_op_has_a_case():
    # They need a file beside the model, so they are compared in test_saved_models.py.
    covered = {"InitializeTableFromTextFileV2", "InitializeTableFromTextFile"}
    for case in all_cases().values():
        if not case.fails:
            graph_def = case.graph()[0].as_graph_def()
            bodies = [graph_def.node, *(f.node_def for f in graph_def.library.function)]
            covered.update(node.op for body in bodies for node in body)
    assert sorted(set(tensorflow_table().mappings) - covered) == []
