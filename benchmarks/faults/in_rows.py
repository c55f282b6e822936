"""Faults between the data and what the model is fed."""

from benchmarks.faults.fault import Fault, after, around
from benchmarks.stacks import rows
from benchmarks.stacks.cases import FACTORY, with_trainer, with_trl
from benchmarks.stacks.wheels import LLAMAFACTORY, LLAMAFACTORY_STACK, TORCH, TRANSFORMERS, TRL, replace

_TOKENIZER, _COLLATOR = "transformers/tokenization_utils_base.py", "transformers/data/data_collator.py"
_SUPERVISED = "llamafactory/data/processor/supervised.py"
_COUNTS_THE_FIRST_LABEL = dict.fromkeys(("loss.replay", "grad.replay"), "A known fault of this transformers")


def _fault(name, says, wheel, edits, case, check="data.labels", **more):
    stack = {"environment": {"requirements": LLAMAFACTORY_STACK}} if wheel == LLAMAFACTORY else {}
    return Fault(name, check, wheel, edits, case, only_at="standard", says=says, **stack | more)


def _in_template(change):
    body = f"return original(self, {change}, *args[2:], **kwargs)"
    return {_TOKENIZER: around("PreTrainedTokenizerBase.apply_chat_template", body)}


def _in_collator(change):
    return {_COLLATOR: after("DataCollatorForSeq2Seq.__call__", change)}


FAULTS = [
    _fault(
        "template-drops-the-system-prompt",
        "the system prompt",
        TRANSFORMERS,
        _in_template("[turn for turn in args[1] if turn['role'] != 'system']"),
        with_trainer(),
    ),
    _fault(
        "template-folds-white-space",
        "white space",
        TRANSFORMERS,
        _in_template("[turn | {'content': ' '.join(turn['content'].split())} for turn in args[1]]"),
        with_trainer(model="tiny:llama+start-token"),
    ),
    _fault(
        "tokenizer-drops-what-is-not-ascii",
        "Text is lost or altered",
        TRANSFORMERS,
        {
            _TOKENIZER: around(
                "PreTrainedTokenizerBase.__call__",
                "return original(self, args[1].encode('ascii', 'ignore').decode(), **kwargs)",
            )
        },
        {"supervise": "all"},
    ),
    _fault(
        "end-token-masked-as-padding",
        "The token that ends an answer",
        TRANSFORMERS,
        _in_collator("result['labels'][result['labels'] == self.tokenizer.pad_token_id] = -100"),
        {"model": "tiny:llama+pad-is-end"},
    ),
    _fault(
        "weight-0-is-learnt",
        "weight 0",
        TRANSFORMERS,
        _in_collator(
            "for ids, labels in zip(result['input_ids'], result['labels']):\n"
            "    at = bytes(ids.clamp(max=255).tolist()).find(b'No idea.')\n"
            "    labels[at : at + 9] = ids[at : at + 9]"
        ),
        {"data": rows.WEIGHTED},
    ),
    _fault(
        "history-dropped",
        "turn 1",
        LLAMAFACTORY,
        {_SUPERVISED: replace("in enumerate(encoded_pairs):", "in enumerate(encoded_pairs[-1:]):")},
        FACTORY,
    ),
    _fault(
        "history-not-masked",
        "before the last",
        LLAMAFACTORY,
        {_SUPERVISED: replace("if self.data_args.mask_history and turn_idx != 0:", "if False:")},
        FACTORY | {"supervise": "last-answer"},
    ),
    _fault(
        "tools-dropped",
        "its tools",
        LLAMAFACTORY,
        {_SUPERVISED: replace('tools=examples["_tools"][i]', "tools=None")},
        FACTORY | {"data": rows.TOOLS},
    ),
    _fault(
        "neatly-packed-rows-see-each-other",
        "see each other",
        LLAMAFACTORY,
        {
            _SUPERVISED: replace(
                "packed_attention_masks += [i + 1] * len(batch_input_ids[index])",
                "packed_attention_masks += [1] * len(batch_input_ids[index])",
            )
        },
        FACTORY | {"args": {"neat_packing": True, "cutoff_len": 384}},
        "model.causal",
    ),
    _fault(
        "packed-rows-run-on",
        "see each other",
        TRL,
        {
            "trl/trainer/sft_trainer.py": after(
                "DataCollatorForLanguageModeling.torch_call",
                "result['position_ids'] = torch.arange(result['input_ids'].shape[1])[None]",
            )
        },
        with_trl("messages", supervise="all", args={"packing": True, "max_length": 384}),
        "model.causal",
    ),
    _fault(
        "trl-1.8.0-nothing-supervised",
        "nothing supervised",
        "trl==1.8.0",
        {},
        with_trl("completion", data=rows.HALF_TOO_LONG, args={"max_length": 96}),
        environment={"requirements": [TORCH, "transformers==5.15.0", "accelerate==1.15.0", "peft==0.21.0"]},
        mended_in="trl==1.9.0",
    ),
    _fault(
        "trl-0.16.1-doubled-start-token",
        "twice",
        "trl==0.16.1",
        {},
        with_trl("messages", model="tiny:llama+start-token", supervise="all", waive=_COUNTS_THE_FIRST_LABEL),
        environment={
            "requirements": [
                TORCH,
                "transformers==4.53.3",
                "accelerate==1.8.1",
                "peft==0.16.0",
                "datasets==3.6.0",
                "rich",
            ]
        },
        mended_in="trl==0.17.0",
    ),
]
