"""What a stage would hold in memory, and the largest sizes for the `auto` settings that fit the card."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from immo.config.loading import Values
from immo.config.members import MemberSettings
from immo.config.sizes import auto_keys, with_chosen
from immo.ensemble.setup import Setup
from immo.models.base import sharing_key
from immo.models.devices import Card, card_of, choose_device
from immo.models.footprint import Footprint, footprint_of
from immo.utils.files import Record

_RUNTIME_GIB = 1.0
# The rest is for fragmentation, and for what the estimate leaves out.
_USABLE_SHARE = 0.9
_BATCH_SIZES = (256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 4)
# `quantize: auto` gives up the 8 bits only if PPO still has batches of this size.
_BATCH_WITHOUT_QUANTIZING = 16
_PLANNED_CARD = Card(total_gib=22, free_gib=22)  # What a card of 24 GB offers.


def choose_sizes(setup: Setup, speakers: Sequence[str], stage: str) -> Values:
    """Values for the `auto` settings, by key. Without a GPU there are none but `quantize`."""
    by_device = defaultdict(list)
    for name, member in _local(setup, speakers, stage).items():
        by_device[choose_device(member.device)].append(name)
    loads = [_Load(setup, names, card) for device, names in by_device.items() if (card := card_of(device))]
    return _choose(setup, loads, stage)


def plan(setup: Setup, speakers: Sequence[str], stage: str) -> Record:
    """A dry run's figures: for this machine's GPU or, if it has none, for one of 24 GB."""
    card = card_of(choose_device("auto")) or _PLANNED_CARD
    load = _Load(setup, list(_local(setup, speakers, stage)), card)
    chosen = _choose(setup, [load], stage)
    return load.estimate(stage, chosen) | {"card_gib": card.free_gib, "chosen": chosen}


def _local(setup: Setup, speakers: Sequence[str], stage: str) -> dict[str, MemberSettings]:
    config = setup.config
    teaches = stage == "prep" or (stage == "sft" and not config.sft.dialogues)
    names = [*speakers, config.prep.teacher if teaches else config.eval.judge]
    known = {name: config.members[name] for name in names if name and name in config.members}
    members = {
        name: setup.resolve(name)[0] for name, member in known.items() if member.is_local or member.run
    }
    return {name: member for name, member in members.items() if member.is_local}


def _choose(setup: Setup, loads: Sequence["_Load"], stage: str) -> Values:
    open_keys = auto_keys(setup.config)

    def sizes(batch: int) -> Values:
        values = {f"{stage}.micro_batch_tokens": min(max(128 * batch, 2048), 16384)}
        values |= {"eval.width": max(batch, 32), "prep.width": max(batch, 16)}
        for load in loads:
            values |= load.member_sizes(batch)
        return {key: value for key, value in values.items() if key in open_keys}

    eight_bits: Values = {key: 8 for key in open_keys if key.endswith(".quantize")}
    if not loads:
        return eight_bits
    # It changes results, so it depends on the card alone: not on the stage, nor on what else is running.
    unquantized: Values = dict.fromkeys(eight_bits)
    roomy = eight_bits and all(
        load.fits("ppo", unquantized | sizes(_BATCH_WITHOUT_QUANTIZING), load.card.total_gib)
        for load in loads
    )
    for batch in _BATCH_SIZES:
        chosen = (unquantized if roomy else eight_bits) | sizes(batch)
        if all(load.fits(stage, chosen, load.card.free_gib) for load in loads):
            break
    return chosen


@dataclass(frozen=True)
class _Load:
    """The members on one card."""

    setup: Setup
    names: Sequence[str]
    card: Card

    def member_sizes(self, batch: int) -> Values:
        """The prefix cache holds a batch of prompts at half their limit, for their episodes' next turns."""
        values = {}
        for name in self.names:
            row_bytes = self._footprint(self.setup, name).row_bytes
            values[f"members.{name}.batch_size"] = batch
            values[f"members.{name}.kv_cache_mb"] = max(batch * row_bytes // 2**21, 64)
        return values

    def fits(self, stage: str, chosen: Values, gib: float) -> bool:
        return bool(self.estimate(stage, chosen)["peak_gib"] <= _USABLE_SHARE * gib)

    def estimate(self, stage: str, chosen: Values) -> Record:
        """Members rest side by side, but only one generates or trains at a time. The teacher works alone.

        A model that members share is counted under the first of them.
        """
        config = with_chosen(self.setup.config, chosen)
        setup = replace(self.setup, config=config)
        local = {name: setup.resolve(name)[0] for name in self.names}
        settings, teacher = config.ppo if stage == "ppo" else config.sft, config.prep.teacher
        members = {}
        for name, member in local.items():
            trains = stage in ("sft", "ppo") and name not in (teacher, config.eval.judge)
            trained_in = stage if trains and name in (settings.members or local) else None
            footprint = self._footprint(setup, name)
            members[name] = footprint.record(member, trained_in, settings.micro_batch_tokens)
            earlier = [other for other in members if other not in (name, teacher)]
            if member.model and any(local[other].model == member.model for other in earlier):
                members[name]["download_gib"] = 0
            twins = [other for other in earlier if sharing_key(local[other]) == sharing_key(member)]
            if member.model and member.lora and name != teacher and any(local[t].lora for t in twins):
                members[name]["weights_gib"] = 0
        alone = [members[teacher]] if teacher in members and stage in ("prep", "sft") else []
        together = [member for member in members.values() if not any(member is other for other in alone)]
        return {"members": members, "peak_gib": _RUNTIME_GIB + max(_peak(alone), _peak(together))}

    def _footprint(self, setup: Setup, name: str) -> Footprint:
        member, weights, _ = setup.resolve(name)
        if (
            weights and member.model and not member.lora
        ):  # They are the whole model, whose origin may be gone.
            member = member.model_copy(update={"model": str(weights)})
        return footprint_of(member, self.card.has_bfloat16)


def _peak(members: list[Record]) -> float:
    resting = sum(m["weights_gib"] + m["training_gib"] + m["kv_kept_gib"] for m in members)
    working = (max(m["kv_cache_gib"] - m["kv_kept_gib"], m["activations_gib"]) for m in members)
    return float(resting + max(working, default=0))
