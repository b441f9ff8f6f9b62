"""Whose fault an exception during a read is.

Nodes are used without checking their form first, so a malformed one surfaces as any error. But a
`Run` passes over a damaged step, so a failure of other code must never be reported as damage.
"""

from __future__ import annotations

import sys
import traceback

from recordable.checkpoint.records import Records
from recordable.checkpoint.strict_json import MALFORMED
from recordable.errors import RebuildError

_OWN_CODE = {"recordable", "stores", *sys.stdlib_module_names}
_MARK = "_raised_in_a_users_load"


def mark_as_users(error: Exception) -> None:
    """Let an exception from a `load` that the user wrote reach them unchanged."""
    if not _arose_in_own_code(error):
        vars(error)[_MARK] = True


def is_users(error: Exception) -> bool:
    return _MARK in vars(error)


def explained(error: Exception, record: str, records: Records) -> Exception:
    name = records.files.describe(record)
    if isinstance(error, RecursionError):
        return RebuildError(f"{name} nests too deeply for this call. Raise `sys.setrecursionlimit`.")
    if isinstance(error, MALFORMED) and _arose_in_own_code(error):
        return records.malformed(record, error)
    return RebuildError(f"Cannot load {name}: {error!r}. Its checksum is right, so see the cause above.")


def _arose_in_own_code(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return all(module.partition(".")[0] in _OWN_CODE for module in modules)
