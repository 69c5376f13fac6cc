"""From a repository or a folder to a quantised copy in the cache."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from ...exceptions import UserError

# Only the top folder: repositories keep other formats and training logs below it.
FILES: dict[str, Any] = {"allow_patterns": ["*.safetensors", "*.json", "*.jinja"], "ignore_patterns": ["*/*"]}
NEEDED = ("config.json", "tokenizer.json", "tokenizer_config.json", "*.safetensors")
CAVEAT = (
    "The embedded model is for trying things out: it is slow, and often wrong. "
    "For real work, choose another with --model or HEADRACE_MODEL."
)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def cached_copy(source: str, quantise: Callable[[Path, Path], None]) -> Path:
    """The folder of the quantised copy. It appears in one step, so if it exists it is whole."""
    copy = _place(source)
    if copy.exists():
        return copy
    copy.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{copy}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"Waiting for another process that is preparing {source}.")
        lock.acquire()
    try:
        if not copy.exists():
            original = Path(source) if os.path.isabs(source) else _download(source)
            _check(source, [path.name for path in original.iterdir()])
            say(f"Quantising {source} into {copy}. This happens once, and may take a minute.")
            partial = Path(f"{copy}.partial")
            shutil.rmtree(partial, ignore_errors=True)  # What an interrupted run left.
            partial.mkdir()
            quantise(original, partial)
            partial.rename(copy)
            say(CAVEAT)
    finally:
        lock.release()
    return copy


def _place(source: str) -> Path:
    identity: list[object] = [source, version("mistralrs")]
    if os.path.isabs(source):
        if not os.path.isdir(source):
            raise UserError(f"{source} is not a folder. Name a model's folder or a Hugging Face repository.")
        files = [p for pattern in FILES["allow_patterns"] for p in Path(source).glob(pattern)]
        identity += sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)
    home = Path(os.environ.get("HEADRACE_HOME") or platformdirs.user_cache_dir("headrace"))
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return home.expanduser().absolute() / "models" / f"{Path(source).name}-{digest}"


def _check(source: str, names: list[str]) -> None:
    if missing := [pattern for pattern in NEEDED if not any(Path(name).match(pattern) for name in names)]:
        raise UserError(
            f"{source} is not a chat model in safetensors format: it has no {', '.join(missing)}."
        )


def _download(repository: str) -> Path:
    from huggingface_hub import constants, errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            files = snapshot_download(repository, dry_run=True, **FILES)
        _check(repository, [file.filename for file in files])
        if size := sum(file.file_size for file in files if file.will_download):
            say(f"Downloading {repository} ({size / 1e9:.2f} GB) into {constants.HF_HUB_CACHE}")
        with nullcontext() if size else disable_progress_bars():
            return Path(snapshot_download(repository, **FILES))
    except (OSError, errors.HFValidationError) as error:
        cause = error.__cause__ or error
        refused = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404)
        if refused or isinstance(error, errors.HFValidationError):
            raise UserError(
                f"{repository} is neither a folder nor a Hugging Face repository that you can read. "
                "Check the name, and set HF_TOKEN if the repository is private or gated."
            ) from None
        with suppress(OSError):  # Downloaded before, though not yet quantised.
            return Path(snapshot_download(repository, local_files_only=True, **FILES))
        raise UserError(
            f"Could not download {repository} from Hugging Face: {str(cause).rstrip('.')}. "
            "The first run needs the network. Try again, or name a folder that holds the model."
        ) from None
