"""Small sentence-transformers models, with their losses. Nothing here comes from a hub."""

import importlib
import tempfile
from contextlib import chdir
from functools import partial

import peft
import sentence_transformers
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.cross_encoder import losses as cross_losses
from sentence_transformers.sparse_encoder import losses as sparse_losses

from tests.integrations.models.architectures import build
from tests.integrations.models.hugging_face import bpe, wordpiece
from tests.integrations.models.replay import FORMS, Case

IS_REARRANGED = hasattr(sentence_transformers, "sentence_transformer")
losses, evaluation, modules = (
    importlib.import_module(f"..{name}", SentenceTransformer.__module__)
    for name in ("losses", "evaluation", "modules" if IS_REARRANGED else "models")
)

COLUMNS = [
    ["the quick fox", "the lazy dog", "brown box", "the jug"],
    ["quick brown fox", "lazy dogs", "the box", "jugs"],
    ["the dog", "fox jumps", "over the jug", "the fox"],
]
PAIRS = list(zip(*COLUMNS[:2], strict=True))
SCORES, CLASSES = torch.tensor([1.0, 0, 1, 0]), torch.tensor([0, 1, 0, 1])


def pretrained(cls, **settings):
    """It has the same name each time, and its files are gone by the time it is saved."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        build("BertForMaskedLM").save_pretrained("bert")
        wordpiece().save_pretrained("bert")
        return cls("bert", local_files_only=True, **settings)


def encoder():
    model = pretrained(SentenceTransformer, prompts={"query": "the "})
    return model.append(modules.Dense(16, 8)).append(modules.Normalize())


def routed():
    router = modules.Router.for_query_document(
        [modules.Dense(16, 8)], [modules.Dense(16, 8), modules.Dropout()]
    )
    return pretrained(SentenceTransformer).append(router)


def static():
    return SentenceTransformer(modules=[modules.StaticEmbedding(bpe(), embedding_dim=8)])


def lora():
    model = encoder()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False))
    return model


def embed(model):
    queries, documents = model.encode_query(COLUMNS[0]), model.encode_document(COLUMNS[1])
    return model.similarity(queries, documents), model.similarity_pairwise(queries, documents)


def evaluate(model):
    embed(model)
    evaluation.EmbeddingSimilarityEvaluator(*COLUMNS[:2], SCORES.tolist())(model)


def exported(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with open(f"{folder}/README.md") as card:
            return embed(SentenceTransformer(folder, local_files_only=True)), card.readline(), embed(model)


def ranking(model):
    return losses.MultipleNegativesRankingLoss(model)


def cached(model):
    return losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)


def splade(model):
    return sparse_losses.SpladeLoss(model, sparse_losses.SparseMultipleNegativesRankingLoss(model), 0.1, 0.1)


cross_encoder = partial(pretrained, CrossEncoder, num_labels=1)
sparse_encoder = partial(pretrained, SparseEncoder)

JOBS = {
    # The model, its loss, and how many columns and which labels that takes.
    "ranking": (encoder, ranking, 3, None),
    "cached": (encoder, cached, 2, None),
    "matryoshka": (encoder, lambda model: losses.MatryoshkaLoss(model, ranking(model), [8, 4]), 2, None),
    "cached_matryoshka": (
        encoder,
        lambda model: losses.MatryoshkaLoss(model, cached(model), [8, 4]),
        2,
        None,
    ),
    "adaptive": (encoder, lambda model: losses.AdaptiveLayerLoss(model, ranking(model), -1), 2, None),
    "triplet": (encoder, losses.TripletLoss, 3, None),
    "contrastive": (encoder, losses.ContrastiveLoss, 2, SCORES),
    "hard_triplet": (encoder, losses.BatchHardTripletLoss, 1, CLASSES),
    "cosent": (encoder, losses.CoSENTLoss, 2, SCORES),
    "softmax": (encoder, lambda model: losses.SoftmaxLoss(model, 8, 2), 2, CLASSES),
    "lora_ranking": (lora, ranking, 2, None),
    "cross_entropy": (cross_encoder, cross_losses.BinaryCrossEntropyLoss, 2, SCORES),
    "cross_margin": (cross_encoder, cross_losses.MarginMSELoss, 3, SCORES),
    "splade": (sparse_encoder, splade, 2, None),
}


def training(name):
    loss = JOBS[name][1](model := JOBS[name][0]())
    optimizer = torch.optim.AdamW([each for each in loss.parameters() if each.requires_grad], lr=0.01)
    return {"model": model, "loss": loss.train(), "optimizer": optimizer}


def train(name, state, steps=2):
    model, optimizer, (*_, count, labels) = state["model"], state["optimizer"], JOBS[name]
    for _ in range(steps):
        columns = COLUMNS[:count]
        if not isinstance(model, CrossEncoder):
            columns = list(map(model.preprocess if IS_REARRANGED else model.tokenize, columns))
        loss = state["loss"].train()(columns, labels)
        (sum(loss.values()) if isinstance(loss, dict) else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    return state["loss"].state_dict()


CASES = {
    "encoder": Case(encoder, exported, evaluate, FORMS),
    "routed": Case(routed, embed),
    "static": Case(static, embed),
    "lora": Case(lora, embed),
    "cross_encoder": Case(cross_encoder, lambda model: model.predict(PAIRS)),
    "sparse_encoder": Case(sparse_encoder, lambda model: model.encode(COLUMNS[0]).to_dense()),
    **{name: Case(partial(training, name), partial(train, name), partial(train, name)) for name in JOBS},
}
