"""Searching a controller's jobs, over as many pages as that takes."""

from msgspec.structs import replace

from shoal.client.connection import ApiConnection
from shoal.protocol.search import JobSummary, Matches, Search


def search_jobs(connection: ApiConnection, wanted: Search) -> list[JobSummary]:
    """Return the jobs and the elements that match, in no particular order."""
    found: dict[str, JobSummary] = {}
    while True:
        page: Matches = connection.call("POST", "/jobs/search", Matches, body=wanted, retry=True)
        # A job that ends between two pages is on both, and the later one is right.
        found.update((job.id, job) for job in page.matches)
        if page.next_page is None:
            return list(found.values())
        wanted = replace(wanted, page=page.next_page)
