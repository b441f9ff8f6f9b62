"""What the CSV and TensorBoard loggers have written to a local folder."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path
from typing import Any

from recordable.codecs.python.registered import Attachment
from recordable.integrations._lightning import private

_METRICS = "metrics.csv"
_EVENTS = re.compile(r"events\.out\.tfevents\.[\w.-]+")


def kind_of(logger: object) -> str | None:
    names = (base.__name__ for base in type(logger).__mro__)
    return next((name for name in names if name in ("CSVLogger", "TensorBoardLogger")), None)


def read_logs(logger: Any) -> list[Attachment]:
    """For a logger that `kind_of` knows."""
    if not private.has_started(logger) or "://" in logger.log_dir:
        return []
    folder, writer = Path(logger.log_dir), private.open_writer(logger)
    if kind_of(logger) == "CSVLogger":
        written = _rows((folder / _METRICS).read_bytes()) if (folder / _METRICS).is_file() else []
        rows = [*written, *(writer.metrics if writer else ())]
        return [Attachment(_METRICS, _table(rows))] if rows else []
    if writer:
        writer.flush()
    events = [file for file in sorted(folder.glob("*")) if _EVENTS.fullmatch(file.name)]
    return [Attachment(file.name, file.read_bytes()) for file in events]


def continue_logs(logger: Any, files: list[Attachment]) -> None:
    """Begin a logger's folder with the stored logs. Nothing that is there already is overwritten."""
    if "://" in logger.log_dir:
        return
    writer, folder = logger.experiment, Path(logger.log_dir)
    for file in files:
        if file.name == _METRICS and not (folder / _METRICS).exists():
            writer.metrics[:0] = _rows(file.data)
            writer.save()
        elif _EVENTS.fullmatch(file.name) and not (folder / file.name).exists():
            (folder / file.name).write_bytes(file.data)


def _rows(table: bytes | bytearray | memoryview) -> list[dict[str, Any]]:
    return list(csv.DictReader(io.StringIO(str(table, "utf-8"), newline="")))


def _table(rows: list[dict[str, Any]]) -> bytes:
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, sorted({name for row in rows for name in row}))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()
