"""What a column's `name` means."""

_ASCII_LOWER = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


def sql_name(written: str) -> str:
    """The name that PostgreSQL sees when `written` stands in a statement, as dapu puts it there."""
    written = written.strip()
    is_quoted = len(written) > 2 and written[0] == written[-1] == '"'
    name = written[1:-1].replace('""', '"') if is_quoted else written.translate(_ASCII_LOWER)
    return name.encode()[:63].decode(errors="ignore")
