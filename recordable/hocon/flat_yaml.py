"""YAML with one `key: value` per line, read as OmegaConf reads it. Any other YAML is an error, never a guess.

Much of it is also valid HOCON, but with other values: pyhocon takes `no`, `~` and `'a'` for text.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from pyhocon import ConfigSubstitution, ConfigValues

from recordable.errors import UnsupportedError

# `(?>...)` never backtracks. Python before 3.11.5 mismatches the shorter `(...)*+`.
_BLANK = r"(?>(?:\s|#.*)*)"  # White space and comments.
_QUOTED = r""""(?:[^"\\\n]|\\.)*"|'(?>(?:[^'\n]|'')*)'"""
_ESCAPE = r'\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|[\\"/bfnrt0aevN_LP ])'
"""Any other backslash, as in a Windows path, is not valid YAML, and stays as it is in HOCON."""
_SUBSTITUTION = r"\$\{(\??)([^{}\n]+)\}"

# "Plain" is YAML's word for a scalar without quotes. It ends before ": " or " #".
_PLAIN_START = r"""(?![\s,\[\]{}#&*!|>'"]|[-?:](?!\S))"""
_PLAIN = rf"{_PLAIN_START}(?:[^\s:]|:(?=\S)|[ \t]++(?=[^\s#]))+"
_PLAIN_IN_BRACKETS = (
    rf"(?!\?){_PLAIN_START}(?:{_SUBSTITUTION}|[^\s:,\[\]{{}}]|:(?=[^\s,\[\]{{}}])|[ \t]++(?=[^\s#,\]}}]))+"
)
_KEY = rf"({_QUOTED}|(?!<<){_PLAIN_START}(?:[^\s:,\[\]{{}}]|[ \t]++(?![#:]))+)[ \t]*:(?!\xa0)"
_NESTED = rf"-(?!\S)|{_KEY}(?!\S)"

# What tells the two formats apart. pyhocon would take the first line of a YAML block for a string.
_HOCON_START = r"""include\s+("|\w+\()|[\w.-]+ *(\+?=(?!\S*: )|\{)"""
_LABEL = rf"""(?:(?:{_QUOTED}) *|(?:(?!//)[^\n"#=:,\[\]{{}}])+):"""  # Cannot be part of a HOCON comment.
_BLOCK_COLLECTION = rf"(?:[ \t]+[&!]\S*)*(?=[ \t]*$|[ \t]+#){_BLANK}(?:-|{_LABEL})(?!\S)"
_BLOCK_TEXT = r" +[|>][-+\d]*(?: +#.*| *)\n+\1 "
_BLOCK = re.compile(rf"^( *+){_LABEL}(?:{_BLOCK_COLLECTION}|{_BLOCK_TEXT})", re.MULTILINE)
_INCLUDE = re.compile(r'^[ \t]*include[ \t]+(\w+\()*"[^"\n]*"\)*[ \t,]*(#|//|$)', re.MULTILINE)
_STATEMENT = re.compile(r"^([\w.-]+) *(?:(\+?=)(?!\S*: )|: *(\$?\{)?)", re.MULTILINE)
_LONG_STRING = re.compile(rf'("""(?s:.*?)""")|{_QUOTED}|(?:#|//).*')

_WORDS: dict[str, Any] = {
    spelled: value
    for words, value in (("null ~", None), ("true yes on", True), ("false no off", False))
    for word in words.split()
    for spelled in (word, word.title(), word.upper())
}


def is_yaml(text: str, suffix: str) -> bool:
    """Where a text is valid as both HOCON and YAML, the suffix of its file decides."""
    text = _LONG_STRING.sub(lambda found: '""' if found[1] else found[0], text)
    is_yaml_only = bool(re.match(rf"{_BLANK}(?:---|-|%YAML)\s", text) or _BLOCK.search(text))
    if suffix not in (".yaml", ".yml"):
        return is_yaml_only and not _INCLUDE.search(text)
    if re.match(rf"{_BLANK}(?:{_HOCON_START})", text):
        return False
    return is_yaml_only or not (_INCLUDE.search(text) or _has_hocon_statement(text))


def _has_hocon_statement(text: str) -> bool:
    """It assigns with `=`, or repeats a key to merge an object or an optional substitution into its value."""
    seen = set()
    for key, assigns, extends in _STATEMENT.findall(text):
        if assigns or (extends and key in seen):
            return True
        seen.add(key)
    return False


def read(text: str, name: str) -> Any:
    """Return dicts and lists of values. A value with a `${substitution}` is left for pyhocon to resolve."""
    return _Scanner(text, name).document()


