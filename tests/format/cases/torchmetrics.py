import torch
from torchmetrics import MeanMetric


def build(shift):
    metric = MeanMetric()
    metric.persistent(True)
    metric.update(torch.tensor([1.0, 2 + shift]))
    return {"metric": metric}


def facts(state):
    state["metric"].update(torch.tensor([4.0, 8]))
    return [type(state["metric"]), state["metric"].compute().item()]
