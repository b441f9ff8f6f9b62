"""Config files that are not HOCON are stored as written, and read rightly or not at all."""

import json
import random
import tomllib
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf
from pyhocon import ConfigFactory

import recordable
from recordable import ConfigFileRecordable, CorruptError, UnsupportedError
from tests.cli.commands import cli

VALUES = {
    "city": "Zürich ▁ 😀",
    "numbers": [float("inf"), -float("inf"), float("nan"), 1e-5, 2**60 + 1, -0.0],
    "texts": [
        "",
        "C:\\new\\table",
        'say "hi"',
        "${name}",
        "10 s",
        "a\b\f\0",
        "http://a#b",
        "/* , ] */",
        ",]",
    ],
    "empty": [None, [None], [], {}],
    "model.lr": {"a.b": 3, "größe": [{"x:y": True}], "$": 1, "a b": 2},
    "none": None,
}
NESTED = [
    "model:\n  width: 64\n  heads: 4\ntrain:\n  lr: 0.1\n",
    "lr: 0.1\nlayers:\n  - 64\n  - 32\n",
    "layers:\n- 64\n",
    "model:  # why\n\n  # how\n  'the width': 64 // 2\n",
    "base: &base\n  width: 64\n",
    "---\nmodel:\n  width: 64\n",
    "- name: a\n- name: b\n",
    "prompt: |\n  question: why\n",
]


@pytest.fixture
def read(tmp_path):
    def read(name, text):
        (tmp_path / name).write_bytes(text.encode())
        loaded = recordable.loads(recordable.dumps(ConfigFileRecordable(tmp_path / name)))
        return loaded.get_config()

    return read


def spelled(config):
    """Unlike `==`, this tells 1 from 1.0 and True, and finds nan equal to itself."""
    return json.dumps(config if type(config) is dict else config.as_plain_ordered_dict(), default=repr)


@pytest.mark.parametrize("name", ["a.json", "a.conf", "a.yaml"])
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_json_gives_the_values_of_json(read, name, ensure_ascii):
    assert spelled(read(name, json.dumps(VALUES, ensure_ascii=ensure_ascii))) == spelled(VALUES)


def test_json_with_comments_gives_the_same_values(read):
    text = json.dumps(VALUES, indent=2).replace("\n", ' // a "b\n# c\n/* d\n*/', 2).removesuffix("}") + ",}"
    assert spelled(read("a.json", text)) == spelled(VALUES)


def test_json_that_hocon_includes_gives_the_values_of_json(read, tmp_path):
    (tmp_path / "base.json").write_text(json.dumps(VALUES))
    config = read("a.conf", 'include "base.json"\ninner { include "b*.json" }\ncopy = ${city}')
    assert spelled(config) == spelled(VALUES | {"inner": VALUES, "copy": VALUES["city"]})


def test_a_json_key_with_a_dot_is_one_key_as_it_is_for_pyhocon(read):
    text = '{"model.lr": 3, "model": {"lr": 4}}'
    config = read("a.json", text)
    assert config == ConfigFactory.parse_string(text)
    assert (config['"model.lr"'], config["model.lr"]) == (3, 4)


def test_a_repeated_key_is_replaced_in_json_and_merged_in_hocon(read):
    text = '{"a": {"x": 1}, "a": {"y": 2}}'
    assert read("a.json", text) == json.loads(text)
    assert read("a.conf", f"# why\n{text}") == ConfigFactory.parse_string(text) == {"a": {"x": 1, "y": 2}}


@pytest.mark.parametrize("key", ["", '"', '"a"', 'a."b'])
def test_a_key_that_a_tree_cannot_hold_is_named(read, key):
    with pytest.raises(UnsupportedError, match="cannot hold its key"):
        read("a.json", json.dumps({key: 1}))


def test_a_parsed_file_is_a_tree_like_any_other(read):
    config = read("a.json", json.dumps(VALUES))
    assert spelled(recordable.loads(recordable.dumps(config))) == spelled(VALUES)
    override = ConfigFactory.parse_string("town = ${city}", resolve=False)
    assert override.with_fallback(config)["town"] == VALUES["city"]