class _Scanner:
    def __init__(self, text: str, name: str) -> None:
        self.text, self.name, self.position = text, name, 0

    def document(self) -> Any:
        self._take(rf"{_BLANK}(?:%YAML.*{_BLANK})?---(?!\S)")
        self._take(_BLANK)
        values = self._value(_PLAIN) if self._peek(r"[\[{]") else self._lines()
        self._take(rf"{_BLANK}(?:(?<=\n)\.\.\.{_BLANK})?")
        if self.position < len(self.text):
            self._refuse()
        return values

    def _lines(self) -> dict[str, Any]:
        entries, indent = {}, self._column()
        while self._column() == indent and not self._peek(r"---\s") and (key := self._take(_KEY)):
            self._take(_BLANK)
            is_empty = self._column() <= indent or self._peek(r"\Z")
            entries[key[1]] = None if is_empty else self._value(_PLAIN)
            self._take(_BLANK)
        return self._mapping(entries)

    def _value(self, plain: str) -> Any:
        if self._take(r"\["):
            return [self._value(_PLAIN_IN_BRACKETS) for _ in self._items_until(r"\]")]
        if self._take(r"\{"):
            return self._mapping(dict(self._pair() for _ in self._items_until(r"\}")))
        if self._peek(_NESTED) or not (scalar := self._take(f"{_QUOTED}|{plain}")):
            self._refuse()
        return self._unquoted(scalar[0]) if scalar[0][0] in "\"'" else self._scalar(scalar[0])

    def _pair(self) -> tuple[str, Any]:
        key = self._take(_KEY + _BLANK) or self._refuse()
        return key[1], self._value(_PLAIN_IN_BRACKETS)

    def _items_until(self, bracket: str) -> Iterator[None]:
        """Stop at the start of each item, for the caller to read it."""
        self._take(_BLANK)
        while not self._take(bracket):
            yield
            line_end = rf"|(?<=\s)(?={_KEY})" if bracket == r"\}" else ""  # HOCON needs no comma there.
            if not self._take(rf"{_BLANK}(?:,{_BLANK}|(?={bracket}){line_end})"):
                self._refuse()

    def _mapping(self, entries: dict[str, Any]) -> dict[str, Any]:
        """An unquoted key with dots is a path, as in HOCON, so that `config["model.width"]` finds it."""
        values: dict[str, Any] = {}
        for key, value in entries.items():
            *parents, last = [self._unquoted(key)] if key[0] in "\"'" else key.split(".")
            inner = values
            for parent in parents:
                inner = inner.setdefault(parent, {}) if isinstance(inner, dict) else None
            if not isinstance(inner, dict) or last in inner:
                self._fail(f"its key {key} collides with another", "Put that key in quotes, or read")
            inner[last] = value
        return values

    def _unquoted(self, quoted: str) -> str:
        if quoted[0] == "'":
            return quoted[1:-1].replace("''", "'")
        try:
            return re.sub(_ESCAPE, _unescaped, quoted[1:-1])
        except ValueError:
            self._fail(f"{quoted} has an unknown escape", "Put it in single quotes, or read")

    def _scalar(self, word: str) -> Any:
        if word in _WORDS:
            return _WORDS[word]
        digits = word.replace("_", "")
        # YAML 1.1 has 010 in base 8 and 1:30 in base 60. Here, as in YAML 1.2 and HOCON, they are 10 and a string.
        if re.fullmatch(r"[-+]?[0-9][0-9_]*", word):
            return int(digits)
        if re.fullmatch(r"[-+]?(0x_*[0-9a-fA-F][0-9a-fA-F_]*|0b_*[01][01_]*)", word):
            return int(digits, 0)
        if re.fullmatch(r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?", word):
            return float(digits)
        if re.fullmatch(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", word):
            return float(word.replace(".", ""))
        return self._with_substitutions(word) if "${" in word else word

    def _with_substitutions(self, word: str) -> ConfigValues:
        if re.search(r"\\\$\{|\$\{[\w.]+:", word) or "${" in re.sub(_SUBSTITUTION, "", word):
            self._fail(f"{word} has a resolver, or an escaped or nested interpolation")
        first, *rest = re.split(_SUBSTITUTION, word)
        tokens = [first]
        for optional, path, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            tokens += [ConfigSubstitution(path, bool(optional), "", self.text, self.position), after]
        return ConfigValues([token for token in tokens if token], self.text, self.position)

    def _peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.ASCII).match(self.text, self.position)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if match := self._peek(pattern):
            self.position = match.end()
        return match

    def _column(self) -> int:
        return self.position - self.text.rfind("\n", 0, self.position)

    def _refuse(self) -> NoReturn:
        line = self.text.count("\n", 0, self.position) + 1
        found = self.text[self.position :].partition("\n")[0][:30]
        kind = "nested YAML" if self._peek(_NESTED) else "invalid or unsupported YAML"
        self._fail(f"line {line} is {kind}, near {found!r}")

    def _fail(self, problem: str, advice: str = "Read") -> NoReturn:
        raise UnsupportedError(
            f"Cannot read {self.name}: {problem}. get_config() reads only flat YAML: one `key: value` per line.",
            file=self.name,
            remedy=f"{advice} the file with OmegaConf: `OmegaConf.load(record.conf_file)`.",
        )


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[escape.lastindex], 16)) if escape.lastindex else json.loads(f'"{escape[0]}"')
