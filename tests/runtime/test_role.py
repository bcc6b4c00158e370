from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from immo import Message, Problem
from immo.agents.scripted import ScriptedAgent
from immo.core.images import open_image
from tests.scripting import play

RED = Image.new("RGB", (2, 2), "red")


def called(make_call):
    async def society(problem, observer):
        return await make_call(observer)

    observer = ScriptedAgent(lambda call: str([open_image(image).getpixel((0, 0)) for image in call.images]))
    return play(society, Problem("?"), {"observer": observer})


@pytest.mark.parametrize("form", [str, Path, Path.read_bytes, lambda _: RED])
def test_a_call_takes_any_image_that_image_from_takes(form, tmp_path):
    RED.save(tmp_path / "red.png")
    image, one = form(tmp_path / "red.png"), [(255, 0, 0)]
    assert called(lambda role: role("Look.", image=image)).answer == str(one)
    assert called(lambda role: role("Look.", images=image)).answer == str(one)
    assert called(lambda role: role("Look.", images=[image, image])).answer == str(2 * one)
    assert called(lambda role: role([Message("user", "Look.", [image])])).answer == str(one)


@pytest.mark.parametrize("nothing", [None, False, ()])
def test_no_image_may_be_given_in_several_ways(nothing):
    assert called(lambda role: role("Look.", image=nothing, images=nothing)).answer == "[]"


@pytest.mark.parametrize(
    ("make_call", "cure"),
    [
        (lambda role: role(RED), "image=picture"),
        (lambda role: role(Path("red.png")), "image=picture"),
        (lambda role: role([RED, "Look."]), "image=picture"),
        (lambda role: role(["One.", "Two."]), "Join them"),
        (lambda role: role([{"role": "user", "content": "Hi."}]), "of the type dict. Give a text"),
        (lambda role: role(None), "of the type NoneType"),
        (lambda role: role([]), "empty list"),
        (lambda role: role(role("Look.")), "Put `await`"),
        (lambda role: role("Look.", image=np.zeros((2, 2))), "fromarray"),
        (lambda role: role("Look.", image=RED, images=[RED]), "both `image` and `images`"),
    ],
)
def test_a_wrong_call_names_its_cure_and_its_place(make_call, cure):
    error = called(make_call).error
    assert error.startswith("BadCall: ") and cure in error and "(test_role.py, line " in error
