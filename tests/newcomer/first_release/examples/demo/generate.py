"""Write text with a trained model, from its folder alone: python generate.py WHERE [STORAGE_OPTIONS_AS_JSON]"""

import json
import sys

import torch

import recordable


@torch.no_grad()
def main(where, storage_options="{}"):
    pipeline = recordable.load(where, storage_options=json.loads(storage_options))
    model, vocabulary = pipeline["averaged"].eval(), pipeline["vocabulary"]

    torch.manual_seed(0)
    tokens = vocabulary.encode("The function ").tolist()
    for _ in range(200):
        logits = model(torch.tensor([tokens[-pipeline["config"]["model.context"] :]]))[0, -1]
        tokens.append(torch.multinomial((logits / 0.5).softmax(0), 1).item())
    print(vocabulary.decode(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
