import asyncio
import os
import signal

import pytest

# A background job starts with Ctrl-C ignored, and the programs that we test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _private_environment(tmp_path_factory, monkeypatch):
    """No test sees this machine's keys, model or stored sessions."""
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL")) or name.startswith("HEADRACE_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HEADRACE_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture
async def no_leaks():
    """Fails a test that leaves a task running."""
    before = asyncio.all_tasks()
    yield
    assert asyncio.all_tasks() - before - {asyncio.current_task()} == set()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skips_in_ci((yield))


def _no_skips_in_ci(report):
    # The recordings are not ours to ship, so only their tests may be missing what they need.
    if report.skipped and os.environ.get("CI") and "third-party recordings" not in str(report.longrepr[-1]):
        report.outcome, report.longrepr = (
            "failed",
            f"CI must provide what this test needs. {report.longrepr[-1]}",
        )
    return report
