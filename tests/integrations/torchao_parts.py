import torch
from torch import nn
from torchao import float8, optim, quantization
from torchao.quantization import qat

CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8 dynamic": quantization.Int8DynamicActivationInt8WeightConfig,
    "float8": quantization.Float8WeightOnlyConfig,
    "int4": lambda: quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4),
    "int4 dynamic": lambda: quantization.Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4),
    "asymmetric": lambda: quantization.Int8DynamicActivationInt8WeightConfig(
        act_mapping_type=quantization.MappingType.ASYMMETRIC
    ),
}
if hasattr(quantization, "UIntXWeightOnlyConfig"):  # Later releases have dropped these.
    CONFIGS |= {
        "uint4": lambda: quantization.UIntXWeightOnlyConfig(torch.uint4, 32),
        "float8, version 1": lambda: quantization.Float8WeightOnlyConfig(version=1),
        "int4, version 1": lambda: quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4, version=1),
    }
OPTIMIZERS = {"8-bit": optim.Adam8bit, "4-bit": optim.AdamW4bit, "float8": optim.AdamWFp8}


def quantized(name, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))
    quantization.quantize_(model, CONFIGS[name]())
    return model


def outputs(model):
    return model(torch.linspace(-1, 1, 64).view(2, 32)).tolist()


def training(name, seed):
    """The weight is large enough for its moments to be quantized, and the bias is not."""
    torch.manual_seed(seed)
    model = nn.Linear(64, 64)
    return {"model": model, "optimizer": OPTIMIZERS[name](model.parameters(), lr=0.01)}


def _prepare(model, base=None, **settings):
    weights = None if base else qat.IntxFakeQuantizeConfig(torch.int4, group_size=32, **settings)
    quantization.quantize_(model, qat.QATConfig(base, weight_config=weights, step="prepare"))


def _learn_ranges(model):
    _prepare(model, is_dynamic=False, range_learning=True, zero_point_precision=torch.float32)
    qat.initialize_fake_quantizers(model, (torch.ones(2, 64),))


PREPARATIONS = {
    "dynamic ranges": lambda model: _prepare(model, CONFIGS["int4 dynamic"]()),
    "static ranges": lambda model: _prepare(model, is_dynamic=False),
    "learned ranges": _learn_ranges,
    "fake float8": lambda model: _prepare(model, quantization.Float8DynamicActivationFloat8WeightConfig()),
    "quantizer": lambda model: qat.Int8DynActInt4WeightQATQuantizer(32).prepare(model),
    "float8 training": lambda model: float8.convert_to_float8_training(
        model, config=float8.Float8LinearConfig(emulate=True)
    ),
}


def aware_training(name, seed):
    torch.manual_seed(seed)
    PREPARATIONS[name](holder := nn.Sequential(nn.Linear(64, 64, bias=False)))
    return {"model": holder[0], "optimizer": torch.optim.AdamW(holder.parameters(), lr=0.01)}


def train(state, steps):
    model, optimizer = state["model"], state["optimizer"]
    with torch.compiler.set_stance("force_eager"):  # Its step would need a C++ compiler, and a minute.
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.linspace(-1, 1, 128).view(2, 64)).square().sum().backward()
            optimizer.step()
    return model.weight.tolist()
