from torchdata.stateful_dataloader import StatefulDataLoader


def _loader():
    return StatefulDataLoader(list(range(8)), 2)


def load_options():
    return {"provide": {"loader": _loader()}}


def build(shift):
    batches = iter(loader := _loader())
    for _ in range(2 + shift):
        next(batches)
    return {"loader": loader}


def facts(state):
    """A loader that was only iterated would start again, so a new one takes the position."""
    loader = _loader()
    loader.load_state_dict(state["loader"].state_dict())
    return [batch.tolist() for batch in loader]
