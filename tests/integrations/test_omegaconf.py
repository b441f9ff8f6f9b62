import copy
import dataclasses
import json
import math
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Optional

import pytest
import torch
from torch import nn

import recordable
from tests.cli.commands import cli
from tests.codecs.likeness import NOTHING_TO_REPORT, assert_same, copy_of, restored
from tests.format import goldens
from tests.processes import run, run_code

omegaconf = pytest.importorskip("omegaconf")
yaml = pytest.importorskip("yaml")
OmegaConf, DictConfig, ListConfig = omegaconf.OmegaConf, omegaconf.DictConfig, omegaconf.ListConfig
create, written = OmegaConf.create, OmegaConf.to_container
Mode = goldens.case("omegaconf").Mode

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXTS = [
    *(
        "1e-3",
        "1E5",
        "no",
        "y",
        "on",
        "010",
        "0o7",
        "0x1f",
        "1_000",
        "1:30",
        ".5",
        "1.",
        ".nan",
        "null",
        "~",
        "",
    ),
    *("2024-01-01", "<<", "=", "- a", "a: b", " a ", "#", "!!python/name:os.system", "$", "é 模型 🙂", "???"),
    *("a\nb\n", "a\r\n\x85\u2028\t\x00\ufeff", "${a.b}", r"\${a}", r"\\${a}", "${oc.env:HOME,'a b'}"),
]
NUMBERS = [1e-3, 1e-8, 1e22, 1.0, -0.0, math.inf, -math.inf, math.nan, 1, 2**70, True, None]
TRAPS = {
    "values": [*TEXTS, *NUMBERS, b"\xff\x00", [], {}, [[{"a": []}]]],
    "keys": dict.fromkeys([*TEXTS, 1, 2.5, False, b"key", "1", "a.b", "a/b", "$id"], 0),
}


@dataclasses.dataclass
class Sgd:
    rate: float = 0.1


@dataclasses.dataclass
class Lion(Sgd):
    pass


@dataclasses.dataclass(frozen=True)
class Frozen:
    seed: int = 1


@dataclasses.dataclass
class Schema:
    name: str = "???"
    epochs: int = "${oc.env:RECORDABLE_EPOCHS,3}"
    mode: Mode = Mode.FAST
    folder: Path = Path("data")
    size: int | str | None = "auto"
    betas: tuple[float, ...] = (0.9, 0.99)
    by_mode: dict[Mode, list[Optional[Sgd]]] = dataclasses.field(  # noqa: UP045
        default_factory=lambda: {Mode.EXACT: [None, Lion()]}
    )
    optimizer: Sgd = dataclasses.field(default_factory=Sgd)
    later: Sgd | None = None
    needed: list[int] = "???"
    frozen: Frozen = Frozen()
    anything: Any = 1


def holding(cfg):
    module = nn.Linear(1, 1)
    module.cfg = cfg
    return module


def hydra_like(width=8, rate=0.1, **more):
    cfg = create({"width": width, "rate": rate, "model": {"width": "${width}", "sizes": [1, width]}, **more})
    OmegaConf.set_struct(cfg, True)
    return cfg


def stored_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def resolver():
    """Register one for the length of a test."""
    names = []

    def register(name, function, **options):
        OmegaConf.register_new_resolver(name, function, **options)
        names.append(name)

    yield register
    for name in names:
        OmegaConf.clear_resolver(name)


# Saving and loading.


def test_every_key_and_value_comes_back_exactly(tmp_path):
    cfg = create(TRAPS | {Mode.FAST: Mode.EXACT, "path": Path("a/b"), "surrogate": "\udc80"})
    assert_same(written(cfg), written(copy_of(cfg)))
    live = create({"values": [1], "keys": None})
    assert restored(live, cfg, tmp_path) == NOTHING_TO_REPORT
    assert_same(written(cfg), written(live))


def test_the_yaml_file_means_the_same_to_omegaconf_and_to_safe_yaml(tmp_path):
    recordable.save({"cfg": create(TRAPS)}, tmp_path)
    (file,) = tmp_path.rglob("config.yaml")
    assert repr(written(OmegaConf.load(file))) == repr(yaml.safe_load(file.read_bytes())) == repr(TRAPS)


