"""The tokens with which a batch job acts as its owner. They are derived, and never stored."""

import hmac

from shoal.lifecycle import Job

PREFIX = "shoal-job."


def token_of(job: Job, secret: str) -> str:
    """Return the token of a job's present run, so that what an earlier run left cannot use it."""
    run = f"job token {job.id} {job.request.user} {job.requeues}"
    return f"{PREFIX}{job.id}.{hmac.new(secret.encode(), run.encode(), 'sha256').hexdigest()}"


def job_named_by(token: str) -> str:
    """Return the id of the job whose token this claims to be."""
    return token.removeprefix(PREFIX).partition(".")[0]
