"""Keeps the keys and passwords among a test's options out of all that is stored or shown.

Only an engine gets the real options. A result holds them `masked`, so a new key is no change of model, and
a baseline's options are `unmasked` with the candidate's keys before they load. The process remembers each
secret that it has seen, so that it can be `struck` from free text, such as an engine's error.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from pytest_infer.wording import printable_lines

PLACEHOLDER = "REDACTED"

# These match a name in snake case.
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credential|authori[sz]ation|cookie)s?$|(^|_)(auth|bearer|creds|jwt)$"
    r"|^token$|(api|access|auth|bearer|secret|private|licen[cs]e|subscription|refresh|session|security"
    r"|service|account|client|master|signing|encryption|hf|hub|github|openai)_?(key|token)s?$"
)
_ORDINARY_NAME = re.compile(
    r"(^|_)(cache|input|output|label|sort|dict|public|primary|eos|bos|eot|pad|unk|sep|cls|mask|stop|start|end"
    r"|special|image|first|last|per)_(key|token)$"
    r"|_(ids?|file|path|dir|variable|var|env|name|ur[il]|endpoint|header|type|mode|method)$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|token|pass|pwd|pat|sig)$|(^|_)(api_?key|secret|password)_")

_URL = re.compile(r"""://[^\s"']+""")
# The first branch passes over a port. The last "@" before the host ends the password.
_LOGIN = re.compile(r"""://([^\s"'/:@]*)(?::(?!\d+[/?,])([^\s"']+?))?@(?![^\s"'/]*@)""")
# As in a URL's query, a header, a connection string or JSON. It looks ahead, since such pairs may nest.
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])(?=([\w-]+)["']?(?:=|:(?!//)) *(["']?)(?:(?i:bearer|basic|token) +)?"""
    r"""((?<=")[^"]+|(?<=')[^']+|[^\s"'&;]+))"""
)
_MIN_WORD_CHARS = 4
# A message may quote only a part of a long key, and a part this long is struck too.
_PART_CHARS = 8

_Replace = Callable[[str, Any], Any]
"""Takes a secret's name and its value, and gives what is to stand in its place."""
_seen: set[str] = set()


def is_secret(name: str, value: str | None = None) -> bool:
    """True if the name is that of a key or a password. For one such as `my_key`, the value decides."""
    snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower().strip("_0123456789")
    if _SECRET_NAME.search(snake_case):
        return True
    if _ORDINARY_NAME.search(snake_case) or not _DOUBTFUL_NAME.search(snake_case):
        return False
    return value is None or _looks_generated(value)


def remember(options: Any) -> dict[str, str]:
    """Notes the secrets in these options for `struck`. Returns the name of each, by its value."""
    names = {str(value): name for name, value in _secrets_in(options) if value != PLACEHOLDER}
    for secret in names:
        # Code may echo "Bearer KEY" without its first word, and may escape it.
        for text in (secret, re.sub(r"(?i)^(bearer|basic|token) +", "", secret).strip()):
            _seen.update((text, repr(text)[1:-1], json.dumps(text)[1:-1], unquote(text)))
            _seen.add(quote(text, safe="", errors="replace"))
    return names


def masked(options: Any, placeholder: str = PLACEHOLDER) -> Any:
    """A copy of the options, or of a text, with a placeholder for each secret. It remembers them too."""
    return _replaced(options, lambda name, value: placeholder, remember(options))


def unmasked(stored: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The stored options, with the secrets of `own` for their placeholders. One that `own` lacks stays."""
    return dict(_filled(stored, own, dict(_secrets_in(own))))


def has_placeholder(options: Any) -> bool:
    return PLACEHOLDER in repr(options)


def struck(value: Any) -> Any:
    """A text, or the texts in a JSON value, without the remembered secrets and those in URLs."""
    if isinstance(value, dict):
        return {key: struck(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(struck, value))
    if not isinstance(value, str):
        return value
    spans = [span for secret in _seen for span in _quotes_of(secret, value)]
    for url in _URL.finditer(value):
        spans += [(url.start() + start, url.start() + end, name) for start, end, name in _spans_in(url[0])]
    return _with_spans(value, spans, lambda name, secret: PLACEHOLDER)


def for_terminal(message: str) -> str:
    """A message with its secrets struck and its control characters spelt out."""
    return printable_lines(struck(message))


def _looks_generated(text: str) -> bool:
    """False for a name such as "layer4.out", a path, and a vocabulary's token such as "<eos>"."""
    is_name = all(re.fullmatch(r"[A-Za-z]{0,15}\d{0,2}", word) for word in re.split("[._/:]", text))
    return len(text) >= _PART_CHARS and not is_name and not re.search(r"^[<\[/]|\s", text.strip())


def _secrets_in(options: Any) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    _replaced(options, lambda name, value: found.append((name, value)), {})
    return found


def _replaced(value: Any, replace: _Replace, known: Mapping[str, str], name: str = "") -> Any:
    """Copies a value, and calls `replace` for each secret in it. `known` are secrets wherever they stand."""
    if isinstance(value, Mapping):
        # All that is under a secret's name is secret. A header may be given as its "name" and its "value".
        inherited = name if is_secret(name, "") else ""
        names = {"value": str(value.get("name", "value"))}
        return {
            key: _replaced(item, replace, known, _own_name(names.get(key, str(key)), inherited))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_item_replaced(value, at, replace, known, name) for at in range(len(value))]
    # An export's options hold arrays, which cannot be compared with a text.
    if value is None or isinstance(value, bool) or hasattr(value, "shape") or value == "":
        return value
    if is_secret(name, str(value)) or (value == PLACEHOLDER and is_secret(name)):
        return replace(name, value)
    if not isinstance(value, str):
        return value
    spans = list(_spans_in(value))
    for secret in (each for each in known if len(each) >= _PART_CHARS):
        spans += [(*match.span(), known[secret]) for match in re.finditer(re.escape(secret), value)]
    return _with_spans(value, spans, replace)


def _own_name(key: str, inherited: str) -> str:
    return f"{key}.{inherited}" if inherited else key.rpartition(":")[2]


def _item_replaced(items: Any, at: int, replace: _Replace, known: Mapping[str, str], name: str) -> Any:
    """As `_replaced`, for an item of a list. A flag before it, or the first of a pair, is its name."""
    item, before = items[at], items[at - 1] if at else None
    if not is_secret(name, ""):
        if isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str):
            return [_replaced(item[0], replace, known), _replaced(item[1], replace, known, item[0])]
        if isinstance(before, str) and re.fullmatch(r"--[\w-]+", before):
            name = before
    return _replaced(item, replace, known, name)


def _spans_in(text: str) -> Iterator[tuple[int, int, str]]:
    """The start, the end and the name of each secret that a text's own form gives away."""
    for login in _LOGIN.finditer(text):
        if login[2]:
            yield (*login.span(2), "password")
        elif _looks_generated(login[1]) or login[1] == PLACEHOLDER:
            yield (*login.span(1), "user")
    for pair in _NAMED_VALUE.finditer(text):
        # What follows the user's name in a URL is a password, and ends at the host.
        if text.endswith("://", 0, pair.start()) or pair[3].lower() in ("true", "false", "null"):
            continue
        is_signature = pair[1].lower().endswith("signature") and "://" in text
        in_query = text.endswith(("?", "&"), 0, pair.start())
        if is_signature or is_secret(pair[1], None if in_query or pair[3] == PLACEHOLDER else pair[3]):
            yield (*pair.span(3), pair[1])


def _quotes_of(secret: str, text: str) -> Iterator[tuple[int, int, str]]:
    """Where a text quotes a secret. A short one counts only as a whole word, since it may be in others."""
    if len(secret) < _MIN_WORD_CHARS:
        return
    if len(secret) < _PART_CHARS:
        yield from ((*m.span(), "") for m in re.finditer(rf"(?<!\w){re.escape(secret)}(?!\w)", text))
        return
    is_long_key = re.fullmatch(r"(?=.*\d)\w[\w+/=.-]{15,}", secret)
    size = _PART_CHARS if is_long_key else len(secret)
    for part in {secret[at : at + size] for at in range(len(secret) - size + 1)}:
        at = text.find(part)
        while at >= 0:
            yield at, at + size, ""
            at = text.find(part, at + 1)


def _with_spans(text: str, spans: Iterable[tuple[int, int, str]], replace: _Replace) -> str:
    """Replaces each span of the text. Spans that overlap count as one."""
    joined: list[tuple[int, int, str]] = []
    for start, end, name in sorted(spans, key=lambda span: span[0]):
        if joined and start < joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]), joined[-1][2])
        else:
            joined.append((start, end, name))
    replacements = [str(replace(name, text[start:end])) for start, end, name in joined]
    for (start, end, _), replacement in reversed(list(zip(joined, replacements, strict=True))):
        text = text[:start] + replacement + text[end:]
    return text


def _filled(stored: Any, own: Any, by_name: Mapping[str, Any], name: str = "") -> Any:
    """Takes each secret from the same place in `own`, or else from another that has the same name."""
    if not has_placeholder(stored):
        return stored
    if isinstance(stored, dict):
        beside = own if isinstance(own, Mapping) else {}
        return {key: _filled(item, beside.get(key), by_name, key) for key, item in stored.items()}
    if isinstance(stored, list):
        items = dict(enumerate(own)) if isinstance(own, list) else {}
        return [_filled(item, items.get(at), by_name, name) for at, item in enumerate(stored)]
    known = {str(value): each for each, value in by_name.items()}
    if own is not None and stored in (PLACEHOLDER, _replaced(own, lambda *_: PLACEHOLDER, known)):
        return own
    nearest = {**by_name, **dict(_secrets_in(own))}
    return _replaced(stored, nearest.get, {}, name)