def test_the_yaml_file_reads_as_a_person_would_write_it(tmp_path):
    values = {
        "b": "${a}",
        "a": "???",
        "name": "模型",
        "mode": Mode.FAST,
        "path": Path("x"),
        "f": torch.ones(1),
    }
    recordable.save(create(values, flags={"allow_objects": True}), tmp_path)
    assert (tmp_path / "omegaconf.dictconfig.DictConfig/config.yaml").read_text(encoding="utf-8") == (
        "b: ${a}\na: ???\nname: 模型\nmode: FAST\npath: x\nf: <torch.Tensor>\n"
    )


@pytest.mark.parametrize("cls", [DictConfig, ListConfig])
@pytest.mark.parametrize("content", [None, "???", "${a}"])
def test_a_config_without_entries_comes_back(cls, content, tmp_path):
    loaded = copy_of(cls(content))
    assert (type(loaded), written(loaded)) == (cls, content)
    assert restored(holding(cls(content)), holding(cls(content)), tmp_path) == NOTHING_TO_REPORT
    assert cli("diff", tmp_path, tmp_path).out == "No differences\n"


def test_flags_are_loaded_and_a_part_takes_along_those_that_it_inherits():
    cfg = hydra_like()
    OmegaConf.set_readonly(cfg.model, True)
    OmegaConf.set_readonly(cfg.model.sizes, False)
    loaded = copy_of(cfg)
    assert [OmegaConf.is_readonly(each) for each in (loaded, loaded.model, loaded.model.sizes)] == [
        None,
        True,
        False,
    ]
    assert OmegaConf.is_struct(loaded) and OmegaConf.is_struct(copy_of(cfg.model))


def test_a_structured_config_keeps_its_classes_and_its_checks():
    cfg = OmegaConf.structured(Schema(optimizer=Lion()))
    loaded = copy_of(cfg)
    assert_same(written(cfg), written(loaded))
    for key, bad in [
        ("epochs", "x"),
        ("mode", "SLOW"),
        ("size", 0.5),
        ("later", 1),
        ("needed", ["x"]),
        ("rate", 1),
    ]:
        with pytest.raises(omegaconf.errors.OmegaConfBaseException):
            loaded[key] = bad
    assert OmegaConf.is_readonly(loaded.frozen)
    for each in (cfg, loaded):
        each.name, each.needed, each.later, each.size, each.anything = 5, ["1"], Sgd(), None, [1]
        each.by_mode["FAST"] = [Sgd(rate=1)]
    assert_same(OmegaConf.to_object(cfg), OmegaConf.to_object(loaded))


def test_at_reaches_into_a_config_and_resolves_nothing(tmp_path):
    recordable.save({"cfg": hydra_like(output="???")}, tmp_path)
    assert recordable.load(tmp_path, at="cfg.model").width == 8
    assert recordable.load(tmp_path, at="cfg/model/width") == "${width}"
    assert recordable.load(tmp_path, at="cfg/model/sizes/1") == 8
    live = create({"width": 8, "model": {}})
    assert recordable.restore(live.model, tmp_path, at="cfg/model") == NOTHING_TO_REPORT
    assert live.model == {"width": 8, "sizes": [1, 8]}


# Restoring.


def test_restore_fills_the_parts_that_the_script_holds_and_keeps_the_flags(tmp_path):
    cfg = hydra_like(4, 0.5)
    OmegaConf.set_readonly(cfg, True)
    model, sizes, state = cfg.model, cfg.model.sizes, {"cfg": cfg}
    saved = create(written(hydra_like(new={"deep": [{"a": "${rate}"}]})))
    saved.model.sizes.append(3)
    assert restored(state, {"cfg": saved}, tmp_path) == NOTHING_TO_REPORT
    assert state["cfg"] is cfg and cfg.model is model and model.sizes is sizes
    assert (model.width, sizes, cfg.new.deep[0].a) == (8, [1, 8, 3], 0.1)
    assert OmegaConf.is_struct(cfg.new) and OmegaConf.is_readonly(cfg.new)


