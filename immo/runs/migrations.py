"""What earlier releases stored, brought to today's form as it is read. tests/release holds their files.

Releases are counted: 1 is commit 7b16bd5 and 2 is commit 103b1c1, which both called themselves 0.1.0.
What needs tensors or a task's rows cannot be done here. It is beside that code, with "0.1.0" in a comment.
"""

import json
import re
from dataclasses import replace
from functools import cache, partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any

from immo.config.loading import Values, flatten, from_python, merge
from immo.config.members import MemberSettings
from immo.config.schema import Config
from immo.config.training import STAGES
from immo.core.episode import Call, ImageRef
from immo.utils.files import Record
from immo.utils.plugins import RENAMED, map_texts
from immo.utils.terminal import warn

RELEASE = 3

FORMER: dict[int, Values] = {
    1: {
        "ppo.leave_one_out": False,
        "ppo.scale_rewards": "group",
        "ppo.vllm_importance_sampling_correction": False,
    },
    2: {
        "members.*.max_answer_tokens": None,
        "ppo.best_by": "accuracy",
        "ppo.scale_rewards": "none",
    },
}
"""By release: the value that it went by for a setting that the next release added or gave another default.

`members.*.KEY` stands for every member. A setting that changes no result, such as a time limit, has no entry.
"""

_ONLY_FOR_GROUPS = ("ppo.leave_one_out", "ppo.scale_rewards")
_DIGEST = re.compile(r"\b[0-9a-f]{12,16}\b")
# What release 1 stored as the `source` of every built-in society, in place of revision 1.
_FIRST_REVISION_DIGEST = "c7bab258b6fb590f"


def config(stored: Values, begun: tuple[str, ...] = ()) -> Values:
    """A stored config lists every setting of its release. A stage not yet `begun` takes today's defaults."""
    stored = _renamed(stored)
    flat, skipped = flatten(stored), tuple(f"{name}." for name in STAGES if name not in begun)
    former = {k: v for k, v in _former(flat, 1).items() if k not in flat and not k.startswith(skipped)}
    ignored = {key: None for key in _without_a_run(flat) if flat[key]}
    if flat.get("ppo.scale_rewards") == "none" and flat.get("ppo.advantage") not in ("group", "branch"):
        ignored["ppo.scale_rewards"] = None  # Release 2 listed this default where it had no effect.
    return merge(merge(from_python(former), stored), from_python(ignored))


def stage(name: str, stored: Record) -> Record:
    """An entry of run.json. It gains `former`: the values that it began with and no config had to state."""
    stored = _renamed(stored)
    release = stored.get("release", 2 if "chosen" in stored else 1)
    if release >= RELEASE or "settings" not in stored:
        return stored
    settings = {key: value for key, value in stored["settings"].items() if key != "data.encoding"}
    sections = (f"{name}.", "members.", "tools.", *(["data."] if name != "sft" else []))
    former = {k: v for k, v in _former(settings, release).items() if k.startswith(sections)}
    unstated = {key: value for key, value in former.items() if key not in settings}
    return stored | {
        "release": RELEASE,
        "settings": _restated(settings, former),
        "former": stored.get("former", {}) | unstated,
    }


def eval_settings(stored: Record) -> Record:
    """The `settings` of an eval.json."""
    settings = _renamed(stored["settings"])
    if settings.get("source") == _FIRST_REVISION_DIGEST:
        settings["source"] = 1
    flat, release = flatten(settings), stored.get("release", 2 if "idle" in settings else 1)
    former = {k: v for k, v in _former(flat, release).items() if k.startswith(("members.", "tools."))}
    restated = _restated(flat, former)
    for *path, last in (key.split(".") for key in flat.keys() - restated.keys()):
        del reduce(getitem, path, settings)[last]
    return merge(settings, from_python({key: restated[key] for key in restated.keys() - flat.keys()}))


def call(read: Call, turn: Record, folder: Path) -> Call:
    """In transcripts of version 1, `keep` was one text, and one image stood beside the messages."""
    if isinstance(turn["keep"], str):
        read = replace(read, keep=(turn["keep"],))
    return read.showing(ImageRef(str(folder / turn["image"]))) if turn.get("image") else read


def export_members(manifest: Record, folder: Path) -> Values:
    """Release 1 exported no config. The weights say what each member is, but not how it was prompted."""
    members: Values = {}
    for name, entry in manifest["members"].items():
        members[name] = {"model": f"./{name}", "lora": None}
        if entry["format"] == "peft":
            adapter = json.loads((folder / name / "adapter_config.json").read_bytes())
            members[name]["lora"] = {"rank": adapter["r"], "alpha": adapter["lora_alpha"]}
            if "continues" not in entry:
                members[name]["model"] = entry["base"]
    return members


def has_listed_files(folder: Path, listed: list[list[Any]], names: list[str]) -> bool:
    """Release 1 knew a model by each entry's name, size and time. A copy changes times, so sizes must do."""
    stats = {name: (folder / name).stat() for name in names}
    hidden = {name for name, *_ in listed if name.startswith(".") or name.endswith(".md")}
    then = [entry for entry in listed if entry[0] not in hidden and not (folder / entry[0]).is_dir()]
    if {name: size for name, size, _ in then} != {name: stats[name].st_size for name in names}:
        return False
    if any(time != stats[name].st_mtime_ns for name, _, time in then):
        _warn_of_new_times(folder)
    return True


@cache
def _warn_of_new_times(folder: Path) -> None:
    warn(
        f"immo 0.1.0 recorded only the sizes and times of the files in {folder}. The times have "
        "changed, and it is taken for a copy. If it holds other weights, choose a new --out."
    )


def _renamed(stored: Record) -> Record:
    """Release 2 knew a function by its bytecode. Under the same Python, the function gives that name too."""
    renamed: Record = map_texts(stored, partial(_DIGEST.sub, lambda match: RENAMED.get(match[0], match[0])))
    return renamed


def _former(flat: Values, release: int) -> Values:
    """The table's entries since that release, for the members and the endpoints that `flat` has."""
    names = {key.split(".")[1] for key in flat if key.startswith("members.")}
    found: Values = {}
    for each in range(RELEASE - 1, release - 1, -1):
        for pattern, value in FORMER[each].items():
            for key in {pattern.replace("*", name) for name in names or "*"}:
                section = key.rpartition(".")[0]
                if section.count(".") == 0 or any(stated.startswith(f"{section}.") for stated in flat):
                    found[key] = value
    if flat.get("ppo.advantage", "gae") == "gae":
        return {key: value for key, value in found.items() if key not in _ONLY_FOR_GROUPS}
    return found


def _restated(flat: Values, former: Values) -> Values:
    """A record leaves out what was a default when it was written."""
    values = former | flat
    dropped = {key for key in former if values[key] == _default(key)} | _without_a_run(flat)
    return {key: value for key, value in values.items() if key not in dropped}


def _without_a_run(flat: Values) -> set[str]:
    """The keys that releases 1 and 2 took, and ignored, on a member that was taken from no run."""
    found = (re.fullmatch(r"(members\.[^.]+)\.(stage|member)", key) for key in flat)
    return {match[0] for match in found if match and not flat.get(f"{match[1]}.run")}


@cache
def _default(key: str) -> Any:
    section, *path = key.split(".")
    member = {"model": "any", "endpoint": {"url": "http://any"}}
    value = MemberSettings.model_validate(member) if section == "members" else getattr(Config(), section)
    return flatten(value.model_dump(mode="json"))[".".join(path[section == "members" :])]
