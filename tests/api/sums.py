"""A researcher's own society and data, small enough to train in a second."""

ROWS = [
    {"question": f"{a}+{b}", "solution": f"is {a + b}", "answer": a + b} for a in range(4) for b in range(5)
]
MEMBER = {"build": {"family": "llama", "width": 16, "layers": 1}, "lora": None, "max_new_tokens": 4}
SETTINGS = {
    "members": {"solver": MEMBER, "critic": MEMBER},
    "prep.replies": {"solver": "solution", "critic": "answer"},
    "sft.epochs": 1,
    "ppo": {"epochs": 2, "epoch_size": 8, "batch_size": 4, "validation_size": 0, "anneal": False},
}


async def check(problem, solver, critic):
    work = await solver(problem.question)
    return await critic(f"{problem.question} {work}")


def short(example, episode):
    return -len(episode.answer)
