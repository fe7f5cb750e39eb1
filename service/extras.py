"""Optional dependencies."""

import importlib.util

from tensorops.schemas.errors import Unavailable
from tensorops.service.settings import Settings

_MODULES = {"postgres": "psycopg", "s3": "s3fs", "dask": "distributed", "otel": "opentelemetry.sdk"}


def require_extras(settings: Settings) -> None:
    """Say at start-up what the settings need and is not installed."""
    wanted = {
        "postgres": settings.job_database is None,
        "s3": any(place.startswith("s3://") for place in (*settings.allow_root, settings.object_store or "")),
        "dask": settings.dask_scheduler,
        "otel": settings.otlp_endpoint,
    }
    missing = ",".join(
        extra for extra, is_wanted in wanted.items() if is_wanted and not importlib.util.find_spec(_MODULES[extra])
    )
    if missing:
        raise Unavailable(
            f'these settings need an extra that is not installed; in a checkout, run: pip install ".[{missing}]"'
        )
