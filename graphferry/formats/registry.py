"""The file formats, each as one record. docs/extending.md says how to add one.

A built-in record names its functions and imports them on first use, so that a format costs
nothing until one of its files is met.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphferry.errors import GraphFerryError
from graphferry.formats.sniffing import holds
from graphferry.graph.dtypes import DType, is_narrow_float

if TYPE_CHECKING:
    from graphferry.exporter.options import Written
    from graphferry.graph import Program
    from graphferry.importer.extraction import Extract, Part, Reproducer
    from graphferry.importer.source import SourceModel
    from graphferry.mappings.table import MappingTable

Run = Callable[[dict[str, Any], bool], list[Any]]
"""Takes feeds, and whether to begin from the model's saved state."""
Start = Callable[[Path, dict[str, Any]], tuple[Run, str]]
"""Takes a folder and its plan; gives a function that runs the model, and the framework's version."""


def is_numpy_dtype(dtype: DType) -> bool:
    return dtype.type.__module__ != "ml_dtypes"


@dataclass(frozen=True)
class Reference:
    """A framework that runs a format's models, so that an import can be checked against it."""

    name: str
    start: Start | str
    """Given as "module:function", it runs in a subprocess, since a framework is noisy and can crash."""
    extra: str | None = None
    """The package extra that installs it."""
    environment: Mapping[str, str] = field(default_factory=dict)
    passes: Callable[[DType], bool] = is_numpy_dtype
    """Whether it can take and give arrays of a dtype."""
    needs_utf8: bool = False
    """Whether it takes strings only as text."""
    has_integer_kernels: bool = False
    """Whether it computes quantised layers in fixed point, so that a result can be a level off."""
    defines_nan: bool = True
    """Whether an op that gives no NaN, such as an argmax, has one result for inputs with NaN."""
    module: str | None = None
    """The module that it imports as, if that is not the extra's name."""


@dataclass(frozen=True)
class Format:
    name: str
    """What `--format` calls it."""
    suffixes: Sequence[str]
    """The first one chooses this format for writing. No suffix plays a part in reading."""
    sniff: Callable[[bytes], bool]
    """Whether a file that begins with these bytes is in this format."""
    open: Callable[[Any], SourceModel]
    """Reads a file, given its path, or a model in memory."""
    references: Sequence[Reference] = ()
    """The format's own framework, and then a second opinion if there is one."""
    extract: Callable[[Part], Extract] | None = None
    """What a reference is given to run. By default, that is the path of the whole model."""
    isolate: Callable[[Part, str, Mapping[str, Any]], Reproducer] | None = None
    """A model of the one node that computes a tensor, given the values of the other tensors."""
    write: Callable[..., Written | None] | None = None
    """Takes a program, a path and, as keywords, the fields of `Options` in `write_options`."""
    write_options: Sequence[str] = ()
    check_size: Callable[[Program], None] | None = None
    """Refuses a program that is too large to be written, without reading its weights."""
    mappings: Callable[[], MappingTable] | None = None
    message: str | None = None
    """The full name of the protobuf message that `open` also takes."""
    has_magic: bool = True
    """If not, `sniff` only guesses, and is asked after everything that can be recognised."""
    markers: Sequence[str] = ()
    """If a model is a folder: patterns for the files that show it to be one."""
    owns: Callable[[Path], bool] = lambda path: False
    """Whether `open` takes a file whose first bytes do not show its format."""
    locate: Callable[[Path], Path | None] | None = None
    """The file to open, where a user may name a model by its folder or by another of its files."""

    @property
    def model_names(self) -> list[str]:
        """What a recorded case may call its model."""
        return [self.name] if self.markers else [f"model{suffix}" for suffix in self.suffixes]


FORMATS: dict[str, Format] = {}


def register(format: Format) -> None:
    if FORMATS.setdefault(format.name, format) is not format:
        raise GraphFerryError(f"there is already a format named {format.name!r}")


def is_model_folder(path: Path) -> bool:
    patterns = (pattern for format in FORMATS.values() for pattern in format.markers)
    return any(file.is_file() for pattern in patterns for file in path.glob(pattern))


class Lazy:
    """A function of graphferry's, given as "module:function", that is imported when called."""

    def __init__(self, name: str) -> None:
        self.name = f"graphferry.{name}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self.name)(*args, **kwargs)