def test_a_new_key_is_dropped_as_from_a_dict_but_a_struct_keeps_and_reports_it(tmp_path):
    live = create({"a": 0, "new": 1})
    assert restored(live, create({"a": 1}), tmp_path) == NOTHING_TO_REPORT
    assert live == {"a": 1}
    with pytest.warns(UserWarning, match="not as they were saved: cfg/new"):
        report = restored(state := {"cfg": hydra_like(4, new=1)}, {"cfg": hydra_like()}, tmp_path)
    assert report.different == ["cfg/new"] and state["cfg"] == hydra_like(new=1)


def test_a_part_that_has_to_give_way_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="replaced by new objects: model"):
        report = restored(live := create({"model": {"a": 1}}), create({"model": [1]}), tmp_path)
    assert report.replaced == ["model"] and isinstance(live.model, ListConfig) and live.model == [1]


def test_selectors_reach_single_keys(tmp_path):
    live, saved = {"cfg": hydra_like(4, 0.5, new=1)}, {"cfg": hydra_like()}
    assert restored(live, saved, tmp_path, only=["cfg.model.sizes"]) == NOTHING_TO_REPORT
    assert (live["cfg"].width, live["cfg"].model.sizes) == (4, [1, 8])
    assert restored(live, saved, tmp_path, exclude=["cfg/rate", "cfg/new"]) == NOTHING_TO_REPORT
    assert live["cfg"] == hydra_like(8, 0.5, new=1)


def test_a_mismatch_elsewhere_leaves_the_config_unchanged(tmp_path):
    live = {"cfg": hydra_like(4), "weight": torch.ones(1)}
    with pytest.raises(recordable.MismatchError, match="weight"):
        restored(live, {"cfg": hydra_like(), "weight": torch.ones(2)}, tmp_path)
    assert live["cfg"] == hydra_like(4)


def test_restore_brings_back_the_saved_classes_and_keeps_types_that_were_not_saved(tmp_path):
    saved = OmegaConf.structured(Schema("a", optimizer=Lion(0.5), later=Lion(), size=2, needed=[1]))
    live = OmegaConf.structured(Schema)
    assert restored(live, saved, tmp_path) == NOTHING_TO_REPORT
    assert_same(OmegaConf.to_object(saved), OmegaConf.to_object(live))
    live = OmegaConf.structured(Sgd)
    assert restored(live, create({"rate": 0.5}), tmp_path) == NOTHING_TO_REPORT
    live.rate = "2"
    assert_same(Sgd(2.0), OmegaConf.to_object(live))


def test_a_dataclass_that_cannot_be_imported_still_restores(tmp_path):
    @dataclasses.dataclass
    class Local:
        rate: float = 0.1

    with pytest.warns(UserWarning, match="will not find"):
        recordable.save(OmegaConf.structured(Local(0.5)), tmp_path)
    live = OmegaConf.structured(Local)
    assert recordable.restore(live, tmp_path) == NOTHING_TO_REPORT
    assert OmegaConf.to_object(live) == Local(0.5)


def test_objects_in_a_config_are_stored_and_filled_like_any_others(tmp_path):
    def build(scale):
        model = nn.Linear(1, 1)
        nn.init.constant_(model.weight, scale)
        values = {
            "parts": [model],
            "dtype": torch.float16,
            "mean": torch.full([2], scale),
            "f": lambda: scale,
        }
        return create(values, flags={"allow_objects": True})

    live = build(1.0)
    model, mean = live.parts[0], live.mean
    with pytest.warns(UserWarning, match="Saved without f"):
        assert restored(live, build(2.0), tmp_path) == NOTHING_TO_REPORT
    assert live.parts[0] is model and live.mean is mean
    assert (model.weight.item(), mean.tolist(), live.f()) == (2, [2, 2], 1)
    loaded = recordable.load(tmp_path, provide={"f": len})
    loaded.more = object()
    assert (loaded.parts[0].weight.item(), loaded.dtype, loaded.f) == (2, torch.float16, len)


