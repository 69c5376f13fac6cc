import fnmatch
import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.tools import ripgrep
from headrace.tools.globs import compile_glob
from tests.tools.running import make, use

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture(params=["plain", "repository"])
def project(request, tmp_path):
    files = {
        ".gitignore": "\ufeffbuild/\r\n*.log\r\n/src/made.py\r\n",
        "main.py": "import os\nneedle = 1\nprint(needle)\n",
        "debug.log": "needle",
        "build/out.py": "needle",
        "src/made.py": "needle",
        "src/app/[id]/page.tsx": "Needle\r\n",
        "src/é b.py": "needle\r\n",
        ".github/ci.yml": "",
    }
    if request.param == "repository":
        make(tmp_path, {".gitignore": "*", "p/.git/HEAD": "needle"})
    return make(tmp_path / "p", files)


async def lines(cwd, tool, **arguments):
    result = await use(cwd, tool, **arguments)
    assert result.outcome == "success", result.content
    return result.content.split("\n")


async def test_glob_gives_what_people_expect(project):
    everything = [".github/ci.yml", ".gitignore", "main.py", "src/app/[id]/page.tsx", "src/é b.py"]
    for pattern, path, expected in [
        ("*", None, [".github/", ".gitignore", "main.py", "src/"]),
        ("**/*", None, everything),
        ("**", ".", everything),
        ("./*.py", None, ["main.py"]),
        ("**/*.py", None, ["main.py", "src/é b.py"]),
        ("**/*.{yml,tsx}", None, [".github/ci.yml", "src/app/[id]/page.tsx"]),
        ("*", "src", ["src/app/", "src/é b.py"]),
        (f"{project}/src/*.py", None, ["src/é b.py"]),
        ("src/app/[id]/*", None, ["src/app/[id]/page.tsx"]),
        ("**/app", None, ["src/app/"]),
        ("build/*", None, ["build/out.py"]),
        ("*.tsx", None, ['No files match. For any depth, use "**/*.tsx".']),
    ]:
        assert await lines(project, "Glob", pattern=pattern, path=path) == expected, pattern


async def test_grep_modes_and_options(project):
    for arguments, expected in [
        ({}, ["main.py:2:needle = 1", "main.py:3:print(needle)", "src/é b.py:1:needle"]),
        ({"output_mode": "files_with_matches", "glob": "*"}, ["main.py", "src/é b.py"]),
        ({"output_mode": "count", "type": "py"}, ["main.py:2", "src/é b.py:1"]),
        ({"pattern": "^needle$", "-i": True, "glob": "!*.py"}, ["src/app/[id]/page.tsx:1:Needle"]),
        ({"path": "src", "glob": "src/*.py", "-n": False}, ["src/é b.py:needle"]),
        ({"pattern": "= 1", "path": "main.py", "-B": 1}, ["main.py-1-import os", "main.py:2:needle = 1"]),
        ({"pattern": r"os\n.*?1", "multiline": True}, ["main.py:1:import os", "main.py:2:needle = 1"]),
        ({"path": "debug.log"}, ["debug.log:1:needle"]),
        ({"offset": 2}, ["src/é b.py:1:needle"]),
        (
            {"head_limit": 1},
            ["main.py:2:needle = 1", "[There is more. Narrow the search, or go on with offset=1.]"],
        ),
    ]:
        assert await lines(project, "Grep", **{"pattern": "needle"} | arguments) == expected, arguments


async def test_long_results_are_cut_with_a_note(tmp_path):
    make(tmp_path, {f"d/{n:03}": "hit" + "x" * 2000 for n in range(250)} | {"z": ""})
    found = await lines(tmp_path, "Glob", pattern="**/*")
    assert found[-2:] == ["z", "[51 more. Narrow the pattern or the path to see them.]"]
    found = await lines(tmp_path, "Grep", pattern="hit")
    assert sum(map(len, found)) < 51_000
    assert found[-1].endswith(f"offset={len(found) - 1}.]")
    assert (await lines(tmp_path, "Grep", pattern="hit", offset=249))[0].startswith("d/249:1:hit")


