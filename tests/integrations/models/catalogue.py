"""Round-trip every architecture that transformers can build from its default config, without weights."""

import sys

import torch
import transformers
from transformers.models.auto import modeling_auto

import recordable
from tests.integrations.models.replay import watch

_LIMITS = dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"], 4)
_LIMITS |= {"encoder_layers": 4, "decoder_layers": 4}
_LIMITS |= dict.fromkeys(["num_experts", "n_routed_experts", "num_local_experts"], 16)


def shrunk(config):
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PretrainedConfig):
            shrunk(value)
        elif name in _LIMITS and type(value) is int:
            setattr(config, name, min(value, _LIMITS[name]))
    return config


def models():
    names = {**modeling_auto.MODEL_MAPPING_NAMES, **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    for name in sorted({each if isinstance(each, str) else each[0] for each in names.values()}):
        try:
            cls = getattr(transformers, name)
            with torch.device("meta"):
                model = cls(shrunk(cls.config_class()))
        except Exception:  # It needs a config of its own, another package or a download.
            continue
        yield model


def main():
    watch([], ports=())
    loaded, failures = 0, []
    for model in models():
        try:
            assert recordable.loads(recordable.dumps(model)).state_dict().keys() == model.state_dict().keys()
            loaded += 1
        except Exception as error:
            failures.append(f"{type(model).__name__}: {error}")
    print(f"{loaded} architectures loaded")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
