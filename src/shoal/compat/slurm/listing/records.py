"""The records that `scontrol show` prints: lines of `Key=Value` words."""

from shoal.compat.slurm import VERSION
from shoal.compat.slurm.batch.hosts import host_of
from shoal.compat.slurm.batch.job_variables import CLUSTER_NAME
from shoal.compat.slurm.listing import nodes, states, text
from shoal.compat.slurm.listing.jobs import JobRow
from shoal.compat.slurm.listing.nodes import Partition
from shoal.compat.slurm.listing.steps import StepRow
from shoal.compat.slurm.listing.text import MIB, NULL, duration, moment
from shoal.protocol.api import Amount, NodeStatus
from shoal.records.arrays import MAX_ELEMENTS

_NODE_STATES = {"down*": "DOWN+NOT_RESPONDING", "draining": "MIXED+DRAIN", "drained": "IDLE+DRAIN"}


def of_job(row: JobRow, *, is_detailed: bool) -> list[str]:
    job, details, hosts = row.status, row.details, row.listing.node_list
    uid, group, gid = text.account(job.user)
    array = f" ArrayJobId={row.array} ArrayTaskId={row.task}" if row.indices else ""
    if row.status.array_limit:
        array += f" ArrayTaskThrottle={row.status.array_limit}"
    lines = [
        f"JobId={row.number}{array} JobName={job.name}",
        f"UserId={job.user}({uid}) GroupId={group}({gid}) MCS_label=N/A",
        f"Priority={job.priority} Nice=0 Account={details.account or NULL} "
        f"QOS={details.qos or 'normal'}",
        f"JobState={row.state} Reason={row.reason} Dependency={row.dependency}",
        f"Requeue={job.may_requeue:d} Restarts={job.requeues} BatchFlag={row.has_script:d} "
        f"Reboot=0 ExitCode={row.exit_code}",
        f"RunTime={duration(row.elapsed)} TimeLimit={duration(job.time_limit)} TimeMin=N/A",
        f"SubmitTime={moment(job.submitted_at)} EligibleTime={moment(row.eligible_at)}",
        f"StartTime={moment(job.started_at or job.finished_at or job.begins_at)} "
        f"EndTime={moment(row.ends_at)} Deadline=N/A",
        f"Partition={row.partition}",
        f"ReqNodeList={hosts(row.status.required_nodes) or NULL} "
        f"ExcNodeList={hosts(row.status.excluded_nodes) or NULL}",
        f"NodeList={row.node_list or NULL}",
        f"BatchHost={hosts(row.nodes[:1])}" if row.nodes else "",
        f"NumNodes={row.node_count} NumCPUs={row.cpus} NumTasks={row.tasks} "
        f"CPUs/Task={details.cpus_per_task} ReqB:S:C:T=0:0:*:*",
        f"TRES={text.pairs(text.tres(row.amount, row.node_count))}",
        *(_shares(row) if is_detailed and row.nodes else ()),
        f"MinCPUsNode={row.per_node.cpus} MinMemoryNode={text.size(row.per_node.memory)} "
        "MinTmpDiskNode=0",
        f"Features={job.node_label or NULL}",
        f"OverSubscribe={'NO' if row.status.whole_nodes else 'OK'} Contiguous=0",
        f"Command={row.command}",
        f"WorkDir={job.directory or NULL}",
        f"Comment={details.comment}" if details.comment else "",
    ]
    if row.path(0):
        lines += [f"StdErr={row.path(2)}", f"StdIn={row.path(0)}", f"StdOut={row.path(1)}"]
    if row.per_node.gpus:
        lines.append(f"TresPerNode=gres:gpu:{row.per_node.gpus}")
    return [line for line in lines if line]


