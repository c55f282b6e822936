"""A job that trains nothing. It says that it has started, then does what the test writes to it."""

import os
import sys
import time
from pathlib import Path

mailbox, name = Path(sys.argv[1]), sys.argv[2]
(mailbox / f"{name}.new").write_text(f"{os.getpid()} {os.environ['CUDA_VISIBLE_DEVICES']}")
(mailbox / f"{name}.new").rename(mailbox / f"{name}.started")
while not (mailbox / f"{name}.end").exists():
    time.sleep(0.05)
raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
