"""How to build and call each class in `torch.nn`."""

import re

import torch
from torch import nn

ALL = {
    name: cls
    for name, cls in vars(nn).items()
    if isinstance(cls, type) and issubclass(cls, nn.Module) and not name.startswith("_")
}


def rand(*shape):
    return torch.rand(*shape) + 0.1


def image(dimensions):
    return rand(2, 4, *[6] * dimensions)


def labels(*shape):
    return torch.randint(4, shape)


def signs(*shape):
    return torch.randint(2, shape) * 2.0 - 1


def pooled(dimensions):
    return getattr(nn, f"MaxPool{dimensions}d")(2, return_indices=True)(image(dimensions))


def encoder_layer():
    return nn.TransformerEncoderLayer(4, 2, 8)


def decoder_layer():
    return nn.TransformerDecoderLayer(4, 2, 8)


def nothing(d):
    return ()


def one_image(d):
    return (image(d or 2),)


def matrices(count):
    return lambda d: [rand(3, 4) / 2 for _ in range(count)]


def sequences(count):
    return lambda d: [rand(5, 2, 4) for _ in range(count)]


def given(*arguments):
    return lambda d: arguments


# A pattern of names; then the constructor's arguments and the inputs, each from the number of dimensions.
# Inputs of None mean that the class has no `forward`.
_RECIPES = [
    (r"Lazy(Batch|Instance)Norm\dd", nothing, one_image),
    (r"LazyConv(Transpose)?\dd", given(3, 2), one_image),
    (r"LazyLinear", given(3), one_image),
    (r"Conv(Transpose)?\dd", given(4, 3, 2), one_image),
    (r"InstanceNorm\dd", given(4, 1e-5, 0.1, True, True), one_image),
    (r"BatchNorm\dd|SyncBatchNorm|PReLU", given(4), one_image),
    (r"MaxUnpool\dd", given(2), pooled),
    (r"FractionalMaxPool\dd", given(2, 3), one_image),
    (r"LPPool\dd|ConstantPad\dd|Threshold", given(2, 2), one_image),
    (r"\w+(Pool|Pad)\dd|PixelShuffle|PixelUnshuffle|ChannelShuffle|Unfold", given(2), one_image),
    (r"LocalResponseNorm|CrossMapLRN2d", given(3), one_image),
    (r"GroupNorm", given(2, 4), one_image),
    (r"LayerNorm|RMSNorm", given(6), one_image),
    (r"Upsampl\w+", given(9), one_image),
    (r"(Log)?Softm(ax|in)", given(1), one_image),
    (r"Unflatten", given(1, (2, 2)), one_image),
    (r"Fold", given((3, 3), 2), lambda d: [rand(2, 8, 4)]),
    (r"Linear", given(6, 3), one_image),
    (r"Bilinear", given(4, 4, 3), matrices(2)),
    (r"Embedding(Bag)?", given(4, 3), lambda d: [labels(2, 5)]),
    (r"RNN|LSTM|GRU", given(4, 3, 2), sequences(1)),
    (r"(RNN|LSTM|GRU)Cell", given(4, 3), matrices(1)),
    (r"RNNBase", given("LSTM", 4, 3), None),
    (r"RNNCellBase", given(4, 3, True, 2), None),
    (r"MultiheadAttention", given(4, 2), sequences(3)),
    (r"Transformer", given(4, 2, 1, 1, 8), sequences(2)),
    (r"TransformerEncoderLayer", given(4, 2, 8), sequences(1)),
    (r"TransformerDecoderLayer", given(4, 2, 8), sequences(2)),
    (r"TransformerEncoder", lambda d: (encoder_layer(), 2), sequences(1)),
    (r"TransformerDecoder", lambda d: (decoder_layer(), 2), sequences(2)),
    (r"Sequential", lambda d: (nn.Linear(6, 3), nn.Dropout()), one_image),
    (r"DataParallel", lambda d: [nn.Linear(6, 3)], one_image),
    (r"ModuleList", lambda d: [[nn.Linear(6, 3), nn.ReLU()]], None),
    (r"ModuleDict", lambda d: [{"b": nn.Linear(6, 3), "a": nn.ReLU()}], None),
    (r"ParameterList", lambda d: [[rand(2), rand(3)]], None),
    (r"ParameterDict", lambda d: [{"b": rand(2), "a": rand(3)}], None),
    (r"Module|Container", nothing, None),
    (r"AdaptiveLogSoftmaxWithLoss", given(4, 4, [2], 2.0), lambda d: [rand(3, 4), labels(3)]),
    (r"LinearCrossEntropyLoss", given(4, 4), lambda d: [rand(3, 4), labels(3)]),
    (r"(NLL|CrossEntropy)Loss", lambda d: [rand(4)], lambda d: [rand(3, 4), labels(3)]),
    (r"NLLLoss2d", nothing, lambda d: [image(2), labels(2, 6, 6)]),
    (r"MultiMarginLoss", nothing, lambda d: [rand(3, 4), labels(3)]),
    (r"MultiLabelMarginLoss", nothing, lambda d: [rand(3, 4), labels(3, 4)]),
    (r"CosineEmbeddingLoss", nothing, lambda d: [rand(3, 4), rand(3, 4), signs(3)]),
    (r"CTCLoss", nothing, lambda d: [rand(5, 2, 5), labels(2, 2) + 1, (5, 5), (2, 2)]),
    (r"TripletMargin\w*Loss|GaussianNLLLoss|MarginRankingLoss", nothing, matrices(3)),
    (r"\w+Loss|CosineSimilarity|PairwiseDistance", nothing, matrices(2)),
    (r"\w+", nothing, one_image),  # Activations and dropout. A new class that needs more fails here.
]


def _recipe(name):
    _, arguments, inputs = next(each for each in _RECIPES if re.fullmatch(each[0], name))
    dimensions = re.search(r"(\d)d$", name)
    return arguments, inputs, int(dimensions[1]) if dimensions else 0


def build(name):
    arguments, _, dimensions = _recipe(name)
    return ALL[name](*arguments(dimensions))


def call(name, module):
    _, inputs, dimensions = _recipe(name)
    return module(*inputs(dimensions)) if inputs else None
