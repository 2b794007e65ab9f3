"""The SQLSTATEs that code without psycopg must know, since a task without SQL does not import it."""

TOO_LONG = "22001"
OUT_OF_RANGE = "22003"
MISREAD = ("22007", "22008", "22009", "22P02")  # the value's text is not understood
FOREIGN_KEY = "23503"
NOT_UNIQUE = "23505"
FAILS_CHECK = "23514"
FAILS_EXCLUSION = "23P01"
UNDEFINED_TABLE = "42P01"
TOO_LARGE_FOR_INDEX = "54000"
