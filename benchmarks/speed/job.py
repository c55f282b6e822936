"""python job.py FOLDER OUTPUT: the LLaMA-Factory job as a maintainer would run it, with no probe."""

import json
import sys
from pathlib import Path

from llamafactory.train.tuner import run_exp

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    places = {
        "model_name_or_path": str(folder / "model"),
        "dataset_dir": str(folder),
        "output_dir": sys.argv[2],
    }
    run_exp(args=json.loads((folder / "args.json").read_text()) | places | {"dataset": "rows"})
