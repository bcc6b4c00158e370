"""The latency of `immo serve` beside a stalled request and beside a large image. Run it on a quiet machine.

python -m benchmarks.serving [--config small] [--repeats 5]
"""

import argparse
import asyncio
import base64
import io
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
from PIL import Image

from immo.societies.monologue import monologue

STALL = "Never answer."
SMALL, LARGE, THIN = (320, 240), (4000, 3000), (1, 20_000_000)


async def may_stall(problem, reasoner, observer):
    if problem.question == STALL:
        await asyncio.Event().wait()
    return await monologue(problem, reasoner, observer, turns=1, examples=False)


def data_url(picture, kind):
    picture.save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def photo(size):
    """A new one each time, so that no cache knows it."""
    return data_url(Image.frombytes("RGB", (160, 120), os.urandom(160 * 120 * 3)).resize(size), "jpeg")


@contextmanager
def server(config):
    command = [sys.executable, "-m", "immo", "serve", "--config", config, "--port", "0"]
    command += ["--society", f"{__file__}:may_stall"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while "Serving" not in said or not said.rstrip().endswith("/v1"):
                if not (line := process.stderr.readline()):
                    raise SystemExit(said)
                said += line
            with openai.OpenAI(base_url=said.split()[-1], api_key="unused", max_retries=0) as client:
                yield client
        finally:
            process.terminate()


def ask(client, url, question="What color is it?", **options):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    messages, choices = [{"role": "user", "content": content}], {"choices": ["red", "blue"]}
    return client.chat.completions.create(model="immo", messages=messages, extra_body=choices, **options)


def seconds(client, url):
    began = time.perf_counter()
    ask(client, url)
    return time.perf_counter() - began


def beside_a_stall(client):
    with ask(client, photo(SMALL), STALL, stream=True):
        return seconds(client, photo(SMALL))


def beside_a_photo(client, size):
    """The slowest of the requests that are sent, one after another, while the other is under way."""
    other, mine = photo(size), photo(SMALL)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, client, other)
        times = [seconds(client, mine)]
        while not answer.done():
            times.append(seconds(client, photo(SMALL)))
        answer.result()
    return max(times)


def seconds_to_refuse(client, url):
    began = time.perf_counter()
    try:
        ask(client, url)
    except openai.BadRequestError:
        return time.perf_counter() - began
    raise SystemExit("The server took an image that it should refuse.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="small")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with server(options.config) as client:
        cases = {
            "alone": lambda: seconds(client, photo(SMALL)),
            "beside a stalled request": lambda: beside_a_stall(client),
            "beside a small photo": lambda: beside_a_photo(client, SMALL),
            "beside a 12-megapixel photo": lambda: beside_a_photo(client, LARGE),
        }
        ask(client, photo(SMALL))
        rounds = [{name: measure() for name, measure in cases.items()} for _ in range(options.repeats)]
        refusal = seconds_to_refuse(client, data_url(Image.new("1", THIN), "png"))
    medians = {name: statistics.median(each[name] for each in rounds) for name in cases}
    print(f"A request to `immo serve --config {options.config}`, median of {options.repeats}")
    for name, median in medians.items():
        print(f"{name:30} {median:7.2f} s {median / medians['alone']:6.2f}x")
    print(f"A PNG of {THIN[0]} x {THIN[1]:,} is refused in {refusal:.3f} s.")


if __name__ == "__main__":
    main()
