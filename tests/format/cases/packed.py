"""The bulk that a record keeps in its binary file."""

import math
from collections import deque


def build(shift):
    prompt = f"Réponds en {shift} mots. " * 100
    losses = [math.inf, 0, *(shift + 1 / step for step in range(1, 1000)), None]
    return {
        "history": {"losses": losses, "again": losses},
        "tokens": deque(range(shift, shift + 1000), maxlen=1000),
        "seeds": tuple((1 << 40) + shift - number for number in range(1000)),
        "prompts": [{"text": prompt, "scores": {"Note sur dix : " * 10: n + shift}} for n in range(200)],
    }


def facts(state):
    return state | {"is_one_list": state["history"]["losses"] is state["history"]["again"]}
