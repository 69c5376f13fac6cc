import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import UserError
from headrace.tools import builtin_tools, edit, read
from tests.tools.running import make, run, use

pytestmark = pytest.mark.usefixtures("no_leaks")

NAME = "mes données/café 1.txt"
FORMS = [
    (encoding, mark, end)
    for encoding, mark in [
        ("utf-8", ""),
        ("utf-8", "\ufeff"),
        ("utf-16-le", "\ufeff"),
        ("utf-16-be", "\ufeff"),
    ]
    for end in ("\n", "\r\n", "\r")
]


def test_builtin_tools_are_shared_and_picked_by_name():
    assert [tool.name for tool in builtin_tools(["Bash", "Bash"])] == ["Bash", "TaskOutput", "TaskStop"]
    assert builtin_tools(["Read"])[0] is builtin_tools()[0]
    with pytest.raises(UserError, match=r"'read'.*Read, Write"):
        builtin_tools(["read"])


@pytest.mark.parametrize(("encoding", "mark", "end"), FORMS)
async def test_a_file_reads_clean_and_keeps_its_form(tmp_path, encoding, mark, end):
    def saved(text):
        return (mark + text.replace("\n", end)).encode(encoding)

    file = make(tmp_path, {NAME: saved("é one\ntwo\nthree")}) / NAME
    file.chmod(0o751)
    versions = []
    results = await run(
        tmp_path,
        ("Read", {"file_path": NAME}),
        ("Edit", {"file_path": NAME, "old_string": "é one\ntwo\n", "new_string": "1\n2\nü\n"}),
        lambda: versions.append(file.read_bytes()),
        ("Write", {"file_path": NAME, "content": "new\ntext\n"}),
        permission_mode="acceptEdits",
    )
    assert results[0].content == "1\té one\n2\ttwo\n3\tthree"
    assert [*versions, file.read_bytes()] == [saved("1\n2\nü\nthree"), saved("new\ntext\n")]
    assert file.stat().st_mode & 0o777 == 0o751
    assert os.listdir(file.parent) == [file.name]


async def test_read_pages_through_a_large_file(tmp_path):
    make(tmp_path, {"a": "".join(f"line {n}\n" for n in range(1, 3001))})
    assert (await use(tmp_path, "Read", file_path="a")).content.endswith(
        "2000\tline 2000\n[There is more. Read on with offset=2001.]"
    )
    page = await use(tmp_path, "Read", file_path="a", offset=2999, limit=2)
    assert page.content == "2999\tline 2999\n3000\tline 3000"
    assert "ends at line 3000" in (await use(tmp_path, "Read", file_path="a", offset=4000)).content


async def test_read_bounds_long_lines_and_the_whole(tmp_path):
    make(tmp_path, {"a": ("x" * 30_000 + "\n") * 20})
    content = (await use(tmp_path, "Read", file_path="a")).content
    assert len(content) < 51_000
    assert "line is cut" in content
    assert content.endswith("offset=5.]")


async def test_read_gives_an_image_by_its_content(tmp_path):
    png = b"\x89PNG\r\n\x1a\n" + bytes(20)
    make(tmp_path, {"photo.JPG": png, "huge.png": png + bytes(read.MAX_IMAGE)})
    (image,) = (await use(tmp_path, "Read", file_path="photo.JPG")).files
    assert (image.data, image.media_type) == (png, "image/png")
    assert "smaller copy" in (await use(tmp_path, "Read", file_path="huge.png")).content


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing", "No such file"),
        (".", "is a folder"),
        ("fifo", "not a regular file"),
        ("/dev/zero", "not a regular file"),
        ("binary", "binary file"),
        ("a\0b", "NUL"),
        ("x" * 300, "too long"),
        ("loop", "links"),
    ],
)
async def test_what_cannot_be_read_or_edited_fails_with_the_cause(tmp_path, path, cause):
    make(tmp_path, {"binary": b"a\0b"})
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "loop").symlink_to("loop")
    for result in (
        await use(tmp_path, "Read", file_path=path),
        await use(tmp_path, "Edit", file_path=path, old_string="a", new_string="b"),
    ):
        assert result.outcome == "failed"
        assert cause in result.content


