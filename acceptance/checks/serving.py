"""Does the server give a sane answer?"""

import re

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, finding
from acceptance.checks.reads import Read
from acceptance.contracts.plan import SERVE
from acceptance.contracts.verdict import CheckResult

_GARBLED = {
    "bytes that were not decoded": r"\ufffd|<0x[0-9A-F]{2}>",
    "control characters": r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]",
    "a tokenizer's marks for spaces": r"[Ġ▁].{0,40}[Ġ▁]|ĊĊ",
    "special tokens": r"<[|\uff5c][^<>]{1,40}[|\uff5c]>|</s>|<(unk|pad|eos|end_of_turn)>",
    "UTF-8 that was read as Latin-1": r"â€|Ã[\xa0-\xbf]",
    # Rules, tables and numbers repeat characters rightly.
    "one piece over and over": r"(?s)((?![-=_*#.:|\s\d]{20}).{1,20}?)\1{19}",
}


def _final(text: str) -> str:
    """Without the reasoning, in which a model may name the right answer and then give another."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def _holds(text: str, words: str) -> bool:
    # Whole words, where the script has words.
    pattern = rf"(?<![a-z0-9](?=[a-z0-9])){re.escape(words)}(?!(?<=[a-z0-9])[a-z0-9])"
    return bool(re.search(pattern, text, re.IGNORECASE))


@check("serve.answer", "opt-in", Read("answer.seconds", SERVE), opt_in="serve", for_servers=True)
def serve_answer(case: CaseFacts) -> CheckResult:
    serve, answer = case.plan.settings.serve, case.ranks(SERVE)[0].answer
    if not (serve and answer):
        raise NotRunError("The server was never ready to be asked.")
    final, shown = _final(answer.text), repr(answer.text[-300:])
    if answer.problem:
        return finding("failed", f"The server did not answer: {answer.problem}.")
    for kind, pattern in _GARBLED.items():
        if re.search(pattern, final):
            return finding("failed", f"The answer is garbled, with {kind}: {shown}.")
    if answer.finish_reason != "stop":
        message = f"The answer did not finish by itself, within {serve.max_tokens} tokens: {shown}."
        return finding("failed", message, observed=str(answer.finish_reason), limit="stop")
    if (answer.completion_tokens or 0) < 1 or not final:
        message = f"The server counted no decoded token, or gave no final answer: {shown}."
        return finding("failed", message, observed=answer.completion_tokens or 0, limit="at least 1")
    if lacking := [words for words in serve.expect if not _holds(final, words)]:
        return finding("failed", f"The final answer lacks {', '.join(map(repr, lacking))}: {final[-300:]!r}.")
    message = f"It answered in {answer.completion_tokens} tokens and {answer.seconds:.1f} s: {final[:300]!r}."
    return finding("passed", message, observed=answer.completion_tokens)
