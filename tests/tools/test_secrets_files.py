import pytest

from headrace.tools import links
from headrace.tools.secrets_files import has_secret_name
from tests.tools.running import make, run

pytestmark = pytest.mark.usefixtures("no_leaks")

SECRET = """
    .env~ .env2 #.env# .env.swp .env_old .env.local.bak .envrc.local .flaskenv prod.env.bak prod.env.local
    .prod.env.swp tls.key.old tls.pem~ tls.key.2024-01-01 id_rsa.bak .netrc.orig .npmrc~ .pgpass.1
    .bash_history terraform.tfstate.backup terraform.tfstate.1700000000.backup terraform.tfvars.json
    secrets/db_password.txt deploy/.secrets/token credentials/aws secrets.prod.yaml secrets.yaml.bak
    prod-secrets.json client_secret_1.json credentials.old .ssh.bak/config .mcp.json .mcp.json.bak
    .git/config.bak .git/modules/a/b/config .git/worktrees/a/config.worktree /proc/1/task/1/environ
"""
ORDINARY = """
    .env.example .env.local.sample prod.env.template secrets.example.yaml secrets.yaml.example id_rsa.pub
    .environment environment.yml .env/lib/a.py vite.env.d.ts cache.key.go keys.py secrets.py test_secrets.py
    src/secrets/manager.py credentials/oauth.go docs/secrets.md secretary.txt .git/HEAD config monkey.txt
"""


def test_copies_and_siblings_are_secrets_files_but_code_and_samples_are_not():
    copies = [".env copy", ".env (1)", "secrets copy.yaml", "credentials (2).json", "prod.env - Copy"]
    assert [name for name in SECRET.split() + copies if not has_secret_name(name)] == []
    assert [name for name in ORDINARY.split() if has_secret_name(name)] == []


@pytest.mark.parametrize(
    ("link", "target"),
    [(".env", "config/dev.conf"), ("apps/web/.env", "../../config/dev.conf"), ("secrets", "config")],
)
async def test_a_file_is_secret_from_when_a_link_gives_it_such_a_name(tmp_path, link, target):
    make(tmp_path, {"config/dev.conf": "hidden", "apps/web/a": ""})
    calls = [("Read", {"file_path": "config/dev.conf"}), ("Grep", {"pattern": "hid"})]
    results = await run(tmp_path, calls, lambda: (tmp_path / link).symlink_to(target), calls)
    assert ["hidden" in result.content for result in results] == [True, True, False, False]


async def test_a_link_counts_however_many_folders_come_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(links, "TOP_FOLDERS", 2)
    make(tmp_path, {"dev.conf": "hidden", "other.conf": "hidden too", "a/b/c/d/e": ""})
    (tmp_path / "a/b/c/d/.env").symlink_to(tmp_path / "dev.conf")
    results = await run(tmp_path, [("Read", {"file_path": name}) for name in ("dev.conf", "other.conf")])
    assert [result.outcome for result in results] == ["denied", "success"]
