"""The running script, and the state of the git repository that holds it."""

from __future__ import annotations

import functools
import os
import platform
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

from recordable.format.manifest import Provenance
from recordable.trust.origins import is_installed

_GIT_SECONDS = 10
_REDIRECTING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_COMMIT = r"[0-9a-f]{40,64}"


@functools.cache
def provenance() -> Provenance:
    """It is found once: a later commit or edit does not change the code that this process runs."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    script = Path(file) if file and os.path.isfile(file) else None
    commit = dirty = None
    if script and (repository := _repository_of(script.resolve())):
        commit, dirty = _ask_git(repository) or (_read_head(repository), None)
    return Provenance(commit, dirty, script.name if script else None, platform.python_version())


def _repository_of(script: Path) -> Path | None:
    """An installed tool has none, although pyenv and Homebrew keep whole interpreters in theirs."""
    if is_installed(script) or script.parent == Path(sysconfig.get_path("scripts")).resolve():
        return None
    return next((folder for folder in script.parents if os.path.exists(folder / ".git")), None)


def _ask_git(repository: Path) -> tuple[str | None, bool] | None:
    """None if git is not installed, is too slow, or refuses a repository of another user, as in a container."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    # A hook's variables would point git at the hook's repository.
    variables = {name: value for name, value in os.environ.items() if name not in _REDIRECTING}
    try:
        status = subprocess.run(
            command, cwd=repository, env=variables, capture_output=True, timeout=_GIT_SECONDS, check=True
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None
    commit = re.search(rf"^# branch\.oid ({_COMMIT})$", status, re.MULTILINE)
    return commit and commit[1], any(not line.startswith("#") for line in status.splitlines())


def _read_head(repository: Path) -> str | None:
    """The commit as git's own files give it. In a worktree or a submodule, `.git` is a file that points at them."""
    own = repository / (_text(repository / ".git").removeprefix("gitdir: ") or ".git")
    shared, head = own / _text(own / "commondir"), _text(own / "HEAD")
    if (branch := head.removeprefix("ref: ")) != head:
        packed = re.search(rf"^(\w+) {re.escape(branch)}$", _text(shared / "packed-refs"), re.MULTILINE)
        head = _text(shared / branch) or (packed[1] if packed else "")
    return head if re.fullmatch(_COMMIT, head) else None


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""
