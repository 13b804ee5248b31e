"""Classify a mail server's rejection by its enhanced status code (RFC 3463) and its text.

Live replies, bounce mail and providers' diagnostics share these rules.
"""

import re
from enum import Enum, auto

from sendbook.ledger.domain.receipt import BounceCause

STATUS_CODE_PATTERN = r"(?<![\w.])[245]\.[0-9]{1,3}\.[0-9]{1,3}(?!\.?[0-9])"  # Never part of an IP address.
_MAX_TEXT_CHARS = 2000


class FailureCategory(Enum):
    ADDRESS = auto()
    """Proof that the address does not exist."""
    MAILBOX_FULL = auto()
    RECIPIENT_THROTTLE = auto()
    """Greylisting, or a limit on the rate at which one mailbox receives mail."""
    RECIPIENT_POLICY = auto()
    """A rule that concerns this recipient only."""
    CONTENT = auto()
    POLICY = auto()
    """A rule that does not show whom it concerns."""
    SENDER = auto()
    """The sender's address, domain, account or host."""
    SENDING_QUOTA = auto()
    SERVER = auto()
    """The server accepts mail for nobody."""
    EXPIRY = auto()
    UNKNOWN = auto()


type _Rules = list[tuple[re.Pattern[str], FailureCategory]]


def _compile_rules(*rules: tuple[str, FailureCategory]) -> _Rules:
    return [(re.compile(pattern, re.IGNORECASE), category) for pattern, category in rules]


# In each list, the first match applies. These phrases override any status code.
_OVERRIDING_RULES = _compile_rules(
    (
        r"SubmissionQuotaExceeded|\b(sending|relay|submission|daily message) (quota|limit|rate)\b",
        FailureCategory.SENDING_QUOTA,
    ),
    (r"STOREDRV\.Submission|SendAsDenied", FailureCategory.SENDER),
    (r"RESOLVER\.RST\.", FailureCategory.RECIPIENT_POLICY),
    (r"\bgr[ae]y-?list(ed|ing)\b", FailureCategory.RECIPIENT_THROTTLE),
)
_STATUS_RULES = _compile_rules(
    (r"^(5\.1\.(1|2|3|6|10)|5\.2\.1)$", FailureCategory.ADDRESS),
    (r"^.\.2\.2$", FailureCategory.MAILBOX_FULL),
    (r"^.\.2\.12[12]$", FailureCategory.RECIPIENT_THROTTLE),
    (r"^(.\.2\.3|.\.3\.4|.\.6\.\d+)$", FailureCategory.CONTENT),
    (r"^.\.3\.[12]$", FailureCategory.SERVER),
    (r"^5\.4\.5$", FailureCategory.SENDING_QUOTA),
    # The three-digit details are Microsoft's, for a banned or unauthenticated sender.
    (r"^.\.(1\.[78]|2\.25[1-5]|7\.([89]|2\d|50[1-39]|51[15]|6[0-4]\d|70\d|750))$", FailureCategory.SENDER),
    (r"^.\.7\.13$", FailureCategory.RECIPIENT_POLICY),
    (r"^.\.7\.\d+$", FailureCategory.POLICY),
    (r"^.\.4\.7$", FailureCategory.EXPIRY),
)
_KEYWORD_RULES = _compile_rules(
    (r"system storage", FailureCategory.SERVER),
    (r"message (size|(is )?too (large|big))", FailureCategory.CONTENT),
    (
        r"\b(hourly|daily|monthly|outgoing|outbound|sender) (\w+ )?(quota|limit)|sender address rejected.{0,40}quota"
        r"|\b(e?mails|messages) per (hour|day)\b",
        FailureCategory.SENDING_QUOTA,
    ),
    (r"quota|\bfull\b(?! (details|report|list))|storage|disk space", FailureCategory.MAILBOX_FULL),
    (r"receiving mail (at a rate|too quickly)", FailureCategory.RECIPIENT_THROTTLE),
    (
        r"\bsender\b|\brelay(ing)? (access |is )?(denied|not)|(unable|not permitted) to relay|client host"
        r"|\b(spf|dkim|dmarc|ptr|helo command)\b(?!-signature)|reverse dns|authentication (is )?required"
        r"|(email address|domain|identity) is not verified"
        r"|\bip\b.{0,60}(block|list|banned|denied|not allowed)|(blocked|banned|listed).{0,20}\bip\b",
        FailureCategory.SENDER,
    ),
    (
        r"(recipient|address|user) (is |was )?(on .{0,20})?(black|block) ?list|suppression list",
        FailureCategory.RECIPIENT_POLICY,
    ),
    (r"\b(url|uri|link)s?\b.{0,40}list|listed.{0,20}\b(url|uri|link)s?\b", FailureCategory.POLICY),
    (
        r"(black|block|deny)[ -]?list|(?<!not )(?<!n't )(?<!longer )\blisted (at|by|in|on)\b"
        r"|dnsbl|\brbl\b|spamhaus|spamcop|blocked using|reputation",
        FailureCategory.SENDER,
    ),
    (r"spam|block|polic(y|ies)|abuse|\brate\b|not accept deliv", FailureCategory.POLICY),
)
# Servers use these status codes loosely, so keywords can refine them.
_IMPRECISE_CATEGORIES = (FailureCategory.ADDRESS, FailureCategory.POLICY, FailureCategory.UNKNOWN)
_ADDRESS_OR_HOST = re.compile(r"(?!\W?http).*?(@|\w\.\w)")  # URLs are kept: they may name a block list.
_PERMANENT_KEYWORDS = re.compile(r"disabled|inactive|deactivated|unknown|not exist|no such|not found", re.IGNORECASE)
_RECIPIENT_KEYWORDS = re.compile(r"\b(recipient|user|mailbox)\b", re.IGNORECASE)
_CONTENT_KEYWORDS = re.compile(
    r"spam|virus|malware|phish|content|attachment|header|\b(url|uri|link)s?\b|rfc ?5322", re.IGNORECASE
)
_CAUSES_BY_CATEGORY: frozendict[FailureCategory, BounceCause] = frozendict(
    {
        FailureCategory.ADDRESS: "invalid-address",
        FailureCategory.MAILBOX_FULL: "mailbox-full",
        FailureCategory.CONTENT: "content-rejected",
        FailureCategory.RECIPIENT_POLICY: "policy",
        FailureCategory.POLICY: "policy",
        FailureCategory.SENDER: "policy",
        FailureCategory.SENDING_QUOTA: "policy",
        FailureCategory.EXPIRY: "expired",
    }
)


