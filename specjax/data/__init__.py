"""Reads prompts and chats: finds a source's files, parses their rows, and tokenizes them."""

from specjax.data.reader import read_prompts
from specjax.data.reading import Reading
from specjax.data.rows import Row
from specjax.data.sources import data_files
from specjax.data.tally import BadRow, Tally
from specjax.data.template import Template

__all__ = ["BadRow", "Reading", "Row", "Tally", "Template", "data_files", "read_prompts"]
