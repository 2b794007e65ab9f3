"""Reading all pages of a list, and telling whether a read was whole.

signs.py       the table of what the names in a reply mean, such as `next` or `total`
envelope.py    `Envelope`: what one reply says of the records that it does not hold
reader.py      follows an action's `pagination`; `records.py` handles each page's params and records
shortfalls.py  whether such a read was cut short
unpaged.py     whether an action without `pagination` has left pages unread, and the keys that would fetch them
"""
