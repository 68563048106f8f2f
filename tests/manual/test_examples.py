"""The notebooks and the manual's Python examples, run by Jupyter on a tiny checkpoint.

They share one kernel, and so its imports and compiled programs, but no names. Its folder has a
random model under SmolLM2's hub ids, `my-drafter` and `prompts.jsonl`. The hub is out of reach,
and so is PyTorch, which a user need not have.
"""

import json
import os
import shutil

import nbformat
import numpy as np
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_code_cell, new_notebook

from tests.manual.pages import NOTEBOOKS, PAGES, ROOT, examples, name_of
from tests.support.checkpoints import edit_tensors, write_drafter, write_json, write_target

TRAINING = {
    **{"steps": 2, "store": "runs/store", "examples": 8, "held_out": 2, "max_new_tokens": 8},
    **{"max_prompt_tokens": 96, "layers": 1, "block_size": 4, "anchors": 4, "nodes": 3},
    **{"optimizer": "adamw", "mask_token_id": 250},
}
# What follows a notebook's cell of parameters, and what its outputs must then hold.
PLANS = {
    "quick_start": ("", ["<svg", "Each tint is", "The same tokens: True"]),
    "train_a_drafter": (f"SETTINGS = {TRAINING}", ["after 2 steps", "image/png", "<svg"]),
    "functional_core": ("", ["rounds for 24 tokens", "of 8 drafts accepted"]),
    "treewy": ("NODES, KEY_HEADS, HEADS, SIZE = 8, 1, 2, 16", ["per_channel=True, xla"]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    target = write_target(folder / "HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=3)
    # "auto" is then float32 too, so that all examples share their programs.
    edit_tensors(target, lambda t: t.update({k: v.astype(np.float32) for k, v in t.items()}))
    write_json(target / "generation_config.json", {"eos_token_id": 2})
    # Like SmolLM2's, the template takes a turn of any role.
    tokenizer = target / "tokenizer_config.json"
    tokenizer.write_text(tokenizer.read_text().replace("raise_exception('no tools here')", "''"))
    shutil.copytree(target, folder / "HuggingFaceTB/SmolLM2-360M-Instruct")
    taps = {"mask_token_id": 259, "target_layer_ids": [0, 1, 2]}
    write_drafter(
        folder / "my-drafter", num_hidden_layers=1, num_target_layers=3, dflash_config=taps
    )
    (folder / "prompts.jsonl").write_text('{"prompt": "Why?"}\n{"prompt": "How?"}\n')
    return folder


@pytest.fixture(scope="module")
def run(folder):
    """Runs cells in an empty namespace, and returns their outputs as text."""
    this_python = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(new_notebook(), km=this_python, timeout=600, startup_timeout=300)
    own = {"HF_HUB_OFFLINE": "1", "IPYTHONDIR": str(folder / ".ipython"), "PYTHONPATH": str(ROOT)}

    def run(sources):
        client.nb.cells = [new_code_cell(source) for source in ["%reset -f", *sources]]
        for index, cell in enumerate(client.nb.cells):
            client.execute_cell(cell, index)
        return json.dumps([cell.outputs for cell in client.nb.cells])

    with client.setup_kernel(cwd=folder, env=os.environ | own, cleanup_kc=True):
        run(["import sys; sys.modules['torch'] = None"])
        yield run


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
@pytest.mark.cases(2)
def test_a_notebook_runs_and_then_each_of_its_cells_again(run, path):
    nbformat.validate(notebook := nbformat.read(path, 4))
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells), "Clear the outputs."
    parameters, expected = PLANS[path.stem]
    sources = [
        cell.source + f"\n{parameters}" * ("parameters" in cell.metadata.get("tags", []))
        for cell in cells
    ]
    # Backwards, no cell can count on its predecessor to renew what it used up.
    shown = run([*sources, *reversed(sources)])
    assert not [words for words in expected if shown.count(words) < 2]
    assert "tokens: False" not in shown and "Traceback" not in shown


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name_of)
def test_the_examples_of_a_page_run(run, page):
    # Jupyter reports an error in drawing a result, and carries on.
    assert '"output_type": "error"' not in run(examples(page))


def test_a_broken_example_fails_and_no_page_sees_anothers_names(run):
    assert "42" in run(["answer = 6 * 7", "answer"])
    with pytest.raises(CellExecutionError, match="NameError"):
        run(["answer"])
