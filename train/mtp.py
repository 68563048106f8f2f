"""Train an MTP head. This takes every flag of `specjax train`.

python train/mtp.py --target Qwen/Qwen3.5-4B --init mtp --data PROMPTS --out DIR
"""

import sys

from specjax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "--kind", "mtp", *sys.argv[1:]]))
