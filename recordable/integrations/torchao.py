"""torchao's tensors follow torch's own protocol for subclasses. They only need a place on the allowlist."""

from recordable.trust.allowlist import allow
from recordable.trust.versions import watch_version

__all__: list[str] = []

_CLASS = r"_?[A-Z]\w*"

allow(
    "torchao",
    rf"quantization\.({_CLASS}|(granularity|quant_primitives|quantize_(\.[a-z0-9_]+)+)\.{_CLASS})",
    rf"float8\.(config|inference|float8_linear|float8_training_tensor|fsdp_utils)\.{_CLASS}",
    rf"optim\.(adam|subclass_4bit|subclass_8bit|subclass_fp8)\.{_CLASS}",
)
watch_version("torchao", 2)
