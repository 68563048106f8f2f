"""Train a DFlash drafter. This takes every flag of `specjax train`.

python train/dflash.py configs/train/qwen3-4b.toml --data PROMPTS --out DIR
"""

import sys

from specjax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "--kind", "dflash", *sys.argv[1:]]))
