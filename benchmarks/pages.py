"""Pages of the manual that hold a generated block."""

from pathlib import Path


def with_block(page: Path, command: str, block: str) -> str:
    """The page as it is, with `block` between the marks that name `command`."""
    begin, end = (f"<!-- {edge}: {command} -->\n" for edge in ("begin", "end"))
    head, _, rest = page.read_text().partition(begin)
    return head + begin + block + end + rest.partition(end)[2]
