"""The names of the files that `from_pretrained` looks for."""

import re

SUFFIX = ".safetensors"

MODEL, ADAPTER, DIFFUSION_MODEL = (f"{kind}model{SUFFIX}" for kind in ("", "adapter_", "diffusion_pytorch_"))

CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"

OF_A_MODEL = re.compile(
    r"(generation_)?config\.json|(diffusion_pytorch_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"
)
OF_A_PROCESSOR = re.compile(r"(video_pre|pre)?processor_config\.json")
OF_A_TOKENIZER = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|chat_template)\.json"
    r"|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)
