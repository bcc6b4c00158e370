"""Shortening a prompt that is too long: the oldest context goes, the question, choices and images never."""

from collections.abc import Sequence
from dataclasses import replace

from immo.core.episode import IMAGE_MARK, Call, Message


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
    for index, message in enumerate(call.messages):
        if message.images:  # It keeps every mark, and at least its last line.
            mark = IMAGE_MARK.search(message.text)
            end = mark.start() if mark else len(message.text.rstrip())
            counts[index] = min(counts[index], message.text.rfind("\n", 0, end) + 1)
    return counts


def without_oldest(call: Call, characters: int) -> Sequence[Message]:
    kept: list[Message] = []
    for message, spare in zip(call.messages, droppable(call), strict=True):
        cut = min(spare, characters)
        characters -= cut
        message = replace(message, text=message.text[cut:])
        opens = all(earlier.speaker == "system" for earlier in kept)
        # Chat templates want the user to speak first, and the speakers to alternate.
        out_of_turn = opens and message.speaker == "assistant"
        if not message.images and (out_of_turn or not message.text):
            continue
        if out_of_turn:
            message = replace(message, speaker="user")
        if kept and kept[-1].speaker == message.speaker:
            message = kept.pop().followed_by(message)
        kept.append(message)
    return kept
