"""The classes on the default allowlist: those that neither run other code nor reach files or the network.

Left out are the wrappers that record video or import an array library by name, the environments that read a
model file or need another package, and the vector environment that starts processes. Specs are in `sealed.py`.
"""

from recordable.trust.allowlist import allow

_CLASS = r"[A-Z]\w*"
_WRAPPERS = "common|dict_info_to_list|(stateful|transform|vectorize)_(action|observation|reward)"

allow(
    "gymnasium",
    rf"(core|spaces\.\w+|vector\.(sync_)?vector_env)\.{_CLASS}",
    rf"envs\.(classic_control|toy_text)\.\w+\.{_CLASS}",
    rf"wrappers\.(vector\.)?({_WRAPPERS})\.{_CLASS}(\._SingleEnv)?",
    r"wrappers\.utils\.RunningMeanStd",
)
