import pytest

from headrace import Agent
from headrace.capabilities import ProjectInstructions
from tests.capabilities.scripts import Script
from tests.tools.running import make

TEXT = "Use tabs.\nSay café."


async def instructions_in(cwd):
    model = Script()
    await Agent(model, cwd=cwd, capabilities=[ProjectInstructions()]).run("go")
    return model.infos[0].instructions


@pytest.mark.parametrize(
    ("name", "content"), [("AGENTS.md", TEXT), ("agents.MD", "\ufeff" + TEXT.replace("\n", "\r\n"))]
)
async def test_the_file_joins_the_instructions(tmp_path, name, content):
    assert await instructions_in(tmp_path) is None
    (tmp_path / name).write_bytes(content.encode())
    assert (await instructions_in(tmp_path)).endswith(f":\n\n{TEXT}")


@pytest.mark.parametrize(
    ("target", "content", "cause"),
    [
        ("docs/guide.md", TEXT.encode(), None),
        ("../notes.md", TEXT.encode(), "outside the project"),
        (".env", b"KEY=dummy", "not a Markdown file"),
        ("key.md", b"-----BEGIN PRIVATE KEY-----\nZHVtbXk=", "secrets file"),
        ("guide.md", TEXT.encode("cp1252"), "not UTF-8"),
        ("guide.md", b"# Rules\n" + "Use tabs.".encode("utf-16-le"), "UTF-16"),
        ("guide.md", b"x" * 300_000, "larger than"),
        ("guide.md", None, "No such file"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_only_markdown_of_the_project_is_read(tmp_path, caplog, target, content, cause):
    project = tmp_path / "project"
    (project / "docs").mkdir(parents=True)
    if content:
        (project / target).write_bytes(content)
    (project / "AGENTS.md").symlink_to(target)
    instructions = await instructions_in(project)
    if cause:
        assert instructions.startswith("Tell the user") and cause in instructions and "\n" not in instructions
        assert cause in caplog.text and "AGENTS.md" in caplog.text
    else:
        assert TEXT in instructions


async def test_a_subfolder_follows_each_file_from_the_root_of_its_repository_down(tmp_path):
    folders = {"": "outside", "repo/": "root", "repo/a/b/": "near", "repo/a/b/c/": "below"}
    make(tmp_path, {f"{folder}AGENTS.md": text for folder, text in folders.items()})
    near = "The project's instructions, from AGENTS.md:\n\nnear"
    assert await instructions_in(tmp_path / "repo/a/b") == near
    make(tmp_path, {"repo/.git": "gitdir: elsewhere"})
    root = "The project's instructions, from ../../AGENTS.md:\n\nroot"
    assert await instructions_in(tmp_path / "repo/a/b") == f"{root}\n\n{near}"
