"""Reading YARN's capacity-scheduler.xml, and the scheduling keys of yarn-site.xml."""

from pathlib import Path

from shoal.config import values
from shoal.config.error_messages import error_context, shown
from shoal.config.files import parse_properties, read_bytes
from shoal.config.mappings import MappingBuilder
from shoal.config.model import Config
from shoal.config.yarn import hadoop_properties
from shoal.config.yarn.hadoop_properties import Properties, milliseconds
from shoal.config.yarn.queues import PREFIX, Keys, YarnQueues
from shoal.errors import ConfigError
from shoal.scheduler.policy import Acl, Policy, Preemption, Queue, QueueMapping

_PREEMPTION = "yarn.resourcemanager.monitor.capacity.preemption."
_BALANCE = "preemption-to-balance-queue-after-satisfied."
_PREEMPTION_KEYS: Keys = {
    "monitoring_interval": ("interval", milliseconds(10)),
    "max_wait_before_kill": ("grace", milliseconds(0)),
    "total_preemption_per_round": ("total_per_round", values.number(0, 1)),
    "natural_termination_factor": ("natural_termination_factor", values.number(0, 1)),
    "max_ignored_over_capacity": ("dead_zone", values.factor),
    "observe_only": ("observe_only", values.flag),
    "select_based_on_reserved_containers": ("select_for_reservations", values.flag),
    _BALANCE + "enabled": ("balance", values.flag),
    _BALANCE + "max-wait-before-kill": ("balance_grace", milliseconds(0)),
    "intra-queue-preemption.enabled": ("by_priority", values.flag),
}


def read_yarn_files(paths: list[Path]) -> Config:
    """Return the config that several YARN XML files describe together.

    Where files set the same key, the last one wins.
    """
    given: dict[str, str] = {}
    for path in paths:
        with error_context(path):
            given |= parse_properties(read_bytes(path))
    with error_context(" and ".join(map(str, paths))):
        return read_yarn(given)


def read_yarn(given: dict[str, str]) -> Config:
    properties = Properties(given)
    get = properties.get
    admins = get("yarn.admin.acl", hadoop_properties.acl, keep_blank=True) or Acl()
    if admins.everyone:  # YARN's default, which would let every user add and revoke tokens
        properties.ignore("yarn.admin.acl")
        admins = Acl()
    root = YarnQueues(properties).read(admins)
    enabled = get("yarn.resourcemanager.scheduler.monitor.enable", values.flag)
    policy = Policy(
        root=root,
        mappings=get(PREFIX + "queue-mappings", lambda value: _mappings(value, root)) or (),
        mappings_override=bool(get(PREFIX + "queue-mappings-override.enable", values.flag)),
        preemption=Preemption(
            enabled=enabled is not False, **properties.collect(_PREEMPTION, _PREEMPTION_KEYS)
        ),
    )
    return Config(policy=policy, admins=admins.users, ignored=properties.ignored())


def _mappings(value: object, root: Queue) -> tuple[QueueMapping, ...]:
    builder, mappings = MappingBuilder(root), []
    for rule in values.items(value):
        with error_context(shown(rule)):
            match [part.strip() for part in rule.split(":")]:
                case ["u", user, queue]:
                    mappings.append(builder.make("user", user, queue))
                case ["g", group, queue]:
                    mappings.append(builder.make("group", group, queue))
                case _:
                    raise ConfigError("write each rule as u:USER:QUEUE or g:GROUP:QUEUE.")
    return tuple(mappings)
