import fractions
import random
import threading
import warnings
from collections import Counter, deque
from importlib.metadata import version

import numpy as np
import pytest
import torch
from packaging.markers import Marker
from torch import nn

import recordable
from tests.cli.commands import SavesItself, Tied, cli, experiment, files_in, flip_a_bit, make_run, save
from tests.costs import with_peak


def test_show_gives_classes_counts_dtypes_values_and_versions(place):
    save(experiment(), place, metadata={"commit": "abc123"})
    result = cli("show", place)
    count = sum(each.numel() for each in Tied().parameters())
    assert f"tests.cli.commands.Tied  {count} parameters, float32" in result.line("── model")
    assert "torch.optim.adamw.AdamW" in result.line("optimizer")
    assert result.line("epoch ").endswith("epoch  7")
    assert "rate: 0.01" in result.out
    assert "commit: 'abc123'" in result.line("metadata")
    assert f"torch {version('torch')}" in result.line("packages")


def test_inspect_prints_what_show_prints(place):
    save(experiment(), place)
    description = recordable.inspect(place.url, storage_options=place.options)
    assert str(description) == repr(description) == cli("show", place).out.removesuffix("\n")


def test_a_run_means_its_latest_step(place):
    make_run(place, [3.0, 1.0])
    assert "20, loss 1" in cli("show", place).line("step")
    assert recordable.inspect(place.url, storage_options=place.options).step == 20


def test_a_records_own_folder_shows_that_record(tmp_path):
    recordable.save(experiment(), tmp_path)
    result = cli("show", tmp_path / "builtins.dict/model")
    assert result.out.startswith("tests.cli.commands.Tied")
    assert "optimizer" not in result.out


def tree(*arguments):
    return cli("show", *arguments).out.split("\n\n")[0].splitlines()


@pytest.mark.parametrize("at", ["model/body/0", "model.body.0", "/model/body.0/", "model/*/0"])
def test_at_takes_the_selectors_of_load(tmp_path, at):
    recordable.save(experiment(), tmp_path)
    assert type(recordable.load(tmp_path, at=at)) is nn.Linear
    assert tree(tmp_path, "--at", at) == [
        "model/body/0  torch.nn.modules.linear.Linear  20 parameters, float32, 80 B",
        "├── weight  float32 [4, 4]",
        "└── bias  float32 [4]",
    ]
    report = cli("show", tmp_path, "--at", at, "--json", "--tensors").json
    paths = [["model", "body", "0", name] for name in ("weight", "bias")]
    assert [each["path"] for each in report["tree"]["children"]] == paths
    assert [each["path"] for each in report["tensors"]] == paths


def test_at_reaches_values_ties_and_entries_that_the_tree_leaves_out(tmp_path):
    words = {f"word{at}": at for at in range(100)}
    recordable.save(
        experiment() | {"words": words, "a.b": 1, "a": {"b": 2}, "rng": recordable.RngState()}, tmp_path
    )
    assert tree(tmp_path, "--at", "config.training.rate") == ["config/training/rate  0.01"]
    assert tree(tmp_path, "--at", "a.b") == ["a.b  1"]
    assert tree(tmp_path, "--at", "model/head/weight") == ["model/embedding/weight  float32 [10, 4]"]
    assert tree(tmp_path, "--at", "rng/cuda")[0].endswith("cuda  []")
    assert tree(tmp_path, "--at", "words")[-1] == "└── word99  99"
    assert cli("show", tmp_path, "--at", "epoch", "--json").json["tree"] == {"path": ["epoch"], "value": 7}


@pytest.mark.parametrize(
    ("at", "advice"),
    [
        ("modle", "Did you mean model?"),
        ("body", "Did you mean model/body?"),
        ("model.embeding", "Did you mean model/embedding or"),
        ("model/xyzzy", "The entries of model are embedding, body, head."),
        ("*/weight", "matches nothing"),
        ("weights.layer", "Did you mean weights/layer.bias?"),
        ("model/*/weight", "matches model/embedding/weight, model/head/weight. Name one of them."),
    ],
)
def test_a_wrong_at_names_the_close_paths(tmp_path, at, advice):
    recordable.save(experiment() | {"weights": {"layer.bias": 0}}, tmp_path)
    result = cli("show", tmp_path, "--at", at, code=2)
    assert advice in result.err
    assert not result.out


