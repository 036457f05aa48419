"""Multipart forms, for requests that the stock client would not send."""

import json


def form(fields):
    """The body and the headers. A value that is neither text nor bytes goes as JSON."""
    parts = []
    for name, value in fields.items():
        content = (
            value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
        )
        parts += [f'--edge0\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'.encode(), content, b"\r\n"]
    return b"".join([*parts, b"--edge0--\r\n"]), {"content-type": "multipart/form-data; boundary=edge0"}
