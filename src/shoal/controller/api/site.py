"""The description of the cluster from which clients shape their jobs."""

from shoal.controller.api.access import Caller
from shoal.errors import JobRejected
from shoal.protocol.api import NodeStatus
from shoal.protocol.site import LeafQueue, SiteInfo
from shoal.records.destinations import Destination
from shoal.scheduler.policy import Policy
from shoal.scheduler.queue_mapping import choose_queue


def site_info(
    policy: Policy, caller: Caller, nodes: list[NodeStatus], destinations: dict[str, Destination]
) -> SiteInfo:
    try:
        default = choose_queue(policy, None, caller.name, caller.groups).path
    except JobRejected:
        default = None
    queues = [
        LeafQueue(
            path=queue.path,
            default_label=queue.default_label,
            default_time_limit=queue.default_time_limit,
            max_time_limit=queue.max_time_limit,
            max_grace=policy.preemption.grace if queue.max_grace is None else queue.max_grace,
            stopped=queue.stopped,
        )
        for queue in policy.root.walk()
        if queue.path and queue.is_leaf
    ]
    return SiteInfo(queues=queues, default_queue=default, nodes=nodes, destinations=destinations)
