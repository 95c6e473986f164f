"""Imported by the process that workers fork from, so that none pays for a first run again."""

import gc
import random
import tempfile
from pathlib import Path

from langgraph_evidence import Policy
from tests.faults import app
from tests.support.backend import Backend
from tests.support.keys import Keys

with tempfile.TemporaryDirectory() as directory:
    keys, file = Keys(Path(directory)), Path(directory, "policy.toml")
    file.write_text(app.policy_text(keys), encoding="utf-8")
    setting = app.Setting(f"{directory}/app.db", str(file), str(keys.lead.path), 0)
    with Backend("async-sqlite", setting.db, Policy.from_file(file)) as backend:
        clerk = app.Clerk(backend, setting, lambda news: None, random.Random(0))
        for _ in range(3):
            clerk.advance("t0")
gc.freeze()  # Or a worker's first collection would copy every page that it inherited.
