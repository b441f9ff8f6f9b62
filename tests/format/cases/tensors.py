"""Tensors of every dtype that safetensors has and of some that it lacks, in every layout."""

import torch
from torch import nn

from tests.format import parts
from tests.format.making import ramp

DTYPES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)


def build(shift):
    base, unsaved = ramp(3, 4, start=shift), ramp(8, start=shift)
    marked = ramp(2, start=shift).as_subclass(parts.Marked)
    marked.mark = "kept"
    matrix = torch.tensor([[0.0, 1 + shift], [2, 0]])
    return {
        "dtypes": {name: ramp(2, 3, start=shift, dtype=getattr(torch, name)) for name in DTYPES},
        "scalar": torch.tensor(2.5 + shift),
        "empty": torch.zeros(0, 3),
        "base": base,
        "views": [base[1], base.T, base[:, 1::2]],
        "overlapping": [unsaved[1:5], unsaved[3:7]],
        "transposed": ramp(2, 3, start=shift).T,
        "expanded": ramp(2, start=shift).expand(3, 2),
        "two_blocks": ramp(1024 * 1024 + 8, start=shift, dtype=torch.uint8),
        "parameter": nn.Parameter(ramp(2, start=shift)),
        "subclass": marked,
        "meta": torch.empty(2, 3, device="meta").T,
        "lazy": nn.UninitializedParameter(),
        "sparse": [matrix.to_sparse(), matrix.to_sparse_csr()],
        "nested": torch.nested.nested_tensor([ramp(1, start=shift), ramp(2)], layout=torch.jagged),
        "values": [torch.bfloat16, torch.channels_last, torch.device("cuda:1"), torch.Size([2, shift])],
        "generator": torch.Generator().manual_seed(7 + shift),
    }


def facts(state):
    strided = [*state["views"], state["transposed"], state["expanded"], state["meta"]]
    first, second = state["overlapping"]
    return state | {
        "strides": [each.stride() for each in strided],
        "offsets": [view.data_ptr() - state["base"].data_ptr() for view in state["views"]],
        "overlap": second.data_ptr() - first.data_ptr(),
        "subclass": [type(state["subclass"]), state["subclass"].tolist(), state["subclass"].mark],
        "meta": [state["meta"].device, state["meta"].shape],
        "lazy": type(state["lazy"]),
        "sparse": [[each.layout, each.to_dense()] for each in state["sparse"]],
        "nested": [state["nested"].layout, [each.tolist() for each in state["nested"].unbind()]],
        "generator": torch.randint(1000, [4], generator=state["generator"]),
    }