def test_toml_gives_the_values_of_toml(read):
    text = "name = 'base'\nsteps = 1_000\nday = 2024-01-02\n[model]\nclip = inf\n[[layers]]\nn = 1\n"
    assert spelled(read("a.toml", text)) == spelled(tomllib.loads(text))


@pytest.mark.parametrize(
    "value",
    [
        *("", "~", "null", "None", "True", "tRue", "yes", "No", "off", "y"),
        *("0", "07", "-3", "1_000", "0x1F", "0b11", "1.", ".5", "1.0e-3", "-.inf", ".nan", "1.2.3"),
        *("'it''s # \\n'", "''", '"Z\\xFCrich \\u2581 \\U0001F600 \\" \\\\"', "'1'", '"${a}"'),
        *("a  b", "a, b", "a#b", "a # b", "s3://a/b", "a // b", "C:\\new", "10s", "125m", "a=b*c", "é\xa0"),
        *("[]", "[a b, 'c', \"\", ~, [1, no],]", "[\n  1,  # why\n  2\n]", "{b: 1, 'c': [on]}", "\n  text"),
    ],
)
def test_flat_yaml_gives_the_values_of_pyyaml(read, value):
    text = f"# why\n---\nfirst: 1\nthe key: {value}\n'last.one': 2  # how\n...\n"
    assert spelled(read("a.yaml", text)) == spelled(yaml.safe_load(text))


def test_flat_yaml_gives_the_values_of_omegaconf_where_pyyaml_has_others(read):
    text = "lr: 1e-3\nday: 2024-01-02\nrate: ${lr}\npath: a/${day}/b\nout: ${day} ${lr}\n"
    expected = OmegaConf.to_container(OmegaConf.create(text), resolve=True)
    assert spelled(read("a.YML", text)) == spelled(expected)


def test_an_unquoted_yaml_key_with_a_dot_is_a_path(read):
    assert read("a.yaml", "model.lr: 3\nmodel.width: 4\n")["model"] == {"lr": 3, "width": 4}


def test_what_pyyaml_writes_is_read_rightly_or_refused(read):
    rng, pieces, count = random.Random(0), [*" \n#:-,[]{}'\"\\&*!|>?%~=é01.e_x", "no", "null"], 0
    for _ in range(200):
        text, item = ("".join(rng.choices(pieces, k=rng.randrange(4))) for _ in range(2))
        written = yaml.safe_dump({"a": text, "b": [item]}, default_flow_style=None)
        try:
            config = read("a.yaml", written)
        except UnsupportedError:
            continue
        assert spelled(config) == spelled(OmegaConf.to_container(OmegaConf.create(written)))
        count += 1
    assert count > 150


@pytest.mark.parametrize("name", ["a.yaml", "a.conf", "a"])
@pytest.mark.parametrize("text", NESTED)
def test_nested_yaml_is_an_error_whatever_the_suffix(read, name, text):
    with pytest.raises(UnsupportedError, match=r"line \d.*YAML.*OmegaConf"):
        read(name, text)


@pytest.mark.parametrize(
    "text",
    [
        *("a: &x 1\nb: *x", "a: !!str 1", "a: >-\n  b", "a: b\n  c", "a: 'b\n  c'", "a: [b: 1]", "? a\n: 1"),
        *("a: 1\n---\nb: 2", "<<: {a: 1}", 'a: "\\e"', "a: ${oc.env:HOME}", "a: 1\na.b: 2", "a.b: 1\na: 2"),
        *("a: \\${b}", "a: ${b${c}}", "a: [1", "a:\xa0b", "a: 1\n b: 2"),
    ],
)
def test_other_yaml_is_an_error_and_no_guess(read, text):
    with pytest.raises(UnsupportedError, match=r"YAML.*OmegaConf"):
        read("a.yaml", text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "lr: 1\nlr: ${?NOT_SET}\n"),
        ("a.yaml", "a: 1\nb = 2\n"),
        ("a.yaml", "model: {a: 1}\nmodel: {b: 2}\n"),
        ("a.yaml", 'fmt: %Y-%m\npath: "C:\\data"\n'),
        ("a.yaml", "model: {\n  a: 1\n  b: 2\n}\n"),
        ("a.yaml", 'lr: 1\ninclude "base.conf"\n'),
        ("a.conf", 'include "base.conf"\ntag:\nwidth: 3\n'),
        ("a.conf", '# Use """ for text.\nprompt = """\nquestion:\n  - why\n"""\n'),
    ],
)
def test_hocon_that_resembles_yaml_keeps_its_values_and_includes(tmp_path, name, text):
    (base := tmp_path / "base.conf").write_text("depth = 2")
    (file := tmp_path / name).write_text(text)
    expected = ConfigFactory.parse_file(file)
    ConfigFileRecordable(file).save(tmp_path / "exp")
    base.unlink()
    assert ConfigFileRecordable.load(tmp_path / "exp").get_config() == expected


