"""What belongs to a stage goes to the ranks that hold that stage now, whatever their numbers. Or it is reported."""

from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.optim.lr_scheduler import LambdaLR

import recordable
from recordable import MismatchError, RestoreReport
from tests.distributed import stages
from tests.distributed.launch import on, on_ranks
from tests.distributed.stages import contents, heard, pooled, quiet


def stage_of(stage, count):
    torch.manual_seed(0)
    return stages.cut(stages.Model(), stage, count)


class Averaging(torch.optim.SGD):
    """It keeps two averages beside its `state_dict`: one by position, and one by parameter."""

    def __init__(self, parameters, shift):
        super().__init__(parameters := list(parameters))
        self.listed = [each.detach() + shift for each in parameters]
        self.keyed = {each: each.detach() + shift for each in parameters}

    def shifts(self):
        averages = self.listed, [self.keyed[each] for each in self.param_groups[0]["params"]]
        return [
            {round((a - p).mean().item()) for a, p in zip(each, self.keyed, strict=True)} for each in averages
        ]


def with_averages(where, stage_by_rank, saves):
    stage = stage_by_rank[dist.get_rank()]
    model = stage_of(stage, len(set(stage_by_rank)))
    model.stage = stage if saves else None
    state = {"model": model, "optimizer": Averaging(model.parameters(), shift=int(saves))}
    if saves:
        with quiet():
            return recordable.save(state, where, distributed=True)
    with heard():
        report = recordable.restore(state, where, attributes=True, distributed=True)
    return model.stage, state["optimizer"].shifts(), report.different


def test_a_stages_attributes_follow_it_to_other_ranks_and_are_reported_once_it_is_cut_anew(tmp_path):
    on_ranks(4, with_averages, tmp_path, [0, 0, 1, 1], True)
    for layout in ([0, 1, 0, 1], [1, 0, 1]):
        assert on_ranks(len(layout), with_averages, tmp_path, layout, False) == [
            (stage, [{1}, {1}], []) for stage in layout
        ]
    cut_anew = (None, [{0}, {1}], ["model/stage", "optimizer/listed"])
    assert on_ranks(4, with_averages, tmp_path, [0, 1, 2, 3], False) == [cut_anew] * 4


def save_logs(where):
    state = {
        "history": {} if dist.get_rank() else {"loss": [1.0]},
        "all": {"mean": 2.0},
        "scale": torch.ones(1),
    }
    recordable.save(state, where, distributed=True)


def restore_logs(where):
    is_first = dist.get_rank() == 0
    state = {
        "history": {},
        "all": {"mean": 0.0} if is_first else {},
        "scale": torch.zeros(1) if is_first else None,
    }
    with quiet():
        recordable.restore(state, where, exclude=None if is_first else ["history"], distributed=True)
        recordable.restore(state, where, distributed=True)
    return state


def test_rank_0s_own_data_stays_its_own_in_a_larger_job_and_what_all_saved_goes_to_all(tmp_path):
    on_ranks(2, save_logs, tmp_path)
    shared = {"all": {"mean": 2.0}, "scale": torch.ones(1)}
    expected = [{"history": history} | shared for history in ({"loss": [1.0]}, {}, {})]
    assert on_ranks(3, restore_logs, tmp_path) == expected


class KeyedLoader(torch.utils.data.DataLoader):
    """As torchtitan's, whose key is the place among the data-parallel ranks."""

    def __init__(self, place, position):
        super().__init__([])
        self.key, self.position = f"dp_rank_{place}", position

    def state_dict(self):
        return {self.key: self.position}

    def load_state_dict(self, state):
        self.position = state.get(self.key, self.position)


def with_a_keyed_loader(where, places, saves):
    place = places[dist.get_rank()]
    state = {"loader": KeyedLoader(place, 10 + place if saves else 0)}
    with heard() as said:
        (recordable.save if saves else recordable.restore)(state, where, distributed=True)
    return state["loader"].position, any("loader" in each for each in said)


def test_a_loader_gets_the_position_under_its_key_whichever_rank_saved_that(tmp_path):
    on_ranks(3, with_a_keyed_loader, tmp_path, [0, 1, 1], True)
    found = on_ranks(3, with_a_keyed_loader, tmp_path, [1, 0, 2], False)
    assert [position for position, _ in found] == [11, 10, 0] and found[2][1]


class Parts:
    """As torchtitan's wrapper, for a rank that runs several stages."""

    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return {name: each for part in self.parts for name, each in part.state_dict().items()}

    def load_state_dict(self, state):
        for part in self.parts:
            part.load_state_dict({name: state[name] for name in part.state_dict()})


