"""A model's files from the hub, one at a time. The hub's client retries transient errors."""

import contextlib
from pathlib import Path

from specjax.errors import SpecjaxError, first_line


def fetch_config(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "config.json"))
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        raise SpecjaxError(
            f"{repository} is not a folder, and the hub did not serve it ({_cause(error)}). "
            "Check the name and the connection; a gated model needs `hf auth login`."
        ) from None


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
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        if not any(getattr(response, "status_code", None) == 404 for response in responses):
            raise SpecjaxError(
                f"{repository}/{filename} is not cached, and the hub did not serve it "
                f"({_cause(error)}). Try again when the hub can be reached. If you know that the "
                f"cached files are the whole model, pass their folder: {snapshot}"
            ) from None
    with contextlib.suppress(OSError):
        absence.parent.mkdir(parents=True, exist_ok=True)
        absence.touch()
    return None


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
