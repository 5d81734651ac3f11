"""Reads `dynamic_batching`, whose fields mean what they do in Triton."""

import dataclasses

from servecore.models.config.types import Config


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class QueuePolicy:
    """The policy of one priority level. Zero means no limit."""

    max_queue_size: int
    timeout_us: int
    allows_override: bool
    delays: bool  # a request that times out goes to the back, and does not fail

    def timeout_for(self, requested_us: int) -> int:
        """A request may only shorten its timeout."""
        if self.allows_override and requested_us:
            return min(requested_us, self.timeout_us or requested_us)
        return self.timeout_us


class DynamicBatching:
    """A model without the field gets batches of one request. So does one with no batch axis.

    `ignored` names the fields that contradict the rest of the config, and says why.
    """

    def __init__(self, config: Config) -> None:
        fields: Config = config.get("dynamic_batching", {})
        self.ignored: set[str] = set()
        self.max_size = max(config.get("max_batch_size", 0) * ("dynamic_batching" in config), 1)
        self.max_wait = int(fields.get("max_queue_delay_microseconds", 0)) / 1e6
        sizes = fields.get("preferred_batch_size", [])
        self.preferred_sizes = frozenset(size for size in sizes if 1 <= size <= self.max_size)
        if len(self.preferred_sizes) < len(set(sizes)):
            self._ignore("preferred_batch_size", "a size is not from 1 to max_batch_size")
        self._levels = int(fields.get("priority_levels", 0))
        self._default_level = int(fields.get("default_priority_level", 0))
        if not min(self._levels, 1) <= self._default_level <= self._levels:
            self._ignore("default_priority_level", "it is not from 1 to priority_levels")
            self._default_level = self._levels
        default = fields.get("default_queue_policy")
        self._default_policy = None if default is None else _policy(default)
        self._policies = {
            int(level): _policy(policy)
            for level, policy in fields.get("priority_queue_policy", {}).items()
        }
        if not all(1 <= level <= self._levels for level in self._policies):
            self._ignore("priority_queue_policy", "a level is not from 1 to priority_levels")
        self.preserves_order = bool(fields.get("preserve_ordering"))
        policies = [self._default_policy, *self._policies.values()]
        if self.preserves_order and (self._levels > 1 or any(p and p.delays for p in policies)):
            self._ignore("preserve_ordering", "priorities and DELAY change the order")
            self.preserves_order = False

    def level_for(self, priority: int) -> int:
        return priority if 1 <= priority <= self._levels else self._default_level

    def policy_at(self, level: int) -> QueuePolicy | None:
        return self._policies.get(level, self._default_policy) if level else self._default_policy

    def _ignore(self, field: str, why: str) -> None:
        self.ignored.add(f"dynamic_batching.{field} ({why})")


def _policy(fields: Config) -> QueuePolicy:
    return QueuePolicy(
        max_queue_size=fields.get("max_queue_size", 0),
        timeout_us=int(fields.get("default_timeout_microseconds", 0)),
        allows_override=fields.get("allow_timeout_override", False),
        delays=fields.get("timeout_action") == "DELAY",
    )