_TENSORFLOW: dict[str, Any] = {
    "references": [
        Reference(
            "TensorFlow",
            "graphferry.importer.tensorflow.worker:start",
            "tensorflow",
            {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": "-1"},
            lambda dtype: is_numpy_dtype(dtype) or is_narrow_float(dtype),
        )
    ],
    "extract": Lazy("importer.tensorflow.extraction:extract"),
    "isolate": Lazy("importer.tensorflow.extraction:isolate"),
    "mappings": Lazy("mappings:tensorflow_table"),
    "has_magic": False,
    "write_options": ["float16"],
    "check_size": Lazy("exporter.tensorflow.writer:check_size"),
}

register(
    Format(
        "ferry",
        [".ferry"],
        Lazy("formats.ferry.container:is_ferry"),
        Lazy("importer.ferry:FerrySource"),
        write=Lazy("formats.ferry.writing:write_ferry"),
    )
)
register(
    Format(
        "graph_def",
        [".pb", ".pbtxt"],
        holds("GraphDef"),
        Lazy("importer.tensorflow.graph_def:open_graph_def"),
        write=Lazy("exporter.tensorflow.files:write_graph_def"),
        message="tensorflow.GraphDef",
        **_TENSORFLOW,
    )
)
register(
    Format(
        "onnx",
        [".onnx"],
        holds("ModelProto"),
        Lazy("importer.onnx.source:OnnxSource"),
        references=[
            Reference(
                "onnxruntime",
                "graphferry.importer.onnx.worker:start_runtime",
                "onnxruntime",
                {"ORT_DISABLE_TELEMETRY": "1"},
                needs_utf8=True,
            ),
            # onnxruntime departs from the specification in places.
            Reference("onnx.reference", "graphferry.importer.onnx.worker:start_evaluator"),
        ],
        extract=Lazy("importer.onnx.extraction:extract"),
        isolate=Lazy("importer.onnx.extraction:isolate"),
        write=Lazy("exporter.onnx.writer:write_onnx"),
        write_options=["opset", "float16"],
        mappings=Lazy("mappings:onnx_table"),
        message="onnx.ModelProto",
        has_magic=False,
    )
)
register(
    Format(
        "saved_model",
        [],
        holds("SavedModel"),
        Lazy("importer.tensorflow.meta_graph:SavedModelSource"),
        write=Lazy("exporter.tensorflow.saved_model:write_saved_model"),
        markers=["saved_model.pb", "saved_model.pbtxt"],
        locate=Lazy("formats.tensorflow.folders:saved_model_file"),
        **_TENSORFLOW,
    )
)
register(
    Format(
        "checkpoint",
        [".meta"],
        holds("MetaGraphDef"),
        Lazy("importer.tensorflow.meta_graph:open_checkpoint"),
        markers=["checkpoint", "*.index"],
        owns=Lazy("formats.tensorflow.folders:holds_weights"),
        locate=Lazy("formats.tensorflow.folders:checkpoint_file"),
        **_TENSORFLOW,
    )
)
register(
    Format(
        "keras",
        [".keras", ".h5", ".hdf5"],
        Lazy("formats.keras:is_keras"),
        Lazy("importer.keras.files:open_keras"),
        references=[
            Reference(
                "Keras",
                "graphferry.importer.keras.worker:start",
                "keras",
                {**_TENSORFLOW["references"][0].environment, "KERAS_BACKEND": "tensorflow"},
                _TENSORFLOW["references"][0].passes,
            )
        ],
        extract=Lazy("importer.keras.extraction:extract"),
        mappings=Lazy("mappings:keras_table"),
        owns=Lazy("formats.keras:is_unpacked_config"),
        locate=Lazy("formats.keras:unpacked_config"),
    )
)
register(
    Format(
        "tflite",
        [".tflite"],
        lambda head: head[3:8] == b"\0TFL3",
        Lazy("importer.tflite.source:TfliteSource"),
        references=[
            Reference(
                "LiteRT",
                "graphferry.importer.tflite.worker:start",
                "litert",
                has_integer_kernels=True,
                defines_nan=False,
                module="ai_edge_litert",
            )
        ],
        extract=Lazy("importer.tflite.extraction:extract"),
        isolate=Lazy("importer.tflite.extraction:isolate"),
        mappings=Lazy("mappings:tflite_table"),
        write=Lazy("exporter.tflite.writer:write_tflite"),
        write_options=["float16"],
    )
)
register(
    Format(
        "tfjs",
        [".json"],
        Lazy("importer.tfjs.artifacts:is_tfjs"),
        Lazy("importer.tfjs.artifacts:open_tfjs"),
        locate=Lazy("importer.tfjs.artifacts:model_file"),
    )
)
