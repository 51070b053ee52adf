"""The dashboard's list of nodes, the page of each, and the forms that drain and resume one."""

from fastapi import APIRouter, Request, Response

from shoal.controller.api.nodes import node_statuses
from shoal.controller.web import cluster_routes
from shoal.controller.web.dashboard.authentication import (
    VisitorDep,
    local_path,
    page,
    read_form,
    redirect,
)
from shoal.controller.web.dashboard.paging import Pager, Skip
from shoal.controller.web.dashboard.plots.gpus import gpu_tiles
from shoal.controller.web.dependencies import ServiceDep
from shoal.errors import NotFound
from shoal.lifecycle import Cluster

router = APIRouter()


@router.get("/nodes")
async def node_list(
    request: Request, service: ServiceDep, visitor: VisitorDep, skip: Skip = 0
) -> Response:
    nodes = node_statuses(service.node_tracker, service.committer)
    pager = Pager.of(len(nodes), skip)
    return page(
        request,
        "nodes.html",
        all_nodes=nodes,
        nodes=pager.cut(nodes),
        pager=pager,
        gpus=gpu_tiles(service, visitor.caller, pager.cut(nodes)),
        jobs_on=_jobs_by_node(service.committer.shown),
    )


@router.get("/nodes/{name}")
async def node_page(
    request: Request, service: ServiceDep, visitor: VisitorDep, name: str, skip: Skip = 0
) -> Response:
    nodes = [n for n in node_statuses(service.node_tracker, service.committer) if n.name == name]
    if not nodes:
        raise NotFound(f"there is no node {name!r}. The Nodes page lists those that exist.")
    ids = _jobs_by_node(service.committer.shown).get(name, [])
    pager = Pager.of(len(ids), skip)
    jobs = service.jobs.statuses(visitor.caller, pager.cut(ids))
    gpus = gpu_tiles(service, visitor.caller, nodes)
    return page(request, "node.html", node=nodes[0], nodes=nodes, jobs=jobs, pager=pager, gpus=gpus)


@router.post("/nodes/{name}/drain")
async def drain_node(
    request: Request, service: ServiceDep, visitor: VisitorDep, name: str
) -> Response:
    form = await read_form(request)
    await cluster_routes.drain(service, visitor.caller, name, force="force" in form)
    return redirect(request, local_path(form.get("next", "/nodes")))


@router.post("/nodes/{name}/resume")
async def resume_node(
    request: Request, service: ServiceDep, visitor: VisitorDep, name: str
) -> Response:
    form = await read_form(request)
    await cluster_routes.resume(service, visitor.caller, name)
    return redirect(request, local_path(form.get("next", "/nodes")))


def _jobs_by_node(cluster: Cluster) -> dict[str, list[str]]:
    """Return the ids of the jobs and elements that hold resources on each node."""
    found: dict[str, list[str]] = {}
    for job in cluster.jobs.values():
        if job.holding:
            for node in {worker.node for worker in job.holding.values()}:
                found.setdefault(node, []).append(job.id)
    return found
