"""Write a model as an ONNX graph, in fp32 or int8, and run one in ONNX Runtime."""

import io
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from acctrain.errors import UsageError, first_line, require, silenced
from acctrain.hf.loading import quietly

ONNX_FILE = "model.onnx"

_OPSET = 18
_LARGEST_FILE = 1.9e9  # One file holds 2 GB. Larger weights go into model.onnx.data.


class OnnxModel:
    """This runs an exported graph as a transformers model is run, and gives its outputs as attributes."""

    device = torch.device("cpu")

    def __init__(self, folder: Path) -> None:
        runtime = require("onnxruntime", "onnx")
        self._session = runtime.InferenceSession(str(folder / ONNX_FILE), providers=["CPUExecutionProvider"])

    def __call__(self, **inputs: Tensor) -> SimpleNamespace:
        feed = {one.name: inputs[one.name].contiguous().numpy() for one in self._session.get_inputs()}
        outputs = zip(self._session.get_outputs(), self._session.run(None, feed), strict=True)
        return SimpleNamespace(**{output.name: torch.from_numpy(values) for output, values in outputs})


class _OneOutput(nn.Module):
    """This module takes a model's inputs in order, and returns one of its outputs."""

    def __init__(self, model: nn.Module, inputs: Iterable[str], output: str) -> None:
        super().__init__()
        self.model = model
        self._inputs = list(inputs)
        self._output = output

    def forward(self, *values: Tensor) -> Tensor:
        return getattr(self.model(**dict(zip(self._inputs, values, strict=True))), self._output)


def save_onnx(
    model: nn.Module, batches: list[Mapping[str, Tensor]], path: Path, *, output: str = "logits", int8: bool = False
) -> None:
    """Write `model.onnx` into a folder, for any batch size and any length of text.

    `batches` are inputs by name. The first is traced, and all set the ranges of a convolutional model's int8 values.
    """
    require("onnxscript", "onnx")
    # A dimension of 1 would be taken for a constant.
    inputs = {name: torch.cat([values[:1], values[-1:]]).contiguous() for name, values in batches[0].items()}
    free = {0: "batch"} if "pixel_values" in inputs else {0: "batch", 1: "tokens"}
    graph = _OneOutput(model.cpu(), inputs, output).eval()
    try:
        with _without_chatter():
            program: Any = torch.onnx.export(
                graph,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=[output],
                dynamic_shapes=(tuple(free for _ in inputs),),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UsageError(
            f"torch cannot write {type(model).__name__} as ONNX: {first_line(error.__cause__ or error)}. Use "
            "--format transformers, or train another model."
        ) from error
    _drop_provenance(program.model)
    is_large = sum(parameter.nbytes for parameter in model.parameters()) > _LARGEST_FILE
    if not int8:
        program.save(path / ONNX_FILE, external_data=is_large)
        return
    program.model.graph.sort()
    for weight in program.model.graph.initializers.values():
        weight.shape = None  # Older quantizers transpose a weight, and then trip over its recorded shape.
    with TemporaryDirectory(dir=path) as folder, _without_chatter():
        program.save(Path(folder, ONNX_FILE), external_data=is_large)
        is_convolutional = sum(node.op_type == "Conv" for node in program.model.graph) > 1
        _quantize(Path(folder, ONNX_FILE), path / ONNX_FILE, batches if is_convolutional else None)


def _drop_provenance(model: Any) -> None:
    """Take out the stack trace that torch notes for each node, which names this machine's folders."""
    for graph in (model.graph, *model.functions.values()):
        graph.metadata_props.clear()
        for node in graph.all_nodes():
            node.metadata_props.clear()


def _quantize(source: Path, target: Path, calibration: list[Mapping[str, Tensor]] | None) -> None:
    """Write int8 weights. Convolutions need their inputs' ranges beforehand, and products find them each time."""
    quantization = require("onnxruntime.quantization", "onnx")
    # Without VNNI, an x86 core's sums of full-range products overflow.
    options = {"per_channel": True, "reduce_range": True}
    if calibration is None:
        quantization.quantize_dynamic(source, target, op_types_to_quantize=["MatMul", "Gather"], **options)
        return
    feeds = ({name: values.contiguous().numpy() for name, values in batch.items()} for batch in calibration)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, target, reader, op_types_to_quantize=["Conv"], activation_type=unsigned, **options
    )


@contextmanager
def _without_chatter() -> Iterator[None]:
    """Silence the exporter's and the quantizer's advice, which is for those who call them."""
    root = logging.getLogger()
    handlers = list(root.handlers)
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()), quietly(), silenced(""), silenced("torch.onnx"):
        warnings.simplefilter("ignore")
        try:
            yield
        finally:
            root.handlers = handlers  # The quantizer logs through the root logger, which gives that a handler.
