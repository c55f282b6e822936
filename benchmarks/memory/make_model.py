"""python make_model.py FOLDER SETTINGS: gives a tiny model's folder another size."""

import json
import sys

from transformers import AutoConfig, AutoModelForCausalLM

config = AutoConfig.from_pretrained(sys.argv[1], **json.loads(sys.argv[2]))
AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[1])
