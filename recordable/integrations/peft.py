"""PEFT models are ordinary modules, base and adapters together. They only need vetting."""

from recordable.trust.allowlist import allow
from recordable.trust.versions import watch_version

__all__: list[str] = []

_CLASS = r"_?[A-Z]\w*"

allow(
    "peft",
    rf"(peft_model|mixed_model|config|utils\.peft_types)\.{_CLASS}",
    r"peft_model\.\w+\.(prepare_inputs_for_generation|_prepare_encoder_decoder_kwargs_for_generation)",
    rf"tuners\.\w+\.(config|layer|model|dora|variants|router)\.{_CLASS}",
    r"tuners\.shira\.mask_functions\.random_mask",
    r"tuners\._buffer_dict\.BufferDict",
    r"utils\.other\.(ModulesToSaveWrapper|TrainableTokensWrapper)",
)
watch_version("peft", 2)
