"""The API's route that searches for jobs."""

from fastapi import APIRouter, Request, Response

from shoal.controller.api.search import JobSearch
from shoal.controller.web.dependencies import NEEDS_TOKEN, decode_body, service_of
from shoal.protocol.search import Search

router = APIRouter(prefix="/jobs", tags=["jobs"], dependencies=NEEDS_TOKEN)


@router.post("/search")
async def search(request: Request) -> Response:
    """Lists the jobs that meet every given condition, with an array's elements in its place.

    Ended jobs come in pages: repeat the request with `page` set to `next_page`, until that is null.
    """
    service, wanted = service_of(request), await decode_body(request, Search)
    users = [user.name for user in service.tokens.users()]
    page = JobSearch(service.committer, request.user, wanted, users).page()
    return Response(page.pack(), media_type="application/json")
