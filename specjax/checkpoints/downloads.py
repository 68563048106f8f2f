"""A model's files from the hub, one at a time. The hub's client retries transient errors."""

import contextlib
from pathlib import Path

from specjax.checkpoints import gguf
from specjax.errors import SpecjaxError, first_line


def fetch_first(repository: str, revision: str | None, filename: str, otherwise: str) -> Path:
    """The first file of a snapshot: `filename`, or `otherwise` if the repository lacks that."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        cause, is_absent = _cause(error), _is_absent(error)
    with contextlib.suppress(Exception):
        # A hub that did not answer is not waited for twice.
        cached = not is_absent
        return Path(
            hf_hub_download(repository, otherwise, revision=revision, local_files_only=cached)
        )
    name = f"{repository}@{revision}" if revision else repository
    if is_absent:
        gguf.refuse_among(name, list_files(repository, revision))
    raise SpecjaxError(
        f"{name} is not a folder, and the hub did not serve it ({cause}). Check the name"
        f"{', the revision' * bool(revision)} and the connection; a gated model needs "
        "`hf auth login`."
    )


def fetch(repository: str, filename: str, snapshot: Path) -> Path | None:
    """A file that the `snapshot` folder lacks. None only if the repository is known to lack it."""
    from huggingface_hub import hf_hub_download

    # The hub's client notes a missing file here, but not when a mirror answers.
    absence = snapshot.parents[1] / ".no_exist" / snapshot.name / filename
    if absence.exists() or _is_unlisted(repository, filename, snapshot.name):
        return None
    try:
        return Path(hf_hub_download(repository, filename, revision=snapshot.name))
    except Exception as error:
        if not _is_absent(error):
            raise SpecjaxError(
                f"{repository}/{filename} is not cached, and the hub did not serve it "
                f"({_cause(error)}). Try again when the hub can be reached. If you know that the "
                f"cached files are the whole model, pass their folder: {snapshot}"
            ) from None
    with contextlib.suppress(OSError):
        absence.parent.mkdir(parents=True, exist_ok=True)
        absence.touch()
    return None


def list_files(repository: str, revision: str | None) -> list[str]:
    """Empty if the hub does not tell."""
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repository, revision=revision)
    except Exception:
        return []


def _is_absent(error: Exception) -> bool:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(getattr(response, "status_code", None) == 404 for response in responses)


def _is_unlisted(repository: str, filename: str, commit: str) -> bool:
    """`hf download` leaves a list of the repository's files in the cache."""
    try:
        from huggingface_hub import get_cached_repo_tree

        listed = get_cached_repo_tree(repository, revision=commit)
    except Exception:  # There is no such list.
        return False
    return filename not in {file.path for file in listed}


def _cause(error: Exception) -> str:
    cause = error.__cause__
    return first_line(cause if isinstance(cause, Exception) else error)