def test_one_live_config_never_silently_takes_two_stored_ones(tmp_path):
    cfg = hydra_like(4)
    with pytest.warns(UserWarning, match="replaced by new objects: best"):
        restored(live := {"cfg": cfg, "best": cfg}, {"cfg": hydra_like(), "best": hydra_like(2)}, tmp_path)
    assert (cfg.width, live["best"].width) == (8, 2)
    with pytest.warns(UserWarning, match="not as they were saved"):
        saved = {"cfg": hydra_like(), "best": hydra_like(2).model.sizes}
        assert restored({"cfg": cfg, "best": cfg.model.sizes}, saved, tmp_path).different


def test_a_modules_own_config_is_kept_and_reported_unless_attributes_are_restored(tmp_path):
    for cfg in (hydra_like(4), hydra_like(new=1)):
        with pytest.warns(UserWarning, match="attributes=True"):
            assert restored(holding(cfg), holding(hydra_like()), tmp_path).different == ["cfg"]
    live = holding(cfg := hydra_like(4))
    assert recordable.restore(live, tmp_path, attributes=True) == NOTHING_TO_REPORT
    assert live.cfg is cfg and cfg.width == 8


# Parts of a config.


@pytest.mark.parametrize("order", [1, -1])
def test_a_part_that_is_stored_with_its_whole_stays_a_part_of_it(order, tmp_path):
    def build(width):
        cfg = hydra_like(width)
        return dict([("sizes", cfg.model.sizes), ("model", holding(cfg.model)), ("cfg", cfg)][::order])

    live = build(4)
    assert restored(live, build(8), tmp_path) == NOTHING_TO_REPORT
    for state in (live, recordable.load(tmp_path)):
        assert state["model"].cfg is state["cfg"].model and state["sizes"] is state["cfg"].model.sizes
        assert state["model"].cfg.width == 8
    assert recordable.load(tmp_path, at="model").cfg.width == 8


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("holder", [holding, lambda part: SimpleNamespace(cfg=part)])
@pytest.mark.parametrize(("exclude", "depth"), [("cfg", 4), ("cfg/model", 4), ("cfg.model.noise", 8)])
def test_what_is_excluded_is_not_restored_through_a_holder_of_a_part(exclude, depth, holder, order, tmp_path):
    def build(size):
        cfg = create({"model": {"noise": size, "depth": size}})
        return dict([("cfg", cfg), ("model", holder(cfg.model))][::order])

    with pytest.warns(UserWarning, match="not as they were saved: model/cfg"):
        restored(live := build(4), build(8), tmp_path, exclude=[exclude], attributes=True)
    assert live["model"].cfg is live["cfg"].model and live["cfg"].model == {"noise": 4, "depth": depth}


REFERENCES = [
    *(
        "${width}",
        "${..width}",
        "${.own}",
        "${model.own}",
        "${ alias.depth }",
        "${data[${which}]}",
        "${data}",
    ),
    *("${data.${which}}", "${layers[1].size}", "${layers.1}", "w${width}-${chain}", "${twice:${width}}"),
]


@pytest.mark.parametrize("copied", ["nothing", "the part", "its parent"])
@pytest.mark.parametrize("text", REFERENCES)
def test_a_part_alone_takes_along_just_what_its_interpolations_need(text, copied, resolver, tmp_path):
    resolver("twice", lambda number: 2 * number)
    values = {
        "width": 8,
        "which": "depth",
        "alias": "${data}",
        "chain": "${data.depth}",
        "data": {"depth": 2},
    }
    values |= {"layers": ["hunter2", {"size": "${width}"}], "password": "hunter2"}
    inner = {"own": 2, "value": text.replace("${.", "${..") if ".." in text else text}
    cfg = create(values | {"model": {"own": 1, "inner": inner}})
    part = (copy.deepcopy(cfg.model) if copied == "its parent" else cfg.model).inner
    part = copy.deepcopy(part) if copied == "the part" else part
    assert restored({"part": part}, {"part": part}, tmp_path) == NOTHING_TO_REPORT
    loaded = recordable.load(tmp_path)["part"]
    assert (written(loaded), written(loaded, resolve=True)) == (inner, written(part, resolve=True))
    assert b"hunter2" not in stored_bytes(tmp_path)


def test_a_part_in_a_list_finds_itself_and_the_types_above_it():
    cfg = create({"job": Schema, "layers": [0, {"a": 1, "b": "${layers.1.a}", "epochs": "${job.epochs}"}]})
    loaded = copy_of(cfg.layers[1])
    loaded.a = 2
    assert (loaded.b, loaded.epochs) == (2, 3)


