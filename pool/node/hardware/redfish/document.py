"""Lenient access to a BMC's JSON. A field that is missing, null or of the wrong type reads as unknown."""

from dataclasses import dataclass

MAX_ITEMS = 512
MAX_TEXT_LENGTH = 100
MAX_LINK_LENGTH = 1000

_NOT_READING = ("Absent", "Disabled", "UnavailableOffline")  # a sensor in these states may still report 0


@dataclass(frozen=True)
class Document:
    value: object = None

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getitem__(self, key: str) -> "Document":
        return Document(self.value.get(key) if isinstance(self.value, dict) else None)

    @property
    def items(self) -> list["Document"]:
        return [Document(each) for each in self.value[:MAX_ITEMS]] if isinstance(self.value, list) else []

    @property
    def text(self) -> str | None:
        text = self.value[:MAX_TEXT_LENGTH] if isinstance(self.value, str) else ""
        return "".join(filter(str.isprintable, text)).strip() or None

    @property
    def link(self) -> str | None:
        """The address that this value links to: its @odata.id, or the value itself for a nextLink."""
        link = self["@odata.id"].value or self.value
        return link if isinstance(link, str) and 0 < len(link) <= MAX_LINK_LENGTH else None

    @property
    def present(self) -> bool:
        return self["Status"]["State"].text not in _NOT_READING

    def number(self, key: str, least: float, most: float) -> float | None:
        value = self[key].value
        if isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most and self.present:
            return float(value)
        return None
