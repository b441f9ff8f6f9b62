"""The bookkeeping of a run: its steps, which of them count, and which to keep. `api/run.py` puts `Run` on top."""
