"""The API's route for the files of a shipped job."""

from fastapi import APIRouter, Request, Response

from shoal.controller.api.files import read_file
from shoal.controller.web.dependencies import NEEDS_TOKEN, decode_body, service_of
from shoal.records.job_files import FileRequest

router = APIRouter(prefix="/jobs", tags=["jobs"], dependencies=NEEDS_TOKEN)


@router.post("/{job}/fetch")
async def fetch(job: str, request: Request) -> Response:
    """Returns up to 1 MiB of a file in a shipped job's folder, or up to 5,000 names of a folder.

    The response is one line of JSON, followed by the file's bytes. In it, `info.kind` is `file`,
    `folder`, `missing` or `refused`, `info.size` is the whole file's, and `info.names` are the
    folder's. Ask for the next part from the same `node`.
    """
    asked, service = await decode_body(request, FileRequest), service_of(request)
    part = await read_file(service.agents, service.jobs.visible(request.user, job), asked)
    return Response(part.pack(), media_type="application/octet-stream")
