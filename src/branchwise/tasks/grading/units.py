"""Units of measure, as far as is needed to see that an answer is in another one than its gold."""

import re

_SPELLINGS = {
    **{"mm": "millimet(?:er|re)", "cm": "centimet(?:er|re)", "km": "kilomet(?:er|re)"},
    **{"m": "met(?:er|re)", "inch": "inche", "ft": "foot|feet", "yd": "yard", "mi": "mile"},
    **{"mg": "milligram", "kg": "kilo(?:gram)?", "g": "gram", "lb": "pound", "oz": "ounce"},
    **{"ml": "millilit(?:er|re)", "l": "lit(?:er|re)", "gal": "gallon"},
    **{"ms": "millisecond", "s": "sec(?:ond)?", "min": "minute", "h": "hour|hr"},
    **{name: name for name in ("day", "week", "month", "year")},
}
_UNIT = "|".join(f"(?P<{name}>{name}|{words})" for name, words in _SPELLINGS.items())
_POWERS = {"square": "2", "sq": "2", "cubic": "3", "²": "2", "³": "3"}
_MEASURE = re.compile(
    rf"(?i) ?(?:(?P<before>square|sq|cubic)\.? )?(?:{_UNIT})s?"
    r"(?:\^\{?(?P<after>\d)\}?|(?P<raised>[²³]))?(?![\w/]| per\b)"
)


def unit_at(text: str) -> str | None:
    """The unit that `text` opens with, in one spelling. None for rates, and for unknown words."""
    if not (found := _MEASURE.match(text)):
        return None
    name = next(name for name in _SPELLINGS if found[name])
    power = (found["before"] or found["after"] or found["raised"] or "").lower()
    return name + _POWERS.get(power, power)
