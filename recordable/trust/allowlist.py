"""The default allowlist: names that load without `trusted=`, although they are not the user's own code.

There are three ways to let a class load:

| Way | As a value, to be called | As an instance | For a class whose |
|---|---|---|---|
| `allow` | Yes | Yes | constructor and state only compute |
| `allow_instances` | No | Yes, with any state | constructor downloads or opens files |
| gymnasium's `seal` | No | Only as its codec has checked it | state also names files or modules |

A sealed class is not on this list. It is stored under a tag of its own, whose codec drops or checks such names.
"""

from __future__ import annotations

import re

from recordable.names import package_of
from recordable.plugins import load_plugin

_patterns: dict[str, list[re.Pattern[str]]] = {}
_for_instances: list[re.Pattern[str]] = []


def allow(package: str, *patterns: str) -> None:
    """Allow the names below a top-level package that a regular expression matches in full.

    Keep each to a narrow family whose members cannot unpickle, run code, or reach files or the network.
    """
    _patterns.setdefault(package, []).extend(re.compile(rf"{package}\.(?:{each})") for each in patterns)


def allow_instances(package: str, *patterns: str) -> None:
    """Allow classes to be rebuilt, which runs no constructor, but not to be called by a stored `partial`.

    That holds even if `allow` matches them too.
    """
    allow(package, *patterns)
    _for_instances.extend(_patterns[package][-len(patterns) :])


def is_only_for_instances(name: str) -> bool:
    """Ask after `is_allowlisted`, which loads the package's list."""
    return any(pattern.fullmatch(name) for pattern in _for_instances)


def is_allowlisted(name: str) -> bool:
    load_plugin(package_of(name))
    return any(pattern.fullmatch(name) for pattern in _patterns.get(package_of(name), ()))


allow(
    "builtins",
    "object|bool|int|float|complex|str|bytes|list|tuple|dict|set|frozenset",
    "abs|all|any|len|max|min|pow|round|sorted|sum",
    r"str\.(lower|upper|casefold|split|strip)",
)
allow("collections", "OrderedDict|defaultdict|Counter|deque|ChainMap|UserDict|UserList")
allow("types", "SimpleNamespace")
allow("_io", "BytesIO|StringIO")
allow("argparse", "Namespace")
allow("uuid", "UUID|SafeUUID")
allow("math", r"[a-z]\w*")
allow("operator", "itemgetter")
allow("_operator", "add|sub|mul|matmul|truediv|floordiv|mod|pow|neg|abs|lt|le|eq|ne|ge|gt|getitem")
allow(
    "recordable",
    "(None|Dict|HoconConfig|ConfigFile)?Recordable|Recordable(Mapping|TorchModule|TorchModuleMapping)",
    "ResumableLoader|RngState|PerRank",
)

# torch's classes are here so that they are known without importing torch. Its functions come with its codecs.
_CLASS = r"_?[A-Z]\w*"
allow(
    "torch",
    r"torch_version\.TorchVersion",
    r"Tensor|nn\.parameter\.(Parameter|Buffer)|return_types\.\w+",
    # Of the methods, just those that get stored: others look up whatever attribute they are given the name of.
    rf"nn\.modules\.\w+\.{_CLASS}(\.forward)?",
    r"autograd\.function\.Function\.apply",
    r"optim\.(lr_scheduler|swa_utils)\.\w+\._\w+_(scale_fn|anneal)",
    r"nn\.modules\.lazy\.LazyModuleMixin\.(_infer_parameters|_lazy_load_hook)",
    rf"nn\.utils\.(parametrizations|parametrize|prune|rnn|spectral_norm|weight_norm)\.{_CLASS}",
    rf"nn\.attention\.bias\.{_CLASS}",
    rf"optim\.(\w+\.)?{_CLASS}",
    r"(amp|cuda\.amp|cpu\.amp)\.grad_scaler\.(GradScaler|OptState|_refresh_per_optimizer_state)",
    rf"distributions\.\w+\.{_CLASS}",
    rf"ao\.nn\.[a-z_.]+\.{_CLASS}",
    rf"ao\.quantization\.(observer|fake_quantize|qconfig|stubs)\.{_CLASS}",
    r"ao\.quantization\.quantize\._observer_forward(_pre)?_hook",
    rf"utils\.data\.(sampler|dataset|distributed)\.{_CLASS}",
    r"utils\.hooks\.RemovableHandle",
)
