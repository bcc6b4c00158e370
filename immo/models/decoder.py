"""Our own sampler for one member: it completes rows, and keeps what can be reused between calls."""

from collections.abc import Sequence

from immo.models.base import Base
from immo.models.batches import Batch, new_batch
from immo.models.decoding import Row, decode
from immo.models.inputs import is_out_of_memory
from immo.models.paged.batch import PagedBatch, can_page
from immo.models.paged.pool import SlotCache, pool_of, release_pools
from immo.models.paged.stepper import Stepper
from immo.models.prefixes import PrefixCache
from immo.utils.errors import UserError
from immo.utils.terminal import say


class Decoder:
    """It decodes with whichever adapter the base is using. name: the member's, for messages."""

    def __init__(self, name: str, base: Base, batch_size: int, kv_cache_mb: int) -> None:
        self._name, self._base, self.batch_size = name, base, batch_size
        self._stepper = Stepper(base) if can_page(base) else None
        self.prefixes = SlotCache(pool_of(base), kv_cache_mb) if self._stepper else PrefixCache(kv_cache_mb)

    def use_weights(self, version: int) -> None:
        """What was computed with another version of the member's weights is dropped."""
        self.prefixes.use_weights(version)

    def complete(self, rows: Sequence[Row]) -> None:
        limit = self._base.family.rope_limit
        while rows := [row for row in rows if not row.done]:
            # A row that may pass LongRoPE's limit would change the others in its batch.
            short = [row for row in rows if len(row.context.ids) + row.max_tokens <= limit]
            try:
                decode(self._new_batch(not short), short or rows, self.batch_size if short else 1)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if min(self.batch_size, len(rows)) == 1:
                    raise UserError(
                        f"{self._name} is out of memory on a single prompt. "
                        "Lower its max_prompt_tokens, or set `quantize`."
                    ) from error
                self.batch_size = min(self.batch_size, len(rows)) // 2
                say(f"{self._name} ran out of memory, and goes on with batches of {self.batch_size}.")
                self.prefixes.clear()
                release_pools()
                for row in rows:
                    if not row.done:
                        row.restart()

    def _new_batch(self, past_rope_limit: bool) -> Batch:
        if isinstance(self.prefixes, PrefixCache):
            return new_batch(self._base, self.prefixes, past_rope_limit)
        assert self._stepper
        return PagedBatch(self._base, self.prefixes, self._stepper)
