"""python bare_trainer.py JOB: the trainer recipe's job, with no observer and no analysis."""

import sys

from acceptance.probe.job import Job
from acceptance.probe.recipes.trainer import train

train(Job.read(sys.argv[1]))
