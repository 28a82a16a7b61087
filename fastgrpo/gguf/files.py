"""Opens and writes GGUF files."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from fastgrpo.core import UserError
from fastgrpo.core.manifest import GGUF_MARK


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._reader = gguf.GGUFReader(path)
        except (OSError, ValueError, IndexError, KeyError) as error:
            raise UserError(f"Cannot read {path} as a GGUF file: {error}") from error
        self.tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        self.architecture: str = self["general.architecture"]

    def __getitem__(self, key: str) -> Any:
        value = self.get(key)
        if value is None:
            raise UserError(f"{self.path} has no {key}.")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        field = self._reader.get_field(key)
        return default if field is None else field.contents()

    def weights(self, name: str) -> Tensor:
        """Return a tensor in float32, however it is stored."""
        tensor = self.tensors[name]
        try:
            return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        except NotImplementedError as error:
            raise UserError(f"{self.path} holds {tensor.tensor_type.name} weights, which cannot be read.") from error


@contextmanager
def writing(path: Path, architecture: str) -> Iterator[gguf.GGUFWriter]:
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_bool(GGUF_MARK, True)
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def add_tensor(writer: gguf.GGUFWriter, name: str, weights: Tensor, precision: str) -> None:
    kind = gguf.GGMLQuantizationType[precision.upper()]
    if weights.ndim == 1:  # llama.cpp computes with norms and biases in float32 only
        kind = gguf.GGMLQuantizationType.F32
    elif weights.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        kind = gguf.GGMLQuantizationType.F16
    weights = weights.detach().cpu().contiguous()
    is_ready = kind == gguf.GGMLQuantizationType.F16 and weights.dtype == torch.float16  # saves a copy
    data = weights.numpy() if is_ready else gguf.quantize(weights.float().numpy(), kind)
    writer.add_tensor(name, data, raw_dtype=kind)
