"""Route messages with a saved pipeline, with no hub and no model-building code: python predict.py WHERE TEXT..."""

import sys

from embedding import embed

import recordable


def main(where, *texts):
    pipeline = recordable.load(where)
    chances = pipeline["classifier"].predict_proba(embed(pipeline, list(texts)))
    for text, row in zip(texts, chances, strict=True):
        print(f"{pipeline['labels']['team'][row.argmax()]} ({row.max():.2f}): {text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
