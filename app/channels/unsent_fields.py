"""The rule that built-in channels share for the content that they omit."""

from sendbook.ledger.domain.notification import Notification


def find_unsent_fields(
    notification: Notification, *, attachments: str | None = None, html: str | None = None, data: str | None = None
) -> dict[str, str]:
    """Return the reason for each field that `notification` has. A field without a reason is one that the channel sends.

    Beside a `body`, `html` is an alternative form of the same text, so sending the body omits nothing.
    """
    reasons = {}
    if attachments and notification.attachments:
        reasons["attachments"] = attachments
    if html and notification.html and not notification.body:
        reasons["html"] = html
    if data and notification.data is not None:
        reasons["data"] = data
    return reasons
