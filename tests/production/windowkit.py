"""Parts for the tests of windows."""

from datetime import UTC, date, datetime, timedelta

from kit import col, fetch, load, reply, task

DATES = {"from": "{{ start_date }}", "to": "{{ end_date }}"}
TIMES = {"from": "{{ start_timestamp }}", "to": "{{ end_timestamp }}"}
APPEND = {"strategy": "append", "pkcols": []}
QUIET_NIGHTS = {"contract": {"min_rows": 0}}


def day(ago):
    return (datetime.now(UTC).date() - timedelta(days=ago)).isoformat()


def days_ago(text):
    return (datetime.now(UTC).date() - date.fromisoformat(text[:10])).days


def span(start, end):
    """The options for a span, in days ago."""
    return "--start", day(start), "--end", day(end)


def windowed(params=DATES, path="/items", after=(), keys=(), **load_keys):
    return task(fetch(path, params=params), load(col("id", "int"), **load_keys), *after, **dict(keys))


def one_record_a_day(request):
    """Its id says how many days ago that was."""
    first = days_ago(request.query["from"])
    after_last = days_ago(request.query["to"]) if "to" in request.query else first - 1
    return reply([{"id": ago} for ago in range(first, after_last, -1)])


def failing_on(*agos):
    return lambda request: reply(status=500) if days_ago(request.query["from"]) in agos else one_record_a_day(request)


def asked(api):
    """The windows of the requests since the last call, in days ago."""
    windows = [tuple(map(days_ago, request.query.values())) for request in api.seen]
    api.seen.clear()
    return windows