class Optimizers(torch.optim.Optimizer):
    """And as its container of their optimizers."""

    def __init__(self, parts):
        super().__init__([each for part in parts for each in part.parameters()], {})
        self.parts, self.optimizers = parts, [torch.optim.AdamW(part.parameters()) for part in parts]

    def _each(self, function, **arguments):
        options = dcp.StateDictOptions(flatten_optimizer_state_dict=True)
        return [
            function(*pair, **arguments, options=options)
            for pair in zip(self.parts, self.optimizers, strict=True)
        ]

    def state_dict(self):
        return {
            name: each for state in self._each(dcp.get_optimizer_state_dict) for name, each in state.items()
        }

    def load_state_dict(self, state):
        self._each(dcp.set_optimizer_state_dict, optim_state_dict=state)


def with_several_parts(where, count, saves):
    size = dist.get_world_size()
    parts = [stage_of(dist.get_rank() + size * number, size * count) for number in range(count)]
    state = {"model": Parts(parts), "optimizer": (optimizers := Optimizers(parts))}
    each_part = [{"model": m, "optimizer": o} for m, o in zip(parts, optimizers.optimizers, strict=True)]
    own = list(map(id, optimizers.param_groups[0]["params"]))
    with quiet():
        if saves:
            list(map(stages.train, each_part))
        else:
            assert recordable.restore(state, where / "first", distributed=True) == RestoreReport()
        recordable.save(state, where / ("first" if saves else f"{count}"), distributed=True)
    assert list(map(id, optimizers.param_groups[0]["params"])) == own
    return pooled(list(map(contents, each_part)))


def test_containers_of_several_stages_take_another_number_of_them_and_save_again(tmp_path):
    saved = pooled(on_ranks(2, with_several_parts, tmp_path, 2, True))
    for count in (1, 3):
        assert pooled(on_ranks(2, with_several_parts, tmp_path, count, False)) == saved


class Counting(torch.optim.SGD):
    """It counts its steps in a tensor in each group, as fused optimizers do."""

    def step(self):
        super().step()
        for group in self.param_groups:
            group.setdefault("step", torch.zeros(())).add_(1)


def with_equal_groups(where, count, saves):
    model = stage_of(dist.get_rank() if dist.is_initialized() else 0, count)
    optimizer = Counting(
        [{"params": list(each.parameters())} for each in model.layers.values()], momentum=0.5
    )
    state = {"model": model, "optimizer": optimizer}
    with quiet():
        if saves:
            recordable.save(stages.train(state), where, distributed=True)
        else:
            recordable.restore(state, where, distributed=dist.is_initialized())
    return contents(stages.train(state)), {group["step"].item() for group in optimizer.param_groups}


def test_groups_with_the_same_settings_are_cut_anew_and_share_nothing(tmp_path):
    saved = pooled([each for each, _ in on_ranks(3, with_equal_groups, tmp_path, 3, True)])
    for size in (0, 2):
        results, steps = zip(*on(size, with_equal_groups, tmp_path, size or 1, False), strict=True)
        assert pooled(results) == saved and all(each == {4} for each in steps)


def tied(names):
    torch.manual_seed(0)
    layer = nn.Linear(2, 2)
    model = nn.Sequential(OrderedDict.fromkeys(names, layer))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def save_tied(where):
    recordable.save(stages.train(tied([("embed", "head")[dist.get_rank()]])), where, distributed=True)


def test_a_weight_that_two_stages_have_copies_of_restores_into_the_tied_model(tmp_path):
    on_ranks(2, save_tied, tmp_path)
    with quiet():
        recordable.restore(state := tied(["embed", "head"]), tmp_path)
    assert contents(state) == contents(stages.train(tied(["embed", "head"])))

    with pytest.warns(UserWarning, match="do not agree on the order of model"):
        recordable.load(tmp_path)
    with pytest.raises(MismatchError, match="restore their model in the same call"):
        recordable.restore(tied(["embed"])["optimizer"], tmp_path, at="optimizer")


def with_dcps_dicts(where, saves):
    model = stage_of(dist.get_rank(), 2)
    groups = [
        {"params": list(each.parameters()), "lr": 0.1 / (1 + int(name))}
        for name, each in model.layers.items()
    ]
    optimizer = torch.optim.AdamW(groups[dist.get_rank() :])
    scheduler = LambdaLR(optimizer, stages.decay)
    rates = list(scheduler.base_lrs)
    state = dict(zip(("model", "optimizer"), dcp.get_state_dict(model, optimizer), strict=True))
    with quiet():
        (recordable.save if saves else recordable.restore)(
            state | {"scheduler": scheduler}, where, distributed=True
        )
    assert scheduler.base_lrs == rates
    with heard() as said:
        recordable.save({"scheduler": scheduler.state_dict()}, where / "bare", distributed=True)
    return said


def test_a_scheduler_beside_state_dicts_keeps_each_stages_rates_and_its_bare_state_is_warned_of(tmp_path):
    on_ranks(2, with_dcps_dicts, tmp_path, True)
    (warning,), _ = on_ranks(2, with_dcps_dicts, tmp_path, False)
    assert warning.startswith("Only rank 0's scheduler is stored")
