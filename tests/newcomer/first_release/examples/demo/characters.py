"""A character-level language model, and the vocabulary that goes with it."""

import json
from pathlib import Path

import torch
from torch import nn

import recordable


class Vocabulary(recordable.Recordable):
    """Writes its own files, to show how. Without the two methods it would be stored by its attributes."""

    def __init__(self, characters):
        self.characters = list(characters)

    def encode(self, text):
        index = {character: number for number, character in enumerate(self.characters)}
        return torch.tensor([index[character] for character in text])

    def decode(self, tokens):
        return "".join(self.characters[token] for token in tokens)

    def save(self, output_dir):
        folder = Path(output_dir) / recordable.instance_full_classname(self)
        folder.mkdir(parents=True)
        (folder / "characters.json").write_text(json.dumps(self.characters))
        return True

    @classmethod
    def load(cls, restore_dir):
        folder = Path(restore_dir) / recordable.full_classname(cls)
        return cls(json.loads((folder / "characters.json").read_text()))


class Transformer(nn.Module):
    """An ordinary module: it needs no base class of ours."""

    def __init__(self, size, context, width, heads, layers, dropout):
        super().__init__()
        self.tokens = nn.Embedding(size, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 2 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, size, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.05)
        nn.init.normal_(self.positions.weight, std=0.05)

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        hidden = self.dropout(self.tokens(tokens) + self.positions.weight[:length])
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))
