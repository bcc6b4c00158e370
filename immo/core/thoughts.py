"""Turning a model's thinking on or off, and parting its thought from its reply."""

# What opens a thought, and what closes it.
THOUGHT_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}


def thinking_switches(thinking: bool | None) -> dict[str, bool]:
    """The variables by which chat templates know whether to think."""
    return {} if thinking is None else dict.fromkeys(("enable_thinking", "thinking"), thinking)


def split_thought(text: str, opened: bool = False) -> tuple[str, str]:
    """The thought and the reply. A thought that never closes leaves no reply.

    A chat template may itself open the thought, so a closing tag is enough.
    opened: the prompt is known to end inside a thought.
    """
    for opening, closing in THOUGHT_TAGS.items():
        thought, closed, reply = text.partition(closing)
        if closed or thought.lstrip().startswith(opening):
            return thought.strip().removeprefix(opening).strip(), reply.lstrip()
    return (text.strip(), "") if opened else ("", text)