def test_a_resolver_that_is_given_the_config_gets_all_of_it_back(resolver):
    resolver("area", lambda *, _root_: _root_.width * _root_.rate)
    for text, expected in [("${area:}", 0.8), ("${oc.select:rate,5}", 0.1)]:
        assert copy_of(hydra_like(part={"value": text}).part).value == expected


def test_restoring_a_part_leaves_its_parent_and_reports_if_that_changes_its_values(tmp_path):
    saved, cfg = {"part": hydra_like().model}, hydra_like(rate=0.5)
    assert restored({"part": cfg.model}, saved, tmp_path) == NOTHING_TO_REPORT
    cfg.width = 4
    with pytest.warns(UserWarning, match="part/parents"):
        assert restored({"part": cfg.model}, saved, tmp_path).different == ["part/parents"]
    assert (cfg.width, cfg.rate) == (4, 0.5)
    with pytest.warns(UserWarning, match="attributes=True"):
        assert restored(holding(cfg.model), holding(saved["part"]), tmp_path).different == ["cfg"]


# Resolvers.


class Tracker:
    def __init__(self, cfg):
        self.cfg = cfg

    def state_dict(self):
        return {"cfg": self.cfg}

    def load_state_dict(self, state):
        self.cfg = state["cfg"]


@dataclasses.dataclass
class Job:
    cfg: Any


@pytest.mark.parametrize(
    "place",
    [
        lambda cfg: cfg,
        lambda cfg: {"cfg": cfg, "model": holding(cfg.model)},
        lambda cfg: {"part": cfg.model, "list": cfg.model.sizes},
        lambda cfg: holding(cfg),
        lambda cfg: {"model": holding(cfg.model)},
        lambda cfg: {"tracker": Tracker(cfg)},
        lambda cfg: [Job(cfg), {"deep": (cfg.model,)}],
    ],
)
def test_nothing_is_ever_resolved(place, resolver, tmp_path):
    warnings.simplefilter("ignore")  # Of the changed width.
    calls = []
    resolver("spy", lambda *_: calls.append(1))

    def build(width):
        hazards = {"spy": "${spy:}", "missing": "???", "hydra": "${hydra:runtime.cwd}", "shape": "${spy:}"}
        model = hazards | {"width": "${width}", "sizes": [width, *hazards.values()], "up": "${..spy}"}
        return place(
            create(hazards | {"width": width, "model": model, "typed": Schema("${spy:}", "${spy:}")})
        )

    for step, width in enumerate([8, 8, 4], 1):
        with recordable.Run(tmp_path) as job:
            job.resume(state := build(width))
            job.save(step, state)
    recordable.restore(build(4), job.path(1), attributes=True)
    job.load()
    cli("show", tmp_path)
    cli("diff", job.path(1), job.path(3), code=None)
    assert not calls


