"""The routes of all the dashboard's pages. Lists are capped, so that every page is small."""

from fastapi import APIRouter

from shoal.controller.web.dashboard import (
    job_list,
    job_page,
    node_pages,
    overview,
    usage_page,
)
from shoal.controller.web.dashboard.plots import routes as plots

router = APIRouter()
router.include_router(overview.router)
router.include_router(job_list.router)
router.include_router(job_page.router)
router.include_router(node_pages.router)
router.include_router(usage_page.router)
router.include_router(plots.router)