@pytest.mark.parametrize(
    "text",
    [
        "amp: no\na: {\n  lr: 1,\n}\nb: {\n  lr: 2,\n}\n",
        "amp: no\ndata: [\n  s3://a/b,\n  s3://a/c\n]\n",
        "amp: yes\namp: no\n",
        "amp: no\nprompt: 'Be brief, include \"yes\" or no'\n",
    ],
)
def test_yaml_that_resembles_hocon_is_read_as_yaml(read, text):
    assert read("a.yaml", text) == yaml.safe_load(text)


def test_a_time_limit_and_a_padded_number_keep_the_values_that_release_1_0_gave(read):
    assert read("a.yaml", "time: 12:00:00\nfold: 010\n") == {"time": "12:00:00", "fold": 10}


@pytest.mark.parametrize(
    "text",
    [
        "a: yes\nb: 'c'\nd: 10s\ne: |\nf: 1",
        "a: 1\n  b: 2\n    c {\n      d: 3\n    }",
        'a:\n  { b: 1 }\nc:\n  [1]\nd:\n  -1\ne:\n  "f: g"\nh:\n  http://i\nj:\n  k // l: m',
        "// the model:\nwidth: 1\n# the rest:\n  a: 2\nb = 1 // see:\nc: 2\ndrive = C:\nd: 3",
        'a = """\nb:\n  c: 1\n  - d\n"""',
    ],
)
def test_hocon_that_looks_like_yaml_is_read_as_pyhocon_reads_it(read, text):
    assert read("a.conf", text) == ConfigFactory.parse_string(text)


def test_hocon_in_a_file_named_like_yaml_is_hocon(read):
    assert read("a.yaml", "# why\nmodel { width = 64 }\nlr = 1") == {"model": {"width": 64}, "lr": 1}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *(("a.yaml", text.encode()) for text in NESTED[:2]),
        ("a.toml", b'[a]\nb = """\ninclude "c"\n'),
        ("a.ini", b"[a]\r\nb = \xe9\r\n"),
        ("a.json", b"[1]"),
        ("record.json", b"{}"),
        (".env", b"A=$b"),
        ("a.py", b"import os\n"),
        ("a.conf", b"<a/>"),
    ],
)
def test_any_file_is_saved_loaded_restored_shown_and_compared(tmp_path, name, data):
    (file := tmp_path / name).write_bytes(data)
    (record := ConfigFileRecordable(file)).save(old := str(tmp_path / "old"))
    file.write_bytes(data + b"\n")
    record.save(new := str(tmp_path / "new"))
    recordable.restore(record, old)
    for each in (record, recordable.load(old)):
        assert Path(each.conf_file).read_bytes() == data
    assert "ConfigFileRecordable" in cli("show", old).out
    cli("diff", old, old)
    cli("diff", old, new, code=1)


def test_nested_yaml_that_hocon_includes_is_stored_but_not_misread(read, tmp_path):
    (tmp_path / "base.yaml").write_text(NESTED[0])
    with pytest.raises(UnsupportedError, match=r"recordable-.*base\.yaml.*nested YAML"):
        read("a.conf", 'include "base.yaml"')


def test_broken_hocon_is_not_stored_without_its_includes(tmp_path):
    (file := tmp_path / "a.conf").write_text('a = }\ninclude "b.conf"')
    with pytest.raises(CorruptError, match="line 1"):
        ConfigFileRecordable(file).save(tmp_path / "exp")
