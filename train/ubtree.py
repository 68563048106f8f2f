"""Train a UBTree drafter. This takes every flag of `specjax train`.

python train/ubtree.py configs/train/qwen3-4b-ubtree.toml --data PROMPTS --out DIR
"""

import sys

from specjax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "--kind", "ubtree", *sys.argv[1:]]))
