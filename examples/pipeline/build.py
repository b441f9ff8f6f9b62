"""Fit a message router and save all of it: python build.py CONFIG WHERE

The sentences in messages.csv are model-written and model-labelled. They show the mechanics, and measure nothing.
"""

import sys
from pathlib import Path

import pandas as pd
from embedding import embed
from pyhocon import ConfigFactory
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoTokenizer

import recordable


def main(config_file, where):
    config = ConfigFactory.parse_file(config_file)
    messages = pd.read_csv(Path(__file__).with_name("messages.csv"), dtype={"team": "category"})
    pipeline = {
        "config": config,
        "tokenizer": AutoTokenizer.from_pretrained(config["encoder.name"]),
        "encoder": AutoModel.from_pretrained(config["encoder.name"]),
        "classifier": LogisticRegression(**config["classifier"]),
        "labels": messages.groupby("team").size().reset_index(name="examples"),
    }
    vectors = embed(pipeline, messages["text"].tolist())
    pipeline["classifier"].fit(vectors, messages["team"].cat.codes)
    recordable.save(pipeline, where)
    print(f"saved {', '.join(pipeline)} in {where}")


if __name__ == "__main__":
    main(*sys.argv[1:])
