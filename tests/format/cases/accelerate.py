from accelerate import PartialState
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader


def build(shift):
    PartialState(cpu=True)
    loader = prepare_data_loader(
        DataLoader(range(8), 2, shuffle=True), use_seedable_sampler=True, data_seed=5 + shift
    )
    loader.set_epoch(2 + shift)
    return {"loader": loader}


def facts(state):
    """`load` gives a loader's position as a dict."""
    if isinstance(loader := state["loader"], dict):
        return [loader["epoch"], loader["seed"]]
    return [loader.iteration, loader.get_sampler().initial_seed]