def test_metadata_is_resolved_unless_it_is_given_as_plain_values(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", "secret")
    cfg = create({"token": "${oc.env:TOKEN}"})
    for metadata, stored in [(cfg, "secret"), (written(cfg), "${oc.env:TOKEN}")]:
        recordable.save({}, tmp_path, metadata=metadata)
        assert recordable.inspect(tmp_path).metadata == {"token": stored}


def test_no_result_of_a_resolver_is_stored_and_none_goes_stale(resolver, tmp_path):
    secrets = iter(["hunter2", "hunter3"])
    resolver("secret", lambda: next(secrets), use_cache=True)
    resolver("twice", lambda number: 2 * number, use_cache=True)
    saved, live = (hydra_like(width, token="${secret:}", wide="${twice:${width}}") for width in (8, 4))
    assert (saved.token, live.token, live.wide) == ("hunter2", "hunter3", 8)
    assert restored(live, saved, tmp_path) == NOTHING_TO_REPORT
    assert (live.token, live.wide) == ("hunter3", 16)
    assert b"hunter" not in stored_bytes(tmp_path)


# Runs and the command line.


def test_resume_names_a_changed_setting_but_not_one_that_training_has_moved(tmp_path):
    def job(**settings):
        with recordable.Run(tmp_path) as run:
            step = run.resume(state := {"options": hydra_like(seen=0, **settings)})
            state["options"].seen += 1
            run.save(step + 1, state)
        return run.report and run.report.overwritten

    assert not job() and not job()
    with pytest.warns(UserWarning, match="saved values were restored"):
        assert job(width=4) == ["options/width", "options/model/sizes"]


def test_show_and_diff_go_by_key_without_torch_or_omegaconf(tmp_path):
    changed = hydra_like(4, output="runs", new=[1])
    OmegaConf.set_readonly(changed.model, True)
    recordable.save({"cfg": hydra_like(output="???")}, tmp_path / "a")
    recordable.save({"cfg": changed}, tmp_path / "b")
    code = """
        import sys
        from contextlib import suppress
        from recordable.cli import build_app

        for command in (["show", sys.argv[1]], ["diff", *sys.argv[1:]]):
            with suppress(SystemExit):
                build_app()(command)
        assert not {"torch", "omegaconf", "yaml"} & sys.modules.keys()
    """
    lines = run_code(code, tmp_path / "a", tmp_path / "b").splitlines()
    assert lines[1:6] == [
        "└── cfg  omegaconf.dictconfig.DictConfig",
        "    ├── width  8",
        "    ├── rate  0.1",
        "    ├── model  {width: '${width}', sizes: [1, 8]}",
        "    └── output  '???'",
    ]
    assert lines[-6:] == [
        "~ cfg (readonly of model)  unset -> True",
        "~ cfg/width  8 -> 4",
        "~ cfg/model/sizes  [1, 8] -> [1, 4]",
        "~ cfg/output  '???' -> 'runs'",
        "+ cfg/new  [1]",
        "0 changed tensors, 5 other differences",
    ]


CONFIG = """
folder: ???
never_needed: ???
steps: 2
width: 3
token: ${oc.env:TOKEN}
logs: ${hydra:runtime.output_dir}
model: {width: "${width}", noise: 0.5}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-3, betas: [0.9, 0.99]}
"""


@pytest.mark.slow
def test_a_hydra_application_resumes_with_changed_overrides(tmp_path):
    pytest.importorskip("hydra")
    (tmp_path / "train.yaml").write_text(CONFIG)

    def job(*overrides, token):
        script = Path(__file__).with_name("hydra_script.py")
        done = run(
            script, "-cd", tmp_path, "-cn", "train", "folder=run", *overrides, cwd=tmp_path, TOKEN=token
        )
        return json.loads(done.stdout.splitlines()[-1])

    assert job(token="hunter2")["steps"] == [1, 2]
    resumed = job("steps=3", "model.noise=2.0", "+extra=1", token="hunter3")
    report = vars(recordable.RestoreReport(different=["cfg/extra"], overwritten=["cfg/model/noise"]))
    assert resumed == {"steps": [1, 2, 3], "noise": 0.5, "token": "hunter3", "report": report}
    assert b"hunter" not in stored_bytes(tmp_path / "run")
    assert recordable.Run(tmp_path / "run").load(at="cfg").optimizer.lr == 0.001


# Release 1.0.


def test_a_config_that_was_stored_by_its_attributes_is_filled_in_place(tmp_path):
    case, folder = goldens.case("omegaconf_objects"), goldens.folder_of("omegaconf_objects", tmp_path)
    for attributes in (False, True):
        state = case.build(1)
        cfg, sizes = state["cfg"], state["cfg"].model.sizes
        report = recordable.restore(state, folder, attributes=attributes)
        assert report == recordable.RestoreReport(replaced=["cfg/optimizer/mode"])
        assert state["cfg"] is cfg and cfg.model.sizes is sizes
        assert_same(case.facts(case.build(0)), case.facts(state))

    state = case.build(1)
    with pytest.warns(UserWarning, match="attributes=True"):
        assert recordable.restore(state["model"], folder, at="model").different == ["cfg"]
    assert recordable.restore(state["cfg"], folder, at="cfg", exclude=["width"]).different == []
    assert (state["cfg"].width, state["cfg"].model.sizes) == (9, [1, 2])
