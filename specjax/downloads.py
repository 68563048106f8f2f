"""A model's files from the hub, one at a time."""

import logging
from pathlib import Path

from specjax.errors import SpecjaxError, first_line

logger = logging.getLogger(__name__)


def fetch_config(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "config.json"))
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        raise SpecjaxError(
            f"{repository} is not a folder, and the hub did not serve it ({first_line(error)}). "
            "Check the name and the connection; a gated model needs `hf auth login`."
        ) from None


def fetch(repository: str, filename: str, revision: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if try_to_load_from_cache(repository, filename, revision=revision) is not None:
        return None  # The file is not in the snapshot, and the cache knows that the hub lacks it.
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        # A mirror's plain 404 arrives as this error too.
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None
        logger.warning(
            "The hub is out of reach and %s is not cached. Going on as if %s had no such file.",
            filename,
            repository,
        )
        return None
    except errors.EntryNotFoundError:
        return None
    except Exception as error:
        raise SpecjaxError(
            f"{repository}/{filename} could not be downloaded ({first_line(error)}). Try again."
        ) from None
