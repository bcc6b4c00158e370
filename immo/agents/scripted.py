from collections.abc import Callable, Iterable, Sequence

from immo.core.episode import Call, Reply


class ScriptedAgent:
    """Replies from a list, or by a function of the call, and remembers what it was shown. For tests."""

    def __init__(self, replies: Callable[[Call], str] | Iterable[str]) -> None:
        lines = iter(() if callable(replies) else replies)
        self._reply = replies if callable(replies) else lambda _: next(lines)
        self.batches: list[list[Call]] = []

    @property
    def calls(self) -> list[Call]:
        return [call for batch in self.batches for call in batch]

    def respond(self, calls: Sequence[Call]) -> list[Reply | Exception]:
        self.batches.append(list(calls))
        return [self._result(call) for call in calls]

    def _result(self, call: Call) -> Reply | Exception:
        try:
            return Reply(self._reply(call))
        except StopIteration:
            return LookupError(f"the script has no reply left for {call.key}")
        except Exception as error:
            return error