def _match_rules(rules: _Rules, text: str) -> FailureCategory | None:
    return next((category for pattern, category in rules if pattern.search(text)), None)


def _remove_addresses(text: str) -> str:
    return " ".join(word for word in text[:_MAX_TEXT_CHARS].split() if not _ADDRESS_OR_HOST.match(word))


def classify_failure(status: str | None, text: str) -> FailureCategory:
    """Return the category for an enhanced `status` code and the reply's `text`.

    Keywords can override ADDRESS but never produce it, because servers also use 5.1.1 for spam and for full mailboxes.
    """
    # Exception names contain dots, so only mail addresses are removed for these rules.
    phrases = " ".join(word for word in text[:_MAX_TEXT_CHARS].split() if "@" not in word)
    if category := _match_rules(_OVERRIDING_RULES, phrases):
        return category
    status_category = _match_rules(_STATUS_RULES, status or "") or FailureCategory.UNKNOWN
    if status_category not in _IMPRECISE_CATEGORIES:
        return status_category
    words = _remove_addresses(text)
    if category := _match_rules(_KEYWORD_RULES, words):
        return category
    # "Not accepting messages" may be temporary or permanent.
    return FailureCategory.UNKNOWN if status == "5.2.1" and not _PERMANENT_KEYWORDS.search(words) else status_category


def has_recipient_keyword(text: str) -> bool:
    return bool(_RECIPIENT_KEYWORDS.search(_remove_addresses(text)))


def has_content_keyword(text: str) -> bool:
    return bool(_CONTENT_KEYWORDS.search(_remove_addresses(text)))


def get_bounce_cause(status: str | None, text: str) -> BounceCause:
    return _CAUSES_BY_CATEGORY.get(classify_failure(status, text), "undeliverable")


def get_hard_bounce_cause(text: str) -> BounceCause:
    """Return the cause of a provider's hard bounce: an invalid address, unless the reply `text` shows another."""
    category = _classify_diagnostic(text)
    if category is FailureCategory.UNKNOWN:
        return "invalid-address"
    return _CAUSES_BY_CATEGORY.get(category, "undeliverable")


def get_soft_bounce_cause(text: str) -> BounceCause:
    """Return the cause that the reply `text` shows for a provider's soft bounce. It is never an invalid address."""
    category = _classify_diagnostic(text)
    if category is FailureCategory.ADDRESS:
        return "undeliverable"
    return _CAUSES_BY_CATEGORY.get(category, "undeliverable")


def _classify_diagnostic(text: str) -> FailureCategory:
    status = re.search(STATUS_CODE_PATTERN, text)
    return classify_failure(status[0] if status else None, text)
