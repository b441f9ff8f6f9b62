"""timm's models are ordinary modules. They only need an allowlist, which leaves out its loaders and hub code."""

from recordable.trust.allowlist import allow
from recordable.trust.versions import watch_version

__all__: list[str] = []

_CLASS = r"_?[a-z]?[A-Z]\w*"

allow(
    "timm",
    rf"models\.([a-z]\w*|_efficientnet_blocks|_features)\.{_CLASS}",
    r"models\.fasternet\.Partial_conv3\.forward_\w+",
    rf"(layers|loss|optim|scheduler)\.\w+\.{_CLASS}",
    r"layers\.activations(_me)?\.[a-z]\w*",
    r"utils\.model_ema\.ModelEmaV[23]",
)
watch_version("timm", 2)
