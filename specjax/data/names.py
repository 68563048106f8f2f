"""What a file's name says about it."""

import re

_SUFFIX = re.compile(r"\.(jsonl?|ndjson|jsonlines|csv|tsv|txt|parquet|arrow|feather)(\.gz)?$")
_ABOUT = re.compile(
    r"[._]|~\$"  # hidden files, markers such as _SUCCESS, and Excel's lock files
    r"|(readme|licen[sc]es?|copying|notice)([-_](\w+-?)?[\d.]*)?(\.txt|\.md)?$"
    r"|(dataset_infos?|dataset_dict|state)\.json$"  # as `datasets` saves them
)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}


def suffix_of(name: str) -> str | None:
    """The extension that names a known format, in lower case and without `.gz`."""
    match = _SUFFIX.search(name.lower())
    return match[1] if match else None


def is_about_data(name: str) -> bool:
    return bool(_ABOUT.match(name.lower()))


def is_data(path: str) -> bool:
    return bool(suffix_of(path)) and not any(map(is_about_data, path.split("/")))


def split_of(path: str) -> str | None:
    words = re.findall(r"[a-z]+", path.lower())
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)