async def test_a_file_that_does_not_decode_is_never_rewritten(tmp_path):
    data = "café\n".encode("cp1252")
    make(tmp_path, {"a": data})
    shown, *changes = await run(
        tmp_path,
        ("Read", {"file_path": "a"}),
        ("Edit", {"file_path": "a", "old_string": "caf", "new_string": "th"}),
        ("Write", {"file_path": "a", "content": "tea"}),
        permission_mode="acceptEdits",
    )
    assert "not UTF-8" in shown.content
    assert all("not valid UTF-8 (at byte 3)" in result.content for result in changes)
    assert (tmp_path / "a").read_bytes() == data


async def test_a_change_since_the_read_is_not_overwritten(tmp_path):
    make(tmp_path, {"a": "one two"})
    change = ("Edit", {"file_path": "a", "old_string": "two", "new_string": "2"})
    replace = ("Write", {"file_path": "a", "content": ""})
    look = ("Read", {"file_path": "a"})
    steps = [replace, look, lambda: make(tmp_path, {"a": "ONE two"}), change, replace, look, change]
    results = await run(tmp_path, *steps, permission_mode="acceptEdits")
    assert "Read it before" in results[0].content
    assert ["changed since" in result.content for result in results[2:4]] == [True, True]
    assert (tmp_path / "a").read_text() == "ONE 2"


@pytest.mark.parametrize(
    ("old", "cause"),
    [
        ("a", "occurs 3 times"),
        ("aa", "occurs 2 times"),
        ("b", "not in"),
        ("a\te", "spaces"),
        ("", "empty"),
        ("é", "accents"),
    ],
)
async def test_edit_needs_one_exact_match(tmp_path, old, cause):
    make(tmp_path, {"a": "aaa e\u0301"})
    assert cause in (await use(tmp_path, "Edit", file_path="a", old_string=old, new_string="x")).content
    assert (tmp_path / "a").read_text() == "aaa e\u0301"


async def test_replace_all_leaves_mixed_line_ends_alone(tmp_path):
    make(tmp_path, {"a": "x\r\ny\nx\ny\r\nz\n"})
    await use(tmp_path, "Edit", file_path="a", old_string="x\ny", new_string="\\1\n2", replace_all=True)
    assert (tmp_path / "a").read_bytes() == b"\\1\r\n2\n\\1\n2\r\nz\n"


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("ab\r\n", min_size=1), st.data())
def test_a_match_maps_back_to_the_same_text(text, data):
    plain = edit._unix(text)
    start = data.draw(st.integers(0, len(plain) - 1))
    old = plain[start : data.draw(st.integers(start + 1, len(plain)))]
    spans = edit._find(text, old, every=True)
    assert [edit._unix(text[a:b]) for a, b in spans] == [old] * plain.count(old)
    assert not any(text[max(end - 1, 0) : end + 1] == "\r\n" for span in spans for end in span)


async def test_edits_of_one_turn_apply_in_order_and_through_a_link(tmp_path):
    make(tmp_path, {"a": "0"})
    (tmp_path / "link").symlink_to("a")
    edits = [
        ("Edit", {"file_path": "link", "old_string": f"{n}", "new_string": f"{n + 1}"}) for n in range(9)
    ]
    await run(tmp_path, edits, permission_mode="acceptEdits")
    assert (tmp_path / "a").read_text() == "9"
    assert (tmp_path / "link").is_symlink()


async def test_write_makes_folders_and_respects_read_only_files(tmp_path):
    await use(tmp_path, "Write", file_path="x/y/a", content="a\r\nb")
    assert (tmp_path / "x/y/a").read_bytes() == b"a\r\nb"
    (tmp_path / "x/y/a").chmod(0o444)
    assert (
        "read-only" in (await use(tmp_path, "Edit", file_path="x/y/a", old_string="a", new_string="")).content
    )


async def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    make(tmp_path, {"a": "old"})
    monkeypatch.setattr(os, "fsync", full)
    assert (
        "No space" in (await use(tmp_path, "Edit", file_path="a", old_string="old", new_string="new")).content
    )
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a", "old")]
