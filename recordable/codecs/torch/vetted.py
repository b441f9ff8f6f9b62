"""The parts of torch that load unasked: layers, optimizers and tensor maths."""

from __future__ import annotations

from recordable.codecs.torch import private
from recordable.trust.vetted import vet

_CLASS = r"_?[A-Z]\w*(\.\w+)?"
_FUNCTIONS = set(private.tensor_function_names()) - {"from_file", "frombuffer"}

vet(
    "torch",
    "|".join(sorted(_FUNCTIONS)),
    rf"functional\.({'|'.join(sorted(_FUNCTIONS))})",
    rf"(_C\.TensorBase|Tensor)\.({'|'.join(sorted(_FUNCTIONS))})",
    r"Tensor|nn\.parameter\.(Parameter|Buffer)|return_types\.\w+",
    r"_C\._(nn|linalg|special|fft)\.[a-z]\w*",
    r"nn\.(functional|init)\.\w+",
    rf"nn\.modules\.\w+\.{_CLASS}",
    rf"nn\.utils\.(parametrizations|parametrize|prune|rnn|spectral_norm|weight_norm)\.{_CLASS}",
    rf"nn\.attention\.bias\.{_CLASS}",
    rf"optim\.\w+\.{_CLASS}",
    r"(amp|cuda\.amp|cpu\.amp)\.grad_scaler\.(GradScaler|OptState|_refresh_per_optimizer_state)",
    rf"distributions\.\w+\.{_CLASS}",
    rf"ao\.nn\.[\w.]+\.{_CLASS}",
    rf"ao\.quantization\.(observer|fake_quantize|qconfig|stubs)\.{_CLASS}",
    rf"utils\.data\.(sampler|dataset|distributed)\.{_CLASS}",
    r"utils\.data\._utils\.collate\.default_(collate|convert)",
    r"utils\.checkpoint\.checkpoint",
    r"utils\.hooks\.RemovableHandle",
)
