from tokenizers import Tokenizer, models, pre_tokenizers
from tokenizers.implementations import BertWordPieceTokenizer


def build(shift):
    words = {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "to": 3 + shift, "be": 4 - shift}
    tokenizer = Tokenizer(models.WordLevel(words, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return {"tokenizer": tokenizer, "wrapped": BertWordPieceTokenizer(words)}


def facts(state):
    return {name: [type(each), each.encode("to be or").ids] for name, each in state.items()}
