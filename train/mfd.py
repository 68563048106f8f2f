"""Train an MFD drafter. This takes every flag of `specjax train`.

python train/mfd.py configs/train/qwen3-4b-mfd.toml --data PROMPTS --out DIR
"""

import sys

from specjax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "--kind", "mfd", *sys.argv[1:]]))