async def test_no_ripgrep_configuration_is_honoured(tmp_path, monkeypatch):
    make(tmp_path, {"a": "needle", "rc": "--replace=changed\n", ".ignore": "a", ".rgignore": "a"})
    monkeypatch.setenv("RIPGREP_CONFIG_PATH", str(tmp_path / "rc"))
    assert await lines(tmp_path, "Grep", pattern="needle") == ["a:1:needle"]


async def test_odd_names_and_patterns_stay_text(tmp_path):
    make(tmp_path, {"-": "--version", "--help": "--version", "utf16": "--version".encode("utf-16")})
    os.mkfifo(tmp_path / "fifo")
    expected = ["./-:1:--version", "--help:1:--version", "utf16:1:--version"]
    assert await lines(tmp_path, "Grep", pattern="--version") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such a name")
async def test_a_name_that_is_not_utf8_can_be_listed(tmp_path):
    make(tmp_path, {os.fsdecode(b"caf\xe9"): "a"})
    assert await lines(tmp_path, "Glob", pattern="*") == ["caf?"]


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("Grep", {"pattern": "("}, "unclosed group"),
        ("Grep", {"pattern": "a\0"}, "NUL"),
        ("Grep", {"pattern": "a", "type": "nope"}, "unrecognized file type"),
        ("Grep", {"pattern": "a", "path": "fifo"}, "not a regular file"),
        ("Grep", {"pattern": "a", "path": "missing"}, "No such file"),
        ("Grep", {"pattern": "a", "-A": -1}, "negative"),
        ("Grep", {"pattern": "a", "glob": "[z-a]"}, "bad character range"),
        ("Glob", {"pattern": "{a,b}" * 30}, "braces"),
        ("Glob", {"pattern": "missing/*"}, "no folder"),
        ("Glob", {"pattern": ".git/*"}, "not searched"),
    ],
)
async def test_bad_input_fails_with_the_cause(tmp_path, tool, arguments, cause):
    os.mkfifo(make(tmp_path, {".git/HEAD": "a"}) / "fifo")
    result = await use(tmp_path, tool, **arguments)
    assert result.outcome == "failed"
    assert cause in result.content


async def test_no_pattern_hangs_a_search(tmp_path):
    make(tmp_path, {"a/" * 40 + "a" * 200: "a" * 10_000})
    assert (await lines(tmp_path, "Grep", pattern="(a+)+b"))[0].startswith("No matches")
    for pattern in ("**/" + "*a" * 40 + "b", "**/a/" * 20 + "b"):
        assert await lines(tmp_path, "Glob", pattern=pattern) == ["No files match."]


async def test_a_search_that_takes_too_long_is_stopped(tmp_path, monkeypatch):
    os.mkfifo(make(tmp_path, {"a": "a"}) / ".gitignore")
    monkeypatch.setattr(ripgrep, "TIMEOUT", 0.1)
    assert "took more than" in (await use(tmp_path, "Glob", pattern="*")).content


def reference(patterns, names):
    if not patterns or not names:
        return not patterns and not names
    if patterns[0] == "**":
        rest = patterns[1:] or ["*"]
        return any(reference(rest, names[skipped:]) for skipped in range(len(names)))
    return fnmatch.fnmatchcase(names[0], patterns[0]) and reference(patterns[1:], names[1:])


name_pattern = st.lists(st.sampled_from(["a", "b", "*", "?", "[ab]", "[!a]"]), min_size=1, max_size=3).map(
    "".join
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.just("**") | name_pattern, min_size=1, max_size=4),
    st.lists(st.text("ab", min_size=1, max_size=3), min_size=1, max_size=4),
)
def test_globs_agree_with_fnmatch(patterns, names):
    assert bool(compile_glob("/".join(patterns)).fullmatch("/".join(names))) == reference(patterns, names)
