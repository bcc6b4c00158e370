"""Shortening a prompt that is too long: the oldest context goes, the question and choices never."""

from collections.abc import Sequence

from immo.core.episode import Call, Message


def droppable(call: Call) -> list[int]:
    """How many characters each message may lose from its beginning."""
    counts = [len(message.text) for message in call.messages]
    counts[-1] = call.messages[-1].text.rfind("\n") + 1
    for index in reversed(range(len(counts)) if call.keep else ()):
        text = call.messages[index].text
        if (at := text.rfind(call.keep)) >= 0:
            counts[index] = min(counts[index], text.rfind("\n", 0, at) + 1)
            if call.messages[index].speaker == "user":
                break
    return counts


def without_oldest(call: Call, characters: int) -> Sequence[Message]:
    kept: list[Message] = []
    for message, spare in zip(call.messages, droppable(call), strict=True):
        cut = min(spare, characters)
        characters -= cut
        text = message.text[cut:]
        opens = all(earlier.speaker == "system" for earlier in kept)
        # Chat templates want the user to speak first, and the speakers to alternate.
        if not text or (opens and message.speaker == "assistant"):
            continue
        if kept and kept[-1].speaker == message.speaker:
            text = f"{kept.pop().text}\n{text}"
        kept.append(Message(message.speaker, text))
    return kept
