import torch
from torch import nn
from torchao import optim, quantization

CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8 dynamic": quantization.Int8DynamicActivationInt8WeightConfig,
    "float8": quantization.Float8WeightOnlyConfig,
    "int4": lambda: quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4),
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


def train(state, steps):
    model, optimizer = state["model"], state["optimizer"]
    with torch.compiler.set_stance("force_eager"):  # Its step would need a C++ compiler, and a minute.
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.linspace(-1, 1, 128).view(2, 64)).square().sum().backward()
            optimizer.step()
    return model.weight.tolist()
