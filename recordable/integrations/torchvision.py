"""torchvision's models and transforms only need an allowlist. It leaves out the weight enums, which download."""

from recordable.trust.allowlist import allow

__all__: list[str] = []

_CLASS = r"(?!\w*Weights)_?[A-Z]\w*"

allow(
    "torchvision",
    rf"models\.(?!_api\.|feature_extraction\.)(\w+\.)+{_CLASS}",
    rf"ops\.\w+\.{_CLASS}",
    r"ops\.boxes\.\w*box_iou",
    rf"transforms\.(transforms|autoaugment|_presets|v2\._\w+)\.{_CLASS}",
    r"transforms\.functional\.InterpolationMode",
)
