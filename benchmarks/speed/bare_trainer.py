"""python bare_trainer.py JOB: a recipe's job, with no observer and no analysis."""

import sys
from importlib import import_module

from acceptance.probe.job import Job

job = Job.read(sys.argv[1])
import_module(f"acceptance.probe.recipes.{job.recipe}").train(job)
