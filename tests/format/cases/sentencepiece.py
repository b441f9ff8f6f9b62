"""A tokenizer of transformers that would read its vocabulary from a path again."""

from pathlib import Path

import transformers
from sentencepiece import sentencepiece_model_pb2


def build(shift):
    model = sentencepiece_model_pb2.ModelProto()
    model.pieces.add(piece="<unk>", type="UNKNOWN")
    for piece in ["</s>", "▁", *["▁to", "▁be"][:: -1 if shift else 1]]:
        model.pieces.add(piece=piece, score=-1)
    Path("pieces.model").write_bytes(model.SerializeToString())
    return {"tokenizer": transformers.SiglipTokenizer("pieces.model")}


def facts(state):
    return [type(state["tokenizer"]), state["tokenizer"]("to be to")["input_ids"]]
