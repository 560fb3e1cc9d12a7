"""Has the monitor read a server's Prometheus pages around a point's measured requests."""

from __future__ import annotations

import dataclasses
from functools import partial

from profile_generation.analysis.scrapes import read_scrapes
from profile_generation.monitor.messages import MetricsPage
from profile_generation.monitor.server_names import SERVERS, server_called
from profile_generation.protocol.endpoint import path_of
from profile_generation.protocol.failures import describe
from profile_generation.protocol.recorder import Series
from profile_generation.protocol.scrubbing import without
from profile_generation.settings.secrets import scrub, secrets_of
from profile_generation.settings.server_setup import endpoint_for
from profile_generation.settings.settings import Settings
from profile_generation.store.schema.engine import ServerPage
from profile_generation.store.schema.run import Repeat
from profile_generation.store.scrapes import save_scrapes
from profile_generation.supervise.failures import Tally
from profile_generation.supervise.job import Job
from profile_generation.supervise.loaded_engine import LoadedEngine

_ANOTHER = "it counted none of our requests"


def begin_scraping(job: Job, engine: LoadedEngine) -> None:
    """Returns once the counters have been read. It does nothing for an engine that is no server."""
    url = engine.server.url if engine.server else job.spec.settings.url
    if url and engine.monitor:
        engine.monitor.scrape(metrics_pages(job.spec.settings, url, engine.ready.name))


def end_scraping(job: Job, engine: LoadedEngine, repeat: Repeat, tally: Tally) -> Series:
    """Add the server's counts to `repeat`, save its samples, and return its series."""
    settings, span_ns = job.spec.settings, tally.span_ns
    if not (settings.uses_server and engine.monitor and (scrapes := engine.monitor.end_scrape()) and span_ns):
        return {}
    try:
        save_scrapes(job.folder, scrapes, partial(without, secrets=secrets_of(settings)))
        series, pages = read_scrapes(scrapes, engine.ready.settings["served_model"], *span_ns)
    except Exception as error:  # the recording is not saved yet, and no page may cost it
        series, pages = {}, [ServerPage(url=scrapes.pages[0].url, problem=describe(error))]
    if settings.metrics_url and tally.ok and _counted_none(pages):
        series, pages = (
            {},
            [ServerPage(url=page.url, readings=page.readings, problem=_ANOTHER) for page in pages],
        )
    repeat.metrics_pages = scrub(pages, settings)
    if len(pages) < engine.ready.settings.get("nodes", 1):  # a page has only its own node's ranks
        return {name: readings for name, readings in series.items() if not name.endswith("_bytes")}
    return series


def _counted_none(pages: list[ServerPage]) -> bool:
    """Whether every known page counts requests, and none has seen one. Their gauges are then another server's."""
    counts = [page.histograms.get("first_token") for page in pages if page.server or not page.readings]
    return bool(counts) and all(each is not None and each.count == 0 for each in counts)


def metrics_pages(settings: Settings, url: str, server_name: str | None) -> list[MetricsPage]:
    """Each `--metrics-url`, or else the page beside the server's API."""
    api = endpoint_for(settings, url)
    if not settings.metrics_url:
        known = server_called(server_name)
        # NIM and trtllm-serve do not say who they are, or take the name of the engine inside.
        routes = dict.fromkeys(api.root_path + each.route for each in ([known] if known else []) + [*SERVERS])
        return [MetricsPage(api, tuple(routes), server_name)]
    pages = {}
    for named in settings.metrics_url:
        named = named.replace("{port}", str(api.port))
        endpoint = endpoint_for(settings, named, with_credentials=False)
        if endpoint.origin == api.origin:  # the key and the headers are for that address alone
            endpoint = dataclasses.replace(endpoint, headers=api.headers | endpoint.headers)
        route = path_of(named) if path_of(named).strip("/") else "/metrics"
        beside = route.rstrip("/").rpartition("/")[0]
        # A page that is named twice would count twice.
        key = endpoint.origin, route.rstrip("/"), endpoint.query
        pages[key] = MetricsPage(dataclasses.replace(endpoint, api_path=beside), (route,))
    return list(pages.values())
