"""The span of time that a run is for."""

from datetime import UTC, datetime, timedelta

from msgspec import Struct

from pytest_haulwork.definitions.templates import WINDOW_NAMES


class Window(Struct, frozen=True):
    start: datetime
    end: datetime

    @staticmethod
    def parse(start: str, end: str) -> "Window":
        """Raises ValueError. A time without a zone is in UTC."""
        moments = [datetime.fromisoformat(text) for text in (start, end)]
        try:
            window = Window(*(moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC) for moment in moments))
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
        stamps = [moment.isoformat(timespec="microseconds").replace("+00:00", "Z") for moment in (self.start, self.end)]
        return dict(zip(WINDOW_NAMES, [*stamps, *(stamp[:10] for stamp in stamps)], strict=True))