def _shares(row: JobRow) -> list[str]:
    memory = row.status.per_worker.memory // MIB
    return [
        f"  Nodes={row.listing.host(worker.node)} Mem={memory} GRES="
        + (f"gpu:{len(worker.gpus)}(IDX:{','.join(worker.gpus)})" if worker.gpus else "")
        for worker in row.status.workers
    ]


def of_step(step: StepRow) -> list[str]:
    job = step.job.status
    return [
        f"StepId={step.id} UserId={text.account(job.user)[0]} StartTime={moment(step.started_at)} "
        f"TimeLimit={duration(job.time_limit)}",
        f"State={step.state} Partition={step.job.partition} NodeList={step.node_list}",
        f"Nodes={len(step.nodes)} CPUs={step.amount.cpus} Tasks={step.tasks} Name={step.name}",
    ]


def of_node(node: NodeStatus, partitions: list[Partition]) -> list[str]:
    state, reason, label = nodes.state_of(node), nodes.reason_of(node), node.label or NULL
    held = text.tres(node.held, None)
    held.pop("billing", None)
    return [
        f"NodeName={host_of(node)} CoresPerSocket=1",
        f"CPUAlloc={nodes.used_cpus(node)} CPUEfctv={nodes.cpus(node)} CPUTot={nodes.cpus(node)} "
        "CPULoad=N/A",
        f"AvailableFeatures={label}",
        f"ActiveFeatures={label}",
        f"Gres={nodes.gres(node)}",
        f"NodeAddr={node.address} NodeHostName={host_of(node)}",
        f"RealMemory={node.capacity.memory // MIB} AllocMem={node.held.memory // MIB} "
        f"FreeMem={nodes.free_memory(node)} Sockets={nodes.cpus(node)} Boards=1",
        f"State={_NODE_STATES.get(state, state.upper())} ThreadsPerCore=1 TmpDisk=0 Weight=1",
        f"Partitions={','.join(each.name for each in partitions if node in each.nodes)}",
        f"CfgTRES={text.pairs(text.tres(node.capacity, None))}",
        f"AllocTRES={text.pairs(held)}",
        f"Comment=shoal's node {node.name}",
        *([] if nodes.is_in_service(node) else [f"Reason={reason}"]),
    ]


def of_partition(partition: Partition) -> list[str]:
    queue, members = partition.queue, partition.nodes
    total = Amount(
        sum(map(nodes.cpus, members)),
        sum(node.capacity.memory for node in members),
        sum(node.capacity.gpus for node in members),
    )
    default_time = duration(queue.default_time_limit).replace("UNLIMITED", "NONE")
    return [
        f"PartitionName={partition.name}",
        "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL",
        f"AllocNodes=ALL Default={'YES' if partition.is_default else 'NO'} QoS=N/A",
        f"DefaultTime={default_time} ExclusiveUser=NO Hidden=NO",
        f"MaxNodes=UNLIMITED MaxTime={duration(queue.max_time_limit)} MinNodes=0 "
        "MaxCPUsPerNode=UNLIMITED",
        f"Nodes={nodes.node_list(members) or NULL}",
        f"State={'DRAIN' if queue.stopped else 'UP'} TotalCPUs={total.cpus} "
        f"TotalNodes={len(members)}",
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED",
        f"TRES={text.pairs(text.tres(total, len(members)))}",
    ]


def of_config() -> list[str]:
    """Return the settings that tools read. They are the same for every cluster."""
    settings = {
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "ClusterName": CLUSTER_NAME,
        "GresTypes": "gpu",
        "JobAcctGatherType": "jobacct_gather/none",
        "JobFileAppend": 0,
        "JobRequeue": 1,
        "MaxArraySize": MAX_ELEMENTS,
        "MinJobAge": f"{states.MIN_JOB_AGE} sec",
        "MpiDefault": "none",
        "SchedulerType": "sched/backfill",
        "SelectType": "select/cons_tres",
        "SLURM_VERSION": VERSION.split()[1],
    }
    return [f"{name:23} = {value}" for name, value in settings.items()]
