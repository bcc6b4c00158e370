"""A frozen member's reply to a greedy call is computed once in a run, over rollouts, epochs and restarts."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from immo.agents.local import LocalAgent
from immo.core.episode import Call, Reply
from immo.core.images import image_digest
from immo.ensemble import Ensemble
from immo.ensemble.casting import members_of
from immo.models.layers import DIGEST_LENGTH, weights_digest
from immo.runs.replies import ReplyStore
from immo.utils import processes


class FrozenReplies:
    """It has a store for each local member's present weights, and for each endpoint."""

    def __init__(self, ensemble: Ensemble, trained: Iterable[str], folder: Path) -> None:
        self._ensemble, self._trained, self._folder = ensemble, set(trained), folder
        setup = ensemble.setup
        members = {name: setup.resolve(name) for name in members_of(setup, ensemble.society())}
        self._identities = {
            name: json.dumps([name, seed, setup.identity(name, speaks=False)], sort_keys=True)
            for name, (member, _, seed) in members.items()
            if member.is_local or member.endpoint
        }
        self._by_digest: dict[str, ReplyStore] = {}
        self._stores: dict[str, ReplyStore] = {}
        self._unsaved: dict[str, dict[str, Reply]] = {}

    def freeze(self, but: str | None = None) -> None:
        """Until the next call, no weights change but this member's."""
        digests = {name: self._digest(name) for name in self._identities if name != but}
        self._by_digest = {
            digest: self._by_digest.get(digest) or ReplyStore(self._folder, digest)
            for digest in digests.values()
        }
        self._stores = {name: self._by_digest[digest] for name, digest in digests.items()}
        for file in self._folder.glob(f"{'?' * DIGEST_LENGTH}.rank*.jsonl"):
            if file.name[:DIGEST_LENGTH] not in self._by_digest:
                file.unlink(missing_ok=True)

    def key(self, call: Call) -> str | None:
        """A digest of all that decides the reply. An image counts by its content."""
        if call.temperature or call.member not in self._stores:
            return None
        try:
            said = [
                (m.speaker, [part if isinstance(part, str) else [image_digest(part)] for part in m.parts])
                for m in call.messages
            ]
        except OSError:  # The member meets the same fault, and reports it.
            return None
        asked = replace(call, messages=(), key="", role="", seed=0)
        return hashlib.sha256(repr((asked, said)).encode()).hexdigest()

    def get(self, member: str, key: str) -> Reply | None:
        reply = self._stores[member].found.get(key)
        return reply and replace(reply, cached=True)

    def add(self, member: str, key: str, reply: Reply) -> None:
        store = self._stores[member]
        store.found[key] = replace(reply, tokens=None)
        if reply.tokens:
            self._unsaved.setdefault(member, {})[key] = store.found[key]
        else:  # An endpoint has been paid for it.
            store.add({key: reply})

    def save(self) -> None:
        """Stores local members' new replies, and shares them among the ranks, which must call it together.

        They are saved in whole steps: a batch's rounding depends on which calls are in it, and a resumed
        step must repeat every bit.
        """
        for member, replies in self._unsaved.items():
            self._stores[member].add(replies)
        for unsaved in processes.gather(self._unsaved):
            for member, replies in unsaved.items():
                self._stores[member].found |= replies
        self._unsaved = {}

    def _digest(self, name: str) -> str:
        agent = self._ensemble[name] if name in self._trained else None
        weights = agent.trainable().values() if isinstance(agent, LocalAgent) else ()
        return weights_digest(self._identities[name], weights)
