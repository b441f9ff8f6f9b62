"""Failures whose remedy is known. The message ends with it, and a caller can take the two apart again."""

from __future__ import annotations


def with_remedy(error: OSError, remedy: str) -> OSError:
    """Return an error of the same class and errno, whose message ends with these sentences."""
    *code, problem = error.args
    advised = type(error)(*code, f"{problem}. {remedy}")
    vars(advised)["remedy"] = remedy
    return advised


def problem_and_remedy(error: BaseException) -> tuple[str, str | None]:
    remedy = vars(error).get("remedy")
    return str(error).removesuffix(f". {remedy}"), remedy