@pytest.mark.slow
def test_a_model_and_its_config_get_more_room_than_a_tokenizer(tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    config = transformers.BertConfig(hidden_size=24, num_hidden_layers=1, vocab_size=50)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    recordable.save({"tokenizer": tokenizer, "model": transformers.BertModel(config)}, tmp_path)
    _, first, second, *below = tree(tmp_path)
    assert first.startswith("├── tokenizer") and second.startswith("└── model")
    for text in ("BertConfig", "hidden_size  24", "vocab_size  50", "── encoder"):
        assert sum(text in line for line in below) == 1
    assert "padding_side" in cli("show", tmp_path, "--at", "tokenizer").out
    assert "padding_side" in cli("show", tmp_path, "--json").out


def test_a_deep_tree_stays_short_and_still_shows_its_models(tmp_path):
    def counters(depth):
        return {f"counter{at}": counters(depth - 1) for at in range(6)} if depth else 0

    model = nn.Sequential(nn.Linear(2, 2))
    model.config = {f"setting{at}": at for at in range(15)}
    recordable.save({"loops": counters(4), "a": {"b": {"c": {"model": model}}}}, tmp_path)
    lines = tree(tmp_path)
    assert len(lines) < 70
    assert lines[-2].endswith("setting14  14") and "Linear" in lines[-1]


def test_values_read_as_in_python_and_keep_their_tags_in_json(tmp_path):
    values = {
        "torch.float16": torch.float16,
        "torch.Size([2, 3])": torch.Size([2, 3]),
        "numpy.float32(1.5)": np.float32(1.5),
        "Fraction(1, 3)": fractions.Fraction(1, 3),
        "(range(0, 3, 1), b'ab')": (range(3), b"ab"),
        "{1, 2}": {1, 2},
        "numpy.random.Generator": np.random.default_rng(0),
        "random.Random": random.Random(0),
    }
    recordable.save(list(values.values()), tmp_path)
    assert [line.split("  ")[1] for line in tree(tmp_path)[1:]] == list(values)
    assert cli("show", tmp_path, "--json").json["tree"]["children"][0]["text"] == "torch.constant('float16')"


def test_an_object_that_is_stored_as_a_file_takes_one_line(tmp_path):
    pytest.importorskip("skops")
    recordable.save([pytest.importorskip("sklearn.preprocessing").StandardScaler()], tmp_path)
    _, line = tree(tmp_path)
    assert "StandardScaler" in line


def test_tensors_are_listed_with_their_ties(local_place):
    save(experiment(), local_place)
    result = cli("show", local_place, "--tensors")
    assert result.line("B  model/body/0/weight").split() == [
        "float32",
        "[4,",
        "4]",
        "64",
        "B",
        "model/body/0/weight",
    ]
    assert result.line("model/head/weight").endswith("= model/embedding/weight")


def test_show_reports_json(local_place):
    save(experiment(), local_place, metadata={"worst": float("inf")})
    report = cli("show", local_place, "--json", "--tensors").json
    entries = {child["path"][-1]: child for child in report["tree"]["children"]}
    assert entries["model"]["parameters"] == {"float32": sum(each.numel() for each in Tied().parameters())}
    assert entries["epoch"]["value"] == 7
    assert report["metadata"] == {"worst": "inf"}
    assert report["size"] == sum(report["files"].values())
    assert {"path": ["model", "body", "0", "bias"], "dtype": "float32", "shape": [4], "size": 16} in report[
        "tensors"
    ]


def test_gaps_pickles_and_names_that_need_trust_are_shown(tmp_path, monkeypatch):
    model = nn.Linear(2, 2)
    model.lock = threading.Lock()
    model.scale = lambda x: 2 * x
    with pytest.warns(UserWarning, match="model/lock"):
        recordable.save({"model": model, "marker": Marker("os_name == 'nt'")}, tmp_path, pickle_fallback=True)
    result = cli("show", tmp_path)
    assert result.line("gaps").split() == ["gaps", "model/lock"]
    assert result.line("pickled").split() == ["pickled", "model/scale"]
    needed = cli("show", tmp_path, "--json").json["needs_trust"]
    assert "packaging.markers.Marker" in needed
    assert needed[0] in result.line("needs trust")
    monkeypatch.setenv("RECORDABLE_TRUSTED", "packaging")
    assert "needs trust" not in cli("show", tmp_path).out


def odd_values():
    cycle = [1]
    cycle.append(cycle)
    with warnings.catch_warnings(action="ignore"):
        return {
            "cycle": cycle,
            "keys": {1: "a", "1": "b", (2, 3): None, None: 0, "": 1, "$": 2},
            "scalars": (
                float("nan"),
                2j,
                b"x" * 1000,
                fractions.Fraction(1, 3),
                {1, 2},
                2**80,
                np.float32(1),
            ),
            "arrays": [np.zeros(3, "i2,f4"), np.array(["a", "bc"]), np.array([None]), np.zeros(2, "M8[s]")],
            "views": [(base := torch.arange(12.0).view(3, 4)).T, base[1], torch.zeros(0), torch.tensor(1)],
            "sparse": torch.eye(3).to_sparse(),
            "quantized": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
            "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
            "meta": torch.empty(3, device="meta"),
            "lazy": nn.LazyLinear(3),
            "own": SavesItself(),
            "records": recordable.RecordableMapping({"a": recordable.DictRecordable({"b": 1})}),
            "generators": [torch.Generator(), np.random.default_rng(0), recordable.RngState()],
            "empty": [{}, [], (), nn.ReLU()],
        }


def test_every_kind_of_value_is_shown_and_equals_itself(tmp_path):
    values = odd_values()
    for name, value in [*values.items(), ("all", values), ("plain", 3)]:
        recordable.save(value, tmp_path / name)
        cli("show", tmp_path / name, "--tensors")
        assert "tree" in cli("show", tmp_path / name, "--tensors", "--json").json
        assert cli("diff", tmp_path / name, tmp_path / name).out == "No differences\n"
    shown = cli("show", tmp_path / "all").out
    assert all(f"── {name}" in shown for name in [*values, "weights.pt"])


def test_show_reads_no_tensor_but_checks_the_records(place):
    save(experiment(), place)
    for file in files_in(place.location, ".safetensors"):
        flip_a_bit(file)
    assert "Tied" in cli("show", place).out
    flip_a_bit(record := files_in(place.location, "Tied/record.json")[0])
    result = cli("show", place, code=1)
    assert str(record) in result.err
    assert not result.out


@pytest.mark.parametrize(
    ("make", "most_bytes_each"),
    [
        (lambda count: {f"word{at}": at for at in range(count)}, 220),
        (lambda count: Counter({f"word{at}": at for at in range(count)}), 220),
        (lambda count: {at: f"word{at}" for at in range(count)}, 350),
        (lambda count: [f"word{at}" for at in range(count)], 110),
        (lambda count: [at / 7 for at in range(count)], 80),
        (lambda count: deque(at / 7 for at in range(count)), 220),
    ],
    ids=["vocabulary", "counter", "by number", "words", "floats", "deque"],
)
def test_many_plain_values_take_few_lines_and_little_more_memory_than_their_json(
    tmp_path, make, most_bytes_each
):
    recordable.save({"values": make(50_000)}, tmp_path)
    cli("show", tmp_path)
    shown, peak = with_peak(lambda: cli("show", tmp_path).out)
    assert len(shown.splitlines()) < 30 and len(shown) < 1500
    assert peak < 50_000 * most_bytes_each


def test_json_has_every_entry_and_the_whole_of_a_long_value(tmp_path):
    words, pairs = {f"word{at}": at for at in range(100)}, [(at, -at) for at in range(5000)]
    recordable.save({"words": words, "pairs": pairs}, tmp_path)
    shown_words, shown_pairs = cli("show", tmp_path, "--json").json["tree"]["children"]
    assert {child["path"][-1]: child["value"] for child in shown_words["children"]} == words
    assert shown_pairs["text"] == repr(pairs)


def test_records_are_shown_after_the_twentieth_entry_but_not_without_end(tmp_path):
    recordable.save([*range(30), *(nn.ReLU() for _ in range(210))], tmp_path)
    shown = cli("show", tmp_path)
    assert shown.out.count("ReLU") == 200
    assert shown.line("more").endswith("and 20 more")


def test_views_count_their_storage_once(tmp_path):
    base = torch.zeros(100_000)
    recordable.save([base, base.unfold(0, 50_000, 1), base.expand(100_000, -1)], tmp_path)
    shown = cli("show", tmp_path, "--tensors")
    assert shown.out.startswith("list  3 entries, 400.0 kB")
    assert "float32 [100000, 100000]" in shown.out
