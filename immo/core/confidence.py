from immo.core.episode import Episode


def confidence_of(episode: Episode) -> float | None:
    """The answering model's probability for its answer. Where several vote, no one's is the society's."""
    answers = [turn.reply for turn in episode.turns if turn.call.kind == "answer"]
    known = [reply.confidence for reply in answers if reply.confidence is not None]
    return round(known[0], 4) if len(known) == 1 else None
