"""The span of time that a run is for."""

from datetime import UTC, datetime, timedelta

from msgspec import Struct

WINDOW_NAMES = ("start_timestamp", "end_timestamp", "start_date", "end_date")


class Window(Struct, frozen=True):
    start: datetime
    end: datetime

    @staticmethod
    def parse(start: str, end: str) -> "Window":
        """Raises ValueError."""
        try:
            window = Window(parse_time(start).astimezone(UTC), parse_time(end).astimezone(UTC))
        except OverflowError as error:
            raise ValueError(error) from None
        if window.end < window.start:
            raise ValueError("its end is before its start")
        return window

    @staticmethod
    def previous_day() -> "Window":
        midnight = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        return Window(midnight - timedelta(days=1), midnight)

    def values(self) -> dict[str, str]:
        """What templates see."""
        start = timestamp_text(self.start)
        end = timestamp_text(self.end)
        return dict(zip(WINDOW_NAMES, (start, end, start[:10], end[:10]), strict=True))


def parse_time(text: str) -> datetime:
    """Raises ValueError. A date is its midnight, and a time without a zone is in UTC."""
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def timestamp_text(moment: datetime) -> str:
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")
