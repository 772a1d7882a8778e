"""Read a report without a browser."""

import json
import re
from pathlib import Path


def page_data(path="run/report.html"):
    """Return the data that the page's script is given."""
    return json.loads(re.search(r'id="data">(.*?)</script>', Path(path).read_text())[1])


def group_texts(path="run/report.html"):
    """Return the replies of the first run's groups, as one text."""
    groups = page_data(path)["groups"][0]
    return "\n".join(reply[0] for group in groups for reply in group["replies"])
