"""Data files, for a case's `data`. write_config saves them beside the config."""

import io
import itertools
import random

from PIL import Image

from acceptance.planning.pictures import as_url

LETTERS = [{"instruction": chr(letter), "output": chr(letter + 1)} for letter in range(ord("a"), ord("k"))]
QUIZ = [
    {"instruction": question, "output": answer}
    for question, answer in [
        *((f"{n}*{n}", str(n * n)) for n in range(1, 5)),
        ("Humans have how many teeth?", "32"),
        ("Assistant or master?", "A"),
        ("Human: who?", "Assistant: me"),
        ("Colour of snow?", "White"),
    ]
]
SPECIAL_TEXT = [
    *({"prompt": f"What is {n} and {n}?", "completion": f"It is {2 * n}."} for n in range(7)),
    {"prompt": "What pads?", "completion": "Either <|endoftext|> or <|im_end|><|im_end|> does."},
]
WEIGHTED = [
    {
        "system": f"You are tally {n}.",
        "tools": "[]",
        "conversations": [
            {"from": "human", "value": f"What comes after {n}?"},
            {"from": "gpt", "value": "No idea.", "weight": 0},
            {"from": "human", "value": "Once more."},
            {"from": "gpt", "value": f"That is {n + 1}."},
        ],
    }
    for n in range(8)
]
TOOLS = [
    {
        "tools": '[{"name": "weather", "description": "Gives it.", "parameters": {"properties": {}}}]',
        "conversations": [
            {"from": "human", "value": f"Is it warm in town {n}?"},
            {"from": "function_call", "value": f'{{"name": "weather", "arguments": {{"at": "Town-{n}"}}}}'},
            {"from": "observation", "value": f"{n + 20} degrees"},
            {"from": "gpt", "value": f"Yes, it has {n + 20}."},
        ],
    }
    for n in range(8)
]
TEXT = [{"text": f"Note {n}: {'the ferry left at dawn, ' * (n % 4 + 1)}und schön."} for n in range(10)]
HALF_TOO_LONG = [
    {
        "instruction": f"Sum {n}: {n} and 3?" + " Work it through slowly." * 5 * (n % 2),
        "output": f"It is {n + 3}.",
    }
    for n in range(12)
]
"""At a limit of 96 tokens, every second answer lies past it."""


EQUALLY_LONG = [
    {
        "messages": [
            {"role": "user", "content": f"Where does ferry {number} go on its first trip?"},
            {
                "role": "assistant",
                "content": f"Ferry {number} sails north until it reaches pier {number + 7}.",
            },
        ]
    }
    for number in range(20, 32)
]


def with_images():
    """Two rows of each three have the same text, and differ in their images alone."""
    generator = random.Random(0)

    def image(mode, kind):
        size = (generator.randint(40, 300), generator.randint(40, 300))
        noise = Image.frombytes("RGB", (6, 6), generator.randbytes(108)).resize(size).convert(mode)
        noise.save(file := io.BytesIO(), kind)
        return as_url(file.getvalue())

    kinds = itertools.cycle([("RGB", "JPEG"), ("L", "PNG"), ("P", "GIF"), ("RGBA", "PNG")])
    return [
        {"question": "What is shown?", "answer": f"Fog, {at // 3}." if at % 3 else f"Rain {at}."}
        | {"images": [image(*next(kinds)) for _ in range(1 + (at % 3 == 0))]}
        for at in range(9)
    ]
