"""Fixtures whose values come from one other process, which has a device. A start takes long, so they share it."""

import tempfile
import traceback
from pathlib import Path
from unittest.mock import patch

import pytest
from harness import TIMEOUT, on_ranks

SECONDS_A_JOB = 5


class Jobs:
    """Its module needs a fixture `outcomes` that returns what the method of that name does."""

    def __init__(self):
        self._jobs = {}

    def __call__(self, *cases, long=()):
        """Makes a fixture of what the function returns over there, for each of `cases`. It is given a folder."""

        def register(function):
            name = function.__name__
            self._jobs |= {(name, case): function for case in cases or [None]}

            def fixture(request, outcomes):
                value, error = outcomes[name, getattr(request, "param", None)]
                assert not error, error
                return value

            params = [pytest.param(case, marks=[pytest.mark.long] * (case in long), id=str(case)) for case in cases]
            return pytest.fixture(fixture, params=params or None, name=name)

        return register

    def outcomes(self, request, run, folder, env=None, gpu=False):
        """Of the jobs that this session's tests use. The other process calls `run`, which calls the method `run`."""
        items = [item for item in request.session.items if getattr(item, "module", None) is request.module]
        wanted = {
            (name, getattr(item, "callspec", None) and item.callspec.params.get(name))
            for item in items
            if not item.get_closest_marker("skip")
            for name in item.fixturenames
        }
        keys, env = [key for key in self._jobs if key in wanted], {"HF_HOME": str(folder)} | (env or {})
        with patch("harness.TIMEOUT", TIMEOUT + SECONDS_A_JOB * len(keys)):
            return on_ranks(1, run, folder, keys, how="python", env=env, gpu=gpu)[0]

    def run(self, folder, keys):
        outcomes = {}
        for name, case in keys:
            try:
                own = Path(tempfile.mkdtemp(dir=folder))
                outcomes[name, case] = self._jobs[name, case](own, *([] if case is None else [case])), None
            except (Exception, pytest.fail.Exception):
                outcomes[name, case] = None, traceback.format_exc()
        return outcomes
