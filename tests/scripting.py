"""Playing a society with scripted members."""

from immo.runtime import Job, Runtime, Society


def play(function, problem, members, *, cast=None, seed=0, **settings):
    [episode] = Runtime(members).run([Job(Society(function, settings, cast or {}), problem, seed=seed)])
    return episode


def shown(call):
    return "\n".join(message.text for message in call.messages)
