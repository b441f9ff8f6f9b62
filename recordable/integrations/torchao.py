"""torchao's tensors follow torch's own protocol for subclasses, and its layers are ordinary modules."""

from __future__ import annotations

from typing import Any

from torchao.quantization.qat import IntxFakeQuantizer

from recordable.codecs.torch.modules import ModuleCodec
from recordable.engine.registry import route
from recordable.trust.allowlist import allow
from recordable.trust.versions import watch_version

__all__: list[str] = []

_RANGE = ("scale", "zero_point")


class FakeQuantizerCodec(ModuleCodec):
    """Unless it is learned, the range is in plain attributes. A static one is set by the first input."""

    types = (IntxFakeQuantizer,)

    def module_state(self, obj: Any) -> Any:
        state = super().module_state(obj)
        # A dynamic one is that of the last batch, and the next call works out another.
        return state | dict.fromkeys(state.keys() & _RANGE) if obj.config.is_dynamic else state

    def is_progress(self, live: Any, name: str) -> bool:
        return name in _RANGE


route(FakeQuantizerCodec())

_CLASS = r"_?[A-Z]\w*"

allow(
    "torchao",
    rf"quantization\.({_CLASS}|(granularity|quant_primitives|quantize_(\.[a-z0-9_]+)+)\.{_CLASS})",
    r"quantization\.quant_api\.[A-Z]\w*Config",
    r"quantization\.linear_quant_modules\.\w+Linear",
    rf"quantization\.qat\.(fake_quantize_config|fake_quantizer|affine_fake_quantized_tensor)\.{_CLASS}",
    r"quantization\.qat\.(linear\.\w+Linear|embedding\.\w+Embedding|api\.(\w+Config|QATStep))",
    rf"float8\.(config|inference|float8_linear|float8_training_tensor|fsdp_utils)\.{_CLASS}",
    rf"optim\.(adam|subclass_4bit|subclass_8bit|subclass_fp8)\.{_CLASS}",
    # What earlier releases, such as 0.14, quantize to: tensors, their layouts, and functions for the activations.
    rf"dtypes\.(affine_quantized_tensor|nf4tensor|utils|(uintx|floatx)\.\w+_(layout|tensor))\.{_CLASS}",
    r"quantization\.(linear_activation_(quantized_tensor|scale)|weight_tensor_linear_activation_quantization)"
    r"\.\w+(Tensor|Metadata)",
    r"quantization\.quant_api\.(_(u?int[48]|float8)_\w+_quant(_noop_decode|_sparse)?|_input_activation_quant_func_fp8)",
)
watch_version("torchao", 2)
