import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from pyhocon import ConfigFactory, HOCONConverter
from pyparsing import ParserElement

from recordable.errors import CorruptError, NotFoundError, UnsupportedError, UntrustedError
from recordable.hocon import bundle, files, parse, parse_stored

URL_INCLUDES = [
    'include "URL"',
    'include url("URL")',
    'INCLUDE required( url( "URL" ) )',
    'a { b = [ include required("URL") ] }',
]


def write(folder, contents):
    """Write the files, and return the path of the first."""
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder / next(iter(contents))


def parse_copy(bundled, folder):
    write(folder, bundled.files)
    return parse(folder / bundled.main, confined_to=folder, includes=json.loads(json.dumps(bundled.includes)))


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def stored(tmp_path):
    return tmp_path / "stored"


@pytest.fixture
def server(monkeypatch):
    """A loopback server with one config, as its URL and the list of requests that it got."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"remote = 1")

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}/remote.conf", requests
        http.shutdown()


def test_a_bundle_holds_the_bytes_as_written_and_no_secret(source, stored, monkeypatch):
    data = b"\xef\xbb\xbf# why\r\ntoken = ${TEST_SECRET}\r\n"
    bundled = bundle(write(source, {"main.conf": data, "unrelated.conf": "a = 1"}))
    assert (bundled.main, bundled.files) == ("main.conf", {"main.conf": data})
    monkeypatch.setenv("TEST_SECRET", "hunter2")
    assert parse_copy(bundled, stored) == {"token": "hunter2"}


@pytest.mark.parametrize(
    "include",
    [
        'include "../base/a.conf"',
        'include file("../base/a.conf")',
        'include required(file("../base/a.conf"))',
        'include "../empty/../base/./a.conf"',
        'include "SOURCE/base/a.conf"',
        'include "../base/?.conf"',
        'include "SOURCE/base/**/*.conf"',
        'nested { include "../base/b.conf" }, list = [ include "../list.conf" ]',
        'include "missing.conf"\ninclude "../../../missing.conf"\ninclude "SOURCE/missing.conf"',
        'include "../base/a.conf"\nwho = main\ninclude "../base/a.conf"',
    ],
)
@pytest.mark.filterwarnings("ignore:The .warn. method")  # pyhocon, on a missing include.
def test_a_copy_elsewhere_means_what_the_original_meant_to_pyhocon(include, source, stored):
    main = write(
        source,
        {
            "run/main.conf": "n = 1\n" + include.replace("SOURCE", source.as_posix()),
            "base/a.conf": 'include "deep/c.conf"\nwho = a\nm = ${n}',
            "base/b.conf": "who = b",
            "base/deep/c.conf": "who = c, c = 3",
            "list.conf": "[1, 2]",
            "empty/.keep": "",
        },
    )
    expected, bundled = ConfigFactory.parse_file(main), bundle(main)
    assert parse(main) == expected
    shutil.rmtree(source)
    assert parse_copy(bundled, stored) == expected
    assert not any(name.startswith("/") or ".." in name for name in bundled.files)
    assert bundle(stored / bundled.main, confined_to=stored, includes=bundled.includes) == bundled


def test_a_glob_keeps_its_order_on_a_disk_that_lists_differently(source, stored, monkeypatch):
    main = write(source, {"main": 'include "*.conf"', "a.conf": "who = a", "b.conf": "who = b"})
    monkeypatch.setattr(files.glob, "glob", lambda *_, **__: ["b.conf", "a.conf"])
    bundled = bundle(main)
    monkeypatch.setattr(files.glob, "glob", lambda *_, **__: ["a.conf", "b.conf"])
    assert parse_copy(bundled, stored) == {"who": "a"}


def test_a_glob_with_no_match_is_a_missing_file(source):
    assert parse(write(source, {"main": 'include "*.conf"\na = 1'})) == {"a": 1}
    with pytest.raises(NotFoundError, match=r"main requires '\*.conf'"):
        parse(write(source, {"main": 'include required("*.conf")'}))


def test_linked_files_and_folders_are_stored_by_content(source, stored):
    write(source, {"real/main.conf": 'include "lib/a.conf"', "far/lib/a.conf": 'include "../b.conf"'})
    write(source, {"far/b.conf": "b = far", "run/b.conf": "b = near"})
    (source / "run/main.conf").symlink_to(source / "real/main.conf")
    (source / "run/lib").symlink_to(source / "far/lib")
    bundled = bundle(source / "run/main.conf")
    assert parse_copy(bundled, stored) == ConfigFactory.parse_file(source / "run/main.conf") == {"b": "far"}


def test_the_word_include_in_a_comment_or_string_is_no_include(source):
    text = (
        '# include "a.conf"\n// include "a.conf"\nb = """\ninclude "a.conf"\n"""\nc = "include \\"a.conf\\""'
    )
    assert list(bundle(write(source, {"main.conf": text, "a.conf": "a = 1"})).files) == ["main.conf"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_byte_order_marks_and_line_ends_change_nothing(encoding, newline, source):
    texts = {"main.conf": 'a = é\ninclude "b.conf"\n', "b.conf": 'b = """x\ny"""\nc = x\\\ny\n'}
    main = write(source, {name: text.replace("\n", newline).encode(encoding) for name, text in texts.items()})
    assert parse(main) == {"a": "é", "b": "x\ny", "c": "xy"}


@pytest.mark.parametrize("read", [parse, bundle])
@pytest.mark.parametrize(
    ("data", "error", "cause"),
    [
        ("a = 1\nb = }", CorruptError, "line 2"),
        (b"a = 1\nb = \xe9", CorruptError, "line 2 is not valid UTF-8"),
        ("a = " + "[" * 2000, CorruptError, "nested too deeply"),
        ('include "main.conf"', CorruptError, "cycle"),
        ('include required("gone.conf")', NotFoundError, "gone.conf"),
    ],
    ids=["syntax", "encoding", "nesting", "cycle", "required"],
)
def test_a_bad_include_is_named_with_its_cause(read, data, error, cause, source):
    with pytest.raises(error) as caught:
        read(write(source, {"main.conf": 'include "bad.conf"', "bad.conf": data}))
    assert all(part in str(caught.value) for part in ("main.conf", "bad.conf", cause))


@pytest.mark.parametrize(("text", "cause"), [("a = ${no.such}", "no.such"), ("[1]", "holds a list")])
def test_a_file_that_is_no_config_is_named_with_its_cause(text, cause, source):
    with pytest.raises(CorruptError, match=f"main.conf.*{cause}"):
        parse(write(source, {"main.conf": text}))


@pytest.mark.parametrize("read", [parse, bundle])
def test_a_missing_file_is_not_found(read, source):
    with pytest.raises(NotFoundError, match=r"gone\.conf"):
        read(source / "gone.conf")


def test_includes_that_multiply_are_cut_short(source, monkeypatch):
    monkeypatch.setattr(files, "MAX_INCLUDES", 10)
    main = write(source, {str(n): f'include "{n + 1}"\n' * 2 for n in range(8)})
    with pytest.raises(UnsupportedError, match="more than 10 files"):
        parse(main)


@pytest.mark.parametrize("include", [*URL_INCLUDES, 'include package("json:missing.conf")'])
def test_a_url_or_package_include_is_neither_stored_nor_followed(include, server, source):
    url, requests = server
    text = include.replace("URL", url)
    main = write(source, {"main.conf": 'include "inner.conf"', "inner.conf": text})
    with pytest.raises(UnsupportedError, match=r"inner\.conf"):
        bundle(main)
    with pytest.raises(UntrustedError, match=r"inner\.conf"):
        parse(main, confined_to=source)
    with pytest.raises(UntrustedError, match=r"config\.conf"):
        parse_stored(text.encode(), "config.conf")
    assert not requests


@pytest.mark.parametrize("read", [parse, bundle])
@pytest.mark.parametrize(
    "target",
    [
        "../source/secret.conf",
        "../source/missing.conf",
        "SOURCE/secret.conf",
        "file://SOURCE/secret.conf",
        "../*/secret.conf",
        "**/../source/secret.conf",
        "link.conf",
        "l*.conf",
        "folder/secret.conf",
        "../stored-too/secret.conf",
    ],
)
def test_a_stored_file_reads_nothing_outside_its_folder(read, target, source, stored):
    secret = write(source, {"secret.conf": "secret = 1"})
    main = write(stored, {"main.conf": f'include "{target}"'.replace("SOURCE", source.as_posix())})
    (stored / "link.conf").symlink_to(secret)
    (stored / "folder").symlink_to(source)
    with pytest.raises(UntrustedError):
        read(main, confined_to=stored)


def test_a_forged_bundle_reads_nothing_outside_its_folder(source, stored):
    secret = write(source, {"secret.conf": "secret = 1"})
    main = write(stored, {"main.conf": 'include "a"'})
    with pytest.raises(UntrustedError):
        parse(secret, confined_to=stored)
    with pytest.raises(UntrustedError):
        parse(main, confined_to=stored, includes={"main.conf": {"a": [str(secret)]}})
    with pytest.raises(CorruptError):
        parse(main, confined_to=stored, includes={"main.conf": 1})


def test_a_relative_path_in_a_folder_named_like_a_glob_parses(source, monkeypatch):
    write(source, {"what?[0]/main.conf": 'include "a*"', "what?[0]/a.conf": "a = 1"})
    monkeypatch.chdir(source)
    assert parse(Path("what?[0]/main.conf"), confined_to=Path("what?[0]")) == {"a": 1}


def test_the_config_of_an_older_program_parses_but_includes_nothing(source):
    tree = ConfigFactory.parse_string('a { b = [1, 2], c = "include x" }, d = null')
    assert parse_stored(HOCONConverter.to_hocon(tree).encode(), "config.conf") == tree
    for target in (write(source, {"a.conf": "a = 1"}).as_posix(), "*.conf"):
        with pytest.raises(UntrustedError):
            parse_stored(f'include "{target}"'.encode(), "config.conf")


def test_the_users_own_file_may_include_a_url(server, source):
    main = write(source, {"main.conf": f'include "{server[0]}"'})
    assert parse(main) == ConfigFactory.parse_file(main) == {"remote": 1}


def test_a_failed_parse_leaves_pyparsing_as_it_was():
    before = ParserElement.DEFAULT_WHITE_CHARS
    with pytest.raises(CorruptError):
        parse_stored(b"a = }", "config.conf")
    assert before == ParserElement.DEFAULT_WHITE_CHARS


def test_threads_each_get_their_own_includes(source):
    mains = [write(source / str(n), {"main.conf": 'include "n"\na = 1', "n": f"n = {n}"}) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        trees = pool.map(lambda main: parse(main, confined_to=main.parent), mains)
    assert list(trees) == [{"n": n, "a": 1} for n in range(8)]
