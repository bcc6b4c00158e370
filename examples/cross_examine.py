"""A society of your own. Name it as examples/cross_examine.py:cross_examine to run, score or train it."""

from immo import Message, Problem, Role


async def cross_examine(
    problem: Problem, detective: Role, witness: Role, judge: Role, *, questions: int = 2
) -> str:
    """A detective questions a witness who sees the picture; a judge decides from the record alone."""
    case = f"Problem: {problem.question}\nChoices: {' | '.join(problem.choices)}"
    talk, record = [Message("user", f"{case}\nAsk the witness about the picture.")], []
    for _ in range(questions if problem.image else 0):
        question = await detective(talk, kind="ask", start="Question:", stop=("?", "\n"))
        answer = await witness(question, images=problem.images, stop="\n")
        talk += [Message("assistant", f"Question: {question}"), Message("user", f"Witness: {answer}")]
        record.append(f"{question} {answer}")
    evidence = "\n".join([*record, case])
    return await judge(evidence, kind="answer", choices=problem.choices, start="Answer:", stop="\n")
