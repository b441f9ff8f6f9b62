"""The distances of losses, which are lambdas."""

import importlib

import torch
from sentence_transformers import SentenceTransformer

losses = importlib.import_module("..losses", SentenceTransformer.__module__)


def build(shift):
    return {
        "triplet": getattr(losses.TripletDistanceMetric, "MANHATTAN" if shift else "COSINE"),
        "contrastive": losses.SiameseDistanceMetric.EUCLIDEAN,
    }


def facts(state):
    return [
        distance(torch.tensor([[3.0, 4]]), torch.tensor([[0.0, 1]])).item() for distance in state.values()
    ]
